//! What plugins are given.
//!
//! Batches hold response tokens only, with no padding: a `[tokens]` array is all sequences end to end. These structs
//! will gain fields, so to build one in a test start from `Default::default()` and assign.

use std::ops::Range;

/// One response, for rewards and shapers.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Response<'a> {
    /// The prompt, decoded without special tokens.
    pub prompt: &'a str,
    /// The response, decoded without special tokens.
    pub text: &'a str,
    /// The row's answer, if it has one.
    pub ground_truth: Option<&'a str>,
    /// The row's `data_source`.
    pub data_source: &'a str,
    /// The row's `extra_info` as JSON; `null` if it has none.
    pub extra_json: &'a str,
    /// The response's ids, end token included.
    pub tokens: &'a [u32],
    /// Whether each token is trained on.
    pub mask: &'a [bool],
    /// The run's limit on the number of tokens.
    pub max_tokens: usize,
    /// Whether the response was cut at that limit.
    pub truncated: bool,
}

impl Response<'_> {
    /// Where a reward for the whole response belongs: the last unmasked token, or the last if all are masked.
    pub fn last_token(&self) -> usize {
        self.mask.iter().rposition(|&trained| trained).unwrap_or(self.tokens.len().saturating_sub(1))
    }
}

/// A whole training batch, over all ranks. An input that has a [`Needs`](crate::Needs) is empty unless asked for.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct AdvantageBatch<'a> {
    /// `[sequences + 1]`: where each sequence starts.
    pub offsets: &'a [usize],
    /// `[tokens]`: rewards after shaping and any KL penalty.
    pub rewards: &'a [f32],
    /// `[tokens]`: whether each token is trained on.
    pub mask: &'a [bool],
    /// `[sequences]`: each one's group, a number below the count of sequences.
    pub group_ids: &'a [u32],
    /// `[tokens]`: the critic's value of the state before each token.
    pub values: &'a [f32],
    /// `[sequences]`: the score of the greedy response to the same prompt.
    pub baselines: &'a [f32],
    /// `[tokens]`: log-probabilities under the policy at the start of the step.
    pub old_log_probs: &'a [f32],
    /// `[tokens]`: the sum of that policy's squared probabilities over the vocabulary.
    pub sum_pi_squared: &'a [f32],
    /// The score, the reward's named details and each shaper's contribution, each `[sequences]`.
    pub components: &'a [(&'a str, &'a [f32])],
}

impl AdvantageBatch<'_> {
    /// Each sequence's place in the `[tokens]` arrays.
    pub fn sequences(&self) -> impl ExactSizeIterator<Item = Range<usize>> {
        spans(self.offsets)
    }

    /// The sum of each sequence's rewards, masked tokens included.
    pub fn scores(&self) -> Vec<f64> {
        self.sequences().map(|tokens| self.rewards[tokens].iter().map(|&reward| f64::from(reward)).sum()).collect()
    }

    /// The sequences of each group.
    pub fn groups(&self) -> Vec<Vec<usize>> {
        let mut groups = vec![Vec::new(); self.group_ids.len()];
        for (sequence, &group) in self.group_ids.iter().enumerate() {
            groups[group as usize].push(sequence);
        }
        groups.retain(|members| !members.is_empty());
        groups
    }
}

/// Some whole sequences of a mini-batch.
///
/// The results of a mini-batch's calls are added up, and the sum must not depend on how the host splits it:
/// normalise by `weights` or the totals, never by this batch's own size.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct LossBatch<'a> {
    /// `[sequences + 1]`: where each sequence starts.
    pub offsets: &'a [usize],
    /// `[tokens]`: of the policy being trained.
    pub log_probs: &'a [f32],
    /// `[tokens]`: of the policy at the start of the step.
    pub old_log_probs: &'a [f32],
    /// `[tokens]`.
    pub advantages: &'a [f32],
    /// `[tokens]`: whether each token is trained on.
    pub mask: &'a [bool],
    /// `[tokens]`: off-policy weights that multiply the token losses; 1 when unused.
    pub importance: &'a [f32],
    /// `[tokens]`: the run's aggregation. The loss is the sum of weight × token loss; 0 where masked.
    pub weights: &'a [f32],
    /// `[sequences]`: distinct within the mini-batch and reproducible, to seed randomness or name a sequence.
    pub keys: &'a [u64],
    /// Unmasked tokens in the whole mini-batch.
    pub total_tokens: usize,
    /// Sequences in the whole mini-batch.
    pub total_sequences: usize,
    /// `[tokens]`, with [`Needs::REFERENCE`](crate::Needs::REFERENCE).
    pub ref_log_probs: &'a [f32],
    /// `[tokens]`, with [`Needs::ENTROPY`](crate::Needs::ENTROPY): the policy's. No gradient flows through it.
    pub entropy: &'a [f32],
    /// `[tokens]`, with [`Needs::TOKENS`](crate::Needs::TOKENS): the ids.
    pub tokens: &'a [u32],
}

impl LossBatch<'_> {
    /// Each sequence's place in the `[tokens]` arrays.
    pub fn sequences(&self) -> impl ExactSizeIterator<Item = Range<usize>> {
        spans(self.offsets)
    }

    /// The indices of the unmasked tokens.
    pub fn trained_tokens(&self) -> impl Iterator<Item = usize> {
        (0..self.mask.len()).filter(|&token| self.mask[token])
    }
}

/// Two responses to one prompt, of which one was preferred.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Pair {
    /// The preferred one.
    pub chosen: Side,
    /// The other.
    pub rejected: Side,
    /// The row's `margin`, or 0.
    pub margin: f64,
}

/// One response of a [`Pair`].
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Side {
    /// The sum of the policy's log-probabilities over the trained tokens; with
    /// [`Needs::SCORES`](crate::Needs::SCORES), the reward model's score.
    pub score: f64,
    /// The same sum under the reference; 0 without [`Needs::REFERENCE`](crate::Needs::REFERENCE).
    pub reference: f64,
    /// The tokens in that sum; at least 1.
    pub length: usize,
}

impl Side {
    /// `score - reference`
    pub fn log_ratio(&self) -> f64 {
        self.score - self.reference
    }
}

/// Where a run stands.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Progress {
    /// From 1 to `total_steps`.
    pub step: u64,
    /// The length of the run.
    pub total_steps: u64,
}

fn spans(offsets: &[usize]) -> impl ExactSizeIterator<Item = Range<usize>> {
    offsets.windows(2).map(|pair| pair[0]..pair[1])
}
