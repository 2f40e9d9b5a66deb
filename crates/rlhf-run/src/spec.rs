//! [`RunSpec`]: all that is decided about a training run before it starts. The trainer, the estimator and the resume
//! check read the same one, so each rule that they share is a field or a method here.

use std::sync::Arc;

use rlhf_model::{ClassifierConfig, ModelConfig};
use rlhf_settings::{Learning, ResolvedSettings, Settings};
use rlhf_train::correction::RolloutCorrection;
use rlhf_train::ppo::OldPolicySpec;

use crate::layout::Layout;

/// Plain data: it holds no weights, rows, processes or communicators, so it can describe a cluster that does not exist.
#[derive(Clone)]
#[non_exhaustive]
pub struct RunSpec {
    pub settings: Arc<ResolvedSettings>,
    pub data: DataSpec,
    pub models: Arc<ModelSpecs>,
    /// `None` for the other objectives.
    pub ppo: Option<PpoSpec>,
    pub layout: Layout,
}

/// What the run needs to know about its data. Lengths are in tokens.
#[derive(Clone, Copy)]
pub struct DataSpec {
    /// Whether the training rows hold stored responses.
    pub is_offline: bool,
    pub has_rollout_log_probs: bool,
    /// Whether a curriculum hands back episodes of earlier steps.
    pub replays: bool,
    pub longest_prompt: usize,
    /// A sequence is a prompt with its response. A response that is still to be sampled counts at its limit.
    pub longest_sequence: usize,
    pub mean_sequence: usize,
    /// `None` if validation samples nothing.
    pub validation_prompts: Option<PromptBatch>,
}

/// Prompts that are sampled in one call of the engine.
#[derive(Clone, Copy)]
pub struct PromptBatch {
    pub count: usize,
    pub longest: usize,
}

pub struct ModelSpecs {
    pub actor: ModelConfig,
    pub auxiliary: AuxiliaryModels<AuxiliarySpec>,
    pub reward: Option<Arc<ClassifierConfig>>,
}

pub struct AuxiliarySpec {
    pub config: ModelConfig,
    /// Whether it starts from the same files as the actor.
    pub has_actors_base: bool,
}

#[derive(Clone)]
pub struct PpoSpec {
    /// Importance weights and rejection sampling, if the run has any or only reports their metrics.
    pub correction: Option<RolloutCorrection>,
    /// Where the old log-probabilities come from.
    pub old_policy: OldPolicySpec,
}

/// Where the training batches come from.
#[derive(Clone, Copy, PartialEq)]
pub enum SourceKind {
    Stored,
    /// They are sampled from the current policy, between updates.
    Sampled,
    /// They are sampled during training, from weights that are `rollout.lag` steps old.
    Asynchronous,
}

impl SourceKind {
    pub fn of(settings: &Settings, data: DataSpec) -> Self {
        if data.is_offline {
            Self::Stored
        } else if settings.rollout.lag > 0 {
            Self::Asynchronous
        } else {
            Self::Sampled
        }
    }
}

impl DataSpec {
    /// Whether the model samples at all, in training or in validation.
    pub fn needs_sampling(self) -> bool {
        !self.is_offline || self.validation_prompts.is_some()
    }
}

impl RunSpec {
    pub fn source(&self) -> SourceKind {
        SourceKind::of(&self.settings, self.data)
    }

    /// The number of sequences that each row adds to a batch.
    pub fn responses_per_row(&self) -> usize {
        if self.data.is_offline { 1 } else { self.settings.rollout.n }
    }

    /// Returns each decoder of the run with its config, the actor first.
    pub fn decoders(&self) -> impl Iterator<Item = (Role, &ModelConfig)> {
        let auxiliary = self.models.auxiliary.iter().map(|(role, model)| (role, &model.config));
        [(Role::Actor, &self.models.actor)].into_iter().chain(auxiliary)
    }

    /// Returns the actor, and the critic if there is one, each with its optimizer's settings.
    pub fn learners(&self) -> impl Iterator<Item = (Role, &Learning)> {
        let trained = self.decoders().map(|(role, _)| role).filter(|role| role.is_trained());
        trained.map(|role| (role, role.learning(&self.settings)))
    }

    /// Returns a copy with other settings, to estimate what another size would cost.
    pub(crate) fn with_settings(&self, settings: Settings) -> Self {
        Self { settings: self.settings.with_values(settings).into(), ..self.clone() }
    }
}

/// What a decoder does in a run.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Actor,
    Critic,
    Reference,
    Teacher,
}

impl Role {
    /// The name of its section of the settings.
    pub fn name(self) -> &'static str {
        match self {
            Self::Actor => "actor",
            Self::Critic => "critic",
            Self::Reference => "reference",
            Self::Teacher => "teacher",
        }
    }

    pub fn is_trained(self) -> bool {
        matches!(self, Self::Actor | Self::Critic)
    }

    /// The settings that size its micro-batches. The frozen models use the actor's.
    pub fn learning(self, settings: &Settings) -> &Learning {
        if self == Self::Critic { &settings.critic.learning } else { &settings.actor.learning }
    }
}

/// One value for each decoder that a run has besides the actor.
#[derive(Clone)]
pub struct AuxiliaryModels<T> {
    pub critic: Option<T>,
    pub reference: Option<T>,
    pub teacher: Option<T>,
}

impl<T> AuxiliaryModels<T> {
    pub const NONE: Self = Self { critic: None, reference: None, teacher: None };

    /// Calls `make` for the critic, the reference and the teacher, in that order.
    pub fn try_from_fn<E>(mut make: impl FnMut(Role) -> Result<Option<T>, E>) -> Result<Self, E> {
        Ok(Self { critic: make(Role::Critic)?, reference: make(Role::Reference)?, teacher: make(Role::Teacher)? })
    }

    pub fn get(&self, role: Role) -> Option<&T> {
        match role {
            Role::Actor => None,
            Role::Critic => self.critic.as_ref(),
            Role::Reference => self.reference.as_ref(),
            Role::Teacher => self.teacher.as_ref(),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (Role, &T)> {
        [Role::Critic, Role::Reference, Role::Teacher].into_iter().filter_map(|role| Some((role, self.get(role)?)))
    }

    pub fn map<U>(&self, convert: impl Fn(&T) -> U) -> AuxiliaryModels<U> {
        AuxiliaryModels {
            critic: self.critic.as_ref().map(&convert),
            reference: self.reference.as_ref().map(&convert),
            teacher: self.teacher.as_ref().map(&convert),
        }
    }
}
