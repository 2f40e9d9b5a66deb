//! Data parallelism: every rank holds the whole model and takes a share of the sequences. Every run begins with this
//! strategy, and the others refine it.
//!
//! Work is balanced by tokens, with a prompt counted once for all its sequences on one worker. Whole groups are dealt
//! out, largest first; then single sequences move from the busiest worker to the idlest while that is a clear gain.

use std::cmp::Reverse;

use rlhf_core::{Cluster, Parallel, Param, Params, Plan, Plugin, Result, Work};

use crate::{REDUCE_DTYPE, reduces_in_bfloat16};

pub struct Ddp {
    bfloat16_gradients: bool,
}

impl Plugin for Ddp {
    const NAME: &str = "ddp";
    const ABOUT: &str = "Every rank holds the whole model, and work is balanced by tokens";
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
        let mut shares = vec![Vec::new(); work.workers];
        let mut loads = vec![0; work.workers];
        for group in groups {
            let [idlest, _] = extremes(&loads);
            loads[idlest] += work.tokens(&group);
            shares[idlest].extend(group);
        }
        for _ in 0..owners.len() {
            let [idlest, busiest] = extremes(&loads);
            let Some((at, after)) =
                best_move(work, [&shares[busiest], &shares[idlest]], [loads[busiest], loads[idlest]])
            else {
                break;
            };
            let sequence = shares[busiest].remove(at);
            shares[idlest].push(sequence);
            [loads[busiest], loads[idlest]] = after;
        }
        for (worker, share) in (0..).zip(shares) {
            share.into_iter().for_each(|sequence| owners[sequence] = worker);
        }
        Ok(())
    }
}

/// The idlest worker and the busiest.
fn extremes(loads: &[usize]) -> [usize; 2] {
    let workers = || 0..loads.len();
    [workers().min_by_key(|&at| loads[at]), workers().max_by_key(|&at| loads[at])].map(Option::unwrap_or_default)
}

/// The place in `from` of the sequence to move, and the two loads afterwards.
fn best_move(work: &Work, [from, to]: [&[usize]; 2], [busy, idle]: [usize; 2]) -> Option<(usize, [usize; 2])> {
    // What a sequence adds to a share, of which `itself` are that very sequence.
    let cost = |sequence: usize, share: &[usize], itself: usize| {
        let has_prompt = share.iter().filter(|&&other| work.prompts[other] == work.prompts[sequence]).count() > itself;
        work.response_lengths[sequence] + if has_prompt { 0 } else { work.prompt_lengths[sequence] }
    };
    let moves = from
        .iter()
        .enumerate()
        .map(|(at, &sequence)| (at, [busy - cost(sequence, from, 1), idle + cost(sequence, to, 0)]));
    let worst = |(_, [from, to]): &(usize, [usize; 2])| *from.max(to);
    moves.min_by_key(worst).filter(|best| worst(best) < busy - busy / 50)
}
