//! The guards that act: they limit a step's updates, and undo a step that leaves a model unhealthy.

use anyhow::{Result, bail};
use rlhf_model::Snapshot;
use rlhf_settings::Settings;
use rlhf_track::statistics::mean;
use rlhf_track::{Metrics, ROLLBACK};
use serde::{Deserialize, Serialize};

use crate::learner::{Learner, UpdateLimits, Updates};
use crate::step::Trainer;
use crate::trajectory::Trajectory;

/// The most responses on which the actor is examined after its update.
const PROBED: usize = 64;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Guard {
    /// The reason for each rollback.
    rollbacks: Vec<String>,
    steps_since_rollback: usize,
    first_entropy: Option<f64>,
    /// The KL coefficient of the last step that was rolled back, for each [`KlPlace`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    kl_floors: Option<[f64; 2]>,
    /// This step's.
    #[serde(skip)]
    kl_coefficients: [f64; 2],
    /// Why the run cannot go on, where nothing can be rolled back. A resumed run tries again.
    #[serde(skip)]
    fatal: Option<String>,
}

#[derive(Clone, Copy)]
pub enum KlPlace {
    Loss,
    Reward,
}

impl Guard {
    pub fn limits(&self, Settings { guard, .. }: &Settings) -> UpdateLimits {
        let ramp = ((self.steps_since_rollback + 1) as f64 / guard.rollback_ramp as f64).min(1.0);
        let rate_factor = match self.rollbacks.len() {
            0 => 1.0,
            count => ramp * guard.rollback_lr_factor.powi(count as i32),
        };
        UpdateLimits { rate_factor, target_kl: guard.target_kl, max_nonfinite: guard.max_nonfinite }
    }

    /// After a rollback the controller may raise it, but never takes it below what it was then.
    pub fn kl_coefficient(&mut self, place: KlPlace, planned: f64, settings: &Settings) -> f64 {
        let floor = self.kl_floors.unwrap_or_default()[place as usize].max(settings.guard.rollback_kl_coef);
        self.kl_coefficients[place as usize] = if self.rollbacks.is_empty() { planned } else { planned.max(floor) };
        self.kl_coefficients[place as usize]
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
}

/// The k3 estimate of the KL for each token. It is bounded, so that one token cannot decide a mean. The guards have
/// their own, so that their thresholds mean the same whichever KL plugin a run uses.
pub fn divergence(log_probs: &[f32], other: &[f32]) -> Vec<f32> {
    let k3 = |gap: f32| (gap.exp() - gap - 1.0).clamp(0.0, 10.0);
    log_probs.iter().zip(other).map(|(ours, theirs)| k3((theirs - ours).clamp(-20.0, 20.0))).collect()
}

impl Trainer<'_> {
    pub fn learners(&self) -> impl Iterator<Item = &Learner> {
        [&self.actor].into_iter().chain(&self.critic)
    }

    /// The learners' weights, if the step may have to be undone.
    pub fn snapshot(&self) -> Result<Vec<Snapshot>> {
        self.learners().filter(|_| self.settings.guard.rollback).map(|learner| learner.model.snapshot()).collect()
    }

    /// Reports on the critic's and the actor's updates, and goes back to `healthy` if they did harm.
    pub fn judge(
        &mut self,
        batch: &[Trajectory],
        [critic, actor]: [Updates; 2],
        healthy: Vec<Snapshot>,
        metrics: &mut Metrics,
    ) -> Result<()> {
        let limits = &self.settings.guard;
        for &Updates { name, not_finite: skipped, .. } in [&critic, &actor] {
            if skipped > 0 {
                let message = format!(
                    "{skipped} of the {name}'s updates were skipped, since the loss or gradient was not finite"
                );
                self.events.raise("not_finite", message);
            }
        }
        if let Some(target) = limits.target_kl.filter(|_| actor.past_target > 0) {
            let message = format!(
                "{} of the actor's updates were skipped, since its KL from the step's starting policy reached {:.4}, \
                 past guard.target_kl={target}",
                actor.past_target, actor.policy_kl
            );
            self.events.raise("target_kl", message);
        }
        metrics.set("guard/skipped_updates", (actor.past_target + actor.not_finite + critic.not_finite) as f64);
        metrics.set("guard/policy_kl", actor.policy_kl);

        self.guard.steps_since_rollback += 1;
        match self.ailment(batch, metrics)? {
            Some(ailment) if limits.rollback => self.roll_back(healthy, ailment)?,
            Some(ailment) => {
                self.guard.fatal = Some(format!(
                    "{ailment}; lower the learning rate, check the size of the rewards, or set guard.rollback=true"
                ));
            }
            None => {}
        }
        metrics.set("guard/rollbacks", self.guard.rollbacks.len() as f64);
        Ok(())
    }

