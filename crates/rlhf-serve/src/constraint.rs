//! Compiles the grammar for a request with structured output, strict tools or a forced tool call.

use rlhf_data::{GrammarMatcher, ReplyConstraint};
use rlhf_model::{NextMask, TokenMask};
use serde_json::Value;

use crate::error::ApiError;
use crate::request::{CompletionRequest, PromptInput};
use crate::service::ServiceConfig;

pub struct Constraint {
    pub grammar: String,
    /// A matcher at the start of the grammar.
    matcher: GrammarMatcher,
    pub first_mask: TokenMask,
}

impl Constraint {
    /// Returns `None` if any reply will do.
    pub fn new(request: &CompletionRequest, prompt: &[u32], config: &ServiceConfig) -> Result<Option<Self>, ApiError> {
        let choice = &request.tool_choice;
        let tools = callable_tools(request)?;
        let has_strict_tool = tools.iter().any(|tool| tool["function"]["strict"] == true);
        let constrains_calls = choice.is_required || choice.names.is_some() || has_strict_tool;
        if request.response_schema.is_none() && !constrains_calls {
            return Ok(None);
        }
        let is_chat = matches!(request.input, PromptInput::Chat { .. });
        let constraint = ReplyConstraint {
            content_schema: request.response_schema.as_ref(),
            format: config.tool_call_format.as_ref().ok().copied().filter(|_| is_chat),
            tools,
            requires_call: choice.is_required,
            allows_parallel_calls: choice.max_calls > 1,
            reasoning: config.reasoning_start(request, prompt)?,
        };
        let compile = || {
            let grammar = constraint.grammar(&config.tokenizer)?;
            let mut matcher = config.tokenizer.grammar_matcher(&grammar)?;
            anyhow::Ok(Self { first_mask: matcher.mask()?, grammar, matcher })
        };
        let parameter = if request.response_schema.is_some() { "response_format" } else { "tools" };
        compile().map(Some).map_err(|error| ApiError::invalid(parameter, error))
    }

    /// Returns the function that follows one response through the grammar.
    pub fn next_mask(&self) -> NextMask {
        let mut matcher = self.matcher.clone();
        Box::new(move |token| {
            matcher.consume(token)?;
            matcher.mask()
        })
    }
}

fn callable_tools(request: &CompletionRequest) -> Result<Vec<&Value>, ApiError> {
    let choice = &request.tool_choice;
    let offered = if choice.max_calls > 0 { request.input.tools().unwrap_or_default() } else { &[] };
    let find = |name: &String| {
        let tool = offered.iter().find(|tool| tool["function"]["name"] == *name);
        tool.ok_or_else(|| ApiError::invalid("tool_choice", format!("`{name}` is not one of the request's tools")))
    };
    let tools = match &choice.names {
        Some(names) => names.iter().map(find).collect::<Result<_, _>>()?,
        None => Vec::from_iter(offered),
    };
    if choice.is_required && tools.is_empty() {
        return Err(ApiError::invalid("tool_choice", "it requires a call, but the request has no tools"));
    }
    Ok(tools)
}
