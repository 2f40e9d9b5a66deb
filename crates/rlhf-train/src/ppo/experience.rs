//! PPO's own numbers for a batch's tokens. Every rank holds them all, so nothing is kept twice, or longer than it is
//! read.

use std::borrow::Cow;

use rlhf_data::{Batch, Detail, Drawn, Episode, PolicyStats};
use rlhf_model::TokenStats;

use crate::columns::{Column, Flat};
use crate::correction::{Corrected, Correction, LogProbs, Weights};
use crate::passes::{Sequences, policy_stats};

pub struct Experience<'a> {
    pub batch: &'a Batch,
    /// Its [sequences](Batch::sequences), which the columns follow.
    pub episodes: &'a [Episode],
    pub sequences: Sequences<'a>,
    /// The episodes' own, less what is rejected.
    pub masks: Column<bool>,
    /// The episodes' own, less any KL penalty. They are dropped once the advantages are known.
    pub rewards: Column<f32>,
    /// Under the policy at the start of the step.
    pub old: Vec<Cow<'a, PolicyStats>>,
    pub ref_log_probs: Vec<Vec<f32>>,
    pub teacher_log_probs: Vec<Vec<f32>>,
    pub values: Column<f32>,
    pub weights: Option<Weights>,
    pub advantages: Column<f32>,
    pub returns: Column<f32>,
    /// Whether the sampling log-probabilities stand in for the old ones.
    is_bypassed: bool,
}

impl<'a> Experience<'a> {
    pub fn new(batch: &'a Batch, episodes: &'a [Episode], is_bypassed: bool) -> Self {
        let masks = Column::masks(episodes);
        let mut rewards = Vec::with_capacity(masks.all.len());
        episodes.iter().for_each(|episode| rewards.extend(episode.score.rewards.iter()));
        Self {
            batch,
            episodes,
            sequences: Sequences::of(episodes),
            rewards: masks.with(rewards),
            old: vec![Cow::default(); episodes.len()],
            ref_log_probs: vec![Vec::new(); episodes.len()],
            teacher_log_probs: vec![Vec::new(); episodes.len()],
            values: masks.with(Vec::new()),
            weights: None,
            advantages: masks.with(Vec::new()),
            returns: masks.with(Vec::new()),
            masks,
            is_bypassed,
        }
    }

    pub fn lacks_old(&self, at: usize) -> bool {
        self.old[at].log_probs.is_empty()
    }

    /// What an episode's policy ratio is taken against.
    pub fn old_log_probs(&self, at: usize) -> &[f32] {
        self.episodes[at].drawn.as_ref().filter(|_| self.is_bypassed).map_or(&self.old[at].log_probs, Drawn::log_probs)
    }

    /// Once every episode's old log-probabilities are known.
    pub fn under(&self, correction: &Correction) -> Corrected {
        correction.apply_to(&Vec::from_iter(self.episodes.iter().zip(self.old.iter().map(|it| &it.log_probs[..]))))
    }

    /// An episode's importance weights.
    pub fn importance(&self, at: usize) -> Vec<f32> {
        let episode = &self.episodes[at];
        let old = &self.old[at].log_probs;
        let weighed = self.weights.zip(LogProbs::of(episode, old)).map(|(weights, it)| weights.of(&it));
        weighed.unwrap_or_else(|| vec![1.0; episode.tokens.len()])
    }

    /// The entries of an episode's `values` at the tokens that are trained on.
    pub fn trained<'b>(&'b self, at: usize, values: &'b [f32]) -> impl Iterator<Item = f64> + Clone {
        values.iter().zip(&self.masks[at]).filter(|(_, trained)| **trained).map(|(&value, _)| value.into())
    }

    /// Leaves only the `kept` tokens to be trained on. Estimators pass over the others, so the rewards after an
    /// episode's last kept token, its score among them, move onto it.
    pub fn reject(&mut self, kept: Vec<Vec<bool>>) {
        for (at, kept) in kept.iter().enumerate() {
            self.masks[at].copy_from_slice(kept);
        }
        for span in self.batch.spans() {
            let tokens = self.masks.offsets()[span.start]..self.masks.offsets()[span.end];
            move_to_last_kept(&mut self.rewards.all[tokens.clone()], &self.masks.all[tokens]);
        }
    }

    /// An episode reaches its update with no old statistics only while the weights are still the old ones. Gives those
    /// that took them from a pass's `stats`.
    pub fn adopt_as_old(&mut self, flat: &Flat, stats: &[TokenStats]) -> Vec<usize> {
        let each =
            Vec::from_iter(flat.members.iter().copied().zip(flat.split(stats)).filter(|(at, _)| self.lacks_old(*at)));
        each.iter().for_each(|(at, stats)| self.old[*at] = Cow::Owned(policy_stats(stats, Detail::Entropy)));
        each.into_iter().map(|(at, _)| at).collect()
    }
}

/// Over all of an episode's sequences, since its last may have been rejected whole.
fn move_to_last_kept(rewards: &mut [f32], kept: &[bool]) {
    if let Some(last) = kept.iter().rposition(|&is_kept| is_kept) {
        let later: f32 = rewards[last + 1..].iter_mut().map(std::mem::take).sum();
        rewards[last] += later;
    }
}
