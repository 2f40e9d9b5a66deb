//! A chat as the text that a model sees: which template, and what it is given.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::OnceLock;

use anyhow::{Context, Result, bail, ensure};
use chrono::NaiveDateTime;
use serde_json::{Map, Value, json};

use crate::hub::names::DEFAULT;
use crate::message::flattened;
use crate::reasoning::ReasoningStyle;
use crate::template::{GENERATION_END, GENERATION_START, Template};
use crate::{expand_home, read_text};

/// The template that serves when there are tools.
pub(crate) const TOOL_USE: &str = "tool_use";
/// Stands for text whose place in the prompt is sought.
pub(crate) const MARK: &str = "RLHF_MARKS_THIS_PLACE";
/// Arguments of `apply_chat_template` that are no variables, and would change the prompt.
const REFUSED: [&str; 6] = ["conversation", "messages", "truncation", "max_length", "padding", "tokenizer_kwargs"];

/// A model's templates, by name.
pub(crate) type Sources = BTreeMap<String, String>;

/// The user's say in how chats are rendered.
#[derive(Clone, Copy)]
pub struct ChatOptions<'a> {
    /// As `data.chat_template`.
    pub template: Option<&'a str>,
    /// As `data.template_args`.
    pub args: &'a Map<String, Value>,
}

/// What one row or request gives the template besides its messages.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct TemplateInputs<'a> {
    pub tools: Option<&'a [Value]>,
    /// As `chat_template_kwargs`. They win over `data.template_args`.
    pub args: Option<&'a Map<String, Value>>,
}

impl<'a> TemplateInputs<'a> {
    pub fn with_tools(tools: &'a [Value]) -> Self {
        Self { tools: Some(tools), args: None }
    }
}

/// Refuses those of a row's or a request's `chat_template_kwargs` that would change what is rendered, and not how.
pub fn require_variables(args: &Map<String, Value>) -> Result<()> {
    let ours = ["chat_template", "tools", "add_generation_prompt", "continue_final_message"];
    match REFUSED.into_iter().chain(ours).find(|name| args.contains_key(*name)) {
        Some(name) => bail!("`{name}` is not a variable that can be set here; leave it out"),
        None => Ok(()),
    }
}

pub(crate) struct Chat {
    /// Of those that can be chosen: `DEFAULT` and `TOOL_USE`.
    templates: BTreeMap<&'static str, Template>,
    /// What a template sees besides the messages: `bos_token` and the like, and the user's arguments.
    variables: Map<String, Value>,
    /// The field of an assistant's last message that the model goes on with.
    continued: Option<String>,
    reasoning: OnceLock<ReasoningStyle>,
}

impl ChatOptions<'_> {
    /// The model's templates, with the user's choice made the one that always serves.
    pub(crate) fn apply(self, mut sources: Sources) -> Result<Sources> {
        let chosen = match (self.template, self.args.get("chat_template").filter(|given| !given.is_null())) {
            (None, None) => return Ok(sources),
            (Some(_), Some(_)) => {
                bail!("both data.chat_template and data.template_args.chat_template are set; keep one")
            }
            (None, Some(given)) => {
                let given = given.as_str().context("data.template_args.chat_template is not text; quote it")?;
                sources.get(given).map_or(given, String::as_str).to_owned()
            }
            (Some(name), None) if name.eq_ignore_ascii_case("none") => return Ok(Sources::new()),
            (Some(name), None) => match sources.get(name) {
                Some(source) => source.clone(),
                None => from_file(name).with_context(|| {
                    let names: String = sources.keys().map(|name| format!(", `{name}`")).collect();
                    format!("data.chat_template={name} must be `none`{names} or a Jinja file")
                })?,
            },
        };
        sources.entry(TOOL_USE.into()).and_modify(|source| source.clone_from(&chosen));
        sources.insert(DEFAULT.into(), chosen);
        Ok(sources)
    }
}

fn from_file(name: &str) -> Result<String> {
    let source = read_text(expand_home(name).as_ref())?;
    ensure!(!source.trim().is_empty(), "the file is empty");
    ensure!(serde_json::from_str::<Value>(&source).is_err(), "the file is JSON; save the template's own text");
    Ok(source)
}

