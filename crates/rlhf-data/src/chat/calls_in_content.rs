//! Rewrites tool calls for the templates that show tools but ignore `tool_calls`. Their models expect earlier calls in
//! a message's content, as they wrote them.

use anyhow::Result;
use serde_json::{Map, Value, json};

use crate::message::content_text;
use crate::template::Template;

/// The token that starts Granite 3's list of calls.
pub(crate) const GRANITE_OPENER: &str = "<|tool_call|>";

/// The families whose templates need the rewrite.
#[derive(Clone, Copy)]
pub(super) enum CallsInContent {
    /// The content ends with [`GRANITE_OPENER`] and a JSON list of the calls.
    Granite3,
    /// Each call is a message of its own, whose `metadata` is the name and whose content is the arguments. A result has
    /// the role `observation`.
    Glm4,
}

impl CallsInContent {
    pub fn of(template: &Template) -> Option<Self> {
        let mentions = |text: &str| template.source().contains(text);
        if mentions("tool_calls") {
            None
        } else if mentions(GRANITE_OPENER) && mentions("<|start_of_role|>") {
            Some(Self::Granite3)
        } else if mentions("<|observation|>") && mentions("metadata") {
            Some(Self::Glm4)
        } else {
            None
        }
    }

    pub fn rewrite(self, messages: Vec<Value>) -> Result<Vec<Value>> {
        let mut rewritten = Vec::new();
        for mut message in messages {
            let calls = message.as_object_mut().and_then(|fields| fields.shift_remove("tool_calls"));
            let calls = calls.as_ref().and_then(Value::as_array).map_or(&[][..], Vec::as_slice);
            let functions = calls.iter().map(|call| &call["function"]);
            let content = content_text(&message["content"]);
            match self {
                Self::Granite3 => {
                    if !calls.is_empty() {
                        let list = functions.map(|call| json!({"name": call["name"], "arguments": call["arguments"]}));
                        message["content"] = format!("{content}{GRANITE_OPENER}{}", to_json(list.collect())?).into();
                    }
                    rewritten.push(message);
                }
                Self::Glm4 => {
                    if message["role"] == "tool" {
                        message["role"] = "observation".into();
                    }
                    if calls.is_empty() || !content.trim().is_empty() {
                        rewritten.push(message);
                    }
                    for call in functions {
                        let arguments = to_json(call["arguments"].clone())?;
                        rewritten.push(json!({"role": "assistant", "metadata": call["name"], "content": arguments}));
                    }
                }
            }
        }
        Ok(rewritten)
    }
}

/// Writes JSON as a template's `tojson` does, which is how models have seen it.
fn to_json(value: Value) -> Result<String> {
    Template::new("{{ value | tojson }}")?.render(&Map::from_iter([("value".into(), value)]))
}
