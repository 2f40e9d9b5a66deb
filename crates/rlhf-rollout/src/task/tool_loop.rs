//! The tool loop, for TRL's tools and environments and for verl's tools. It samples a reply, runs the reply's tool
//! calls, appends their results, and repeats until a reply has no calls.

use std::sync::Arc;

use anyhow::{Context, Result};
use rlhf_data::{Conversation, ToolCall, content_text};
use rlhf_serve::{ApiError, CompletionRequest, FinishReason, PromptInput, ToolChoice};
use rlhf_settings::Side;
use rlhf_track::console::masked;
use serde_json::{Value, json};

use super::context::EpisodeContext;
use super::result::read_result;
use super::workers::TaskWorker;
use crate::tool_catalog::{ToolCatalog, tool_name};

pub struct ToolLoop {
    pub catalog: Arc<ToolCatalog>,
    /// Whether the reward function runs in the workers, because it reads their environments.
    pub runs_reward_function: bool,
    pub max_turns: usize,
}

impl ToolLoop {
    pub async fn run_episode(
        &self,
        context: &EpisodeContext,
        worker: &mut TaskWorker,
        conversation: &mut Conversation,
    ) -> Result<()> {
        let mut messages = self.reset(context, worker).await?;
        let prompt_end = messages.len();
        let mut last_reply_end = messages.len();
        for turn in 1.. {
            let mut stream = match context.service.start_turn(self.request(context, &messages), &context.recording) {
                // If the tool results exceed the length limit, they are left out and the episode ends.
                Err(ApiError { code: ApiError::CONTEXT_LENGTH_EXCEEDED, .. }) if turn > 1 => break,
                stream => stream?,
            };
            let reply = stream.replies().await?.pop().context("there is no reply")?;
            messages.push(reply.message);
            last_reply_end = messages.len();
            if reply.parsed.calls.is_empty() || reply.finish == FinishReason::Length || turn == self.max_turns {
                break;
            }
            let results = self.call_tools(&reply.parsed.calls, &messages, context, worker, conversation).await?;
            messages.extend(results);
        }

        let arguments = json!({"prompt": messages[..prompt_end], "completion": messages[prompt_end..last_reply_end]});
        let result = worker.call("finish", arguments, None, context.watchdog()).await.context("in its reward")?;
        conversation.score = read_result(result["score"].clone(), &context.recording)?;
        conversation.extra_info = serde_json::from_value(result["extra_info"].clone()).unwrap_or_default();
        Ok(())
    }

    /// Prepares the worker for the episode, and returns the prompt's messages. As in TRL, an environment's first
    /// observation is appended to the last of them.
    async fn reset(&self, context: &EpisodeContext, worker: &mut TaskWorker) -> Result<Vec<Value>> {
        let row = &context.recording.example.row;
        let tool_names: Vec<&str> = row.tool_schemas().unwrap_or_default().iter().map(tool_name).collect();
        let arguments = json!({
            "row": context.row_json(),
            "extra_info": row.extra_as_json(),
            "tools": tool_names,
            "environment": self.catalog.environment_name(row)?,
        });
        let observation =
            worker.call("reset", arguments, Some(context.seed()), context.watchdog()).await.context("in `reset`")?;
        let mut messages = row.messages();
        if let Some(text) = observation.as_str()
            && let Some(last) = messages.last_mut()
        {
            last["content"] = (content_text(&last["content"]) + text).into();
        }
        Ok(messages)
    }

    fn request(&self, context: &EpisodeContext, messages: &[Value]) -> CompletionRequest {
        let row = &context.recording.example.row;
        let input = PromptInput::Chat {
            messages: messages.to_vec(),
            tools: row.tool_schemas().map(<[Value]>::to_vec),
            args: row.template_args.clone(),
        };
        CompletionRequest { tool_choice: self.tool_choice(), ..CompletionRequest::new(input, context.recording.key) }
    }

    pub fn tool_choice(&self) -> ToolChoice {
        ToolChoice::up_to(self.catalog.settings.max_parallel_calls.unwrap_or(usize::MAX))
    }

    /// Runs a reply's tool calls, and returns a tool message for each. A malformed call gets an error message.
    pub async fn call_tools(
        &self,
        calls: &[Result<ToolCall, String>],
        messages: &[Value],
        context: &EpisodeContext,
        worker: &mut TaskWorker,
        conversation: &mut Conversation,
    ) -> Result<Vec<Value>> {
        let mut valid_calls = Vec::new();
        let mut names = Vec::new();
        for call in calls.iter().flatten() {
            valid_calls.push(json!({"name": call.name, "arguments": call.arguments_json}));
            names.push(format!("`{}`", call.name));
        }
        let arguments = json!({"calls": valid_calls, "messages": messages});
        let results = worker.call("call", arguments, None, context.watchdog()).await;
        let results = results.with_context(|| format!("in {}", names.join(" or ")))?;
        let mut results = serde_json::from_value::<Vec<Value>>(results)?.into_iter();

        let mut tool_messages = Vec::new();
        for call in calls {
            let message = match call {
                Ok(call) => {
                    let result = results.next().unwrap_or_default();
                    // Secrets are masked before truncation, which could otherwise leave half of one.
                    let mut text = masked(result["text"].as_str().unwrap_or_default());
                    match result["error"].as_str() {
                        Some(error) => conversation.call_errors.push(masked(error)),
                        None => text = self.truncate_result(text),
                    }
                    self.tool_message(&call.name, text)
                }
                Err(reason) => {
                    self.tool_message("unknown", format!("Error: the tool call cannot be read, since {reason}"))
                }
            };
            tool_messages.push(message);
        }
        Ok(tool_messages)
    }

    /// Builds the message for a tool's result. TRL's messages name the tool, and verl's do not.
    pub fn tool_message(&self, name: &str, text: String) -> Value {
        if self.catalog.settings.are_verls() {
            json!({"role": "tool", "content": text})
        } else {
            json!({"role": "tool", "name": name, "content": text})
        }
    }

    /// Truncates a result to `tools.max_result_length` characters, and marks the cut as verl does.
    fn truncate_result(&self, text: String) -> String {
        let settings = &self.catalog.settings;
        let length = text.chars().count();
        let max_length = match settings.max_result_length {
            Some(max_length) if length > max_length => max_length,
            _ => return text,
        };
        let head = |count| text.chars().take(count).collect::<String>();
        let tail = |count| text.chars().skip(length - count).collect::<String>();
        match settings.truncation {
            Side::Left => format!("(truncated)...{}", tail(max_length)),
            Side::Right => format!("{}...(truncated)", head(max_length)),
            Side::Middle => format!("{}...(truncated)...{}", head(max_length / 2), tail(max_length / 2)),
        }
    }
}
