//! Builds the parts of a run from what was planned.

use rlhf_core::Needs;
use rlhf_model::{Model, Sampling};
use rlhf_rollout::sources::{Feed, Filtered, Sampled, Source, Stored};
use rlhf_rollout::{Dataset, Order, Sampler};
use rlhf_settings::{Config, Learning, Settings};
use rlhf_train::correction::Correction;
use rlhf_train::learner::Learner;
use rlhf_train::ppo::{Algorithm, Ppo};
use rlhf_train::{ReferencePolicy, Splitter};

use super::device::peak_flops;
use super::job::Job;
use super::models::Models;
use super::options::{engine_config, pass_limits};
use crate::validation::Validator;

impl Job {
    /// As training samples.
    pub fn sampler(&self) -> Sampler {
        let Self { config: Config { settings, .. }, tokenizer, cluster, .. } = self;
        Sampler::new(engine_config(settings, cluster.hardware()), settings, tokenizer.clone(), cluster.clone())
    }

    pub fn validator(&self, data: Dataset) -> Validator<'_> {
        let settings @ Settings { val, .. } = &self.config.settings;
        let sampling = Sampling { temperature: val.temperature as f32, top_k: val.top_k, top_p: val.top_p as f32 };
        let sampler = self.sampler().with(sampling, val.n);
        Validator { data, sampler, settings, tokenizer: &self.tokenizer, world: self.world.all, spares_dumps: false }
    }

    pub fn source(&self, data: Dataset, order: Order, algorithm: &Algorithm) -> Box<dyn Source + '_> {
        let (settings, tokenizer) = (&self.config.settings, &self.tokenizer);
        let [needs_groups, needs_baselines] = [Needs::GROUPS, Needs::BASELINES].map(|it| algorithm.advantage_needs(it));
        let feed = Feed { data, order, settings, tokenizer, needs_groups, needs_baselines };
        let source: Box<dyn Source> = if feed.data.is_offline {
            Box::new(Stored(feed))
        } else {
            Box::new(Sampled { feed, sampler: self.sampler() })
        };
        if settings.algorithm.filter_groups.enable { Box::new(Filtered { source, settings }) } else { source }
    }

    pub fn ppo(&self, models: Models, algorithm: Algorithm, correction: Option<Correction>, steps: usize) -> Ppo<'_> {
        let settings = &self.config.settings;
        let actor = self.learner("actor", models.actor, &settings.actor.learning, steps);
        let critic = models.critic.map(|critic| self.learner("critic", critic, &settings.critic.learning, steps));
        let reference = models.reference.map(ReferencePolicy::new);
        Ppo { settings, algorithm, correction, actor, critic, reference, total_steps: steps }
    }

    fn learner(&self, name: &'static str, model: Model, learning: &Learning, steps: usize) -> Learner {
        let settings = &self.config.settings;
        let splitter =
            Splitter { limits: pass_limits(learning, settings, self.machines.hardware), cluster: self.cluster.clone() };
        let loss_scale_factor = learning.loss_scale_factor.or(Some(settings.data.max_response_length as f64));
        let learning = Learning { loss_scale_factor, ..learning.clone() };
        Learner::new(name, model, learning, splitter, peak_flops(&*self.cluster.kernels, &settings.gpu), steps)
    }
}
