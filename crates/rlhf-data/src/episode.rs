//! Episodes and batches, which a source produces and an objective trains on. An episode does not change once it is
//! scored.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use rlhf_core::Report;
use rlhf_track::Metrics;
use rlhf_track::statistics::mean;
use serde::{Deserialize, Serialize};

use crate::conversation::Conversation;
use crate::example::{Example, StoredResponse};
use crate::groups::{dense_ids, split_by_id};
use crate::hash::stable_hash;
use crate::tokenizer::Tokenizer;
use crate::turn_span::TurnSpan;

/// A prompt, one response to it, and that response's score.
#[derive(Clone)]
pub struct Episode {
    pub example: Arc<Example>,
    /// The key of the episode's group: the index of the sampling batch, and the group's id within that batch.
    pub group: (usize, u64),
    /// `[tokens]`: everything after the prompt, including tool results.
    pub tokens: Vec<u32>,
    /// `[tokens]`: true for the tokens that the policy generated, which are the ones trained on.
    pub mask: Vec<bool>,
    /// The decoded response without special tokens. Rewards read it, and it is cleared before training to save memory.
    pub text: String,
    /// Whether the response was truncated at the length limit.
    pub truncated: bool,
    /// What the sampler recorded. `None` for a stored response without log-probabilities.
    pub sampling: Option<SamplingRecord>,
    pub score: Score,
    /// The messages and statistics of a multi-turn episode.
    pub conversation: Option<Arc<Conversation>>,
    /// The episode's earlier sequences, if an agent rewrote its history. They have no scores of their own.
    pub earlier_sequences: Vec<Episode>,
    /// The turns that this sequence trains on. It is empty for a single response.
    pub turns: Vec<TurnSpan>,
}

/// The log-probabilities and token stats that were recorded when a response was sampled. Each is `[tokens]`, with 0 at
/// the tokens that the policy did not generate.
#[derive(Clone, Serialize, Deserialize)]
pub struct SamplingRecord {
    /// The rollout log-probabilities. `None` if they equal `stats.log_probs`, which saves a copy.
    log_probs: Option<Vec<f32>>,
    /// Token stats of the current policy. They are empty if the response was sampled with other weights.
    pub stats: PolicyStats,
}

impl SamplingRecord {
    pub fn new(log_probs: Vec<f32>, stats: PolicyStats) -> Self {
        let is_same =
            log_probs.iter().map(|value| value.to_bits()).eq(stats.log_probs.iter().map(|value| value.to_bits()));
        Self { log_probs: if is_same { None } else { Some(log_probs) }, stats }
    }

    /// Keeps the first `length` tokens.
    pub fn truncate(&mut self, length: usize) {
        let PolicyStats { log_probs, entropy, sum_pi_squared } = &mut self.stats;
        for column in self.log_probs.iter_mut().chain([log_probs, entropy, sum_pi_squared]) {
            column.truncate(length);
        }
    }

    /// Returns the log-probabilities under the distribution that was actually sampled, after top-k and top-p.
    pub fn log_probs(&self) -> &[f32] {
        self.log_probs.as_ref().unwrap_or(&self.stats.log_probs)
    }
}

/// A response's token stats under the policy's full distribution, after temperature but before top-k and top-p. Each
/// field is `[tokens]`, or empty if nothing needs it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct PolicyStats {
    pub log_probs: Vec<f32>,
    pub entropy: Vec<f32>,
    /// The sum of the squared probabilities over the vocabulary.
    pub sum_pi_squared: Vec<f32>,
}

/// Which fields of [`PolicyStats`] are kept. Each level includes the ones before it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum StatsLevel {
    Nothing,
    LogProbs,
    Entropy,
    SumPiSquared,
}

impl PolicyStats {
    /// Collects each token's `[log_prob, entropy, sum_pi_squared]`, keeping the fields that `level` includes.
    pub fn new(tokens: impl Iterator<Item = [f32; 3]> + Clone, level: StatsLevel) -> Self {
        let column = |at: usize, required: StatsLevel| {
            if level >= required { tokens.clone().map(|stats| stats[at]).collect() } else { Vec::new() }
        };
        Self {
            log_probs: column(0, StatsLevel::LogProbs),
            entropy: column(1, StatsLevel::Entropy),
            sum_pi_squared: column(2, StatsLevel::SumPiSquared),
        }
    }
}

