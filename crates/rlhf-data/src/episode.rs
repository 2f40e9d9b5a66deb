//! What a source hands to an objective. Nothing in it changes once it is scored.

use std::borrow::Cow;
use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use rlhf_core::Report;
use rlhf_track::Metrics;
use rlhf_track::statistics::mean;
use serde::{Deserialize, Serialize};

use crate::conversation::Conversation;
use crate::example::{Example, StoredResponse};
use crate::tokenizer::Tokenizer;

/// A prompt, one response to it, and that response's score.
#[derive(Clone)]
pub struct Episode {
    pub example: Arc<Example>,
    /// The batch that its group was drawn in, and the group's identity there.
    pub group: (usize, u64),
    /// `[tokens]`: all after the prompt.
    pub tokens: Vec<u32>,
    /// `[tokens]`: which are the policy's own, to be trained on.
    pub mask: Vec<bool>,
    /// Without special tokens. It is for the rewards, and a step's batch has it no longer.
    pub text: String,
    /// Whether it was cut at the limit.
    pub truncated: bool,
    pub drawn: Option<Drawn>,
    pub score: Score,
    pub conversation: Option<Arc<Conversation>>,
    /// Where an agent rewrote its history, the episode's other sequences. They have no scores of their own.
    pub earlier: Vec<Episode>,
}

/// What is known of how a response was sampled. Each `[tokens]`, and 0 where the policy did not draw the token.
#[derive(Clone, Serialize, Deserialize)]
pub struct Drawn {
    /// Unless they are those of the `stats`.
    log_probs: Option<Vec<f32>>,
    /// Empty unless the policy drew it with the weights that it has now.
    pub stats: PolicyStats,
}

impl Drawn {
    pub fn new(log_probs: Vec<f32>, stats: PolicyStats) -> Self {
        let [drawn, whole] = [&log_probs, &stats.log_probs].map(|all| all.iter().map(|it| it.to_bits()));
        Self { log_probs: drawn.ne(whole).then_some(log_probs), stats }
    }

    /// Under the distribution that it was drawn from, after top-k and top-p.
    pub fn log_probs(&self) -> &[f32] {
        self.log_probs.as_ref().unwrap_or(&self.stats.log_probs)
    }
}

/// Of a response under a policy's whole tempered distribution. Each is `[tokens]`, or empty if nothing will read it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct PolicyStats {
    pub log_probs: Vec<f32>,
    pub entropy: Vec<f32>,
    pub sum_pi_squared: Vec<f32>,
}

/// Which of those are kept. Each includes those before it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Detail {
    Nothing,
    LogProbs,
    Entropy,
    SumPiSquared,
}

impl PolicyStats {
    /// From those three of each token.
    pub fn new(tokens: impl Iterator<Item = [f32; 3]> + Clone, detail: Detail) -> Self {
        let column = |at: usize, from: Detail| {
            if detail >= from { tokens.clone().map(|it| it[at]).collect() } else { Vec::new() }
        };
        Self {
            log_probs: column(0, Detail::LogProbs),
            entropy: column(1, Detail::Entropy),
            sum_pi_squared: column(2, Detail::SumPiSquared),
        }
    }
}

/// A reward for each token, without the zeros before the first that has one.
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
    /// The rewards' weighted sum, before shaping.
    pub value: f64,
    /// Whether a reward failed, so that the value only stands in.
    pub has_failed: bool,
    /// That of a lone rule that gave no details, which counts as accuracy.
    pub bare: Option<f64>,
    /// What the reward took for the response's answer.
    pub answer: Option<String>,
    /// The reward's named details, and each shaper's contribution.
    pub details: Report,
    /// The details that are text, such as a judge's reasons, each under `REWARD/NAME`.
    pub notes: Vec<(String, String)>,
    /// The value on the last trained token, and then shaped. Only training has them.
    pub rewards: TokenRewards,
    /// The shaped score of the greedy response to the same prompt.
    pub baseline: Option<f32>,
}

