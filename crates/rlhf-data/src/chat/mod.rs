//! Renders a chat as the text that a model sees: chooses the template, and prepares its variables.
//!
//! Templates are arbitrary Jinja programs, so this module learns how one behaves by probing it: it renders a small chat
//! that contains [`SENTINEL`], and looks at where that ends up.

pub(crate) mod calls_in_content;
pub(crate) mod coverage;
pub(crate) mod reasoning;
pub(crate) mod turns;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::OnceLock;

use anyhow::{Context, Result, bail, ensure};
use chrono::NaiveDateTime;
use serde_json::{Map, Value, json};

use self::calls_in_content::CallsInContent;
use self::reasoning::{REASONING_FIELDS, REASONING_TAGS, ReasoningStyle, ReasoningTags, THINK};
use crate::hub::names::DEFAULT_TEMPLATE;
use crate::locate::expand_home;
use crate::message::content_text;
use crate::read::read_text;
use crate::template::{GENERATION_END, GENERATION_START, Template};

/// The name of the template that is used when there are tools.
pub(crate) const TOOL_USE: &str = "tool_use";
/// A placeholder that is put into a chat to find its position in the rendered text.
pub(crate) const SENTINEL: &str = "RLHF_MARKS_THIS_PLACE";
/// Arguments of transformers' `apply_chat_template` that are not template variables, and would change the prompt.
const UNSUPPORTED_ARGS: [&str; 6] =
    ["conversation", "messages", "truncation", "max_length", "padding", "tokenizer_kwargs"];

/// The Jinja source of each of a model's templates, by name.
pub(crate) type TemplateSources = BTreeMap<String, String>;

/// The settings that control how chats are rendered.
#[derive(Clone, Copy)]
pub struct ChatOptions<'a> {
    /// The value of `data.chat_template`.
    pub template: Option<&'a str>,
    /// The value of `data.template_args`.
    pub args: &'a Map<String, Value>,
}

/// What one row or request passes to the template besides its messages.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct TemplateInputs<'a> {
    pub tools: Option<&'a [Value]>,
    /// The row's or request's `chat_template_kwargs`, which override `data.template_args`.
    pub args: Option<&'a Map<String, Value>>,
}

impl<'a> TemplateInputs<'a> {
    pub fn with_tools(tools: &'a [Value]) -> Self {
        Self { tools: Some(tools), args: None }
    }
}

/// Rejects `chat_template_kwargs` that are not ordinary template variables, such as `messages` or `tools`.
pub fn check_template_kwargs(args: &Map<String, Value>) -> Result<()> {
    let reserved = ["chat_template", "tools", "add_generation_prompt", "continue_final_message"];
    match UNSUPPORTED_ARGS.into_iter().chain(reserved).find(|name| args.contains_key(*name)) {
        Some(name) => bail!("`{name}` is not a variable that can be set here; leave it out"),
        None => Ok(()),
    }
}

/// A model's compiled chat templates and their variables.
pub(crate) struct ChatRenderer {
    /// The templates that can be used, under the names [`DEFAULT_TEMPLATE`] and [`TOOL_USE`].
    templates: BTreeMap<&'static str, Template>,
    /// The variables of every rendering: the named special tokens, such as `bos_token`, and the user's arguments.
    variables: Map<String, Value>,
    /// With `continue_final_message`, the field of the assistant's last message that the model continues.
    continued_field: Option<String>,
    /// How the template treats reasoning. It is probed on first use.
    reasoning: OnceLock<ReasoningStyle>,
}

impl ChatOptions<'_> {
    /// Returns the model's templates with the user's choice, if any, replacing both the default and the tool template.
    pub(crate) fn apply(self, mut sources: TemplateSources) -> Result<TemplateSources> {
        let chosen = match (self.template, self.args.get("chat_template").filter(|given| !given.is_null())) {
            (None, None) => return Ok(sources),
            (Some(_), Some(_)) => {
                bail!("both data.chat_template and data.template_args.chat_template are set; keep one")
            }
            (None, Some(given)) => {
                let given = given.as_str().context("data.template_args.chat_template is not text; quote it")?;
                sources.get(given).map_or(given, String::as_str).to_owned()
            }
            (Some(name), None) if name.eq_ignore_ascii_case("none") => return Ok(TemplateSources::new()),
            (Some(name), None) => match sources.get(name) {
                Some(source) => source.clone(),
                None => read_template_file(name).with_context(|| {
                    let names: String = sources.keys().map(|name| format!(", `{name}`")).collect();
                    format!("data.chat_template={name} must be `none`{names} or a Jinja file")
                })?,
            },
        };
        sources.entry(TOOL_USE.into()).and_modify(|source| source.clone_from(&chosen));
        sources.insert(DEFAULT_TEMPLATE.into(), chosen);
        Ok(sources)
    }
}

