//! The inputs that the host passes to plugins.
//!
//! Batches are packed: they hold response tokens only, with no padding, so a `[tokens]` array is all the sequences
//! concatenated. These structs will gain fields. To build one in a test, start from `Default::default()` and assign the
//! fields.

use std::ops::Range;

/// The input of a reward or a shaper: one response, with the dataset row that it answers.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Response<'a> {
    /// The prompt, decoded without special tokens.
    pub prompt: &'a str,
    /// The response, decoded without special tokens.
    pub text: &'a str,
    /// The row's expected answer, if it has one.
    pub ground_truth: Option<&'a str>,
    /// The row's `data_source` column, such as `openai/gsm8k`.
    pub data_source: &'a str,
    /// The row's `extra_info` column as JSON, or `null` if the row has none.
    pub extra_json: &'a str,
    /// `[tokens]`: the response's token ids, including any end-of-sequence token.
    pub tokens: &'a [u32],
    /// `[tokens]`: the loss mask, which is true on the tokens that are trained on.
    pub mask: &'a [bool],
    /// The run's limit on the length of a response, in tokens.
    pub max_tokens: usize,
    /// Whether the response was cut off at that limit.
    pub truncated: bool,
}

impl Response<'_> {
    /// Returns the index at which a reward for the whole response belongs. That is the last unmasked token, or the last
    /// token if all are masked.
    pub fn last_token(&self) -> usize {
        self.mask.iter().rposition(|&trained| trained).unwrap_or(self.tokens.len().saturating_sub(1))
    }
}

/// A step's whole batch, with the sequences of all ranks.
///
/// `values`, `baselines`, `old_log_probs`, `sum_pi_squared` and `components` are empty unless the plugin declares the
/// [`Needs`](crate::Needs) of the same name.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct AdvantageBatch<'a> {
    /// `[sequences + 1]`: sequence `i` occupies `offsets[i]..offsets[i + 1]` of each `[tokens]` array.
    pub offsets: &'a [usize],
    /// `[tokens]`: the per-token rewards, after shaping and any KL penalty.
    pub rewards: &'a [f32],
    /// `[tokens]`: the loss mask, which is true on the tokens that are trained on.
    pub mask: &'a [bool],
    /// `[sequences]`: each sequence's group id, which is less than the number of sequences. A group is the responses to
    /// one prompt.
    pub group_ids: &'a [u32],
    /// `[tokens]`: the critic's value of the state before each token.
    pub values: &'a [f32],
    /// `[sequences]`: the score of the greedy response to the same prompt.
    pub baselines: &'a [f32],
    /// `[tokens]`: log-probabilities under the policy at the start of the step.
    pub old_log_probs: &'a [f32],
    /// `[tokens]`: the sum of that policy's squared probabilities over the vocabulary.
    pub sum_pi_squared: &'a [f32],
    /// The name and the `[sequences]` values of each reward component. The components are the score, the details that
    /// the reward reported, and each shaper's contribution.
    pub components: &'a [(&'a str, &'a [f32])],
    /// `[tokens]`: the index of each token's turn within its sequence, from 0. The masked tokens after a reply belong
    /// to its turn. It is empty without [`Needs::TURNS`](crate::Needs::TURNS).
    pub turn_ids: &'a [u32],
    /// `[sequences]`: the role that the policy played, which is empty unless the agent scores roles. It is empty
    /// without [`Needs::TURNS`](crate::Needs::TURNS).
    pub roles: &'a [&'a str],
}

impl AdvantageBatch<'_> {
    /// Returns each sequence's index range in the `[tokens]` arrays.
    pub fn sequences(&self) -> impl ExactSizeIterator<Item = Range<usize>> {
        sequence_ranges(self.offsets)
    }

    /// Returns the index range of each turn of one of the [`sequences`](Self::sequences). It needs `turn_ids`.
    pub fn turns(&self, sequence: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let mut end = sequence.start;
        self.turn_ids[sequence].chunk_by(u32::eq).map(move |turn| {
            end += turn.len();
            end - turn.len()..end
        })
    }

    /// Returns `[sequences]`: the sum of each sequence's rewards, including those on masked tokens.
    pub fn scores(&self) -> Vec<f64> {
        self.sequences().map(|tokens| self.rewards[tokens].iter().map(|&reward| f64::from(reward)).sum()).collect()
    }

    /// Returns the indices of the sequences in each group.
    pub fn groups(&self) -> Vec<Vec<usize>> {
        let mut groups = vec![Vec::new(); self.group_ids.len()];
        for (sequence, &group) in self.group_ids.iter().enumerate() {
            groups[group as usize].push(sequence);
        }
        groups.retain(|members| !members.is_empty());
        groups
    }
}

