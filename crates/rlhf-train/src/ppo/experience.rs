//! PPO's own numbers for a batch's tokens.

use rlhf_data::{Batch, Episode, PolicyStats};

use crate::passes::{Column, Flat, Sequences, log_probs};

pub struct Experience<'a> {
    pub batch: &'a Batch,
    /// Its [sequences](Batch::sequences), which the columns follow.
    pub episodes: &'a [Episode],
    pub sequences: Sequences<'a>,
    /// The episodes' own, less what is rejected.
    pub masks: Column<bool>,
    /// The episodes' own, less any KL penalty.
    pub rewards: Column<f32>,
    /// Under the policy at the start of the step.
    pub old: Column<PolicyStats>,
    pub ref_log_probs: Column<f32>,
    pub teacher_log_probs: Column<f32>,
    pub values: Column<f32>,
    pub importance: Column<f32>,
    pub advantages: Column<f32>,
    pub returns: Column<f32>,
    /// Whether the sampling log-probabilities stand in for the old ones.
    is_bypassed: bool,
}

impl<'a> Experience<'a> {
    pub fn new(batch: &'a Batch, episodes: &'a [Episode], is_bypassed: bool) -> Self {
        let empty = || vec![Vec::new(); episodes.len()];
        Self {
            batch,
            episodes,
            sequences: Sequences::of(episodes),
            masks: episodes.iter().map(|episode| episode.mask.clone()).collect(),
            rewards: episodes.iter().map(|episode| episode.score.rewards.clone()).collect(),
            old: vec![Vec::new(); episodes.len()],
            ref_log_probs: empty(),
            teacher_log_probs: empty(),
            values: empty(),
            importance: empty(),
            advantages: empty(),
            returns: empty(),
            is_bypassed,
        }
    }

    /// What an episode's policy ratio is taken against.
    pub fn old_log_probs(&self, at: usize) -> Vec<f32> {
        let drawn = self.episodes[at].drawn.as_ref().filter(|_| self.is_bypassed);
        drawn.map_or_else(|| log_probs(&self.old[at]), |drawn| drawn.log_probs.clone())
    }

    /// The entries of an episode's `values` at the tokens that are trained on.
    pub fn trained(&self, at: usize, values: impl IntoIterator<Item = f32>) -> impl Iterator<Item = f64> {
        values.into_iter().zip(&self.masks[at]).filter(|(_, trained)| **trained).map(|(value, _)| value.into())
    }

    /// Leaves only the `kept` tokens to be trained on. Estimators pass over the others, so the rewards after an
    /// episode's last kept one, the score among them, move onto it.
    pub fn reject(&mut self, kept: Column<bool>) {
        for (rewards, kept) in self.rewards.iter_mut().zip(&kept) {
            if let Some(last) = kept.iter().rposition(|&is_kept| is_kept) {
                let later: f32 = rewards[last + 1..].iter_mut().map(std::mem::take).sum();
                rewards[last] += later;
            }
        }
        self.masks = kept;
    }

    /// An episode reaches its update with no old statistics only while the weights are still the old ones. Gives those
    /// that were taken from `stats`, for the other ranks.
    pub fn adopt_as_old(&mut self, flat: &Flat, stats: &[PolicyStats]) -> Vec<(usize, Vec<PolicyStats>)> {
        let each = flat.members.iter().copied().zip(flat.split(stats));
        let adopted: Vec<_> = each.filter(|(at, _)| self.old[*at].is_empty()).collect();
        adopted.iter().for_each(|(at, stats)| self.old[*at].clone_from(stats));
        adopted
    }
}
