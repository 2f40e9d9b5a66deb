//! Loads a job's models, and builds the sampler, the source and the objective from what was resolved.

use std::sync::Arc;

use anyhow::{Context, Result};
use candle_core::Device;
use rlhf_core::{Needs, Sharded};
use rlhf_data::StatsLevel;
use rlhf_host::Instance;
use rlhf_kernels::check::FallbackKernels;
use rlhf_model::{ClassifierConfig, Cluster, Divergence, Model, ModelOptions, Ranks, Sampling};
use rlhf_rollout::sources::{AsyncSource, Curriculum, DataFeed, DynamicSampling, OfflineSource, OnlineSource, Source};
use rlhf_rollout::{BatchOrder, Dataset, Sampler};
use rlhf_serve::ServiceConfig;
use rlhf_settings::Learning;
use rlhf_train::learner::Learner;
use rlhf_train::ppo::Ppo;
use rlhf_train::{Distill, MicroBatcher, Objective, PairScorer, Preference, ReferencePolicy, Supervised, Teacher};

use crate::device::{open_kernels, peak_flops};
use crate::estimate;
use crate::job::{Job, SamplingJob};
use crate::options::{engine_config, inference_options, may_share_base, micro_batch_limits, model_options};
use crate::plugins::ObjectivePlugins;
use crate::pretrained::Pretrained;
use crate::spec::{AuxiliaryModels, PpoSpec, Role, RunSpec, SourceKind};
use crate::validation::Validator;

pub(crate) struct LoadedModels {
    pub actor: Model,
    pub auxiliary: AuxiliaryModels<Model>,
}

/// What an objective is built from.
pub(crate) struct ObjectiveParts {
    pub plugins: ObjectivePlugins,
    pub models: LoadedModels,
    pub ppo: Option<PpoSpec>,
    /// Whether the rows are plain text and not chats, which an exported reward model records.
    pub is_plain_text: bool,
    /// The length of the learning rate schedule.
    pub total_steps: usize,
}

impl SamplingJob {
    /// Loads the model, once it is known to fit in memory.
    pub fn load_model(&self) -> Result<Model> {
        estimate::check_sampling_fits(self)?;
        self.job.load_for_inference()
    }
}

impl Job {
    /// Loads the model of a server, once it is known to fit in memory with sequences of this length.
    pub fn load_for_serving(&self, longest_sequence: usize) -> Result<Model> {
        estimate::check_serving_fits(self, longest_sequence)?;
        self.load_for_inference()
    }

    fn load_for_inference(&self) -> Result<Model> {
        self.actor.load(self.cluster.place(inference_options(&self.settings)))
    }

    pub(crate) fn load_models(&self, auxiliary: &AuxiliaryModels<Pretrained>) -> Result<LoadedModels> {
        let actor = self.actor.load(self.cluster.place(model_options(Role::Actor, &self.settings)))?;
        let auxiliary = AuxiliaryModels::try_from_fn(|role| {
            let Some(model) = auxiliary.get(role) else { return Ok(None) };
            let share = (model.name() == self.actor.name() && may_share_base(role, &self.settings)).then_some(&actor);
            model.load(self.cluster.place(ModelOptions { share, ..model_options(role, &self.settings) })).map(Some)
        })?;
        Ok(LoadedModels { actor, auxiliary })
    }

    /// Returns the limits and formats that requests to the model are held to.
    pub fn request_rules(&self) -> Result<ServiceConfig> {
        match &self.task {
            Some(task) => Ok(task.service_config.clone()),
            None => ServiceConfig::new(
                &self.settings,
                self.tokenizer.clone(),
                self.actor.config.vocabulary,
                self.context_length,
            ),
        }
    }

    /// Returns a sampler with the `rollout.*` settings.
    pub fn sampler(&self) -> Sampler {
        let config = engine_config(&self.settings, self.layout.hardware());
        let mut sampler = Sampler::new(config, &self.settings, self.tokenizer.clone(), self.cluster.clone());
        sampler.task = self.task.clone();
        sampler
    }