/// One micro-batch of whole sequences. [`prepare`](crate::PolicyLoss::prepare) gets a whole mini-batch in the same
/// form.
///
/// The host sums the results of a mini-batch's micro-batches. That sum must not depend on how the mini-batch is split,
/// so normalise by `weights`, `total_tokens` or `total_sequences`, and never by the size of the micro-batch.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct LossBatch<'a> {
    /// `[sequences + 1]`: sequence `i` occupies `offsets[i]..offsets[i + 1]` of each `[tokens]` array.
    pub offsets: &'a [usize],
    /// `[tokens]`: log-probabilities under the current policy.
    pub log_probs: &'a [f32],
    /// `[tokens]`: log-probabilities under the policy at the start of the step.
    pub old_log_probs: &'a [f32],
    /// `[tokens]`: the advantage estimator's output.
    pub advantages: &'a [f32],
    /// `[tokens]`: the loss mask, which is true on the tokens that are trained on.
    pub mask: &'a [bool],
    /// `[tokens]`: importance weights for off-policy correction. Multiply each token's loss by its weight. All are 1 if
    /// the run uses no correction.
    pub importance: &'a [f32],
    /// `[tokens]`: weights that implement the run's loss aggregation mode (verl's `loss_agg_mode`). The loss is the sum
    /// of each token's weight times its loss. Masked tokens have weight 0.
    pub weights: &'a [f32],
    /// `[sequences]`: an id for each sequence, unique within the mini-batch and deterministic. Use it to seed random
    /// numbers, or to recognise in `loss` a sequence that `prepare` saw.
    pub keys: &'a [u64],
    /// The number of unmasked tokens in the whole mini-batch.
    pub total_tokens: usize,
    /// The number of sequences in the whole mini-batch.
    pub total_sequences: usize,
    /// `[tokens]`: log-probabilities under the reference policy. It is empty without
    /// [`Needs::REFERENCE`](crate::Needs::REFERENCE).
    pub ref_log_probs: &'a [f32],
    /// `[tokens]`: the current policy's entropy, through which no gradient flows. It is empty without
    /// [`Needs::ENTROPY`](crate::Needs::ENTROPY).
    pub entropy: &'a [f32],
    /// `[tokens]`: the token ids. It is empty without [`Needs::TOKENS`](crate::Needs::TOKENS).
    pub tokens: &'a [u32],
}

impl LossBatch<'_> {
    /// Returns each sequence's index range in the `[tokens]` arrays.
    pub fn sequences(&self) -> impl ExactSizeIterator<Item = Range<usize>> {
        sequence_ranges(self.offsets)
    }

    /// Returns the indices of the unmasked tokens.
    pub fn trained_tokens(&self) -> impl Iterator<Item = usize> {
        (0..self.mask.len()).filter(|&token| self.mask[token])
    }
}

/// A preference pair: a chosen and a rejected response to one prompt.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Pair {
    /// The response that was preferred.
    pub chosen: Side,
    /// The response that was not preferred.
    pub rejected: Side,
    /// The row's `margin` column, or 0 if it has none.
    pub margin: f64,
}

/// One response of a [`Pair`].
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Side {
    /// The policy's log-probability of the response, summed over its unmasked tokens. With
    /// [`Needs::SCORES`](crate::Needs::SCORES) it is the reward model's score instead.
    pub score: f64,
    /// The same sum under the reference policy. It is 0 without [`Needs::REFERENCE`](crate::Needs::REFERENCE).
    pub reference: f64,
    /// The number of tokens in that sum, which is at least 1.
    pub length: usize,
}

impl Side {
    /// Returns `score - reference`, the log of the ratio of the policy's probability to the reference policy's.
    pub fn log_ratio(&self) -> f64 {
        self.score - self.reference
    }
}

/// How far training has got.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Progress {
    /// The current step, from 1 to `total_steps`.
    pub step: u64,
    /// The number of steps in the run.
    pub total_steps: u64,
}

fn sequence_ranges(offsets: &[usize]) -> impl ExactSizeIterator<Item = Range<usize>> {
    offsets.windows(2).map(|pair| pair[0]..pair[1])
}
