//! The guards that act: they limit a step's updates, and undo a step that leaves a model unhealthy.

use anyhow::{Result, ensure};
use rlhf_model::Snapshot;
use rlhf_settings::Settings;
use rlhf_track::{Events, Metrics, ROLLBACK, Step};
use serde::{Deserialize, Serialize};

use crate::learner::{KlCoefficients, Learner, UpdateLimits, Updates};
use crate::objective::{Health, Probe};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Guard {
    /// The reason for each rollback.
    rollbacks: Vec<String>,
    steps_since_rollback: usize,
    first_entropy: Option<f64>,
    /// The KL coefficient of the last step that was rolled back, in the loss and in the reward.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    kl_floors: Option<[f64; 2]>,

    /// Why the run cannot go on, where nothing can be rolled back. A resumed run tries again.
    #[serde(skip)]
    fatal: Option<String>,
}

impl Guard {
    pub fn limits(&self, Settings { guard, .. }: &Settings) -> UpdateLimits {
        let ramp = ((self.steps_since_rollback + 1) as f64 / guard.rollback_ramp as f64).min(1.0);
        let rate_factor = match self.rollbacks.len() {
            0 => 1.0,
            count => ramp * guard.rollback_lr_factor.powi(count as i32),
        };
        let [in_loss, in_reward] = self.kl_floors.unwrap_or_default().map(|floor| floor.max(guard.rollback_kl_coef));
        let kl_floors = (!self.rollbacks.is_empty()).then_some(KlCoefficients { in_loss, in_reward });
        let target_kl = guard.target_kl;
        let max_nonfinite = guard.max_nonfinite;
        UpdateLimits { rate_factor, target_kl, max_nonfinite, kl_floors, wants_probe: guard.rollback }
    }

    pub fn rollbacks(&self) -> usize {
        self.rollbacks.len()
    }

    /// Why the run must stop, if it must.
    pub fn diagnosis(&self, settings: &Settings) -> Option<String> {
        let count = self.rollbacks.len();
        let given_up = (count >= settings.guard.max_rollbacks).then(|| {
            format!(
                "training is unstable, and was rolled back {count} times (guard.max_rollbacks): {}.\nLower actor.lr, \
                 raise the KL coefficient, set guard.target_kl, and check the size of the rewards",
                self.rollbacks.join("; then ")
            )
        });
        given_up.or(self.fatal.clone())
    }

    /// The learners' weights, if a step may have to be undone.
    pub fn snapshot(learners: &[&Learner], settings: &Settings) -> Result<Vec<Snapshot>> {
        learners.iter().filter(|_| settings.guard.rollback).map(|learner| learner.model.snapshot()).collect()
    }

    /// Reports on a step's updates, and goes back to `healthy` if they did harm.
    pub fn judge(
        &mut self,
        health: Health,
        healthy: Vec<Snapshot>,
        learners: Vec<&mut Learner>,
        settings: &Settings,
        step: &mut Step,
    ) -> Result<()> {
        report_skips(&health.updates, settings, step);
        self.steps_since_rollback += 1;
        let ailment = numerical_ailment(&learners, settings)?;
        match ailment.or_else(|| self.examine(health.probe?, settings, &mut step.metrics)) {
            Some(ailment) if settings.guard.rollback => {
                learners.into_iter().zip(healthy).try_for_each(|(learner, weights)| learner.roll_back(weights))?;
                self.note_rollback(ailment, health.kl_coefficients, settings, step.events);
            }
            Some(ailment) => {
                self.fatal = Some(format!(
                    "{ailment}; lower the learning rate, check the size of the rewards, or set guard.rollback=true"
                ));
            }
            None => {}
        }
        step.metrics.set("guard/rollbacks", self.rollbacks.len() as f64);
        Ok(())
    }

    fn examine(&mut self, probe: Probe, Settings { guard, .. }: &Settings, metrics: &mut Metrics) -> Option<String> {
        let Probe { reference_kl: kl, entropy, entropy_before } = probe;
        metrics.set("guard/reference_kl", kl);
        metrics.set("guard/entropy", entropy);
        self.first_entropy = self.first_entropy.or(Some(entropy_before).filter(|first| first.is_finite()));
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

    fn note_rollback(&mut self, ailment: String, kl: KlCoefficients, settings: &Settings, events: &mut Events) {
        let message = format!(
            "{ailment}, so the step was rolled back. The KL coefficient is now at least {}, and the learning rates \
             ramp up to {:.3} of their own",
            settings.guard.rollback_kl_coef.max(kl.in_loss).max(kl.in_reward),
            settings.guard.rollback_lr_factor.powi(self.rollbacks.len() as i32 + 1)
        );
        events.raise(ROLLBACK, message);
        self.rollbacks.push(ailment);
        (self.kl_floors, self.steps_since_rollback) = (Some([kl.in_loss, kl.in_reward]), 0);
    }
}

fn report_skips(updates: &[Updates], settings: &Settings, step: &mut Step) {
    for &Updates { name, not_finite, past_target, policy_kl, .. } in updates {
        if not_finite > 0 {
            let message =
                format!("{not_finite} of the {name}'s updates were skipped, since the loss or gradient was not finite");
            step.events.raise("not_finite", message);
        }
        if let Some(target) = settings.guard.target_kl.filter(|_| past_target > 0) {
            let message = format!(
                "{past_target} of the {name}'s updates were skipped, since its KL from the step's starting policy \
                 reached {policy_kl:.4}, past guard.target_kl={target}"
            );
            step.events.raise("target_kl", message);
        }
        step.metrics.add("guard/skipped_updates", (not_finite + past_target) as f64);
    }
    step.metrics.set("guard/policy_kl", updates.iter().map(|each| each.policy_kl).fold(0.0, f64::max));
}

/// Weights that are not finite, or a streak of skipped updates.
fn numerical_ailment(learners: &[&mut Learner], Settings { guard, .. }: &Settings) -> Result<Option<String>> {
    for learner in learners {
        if let Some(tensor) = learner.model.first_not_finite()? {
            let ailment = format!("the {}'s `{tensor}` is not finite", learner.name);
            // An error here keeps these weights out of any checkpoint.
            ensure!(guard.rollback, "{ailment}; lower its learning rate, or set guard.rollback=true");
            return Ok(Some(ailment));
        }
    }
    Ok(learners.iter().find_map(|learner| learner.streak(guard.max_nonfinite)))
}