fn read_template_file(name: &str) -> Result<String> {
    let source = read_text(expand_home(name).as_ref())?;
    ensure!(!source.trim().is_empty(), "the file is empty");
    ensure!(serde_json::from_str::<Value>(&source).is_err(), "the file is JSON; save the template's own text");
    Ok(source)
}

impl ChatRenderer {
    /// Compiles the templates. `tokens` are the tokenizer's named special tokens, and `args` is `data.template_args`.
    pub fn new(sources: &TemplateSources, tokens: Map<String, Value>, args: &Map<String, Value>) -> Result<Self> {
        let mut templates = BTreeMap::new();
        for name in [DEFAULT_TEMPLATE, TOOL_USE] {
            if let Some(source) = sources.get(name) {
                let template =
                    Template::new(source).with_context(|| format!("the {name} chat template cannot be parsed"))?;
                templates.insert(name, template);
            }
        }
        ensure!(
            sources.is_empty() || !templates.is_empty(),
            "it has no chat template named {DEFAULT_TEMPLATE}; set data.chat_template to one of {}",
            sources.keys().map(String::as_str).collect::<Vec<_>>().join(", ")
        );
        let is_set = |name: &&str| args.get(*name).is_some_and(|value| !value.is_null() && value != false);
        if let Some(name) = UNSUPPORTED_ARGS.into_iter().find(is_set) {
            bail!("data.template_args.{name} is not supported; leave it out, and see data.truncation for lengths");
        }
        let continued_field = match args.get("continue_final_message").unwrap_or(&Value::Null) {
            Value::Null | Value::Bool(false) => None,
            Value::Bool(true) => Some("content".into()),
            Value::String(field) => Some(field.clone()),
            other => bail!("data.template_args.continue_final_message is {other}, not true, false or a field's name"),
        };
        let defaults = [("tools", Value::Null), ("documents", Value::Null), ("add_generation_prompt", true.into())];
        let variables =
            defaults.into_iter().map(|(name, value)| (name.into(), value)).chain(tokens).chain(args.clone());
        Ok(Self { templates, variables: variables.collect(), continued_field, reasoning: OnceLock::new() })
    }

    pub fn has_template(&self) -> bool {
        !self.templates.is_empty()
    }

    pub fn reads_clock(&self) -> bool {
        self.mentions("strftime_now")
    }

    pub fn pin_time(&mut self, now: NaiveDateTime) {
        for template in self.templates.values_mut() {
            template.pin_time(now);
        }
    }

    /// Returns whether the template shows tool schemas to the model.
    pub fn reads_tools(&self) -> bool {
        let parameters = json!({"type": "object", "properties": {}, "required": []});
        let function = json!({"name": SENTINEL, "description": "A", "parameters": parameters});
        let tools = [json!({"type": "function", "function": function})];
        let user = json!({"role": "user", "content": "?"});
        let system = json!({"role": "system", "content": "!"});
        let shows = |messages| {
            self.render(messages, TemplateInputs::with_tools(&tools), true).is_ok_and(|text| text.contains(SENTINEL))
        };
        shows(vec![user.clone()]) || shows(vec![system, user])
    }

    pub fn reasoning(&self) -> &ReasoningStyle {
        self.reasoning.get_or_init(|| self.probe_reasoning_style())
    }