    pub(crate) fn validator(&self, data: Dataset) -> Validator<'_> {
        let val = &self.settings.val;
        let sampling = Sampling { temperature: val.temperature as f32, top_k: val.top_k, top_p: val.top_p as f32 };
        Validator {
            data,
            sampler: self.sampler().with_sampling(sampling, val.n),
            settings: &self.settings,
            tokenizer: &self.tokenizer,
            world: self.world.group,
            keeps_existing_dumps: false,
        }
    }

    pub(crate) fn source(
        &self,
        spec: &RunSpec,
        data: Dataset,
        order: BatchOrder,
        curriculum: Option<Instance>,
        plugins: &ObjectivePlugins,
    ) -> Result<Box<dyn Source + '_>> {
        let settings = &self.settings;
        let feed = DataFeed {
            curriculum: curriculum.map(|plugin| Curriculum::new(plugin, &data, settings, self.world.group)),
            data,
            order,
            settings,
            tokenizer: &self.tokenizer,
            needs_scores: spec.ppo.is_some(),
            needs_groups: plugins.estimator_needs(Needs::GROUPS),
            needs_baselines: plugins.estimator_needs(Needs::BASELINES),
        };
        let mut sampler = self.sampler();
        if let Some(ppo) = &spec.ppo {
            // The stats of a replayed episode would be those of an older policy.
            sampler.stats_level = if spec.data.replays { StatsLevel::Nothing } else { ppo.old_policy.sampled };
        }
        let source: Box<dyn Source> = match spec.source() {
            SourceKind::Stored => Box::new(OfflineSource(feed)),
            SourceKind::Sampled => Box::new(OnlineSource { feed, sampler }),
            SourceKind::Asynchronous => {
                Box::new(AsyncSource::new(OnlineSource { feed, sampler }, self.rollout_cluster()?.into()))
            }
        };
        Ok(if settings.algorithm.filter_groups.enable {
            Box::new(DynamicSampling { source, settings })
        } else {
            source
        })
    }

    /// Returns a second cluster on the same ranks and devices, for the thread of asynchronous rollouts.
    fn rollout_cluster(&self) -> Result<Cluster> {
        let mut plan = self.layout.plan;
        let mut kernels = self.cluster.kernels.clone();
        if let Some(gpu) = self.cluster.kernels.gpu()
            && let Some(checked) = &self.checked_kernels
        {
            let image = self.settings.gpu.kernels.as_deref();
            let on_own_stream = open_kernels(Some(gpu.description().ordinal), kernels.precision(), image)?;
            if let Some(gpu) = on_own_stream.gpu() {
                // Decoding's many small kernels would otherwise queue behind training's large ones.
                gpu.raise_priority()?;
            }
            kernels = Arc::new(FallbackKernels::new(on_own_stream, checked.replaced()));
            plan.sharded = Sharded::Nothing;
            plan.shard_ranks = 1;
        }
        // Its process groups are created for the host only, so that this thread can never call NCCL.
        let ranks = Ranks::new(self.world.group.duplicate()?, plan, &Device::Cpu)?;
        Ok(self.strategies.cluster(ranks, kernels))
    }

    pub(crate) fn objective(&self, parts: ObjectiveParts) -> Result<Box<dyn Objective + '_>> {
        let ObjectiveParts { plugins, models, ppo, is_plain_text, total_steps } = parts;
        let LoadedModels { mut actor, auxiliary } = models;
        let settings = &self.settings;
        let seed = settings.seed;
        let scorer = match settings.objective {
            rlhf_settings::Objective::Reward => self.prepare_reward_model(&mut actor, is_plain_text)?,
            _ => PairScorer::Policy,
        };
        let actor = self.learner(Role::Actor, actor, total_steps);
        Ok(match plugins {
            ObjectivePlugins::Ppo(algorithm) => {
                let PpoSpec { correction, old_policy } = ppo.context("the run was not resolved for PPO")?;
                Box::new(Ppo {
                    settings,
                    algorithm: *algorithm,
                    correction,
                    old_policy,
                    actor,
                    critic: auxiliary.critic.map(|model| self.learner(Role::Critic, model, total_steps)),
                    reference: auxiliary.reference.map(ReferencePolicy::new),
                    teacher: auxiliary.teacher.map(ReferencePolicy::new),
                    total_steps,
                })
            }
            ObjectivePlugins::Sft => Box::new(Supervised { actor, seed }),
            ObjectivePlugins::Preference(loss) => {
                Box::new(Preference::new(actor, *loss, scorer, auxiliary.reference, seed))
            }
            ObjectivePlugins::Distill => {
                let divergence = match settings.teacher.divergence {
                    rlhf_settings::Divergence::ReverseKl => Divergence::ReverseKl,
                    rlhf_settings::Divergence::ForwardKl => Divergence::ForwardKl,
                    rlhf_settings::Divergence::JensenShannon => Divergence::JensenShannon,
                };
                let model = auxiliary.teacher.context("there is no teacher")?;
                let temperature = settings.rollout.temperature as f32;
                Box::new(Distill { actor, teacher: Teacher { model, divergence, temperature }, seed })
            }
        })
    }

    /// Records in the model's config how it reads its input. transformers also needs a padding token there, to find the
    /// last token of a sequence.
    fn prepare_reward_model(&self, model: &mut Model, is_plain_text: bool) -> Result<PairScorer> {
        let pad = model.config().pad_token().or(self.tokenizer.end_tokens().first().copied());
        let pad =
            pad.context("the model has neither a padding token nor an end token; set `pad_token_id` in config.json")?;
        model.set_config_field("pad_token_id", pad.into());
        model.set_config_field(ClassifierConfig::TRAINED_ON, if is_plain_text { "text" } else { "chat" }.into());
        Ok(PairScorer::RewardModel { pad })
    }

    fn learner(&self, role: Role, model: Model, total_steps: usize) -> Learner {
        let settings = &self.settings;
        let learning = role.learning(settings);
        let limits = micro_batch_limits(learning, settings, self.layout.hardware());
        let micro_batcher = MicroBatcher { limits, cluster: self.cluster.clone(), tokenizer: self.tokenizer.clone() };
        let loss_scale_factor = learning.loss_scale_factor.or(Some(settings.data.max_response_length as f64));
        let learning = Learning { loss_scale_factor, ..learning.clone() };
        let peak_flops = peak_flops(&*self.cluster.kernels, &settings.gpu);
        Learner::new(role.name(), model, learning, micro_batcher, peak_flops, total_steps)
    }
}
