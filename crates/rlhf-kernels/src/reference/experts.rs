//! The reference for MoE routing and combine. Experts are selected on the host.

use candle_core::{DType, Result, Tensor};

use super::{assign, log_softmax, sigmoid, to_f32};
use crate::experts::{SCORE_SUM_EPSILON, combined_sizes};
use crate::{Indices, Routes, Routing, Scoring, UNROUTED};

fn scores(logits: &Tensor, scoring: Scoring) -> Result<Tensor> {
    if scoring == Scoring::Softmax { log_softmax(logits)?.0.exp() } else { sigmoid(logits) }
}

fn scores_backward(d: &Tensor, scores: &Tensor, scoring: Scoring) -> Result<Tensor> {
    match scoring {
        Scoring::Softmax => d.broadcast_sub(&(d * scores)?.sum_keepdim(1)?)? * scores,
        Scoring::Sigmoid => (d * scores)? * (1.0 - scores)?,
    }
}

/// Returns each row divided by its sum, and the sums.
fn normalise(scores: &Tensor) -> Result<(Tensor, Tensor)> {
    let sums = (scores.sum_keepdim(1)? + f64::from(SCORE_SUM_EPSILON))?;
    Ok((scores.broadcast_div(&sums)?, sums))
}

fn normalise_backward(d: &Tensor, scores: &Tensor) -> Result<Tensor> {
    let (normalised, sums) = normalise(scores)?;
    d.broadcast_sub(&(d * normalised)?.sum_keepdim(1)?)?.broadcast_div(&sums)
}

/// Returns the indices from the largest value to the smallest. Ties go to the lower index.
fn ranked(values: &[f32]) -> Vec<usize> {
    let mut order = Vec::from_iter(0..values.len());
    order.sort_by(|&a, &b| values[b].total_cmp(&values[a]));
    order
}

/// Returns one token's top-k experts, from its scores with the router's bias added.
fn select_experts(scores: &[f32], routing: &Routing) -> Vec<u32> {
    let group_size = scores.len() / routing.expert_groups;
    let best_two = |group: &[f32]| ranked(group).into_iter().take(2).map(|expert| group[expert]).sum();
    let group_scores: Vec<f32> = scores.chunks(group_size).map(best_two).collect();
    let top_groups = &ranked(&group_scores)[..routing.top_groups];
    let eligible = ranked(scores).into_iter().filter(|expert| top_groups.contains(&(expert / group_size)));
    eligible.take(routing.top_k).map(|expert| expert as u32).collect()
}

pub fn route(logits: &Tensor, routing: &Routing, given: Option<&Tensor>) -> Result<Routes> {
    routing.sizes(logits, given)?;
    let scores = scores(logits, routing.scoring)?;
    let biased = match &routing.bias {
        Some(bias) => scores.broadcast_add(bias)?,
        None => scores.clone(),
    };
    let mut experts: Vec<Vec<u32>> = biased.to_vec2()?.iter().map(|scores| select_experts(scores, routing)).collect();
    if let Some(given) = given {
        for (selected, given) in experts.iter_mut().zip(given.to_vec2::<u32>()?) {
            if given[0] != UNROUTED {
                *selected = given;
            }
        }
    }
    let experts = Tensor::new(experts, logits.device())?;
    let chosen = scores.gather(&experts, 1)?;
    let mut weights = if routing.normalises { normalise(&chosen)?.0 } else { chosen };
    if let Some(scales) = &routing.expert_scales {
        weights = (weights * scales.index_select(&experts.flatten_all()?, 0)?.reshape(experts.shape())?)?;
    }
    Ok(Routes { experts, weights: (weights * f64::from(routing.scale))? })
}

pub fn route_backward(d: &Tensor, logits: &Tensor, routing: &Routing, experts: &Tensor) -> Result<Tensor> {
    let scores = scores(logits, routing.scoring)?;
    let d = (d * f64::from(routing.scale))?;
    let d_chosen = if routing.normalises { normalise_backward(&d, &scores.gather(experts, 1)?)? } else { d };
    scores_backward(&scores.zeros_like()?.scatter_add(experts, &d_chosen, 1)?, &scores, routing.scoring)
}

/// Returns a load-balancing loss and its gradient with respect to the logits. The loss is the sum of each token's
/// normalised scores, multiplied by `costs [tokens, experts]`.
pub fn balance_loss(logits: &Tensor, scoring: Scoring, costs: &Tensor) -> Result<(f32, Tensor)> {
    let scores = scores(logits, scoring)?;
    let loss = (normalise(&scores)?.0 * costs)?.sum_all()?.to_scalar()?;
    Ok((loss, scores_backward(&normalise_backward(costs, &scores)?, &scores, scoring)?))
}

/// Returns the sorted rows of `x` in token order, as `[tokens, top_k, width]`.
fn by_token(x: &Tensor, places: &Indices, weights: &Tensor) -> Result<Tensor> {
    to_f32(x)?.index_select(places.tensor(x.device())?, 0)?.reshape(&combined_sizes(x, places, weights)?)
}

pub fn combine(x: &Tensor, places: &Indices, weights: &Tensor) -> Result<Tensor> {
    by_token(x, places, weights)?.broadcast_mul(&weights.unsqueeze(2)?)?.sum(1)?.to_dtype(x.dtype())
}

pub fn combine_backward(d: &Tensor, x: &Tensor, places: &Indices, weights: &Tensor) -> Result<Tensor> {
    let d = to_f32(d)?.unsqueeze(1)?;
    let d_weights = by_token(x, places, weights)?.broadcast_mul(&d)?.sum(2)?;
    let d_pairs = d.broadcast_mul(&weights.unsqueeze(2)?)?.reshape(x.shape())?;
    let zeros = Tensor::zeros(x.shape(), DType::F32, x.device())?;
    assign(x, &zeros.index_add(places.tensor(x.device())?, &d_pairs, 0)?)?;
    Ok(d_weights)
}
