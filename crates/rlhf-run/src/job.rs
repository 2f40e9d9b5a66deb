//! What resolving a command gives: its final settings, and all that was opened or started on the way. No weights are
//! loaded yet.

use std::sync::Arc;

use anyhow::{Result, ensure};
use rlhf_data::Tokenizer;
use rlhf_dist::World;
use rlhf_host::Instance;
use rlhf_kernels::check::FallbackKernels;
use rlhf_model::Cluster;
use rlhf_rewards::Rewards;
use rlhf_rollout::{BatchOrder, Dataset, Task};
use rlhf_settings::ResolvedSettings;
use rlhf_track::Service;

use crate::layout::Layout;
use crate::plugins::ObjectivePlugins;
use crate::pretrained::Pretrained;
use crate::spec::{AuxiliaryModels, RunSpec};
use crate::strategies::Strategies;

/// What every command that runs a model has.
pub struct Job {
    pub settings: Arc<ResolvedSettings>,
    pub actor: Pretrained,
    pub tokenizer: Arc<Tokenizer>,
    pub world: World,
    pub cluster: Arc<Cluster>,
    pub layout: Layout,
    pub(crate) strategies: Strategies,
    /// On a GPU, the kernels with a record of those that the self-check replaced.
    pub(crate) checked_kernels: Option<Arc<FallbackKernels>>,
    /// The shortest context length of the job's models, in tokens.
    pub(crate) context_length: usize,
    /// The tools, environment or agent, if there is one.
    pub task: Option<Arc<Task>>,
}

impl Job {
    /// Refuses a `model.lora_adapter` that does not exist. Resolving allows one, since a dry run may come before the
    /// run that writes the adapter.
    pub fn require_adapter(&self) -> Result<()> {
        if let Some(folder) = &self.settings.model.lora_adapter {
            ensure!(
                self.actor.adapter.is_some(),
                "the adapter {} does not exist; check model.lora_adapter (lora_adapter_path)",
                folder.display()
            );
        }
        Ok(())
    }
}

/// A run of `rlhf train`, or of another objective's command.
pub struct TrainingJob {
    pub job: Job,
    pub spec: Arc<RunSpec>,
    pub(crate) plugins: ObjectivePlugins,
    pub(crate) rewards: Rewards,
    pub(crate) curriculum: Option<Instance>,
    pub(crate) train: Dataset,
    /// `None` if the run never validates.
    pub(crate) val: Option<Dataset>,
    pub(crate) order: BatchOrder,
    pub(crate) auxiliary: AuxiliaryModels<Pretrained>,
    pub(crate) trackers: Vec<Service>,
}

impl TrainingJob {
    /// Returns every plugin but the parallelism strategies, each with the name of its slot.
    pub(crate) fn plugins(&mut self) -> impl Iterator<Item = (&'static str, &mut Instance)> {
        let curriculum = self.curriculum.as_mut().map(|plugin| ("curriculum", plugin));
        self.rewards.plugins().chain(self.plugins.instances()).chain(curriculum)
    }
}

/// A job that samples responses to a dataset and scores them: `rlhf rollout`, or `rlhf eval` of a PPO run.
pub struct SamplingJob {
    pub job: Job,
    pub data: Dataset,
    pub rewards: Rewards,
    pub(crate) responses_per_prompt: usize,
}

/// `rlhf eval` of an objective that has a validation loss of its own, as SFT and DPO do.
pub struct ObjectiveJob {
    pub job: Job,
    pub(crate) data: Dataset,
    pub(crate) plugins: ObjectivePlugins,
    pub(crate) auxiliary: AuxiliaryModels<Pretrained>,
}