impl Chat {
    /// `tokens` are the tokenizer's named ones.
    pub fn new(sources: &Sources, tokens: Map<String, Value>, args: &Map<String, Value>) -> Result<Self> {
        let mut templates = BTreeMap::new();
        for name in [DEFAULT, TOOL_USE] {
            let template = sources.get(name).map(|source| Template::new(source)).transpose();
            let template = template.with_context(|| format!("the {name} chat template cannot be parsed"))?;
            templates.extend(template.map(|template| (name, template)));
        }
        ensure!(
            sources.is_empty() || !templates.is_empty(),
            "it has no chat template named {DEFAULT}; set data.chat_template to one of {}",
            sources.keys().map(String::as_str).collect::<Vec<_>>().join(", ")
        );
        let is_set = |name: &&str| args.get(*name).is_some_and(|value| !value.is_null() && value != false);
        if let Some(name) = REFUSED.into_iter().find(is_set) {
            bail!("data.template_args.{name} is not supported; leave it out, and see data.truncation for lengths");
        }
        let continued = match args.get("continue_final_message").unwrap_or(&Value::Null) {
            Value::Null | Value::Bool(false) => None,
            Value::Bool(true) => Some("content".into()),
            Value::String(field) => Some(field.clone()),
            other => bail!("data.template_args.continue_final_message is {other}, not true, false or a field's name"),
        };
        let unset = [("tools", Value::Null), ("documents", Value::Null), ("add_generation_prompt", true.into())];
        let variables = unset.into_iter().map(|(name, value)| (name.into(), value)).chain(tokens).chain(args.clone());
        Ok(Self { templates, variables: variables.collect(), continued, reasoning: OnceLock::new() })
    }

    pub fn has_template(&self) -> bool {
        !self.templates.is_empty()
    }

    pub fn reads_clock(&self) -> bool {
        self.mentions("strftime_now")
    }

    pub fn set_clock(&mut self, now: NaiveDateTime) {
        self.templates.values_mut().for_each(|template| template.set_clock(now));
    }

    /// Whether it shows the tools' schemas to the model.
    pub fn reads_tools(&self) -> bool {
        let parameters = json!({"type": "object", "properties": {}, "required": []});
        let function = json!({"name": MARK, "description": "A", "parameters": parameters});
        let tools = [json!({"type": "function", "function": function})];
        let user = json!({"role": "user", "content": "?"});
        let system = json!({"role": "system", "content": "!"});
        let shows = |messages| {
            self.render(messages, TemplateInputs::with_tools(&tools), true).is_ok_and(|text| text.contains(MARK))
        };
        shows(vec![user.clone()]) || shows(vec![system, user])
    }

    pub fn reasoning(&self) -> &ReasoningStyle {
        self.reasoning.get_or_init(|| ReasoningStyle::of(self))
    }

    /// Whether any of its templates has this text.
    pub fn mentions(&self, text: &str) -> bool {
        self.templates.values().any(|template| template.source().contains(text))
    }

    /// Whether the model goes on with a last message that is the assistant's.
    pub fn continues(&self) -> bool {
        self.continued.is_some() || !self.has_template()
    }

    fn template(&self, has_tools: bool) -> Result<&Template> {
        let template = self.templates.get(TOOL_USE).filter(|_| has_tools).or(self.templates.get(DEFAULT));
        template.context("there are no tools, and the model's only chat template is for tools; set data.chat_template")
    }

    /// With `is_prompt`, the text ends where the model is to write. With no template, it is the contents, one a line.
    pub fn render(&self, messages: Vec<Value>, inputs: TemplateInputs, is_prompt: bool) -> Result<String> {
        self.render_with(self.variables.clone(), messages, inputs, is_prompt)
    }

    /// A whole chat, with [`MARK`] on both sides of each of the template's `{% generation %}` blocks, if it has any.
    pub fn render_marked(&self, messages: &[Value], inputs: TemplateInputs) -> Result<Option<String>> {
        if !self.mentions("endgeneration") {
            return Ok(None);
        }
        let mut variables = self.variables.clone();
        variables.extend([GENERATION_START, GENERATION_END].map(|name| (name.into(), MARK.into())));
        Ok(Some(self.render_with(variables, messages.into(), inputs, false)?).filter(|text| text.contains(MARK)))
    }

