//! A run's models: the memory that they will take, and loading them.

use anyhow::Result;
use rlhf_model::{Head, Lora, Model, Options, Training};

use super::Plan;
use crate::memory::{Budget, GB};
use crate::policy::{Responder, limits};
use crate::pretrained::Pretrained;
use crate::settings::{Learning, Section, Settings};

pub struct Models {
    pub actor: Model,
    pub critic: Option<Model>,
    pub reference: Option<Model>,
}

impl Plan {
    /// Whether a model's frozen weights are the actor's.
    fn shares_base(&self, other: &Pretrained, settings: &Settings) -> bool {
        settings.model.lora_rank > 0 && other.name() == self.job.actor.name()
    }

    pub(super) fn budget(&self, settings: &Settings) -> Result<Budget> {
        let (mut budget, longest) = (Budget::new(settings, &self.rewards), self.train.longest_sequence());
        let n = if self.train.is_offline { 1 } else { settings.rollout.n };
        let tokens = |learning: &Learning| {
            let limits = limits(learning, settings);
            limits.tokens.min(longest.saturating_mul(limits.sequences.min(learning.mini_batch_size * n))).max(longest)
        };
        let (config, actor_tokens) = (&self.job.actor.config, tokens(&settings.actor.learning));
        budget.add_model(config, &actor_options(settings), false, actor_tokens)?;
        for (model, options, tokens) in [
            (&self.critic, critic_options(settings), tokens(&settings.critic.learning)),
            (&self.reference, Options::new(Head::Language, Training::Frozen), actor_tokens),
        ] {
            if let Some(model) = model {
                budget.add_model(&model.config, &options, self.shares_base(model, settings), tokens)?;
            }
        }
        if !self.train.is_offline {
            let responder = Responder::for_training(settings, &self.job.tokenizer);
            budget.add_sampling(config, &responder, self.train.longest_prompt(), settings.data.batch_size)?;
        }
        if let Some(val) = &self.val {
            let responder = Responder::for_validation(settings, &self.job.tokenizer);
            budget.add_sampling(config, &responder, val.longest_prompt(), val.chunk_size())?;
        }
        Ok(budget)
    }

    pub fn check_memory(&self) -> Result<()> {
        let recompute = "actor.recompute=true critic.recompute=true";
        let small = format!("{recompute} actor.max_tokens=256 critic.max_tokens=256 rollout.max_sequences=8");
        let lora = "model.lora_rank=16";
        let candidates = [
            recompute,
            "rollout.max_sequences=8",
            &small,
            lora,
            &format!("{lora} {recompute}"),
            &format!("{lora} {small}"),
        ];
        self.budget(self.settings())?.check(|limit| {
            let mut remedies = Vec::new();
            for candidate in candidates {
                let (mut settings, mut changes) = (self.settings().clone(), candidate.split(' ').collect::<Vec<_>>());
                changes.retain(|change| self.critic.is_some() || !change.starts_with("critic."));
                for (key, value) in changes.iter().filter_map(|change| change.split_once('=')) {
                    settings.set(key, &value.into())?;
                }
                let peak = self.budget(&settings)?.peak();
                remedies.extend((peak <= limit).then(|| format!("{} ({:.1} GB)", changes.join(" "), peak as f64 / GB)));
            }
            Ok(remedies)
        })
    }

    pub fn load_actor(&self) -> Result<Model> {
        self.job.actor.load(actor_options(self.settings()))
    }

    pub fn load_models(&self) -> Result<Models> {
        let (settings, actor) = (self.settings(), self.load_actor()?);
        let load = |other: &Option<Pretrained>, options: Options<'static>| {
            let load = |other: &Pretrained| {
                other.load(Options { share: self.shares_base(other, settings).then_some(&actor), ..options })
            };
            other.as_ref().map(load).transpose()
        };
        let critic = load(&self.critic, critic_options(settings))?;
        let reference = load(&self.reference, Options::new(Head::Language, Training::Frozen))?;
        Ok(Models { actor, critic, reference })
    }
}

fn actor_options(settings: &Settings) -> Options<'static> {
    options(Head::Language, settings.model.lora_rank, &settings.actor.learning, settings)
}

fn critic_options(settings: &Settings) -> Options<'static> {
    options(
        Head::Value,
        settings.critic.lora_rank.unwrap_or(settings.model.lora_rank),
        &settings.critic.learning,
        settings,
    )
}

fn options(head: Head, rank: usize, learning: &Learning, Settings { model, seed, .. }: &Settings) -> Options<'static> {
    let training = match rank {
        0 => Training::Full,
        rank => {
            Training::Lora(Lora { rank, alpha: model.lora_alpha, targets: model.lora_targets.clone(), seed: *seed })
        }
    };
    Options { recompute: learning.recompute, ..Options::new(head, training) }
}
