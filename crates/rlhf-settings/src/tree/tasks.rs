//! The settings of multi-turn tasks.

use std::path::PathBuf;

use serde_json::Value;

use crate::value::{self, Entry, Section, at_least_1, choices, section};

section! {
    Tools {
        /// A Python file whose public functions are tools, as TRL takes them.
        path: Option<PathBuf> = None;
        /// A YAML file that lists tool classes, as verl takes them.
        verl_config: Option<PathBuf> = None;
        /// A Python file of functions under verl's `@function_tool`.
        verl_functions: Option<PathBuf> = None;
        /// How the model writes a call: `hermes`, `qwen3_coder`, `glm`, `mistral`, `gpt-oss`, `lfm2`, `olmo3` or
        /// `llama3_json`. By default, as its chat template does.
        format: Option<String> = None;
        /// Run only this many of a turn's calls. For verl's tools, 1 unless set.
        max_parallel_calls: Option<usize> = None => at_least_1;
        /// Cut a tool's result to this many characters. For verl's tools, 256 unless set.
        max_result_length: Option<usize> = None => at_least_1;
        /// The part of a longer result that is cut: `left`, `right` or `middle`.
        truncation: Side = Side::Middle;
        /// For verl's tools, the loop of a row with no `agent_name`: `tool_agent`, or `single_turn_agent` for no tools.
        default_loop: AgentLoop = AgentLoop::Tools;
    }
}

section! {
    Environment {
        /// A Python file with one or more environment classes, as TRL takes them.
        path: Option<PathBuf> = None;
    }
}

section! {
    Agent {
        /// A Python file with `run(data, base_url, api_key)`, which plays an episode through OpenAI's API.
        path: Option<PathBuf> = None;
        /// A shell command that does so, given `OPENAI_BASE_URL`, `OPENAI_API_KEY`, and the row on standard input.
        command: Option<String> = None;
    }
}

choices!(Side { Left = "left", Right = "right", Middle = "middle" });
choices!(AgentLoop { Tools = "tool_agent", SingleTurn = "single_turn_agent" });

impl Tools {
    pub fn are_verls(&self) -> bool {
        self.verl_config.is_some() || self.verl_functions.is_some()
    }
}
