//! The CPU kernels for MoE routing and combine.

use candle_core::{Device, Result, Tensor};

use super::dispatch::here;
use super::element::{Element, Precision, convert, with_precision};
use super::memory::{Scratch, for_rows, from_rows, read, write};
use super::simd::{exp, max, sum, sum_pairs};
use crate::experts::{SCORE_SUM_EPSILON, combined_sizes};
use crate::{Indices, Routes, Routing, Scoring, UNROUTED, require};

/// Writes the softmax or the sigmoid of one token's `logits` to `scores`.
#[inline(always)]
fn score(logits: &[f32], scoring: Scoring, scores: &mut [f32]) {
    if scoring == Scoring::Sigmoid {
        for (score, logit) in scores.iter_mut().zip(logits) {
            *score = 1.0 / (1.0 + exp(-logit));
        }
        return;
    }
    let largest = max(logits);
    for (score, logit) in scores.iter_mut().zip(logits) {
        *score = exp(logit - largest);
    }
    let total = sum(scores, |score| score);
    for score in scores {
        *score /= total;
    }
}

/// Returns the index and value of the first largest element, and replaces it by -∞. The index is valid even with NaNs.
#[inline(always)]
fn take_best(biased_scores: &mut [f32]) -> (usize, f32) {
    let largest = max(biased_scores);
    let best = biased_scores.iter().position(|&merit| merit == largest).unwrap_or(0);
    (best, std::mem::replace(&mut biased_scores[best], f32::NEG_INFINITY))
}

/// For group-limited routing, sets the scores of the experts outside the top groups to -∞.
fn mask_expert_groups(scores: &mut [f32], routing: &Routing) {
    let group_size = scores.len() / routing.expert_groups;
    let best_two = |group: &mut [f32]| take_best(group).1 + take_best(group).1;
    let mut group_scores: Vec<f32> = scores.to_vec().chunks_mut(group_size).map(best_two).collect();
    let top_groups: Vec<usize> = (0..routing.top_groups).map(|_| take_best(&mut group_scores).0).collect();
    for (index, group) in scores.chunks_mut(group_size).enumerate() {
        if !top_groups.contains(&index) {
            group.fill(f32::NEG_INFINITY);
        }
    }
}

/// Returns what the selected scores are divided by.
#[inline(always)]
fn divisor(routing: &Routing, top_k: impl Iterator<Item = f32>) -> f32 {
    if routing.normalises { top_k.sum::<f32>() + SCORE_SUM_EPSILON } else { 1.0 }
}

pub fn route(logits: &Tensor, routing: &Routing, given: Option<&Tensor>) -> Result<Routes> {
    let (tokens, count) = routing.sizes(logits, given)?;
    let top_k = routing.top_k;
    let given = match given {
        Some(given) => given.flatten_all()?.to_vec1()?,
        None => vec![UNROUTED; tokens * top_k],
    };
    let is_valid = |experts: &[u32]| experts[0] == UNROUTED || experts.iter().all(|&expert| (expert as usize) < count);
    require!(given.chunks(top_k).all(is_valid));
    let bias = match &routing.bias {
        Some(bias) => bias.to_vec1::<f32>()?,
        None => vec![0.0; count],
    };
    let scales = match &routing.expert_scales {
        Some(scales) => scales.to_vec1::<f32>()?,
        None => vec![1.0; count],
    };
    let logits = read::<f32>(logits)?;
    let mut pairs = Vec::from_iter(given.into_iter().map(|expert| (expert, 0.0)));
    let logits = &logits[..];
    for_rows(
        here!(),
        &mut pairs,
        top_k,
        #[inline(always)]
        |token, pairs| {
            let mut scratch = Scratch::take();
            let (scores, biased_scores) = scratch.floats(2 * count).split_at_mut(count);
            score(&logits[token * count..][..count], routing.scoring, scores);
            if pairs[0].0 == UNROUTED {
                for (biased, (score, bias)) in biased_scores.iter_mut().zip(scores.iter().zip(&bias)) {
                    *biased = score + bias;
                }
                if routing.expert_groups > 1 {
                    mask_expert_groups(biased_scores, routing);
                }
                for (expert, _) in pairs.iter_mut() {
                    *expert = take_best(biased_scores).0 as u32;
                }
            }
            let divisor = divisor(routing, pairs.iter().map(|pair| scores[pair.0 as usize]));
            for (expert, weight) in pairs {
                *weight = scores[*expert as usize] / divisor * routing.scale * scales[*expert as usize];
            }
        },
    );
    let (experts, weights): (Vec<u32>, Vec<f32>) = pairs.into_iter().unzip();
    let experts = Tensor::from_vec(experts, (tokens, top_k), &Device::Cpu)?;
    Ok(Routes { weights: Tensor::from_vec(weights, experts.shape(), &Device::Cpu)?, experts })
}

