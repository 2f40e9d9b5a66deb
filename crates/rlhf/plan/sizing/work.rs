//! The passes of a step, found by packing a batch as a run would. A shared prefix counts once in each pass.

use std::cell::RefCell;
use std::collections::HashMap;

use anyhow::Result;
use rlhf_data::Example;
use rlhf_model::{Limits, Pack, Rows, Sequence, micro_batches, with_work};

use super::layout::Group;
use crate::plan::machines::Strategies;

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

    fn prompt(&self, row: usize) -> &[u32] {
        &self.prompts[row % self.prompts.len()]
    }
}

/// A sample, and the strategies that share it out.
pub struct Rehearsal<'a> {
    pub sample: &'a Sample,
    strategies: &'a Strategies,
    /// Packing is slow, and many candidate sizes ask for the same.
    known: RefCell<HashMap<Packing, Rows>>,
}

/// All that the passes over a sample depend on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Packing {
    is_of_prompts: bool,
    parts: usize,
    workers: usize,
    limits: Limits,
}

impl<'a> Rehearsal<'a> {
    pub fn new(sample: &'a Sample, strategies: &'a Strategies) -> Self {
        Self { sample, strategies, known: RefCell::default() }
    }

    /// A worker's passes over one of so many equal `parts` of the batch, in the mean. Their count is the busiest's.
    pub fn passes(&self, parts: usize, workers: Group, limits: Limits) -> Result<Rows> {
        self.rows(Packing { is_of_prompts: false, parts, workers: workers.size, limits })
    }

    /// The same for the sampler's passes over the prompts.
    pub fn prompt_passes(&self, workers: Group, limits: Limits) -> Result<Rows> {
        self.rows(Packing { is_of_prompts: true, parts: 1, workers: workers.size, limits })
    }

    fn rows(&self, packing: Packing) -> Result<Rows> {
        if let Some(rows) = self.known.borrow().get(&packing) {
            return Ok(*rows);
        }
        let rows = if packing.is_of_prompts {
            self.mean(self.sample.rows, packing, |at| (at, vec![0]))
        } else {
            self.mean(self.sample.count(), packing, |at| {
                let (row, stored) = &self.sample.sequences[at];
                (*row, stored.clone().unwrap_or_else(|| vec![at as u32; self.sample.response_length]))
            })
        }?;
        self.known.borrow_mut().insert(packing, rows);
        Ok(rows)
    }

    /// Of `count` sequences, each of which is a row and a response.
    fn mean(&self, count: usize, packing: Packing, sequence: impl Fn(usize) -> (usize, Vec<u32>)) -> Result<Rows> {
        let Packing { parts, workers, limits, .. } = packing;
        let [tried_parts, tried_workers] = [parts, workers].map(|count| count.min(MOST_TRIED));
        let mut all = Rows::default();
        for part in 0..tried_parts {
            let span = count * part / parts..(count * (part + 1)).div_ceil(parts);
            let theirs = (span.len() * tried_workers).div_ceil(workers);
            let some = Vec::from_iter(span.clone().take(theirs.min(MOST_PACKED * tried_workers)).map(&sequence));
            let some = Vec::from_iter(
                some.iter().map(|(row, response)| Sequence { prompt: self.sample.prompt(*row), response }),
            );
            let lengths = Vec::from_iter(some.iter().map(|it| (it.prompt, it.response.len())));
            let owners = with_work(&lengths, tried_workers, limits.tokens, |work| self.strategies.balance(work))?;
            let share = span.len() as f64 / (some.len() * workers * tried_parts) as f64;
            let mut most = 0;
            for worker in 0..tried_workers as u32 {
                let own =
                    Vec::from_iter(some.iter().zip(&owners).filter(|(_, owner)| **owner == worker).map(|(it, _)| *it));
                let passes = micro_batches(&own, limits);
                for members in &passes {
                    let pack = Pack::new(&Vec::from_iter(members.iter().map(|&at| own[at])), limits.share_prefixes)?;
                    all.tokens += share * pack.token_count() as f64;
                    all.pairs += share * pack.pairs() as f64;
                }
                all.outputs += share * own.iter().map(|it| it.response.len()).sum::<usize>() as f64;
                most = most.max(passes.len());
            }
            all.passes += (most * theirs).div_ceil(some.len()) as f64 / tried_parts as f64;
        }
        Ok(all)
    }
}
