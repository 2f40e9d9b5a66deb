//! A run's models: their sizes, and loading them.

use anyhow::{Result, ensure};
use rlhf_dist::{placement, world};
use rlhf_model::{Model, Options};

use super::Plan;
use crate::checkpoint::Manifest;
use crate::device::default_token_budget;
use crate::folder;
use crate::memory::{GB, available};
use crate::pretrained::Pretrained;
use crate::settings::Settings;
use crate::sizing::{Lengths, Sizing, actor_options, critic_options, reference_options};

pub struct Models {
    pub actor: Model,
    pub critic: Option<Model>,
    pub reference: Option<Model>,
}

impl Plan {
    /// The default depends on the machine, so a resumed run takes the one that was stored.
    pub(super) fn settle_sizes(&mut self) -> Result<()> {
        let budget = world().lead(|| {
            let earlier = folder::named(self.settings()).map(|path| Manifest::read(&path)).transpose()?.flatten();
            Ok(earlier
                .and_then(|earlier| earlier.identity.token_budget())
                .unwrap_or(default_token_budget(self.job.cluster.machines.hardware)))
        })?;
        let Settings { actor, critic, .. } = &mut self.job.config.settings;
        actor.learning.max_tokens.get_or_insert(budget);
        critic.learning.max_tokens.get_or_insert(budget);
        Ok(())
    }

    pub fn sizing(&self) -> Sizing {
        let (actor, cluster, train) = (&self.job.actor, &self.job.cluster, &self.train);
        let validation = self.val.as_ref().map(|val| [val.longest_prompt(), val.chunk_size()]);
        let [critic, reference] =
            [&self.critic, &self.reference].map(|other| other.as_ref().map(|other| other.beside(actor)));
        Sizing {
            actor: actor.config.clone(),
            critic,
            reference,
            reward_bytes: self.rewards.bytes(),
            lengths: Lengths {
                is_offline: train.is_offline,
                prompt: train.longest_prompt(),
                sequence: train.longest_sequence(),
                mean: train.mean_sequence(),
                validation,
            },
            machines: cluster.machines,
            plan: cluster.ranks.plan,
        }
    }

    pub fn check_memory(&self) -> Result<()> {
        let (sizing, ranks) = (self.sizing(), placement().ranks_here);
        let (needed, free) = (sizing.budget(self.settings())?.offloaded * ranks as u64, available());
        ensure!(
            needed <= free,
            "offloading needs about {:.1} GB of this host's memory, and {:.1} GB is available; offload less, or shard \
             with --plugin fsdp",
            needed as f64 / GB,
            free as f64 / GB
        );
        sizing.check_memory(self.settings())
    }

    pub fn load_actor(&self) -> Result<Model> {
        self.job.actor.load(self.job.cluster.place(actor_options(self.settings())))
    }

    pub fn load_models(&self) -> Result<Models> {
        let (settings, actor) = (self.settings(), self.load_actor()?);
        let load = |other: &Option<Pretrained>, options: Options<'static>| {
            let load = |other: &Pretrained| {
                let share = (other.name() == self.job.actor.name()).then_some(&actor);
                other.load(self.job.cluster.place(Options { share, ..options }))
            };
            other.as_ref().map(load).transpose()
        };
        let critic = load(&self.critic, critic_options(settings))?;
        let reference = load(&self.reference, reference_options(settings))?;
        Ok(Models { actor, critic, reference })
    }
}
