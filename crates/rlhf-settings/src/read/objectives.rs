//! The defaults of the objectives other than PPO. PPO's defaults are verl's, and are declared with the settings.

use anyhow::{Result, ensure};

use crate::draft::DraftSettings;
use crate::tree::Objective;
use crate::tree::Section;

const SHARED: &str = "data.batch_size=16 actor.weight_decay=0 val.every=100";
/// Memory use depends on the rows' real lengths, so these limits only catch a row that is far too long.
const STORED: &str = "data.max_prompt_length=4096 data.max_response_length=4096";

impl DraftSettings {
    /// Sets the objective and its defaults. `asked` is the objective that the command implies, if any.
    pub(super) fn apply_objective(&mut self, asked: Option<Objective>) -> Result<()> {
        let given = self.settings.objective;
        let objective = asked.unwrap_or(self.settings.objective);
        ensure!(
            given == objective || (!self.is_given("objective") && self.stored.is_empty()),
            "these settings are for `rlhf {}`, not `rlhf {}`; to go on from that run's model, set model.path to it",
            given.command(),
            objective.command()
        );
        self.settings.objective = objective;
        let own: &[&str] = match objective {
            Objective::Ppo => return Ok(()),
            Objective::Sft => &[STORED, "actor.lr=2e-5 trainer.epochs=3"],
            Objective::Reward => &[STORED, "actor.lr=2e-5 trainer.epochs=1 plugins.preference_loss=bradley_terry"],
            Objective::Dpo => &[STORED, "actor.lr=1e-6 trainer.epochs=1"],
            Objective::Distill => &["actor.lr=2e-5 trainer.epochs=1"],
        };
        ensure!(
            self.settings.model.path.is_some(),
            "`rlhf {}` needs a model; set model.path to a folder or a hub name",
            objective.command()
        );
        let defaults =
            [SHARED].iter().chain(own).flat_map(|line| line.split(' ')).filter_map(|each| each.split_once('='));
        for (key, value) in defaults {
            if !self.is_given(key) {
                self.settings.set(key, &value.into())?;
            }
        }
        if !self.is_given("actor.mini_batch_size") {
            self.settings.actor.learning.mini_batch_size = self.settings.data.batch_size;
        }
        Ok(())
    }
}
