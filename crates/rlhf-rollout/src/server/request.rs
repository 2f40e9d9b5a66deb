//! Reads a request of OpenAI's API. Each parameter takes effect, or cannot change the result, or is refused.

use std::ops::RangeInclusive;

use anyhow::{Context, bail, ensure};
use rlhf_data::for_template;
use rlhf_model::Sampling;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::completion::{Ask, Input, Refusal};

/// Of responses in one request.
pub const MOST_RESPONSES: usize = 128;
const MOST_STOPS: usize = 16;
const MOST_STOP_BYTES: usize = 1024;
const MOST_ALTERNATIVES: usize = 20;
/// Below it the logits could overflow, and the likeliest token is as good as certain.
const LEAST_TEMPERATURE: f32 = 1e-4;
/// As OpenAI has it.
const COMPLETION_TOKENS: usize = 16;

/// These only label a request.
const LABELS: [&str; 7] =
    ["model", "user", "metadata", "service_tier", "safety_identifier", "prompt_cache_key", "prompt_cache_retention"];
/// What we lack, each with the value that asks for nothing.
const LACKING: [(&str, &str); 13] = [
    ("frequency_penalty", "0"),
    ("presence_penalty", "0"),
    ("repetition_penalty", "1"),
    ("min_p", "0"),
    ("logit_bias", "{}"),
    ("response_format", r#"{"type": "text"}"#),
    ("modalities", r#"["text"]"#),
    ("store", "false"),
    ("echo", "false"),
    ("best_of", "1"),
    ("suffix", r#""""#),
    ("functions", "[]"),
    ("chat_template_kwargs", "{}"),
];

pub struct Request {
    /// One for each prompt.
    pub asks: Vec<Ask>,
    pub form: Form,
}

/// How to answer.
#[derive(Clone, Copy)]
pub struct Form {
    pub is_chat: bool,
    pub streams: bool,
    pub streams_usage: bool,
    pub has_log_probs: bool,
    pub has_token_ids: bool,
}

struct Fields(Map<String, Value>);

impl Fields {
    fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>, Refusal> {
        serde_json::from_value(self.0.remove(name).unwrap_or_default()).map_err(|error| Refusal::invalid(name, error))
    }

    fn flag(&mut self, name: &str) -> Result<bool, Refusal> {
        Ok(self.take(name)?.unwrap_or(false))
    }

    fn within<T>(&mut self, name: &str, range: RangeInclusive<T>) -> Result<Option<T>, Refusal>
    where
        T: DeserializeOwned + PartialOrd + std::fmt::Display,
    {
        match self.take(name)? {
            Some(value) if !range.contains(&value) => {
                Err(Refusal::invalid(name, format!("it is {value}, not from {} to {}", range.start(), range.end())))
            }
            value => Ok(value),
        }
    }

    fn read<T>(&mut self, name: &str, read: impl FnOnce(Value) -> anyhow::Result<T>) -> Result<T, Refusal> {
        read(self.0.remove(name).unwrap_or_default()).map_err(|error| Refusal::invalid(name, error))
    }

    fn sampling(&mut self, usual: Sampling) -> Result<Sampling, Refusal> {
        let temperature = self.within("temperature", 0.0..=2.0)?.unwrap_or(usual.temperature);
        let top_p = self.within("top_p", 0.0..=1.0)?.unwrap_or(usual.top_p);
        // As in vLLM, 0 and -1 turn it off.
        let top_k =
            self.within("top_k", -1..=i64::from(i32::MAX))?.map_or(usual.top_k, |k| (k > 0).then_some(k as usize));
        Ok(Sampling { temperature: if temperature < LEAST_TEMPERATURE { 0.0 } else { temperature }, top_k, top_p })
    }

    fn most_calls(&mut self) -> Result<usize, Refusal> {
        let most = if self.take("parallel_tool_calls")? == Some(false) { 1 } else { usize::MAX };
        self.read("tool_choice", |choice| match choice.as_str() {
            Some("none") => Ok(0),
            Some("auto") => Ok(most),
            _ if choice.is_null() => Ok(most),
            _ => bail!("rlhf cannot make the model call a tool; use `auto` or `none`"),
        })
    }

    fn refuse_the_rest(self) -> Result<(), Refusal> {
        for (name, value) in self.0.into_iter().filter(|(name, value)| !value.is_null() && !LABELS.contains(&&**name)) {
            let neutral = LACKING.iter().find(|(known, _)| *known == name).map(|(_, neutral)| neutral);
            let is_given = |it: Value| it == value || it.as_f64().is_some_and(|it| value.as_f64() == Some(it));
            if !neutral.and_then(|neutral| serde_json::from_str(neutral).ok()).is_some_and(is_given) {
                let advice = neutral.map_or(String::new(), |neutral| format!(", or give {neutral}"));
                let refusal = Refusal::invalid(&name, format!("rlhf does not support it; leave it out{advice}"));
                return Err(Refusal { code: "unsupported_parameter", ..refusal });
            }
        }
        Ok(())
    }
}

/// `usual` is how to sample, and `seed` what to draw from, unless the request says.
pub fn read(body: &[u8], is_chat: bool, usual: Sampling, seed: [u64; 2]) -> Result<Request, Refusal> {
    let malformed = |error| Refusal::new(400, "invalid_json", format!("the body is not a JSON object: {error}"));
    let mut fields = Fields(serde_json::from_slice(body).map_err(malformed)?);
    let (inputs, alternatives, most_calls, usual_tokens) = if is_chat {
        let input = Input::Chat { messages: fields.read("messages", messages)?, tools: fields.read("tools", tools)? };
        let alternatives = match (fields.flag("logprobs")?, fields.within("top_logprobs", 0..=MOST_ALTERNATIVES)?) {
            (false, Some(1..)) => return Err(Refusal::invalid("top_logprobs", "it needs `logprobs` to be true")),
            (is_wanted, count) => is_wanted.then_some(count.unwrap_or(0)),
        };
        (vec![input], alternatives, fields.most_calls()?, None)
    } else {
        let inputs = fields.read("prompt", prompts)?;
        (inputs, fields.within("logprobs", 0..=MOST_ALTERNATIVES)?, 0, Some(COMPLETION_TOKENS))
    };
    let n = fields.within("n", 1..=MOST_RESPONSES / inputs.len())?.unwrap_or(1);
    let [seed, turn] = fields.take::<i64>("seed")?.map_or(seed, |seed| [seed as u64, 0]);
    let [newer, older] = ["max_completion_tokens", "max_tokens"].map(|name| fields.within(name, 1..=u32::MAX as usize));
    let form = Form {
        is_chat,
        streams: fields.flag("stream")?,
        streams_usage: fields.take::<Value>("stream_options")?.is_some_and(|options| options["include_usage"] == true),
        has_log_probs: alternatives.is_some(),
        has_token_ids: fields.flag("return_token_ids")?,
    };
    let shared = Ask {
        streams: (0..n as u64).map(|index| [seed, turn, 0, index]).collect(),
        sampling: Some(fields.sampling(usual)?),
        max_tokens: newer?.or(older?).or(usual_tokens),
        stop: fields.read("stop", stops)?,
        ignores_end: fields.flag("ignore_eos")?,
        alternatives: alternatives.unwrap_or(0),
        most_calls,
        streams_text: form.streams,
        ..Ask::new(Input::Ids(Vec::new()), [0; 4])
    };
    fields.refuse_the_rest()?;
    Ok(Request { asks: inputs.into_iter().map(|input| Ask { input, ..shared.clone() }).collect(), form })
}

fn messages(given: Value) -> anyhow::Result<Vec<Value>> {
    let Value::Array(items) = given else { bail!("it must be a list of messages") };
    ensure!(!items.is_empty(), "it is empty");
    let read = |(item, number)| message(item).with_context(|| format!("message {number}"));
    items.into_iter().zip(1..).map(read).collect()
}

fn message(mut item: Value) -> anyhow::Result<Value> {
    let fields = item.as_object_mut().context("it is not an object")?;
    fields.retain(|name, value| !value.is_null() && (name != "tool_calls" || *value != json!([])));
    match item["role"].as_str() {
        Some("developer") => item["role"] = "system".into(),
        Some("assistant") if item["content"].is_null() => item["content"] = "".into(),
        Some("system" | "user" | "assistant" | "tool") => {}
        _ => bail!("its `role` is none of system, developer, user, assistant and tool"),
    }
    if let Some(calls) = item.get_mut("tool_calls") {
        for call in calls.as_array_mut().context("its `tool_calls` is not a list")? {
            // They are JSON in a string on the wire, and a mapping in templates.
            let arguments = call.pointer_mut("/function/arguments").context("a call has no `function.arguments`")?;
            if let Some(parsed) = arguments.as_str().and_then(|text| serde_json::from_str(text).ok()) {
                *arguments = parsed;
            }
        }
    }
    for_template(&item)
}

fn tools(given: Value) -> anyhow::Result<Option<Vec<Value>>> {
    let tools: Vec<Value> = serde_json::from_value::<Option<_>>(given)?.unwrap_or_default();
    let is_function = |tool: &Value| tool["type"] == "function" && tool["function"]["name"].is_string();
    ensure!(tools.iter().all(is_function), "each needs the `type` function, and a `function` with a `name`");
    Ok((!tools.is_empty()).then_some(tools))
}

fn prompts(given: Value) -> anyhow::Result<Vec<Input>> {
    let one = |prompt: &Value| match prompt {
        Value::String(text) => Some(Input::Text(text.clone())),
        ids => serde_json::from_value(ids.clone()).ok().map(Input::Ids),
    };
    let all = one(&given).map(|input| vec![input]).or_else(|| given.as_array()?.iter().map(one).collect());
    let all = all.context("it must be text or token ids, or a list of either")?;
    ensure!(all.len() <= MOST_RESPONSES, "there are more than {MOST_RESPONSES}");
    Ok(all)
}

fn stops(given: Value) -> anyhow::Result<Vec<String>> {
    let stops: Option<Vec<String>> = serde_json::from_value(if given.is_string() { json!([given]) } else { given })?;
    let stops = stops.unwrap_or_default();
    ensure!(
        stops.len() <= MOST_STOPS && stops.iter().all(|stop| (1..=MOST_STOP_BYTES).contains(&stop.len())),
        "there may be up to {MOST_STOPS}, each of 1 to {MOST_STOP_BYTES} bytes"
    );
    Ok(stops)
}
