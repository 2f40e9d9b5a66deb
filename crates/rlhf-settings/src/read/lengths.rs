//! verl's length limits under `rollout`. They default to those under `data`, and override them in any order of keys.

use crate::draft::DraftSettings;
use crate::tree::{Settings, Truncation};
use crate::verl::Switches;

impl DraftSettings {
    pub(super) fn switch_lengths(&mut self, switches: &Switches) {
        if let Some(length) = switches.response_length {
            if self.settings.data.max_response_length != length {
                self.settings.data.max_response_length = length;
                self.mark_overridden_by("rollout.response_length", "data.max_response_length");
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
        } else {
            self.mark_unused(
                &["verl.model_length", "verl.engine_length"],
                "no prompt and response can pass that length",
            );
        }
    }

    /// verl filters prompts by `data.max_prompt_length` if asked to, and truncates the rest to `length` at the left.
    fn switch_prompt_length(&mut self, length: usize) {
        let data = &self.settings.data;
        let is_chosen = self.is_given("data.truncation");
        let data_limit = data.max_prompt_length;
        // Where verl would filter out some prompts and truncate others, we filter out both kinds.
        let filters = data.filter_overlong_prompts;
        if filters && length >= data_limit {
            self.mark_unused(&["verl.prompt_length"], "longer prompts than data.max_prompt_length are dropped");
            return;
        }
        if length != data_limit {
            self.mark_overridden_by("rollout.prompt_length", "data.max_prompt_length");
        }
        if !filters && (length < data_limit || !is_chosen) && self.settings.data.truncation != Truncation::Left {
            self.settings.data.truncation = Truncation::Left;
            self.mark_overridden_by("rollout.prompt_length", "data.truncation");
        }
        self.settings.data.max_prompt_length = length;
        self.given.insert("data.max_prompt_length".into(), self.given["verl.prompt_length"].clone());
    }

    fn mark_overridden_by(&mut self, winner: &str, key: &str) {
        self.mark_overridden(key, true, &format!("actor_rollout_ref.{winner} wins, as in verl"));
    }
}
