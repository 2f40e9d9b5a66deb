//! One step of PPO, as verl runs it. Plugins turn it into GRPO, DAPO and related algorithms.

mod actor;
mod advantages;
mod algorithm;
mod critic;
mod distillation;
mod experience;
mod loss_inputs;
mod old_policy;
mod statistics;

use anyhow::Result;
use rlhf_data::{Batch, RandomStream};
use rlhf_dist::interrupt;
use rlhf_host::Instance;
use rlhf_model::Model;
use rlhf_settings::Settings;
use rlhf_track::StepContext;

pub use self::algorithm::{KlTerm, PpoAlgorithm};
pub use self::distillation::Distillation;
use self::experience::Experience;
pub use self::old_policy::OldPolicySpec;
use self::statistics::report_rewards;
use crate::correction::RolloutCorrection;
use crate::learner::{KlCoefficients, Learner, UpdateLimits};
use crate::objective::{Objective, StepHealth};
use crate::reference::ReferencePolicy;

pub struct Ppo<'a> {
    pub settings: &'a Settings,
    pub algorithm: PpoAlgorithm,
    pub correction: Option<RolloutCorrection>,
    /// The rules for where the old log-probabilities come from.
    pub old_policy: OldPolicySpec,
    pub actor: Learner,
    pub critic: Option<Learner>,
    pub reference: Option<ReferencePolicy>,
    pub teacher: Option<ReferencePolicy>,
    pub total_steps: usize,
}

impl Objective for Ppo<'_> {
    fn step(&mut self, batch: &Batch, limits: UpdateLimits, step: &mut StepContext) -> Result<Option<StepHealth>> {
        let shuffle_key = RandomStream::MiniBatches.key(self.settings.seed, step.number, 0, 0);
        let critic_is_warming_up = self.critic.is_some() && step.number < self.settings.critic.warmup;
        let actor_mini_batches =
            if critic_is_warming_up { Vec::new() } else { self.actor.mini_batches(batch, shuffle_key) };
        let sequences = batch.sequences();
        let mut experience = Experience::new(batch, &sequences, self.settings.algorithm.bypass);

        step.enter("old_log_prob")?;
        self.compute_old_log_probs(&mut experience, actor_mini_batches.first(), &mut step.metrics)?;

        step.enter("ref")?;
        if let Some(reference) = &mut self.reference {
            let temperature = self.settings.rollout.temperature;
            experience.ref_log_probs = reference.log_probs(&sequences, &self.actor.batcher, temperature)?;
        }

        if let Some(teacher) = &mut self.teacher {
            // As in verl, the sampling temperature applies only to the student.
            experience.teacher_log_probs = teacher.log_probs(&sequences, &self.actor.batcher, 1.0)?;
        }

        step.enter("values")?;
        self.predict_values(&mut experience)?;

        step.enter("adv")?;
        let kl_coef_in_reward = self.apply_kl_penalty(&mut experience, limits, step)?;
        let has_trainable_tokens = self.apply_correction(&mut experience, step);
        report_rewards(&experience, &mut step.metrics);
        if !has_trainable_tokens {
            self.report_statistics(&experience, &mut step.metrics);
            return Ok(None);
        }
        self.estimate_advantages(&mut experience, step.number)?;

        // The weights change from here on, so signals are deferred until the end of the step.
        let _deferred_signals = interrupt::defer();
        step.enter("update_critic")?;
        let critic_report = self.update_critic(&experience, batch, shuffle_key, limits, &mut step.metrics)?;

        step.enter("update_actor")?;
        let (actor_report, kl_coef_in_loss) = self.update_actor(&mut experience, &actor_mini_batches, limits, step)?;
        step.leave()?;
        self.report_statistics(&experience, &mut step.metrics);

        step.enter("guard")?;
        let probe = if limits.checks_health { self.check_health(&experience)? } else { None };
        Ok(Some(StepHealth {
            updates: vec![critic_report, actor_report],
            kl_coefficients: KlCoefficients { in_loss: kl_coef_in_loss, in_reward: kl_coef_in_reward },
            probe,
        }))
    }

    fn policy(&self) -> &Model {
        &self.actor.model
    }

    fn learners(&self) -> Vec<&Learner> {
        [&self.actor].into_iter().chain(&self.critic).collect()
    }

    fn learners_mut(&mut self) -> Vec<&mut Learner> {
        [&mut self.actor].into_iter().chain(&mut self.critic).collect()
    }

    fn plugins(&mut self) -> Vec<(&'static str, &mut Instance)> {
        self.algorithm.plugins()
    }

    fn flops(&self) -> u64 {
        let learners = self.learners().into_iter().map(|learner| &learner.model);
        let frozen = self.reference.iter().chain(&self.teacher).map(|policy| &policy.model);
        learners.chain(frozen).map(|model| model.flops.linear()).sum()
    }
}