/// A reward for each token. Most responses have a reward only on their last token, so leading zeros are not stored.
#[derive(Clone, Default)]
pub struct TokenRewards {
    zeros: usize,
    rest: Vec<f32>,
}

impl TokenRewards {
    pub fn new(all: &[f32]) -> Self {
        let zeros = all.iter().take(all.len().saturating_sub(1)).take_while(|reward| reward.to_bits() == 0).count();
        Self { zeros, rest: all[zeros..].into() }
    }

    pub fn iter(&self) -> impl Iterator<Item = f32> {
        std::iter::repeat_n(0.0, self.zeros).chain(self.rest.iter().copied())
    }
}

#[derive(Clone, Default)]
pub struct Score {
    /// The weighted sum of the rewards, including the turns' own scores, before shaping.
    pub value: f64,
    /// Whether a reward failed, in which case `value` is only a substitute.
    pub has_failed: bool,
    /// The score of the only reward, if that is a rule that returned no details. It is also reported as accuracy.
    pub rule_score: Option<f64>,
    /// The final answer that the reward extracted from the response.
    pub answer: Option<String>,
    /// The reward's named details, and each shaper's contribution.
    pub details: Report,
    /// The text details, such as a judge's reasoning, each under the key `REWARD/NAME`.
    pub notes: Vec<(String, String)>,
    /// The per-token rewards: `value` on the last trained token, then shaped. They are empty outside training.
    pub rewards: TokenRewards,
    /// The shaped score of the greedy response to the same prompt.
    pub baseline: Option<f32>,
}

impl Episode {
    /// Creates an unscored episode in which every token is trained on. Its group is its row.
    pub fn new(example: &Arc<Example>, tokens: Vec<u32>, truncated: bool, tokenizer: &Tokenizer) -> Result<Self> {
        let text = tokenizer.decode(&tokens)?;
        let group = (0, example.index as u64);
        let mask = vec![true; tokens.len()];
        Ok(Self {
            example: example.clone(),
            group,
            tokens,
            mask,
            text,
            truncated,
            sampling: None,
            score: Score::default(),
            conversation: None,
            earlier_sequences: Vec::new(),
            turns: Vec::new(),
        })
    }

    /// Creates an episode from an example's stored response. The response is moved out of the example, or copied if the
    /// example is shared.
    pub fn stored(mut example: Arc<Example>, tokenizer: &Tokenizer) -> Result<Self> {
        let stored;
        let earlier;
        if let Some(unshared) = Arc::get_mut(&mut example) {
            stored = unshared.stored.as_mut().map(std::mem::take);
            earlier = std::mem::take(&mut unshared.earlier);
        } else {
            stored = example.stored.clone();
            earlier = example.earlier.clone();
        }
        let StoredResponse { tokens, mask, rollout_log_probs, truncated, turns } = stored.unwrap_or_default();
        let sampling = rollout_log_probs.map(|log_probs| SamplingRecord::new(log_probs, PolicyStats::default()));
        let earlier = earlier.into_iter().map(|sequence| Self::stored(sequence, tokenizer)).collect::<Result<_>>()?;
        Ok(Self {
            mask,
            sampling,
            turns,
            earlier_sequences: earlier,
            ..Self::new(&example, tokens, truncated, tokenizer)?
        })
    }