pub fn route_backward(d: &Tensor, logits: &Tensor, routing: &Routing, experts: &Tensor) -> Result<Tensor> {
    let (tokens, count) = routing.sizes(logits, Some(experts))?;
    let top_k = routing.top_k;
    require!(d.dims() == experts.dims());
    let d = read::<f32>(d)?;
    let logits = read::<f32>(logits)?;
    let experts = experts.flatten_all()?.to_vec1::<u32>()?;
    let d = &d[..];
    let logits = &logits[..];
    from_rows::<f32>(
        here!(),
        (tokens, count),
        count,
        #[inline(always)]
        |token, d_scores| {
            let mut scratch = Scratch::take();
            let scores = scratch.floats(count);
            score(&logits[token * count..][..count], routing.scoring, scores);
            let pairs = || (token * top_k..(token + 1) * top_k).map(|pair| (experts[pair] as usize, d[pair]));
            let divisor = divisor(routing, pairs().map(|(expert, _)| scores[expert]));
            // Normalising makes each weight depend on all the selected scores.
            let mut mean = 0.0;
            if routing.normalises {
                mean = pairs().map(|(expert, d)| d * scores[expert]).sum::<f32>() / divisor;
            }
            for (expert, d) in pairs() {
                d_scores[expert] += (d - mean) / divisor * routing.scale;
            }
            let mean = sum_pairs(d_scores, scores, |d, score| d * score);
            for (d, score) in d_scores.iter_mut().zip(scores) {
                *d = *score * if routing.scoring == Scoring::Softmax { *d - mean } else { *d * (1.0 - *score) };
            }
        },
    )
}

pub fn combine(x: &Tensor, places: &Indices, weights: &Tensor) -> Result<Tensor> {
    let [tokens, top_k, width] = combined_sizes(x, places, weights)?;
    let weights = read::<f32>(weights)?;
    with_precision!(x.dtype(), |T| {
        let x = read::<T>(x)?;
        let x = &x[..];
        let weights = &weights[..];
        from_rows::<T>(
            here!(),
            (tokens, width),
            width,
            #[inline(always)]
            |token, out| {
                let mut scratch = Scratch::take();
                let sums = scratch.floats(width);
                sums.fill(0.0);
                for pair in token * top_k..(token + 1) * top_k {
                    for (sum, x) in sums.iter_mut().zip(&x[places[pair] as usize * width..]) {
                        *sum = x.widen().mul_add(weights[pair], *sum);
                    }
                }
                convert(sums, out);
            },
        )
    })
}

pub fn combine_backward(d: &Tensor, x: &Tensor, places: &Indices, weights: &Tensor) -> Result<Tensor> {
    with_precision!(x.dtype(), |T| combine_backward_in::<T>(d, x, places, weights))
}

fn combine_backward_in<T: Precision>(d: &Tensor, x: &Tensor, places: &Indices, weights: &Tensor) -> Result<Tensor> {
    let [tokens, top_k, width] = combined_sizes(x, places, weights)?;
    require!(d.dims() == [tokens, width]);
    let d = read::<T>(d)?;
    let weights = read::<f32>(weights)?;
    let mut d_weights = vec![0.0; places.len()];
    let d = &d[..];
    let weights = &weights[..];
    let mut pairs = vec![0; places.len()];
    for (pair, &row) in places.iter().enumerate() {
        pairs[row as usize] = pair;
    }
    let d_output_of = |pair: usize| &d[pair / top_k * width..][..width];
    write::<T>(x, |x| {
        for_rows(
            here!(),
            &mut d_weights,
            1,
            #[inline(always)]
            |pair, d| d[0] = sum_pairs(d_output_of(pair), &x[places[pair] as usize * width..][..width], |d, x| d * x),
        );
        for_rows(
            here!(),
            x,
            width,
            #[inline(always)]
            |row, x| {
                let weight = weights[pairs[row]];
                for (x, d) in x.iter_mut().zip(d_output_of(pairs[row])) {
                    *x = T::round(d.widen() * weight);
                }
            },
        );
        Ok(())
    })?;
    Tensor::from_vec(d_weights, (tokens, top_k), &Device::Cpu)
}