impl Episode {
    /// Unscored, with every token trained on, and its row as its group.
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
            drawn: None,
            score: Score::default(),
            conversation: None,
            earlier: Vec::new(),
        })
    }

    /// Of an example that has a stored response, which moves out of it unless the example is shared.
    pub fn stored(mut example: Arc<Example>, tokenizer: &Tokenizer) -> Result<Self> {
        let (stored, earlier) = match Arc::get_mut(&mut example) {
            Some(own) => (own.stored.as_mut().map(std::mem::take), std::mem::take(&mut own.earlier)),
            None => (example.stored.clone(), example.earlier.clone()),
        };
        let StoredResponse { tokens, mask, rollout_log_probs, truncated } = stored.unwrap_or_default();
        let drawn = rollout_log_probs.map(|log_probs| Drawn::new(log_probs, PolicyStats::default()));
        let earlier = earlier.into_iter().map(|each| Self::stored(each, tokenizer)).collect::<Result<_>>()?;
        Ok(Self { mask, drawn, earlier, ..Self::new(&example, tokens, truncated, tokenizer)? })
    }

    /// The text that the policy wrote, with a line break wherever a tool's result or a special token stood. If the
    /// episode was cut off after such a token, the text ends with one too, since its last word is then whole.
    pub fn own_text(&self, tokenizer: &Tokenizer) -> Result<String> {
        let is_text =
            |(&token, &is_own): (&u32, &bool)| (is_own && tokenizer.special_token(token).is_none()).then_some(token);
        let tokens = Vec::from_iter(self.tokens.iter().zip(&self.mask).map(is_text));
        let runs = tokens.split(Option::is_none).filter(|run| !run.is_empty());
        let texts: Vec<String> =
            runs.map(|run| tokenizer.decode(&Vec::from_iter(run.iter().flatten().copied()))).collect::<Result<_>>()?;
        let end = if self.truncated && tokens.last() == Some(&None) { "\n" } else { "" };
        Ok(texts.join("\n") + end)
    }

    /// So that a batch takes less memory.
    pub fn forget_text(&mut self) {
        self.text = String::new();
        self.earlier.iter_mut().for_each(Self::forget_text);
    }

    /// The share of its runs of three tokens that repeat an earlier one.
    fn repetition(&self) -> f64 {
        let runs = self.tokens.windows(3);
        1.0 - (runs.clone().collect::<HashSet<_>>().len().max(1) as f64 / runs.len().max(1) as f64)
    }
}

impl Score {
    pub fn shaped(&self) -> f64 {
        self.rewards.iter().map(f64::from).sum()
    }

    /// The value as `reward`, and each detail; a bare score as `acc` too.
    pub fn measures(&self) -> impl Iterator<Item = (&str, f64)> {
        let details = self.details.iter().filter(|(name, _)| *name != "reward");
        [("reward", self.value)].into_iter().chain(details).chain(self.bare.map(|score| ("acc", score)))
    }
}

/// A step's episodes. Those of a pair are neighbours, the chosen first.
#[derive(Default)]
pub struct Batch {
    pub episodes: Vec<Episode>,
    /// The episodes that one row of the data gave. Batch sizes count rows.
    pub per_row: usize,
    pub epoch: usize,
    /// Not every objective needs scores.
    pub is_scored: bool,
    /// Responses whose reward failed.
    pub failures: usize,
    /// The rewards' and the shapers' means.
    pub metrics: Metrics,
}

impl Batch {
    /// What passes read: each episode's earlier sequences, with no rewards, and then its last.
    pub fn sequences(&self) -> Cow<'_, [Episode]> {
        if self.episodes.iter().all(|episode| episode.earlier.is_empty()) {
            return Cow::Borrowed(&self.episodes);
        }
        let unrewarded = |each: &Episode| Episode {
            score: Score { rewards: TokenRewards::new(&vec![0.0; each.tokens.len()]), ..Score::default() },
            ..each.clone()
        };
        self.episodes.iter().flat_map(|last| last.earlier.iter().map(unrewarded).chain([last.clone()])).collect()
    }

    /// Each episode's among those.
    pub fn spans(&self) -> Vec<Range<usize>> {
        let span = |next: &mut usize, episode: &Episode| {
            let start = std::mem::replace(next, *next + episode.earlier.len() + 1);
            Some(start..*next)
        };
        self.episodes.iter().scan(0, span).collect()
    }

    /// Under verl's names. The limits are on prompts' and responses' lengths.
    pub fn describe(&self, [prompt_limit, response_limit]: [usize; 2], metrics: &mut Metrics) {
        self.metrics.iter().for_each(|(name, value)| metrics.add(name, value));

        metrics.set("training/epoch", self.epoch as f64);
        let each = |field: fn(&Episode) -> f64| self.episodes.iter().map(field).collect::<Vec<_>>();
        if self.is_scored {
            metrics.set("reward/failures", self.failures as f64);
            metrics.summarise("critic/score", &each(|episode| episode.score.value));
        }
        let response_lengths = each(|episode| episode.tokens.len() as f64);
        for (name, lengths, limit) in [
            ("prompt_length", &each(|episode| episode.example.prompt.len() as f64), prompt_limit),
            ("response_length", &response_lengths, response_limit),
            // verl counts a response with no tokens as aborted. Here every one has at least its end token.
            ("response_length_non_aborted", &response_lengths, response_limit),
        ] {
            metrics.summarise(name, lengths);
            let at_limit = lengths.iter().filter(|&&length| length == limit as f64).count();
            metrics.set(format!("{name}/clip_ratio"), at_limit as f64 / lengths.len() as f64);
        }
        metrics.set("response/aborted_ratio", 0.0);
        metrics.set("response/truncated_ratio", mean(each(|episode| episode.truncated.into())));
        metrics.set("response/repetition", mean(each(Episode::repetition)));
    }
}
