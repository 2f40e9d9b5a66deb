//! The MoE load-balancing loss, and the count of response tokens that each expert receives.
//!
//! The loss is `experts × Σ f P` for each sequence. `f` is the fraction of the sequence's response tokens that chose an
//! expert, and `P` is that expert's mean normalised score. transformers computes the same over a whole micro-batch, so
//! its gradient depends on how a batch is split. This one does not.

use anyhow::Result;
use candle_core::Tensor;
use rlhf_kernels::{Routes, Scoring};

use crate::layers::layout::BackwardContext;

/// Counts the experts' load at the router with index `router`, and adds the gradient of its loss to `d_logits`.
pub(super) fn add_balance_loss(
    back: BackwardContext,
    router: usize,
    scoring: Scoring,
    logits: &Tensor,
    routes: &Routes,
    d_logits: &Tensor,
) -> Result<()> {
    let BackwardContext { rt, layout, .. } = back;
    // Tensor-parallel ranks have the same routes, and their gradients are summed, so only one of them adds the loss.
    if !rt.params.ranks.tensor.is_leader() {
        return Ok(());
    }
    let (rows, experts) = logits.dims2()?;
    let chosen = routes.experts.to_vec2::<u32>()?;
    // The last block has only the rows that predict a response token.
    let row_of = |token: usize| if layout.output_rows.is_some() { token } else { layout.outputs.rows[token] as usize };
    let mut balance = back.grads.balance.borrow_mut();
    let has_loss = balance.weight != 0.0;
    let mut costs = vec![0.0; if has_loss { rows * experts } else { 0 }];
    let mut first = 0;
    for sequence in layout.outputs.sequences.chunk_by(u32::eq) {
        let tokens = first..first + sequence.len();
        first = tokens.end;
        let mut counts = vec![0; experts];
        for token in tokens.clone() {
            for &expert in &chosen[row_of(token)] {
                counts[expert as usize] += 1;
            }
        }
        balance.count(router, &counts);
        if has_loss {
            let factor = balance.weight * experts as f32 / (sequence.len() as f32).powi(2);
            for token in tokens {
                for (cost, &count) in costs[row_of(token) * experts..].iter_mut().zip(&counts) {
                    *cost += factor * count as f32;
                }
            }
        }
    }
    if !costs.is_empty() {
        let costs = Tensor::from_vec(costs, logits.shape(), logits.device())?;
        let (loss, d) = rlhf_kernels::balance_loss(logits, scoring, &costs)?;
        balance.loss += f64::from(loss);
        rt.kernels.add(d_logits, &d)?;
    }
    Ok(())
}
