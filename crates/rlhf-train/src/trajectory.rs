//! One response, with all that a step computes for it.

use std::borrow::Borrow;
use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;

use anyhow::Result;
use rlhf_core::Report;
use rlhf_data::{Example, Response, Tokenizer};
use rlhf_model::{Sequence, TokenStats};

/// Each `Vec` has an entry for each response token, and is empty until it is computed.
#[derive(Default)]
pub struct Trajectory {
    pub example: Arc<Example>,
    pub response: Response,
    /// The response without special tokens.
    pub text: String,
    /// The same for all of its group, and for no other trajectory of the batch.
    pub group: (usize, u64),
    pub score: f64,
    /// Whether its reward failed, so that the score only stands in.
    pub has_failed: bool,
    /// The score of a lone rule that gave no details, which counts as accuracy.
    pub bare_score: Option<f64>,
    /// What the reward took for its answer.
    pub answer: Option<String>,
    /// The shaped score of the greedy response to its prompt.
    pub baseline: Option<f32>,
    /// The reward's named details, and each shaper's contribution.
    pub details: Report,
    /// Under the policy at the start of the step.
    pub old: Vec<TokenStats>,
    /// Whether the sampling log-probabilities stand in for those, as in bypass mode.
    pub is_bypassed: bool,
    /// Stays empty where there are no importance weights.
    pub importance: Vec<f32>,
    pub ref_log_probs: Vec<f32>,
    pub values: Vec<f32>,
    /// The score on the last trained token, shaped, less any KL penalty.
    pub rewards: Vec<f32>,
    pub advantages: Vec<f32>,
    pub returns: Vec<f32>,
}

impl Trajectory {
    /// Its group is its row.
    pub fn new(example: &Arc<Example>, response: Response, tokenizer: &Tokenizer) -> Result<Self> {
        let (text, group) = (tokenizer.decode(&response.tokens)?, (0, example.index as u64));
        Ok(Self { example: example.clone(), response, text, group, ..Self::default() })
    }

    pub fn sequence(&self) -> Sequence<'_> {
        Sequence { prompt: &self.example.prompt, response: &self.response.tokens }
    }

    pub fn length(&self) -> usize {
        self.response.tokens.len()
    }

    /// Under the policy at the start of the step.
    pub fn starting_log_probs(&self) -> Vec<f32> {
        self.old.iter().map(|stats| stats.log_prob).collect()
    }

    /// What the policy ratio is taken against.
    pub fn old_log_probs(&self) -> Vec<f32> {
        self.response
            .rollout_log_probs
            .clone()
            .filter(|_| self.is_bypassed)
            .unwrap_or_else(|| self.starting_log_probs())
    }

    pub fn total_reward(&self) -> f64 {
        self.rewards.iter().copied().map(f64::from).sum()
    }

    /// Leaves only the `kept` tokens to be trained on. Estimators pass over the others, so the rewards after the last
    /// kept one, the score among them, move onto it.
    pub fn reject(&mut self, kept: Vec<bool>) {
        if let Some(last) = kept.iter().rposition(|&is_kept| is_kept) {
            let later: f32 = self.rewards[last + 1..].iter_mut().map(std::mem::take).sum();
            self.rewards[last] += later;
        }
        self.response.mask = kept;
    }

    /// The score as `reward`, and each detail; a bare score as `acc` too.
    pub fn measures(&self) -> impl Iterator<Item = (&str, f64)> {
        let details = self.details.iter().filter(|(name, _)| *name != "reward");
        [("reward", self.score)].into_iter().chain(details).chain(self.bare_score.map(|score| ("acc", score)))
    }

    /// The entries of `values` at the tokens that are trained on.
    pub fn trained(&self, values: &[f32]) -> impl Iterator<Item = f64> {
        values.iter().zip(&self.response.mask).filter(|(_, trained)| **trained).map(|(&value, _)| value.into())
    }
}

/// Cuts each sampled response where it and its prompt reach `model.max_length`, as if sampling had stopped there.
pub fn cut_to_length(batch: &mut [Trajectory], most: Option<usize>, tokenizer: &Tokenizer) -> Result<()> {
    for Trajectory { example, response, text, old, .. } in batch {
        let room = most.unwrap_or(usize::MAX).saturating_sub(example.prompt.len());
        if response.tokens.len() > room {
            response.tokens.truncate(room);
            response.mask.truncate(room);
            response.rollout_log_probs.iter_mut().for_each(|log_probs| log_probs.truncate(room));
            old.truncate(room);
            (response.truncated, *text) = (true, tokenizer.decode(&response.tokens)?);
        }
    }
    Ok(())
}

/// A number for each key. Equal keys get the same, and they count up in the order that the keys first appear.
pub fn numbered<K: Hash + Eq>(keys: impl IntoIterator<Item = K>) -> Vec<u32> {
    let mut numbers = HashMap::new();
    let number = |key| {
        let next = numbers.len() as u32;
        *numbers.entry(key).or_insert(next)
    };
    keys.into_iter().map(number).collect()
}

pub fn group_numbers(batch: &[Trajectory]) -> Vec<u32> {
    numbered(batch.iter().map(|trajectory| trajectory.group))
}

/// Sorts `items`, of which each has a number from [`numbered`], into their groups.
pub fn grouped<T>(numbers: Vec<u32>, items: impl IntoIterator<Item = T>) -> Vec<Vec<T>> {
    let mut groups: Vec<Vec<T>> = Vec::new();
    for (number, item) in numbers.into_iter().zip(items) {
        groups.resize_with(groups.len().max(number as usize + 1), Vec::new);
        groups[number as usize].push(item);
    }
    groups
}

/// Some trajectories as plugins and passes take them: `[tokens]` arrays, with the trajectories end to end.
pub struct Flat<'a> {
    members: Vec<&'a Trajectory>,
    /// `[trajectories + 1]`
    pub offsets: Vec<usize>,
    /// `[tokens]`
    pub mask: Vec<bool>,
}

impl<'a> Flat<'a> {
    pub fn all(batch: &'a [Trajectory]) -> Self {
        Self::of(batch, 0..batch.len())
    }

    pub fn of(batch: &'a [Trajectory], indices: impl IntoIterator<Item: Borrow<usize>>) -> Self {
        let members: Vec<&Trajectory> = indices.into_iter().map(|index| &batch[*index.borrow()]).collect();
        let (mut offsets, mut mask) = (vec![0], Vec::new());
        for member in &members {
            mask.extend(&member.response.mask);
            offsets.push(mask.len());
        }
        Self { members, offsets, mask }
    }

    pub fn members(&self) -> impl Iterator<Item = &'a Trajectory> {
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

    pub fn old_log_probs(&self) -> Vec<f32> {
        self.members().flat_map(Trajectory::old_log_probs).collect()
    }

    /// A `[tokens]` array as one `Vec` for each trajectory.
    pub fn split<T: Clone>(&self, flat: &[T]) -> Vec<Vec<T>> {
        self.offsets.windows(2).map(|span| flat[span[0]..span[1]].to_vec()).collect()
    }
}
