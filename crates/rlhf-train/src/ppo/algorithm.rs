//! The plugins that supply PPO's formulas.

use anyhow::Result;
use rlhf_core::Needs;
use rlhf_host::Instance;

use super::distillation::Distillation;

pub struct PpoAlgorithm {
    pub advantage: Instance,
    pub policy_loss: Instance,
    pub kl_in_loss: Option<KlTerm>,
    pub kl_in_reward: Option<KlTerm>,
    pub distillation: Option<Distillation>,
}

/// A KL penalty: the estimator of the KL, and the controller of its coefficient.
pub struct KlTerm {
    pub estimator: Instance,
    pub control: Instance,
}

impl PpoAlgorithm {
    pub fn advantage_needs(&self, needs: Needs) -> bool {
        self.advantage.descriptor().needs(needs)
    }

    pub fn needs_reference(&self) -> bool {
        self.kl_in_loss.is_some()
            || self.kl_in_reward.is_some()
            || self.policy_loss.descriptor().needs(Needs::REFERENCE)
    }

    /// All the plugins, each with the name of its slot.
    pub fn plugins(&mut self) -> Vec<(&'static str, &mut Instance)> {
        let mut all = vec![("advantage", &mut self.advantage), ("policy_loss", &mut self.policy_loss)];
        if let Some(KlTerm { estimator, control }) = &mut self.kl_in_loss {
            all.push(("kl", estimator));
            all.push(("kl_control", control));
        }
        if let Some(KlTerm { estimator, control }) = &mut self.kl_in_reward {
            all.push(("reward_kl", estimator));
            all.push(("reward_kl_control", control));
        }
        if let Some(Distillation { estimator, policy_loss, .. }) = &mut self.distillation {
            all.push(("teacher_kl", estimator));
            if let Some(policy_loss) = policy_loss {
                all.push(("teacher_loss", policy_loss));
            }
        }
        all
    }
}

impl KlTerm {
    /// Passes a measured KL to the controller, unless it is not finite. A NaN would stay in the controller's state for
    /// the rest of the run.
    pub fn observe(&mut self, kl: f64, samples: usize) -> Result<()> {
        if kl.is_finite() { self.control.observe(kl, samples) } else { Ok(()) }
    }
}
