//! Splits a multi-turn episode's messages into its prompt and its completion.

use serde_json::Value;

/// Returns how many of an episode's messages come before the policy's first reply, or `None` if it has no reply.
/// Assistant messages that the row's own prompt already has are part of the prompt.
pub fn prompt_message_count(episode_messages: &[Value], row_messages: &[Value]) -> Option<usize> {
    let is_assistant = |message: &Value| message["role"] == "assistant";
    let given_replies = row_messages.iter().filter(|message| is_assistant(message)).count();
    (0..episode_messages.len()).filter(|&index| is_assistant(&episode_messages[index])).nth(given_replies)
}
