//! A run's models: their sizes, and loading them.

use anyhow::{Result, ensure};
use rlhf_model::{Model, ModelUse, Options};
use rlhf_settings::{Hold, Settings};
use rlhf_track::statistics::GB;

use super::Plan;
use super::job::Job;
use super::options::{actor_options, critic_options, fastest_pass, frozen_options};
use super::pretrained::Pretrained;
use super::recipe::Others;
use super::sizing::{Layout, Lengths, Rehearsal, Sample, Sizing};
use crate::checkpoint::{Identity, Manifest};
use crate::folder;
use crate::memory::available;

impl Plan {
    pub(super) fn check_kernels(&mut self) -> Result<()> {
        let samples = !self.train.is_offline || self.val.as_ref().is_some_and(|val| !val.is_offline);
        let Others { critic, reference, teacher } = &self.others;
        let reward = self.rewards.learned().and_then(|learned| learned.config.decoder());
        let frozen = reference.iter().chain(teacher).map(|model| &model.config).chain(reward);
        let mut others = Vec::from_iter(frozen.map(|config| (config, ModelUse::default())));
        others.extend(critic.iter().map(|critic| (&critic.config, ModelUse { trains: true, samples: false })));
        self.job.check_kernels(ModelUse { trains: true, samples }, &others)
    }

    /// The first step's sequences, from which its time is predicted.
    pub fn first_batch(&mut self) -> Result<Sample> {
        let examples = self.train.examples(&self.order.peek(0).1)?;
        let Settings { rollout, data, .. } = self.settings();
        Ok(Sample::of(examples.iter().map(|it| &**it), rollout.n, data.max_response_length))
    }

    /// The size of a pass and what is held decide the order of sums, so a resumed run takes what was stored.
    pub(super) fn settle_sizes(&mut self) -> Result<()> {
        let stored = self.job.world.all.lead(|| {
            let earlier = folder::named(self.settings()).map(|path| Manifest::read(&path)).transpose()?.flatten();
            Ok(earlier.map(|earlier| earlier.identity))
        })?;
        let sizing = self.sizing();
        let sample = self.first_batch()?;
        let settings = &mut self.job.config.settings;
        let Settings { actor, critic, .. } = settings;
        for learning in [&mut actor.learning, &mut critic.learning] {
            learning.max_tokens = learning.max_tokens.or(stored.as_ref().and_then(Identity::token_budget));
            if learning.hold == Hold::Auto && stored.as_ref().is_some_and(Identity::held_nothing) {
                learning.hold = Hold::Nothing;
            }
        }
        // Ranks may differ in their threads.
        let fastest = self.job.world.all.lead(|| Ok(fastest_pass(sizing.layout.machines.hardware)))?;
        let rehearsal = Rehearsal::new(&sample, &self.job.strategies);
        sizing.fit_below(fastest, settings, &rehearsal)
    }

    pub fn sizing(&self) -> Sizing {
        let actor = &self.job.actor;
        let cluster = &self.job.cluster;
        let train = &self.train;
        let validation =
            self.val.as_ref().filter(|val| !val.is_offline).map(|val| [val.longest_prompt(), val.chunk_size()]);

        Sizing {
            actor: actor.config.clone(),
            others: self.others.map(|other| other.beside(actor)),
            reward: self.rewards.learned().map(|learned| learned.config.clone()),
            lengths: Lengths {
                is_offline: train.is_offline,
                prompt: train.longest_prompt(),
                sequence: train.longest_sequence(),
                mean: train.mean_sequence(),
                validation,
            },
            layout: Layout { machines: self.job.machines, plan: cluster.ranks.plan },
        }
    }

    pub fn check_memory(&self) -> Result<()> {
        let sizing = self.sizing();
        let ranks = self.job.world.placement.ranks_here;
        let budget = sizing.budget(self.settings())?;
        let needed = (budget.offloaded + budget.batch) * ranks as u64;
        let free = available();
        ensure!(
            needed <= free || !sizing.layout.machines.hardware.is_gpu(),
            "the batch and offloading need about {:.1} GB of this host's memory, and {:.1} GB is available; lower \
             data.batch_size, offload less, or shard with --plugin fsdp",
            needed as f64 / GB,
            free as f64 / GB
        );
        sizing.check_memory(self.settings())
    }
}

impl Job {
    pub fn load_actor(&self) -> Result<Model> {
        self.actor.load(self.cluster.place(actor_options(&self.config.settings)))
    }

    pub fn load_models(&self, others: &Others<Pretrained>) -> Result<(Model, Others<Model>)> {
        let settings = &self.config.settings;
        let actor = self.load_actor()?;
        let load = |other: &Option<Pretrained>, options: Options<'static>| {
            let load = |other: &Pretrained| {
                let share = (other.name() == self.actor.name()).then_some(&actor);
                other.load(self.cluster.place(Options { share, ..options }))
            };
            other.as_ref().map(load).transpose()
        };
        let critic = load(&others.critic, critic_options(settings))?;
        let reference = load(&others.reference, frozen_options(settings.reference.param_offload, settings))?;
        let teacher = load(&others.teacher, frozen_options(settings.teacher.param_offload, settings))?;
        Ok((actor, Others { critic, reference, teacher }))
    }
}
