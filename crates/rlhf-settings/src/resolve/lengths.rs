//! verl's lengths under `rollout`. They default to those under `data`, and win over them wherever they stand.

use crate::config::Config;
use crate::tree::{Settings, Truncation};
use crate::verl::Switches;

impl Config {
    pub(super) fn switch_lengths(&mut self, switches: &Switches) {
        if let Some(length) = switches.response_length {
            if std::mem::replace(&mut self.settings.data.max_response_length, length) != length {
                self.yield_to("rollout.response_length", "data.max_response_length");
            }
            self.given.insert("data.max_response_length".into(), self.given["verl.response_length"].clone());
        }
        if let Some(length) = switches.prompt_length {
            self.switch_prompt_length(length);
        }

        let Settings { data, model, .. } = &mut self.settings;
        let limit = switches.model_length.into_iter().chain(switches.engine_length).min();
        if let Some(limit) = limit.filter(|&limit| limit < data.max_prompt_length + data.max_response_length) {
            model.max_length = Some(limit);
            self.corrected.push("model.max_length");
        } else {
            self.set_aside(&["verl.model_length", "verl.engine_length"], "no prompt and response can pass that length");
        }
    }

    /// verl drops prompts by `data.max_prompt_length`, if asked to, and cuts the rest to this length at the left.
    fn switch_prompt_length(&mut self, length: usize) {
        let (data, is_chosen) = (&self.settings.data, self.is_given("data.truncation"));
        let most = data.max_prompt_length;
        self.corrected.extend(["data.max_prompt_length", "data.truncation"]);
        // Where verl would drop some prompts and cut others, all of those are dropped.
        let filters = data.filter_overlong_prompts;
        if filters && length >= most {
            self.set_aside(&["verl.prompt_length"], "longer prompts than data.max_prompt_length are dropped");
            return;
        }
        if length != most {
            self.yield_to("rollout.prompt_length", "data.max_prompt_length");
        }
        if !filters && (length < most || !is_chosen) && self.settings.data.truncation != Truncation::Left {
            self.settings.data.truncation = Truncation::Left;
            self.yield_to("rollout.prompt_length", "data.truncation");
        }
        self.settings.data.max_prompt_length = length;
        self.given.insert("data.max_prompt_length".into(), self.given["verl.prompt_length"].clone());
    }

    fn yield_to(&mut self, winner: &str, key: &'static str) {
        self.corrected.push(key);
        self.overrule(key, true, &format!("actor_rollout_ref.{winner} wins, as in verl"));
    }
}
