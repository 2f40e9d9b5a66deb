//! Builds the parts of a run from what was planned.

use std::sync::Arc;

use anyhow::{Context, Result};
use candle_core::Device;
use rlhf_core::{Needs, Sharded};
use rlhf_kernels::check::Guarded;
use rlhf_model::{ClassifierConfig, Cluster, Divergence, Model, Ranks, Sampling};
use rlhf_rollout::sources::{Feed, Filtered, Overlapped, Sampled, Source, Stored};
use rlhf_rollout::{Dataset, Order, Sampler};
use rlhf_settings::{Config, Learning, Settings};
use rlhf_train::correction::Correction;
use rlhf_train::learner::Learner;
use rlhf_train::ppo::Ppo;
use rlhf_train::{Distill, Objective, Preference, ReferencePolicy, Scorer, Splitter, Supervised, Teacher};

use super::device::{open_kernels, peak_flops};
use super::job::Job;
use super::options::{engine_config, pass_limits};
use super::recipe::{Others, Recipe};
use crate::validation::Validator;

impl Job {
    /// As training samples.
    pub fn sampler(&self) -> Sampler {
        let Self { config: Config { settings, .. }, tokenizer, cluster, .. } = self;
        let mut sampler =
            Sampler::new(engine_config(settings, cluster.hardware()), settings, tokenizer.clone(), cluster.clone());
        sampler.task = self.task.clone();
        sampler
    }

    pub fn validator(&self, data: Dataset) -> Validator<'_> {
        let settings @ Settings { val, .. } = &self.config.settings;
        let sampling = Sampling { temperature: val.temperature as f32, top_k: val.top_k, top_p: val.top_p as f32 };
        let sampler = self.sampler().with(sampling, val.n);
        Validator { data, sampler, settings, tokenizer: &self.tokenizer, world: self.world.all, spares_dumps: false }
    }

    pub fn source(&self, data: Dataset, order: Order, recipe: &Recipe, corrects: bool) -> Result<Box<dyn Source + '_>> {
        let settings = &self.config.settings;
        let tokenizer = &self.tokenizer;
        let [needs_groups, needs_baselines] = [Needs::GROUPS, Needs::BASELINES].map(|it| recipe.advantage_needs(it));
        let needs_scores = matches!(recipe, Recipe::Ppo { .. });
        let feed = Feed { data, order, settings, tokenizer, needs_scores, needs_groups, needs_baselines };
        let source: Box<dyn Source> = if feed.data.is_offline {
            Box::new(Stored(feed))
        } else {
            let mut sampler = self.sampler();
            if let Recipe::Ppo { algorithm, .. } = recipe {
                sampler.detail = algorithm.sampled_detail(settings, corrects, &*self.cluster.kernels);
            }
            let sampled = Sampled { feed, sampler };
            if settings.rollout.lag > 0 {
                Box::new(Overlapped::new(sampled, self.second_cluster()?.into()))
            } else {
                Box::new(sampled)
            }
        };
        Ok(if settings.algorithm.filter_groups.enable { Box::new(Filtered { source, settings }) } else { source })
    }

    /// The same ranks and devices, for the thread that samples ahead.
    fn second_cluster(&self) -> Result<Cluster> {
        let first = &self.cluster;
        let mut plan = first.ranks.plan;
        let mut kernels = first.kernels.clone();
        if let Some((gpu, checker)) = first.kernels.gpu().zip(self.checker.as_ref()) {
            let image = self.config.settings.gpu.kernels.as_deref();
            let own_stream = open_kernels(Some(gpu.description().ordinal), kernels.precision(), image)?;
            // Decoding's many small kernels would otherwise queue behind training's large ones.
            own_stream.gpu().map_or(Ok(()), |gpu| gpu.raise_priority())?;
            kernels = Arc::new(Guarded::new(own_stream, checker.kernels.replaced()));
            plan.sharded = Sharded::Nothing;
            plan.shard_ranks = 1;
        }
        // Its groups are connected for the host alone, so that it cannot use NCCL.
        let ranks = Ranks::new(self.world.all.duplicate()?, plan, &Device::Cpu)?;
        Ok(self.strategies.cluster(ranks, kernels))
    }

    /// `is_plain_text` describes its data, and `steps` is the length of its schedule.
    pub fn objective(
        &self,
        recipe: Recipe,
        (mut actor, others): (Model, Others<Model>),
        correction: Option<Correction>,
        is_plain_text: bool,
        steps: usize,
    ) -> Result<Box<dyn Objective + '_>> {
        let settings @ &Settings { seed, .. } = &self.config.settings;
        let is_reward_model = settings.objective == rlhf_settings::Objective::Reward;
        let scorer = if is_reward_model { self.as_reward_model(&mut actor, is_plain_text)? } else { Scorer::Policy };
        let actor = self.learner("actor", actor, &settings.actor.learning, steps);
        Ok(match recipe {
            Recipe::Ppo { algorithm, .. } => {
                let critic = others.critic.map(|model| self.learner("critic", model, &settings.critic.learning, steps));
                let [reference, teacher] = [others.reference, others.teacher].map(|it| it.map(ReferencePolicy::new));
                Box::new(Ppo {
                    settings,
                    algorithm: *algorithm,
                    correction,
                    actor,
                    critic,
                    reference,
                    teacher,
                    total_steps: steps,
                })
            }
            Recipe::Sft => Box::new(Supervised { actor, seed }),
            Recipe::Preference(loss) => Box::new(Preference::new(actor, *loss, scorer, others.reference, seed)),
            Recipe::Distill => {
                let divergence = match settings.teacher.divergence {
                    rlhf_settings::Divergence::ReverseKl => Divergence::ReverseKl,
                    rlhf_settings::Divergence::ForwardKl => Divergence::ForwardKl,
                    rlhf_settings::Divergence::JensenShannon => Divergence::JensenShannon,
                };
                let model = others.teacher.context("there is no teacher")?;
                let temperature = settings.rollout.temperature as f32;
                Box::new(Distill { actor, teacher: Teacher { model, divergence, temperature }, seed })
            }
        })
    }

    /// Has its export say how it reads its input. transformers needs a padding token to find the end of one.
    fn as_reward_model(&self, model: &mut Model, is_plain_text: bool) -> Result<Scorer> {
        let pad = model.config().pad_token().or(self.tokenizer.end_tokens().first().copied());
        let pad =
            pad.context("the model has neither a padding token nor an end token; set `pad_token_id` in config.json")?;
        model.set_field("pad_token_id", pad.into());
        model.set_field(ClassifierConfig::TRAINED_ON, if is_plain_text { "text" } else { "chat" }.into());
        Ok(Scorer::RewardModel { pad })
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
