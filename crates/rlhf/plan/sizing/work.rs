//! The passes of a step, found by packing a batch as a run would. A shared prefix counts once in each pass.

use anyhow::Result;
use rlhf_data::Example;
use rlhf_model::{Limits, Pack, Rows, Sequence, micro_batches};

use super::layout::Group;

/// The most workers and mini-batches whose passes are worked out, and the most sequences of each. The others are taken
/// to be like them.
const MOST_TRIED: usize = 4;
const MOST_PACKED: usize = 256;

/// A step's sequences. Those of a prompt are neighbours.
pub struct Sample {
    /// Of the rows, which take these in turn.
    prompts: Vec<Vec<u32>>,
    rows: usize,
    /// Each sequence's row, and its response's tokens if they are stored.
    sequences: Vec<(usize, Option<Vec<u32>>)>,
    /// Of each that is sampled.
    pub response_length: usize,
    pub has_log_probs: bool,
}

impl Sample {
    /// With `n` responses to each row that has none.
    pub fn of<'a>(examples: impl Iterator<Item = &'a Example>, n: usize, response_length: usize) -> Self {
        let mut sample =
            Self { prompts: Vec::new(), rows: 0, sequences: Vec::new(), response_length, has_log_probs: false };
        for (at, Example { prompt, stored, .. }) in examples.enumerate() {
            let response = stored.as_ref().map(|stored| stored.tokens.clone());
            sample.has_log_probs |= stored.as_ref().is_some_and(|stored| stored.rollout_log_probs.is_some());
            sample.sequences.extend(std::iter::repeat_n((at, response), if stored.is_some() { 1 } else { n }));
            sample.prompts.push(prompt.clone());
            sample.rows += 1;
        }
        sample
    }

    /// Where there is no data: prompts of one length, with no common start.
    pub fn made_up(rows: usize, prompt_length: usize, n: usize, response_length: usize) -> Self {
        let prompts = (0..rows.min(MOST_PACKED)).map(|at| vec![at as u32; prompt_length]).collect();
        let sequences = (0..rows * n).map(|at| (at / n, None)).collect();
        Self { prompts, rows, sequences, response_length, has_log_probs: false }
    }

    pub fn count(&self) -> usize {
        self.sequences.len()
    }

    pub fn response_tokens(&self) -> usize {
        self.sequences.iter().map(|(_, stored)| stored.as_ref().map_or(self.response_length, Vec::len)).sum()
    }

    pub fn mean_prompt(&self) -> usize {
        self.prompts.iter().map(Vec::len).sum::<usize>().div_ceil(self.prompts.len())
    }

    /// A worker's passes over one of so many equal `parts` of the batch, in the mean. Their count is the busiest's.
    pub fn passes(&self, parts: usize, workers: Group, limits: Limits) -> Result<Rows> {
        self.mean(self.count(), parts, workers, limits, |at| {
            let (prompt, stored) = &self.sequences[at];
            (*prompt, stored.clone().unwrap_or_else(|| vec![at as u32; self.response_length]))
        })
    }

    /// The same for the sampler's passes over the prompts.
    pub fn prompt_passes(&self, workers: Group, limits: Limits) -> Result<Rows> {
        self.mean(self.rows, 1, workers, limits, |at| (at, vec![0]))
    }

    fn mean(
        &self,
        count: usize,
        parts: usize,
        Group { size: workers, .. }: Group,
        limits: Limits,
        sequence: impl Fn(usize) -> (usize, Vec<u32>),
    ) -> Result<Rows> {
        let (mut all, tried) = (Rows::default(), [parts, workers].map(|count| count.min(MOST_TRIED)));
        let cut = |share: usize| (count * share).div_ceil(parts * workers);
        let mut seen = 0;
        for part in 0..tried[0] {
            let mut most = 0.0_f64;
            for share in part * workers..part * workers + tried[1] {
                let own = Vec::from_iter((cut(share)..cut(share + 1)).take(MOST_PACKED).map(&sequence));
                let own = Vec::from_iter(
                    own.iter()
                        .map(|(at, response)| Sequence { prompt: &self.prompts[at % self.prompts.len()], response }),
                );
                let passes = micro_batches(&own, limits);
                for members in &passes {
                    let pack = Pack::new(&Vec::from_iter(members.iter().map(|&at| own[at])), limits.share_prefixes)?;
                    (all.tokens, all.pairs) = (all.tokens + pack.token_count() as f64, all.pairs + pack.pairs() as f64);
                }
                all.outputs += own.iter().map(|it| it.response.len()).sum::<usize>() as f64;
                let repeats = (cut(share + 1) - cut(share)) as f64 / own.len().max(1) as f64;
                (most, seen) = (most.max((repeats * passes.len() as f64).ceil()), seen + own.len());
            }
            all.passes += most / tried[0] as f64;
        }
        let scale = count as f64 / (seen.max(1) * parts * workers) as f64;
        Ok(Rows { tokens: all.tokens * scale, outputs: all.outputs * scale, pairs: all.pairs * scale, ..all })
    }
}
