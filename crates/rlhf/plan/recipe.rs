//! An objective's plugins, and the models that it needs beside the one that it trains.

use anyhow::{Result, ensure};
use rlhf_core::Needs;
use rlhf_host::{Instance, Registry};
use rlhf_settings::{Config, Objective, Settings};
use rlhf_train::ppo::Algorithm;

use super::plugins::{start_algorithm, start_all, start_one};

/// `rollout.n` for an estimator that compares the responses to a prompt.
const GROUP_SIZE: usize = 8;

pub enum Recipe {
    Ppo { algorithm: Box<Algorithm>, shapers: Vec<Instance> },
    Sft,
    Preference(Box<Instance>),
    Distill,
}

/// A run's other models, in some form.
#[derive(Clone)]
pub struct Others<T> {
    pub critic: Option<T>,
    pub reference: Option<T>,
    pub teacher: Option<T>,
}

impl<T> Others<T> {
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        [&self.critic, &self.reference, &self.teacher].into_iter().flatten()
    }

    pub fn map<U>(&self, convert: impl Fn(&T) -> U) -> Others<U> {
        let [critic, reference, teacher] =
            [&self.critic, &self.reference, &self.teacher].map(|it| it.as_ref().map(&convert));
        Others { critic, reference, teacher }
    }
}

impl Recipe {
    pub fn start(config: &mut Config, registry: &Registry) -> Result<Self> {
        let objective = config.settings.objective;
        if !matches!(objective, Objective::Reward | Objective::Dpo) {
            ensure!(
                !config.is_given("plugins.preference_loss"),
                "a preference loss is for `rlhf dpo` or `rlhf reward`, not `rlhf {}`",
                objective.command()
            );
        }
        match objective {
            Objective::Ppo => {
                let shapers = start_all(config, registry, "shapers")?;
                let algorithm = start_algorithm(config, registry)?;
                // One response has nothing to be compared with.
                if algorithm.advantage_needs(Needs::GROUPS) && !config.is_given("rollout.n") && !config.is_demo {
                    config.settings.rollout.n = GROUP_SIZE;
                }
                Ok(Self::Ppo { algorithm: algorithm.into(), shapers })
            }
            Objective::Sft => Ok(Self::Sft),
            Objective::Distill => {
                ensure!(config.settings.teacher.path.is_some(), "`rlhf distill` needs a teacher; set teacher.path");
                Ok(Self::Distill)
            }
            Objective::Reward | Objective::Dpo => {
                let loss = start_one(config, registry, "preference_loss")?;
                let plugin = loss.descriptor();
                let own = if plugin.needs(Needs::SCORES) { Objective::Reward } else { Objective::Dpo };
                ensure!(own == objective, "the loss `{}` is for `rlhf {}`; choose another", plugin.name, own.command());
                ensure!(
                    own == Objective::Dpo || !plugin.needs(Needs::REFERENCE),
                    "the loss `{}` needs a reference, which a reward model has not",
                    plugin.name
                );
                Ok(Self::Preference(loss.into()))
            }
        }
    }

    pub fn advantage_needs(&self, needs: Needs) -> bool {
        matches!(self, Self::Ppo { algorithm, .. } if algorithm.advantage_needs(needs))
    }

    /// Finds those that it needs. `locate` is given each one's setting, and whether it is the teacher.
    pub fn others<T>(
        &self,
        settings: &mut Settings,
        locate: impl Fn(&mut Option<String>, bool) -> Result<T>,
    ) -> Result<Others<T>> {
        let needs_reference = match self {
            Self::Ppo { algorithm, .. } => algorithm.needs_reference(),
            Self::Preference(loss) => loss.descriptor().needs(Needs::REFERENCE),
            Self::Sft | Self::Distill => false,
        };
        let needs_teacher = match self {
            Self::Ppo { algorithm, .. } => algorithm.distillation.is_some(),
            other => matches!(other, Self::Distill),
        };
        let Settings { model, critic, reference, teacher, .. } = settings;
        if needs_reference && matches!(self, Self::Preference(_)) {
            // So that the run's settings still name it when they are used to validate the trained model.
            reference.path = reference.path.take().or(model.path.clone());
        }
        Ok(Others {
            critic: self.advantage_needs(Needs::VALUES).then(|| locate(&mut critic.path, false)).transpose()?,
            reference: needs_reference.then(|| locate(&mut reference.path, false)).transpose()?,
            teacher: needs_teacher.then(|| locate(&mut teacher.path, true)).transpose()?,
        })
    }

    /// With the names of their slots.
    pub fn plugins(&mut self) -> Vec<(&'static str, &mut Instance)> {
        match self {
            Self::Ppo { algorithm, .. } => algorithm.plugins(),
            Self::Preference(loss) => vec![("preference_loss", loss)],
            Self::Sft | Self::Distill => Vec::new(),
        }
    }
}
