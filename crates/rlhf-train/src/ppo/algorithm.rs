//! The plugins that make up PPO's formulas.

use anyhow::Result;
use rlhf_core::Needs;
use rlhf_host::Instance;

use super::distillation::Distillation;

pub struct Algorithm {
    pub advantage: Instance,
    pub policy_loss: Instance,
    pub kl_in_loss: Option<KlTerm>,
    pub kl_in_reward: Option<KlTerm>,
    pub distillation: Option<Distillation>,
}

pub struct KlTerm {
    pub estimator: Instance,
    pub control: Instance,
}

impl Algorithm {
    pub fn advantage_needs(&self, needs: Needs) -> bool {
        self.advantage.descriptor().needs(needs)
    }

    pub fn needs_reference(&self) -> bool {
        self.kl_in_loss.is_some()
            || self.kl_in_reward.is_some()
            || self.policy_loss.descriptor().needs(Needs::REFERENCE)
    }

    /// With the names of their slots.
    pub fn plugins(&mut self) -> Vec<(&'static str, &mut Instance)> {
        let mut all = vec![("advantage", &mut self.advantage), ("policy_loss", &mut self.policy_loss)];
        for (term, slots) in
            [(&mut self.kl_in_loss, ["kl", "kl_control"]), (&mut self.kl_in_reward, ["reward_kl", "reward_kl_control"])]
        {
            all.extend(
                term.iter_mut().flat_map(|term| slots.into_iter().zip([&mut term.estimator, &mut term.control])),
            );
        }
        if let Some(Distillation { estimator, policy_loss, .. }) = &mut self.distillation {
            all.push(("teacher_kl", estimator));
            all.extend(policy_loss.as_mut().map(|loss| ("teacher_loss", loss)));
        }
        all
    }
}

impl KlTerm {
    /// A controller would keep a NaN for the rest of the run, so it is not shown one.
    pub fn observe(&mut self, kl: f64, samples: usize) -> Result<()> {
        if kl.is_finite() { self.control.observe(kl, samples) } else { Ok(()) }
    }
}