    fn probe_reasoning_style(&self) -> ReasoningStyle {
        let user = json!({"role": "user", "content": "?"});
        let render =
            |messages, is_prompt| self.render(messages, TemplateInputs::default(), is_prompt).unwrap_or_default();
        let shows_sentinel = |reply: Value| render(vec![user.clone(), reply], false).contains(SENTINEL);
        let shows_field = |field: &&str| shows_sentinel(json!({"role": "assistant", "content": "A", *field: SENTINEL}));
        let mentioned = REASONING_TAGS.into_iter().find(|tags| self.mentions(tags.open) || self.mentions(tags.close));
        let tags @ ReasoningTags { open, close, .. } = mentioned.unwrap_or(&THINK);
        let prompt = render(vec![user.clone()], true);
        let opened_by_prompt = prompt.rfind(open).map(|at| &prompt[at..]).filter(|end| end.trim_end() == *open);
        let finished = render(vec![user.clone(), json!({"role": "assistant", "content": SENTINEL})], false);
        let opens_last_turn =
            finished.split_once(SENTINEL).is_some_and(|(before, _)| before.trim_end().ends_with(open));
        let opening = opened_by_prompt.map_or(tags.opening(), String::from);
        let tagged = format!("{open}{SENTINEL}{close}A");
        let call = json!({"id": "call00000", "type": "function", "function": {"name": "f", "arguments": {}}});
        let shows_field_beside_call = |field: &&str| {
            shows_sentinel(json!({"role": "assistant", "content": "", "tool_calls": [call], *field: SENTINEL}))
        };
        ReasoningStyle {
            field: REASONING_FIELDS.into_iter().find(shows_field),
            field_beside_calls: REASONING_FIELDS.into_iter().find(shows_field_beside_call),
            tags,
            alters_tagged_reasoning: opens_last_turn
                || !shows_sentinel(json!({"role": "assistant", "content": tagged})),
            uses_tags: mentioned.is_some(),
            opening: if opens_last_turn { String::new() } else { opening },
            shows_text_beside_last_call: shows_sentinel(
                json!({"role": "assistant", "content": SENTINEL, "tool_calls": [call]}),
            ),
        }
    }

    /// Returns whether the source of any template contains `text`.
    pub fn mentions(&self, text: &str) -> bool {
        self.templates.values().any(|template| template.source().contains(text))
    }

    /// Returns whether the model continues a prompt's final assistant message, instead of starting a new one.
    pub fn continues_final_message(&self) -> bool {
        self.continued_field.is_some() || !self.has_template()
    }

    fn template(&self, has_tools: bool) -> Result<&Template> {
        let template = self.templates.get(TOOL_USE).filter(|_| has_tools).or(self.templates.get(DEFAULT_TEMPLATE));
        template.context("there are no tools, and the model's only chat template is for tools; set data.chat_template")
    }

    /// Renders a chat. With `is_prompt`, the text ends where the model starts to generate. A model without a template
    /// gets the messages' contents, one per line.
    pub fn render(&self, messages: Vec<Value>, inputs: TemplateInputs, is_prompt: bool) -> Result<String> {
        self.render_with(self.variables.clone(), messages, inputs, is_prompt)
    }

    /// Renders a finished chat with [`SENTINEL`] on both sides of each `{% generation %}` block. Returns `None` if the
    /// template has no such blocks.
    pub fn render_with_generation_marks(&self, messages: &[Value], inputs: TemplateInputs) -> Result<Option<String>> {
        if !self.mentions("endgeneration") {
            return Ok(None);
        }
        let mut variables = self.variables.clone();
        variables.extend([GENERATION_START, GENERATION_END].map(|name| (name.into(), SENTINEL.into())));
        let text = self.render_with(variables, messages.into(), inputs, false)?;
        Ok(text.contains(SENTINEL).then_some(text))
    }

    fn render_with(
        &self,
        mut variables: Map<String, Value>,
        mut messages: Vec<Value>,
        inputs: TemplateInputs,
        is_prompt: bool,
    ) -> Result<String> {
        if !self.has_template() {
            return Ok(messages.iter().map(|message| content_text(&message["content"])).collect::<Vec<_>>().join("\n"));
        }
        let ends_with_reply = messages.last().is_some_and(|last| last["role"] == "assistant");
        let continued_field = self.continued_field.as_deref().filter(|_| is_prompt && ends_with_reply);
        variables.extend(inputs.args.cloned().unwrap_or_default());
        if let Some(tools) = inputs.tools {
            variables.insert("tools".into(), tools.into());
        }
        if !is_prompt || continued_field.is_some() {
            variables["add_generation_prompt"] = false.into();
        }
        let template = self.template(!variables["tools"].is_null())?;
        if let Some(style) = CallsInContent::of(template) {
            messages = style.rewrite(messages)?;
        }
        let mut render = |messages: Vec<Value>| {
            variables.insert("messages".into(), messages.into());
            template.render(&variables)
        };

        flatten_unsupported_parts(&mut messages, &mut render);
        if let Some((field, last)) = continued_field.zip(messages.last_mut()) {
            append_sentinel(last, field)?;
        }
        let mut text = render_with_null_content(messages, &mut render)?;
        if let Some(field) = continued_field {
            let end = text.rfind(SENTINEL).with_context(|| {
                format!("the chat template leaves out the last message's `{field}`, so it cannot be continued")
            })?;
            // The sentinel is followed by a space. If the template trimmed that, it would have trimmed the message too.
            let is_trimmed = !text[end + SENTINEL.len()..].starts_with(' ');
            text.truncate(if is_trimmed { text[..end].trim_end().len() } else { end });
        }
        Ok(text)
    }
}