    fn ailment(&mut self, batch: &[Trajectory], metrics: &mut Metrics) -> Result<Option<String>> {
        let limits = &self.settings.guard;
        for learner in self.learners() {
            if let Some(tensor) = learner.model.first_not_finite()? {
                let ailment = format!("the {}'s `{tensor}` is not finite", learner.name);
                if !limits.rollback {
                    // An error here keeps these weights out of any checkpoint.
                    bail!("{ailment}; lower its learning rate, or set guard.rollback=true");
                }
                return Ok(Some(ailment));
            }
        }
        let streak = self.learners().find_map(|learner| learner.streak(limits.max_nonfinite));
        if streak.is_some() || !limits.rollback { Ok(streak) } else { self.examine_actor(batch, metrics) }
    }

    /// Looks at the actor as the update left it, so that harm is found before it is sampled from or saved.
    fn examine_actor(&mut self, batch: &[Trajectory], metrics: &mut Metrics) -> Result<Option<String>> {
        let probed: Vec<usize> = (0..batch.len()).step_by(batch.len().div_ceil(PROBED)).collect();
        let (mut kl, mut before, mut after) = (Vec::new(), Vec::new(), Vec::new());
        for (index, stats) in self.token_stats(&self.actor.model, batch, &probed, "checking health")? {
            let trajectory = &batch[index];
            let (log_probs, entropies): (Vec<f32>, Vec<f32>) = stats.iter().map(|s| (s.log_prob, s.entropy)).unzip();
            kl.extend(trajectory.trained(&divergence(&log_probs, &trajectory.ref_log_probs)));
            before.extend(trajectory.trained(&trajectory.old.iter().map(|stats| stats.entropy).collect::<Vec<_>>()));
            after.extend(trajectory.trained(&entropies));
        }
        if kl.is_empty() {
            return Ok(None);
        }
        let (kl, entropy, limits) = (mean(&kl), mean(&after), &self.settings.guard);
        metrics.set("guard/reference_kl", kl);
        metrics.set("guard/entropy", entropy);
        self.guard.first_entropy = self.guard.first_entropy.or(Some(mean(&before)).filter(|first| first.is_finite()));
        let first = self.guard.first_entropy.unwrap_or(0.0);
        Ok(if !(kl + entropy).is_finite() {
            Some("the actor's outputs were not finite".into())
        } else if kl > limits.max_kl {
            Some(format!("the KL to the reference ran away to {kl:.3}, past guard.max_kl={}", limits.max_kl))
        } else if entropy < limits.min_entropy_ratio * first {
            let ratio = limits.min_entropy_ratio;
            Some(format!(
                "the entropy collapsed from {first:.3} to {entropy:.3}, below guard.min_entropy_ratio={ratio}"
            ))
        } else {
            None
        })
    }

    fn roll_back(&mut self, healthy: Vec<Snapshot>, ailment: String) -> Result<()> {
        for (learner, snapshot) in [&mut self.actor].into_iter().chain(&mut self.critic).zip(healthy) {
            learner.roll_back(snapshot)?;
        }
        let limits = &self.settings.guard;
        let message = format!(
            "{ailment}, so the step was rolled back. The KL coefficient is now at least {}, and the learning rates \
             ramp up to {:.3} of their own",
            self.guard.kl_coefficients.into_iter().fold(limits.rollback_kl_coef, f64::max),
            limits.rollback_lr_factor.powi(self.guard.rollbacks.len() as i32 + 1)
        );
        self.events.raise(ROLLBACK, message);
        self.guard.rollbacks.push(ailment);
        self.guard.kl_floors = Some(self.guard.kl_coefficients);
        self.guard.steps_since_rollback = 0;
        Ok(())
    }
}
