//! The optimal token baseline; verl's `optimal_token_baseline` and `tir_optimal_token_baseline`.
//!
//! The return is the reward-to-go. The baseline at a position is the group's mean return at that position, weighted by
//! each response's running sum of `1 - 2p + Σp²`, which is a proxy for the variance of its gradient. The baseline is 0
//! in a group of one, and at positions that only the longest response reaches.
//!
//! The `tir_` variant is for tool-integrated reasoning, and skips masked tokens when it numbers positions. Unlike in
//! verl, importance weights do not enter the running sum.

use rlhf_core::{Advantage, AdvantageBatch, Needs, Params, Plugin, Result};

use crate::stats::{rewards_to_go, write};

pub struct OptimalTokenBaseline<const TIR: bool>;

struct UnmaskedToken {
    /// The position in its response, by which the group's tokens are aligned.
    position: usize,
    /// The index into the batch's `[tokens]` arrays.
    index: usize,
}

impl<const TIR: bool> OptimalTokenBaseline<TIR> {
    fn unmasked_tokens(batch: &AdvantageBatch, tokens: std::ops::Range<usize>) -> Vec<UnmaskedToken> {
        let mut unmasked = Vec::new();
        for (offset, index) in tokens.enumerate() {
            if batch.mask[index] {
                let position = if TIR { unmasked.len() } else { offset };
                unmasked.push(UnmaskedToken { position, index });
            }
        }
        unmasked
    }
}

impl<const TIR: bool> Plugin for OptimalTokenBaseline<TIR> {
    const NAME: &str = if TIR { "tir_optimal_token_baseline" } else { "optimal_token_baseline" };
    const ABOUT: &str = if TIR {
        "optimal_token_baseline, for tool use: masked tokens do not count as positions"
    } else {
        "The reward-to-go minus a variance-weighted group mean at each position"
    };
    const NEEDS: Needs = Needs::GROUPS.and(Needs::OLD_LOG_PROBS).and(Needs::SUM_PI_SQUARED);

    fn new(_: &Params) -> Result<Self> {
        Ok(Self)
    }
}

impl<const TIR: bool> Advantage for OptimalTokenBaseline<TIR> {
    fn estimate(&mut self, batch: &AdvantageBatch, advantages: &mut [f32], returns: &mut [f32]) -> Result<()> {
        let to_go = Vec::from_iter(rewards_to_go(batch, 1.0));
        let unmasked: Vec<_> = batch.sequences().map(|tokens| Self::unmasked_tokens(batch, tokens)).collect();

        for members in batch.groups() {
            let last_tokens = members.iter().filter_map(|&member| unmasked[member].last());
            let positions = last_tokens.map(|token| token.position + 1).max().unwrap_or(0);
            let mut weighted_returns = vec![0.0; positions];
            let mut total_weights = vec![1e-8; positions];
            for &member in &members {
                let mut weight = 0.0;
                for &UnmaskedToken { position, index } in &unmasked[member] {
                    let probability = f64::from(batch.old_log_probs[index]).exp();
                    weight += 1.0 - 2.0 * probability + f64::from(batch.sum_pi_squared[index]);
                    weighted_returns[position] += weight * to_go[index];
                    total_weights[position] += weight;
                }
            }
            for &member in &members {
                let others = members.iter().filter(|&&other| other != member);
                let longest_other = others.map(|&other| unmasked[other].len()).max().unwrap_or(0);
                let is_longest = unmasked[member].len() > longest_other;
                for &UnmaskedToken { position, index } in &unmasked[member] {
                    let is_alone = is_longest && position >= longest_other;
                    let baseline = if is_alone { 0.0 } else { weighted_returns[position] / total_weights[position] };
                    advantages[index] = (to_go[index] - baseline) as f32;
                }
            }
        }
        write(to_go.iter().copied(), [returns]);
        Ok(())
    }
}
