//! How evenly a router spreads a pack's outputs over its experts: their load, and the balancing loss.
//!
//! The loss is `experts × Σ f P` for each sequence, where `f` is the share of its outputs that chose an expert, and `P`
//! that expert's mean share of the scores. transformers takes the same over a whole micro-batch, so its gradient
//! depends on how a batch is split. This one does not.

use anyhow::Result;
use candle_core::Tensor;
use rlhf_kernels::{Routes, Scoring};

use crate::layers::layout::Backward;

/// This rank's outputs of a pack, in order.
#[derive(Default)]
pub(crate) struct Outputs {
    /// For each: its sequence, and the row that predicts it.
    pub sequences: Vec<u32>,
    pub rows: Vec<u32>,
}

/// Counts the load of the router with this index, and adds its loss's gradient to `d_logits`.
pub(super) fn balance(
    Backward { rt, sums, layout }: Backward,
    (router, scoring): (usize, Scoring),
    logits: &Tensor,
    routes: &Routes,
    d_logits: &Tensor,
) -> Result<()> {
    // Ranks that split each matrix have the same routes, and their gradients are added up.
    if !rt.params.ranks.tensor.is_leader() {
        return Ok(());
    }
    let (rows, experts) = logits.dims2()?;
    let chosen = routes.experts.to_vec2::<u32>()?;
    // The last block has a row for each output.
    let row_of = |output: usize| if layout.wanted.is_some() { output } else { layout.outputs.rows[output] as usize };
    let mut balance = sums.balance.borrow_mut();
    let mut first = 0;
    let mut costs = vec![0.0; if balance.weight == 0.0 { 0 } else { rows * experts }];
    for sequence in layout.outputs.sequences.chunk_by(u32::eq) {
        let own = (first..first + sequence.len()).map(row_of);
        let mut counts = vec![0; experts];
        own.clone().flat_map(|row| &chosen[row]).for_each(|&expert| counts[expert as usize] += 1);
        balance.count(router, &counts);
        let factor = balance.weight * experts as f32 / (sequence.len() as f32).powi(2);
        for row in own.filter(|_| balance.weight != 0.0) {
            costs[row * experts..].iter_mut().zip(&counts).for_each(|(cost, &count)| *cost += factor * count as f32);
        }
        first += sequence.len();
    }
    if !costs.is_empty() {
        let (loss, d) =
            rlhf_kernels::balance(logits, scoring, &Tensor::from_vec(costs, logits.shape(), logits.device())?)?;
        balance.loss += f64::from(loss);
        rt.kernels.add(d_logits, &d)?;
    }
    Ok(())
}
