//! One response, with all that a step computes for it.

use std::borrow::Borrow;

use rlhf_core::Report;
use rlhf_model::{Sequence, TokenStats};

use crate::dataset::{Example, Response};

/// Each `Vec` has an entry for each response token, and is empty until it is computed.
pub struct Trajectory<'a> {
    pub example: &'a Example,
    pub response: Response,
    pub score: f64,
    /// The reward's named details, and each shaper's contribution.
    pub details: Report,
    /// Under the policy at the start of the step.
    pub old: Vec<TokenStats>,
    pub ref_log_probs: Vec<f32>,
    pub values: Vec<f32>,
    /// The score on the last trained token, shaped, less any KL penalty.
    pub rewards: Vec<f32>,
    pub advantages: Vec<f32>,
    pub returns: Vec<f32>,
}

impl<'a> Trajectory<'a> {
    pub fn new(example: &'a Example, response: Response) -> Self {
        let (score, details, old, ref_log_probs, values, rewards, advantages, returns) = Default::default();
        Self { example, response, score, details, old, ref_log_probs, values, rewards, advantages, returns }
    }

    pub fn sequence(&self) -> Sequence<'_> {
        Sequence { prompt: &self.example.prompt, response: &self.response.tokens }
    }

    pub fn length(&self) -> usize {
        self.response.tokens.len()
    }

    pub fn old_log_probs(&self) -> Vec<f32> {
        self.old.iter().map(|stats| stats.log_prob).collect()
    }

    /// The entries of `values` at the tokens that are trained on.
    pub fn trained(&self, values: &[f32]) -> impl Iterator<Item = f64> {
        values.iter().zip(&self.response.mask).filter(|(_, trained)| **trained).map(|(&value, _)| value.into())
    }
}

/// Some trajectories as plugins and passes take them: `[tokens]` arrays, with the trajectories end to end.
pub struct Flat<'a> {
    members: Vec<&'a Trajectory<'a>>,
    /// `[trajectories + 1]`
    pub offsets: Vec<usize>,
    /// `[tokens]`
    pub mask: Vec<bool>,
}

impl<'a> Flat<'a> {
    pub fn all(batch: &'a [Trajectory<'a>]) -> Self {
        Self::of(batch, 0..batch.len())
    }

    pub fn of(batch: &'a [Trajectory<'a>], indices: impl IntoIterator<Item: Borrow<usize>>) -> Self {
        let members: Vec<&Trajectory> = indices.into_iter().map(|index| &batch[*index.borrow()]).collect();
        let (mut offsets, mut mask) = (vec![0], Vec::new());
        for member in &members {
            mask.extend(&member.response.mask);
            offsets.push(mask.len());
        }
        Self { members, offsets, mask }
    }

    pub fn members(&self) -> impl Iterator<Item = &'a Trajectory<'a>> {
        self.members.iter().copied()
    }

    pub fn sequences(&self) -> Vec<Sequence<'a>> {
        self.members().map(Trajectory::sequence).collect()
    }

    pub fn column(&self, field: impl Fn(&'a Trajectory) -> &'a [f32]) -> Vec<f32> {
        self.members().flat_map(field).copied().collect()
    }

    pub fn old(&self, field: impl Fn(&TokenStats) -> f32) -> Vec<f32> {
        self.members().flat_map(|member| &member.old).map(field).collect()
    }

    /// A `[tokens]` array as one `Vec` for each trajectory.
    pub fn split<T: Clone>(&self, flat: &[T]) -> Vec<Vec<T>> {
        self.offsets.windows(2).map(|span| flat[span[0]..span[1]].to_vec()).collect()
    }
}