    /// Returns the text that the policy generated, with a line break in place of each tool result or special token. If
    /// the episode was truncated just after one of those, the text ends with a line break, to show that its last word
    /// is complete.
    pub fn generated_text(&self, tokenizer: &Tokenizer) -> Result<String> {
        let is_text = |(&token, &is_generated): (&u32, &bool)| {
            (is_generated && tokenizer.special_token(token).is_none()).then_some(token)
        };
        let tokens = Vec::from_iter(self.tokens.iter().zip(&self.mask).map(is_text));
        let stretches = tokens.split(Option::is_none).filter(|stretch| !stretch.is_empty());
        let texts: Vec<String> = stretches
            .map(|stretch| tokenizer.decode(&Vec::from_iter(stretch.iter().flatten().copied())))
            .collect::<Result<_>>()?;
        let end = if self.truncated && tokens.last() == Some(&None) { "\n" } else { "" };
        Ok(texts.join("\n") + end)
    }

    /// Returns the role that the policy played, if the agent scores roles.
    pub fn role(&self) -> Option<&str> {
        self.turns.first()?.role.as_deref()
    }

    /// Puts the episode in the group of its row and its role.
    pub fn group_by_role(&mut self) {
        if let Some(role) = self.role() {
            self.group.1 = stable_hash(role.bytes().map(u32::from)) ^ self.example.index as u64;
        }
    }

    /// Returns the episode's earlier sequences, and then the episode itself.
    pub fn sequences(&self) -> impl Iterator<Item = &Self> {
        self.earlier_sequences.iter().chain([self])
    }

    /// Returns the sum of the turns' own scores, over all sequences.
    pub fn total_turn_score(&self) -> f64 {
        let scores = self.sequences().flat_map(|sequence| &sequence.turns).filter_map(|turn| turn.score);
        scores.fold(0.0, |total, score| total + f64::from(score))
    }

    /// Multiplies the turns' own scores by the weight of the reward that gave them.
    pub fn scale_turn_scores(&mut self, weight: f32) {
        for score in self.turns.iter_mut().filter_map(|turn| turn.score.as_mut()) {
            *score *= weight;
        }
        for sequence in &mut self.earlier_sequences {
            sequence.scale_turn_scores(weight);
        }
    }

    /// Returns `[tokens]`: each turn's own score at its last token, and 0 elsewhere.
    pub fn turn_rewards(&self) -> Vec<f32> {
        let mut rewards = vec![0.0; self.tokens.len()];
        for turn in &self.turns {
            rewards[turn.end - 1] = turn.score.unwrap_or(0.0);
        }
        rewards
    }

    /// Returns the index of each token's turn, over all sequences. The tokens between two turns belong to the earlier.
    pub fn turn_ids(&self) -> Vec<u32> {
        let mut ids = Vec::new();
        let mut started_turns: u32 = 0;
        for Self { mask, turns, .. } in self.sequences() {
            for token in 0..mask.len() {
                // A stored trajectory may have only its mask, in which each run of trained tokens is a turn.
                let starts_run = mask[token] && (token == 0 || !mask[token - 1]);
                started_turns += u32::from(starts_run || turns.binary_search_by_key(&token, |turn| turn.start).is_ok());
                ids.push(started_turns.saturating_sub(1));
            }
        }
        ids
    }

    /// Frees the decoded text, to reduce a batch's memory.
    pub fn clear_text(&mut self) {
        self.text = String::new();
        self.earlier_sequences.iter_mut().for_each(Self::clear_text);
    }

    /// Returns the fraction of the response's token trigrams that repeat an earlier trigram.
    fn repetition(&self) -> f64 {
        let trigrams = self.tokens.windows(3);
        let total = trigrams.len().max(1);
        let distinct = trigrams.collect::<HashSet<_>>().len().max(1);
        1.0 - distinct as f64 / total as f64
    }
}

impl Score {
    /// Returns the sum of the per-token rewards, which is the score after shaping.
    pub fn shaped(&self) -> f64 {
        self.rewards.iter().map(f64::from).sum()
    }

    /// Returns the values that validation reports: `value` as `reward`, each detail, and `rule_score` as `acc`.
    pub fn measures(&self) -> impl Iterator<Item = (&str, f64)> {
        let details = self.details.iter().filter(|(name, _)| *name != "reward");
        [("reward", self.value)].into_iter().chain(details).chain(self.rule_score.map(|score| ("acc", score)))
    }
}

