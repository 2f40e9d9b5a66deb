//! Reads a request of OpenAI's API. Each parameter takes effect, or cannot change the result, or is refused.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use rlhf_data::{for_template, require_variables};
use rlhf_model::{Penalties, Sampling};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::completion::{Ask, Input, Refusal};

/// Of responses in one request.
pub const MOST_RESPONSES: usize = 128;
const MOST_STOPS: usize = 16;
const MOST_STOP_BYTES: usize = 1024;
const MOST_ALTERNATIVES: usize = 20;
/// Of log-probabilities in a reply that is no stream. Each takes some 600 bytes until it is sent.
const MAX_LOG_PROBS: usize = 1 << 18;
/// That a body may take once it is parsed, as [`parsed_bytes`] estimates it.
const MAX_PARSED_BYTES: usize = 32 << 20;
/// Below it the logits could overflow, and the likeliest token is as good as certain.
const LEAST_TEMPERATURE: f32 = 1e-4;
/// As OpenAI has it.
const COMPLETION_TOKENS: usize = 16;

/// These only label a request.
const LABELS: [&str; 7] =
    ["model", "user", "metadata", "service_tier", "safety_identifier", "prompt_cache_key", "prompt_cache_retention"];
/// What we lack, each with the value that asks for nothing.
const LACKING: [(&str, &str); 6] = [
    ("response_format", r#"{"type": "text"}"#),
    ("modalities", r#"["text"]"#),
    ("store", "false"),
    ("best_of", "1"),
    ("suffix", r#""""#),
    ("functions", "[]"),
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
    /// Whether each response starts with its prompt.
    pub echoes: bool,
    /// Whether it has nothing else, since `max_tokens` is 0.
    pub only_echoes: bool,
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

    fn penalties(&mut self) -> Result<Option<Arc<Penalties>>, Refusal> {
        let logit_bias: BTreeMap<u32, f32> = self.take("logit_bias")?.unwrap_or_default();
        if logit_bias.values().any(|bias| bias.abs() > 100.0) {
            return Err(Refusal::invalid("logit_bias", "each must be from -100 to 100"));
        }
        let penalties = Penalties {
            presence: self.within("presence_penalty", -2.0..=2.0)?.unwrap_or(0.0),
            frequency: self.within("frequency_penalty", -2.0..=2.0)?.unwrap_or(0.0),
            repetition: self.within("repetition_penalty", 0.01..=100.0)?.unwrap_or(1.0),
            min_p: self.within("min_p", 0.0..=1.0)?.unwrap_or(0.0),
            logit_bias,
        };
        Ok((penalties != Penalties::default()).then(|| penalties.into()))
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
    if parsed_bytes(body) > MAX_PARSED_BYTES {
        return Err(Refusal::new(413, "body_too_large", "the body has too many JSON values; send fewer at once"));
    }
    let mut fields = Fields(serde_json::from_slice(body).map_err(malformed)?);
    let (inputs, alternatives, most_calls, usual_tokens) = if is_chat {
        let input = Input::Chat {
            messages: fields.read("messages", messages)?,
            tools: fields.read("tools", tools)?,
            args: fields.read("chat_template_kwargs", template_args)?,
        };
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
    let echoes = fields.flag("echo")?;
    if echoes && is_chat {
        return Err(Refusal::invalid("echo", "it is for /completions only"));
    }
    let lengths = usize::from(!echoes)..=u32::MAX as usize;
    let [newer, older] = ["max_completion_tokens", "max_tokens"].map(|name| fields.within(name, lengths.clone()));
    let max_tokens = newer?.or(older?).or(usual_tokens);
    let form = Form {
        is_chat,
        streams: fields.flag("stream")?,
        streams_usage: fields.take::<Value>("stream_options")?.is_some_and(|options| options["include_usage"] == true),
        has_log_probs: alternatives.is_some(),
        has_token_ids: fields.flag("return_token_ids")?,
        echoes,
        only_echoes: max_tokens == Some(0),
    };
    let shared = Ask {
        sampling: Some(fields.sampling(usual)?),
        penalties: fields.penalties()?,
        max_tokens: max_tokens.map(|tokens| tokens.max(1)),
        scores_prompt: echoes && form.has_log_probs,
        max_scored_tokens: match alternatives {
            Some(count) if echoes || !form.streams => MAX_LOG_PROBS / inputs.len() / (1 + count),
            _ => usize::MAX,
        },
        stop: fields.read("stop", stops)?,
        ignores_end: fields.flag("ignore_eos")?,
        alternatives: alternatives.unwrap_or(0),
        most_calls,
        streams_text: form.streams,
        ..Ask::new(Input::Ids(Vec::new()), [0; 4])
    };
    fields.refuse_the_rest()?;
    let streams = |prompt: u64| (0..n as u64).map(|index| [seed, turn, prompt, index]).collect();
    let asks =
        inputs.into_iter().zip(0..).map(|(input, prompt)| Ask { input, streams: streams(prompt), ..shared.clone() });
    Ok(Request { asks: asks.collect(), form })
}

/// Besides its strings' own text. A body of tiny objects takes fifty times its size.
fn parsed_bytes(body: &[u8]) -> usize {
    let mut bytes = body.iter();
    let mut is_in_string = false;
    let mut total = 0;
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => is_in_string = !is_in_string,
            b'\\' => _ = bytes.next(),
            b'{' | b'[' if !is_in_string => total += 384,
            b',' | b':' if !is_in_string => total += 64,
            _ => {}
        }
    }
    total
}

fn template_args(given: Value) -> anyhow::Result<Option<Map<String, Value>>> {
    let args: Map<String, Value> = serde_json::from_value::<Option<_>>(given)?.unwrap_or_default();
    require_variables(&args)?;
    Ok((!args.is_empty()).then_some(args))
}

fn messages(given: Value) -> anyhow::Result<Vec<Value>> {
    let Value::Array(items) = given else { bail!("it must be a list of messages") };
    ensure!(!items.is_empty(), "it is empty");
    let read = |(item, number)| message(item).with_context(|| format!("message {number}"));
    items.into_iter().zip(1..).map(read).collect()
}

fn message(mut item: Value) -> anyhow::Result<Value> {
    ensure!(item.is_object(), "it is not an object");
    match item["role"].as_str() {
        Some("assistant") if item["content"].is_null() => item["content"] = "".into(),
        Some("system" | "developer" | "user" | "assistant" | "tool") => {}
        _ => bail!("its `role` is none of system, developer, user, assistant and tool"),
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
