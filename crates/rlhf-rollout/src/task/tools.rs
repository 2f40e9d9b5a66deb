//! The loop of turns and calls, for TRL's tools and environments and for verl's tools.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use rlhf_data::{Call, Conversation, Row, flattened};
use rlhf_settings::{AgentLoop, Side, Tools};
use rlhf_track::console::masked;
use serde::Deserialize;
use serde_json::{Value, json};

use super::play::Play;
use super::workers::Worker;
use crate::completion::{Ask, Finish, Input, Refusal};

/// What the user's files hold.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Toolbox {
    pub tools: Vec<Value>,
    pub environments: BTreeMap<String, Environment>,
    /// Whether the reward function reads the environments, and so runs beside them.
    pub runs_reward: bool,
    /// Any others that were imported.
    pub files: Vec<std::path::PathBuf>,
    /// The user's own modules that those import.
    pub modules: Vec<std::path::PathBuf>,
}

#[derive(Deserialize)]
pub struct Environment {
    pub tools: Vec<Value>,
    pub scores: bool,
}

pub struct ToolLoop {
    pub toolbox: Toolbox,
    pub settings: Tools,
    pub max_turns: usize,
}

pub fn name_of(schema: &Value) -> &str {
    schema["function"]["name"].as_str().unwrap_or_default()
}

fn column<'a>(row: &'a Row, name: &str) -> Option<&'a str> {
    row.columns.as_ref()?[name].as_str()
}

impl ToolLoop {
    fn environment(&self, row: &Row) -> Result<Option<(&String, &Environment)>> {
        let all = &self.toolbox.environments;
        let named = column(row, "environment");
        if all.len() < 2 {
            return Ok(all.first_key_value());
        }
        let found = all.iter().find(|(name, _)| named.is_some_and(|named| named.eq_ignore_ascii_case(name)));
        found.map(Some).with_context(|| {
            let names: Vec<&str> = all.keys().map(String::as_str).collect();
            format!(
                "its `environment` column must be one of {}; or name one as `environment_factory` in their file",
                names.join(", ")
            )
        })
    }

    /// The schemas of the tools that a row is offered.
    pub fn offered(&self, row: &Row) -> Result<Vec<Value>> {
        let all = &self.toolbox.tools;
        if !self.settings.are_verls() {
            return Ok(all
                .iter()
                .chain(self.environment(row)?.iter().flat_map(|(_, it)| &it.tools))
                .cloned()
                .collect());
        }
        let has_tools = match column(row, "agent_name") {
            None => self.settings.default_loop == AgentLoop::Tools,
            Some("tool_agent") => true,
            Some("single_turn_agent") => false,
            Some(other) => bail!("its `agent_name` is `{other}`, not tool_agent or single_turn_agent; see agent.path"),
        };
        let find = |name: &Value| {
            let found = all.iter().find(|schema| name == name_of(schema)).cloned();
            found.with_context(|| format!("its `extra_info.tool_selection` names {name}, which is no tool"))
        };
        match row.extra_as_json()["tool_selection"].as_array() {
            _ if !has_tools => Ok(Vec::new()),
            Some(names) if !names.is_empty() => names.iter().map(find).collect(),
            _ => Ok(all.clone()),
        }
    }

    pub async fn play(&self, play: &Play, worker: &mut Worker, conversation: &mut Conversation) -> Result<()> {
        let row = &play.recording.example.row;
        let mut messages = row.messages();
        let tools = row.tool_schemas().map(<[Value]>::to_vec);
        let names: Vec<&str> = tools.iter().flatten().map(name_of).collect();
        let environment = self.environment(row)?.map(|(name, _)| name);
        let arguments =
            json!({"row": play.row(), "extra_info": row.extra_as_json(), "tools": names, "environment": environment});
        let observation =
            worker.ask("reset", arguments, Some(play.seed()), play.watchdog()).await.context("in `reset`")?;
        if let (Some(text), Some(last)) = (observation.as_str(), messages.last_mut()) {
            last["content"] = (flattened(&last["content"]) + text).into();
        }

        let prompt = messages.len();
        let mut answered = messages.len();
        for turn in 1.. {
            let ask = Ask::new(
                Input::Chat { messages: messages.clone(), tools: tools.clone(), args: row.template_args.clone() },
                play.recording.key,
            );
            let ask = Ask { most_calls: self.settings.max_parallel_calls.unwrap_or(usize::MAX), ..ask };
            let reply = match play.service.record(ask, &play.recording) {
                // Results that leave no room are taken back.
                Err(Refusal { code: Refusal::TOO_LONG, .. }) if turn > 1 => break,
                answer => answer?.replies().await?.pop().context("there is no reply")?,
            };
            messages.push(reply.message);
            answered = messages.len();
            if reply.parsed.calls.is_empty() || reply.finish == Finish::Length || turn == self.max_turns {
                break;
            }
            let results = self.call(&reply.parsed.calls, &messages, play, worker, conversation).await?;
            messages.extend(results);
        }

        let arguments = json!({"prompt": messages[..prompt], "completion": messages[prompt..answered]});
        let finished = worker.ask("finish", arguments, None, play.watchdog()).await.context("in its reward")?;
        conversation.score = Some(finished["score"].clone()).filter(|score| !score.is_null());
        conversation.extra_info = serde_json::from_value(finished["extra_info"].clone()).unwrap_or_default();
        Ok(())
    }

    /// A message for each call.
    async fn call(
        &self,
        calls: &[Result<Call, String>],
        messages: &[Value],
        play: &Play,
        worker: &mut Worker,
        conversation: &mut Conversation,
    ) -> Result<Vec<Value>> {
        let made: Vec<Value> =
            calls.iter().flatten().map(|call| json!({"name": call.name, "arguments": call.arguments_json})).collect();
        let names = calls.iter().flatten().map(|call| format!("`{}`", call.name)).collect::<Vec<_>>().join(" or ");
        let results = worker.ask("call", json!({"calls": made, "messages": messages}), None, play.watchdog()).await;
        let results: Vec<Value> = serde_json::from_value(results.with_context(|| format!("in {names}"))?)?;
        conversation.call_errors.extend(results.iter().filter_map(|result| Some(masked(result["error"].as_str()?))));

        let mut results = results.iter();
        let message = |call: &Result<Call, String>| {
            let (name, text) = match call {
                Ok(call) => {
                    let result = results.next().unwrap_or(&Value::Null);
                    // Before it is shortened, which could leave half of a secret.
                    let text = &masked(result["text"].as_str().unwrap_or_default());
                    (&*call.name, if result["error"].is_null() { self.shortened(text) } else { text.into() })
                }
                Err(why) => ("unknown", format!("Error: the tool call cannot be read, since {why}")),
            };
            self.result(name, text)
        };
        Ok(calls.iter().map(message).collect())
    }

    pub fn result(&self, name: &str, text: String) -> Value {
        if self.settings.are_verls() {
            json!({"role": "tool", "content": text})
        } else {
            json!({"role": "tool", "name": name, "content": text})
        }
    }

    /// With verl's marks.
    fn shortened(&self, text: &str) -> String {
        let length = text.chars().count();
        let Some(most) = self.settings.max_result_length.filter(|&most| length > most) else { return text.into() };
        let start = |count| text.chars().take(count).collect::<String>();
        let end = |count| text.chars().skip(length - count).collect::<String>();
        match self.settings.truncation {
            Side::Left => format!("(truncated)...{}", end(most)),
            Side::Right => format!("{}...(truncated)", start(most)),
            Side::Middle => format!("{}...(truncated)...{}", start(most / 2), end(most / 2)),
        }
    }
}
