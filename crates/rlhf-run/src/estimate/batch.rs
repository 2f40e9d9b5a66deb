//! Finds a step's micro-batches by packing a batch as a run would, so that a shared prefix counts once in each.

use std::cell::RefCell;
use std::collections::HashMap;

use anyhow::Result;
use rlhf_data::Example;
use rlhf_model::{BatchLimits, GroupShape, PackedBatch, PassSize, Sequence, micro_batches, with_work};

use crate::spec::PromptBatch;
use crate::strategies::Strategies;

/// Packing is slow, so only this many workers and mini-batches are packed. The others are assumed to be like them.
const MAX_SIMULATED: usize = 4;
/// Likewise, only this many of a worker's sequences are packed.
const MAX_PACKED: usize = 256;

/// The sequences of one step. Those of one prompt are adjacent.
pub struct BatchShape {
    /// If there are fewer prompts than rows, the rows cycle through them.
    prompts: Vec<Vec<u32>>,
    rows: usize,
    sequences: Vec<SequenceShape>,
    /// The length of each response that is still to be sampled.
    pub response_length: usize,
}

#[derive(Clone)]
struct SequenceShape {
    row: usize,
    /// `None` if the response is still to be sampled.
    response: Option<Vec<u32>>,
}

impl BatchShape {
    /// Each row that has no stored response gets `n` sampled ones.
    pub fn of<'a>(examples: impl Iterator<Item = &'a Example>, n: usize, response_length: usize) -> Self {
        let mut prompts = Vec::new();
        let mut sequences = Vec::new();
        for (row, example) in examples.enumerate() {
            let response = example.stored.as_ref().map(|stored| stored.tokens.clone());
            let count = if response.is_some() { 1 } else { n };
            sequences.extend(std::iter::repeat_n(SequenceShape { row, response }, count));
            prompts.push(example.prompt.clone());
        }
        Self { rows: prompts.len(), prompts, sequences, response_length }
    }

    /// Stands in for data that is not at hand. Its prompts have one length, and no common prefix.
    pub fn synthetic(prompts: PromptBatch, n: usize, response_length: usize) -> Self {
        let rows = prompts.count;
        Self {
            prompts: (0..rows.min(MAX_PACKED)).map(|row| vec![row as u32; prompts.longest]).collect(),
            rows,
            sequences: (0..rows * n).map(|index| SequenceShape { row: index / n, response: None }).collect(),
            response_length,
        }
    }

    pub fn sequence_count(&self) -> usize {
        self.sequences.len()
    }

    pub fn response_tokens(&self) -> usize {
        self.sequences.iter().map(|sequence| sequence.response.as_ref().map_or(self.response_length, Vec::len)).sum()
    }

    pub fn mean_prompt_length(&self) -> usize {
        self.prompts.iter().map(Vec::len).sum::<usize>().div_ceil(self.prompts.len())
    }

    fn prompt(&self, row: usize) -> &[u32] {
        &self.prompts[row % self.prompts.len()]
    }
}

/// A batch, with the strategies that divide it among the workers.
pub struct SimulatedBatch<'a> {
    pub shape: &'a BatchShape,
    strategies: &'a Strategies,
    /// Many candidate sizes ask for the same packing.
    cache: RefCell<HashMap<Packing, PassSize>>,
}

/// All that the micro-batches of a batch depend on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Packing {
    is_prefill: bool,
    parts: usize,
    workers: usize,
    limits: BatchLimits,
}

impl<'a> SimulatedBatch<'a> {
    pub fn new(shape: &'a BatchShape, strategies: &'a Strategies) -> Self {
        Self { shape, strategies, cache: RefCell::default() }
    }

    /// Returns one worker's work on one of `parts` equal parts of the batch. The tokens are the mean over the workers,
    /// and the count of micro-batches is the busiest worker's.
    pub fn micro_batches(&self, parts: usize, workers: GroupShape, limits: BatchLimits) -> Result<PassSize> {
        self.cached(Packing { is_prefill: false, parts, workers: workers.size(), limits })
    }

    /// Returns one worker's work in prefilling the prompts.
    pub fn prefill_batches(&self, workers: GroupShape, limits: BatchLimits) -> Result<PassSize> {
        self.cached(Packing { is_prefill: true, parts: 1, workers: workers.size(), limits })
    }

    fn cached(&self, packing: Packing) -> Result<PassSize> {
        if let Some(rows) = self.cache.borrow().get(&packing) {
            return Ok(*rows);
        }
        let rows = self.simulate(packing)?;
        self.cache.borrow_mut().insert(packing, rows);
        Ok(rows)
    }

    /// Returns a sequence's prompt and response. Prefill has one sequence for each row, with one output token.
    fn sequence(&self, index: usize, is_prefill: bool) -> (&[u32], Vec<u32>) {
        if is_prefill {
            return (self.shape.prompt(index), vec![0]);
        }
        let SequenceShape { row, response } = &self.shape.sequences[index];
        let sampled = || vec![index as u32; self.shape.response_length];
        (self.shape.prompt(*row), response.clone().unwrap_or_else(sampled))
    }

    fn simulate(&self, packing: Packing) -> Result<PassSize> {
        let Packing { is_prefill, parts, workers, limits } = packing;
        let count = if is_prefill { self.shape.rows } else { self.shape.sequence_count() };
        let simulated_parts = parts.min(MAX_SIMULATED);
        let simulated_workers = workers.min(MAX_SIMULATED);
        let mut total = PassSize::default();
        for part in 0..simulated_parts {
            let indices = count * part / parts..(count * (part + 1)).div_ceil(parts);
            let of_simulated_workers = (indices.len() * simulated_workers).div_ceil(workers);
            let packed = indices.clone().take(of_simulated_workers.min(MAX_PACKED * simulated_workers));
            let tokens: Vec<_> = packed.map(|index| self.sequence(index, is_prefill)).collect();
            let sequences: Vec<_> = tokens.iter().map(|(prompt, response)| Sequence { prompt, response }).collect();

            let lengths: Vec<_> = sequences.iter().map(|sequence| (sequence.prompt, sequence.response.len())).collect();
            let owners = with_work(&lengths, simulated_workers, limits.tokens, |work| self.strategies.balance(work))?;
            // This scales what is packed here to the mean over all workers and parts.
            let weight = indices.len() as f64 / (sequences.len() * workers * simulated_parts) as f64;
            let mut most_micro_batches = 0;
            for worker in 0..simulated_workers as u32 {
                let own = sequences.iter().zip(&owners).filter(|(_, owner)| **owner == worker);
                let own: Vec<Sequence> = own.map(|(sequence, _)| *sequence).collect();
                let micro_batches = micro_batches(&own, limits);
                for members in &micro_batches {
                    let members: Vec<Sequence> = members.iter().map(|&index| own[index]).collect();
                    let pack = PackedBatch::new(&members, limits.share_prefixes)?;
                    total.tokens += weight * pack.token_count() as f64;
                    total.pairs += weight * pack.attention_pairs() as f64;
                }
                total.outputs += weight * own.iter().map(|sequence| sequence.response.len()).sum::<usize>() as f64;
                most_micro_batches = most_micro_batches.max(micro_batches.len());
            }
            let scaled_count = (most_micro_batches * of_simulated_workers).div_ceil(sequences.len());
            total.passes += scaled_count as f64 / simulated_parts as f64;
        }
        Ok(total)
    }
}
