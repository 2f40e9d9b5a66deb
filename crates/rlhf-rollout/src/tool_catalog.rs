//! The JSON schemas of a task's tools, and the rules for which of them each row is offered. This is plain data, so rows
//! can be prepared without a running task.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use rlhf_data::Row;
use rlhf_settings::{AgentLoop, Tools};
use serde::Deserialize;
use serde_json::Value;

/// What data preparation needs to know about a multi-turn task.
#[derive(Clone)]
pub enum TaskTools {
    /// An agent builds its own prompts and brings its own tools, so rows are left as they are.
    Agent,
    /// The tool loop offers each row some of these tools.
    Catalog(Arc<ToolCatalog>),
}

pub struct ToolCatalog {
    /// The tools that belong to no environment.
    pub(crate) tools: Vec<Value>,
    pub(crate) environments: BTreeMap<String, EnvironmentClass>,
    pub(crate) settings: Tools,
}

/// Python's description of one of TRL's environment classes.
#[derive(Deserialize)]
pub(crate) struct EnvironmentClass {
    pub tools: Vec<Value>,
    /// Whether the environment scores its episodes.
    pub gives_scores: bool,
}

pub fn tool_name(schema: &Value) -> &str {
    schema["function"]["name"].as_str().unwrap_or_default()
}

fn text_column<'a>(row: &'a Row, name: &str) -> Option<&'a str> {
    row.columns.as_ref()?[name].as_str()
}

impl ToolCatalog {
    /// Replaces a row's tools with those that it is offered, so that its prompt is rendered and measured with them.
    pub(crate) fn set_row_tools(&self, row: &mut Row) -> Result<()> {
        let tools = if self.settings.are_verls() { self.verl_tools(row)? } else { self.trl_tools(row)? };
        row.tools = if tools.is_empty() { None } else { Some(tools.into()) };
        Ok(())
    }

    /// Returns the name of a row's environment. If there are several, the row's `environment` column selects one.
    pub(crate) fn environment_name(&self, row: &Row) -> Result<Option<&String>> {
        if self.environments.len() < 2 {
            return Ok(self.environments.keys().next());
        }
        if let Some(selected) = text_column(row, "environment")
            && let Some(name) = self.environments.keys().find(|name| selected.eq_ignore_ascii_case(name))
        {
            return Ok(Some(name));
        }
        let names: Vec<&str> = self.environments.keys().map(String::as_str).collect();
        bail!(
            "its `environment` column must be one of {}; or name one as `environment_factory` in their file",
            names.join(", ")
        )
    }

    /// As in TRL, a row gets every plain tool and the methods of its environment.
    fn trl_tools(&self, row: &Row) -> Result<Vec<Value>> {
        let mut tools = self.tools.clone();
        if let Some(name) = self.environment_name(row)? {
            tools.extend_from_slice(&self.environments[name].tools);
        }
        Ok(tools)
    }

    /// As in verl, a row's `agent_name` says whether it gets tools, and `extra_info.tool_selection` may say which.
    fn verl_tools(&self, row: &Row) -> Result<Vec<Value>> {
        let has_tools = match text_column(row, "agent_name") {
            None => self.settings.default_loop == AgentLoop::Tools,
            Some("tool_agent") => true,
            Some("single_turn_agent") => false,
            Some(other) => bail!("its `agent_name` is `{other}`, not tool_agent or single_turn_agent; see agent.path"),
        };
        if !has_tools {
            return Ok(Vec::new());
        }
        let find_tool = |name: &Value| {
            let schema = self.tools.iter().find(|schema| name == tool_name(schema));
            schema
                .cloned()
                .with_context(|| format!("its `extra_info.tool_selection` names {name}, which is not a tool"))
        };
        match row.extra_as_json()["tool_selection"].as_array() {
            Some(names) if !names.is_empty() => names.iter().map(find_tool).collect(),
            _ => Ok(self.tools.clone()),
        }
    }
}
