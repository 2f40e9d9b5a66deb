//! Turns a request body into internal requests, and reads the parameters that all formats share.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::ensure;
use rlhf_model::{Penalties, Sampling};
use serde_json::{Value, json};

use super::format::{FormatParams, MAX_CHOICES, ResponseOptions, WireFormat};
use super::params::Params;
use crate::error::ApiError;
use crate::request::{CompletionRequest, PromptInput};

const MAX_STOP_STRINGS: usize = 16;
const MAX_STOP_STRING_BYTES: usize = 1024;
/// The maximum number of log-probabilities in a response that is not streamed. Each takes about 600 bytes until it is
/// sent.
const MAX_LOG_PROBS: usize = 1 << 18;
/// A lower temperature is treated as 0. The scaled logits could overflow, and sampling is greedy in effect anyway.
const MIN_TEMPERATURE: f32 = 1e-4;

/// The values for parameters that a request leaves out.
pub struct RequestDefaults {
    pub sampling: Sampling,
    pub seed: u64,
    /// Gives each request that has no `seed` its own random streams.
    pub request_number: u64,
}

/// Returns an internal request for each prompt in the body, and the options for writing the response.
pub fn parse_body<F: WireFormat>(
    body: &[u8],
    defaults: RequestDefaults,
) -> Result<(Vec<CompletionRequest>, ResponseOptions), ApiError> {
    let mut params = Params::from_body(body)?;
    let FormatParams { prompts, top_log_probs, max_tool_calls } = F::parse(&mut params)?;
    let n = params.take_in_range("n", 1..=MAX_CHOICES / prompts.len())?.unwrap_or(1);
    let (seed, request_number) = match params.take::<i64>("seed")? {
        Some(seed) => (seed as u64, 0),
        None => (defaults.seed, defaults.request_number),
    };
    let echo = params.take_flag("echo")?;
    if echo && !F::SUPPORTS_ECHO {
        return Err(ApiError::invalid("echo", "it is for /completions only"));
    }
    let max_tokens = take_max_tokens(&mut params, echo)?.or(F::DEFAULT_MAX_TOKENS);
    let options = ResponseOptions {
        stream: params.take_flag("stream")?,
        stream_usage: params.take::<Value>("stream_options")?.is_some_and(|options| options["include_usage"] == true),
        log_probs: top_log_probs.is_some(),
        token_ids: params.take_flag("return_token_ids")?,
        echo,
        echo_only: max_tokens == Some(0),
    };
    let max_log_prob_tokens = match top_log_probs {
        Some(count) if echo || !options.stream => MAX_LOG_PROBS / prompts.len() / (1 + count),
        _ => usize::MAX,
    };
    let template = CompletionRequest {
        input: PromptInput::Ids(Vec::new()),
        stream_keys: Vec::new(),
        sampling: Some(take_sampling(&mut params, defaults.sampling)?),
        penalties: take_penalties(&mut params)?,
        // The engine always samples one token. With `echo_only`, the writer leaves it out.
        max_tokens: max_tokens.map(|tokens| tokens.max(1)),
        wants_prompt_log_probs: echo && options.log_probs,
        max_log_prob_tokens,
        stop: params.take_with("stop", parse_stop_strings)?,
        ignore_eos: params.take_flag("ignore_eos")?,
        top_log_probs: top_log_probs.unwrap_or(0),
        max_tool_calls,
        streams_text: options.stream,
        is_retry: false,
    };
    params.reject_unsupported()?;

    let mut requests = Vec::new();
    for (prompt_index, input) in prompts.into_iter().enumerate() {
        let stream_keys = (0..n as u64).map(|sample| [seed, request_number, prompt_index as u64, sample]).collect();
        requests.push(CompletionRequest { input, stream_keys, ..template.clone() });
    }
    Ok((requests, options))
}

fn take_max_tokens(params: &mut Params, echo: bool) -> Result<Option<usize>, ApiError> {
    let minimum = if echo { 0 } else { 1 };
    let max_completion_tokens = params.take_in_range("max_completion_tokens", minimum..=u32::MAX as usize)?;
    let max_tokens = params.take_in_range("max_tokens", minimum..=u32::MAX as usize)?;
    Ok(max_completion_tokens.or(max_tokens))
}

fn take_sampling(params: &mut Params, default: Sampling) -> Result<Sampling, ApiError> {
    let mut temperature = params.take_in_range("temperature", 0.0..=2.0)?.unwrap_or(default.temperature);
    if temperature < MIN_TEMPERATURE {
        temperature = 0.0;
    }
    let top_p = params.take_in_range("top_p", 0.0..=1.0)?.unwrap_or(default.top_p);
    let top_k = match params.take_in_range("top_k", -1..=i64::from(i32::MAX))? {
        None => default.top_k,
        // As in vLLM, 0 and -1 turn top-k off.
        Some(-1 | 0) => None,
        Some(k) => Some(k as usize),
    };
    Ok(Sampling { temperature, top_k, top_p })
}

/// Returns `None` if no penalty has any effect.
fn take_penalties(params: &mut Params) -> Result<Option<Arc<Penalties>>, ApiError> {
    let logit_bias: BTreeMap<u32, f32> = params.take("logit_bias")?.unwrap_or_default();
    if logit_bias.values().any(|bias| bias.abs() > 100.0) {
        return Err(ApiError::invalid("logit_bias", "each bias must be from -100 to 100"));
    }
    let penalties = Penalties {
        presence: params.take_in_range("presence_penalty", -2.0..=2.0)?.unwrap_or(0.0),
        frequency: params.take_in_range("frequency_penalty", -2.0..=2.0)?.unwrap_or(0.0),
        repetition: params.take_in_range("repetition_penalty", 0.01..=100.0)?.unwrap_or(1.0),
        min_p: params.take_in_range("min_p", 0.0..=1.0)?.unwrap_or(0.0),
        logit_bias,
    };
    Ok(if penalties == Penalties::default() { None } else { Some(penalties.into()) })
}

fn parse_stop_strings(value: Value) -> anyhow::Result<Vec<String>> {
    let list = if value.is_string() { json!([value]) } else { value };
    let strings = serde_json::from_value::<Option<Vec<String>>>(list)?.unwrap_or_default();
    let have_valid_lengths = strings.iter().all(|string| (1..=MAX_STOP_STRING_BYTES).contains(&string.len()));
    ensure!(
        strings.len() <= MAX_STOP_STRINGS && have_valid_lengths,
        "there may be up to {MAX_STOP_STRINGS} stop strings, each of 1 to {MAX_STOP_STRING_BYTES} bytes"
    );
    Ok(strings)
}