    fn render_with(
        &self,
        mut variables: Map<String, Value>,
        mut messages: Vec<Value>,
        inputs: TemplateInputs,
        is_prompt: bool,
    ) -> Result<String> {
        if !self.has_template() {
            return Ok(messages.iter().map(|message| flattened(&message["content"])).collect::<Vec<_>>().join("\n"));
        }
        let ends_with_reply = messages.last().is_some_and(|last| last["role"] == "assistant");
        let continued = self.continued.as_deref().filter(|_| is_prompt && ends_with_reply);
        variables.extend(inputs.args.cloned().unwrap_or_default());
        variables.extend(inputs.tools.map(|tools| ("tools".into(), tools.into())));
        if !is_prompt || continued.is_some() {
            variables["add_generation_prompt"] = false.into();
        }
        let template = self.template(!variables["tools"].is_null())?;
        let mut render = |messages: Vec<Value>| {
            variables.insert("messages".into(), messages.into());
            template.render(&variables)
        };

        join_unread_parts(&mut messages, &mut render);
        if let Some((field, last)) = continued.zip(messages.last_mut()) {
            mark_end(last, field)?;
        }
        // OpenAI's API leaves out the text beside a tool call, which many templates cannot do without.
        let lacks_text = messages.iter().any(|message| message["content"].is_null());
        let with_null = lacks_text.then(|| render(messages.clone()).ok()).flatten();
        for message in messages.iter_mut().filter(|message| message["content"].is_null()) {
            message["content"] = "".into();
        }
        let nones = |text: &str| text.matches("None").count();
        let mut text = match with_null {
            Some(text) if nones(&text) == 0 => text,
            // Others print it, as `None`.
            Some(text) => render(messages).ok().filter(|empty| nones(empty) < nones(&text)).unwrap_or(text),
            None => render(messages)?,
        };
        if let Some(field) = continued {
            let end = text.rfind(MARK).with_context(|| {
                format!("the chat template leaves out the last message's `{field}`, so it cannot be continued")
            })?;
            // A template that trims the message would have trimmed it here too.
            let is_trimmed = !text[end + MARK.len()..].starts_with(' ');
            text.truncate(if is_trimmed { text[..end].trim_end().len() } else { end });
        }
        Ok(text)
    }
}

fn mark_end(message: &mut Value, field: &str) -> Result<()> {
    let text = match message.get_mut(field) {
        Some(Value::Array(parts)) => parts.last_mut().and_then(|part| part.get_mut("text")),
        text => text,
    };
    let Some(Value::String(text)) = text else { bail!("the last message has no `{field}` to continue") };
    *text += &format!("{MARK} ");
    Ok(())
}

/// Content in parts stays so for each role whose parts the template reads, and otherwise becomes one text. Given a list
/// that it does not expect, a template fails, leaves the message out, or prints the list's brackets.
fn join_unread_parts(messages: &mut [Value], render: &mut impl FnMut(Vec<Value>) -> Result<String>) {
    let role = |message: &Value| message["role"].as_str().unwrap_or_default().to_owned();
    let roles: BTreeSet<String> = messages.iter().filter(|message| message["content"].is_array()).map(role).collect();
    if roles.is_empty() {
        return;
    }
    let mut read_of = |tried: &BTreeSet<String>| {
        let marked = |message: &Value| {
            let mut marked = message.clone();
            let role = role(message);
            marked["content"] = match &message["content"] {
                Value::Array(_) if tried.contains(&role) => json!([{"type": "text", "text": format!("{MARK}{role}")}]),
                content => flattened(content).into(),
            };
            marked
        };
        let text = render(messages.iter().map(marked).collect()).ok()?;
        let has = |start: &str, role: &str| text.contains(&format!("{start}{MARK}{role}"));
        let is_read = |role: &&String| has("", role) && !has("'text': '", role) && !has("\"text\": \"", role);
        Some(tried.iter().filter(is_read).cloned().collect::<Vec<_>>())
    };
    let read = read_of(&roles)
        .unwrap_or_else(|| roles.iter().filter_map(|role| read_of(&[role.clone()].into())).flatten().collect());
    for message in messages.iter_mut().filter(|message| message["content"].is_array() && !read.contains(&role(message)))
    {
        message["content"] = flattened(&message["content"]).into();
    }
}
