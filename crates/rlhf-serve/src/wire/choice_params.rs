//! Turns the body of a request for `choices` into internal requests.

use serde_json::Value;

use super::RequestContext;
use super::choice::{ChoiceFormat, FormatParams, MAX_CHOICES, ResponseOptions};
use super::common_params::{parse_stop_strings, take_request, take_token_limit};
use super::params::Params;
use crate::error::ApiError;
use crate::request::{CompletionRequest, PromptInput};

/// The maximum number of log-probabilities in a response that is not streamed. Each takes about 600 bytes until it is
/// sent.
const MAX_LOG_PROBS: usize = 1 << 18;

/// Returns an internal request for each prompt in the body, and the options for writing the response.
pub fn take_requests<F: ChoiceFormat>(
    params: &mut Params,
    context: &RequestContext,
) -> Result<(Vec<CompletionRequest>, ResponseOptions), ApiError> {
    let FormatParams { prompts, top_log_probs, tool_choice, response_schema } = F::parse(params)?;
    let common = take_request(params, PromptInput::Ids(Vec::new()), context)?;
    let n = params.take_in_range("n", 1..=MAX_CHOICES / prompts.len())?.unwrap_or(1);
    let echo = params.take_flag("echo")?;
    if echo && !F::SUPPORTS_ECHO {
        return Err(ApiError::invalid("echo", "it is for /completions only"));
    }
    let max_tokens = take_max_tokens(params, echo)?.or(F::DEFAULT_MAX_TOKENS);
    let options = ResponseOptions {
        stream: common.streams_text,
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
        // The engine always samples one token. With `echo_only`, the writer leaves it out.
        max_tokens: max_tokens.map(|tokens| tokens.max(1)),
        wants_prompt_log_probs: echo && options.log_probs,
        max_log_prob_tokens,
        stop: params.take_with("stop", parse_stop_strings)?,
        top_log_probs: top_log_probs.unwrap_or(0),
        tool_choice,
        // The content must be nothing but the JSON.
        separates_reasoning: response_schema.is_some(),
        response_schema,
        ..common
    };

    let [seed, request_number, ..] = template.stream_keys[0];
    let mut requests = Vec::new();
    for (prompt_index, input) in prompts.into_iter().enumerate() {
        let stream_keys = (0..n as u64).map(|sample| [seed, request_number, prompt_index as u64, sample]).collect();
        requests.push(CompletionRequest { input, stream_keys, ..template.clone() });
    }
    Ok((requests, options))
}

fn take_max_tokens(params: &mut Params, echo: bool) -> Result<Option<usize>, ApiError> {
    let minimum = if echo { 0 } else { 1 };
    let max_completion_tokens = take_token_limit(params, "max_completion_tokens", minimum)?;
    Ok(max_completion_tokens.or(take_token_limit(params, "max_tokens", minimum)?))
}
