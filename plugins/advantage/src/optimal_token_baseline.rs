//! The optimal token baseline; verl's `optimal_token_baseline` and `tir_optimal_token_baseline`.
//!
//! The return is the reward-to-go. The baseline at a position is the group's mean return there, weighted by each
//! response's running sum of `1 - 2p + Σp²`, which stands for its gradient's variance. It is 0 in a group of one, and
//! where only the longest response goes on. The `tir_` form, for tool use, counts positions without masked tokens.
//! Unlike in verl, importance weights do not enter the running sum.

use rlhf_core::{Advantage, AdvantageBatch, Needs, Params, Plugin, Result};

use crate::stats::{rewards_to_go, write};

pub struct OptimalTokenBaseline<const TIR: bool>;

impl<const TIR: bool> Plugin for OptimalTokenBaseline<TIR> {
    const NAME: &str = if TIR { "tir_optimal_token_baseline" } else { "optimal_token_baseline" };
    const ABOUT: &str = if TIR {
        "optimal_token_baseline, with masked tokens left out of the positions"
    } else {
        "The reward-to-go, less a variance-weighted group mean at each position"
    };
    const NEEDS: Needs = Needs::GROUPS.and(Needs::OLD_LOG_PROBS).and(Needs::SUM_PI_SQUARED);

    fn new(_: &Params) -> Result<Self> {
        Ok(Self)
    }
}

impl<const TIR: bool> Advantage for OptimalTokenBaseline<TIR> {
    fn estimate(&mut self, batch: &AdvantageBatch, advantages: &mut [f32], returns: &mut [f32]) -> Result<()> {
        let to_go = Vec::from_iter(rewards_to_go(batch, 1.0));
        // For each sequence, the position and the index of each unmasked token.
        let place = |tokens: std::ops::Range<usize>| {
            let counted = tokens.filter(|&token| !TIR || batch.mask[token]).enumerate();
            counted.filter(|&(_, token)| batch.mask[token]).collect()
        };
        let places: Vec<Vec<(usize, usize)>> = batch.sequences().map(place).collect();

        for members in batch.groups() {
            let width = members.iter().filter_map(|&member| places[member].last()).map(|(at, _)| at + 1).max();
            let mut sums = vec![(0.0, 1e-8); width.unwrap_or(0)];
            for &member in &members {
                let mut weight = 0.0;
                for &(at, token) in &places[member] {
                    weight += 1.0 - 2.0 * f64::from(batch.old_log_probs[token]).exp()
                        + f64::from(batch.sum_pi_squared[token]);
                    sums[at] = (sums[at].0 + weight * to_go[token], sums[at].1 + weight);
                }
            }
            for &member in &members {
                let others = members
                    .iter()
                    .filter(|&&other| other != member)
                    .map(|&other| places[other].len())
                    .max()
                    .unwrap_or(0);
                let alone_from = if places[member].len() > others { others } else { usize::MAX };
                for &(at, token) in &places[member] {
                    let baseline = if at < alone_from { sums[at].0 / sums[at].1 } else { 0.0 };
                    advantages[token] = (to_go[token] - baseline) as f32;
                }
            }
        }
        write(to_go.iter().copied(), [returns]);
        Ok(())
    }
}
