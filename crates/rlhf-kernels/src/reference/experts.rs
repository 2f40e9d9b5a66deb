//! Routing, and the weighted sum of experts' results. The choice is made on the host.

use candle_core::{DType, Result, Tensor};

use super::{assign, log_softmax, sigmoid, wide};
use crate::experts::{LEAST_SUM, combined_sizes};
use crate::{Indices, Kernels, Routes, Routing, Scoring, Stack, UNROUTED, require};

fn scores(logits: &Tensor, scoring: Scoring) -> Result<Tensor> {
    if scoring == Scoring::Softmax { log_softmax(logits)?.0.exp() } else { sigmoid(logits) }
}

fn scores_backward(d: &Tensor, scores: &Tensor, scoring: Scoring) -> Result<Tensor> {
    match scoring {
        Scoring::Softmax => d.broadcast_sub(&(d * scores)?.sum_keepdim(1)?)? * scores,
        Scoring::Sigmoid => (d * scores)? * (1.0 - scores)?,
    }
}

/// Each row over its sum, and that sum.
fn shares(scores: &Tensor) -> Result<(Tensor, Tensor)> {
    let sums = (scores.sum_keepdim(1)? + f64::from(LEAST_SUM))?;
    Ok((scores.broadcast_div(&sums)?, sums))
}

fn shares_backward(d: &Tensor, scores: &Tensor) -> Result<Tensor> {
    let (shares, sums) = shares(scores)?;
    d.broadcast_sub(&(d * shares)?.sum_keepdim(1)?)?.broadcast_div(&sums)
}

/// Best first; and of equals, the first.
fn ranked(values: &[f32]) -> Vec<usize> {
    let mut order = Vec::from_iter(0..values.len());
    order.sort_by(|&a, &b| values[b].total_cmp(&values[a]));
    order
}

fn choose(merits: &[f32], routing: &Routing) -> Vec<u32> {
    let size = merits.len() / routing.sets;
    let of_set = |set: &[f32]| ranked(set).into_iter().take(2).map(|at| set[at]).sum();
    let open = &ranked(&merits.chunks(size).map(of_set).collect::<Vec<f32>>())[..routing.open_sets];
    let eligible = ranked(merits).into_iter().filter(|expert| open.contains(&(expert / size)));
    eligible.take(routing.chosen).map(|expert| expert as u32).collect()
}

pub fn route(logits: &Tensor, routing: &Routing, given: Option<&Tensor>) -> Result<Routes> {
    routing.sizes(logits, given)?;
    let scores = scores(logits, routing.scoring)?;
    let merits = routing.bias.as_ref().map_or(Ok(scores.clone()), |bias| scores.broadcast_add(bias))?;
    let mut experts: Vec<Vec<u32>> = merits.to_vec2()?.iter().map(|merits| choose(merits, routing)).collect();
    for (own, given) in experts.iter_mut().zip(given.map_or(Ok(Vec::new()), Tensor::to_vec2::<u32>)?) {
        if given[0] != UNROUTED {
            *own = given;
        }
    }
    let experts = Tensor::new(experts, logits.device())?;
    let chosen = scores.gather(&experts, 1)?;
    let weights = if routing.normalises { shares(&chosen)?.0 } else { chosen };
    Ok(Routes { experts, weights: (weights * f64::from(routing.scale))? })
}

pub fn route_backward(d: &Tensor, logits: &Tensor, routing: &Routing, experts: &Tensor) -> Result<Tensor> {
    let scores = scores(logits, routing.scoring)?;
    let d = (d * f64::from(routing.scale))?;
    let d_chosen = if routing.normalises { shares_backward(&d, &scores.gather(experts, 1)?)? } else { d };
    scores_backward(&scores.zeros_like()?.scatter_add(experts, &d_chosen, 1)?, &scores, routing.scoring)
}

/// For a balancing loss: the sum of each expert's share of a token's scores, times its `costs [tokens, experts]`; and
/// the gradient of that by the logits.
pub fn balance(logits: &Tensor, scoring: Scoring, costs: &Tensor) -> Result<(f32, Tensor)> {
    let scores = scores(logits, scoring)?;
    let loss = (shares(&scores)?.0 * costs)?.sum_all()?.to_scalar()?;
    Ok((loss, scores_backward(&shares_backward(costs, &scores)?, &scores, scoring)?))
}

/// One product of these kernels for each group.
pub fn matmul_groups_backward(
    kernels: &dyn Kernels,
    d_b: &Stack,
    a: &Tensor,
    d: &Tensor,
    starts: &[usize],
) -> Result<()> {
    require!(!d_b.is_transposed);
    let add = |(group, [a, d]): (usize, [Tensor; 2])| kernels.matmul_add(&d_b.get(group)?, 1.0, &a.t()?, &d);
    d_b.parts(a, d, starts)?.into_iter().try_for_each(add)
}

/// `[tokens, chosen, width]`
fn by_token(x: &Tensor, places: &Indices, weights: &Tensor) -> Result<Tensor> {
    wide(x)?.index_select(places.tensor(x.device())?, 0)?.reshape(&combined_sizes(x, places, weights)?)
}

pub fn combine(x: &Tensor, places: &Indices, weights: &Tensor) -> Result<Tensor> {
    by_token(x, places, weights)?.broadcast_mul(&weights.unsqueeze(2)?)?.sum(1)?.to_dtype(x.dtype())
}

pub fn combine_backward(d: &Tensor, x: &Tensor, places: &Indices, weights: &Tensor) -> Result<Tensor> {
    let d = wide(d)?.unsqueeze(1)?;
    let d_weights = by_token(x, places, weights)?.broadcast_mul(&d)?.sum(2)?;
    let d_pairs = d.broadcast_mul(&weights.unsqueeze(2)?)?.reshape(x.shape())?;
    let zeros = Tensor::zeros(x.shape(), DType::F32, x.device())?;
    assign(x, &zeros.index_add(places.tensor(x.device())?, &d_pairs, 0)?).map(|()| d_weights)
}
