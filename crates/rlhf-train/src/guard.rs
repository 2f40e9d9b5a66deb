//! The guards that intervene: they limit a step's updates, and roll back a step that leaves a model unhealthy.

use anyhow::{Result, ensure};
use rlhf_model::WeightSnapshot;
use rlhf_settings::Settings;
use rlhf_track::{Events, Metrics, ROLLBACK, StepContext};
use serde::{Deserialize, Serialize};

use crate::learner::{KlCoefficients, Learner, UpdateLimits, UpdateReport};
use crate::objective::{PolicyProbe, StepHealth};

/// The state of the guards. Checkpoints store it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Guard {
    /// The reason for each rollback.
    rollbacks: Vec<String>,
    steps_since_rollback: usize,
    /// The policy's entropy before its first update, from which a collapse is measured.
    first_entropy: Option<f64>,
    /// The KL coefficients of the last step that was rolled back, in the loss and in the reward.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    kl_floors: Option<[f64; 2]>,

    /// A problem that ends the run because rollbacks are off. It is not stored, so a resumed run tries again.
    #[serde(skip)]
    fatal: Option<String>,
}

impl Guard {
    /// The limits on the next step's updates.
    pub fn limits(&self, Settings { guard, .. }: &Settings) -> UpdateLimits {
        let ramp = ((self.steps_since_rollback + 1) as f64 / guard.rollback_ramp as f64).min(1.0);
        let lr_factor = match self.rollbacks.len() {
            0 => 1.0,
            count => ramp * guard.rollback_lr_factor.powi(count as i32),
        };
        let [in_loss, in_reward] = self.kl_floors.unwrap_or_default().map(|floor| floor.max(guard.rollback_kl_coef));
        let kl_floors = (!self.rollbacks.is_empty()).then_some(KlCoefficients { in_loss, in_reward });
        let target_kl = guard.target_kl;
        let max_nonfinite = guard.max_nonfinite;
        UpdateLimits { lr_factor, target_kl, max_nonfinite, kl_floors, checks_health: guard.rollback }
    }

    pub fn rollbacks(&self) -> usize {
        self.rollbacks.len()
    }

    /// Explains why the run must stop, or returns `None` if it can continue.
    pub fn diagnosis(&self, settings: &Settings) -> Option<String> {
        let count = self.rollbacks.len();
        if count < settings.guard.max_rollbacks {
            return self.fatal.clone();
        }
        Some(format!(
            "training is unstable, and was rolled back {count} times (guard.max_rollbacks): {}.\nLower actor.lr, \
             raise the KL coefficient, set guard.target_kl, and check the size of the rewards",
            self.rollbacks.join("; then ")
        ))
    }

    /// Copies the learners' weights before a step, if rollbacks are on.
    pub fn snapshot(learners: &[&Learner], settings: &Settings) -> Result<Vec<WeightSnapshot>> {
        if !settings.guard.rollback {
            return Ok(Vec::new());
        }
        learners.iter().map(|learner| learner.model.snapshot()).collect()
    }

    /// Reports on a step's updates, and restores the `snapshots` if the updates did harm.
    pub fn judge(
        &mut self,
        health: StepHealth,
        snapshots: Vec<WeightSnapshot>,
        learners: Vec<&mut Learner>,
        settings: &Settings,
        step: &mut StepContext,
    ) -> Result<()> {
        report_skips(&health.updates, settings, step);
        self.steps_since_rollback += 1;
        let mut problem = numerical_problem(&learners, settings)?;
        if problem.is_none()
            && let Some(probe) = health.probe
        {
            problem = self.check_probe(probe, settings, &mut step.metrics);
        }
        match problem {
            Some(problem) if settings.guard.rollback => {
                for (learner, snapshot) in learners.into_iter().zip(snapshots) {
                    learner.roll_back(snapshot)?;
                }
                self.record_rollback(problem, health.kl_coefficients, settings, step.events);
            }
            Some(problem) => {
                self.fatal = Some(format!(
                    "{problem}; lower the learning rate, check the size of the rewards, or set guard.rollback=true"
                ));
            }
            None => {}
        }
        step.metrics.set("guard/rollbacks", self.rollbacks.len() as f64);
        Ok(())
    }

    /// Describes what is wrong with the updated policy, if anything is.
    fn check_probe(
        &mut self,
        probe: PolicyProbe,
        Settings { guard, .. }: &Settings,
        metrics: &mut Metrics,
    ) -> Option<String> {
        let PolicyProbe { reference_kl: kl, entropy, entropy_before } = probe;
        metrics.set("guard/reference_kl", kl);
        metrics.set("guard/entropy", entropy);
        if self.first_entropy.is_none() && entropy_before.is_finite() {
            self.first_entropy = Some(entropy_before);
        }
        let first = self.first_entropy.unwrap_or(0.0);
        let ratio = guard.min_entropy_ratio;
        if !(kl + entropy).is_finite() {
            Some("the actor's outputs were not finite".into())
        } else if kl > guard.max_kl {
            Some(format!("the KL to the reference ran away to {kl:.3}, past guard.max_kl={}", guard.max_kl))
        } else if entropy < ratio * first {
            Some(format!(
                "the entropy collapsed from {first:.3} to {entropy:.3}, below guard.min_entropy_ratio={ratio}"
            ))
        } else {
            None
        }
    }

    fn record_rollback(&mut self, problem: String, kl: KlCoefficients, settings: &Settings, events: &mut Events) {
        let message = format!(
            "{problem}, so the step was rolled back. The KL coefficient is now at least {}, and the learning rates \
             ramp up to {:.3} of their own",
            settings.guard.rollback_kl_coef.max(kl.in_loss).max(kl.in_reward),
            settings.guard.rollback_lr_factor.powi(self.rollbacks.len() as i32 + 1)
        );
        events.raise(ROLLBACK, message);
        self.rollbacks.push(problem);
        self.kl_floors = Some([kl.in_loss, kl.in_reward]);
        self.steps_since_rollback = 0;
    }
}

fn report_skips(updates: &[UpdateReport], settings: &Settings, step: &mut StepContext) {
    for &UpdateReport { name, not_finite, skipped_for_kl, policy_kl, .. } in updates {
        if not_finite > 0 {
            let message =
                format!("{not_finite} of the {name}'s updates were skipped, since the loss or gradient was not finite");
            step.events.raise("not_finite", message);
        }
        if let Some(target) = settings.guard.target_kl
            && skipped_for_kl > 0
        {
            let message = format!(
                "{skipped_for_kl} of the {name}'s updates were skipped, since its KL from the step's starting policy \
                 reached {policy_kl:.4}, past guard.target_kl={target}"
            );
            step.events.raise("target_kl", message);
        }
        step.metrics.add("guard/skipped_updates", (not_finite + skipped_for_kl) as f64);
    }
    step.metrics.set("guard/policy_kl", updates.iter().map(|report| report.policy_kl).fold(0.0, f64::max));
}

/// Describes weights that are not finite, or too many consecutive skipped updates.
fn numerical_problem(learners: &[&mut Learner], Settings { guard, .. }: &Settings) -> Result<Option<String>> {
    for learner in learners {
        if let Some(tensor) = learner.model.first_not_finite()? {
            let problem = format!("the {}'s `{tensor}` is not finite", learner.name);
            // Failing here, rather than at the end of the step, keeps these weights out of any checkpoint.
            ensure!(guard.rollback, "{problem}; lower its learning rate, or set guard.rollback=true");
            return Ok(Some(problem));
        }
    }
    Ok(learners.iter().find_map(|learner| learner.skip_streak(guard.max_nonfinite)))
}
