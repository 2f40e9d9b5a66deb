//! The settings of multi-turn tasks: tools, environments and agents.

use std::path::PathBuf;

use serde_json::{Map, Value};

use super::declare::{Applies, EVERY_COMMAND, RunView, choices, only_if, section};
use crate::value::AT_LEAST_1;

section! {
    Tools {
        /// A Python file whose public functions are the tools, in TRL's form.
        path: Option<PathBuf> = None;
        /// A JSON file with an `mcpServers` object. The tools of those MCP servers are offered to the model.
        mcp: Option<PathBuf> = None;
        /// A YAML file that lists tool classes, in verl's form.
        verl_config: Option<PathBuf> = None;
        /// A Python file of functions with verl's `@function_tool` decorator.
        verl_functions: Option<PathBuf> = None;
        /// The tool call parser: `hermes`, `qwen3_coder`, `glm`, `mistral`, `gpt-oss`, `lfm2`, `olmo3`, `llama3_json`,
        /// `gemma4`, `nemotron_json`, `granite` or `glm4`. By default it is detected from the chat template.
        #[used_by(EVERY_COMMAND)]
        format: Option<String> = None;
        /// Run at most this many of a turn's tool calls. For verl's tools the default is 1.
        #[applies(built_in_loop)]
        max_parallel_calls: Option<usize> = None => AT_LEAST_1;
        /// Truncate a tool's result to this many characters. For verl's tools the default is 256.
        #[applies(built_in_loop)]
        max_result_length: Option<usize> = None => AT_LEAST_1;
        /// The part of a longer result that is cut: `left`, `right` or `middle`.
        #[applies(built_in_loop)]
        truncation: Side = Side::Middle;
        /// With verl's tools, the agent loop for a row that has no `agent_name`: `tool_agent`, or `single_turn_agent`
        /// for no tools.
        #[applies(verl_tools)]
        default_loop: AgentLoop = AgentLoop::Tools;
    }
}

section! {
    Environment {
        /// A Python file with one or more environment classes, in TRL's form.
        path: Option<PathBuf> = None;
        /// An installed environment, which supplies the rows, the reward and a held-out set: `reasoning-gym:NAME`,
        /// `verifiers:ID` or `openenv:URL`.
        id: Option<String> = None;
        /// The arguments of that environment.
        #[applies(named_environment)]
        args: Map<String, Value> = Map::new();
    }
}

section! {
    Agent {
        /// A Python file with `run(data, base_url, api_key)`, which runs one episode against an OpenAI-compatible API.
        path: Option<PathBuf> = None;
        /// A shell command that runs one episode. It gets `OPENAI_BASE_URL`, `OPENAI_API_KEY`, and the row on standard
        /// input.
        command: Option<String> = None;
    }
}

choices!(Side { Left = "left", Right = "right", Middle = "middle" });
choices!(AgentLoop { Tools = "tool_agent", SingleTurn = "single_turn_agent" });

impl Tools {
    /// Whether any file of tools is named.
    pub fn are_given(&self) -> bool {
        self.path.is_some() || self.mcp.is_some() || self.are_verls()
    }

    /// Whether the tools are given in one of verl's forms.
    pub fn are_verls(&self) -> bool {
        self.verl_config.is_some() || self.verl_functions.is_some()
    }
}

impl Environment {
    /// Whether the named environment calls the model itself, as an agent does.
    pub fn is_agent(&self) -> bool {
        self.id.as_ref().is_some_and(|id| !id.starts_with("reasoning-gym:"))
    }
}

fn named_environment(run: &RunView) -> Applies {
    only_if(run.settings.environment.id.is_some(), "there is no environment.id")
}

fn built_in_loop(run: &RunView) -> Applies {
    only_if(!run.settings.has_agent(), "the agent calls its own tools")
}

fn verl_tools(run: &RunView) -> Applies {
    only_if(run.settings.tools.are_verls(), "the tools are not verl's")
}
