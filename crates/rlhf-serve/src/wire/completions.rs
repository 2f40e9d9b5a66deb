//! The format of `/v1/completions`.

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};

use super::choice::{Choice, ChoiceFormat, FormatParams, MAX_CHOICES, MAX_TOP_LOG_PROBS, TokenLogProbs};
use super::common_params::parse_output_format;
use super::params::Params;
use crate::error::ApiError;
use crate::request::{PromptInput, ToolChoice};

pub struct Completions;

impl ChoiceFormat for Completions {
    const ID_PREFIX: &str = "cmpl";
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = "text_completion";
    /// This is OpenAI's default.
    const DEFAULT_MAX_TOKENS: Option<usize> = Some(16);
    const SUPPORTS_ECHO: bool = true;
    const HAS_TOP_LEVEL_PROMPT_IDS: bool = false;

    fn parse(params: &mut Params) -> Result<FormatParams, ApiError> {
        Ok(FormatParams {
            prompts: params.take_with("prompt", parse_prompts)?,
            top_log_probs: params.take_in_range("logprobs", 0..=MAX_TOP_LOG_PROBS)?,
            tool_choice: ToolChoice::up_to(0),
            response_schema: params.take_with("response_format", |format| parse_output_format(&format))?,
        })
    }

    fn content(choice: &Choice) -> (&'static str, Value) {
        let prompt = match choice.echoed {
            Some(request) => choice.tokenizer.decode(&request.prompt).unwrap_or_default(),
            None => String::new(),
        };
        ("text", (prompt + choice.text).into())
    }

    fn log_probs(choice: &Choice) -> Value {
        let mut texts = Vec::new();
        let mut log_probs = Vec::new();
        let mut top_log_probs = Vec::new();
        let mut positions = Vec::new();
        if let Some(request) = choice.echoed {
            // Nothing predicts the prompt's first token, so it has no log-probability.
            texts.push(choice.token_text(request.prompt[0]));
            log_probs.push(None);
            top_log_probs.push(None);
            for (&token, (log_prob, top)) in request.prompt[1..].iter().zip(&request.prompt_log_probs) {
                positions.push(TokenLogProbs { token, log_prob: *log_prob, top });
            }
        }
        positions.extend(choice.token_log_probs());
        for position in positions {
            // The most likely token is inserted last, so that it wins if several tokens have the same text.
            let mut top = Map::new();
            for &(token, log_prob) in position.top.iter().rev() {
                top.insert(choice.token_text(token), log_prob.into());
            }
            texts.push(choice.token_text(position.token));
            log_probs.push(Some(position.log_prob));
            top_log_probs.push(Some(top));
        }
        json!({"tokens": texts, "token_logprobs": log_probs, "top_logprobs": top_log_probs})
    }
}

fn parse_prompts(value: Value) -> Result<Vec<PromptInput>> {
    if let Some(prompt) = parse_prompt(&value) {
        return Ok(vec![prompt]);
    }
    let prompts: Option<Vec<PromptInput>> = value.as_array().and_then(|items| items.iter().map(parse_prompt).collect());
    let prompts = prompts.context("it must be text or token ids, or a list of either")?;
    ensure!(prompts.len() <= MAX_CHOICES, "there are more than {MAX_CHOICES} prompts");
    Ok(prompts)
}

fn parse_prompt(value: &Value) -> Option<PromptInput> {
    match value {
        Value::String(text) => Some(PromptInput::Text(text.clone())),
        ids => serde_json::from_value(ids.clone()).ok().map(PromptInput::Ids),
    }
}