/// Renders messages whose content may be null, as it is beside a tool call in OpenAI's API. As in transformers, the
/// template gets no `content` then. Many templates fail without it or print a placeholder, and those get an empty string.
fn render_with_null_content(
    mut messages: Vec<Value>,
    render: &mut impl FnMut(Vec<Value>) -> Result<String>,
) -> Result<String> {
    if messages.iter().all(|message| !message["content"].is_null()) {
        return render(messages);
    }
    for fields in messages.iter_mut().filter_map(Value::as_object_mut) {
        fields.retain(|name, value| name != "content" || !value.is_null());
    }
    let with_null = render(messages.clone());
    for message in messages.iter_mut().filter(|message| message["content"].is_null()) {
        message["content"] = "".into();
    }
    let Ok(with_null) = with_null else { return render(messages) };
    let count_nones = |text: &str| text.matches("None").count() + text.matches("null").count();
    if count_nones(&with_null) > 0
        && let Ok(with_empty) = render(messages)
        && count_nones(&with_empty) < count_nones(&with_null)
    {
        return Ok(with_empty);
    }
    Ok(with_null)
}

/// Appends [`SENTINEL`] and a space to the field that the model will continue, to find where it ends once rendered.
fn append_sentinel(message: &mut Value, field: &str) -> Result<()> {
    let text = match message.get_mut(field) {
        Some(Value::Array(parts)) => parts.last_mut().and_then(|part| part.get_mut("text")),
        text => text,
    };
    let Some(Value::String(text)) = text else { bail!("the last message has no `{field}` to continue") };
    *text += &format!("{SENTINEL} ");
    Ok(())
}

/// Concatenates content parts into one string, except for the roles whose parts the template supports. A template that
/// does not expect a list fails, drops the message, or prints the list's brackets.
fn flatten_unsupported_parts(messages: &mut [Value], render: &mut impl FnMut(Vec<Value>) -> Result<String>) {
    let has_parts = |message: &Value| message["content"].is_array();
    let roles: BTreeSet<String> = messages.iter().filter(|message| has_parts(message)).map(role_of).collect();
    if roles.is_empty() {
        return;
    }
    let mut supported = Vec::new();
    if let Some(found) = roles_supporting_parts(messages, &roles, render) {
        supported = found;
    } else {
        // The parts of some role make the template fail, so each role is tried alone.
        for role in roles {
            supported.extend(roles_supporting_parts(messages, &[role].into(), render).unwrap_or_default());
        }
    }
    for message in messages {
        if has_parts(message) && !supported.contains(&role_of(message)) {
            message["content"] = content_text(&message["content"]).into();
        }
    }
}

/// Renders the chat with parts only for the `tried` roles, and returns those whose parts come out as plain text.
/// Returns `None` if the template fails.
fn roles_supporting_parts(
    messages: &[Value],
    tried: &BTreeSet<String>,
    render: &mut impl FnMut(Vec<Value>) -> Result<String>,
) -> Option<Vec<String>> {
    let mut probe = messages.to_vec();
    for message in &mut probe {
        let role = role_of(message);
        message["content"] = if message["content"].is_array() && tried.contains(&role) {
            json!([{"type": "text", "text": format!("{SENTINEL}{role}")}])
        } else {
            content_text(&message["content"]).into()
        };
    }
    let text = render(probe).ok()?;
    let follows = |start: &str, role: &str| text.contains(&format!("{start}{SENTINEL}{role}"));
    let is_supported =
        |role: &&String| follows("", role) && !follows("'text': '", role) && !follows("\"text\": \"", role);
    Some(tried.iter().filter(is_supported).cloned().collect())
}

fn role_of(message: &Value) -> String {
    message["role"].as_str().unwrap_or_default().to_owned()
}