/// The episodes of one step. The two episodes of a preference pair are adjacent, with the chosen one first.
#[derive(Default)]
pub struct Batch {
    pub episodes: Vec<Episode>,
    /// The number of episodes for each row of the data. Batch sizes are counted in rows.
    pub per_row: usize,
    pub epoch: usize,
    /// Whether the episodes have scores, which not every objective needs.
    pub is_scored: bool,
    /// The number of responses whose reward failed.
    pub failures: usize,
    /// The rewards' and the shapers' means.
    pub metrics: Metrics,
    /// For route replay: the experts that the sampler chose, by the hash of each token prefix. It is empty if the
    /// trainer needs none.
    pub routes: Arc<HashMap<u64, Vec<u16>>>,
}

impl Batch {
    /// Returns the sequences that the model runs on: for each episode, its earlier sequences with their turns' scores
    /// as rewards, and then the episode itself.
    pub fn sequences(&self) -> Cow<'_, [Episode]> {
        if self.episodes.iter().all(|episode| episode.earlier_sequences.is_empty()) {
            return Cow::Borrowed(&self.episodes);
        }
        let mut sequences = Vec::new();
        for episode in &self.episodes {
            for earlier in &episode.earlier_sequences {
                let rewards = TokenRewards::new(&earlier.turn_rewards());
                sequences.push(Episode { score: Score { rewards, ..Score::default() }, ..earlier.clone() });
            }
            sequences.push(episode.clone());
        }
        Cow::Owned(sequences)
    }

    /// Returns the number of groups for each row of the data, which is the number of roles if there are any.
    pub fn groups_per_row(&self) -> usize {
        HashSet::<&str>::from_iter(self.episodes.iter().filter_map(Episode::role)).len().max(1)
    }

    /// Returns each episode's range of indices in [`Self::sequences`].
    pub fn sequence_ranges(&self) -> Vec<Range<usize>> {
        let mut ranges = Vec::with_capacity(self.episodes.len());
        let mut start = 0;
        for episode in &self.episodes {
            let end = start + episode.earlier_sequences.len() + 1;
            ranges.push(start..end);
            start = end;
        }
        ranges
    }

    /// Adds the batch's score and length metrics to `metrics`, under verl's names.
    pub fn add_metrics(&self, max_prompt_length: usize, max_response_length: usize, metrics: &mut Metrics) {
        for (name, value) in self.metrics.iter() {
            metrics.add(name, value);
        }

        metrics.set("training/epoch", self.epoch as f64);
        let per_episode = |field: fn(&Episode) -> f64| self.episodes.iter().map(field).collect::<Vec<_>>();
        if self.is_scored {
            metrics.set("reward/failures", self.failures as f64);
            metrics.summarise("critic/score", &per_episode(|episode| episode.score.value));
        }
        for episodes in split_by_id(dense_ids(self.episodes.iter().map(Episode::role)), &self.episodes) {
            if let Some(role) = episodes[0].role().filter(|_| self.is_scored) {
                metrics.set(
                    format!("roles/{role}/score"),
                    mean(Vec::from_iter(episodes.iter().map(|episode| episode.score.value))),
                );
            }
        }
        let response_lengths = per_episode(|episode| episode.tokens.len() as f64);
        for (name, lengths, limit) in [
            ("prompt_length", &per_episode(|episode| episode.example.prompt.len() as f64), max_prompt_length),
            ("response_length", &response_lengths, max_response_length),
            // verl counts an empty response as aborted. Here every response has at least its end token.
            ("response_length_non_aborted", &response_lengths, max_response_length),
        ] {
            metrics.summarise(name, lengths);
            let at_limit = lengths.iter().filter(|&&length| length == limit as f64).count();
            metrics.set(format!("{name}/clip_ratio"), at_limit as f64 / lengths.len() as f64);
        }
        metrics.set("response/aborted_ratio", 0.0);
        metrics.set("response/truncated_ratio", mean(per_episode(|episode| episode.truncated.into())));
        metrics.set("response/repetition", mean(per_episode(Episode::repetition)));
    }
}
