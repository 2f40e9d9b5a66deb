//! Data parallelism: every rank holds the whole model and processes some of the sequences. Every run starts with this
//! strategy, and the others edit its result.
//!
//! The load is balanced by token count, where a worker counts a prompt once for all its sequences with that prompt.
//! Each prompt's group of sequences first goes to the least loaded worker, largest group first. Single sequences then
//! move from the most loaded worker to the least loaded one, for as long as a move cuts that load by over 2%.

use std::cmp::Reverse;

use rlhf_core::{Cluster, Parallel, Param, Params, Plan, Plugin, Result, Work};

use crate::shared::{REDUCE_DTYPE, reduces_in_bfloat16};

pub struct Ddp {
    bfloat16_gradients: bool,
}

impl Plugin for Ddp {
    const NAME: &str = "ddp";
    const ABOUT: &str = "Data parallelism: every rank holds the whole model, and the load is balanced by tokens";
    const PARAMS: &[Param] = &[REDUCE_DTYPE];

    fn new(params: &Params) -> Result<Self> {
        Ok(Self { bfloat16_gradients: reduces_in_bfloat16(params)? })
    }
}

impl Parallel for Ddp {
    fn plan(&mut self, _: &Cluster, plan: &mut Plan) -> Result<()> {
        plan.bfloat16_gradients |= self.bfloat16_gradients;
        Ok(())
    }

    fn balance(&mut self, work: &Work, owners: &mut [u32]) -> Result<()> {
        let mut groups = work.groups();
        groups.sort_by_key(|group| Reverse(work.tokens(group)));
        let mut workers = vec![WorkerLoad::default(); work.workers];
        for group in groups {
            let idlest = least_loaded(&workers);
            workers[idlest].tokens += work.tokens(&group);
            workers[idlest].sequences.extend(group);
        }
        for _ in 0..owners.len() {
            let idlest = least_loaded(&workers);
            let busiest = most_loaded(&workers);
            let Some(best) = best_move(work, &workers[busiest], &workers[idlest]) else { break };
            let sequence = workers[busiest].sequences.remove(best.position);
            workers[busiest].tokens = best.source_tokens;
            workers[idlest].sequences.push(sequence);
            workers[idlest].tokens = best.target_tokens;
        }
        for (index, worker) in workers.iter().enumerate() {
            for &sequence in &worker.sequences {
                owners[sequence] = index as u32;
            }
        }
        Ok(())
    }
}

/// The sequences assigned to a worker, and the number of tokens that it computes for them.
#[derive(Clone, Default)]
struct WorkerLoad {
    sequences: Vec<usize>,
    tokens: usize,
}

fn least_loaded(workers: &[WorkerLoad]) -> usize {
    (0..workers.len()).min_by_key(|&index| workers[index].tokens).unwrap_or_default()
}

fn most_loaded(workers: &[WorkerLoad]) -> usize {
    (0..workers.len()).max_by_key(|&index| workers[index].tokens).unwrap_or_default()
}

/// A move of one sequence between two workers, with their loads after the move.
struct Move {
    /// The sequence's position in the source worker's list.
    position: usize,
    source_tokens: usize,
    target_tokens: usize,
}

impl Move {
    fn max_tokens(&self) -> usize {
        self.source_tokens.max(self.target_tokens)
    }
}

/// Returns the move that minimises the larger of the two loads, if that is over 2% below the source's current load.
fn best_move(work: &Work, source: &WorkerLoad, target: &WorkerLoad) -> Option<Move> {
    let moves = source.sequences.iter().enumerate().map(|(position, &sequence)| {
        let has_same_prompt = |other: &&usize| work.prompts[**other] == work.prompts[sequence];
        let source_keeps_prompt = source.sequences.iter().filter(has_same_prompt).count() > 1;
        let target_has_prompt = target.sequences.iter().any(|other| has_same_prompt(&other));
        let response_tokens = work.response_lengths[sequence];
        let all_tokens = work.prompt_lengths[sequence] + response_tokens;
        let removed = if source_keeps_prompt { response_tokens } else { all_tokens };
        let added = if target_has_prompt { response_tokens } else { all_tokens };
        Move { position, source_tokens: source.tokens - removed, target_tokens: target.tokens + added }
    });
    let best = moves.min_by_key(Move::max_tokens)?;
    let threshold = source.tokens - source.tokens / 50;
    (best.max_tokens() < threshold).then_some(best)
}
