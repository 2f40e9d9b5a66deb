//! The settings: one typed tree. Each field's comment is its line in `docs/settings.md`, and `declare.rs` explains the
//! attributes.

mod algorithm;
pub(crate) mod conditions;
mod data;
pub(crate) mod declare;
mod device;
mod learning;
mod models;
mod rewards;
mod run;
mod sampling;
mod slot;
mod tasks;

use rlhf_data::RowKind;

pub use self::algorithm::*;
use self::conditions::{gpu, multi_turn, objective_is, objective_that_samples, ppo, teacher, validation};
pub use self::data::*;
use self::declare::{Applies, EVERY_COMMAND, RunView, TRAINING, choices, only_if, section};
pub use self::declare::{Command, Entry, OnResume, RunFacts, Section};
pub use self::device::*;
pub use self::learning::*;
pub use self::models::*;
pub use self::rewards::*;
pub use self::run::*;
pub use self::sampling::*;
pub use self::slot::{Plugins, Slot};
pub use self::tasks::*;

section! {
    Settings {
        /// The kind of training: `ppo` (`rlhf train`), `sft`, `reward`, `dpo` or `distill`. Each command sets its own.
        #[on_resume(FixedEvenInBranch)]
        objective: Objective = Objective::Ppo;
        /// The random seed for the data order, sampling and LoRA initialisation.
        #[used_by(EVERY_COMMAND)]
        seed: u64 = 0;
        /// `cpu`, `cuda` or `cuda:N`. `auto` uses a GPU if the build and the machine have one, one for each rank.
        #[used_by(EVERY_COMMAND)]
        #[on_resume(MayChange)]
        device: Device = Device::Auto;
        /// The precision of forward and backward passes: `float32` or `bfloat16`. `auto` is `bfloat16` on a GPU and
        /// `float32` on the CPU. Master weights, gradients and optimizer states are always float32.
        #[used_by(EVERY_COMMAND)]
        #[on_resume(MayChange)]
        precision: Compute = Compute::Auto;
    }
    sections {
        #[used_by(EVERY_COMMAND)]
        model: Model;

        #[used_by(TRAINING)]
        #[applies(reference_policy)]
        reference: Reference;

        #[used_by(TRAINING)]
        #[applies(teacher)]
        teacher: Teacher;

        data: Data;

        #[applies(objective_that_samples)]
        rollout: Rollout;

        #[used_by(&[Command::Train, Command::Rollout, Command::Eval, Command::Chat])]
        #[applies(multi_turn)]
        tools: Tools;

        #[applies(multi_turn)]
        environment: Environment;

        #[applies(multi_turn)]
        agent: Agent;

        #[used_by(&[Command::Train, Command::Eval])]
        #[applies(validation)]
        val: Validation;

        reward: Reward;

        #[used_by(TRAINING)]
        plugins: Plugins;

        #[used_by(TRAINING)]
        #[applies(ppo)]
        algorithm: Algorithm;

        #[used_by(TRAINING)]
        actor: Actor;

        #[used_by(TRAINING)]
        #[applies(ppo, critic)]
        critic: Critic;

        #[used_by(TRAINING)]
        guard: Guard;

        #[used_by(TRAINING)]
        #[on_resume(MayChange)]
        checkpoint: Checkpoint;

        #[used_by(EVERY_COMMAND)]
        #[applies(gpu)]
        #[on_resume(MayChange)]
        gpu: Gpu;

        #[used_by(TRAINING)]
        #[on_resume(MayChange)]
        trainer: Trainer;
    }
}

choices!(Objective { Ppo = "ppo", Sft = "sft", Reward = "reward", Dpo = "dpo", Distill = "distill" });

fn reference_policy(run: &RunView) -> Applies {
    objective_is(run, &[Objective::Ppo, Objective::Reward, Objective::Dpo])?;
    only_if(run.facts.has_reference, "no KL term is on")
}

fn critic(run: &RunView) -> Applies {
    let reason = match &run.facts.estimator {
        Some(estimator) => format!("`{estimator}` uses no critic"),
        None => "there is no critic".into(),
    };
    only_if(run.facts.has_critic, &reason)
}

impl Settings {
    /// Returns the name of the setting that quantizes the base model, if one does.
    pub fn quantization_setting(&self) -> Option<&'static str> {
        let int4 = self.model.int4.then_some("model.int4");
        int4.or(self.model.int8.then_some("model.int8"))
    }

    /// Whether anything supplies training rows.
    pub fn has_training_data(&self) -> bool {
        !self.data.train_files.is_empty() || self.data.generator.is_some() || self.environment.id.is_some()
    }

    pub fn has_validation_data(&self) -> bool {
        !self.data.val_files.is_empty() || self.environment.id.is_some()
    }

    /// Whether episodes have tools, an environment or an agent.
    pub fn has_task(&self) -> bool {
        self.tools.are_given() || self.environment.path.is_some() || self.environment.id.is_some() || self.has_agent()
    }

    pub fn has_agent(&self) -> bool {
        self.environment.is_agent() || self.agent.path.is_some() || self.agent.command.is_some()
    }

    /// The critic's LoRA rank; 0 trains all of its weights.
    pub fn critic_lora_rank(&self) -> usize {
        self.critic.lora_rank.unwrap_or(self.model.lora_rank)
    }

    /// Whether the loss has a KL term. Rollback needs a KL to watch, so it adds one with a coefficient of 0 if there is
    /// no other.
    pub fn has_kl_in_loss(&self) -> bool {
        self.algorithm.kl_in_loss || (self.guard.rollback && !self.algorithm.kl_in_reward)
    }
}

impl Objective {
    /// The name of the command that trains it.
    pub fn command(self) -> &'static str {
        match self {
            Self::Ppo => "train",
            Self::Sft => "sft",
            Self::Reward => "reward",
            Self::Dpo => "dpo",
            Self::Distill => "distill",
        }
    }

    /// The kind of rows that it trains on.
    pub fn shape(self) -> RowKind {
        match self {
            Self::Ppo | Self::Distill => RowKind::Prompts,
            Self::Sft => RowKind::Demonstrations,
            Self::Reward | Self::Dpo => RowKind::Pairs,
        }
    }
}
