//! What the training loop writes besides its logs: checkpoints, and the exported models.

use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result};
use rlhf_model::DType;
use rlhf_settings::Precision;
use rlhf_track::Tracker;
use rlhf_track::console::{self, Bar};

use super::TrainingLoop;
use crate::checkpoint::{self, Occasion, Position};
use crate::{atomic, folder};

/// For the actor and the critic, the folders of the exported model and of its LoRA adapter.
const EXPORT_FOLDERS: [(&str, &str); 2] = [(folder::MODEL, folder::ADAPTER), ("critic", "critic_adapter")];

impl TrainingLoop<'_> {
    /// Saves and exports after the last step, and marks the run as finished.
    pub(super) fn finish(&mut self) -> Result<()> {
        for learner in self.trainer.objective.learners() {
            learner.require_learned()?;
        }
        if self.trainer.spec.settings.checkpoint.at_end {
            self.save(Occasion::Requested)?;
        }
        self.export()?;
        self.manifest.finished = Some(self.state.position);
        self.world.group.broadcast_from_leader(|| {
            self.sync_logs()?;
            self.manifest.write(&self.path)
        })
    }

    /// A checkpoint that already exists for this step holds the same weights, and is left as it is.
    pub(super) fn save(&mut self, occasion: Occasion) -> Result<()> {
        let world = self.world.group;
        let Position { step, batches } = self.state.position;
        let is_new = world.broadcast_from_leader(|| {
            self.rewrite_missing_files()?;
            // Resuming relies on every step before a checkpoint being in the logs.
            self.sync_logs()?;
            Ok(!checkpoint::path(&self.path, step).exists())
        })?;
        if is_new {
            let _bar = Bar::steps("saving", 1);
            checkpoint::save(&self.path, &self.manifest.identity, &self.state, occasion, world, |folder| {
                for (learner, base) in self.trainer.objective.learners().into_iter().zip(&self.base_models) {
                    learner.save(folder, base, self.tokenizer)?;
                }
                self.trainer.source.async_rollouts().map_or(Ok(()), |rollouts| rollouts.save(folder, step, batches))
            })?;
        }
        self.last_saved = Instant::now();
        world.broadcast_from_leader(|| {
            if !self.manifest.has_saved {
                self.manifest.has_saved = true;
                self.manifest.write(&self.path)?;
            }
            let best_step = self.state.journal.best.as_ref().map(|best| best.step);
            checkpoint::prune(&self.path, self.trainer.spec.settings.checkpoint.keep, best_step)
        })
    }

    /// Saves the last complete step after an error or a signal. That needs every rank, and weights that no later update
    /// has begun to change.
    pub(super) fn save_after_error(&mut self, error: &anyhow::Error) {
        let step = self.state.position.step;
        let has_every_rank = self.world.have_all_failed(&format!("{error:#}"));
        if !has_every_rank || step == 0 || !self.state.matches_weights_of(&self.trainer) {
            return;
        }
        match self.save(Occasion::Requested) {
            Ok(()) => console::note(format!(
                "Saved {}. The same command with --out {} goes on from it.",
                checkpoint::path(&self.path, step).display(),
                self.path.display()
            )),
            Err(error) => console::warn(format!("{error:#}")),
        }
    }

    pub(super) fn export(&self) -> Result<()> {
        let _bar = Bar::steps("exporting", 1);
        let dtype = match self.trainer.spec.settings.model.export_dtype {
            Precision::Float32 => DType::F32,
            Precision::Bfloat16 => DType::BF16,
            Precision::Float16 => DType::F16,
        };
        let world = self.world.group;
        let add_tokenizer = |path: &Path| self.tokenizer.copy_to(path);
        let learners = self.trainer.objective.learners().into_iter().zip(&self.base_models);
        for ((learner, base), (model_folder, adapter_folder)) in learners.zip(EXPORT_FOLDERS) {
            let model = &learner.model;
            if model.has_adapters() {
                let save_adapter = |path: &Path| model.save_adapter(path, base);
                atomic::write_folder(&self.path.join(adapter_folder), world, save_adapter, add_tokenizer)?;
            }
            atomic::write_folder(&self.path.join(model_folder), world, |path| model.save(path, dtype), add_tokenizer)?;
        }
        Ok(())
    }

    fn sync_logs(&mut self) -> Result<()> {
        self.tracker.as_mut().map_or(Ok(()), Tracker::sync)
    }

    /// Writes `run.json` and the setup files again if they have been removed, since resuming needs them.
    pub(super) fn rewrite_missing_files(&self) -> Result<()> {
        let warn_if_missing = |name: &str| {
            let path = self.path.join(name);
            let is_missing = !path.exists();
            if is_missing {
                console::warn(format!("{} was removed during the run, and is written again", path.display()));
            }
            is_missing
        };
        if warn_if_missing(folder::MANIFEST) {
            std::fs::create_dir_all(&self.path).with_context(|| format!("cannot make {}", self.path.display()))?;
            self.manifest.write(&self.path)?;
        }
        for file in &self.setup_files {
            if warn_if_missing(file.name) {
                atomic::write_file(&self.path.join(file.name), &file.text)?;
            }
        }
        Ok(())
    }
}
