//! Routing, and the weighted sum of experts' results.

use candle_core::{Device, Result, Tensor};

use super::dispatch::here;
use super::element::{Element, Precision, convert, with_precision};
use super::memory::{Scratch, for_rows, from_rows, read, write};
use super::simd::{exp, max, sum, sum_pairs};
use crate::experts::{SCORE_SUM_EPSILON, combined_sizes};
use crate::{Indices, Routes, Routing, Scoring, UNROUTED, require};

#[inline(always)]
fn score(logits: &[f32], scoring: Scoring, scores: &mut [f32]) {
    if scoring == Scoring::Sigmoid {
        return scores.iter_mut().zip(logits).for_each(|(score, logit)| *score = 1.0 / (1.0 + exp(-logit)));
    }
    let largest = max(logits);
    scores.iter_mut().zip(logits).for_each(|(score, logit)| *score = exp(logit - largest));
    let total = sum(scores, |score| score);
    scores.iter_mut().for_each(|score| *score /= total);
}

/// Takes the first of the largest out of the running. With NaNs it still gives a place.
#[inline(always)]
fn take_best(merits: &mut [f32]) -> (usize, f32) {
    let largest = max(merits);
    let best = merits.iter().position(|&merit| merit == largest).unwrap_or(0);
    (best, std::mem::replace(&mut merits[best], f32::NEG_INFINITY))
}

/// Takes the experts of the closed sets out of the running.
fn close_sets(merits: &mut [f32], routing: &Routing) {
    let size = merits.len() / routing.sets;
    let of_set = |set: &mut [f32]| take_best(set).1 + take_best(set).1;
    let mut sets: Vec<f32> = merits.to_vec().chunks_mut(size).map(of_set).collect();
    let open: Vec<usize> = (0..routing.open_sets).map(|_| take_best(&mut sets).0).collect();
    let closed = merits.chunks_mut(size).enumerate().filter(|(set, _)| !open.contains(set));
    closed.for_each(|(_, set)| set.fill(f32::NEG_INFINITY));
}

/// What the chosen scores are divided by.
#[inline(always)]
fn divisor(routing: &Routing, chosen: impl Iterator<Item = f32>) -> f32 {
    if routing.normalises { chosen.sum::<f32>() + SCORE_SUM_EPSILON } else { 1.0 }
}

pub fn route(logits: &Tensor, routing: &Routing, given: Option<&Tensor>) -> Result<Routes> {
    let (tokens, count) = routing.sizes(logits, given)?;
    let chosen = routing.chosen;
    let given = given.map_or(Ok(vec![UNROUTED; tokens * chosen]), |given| given.flatten_all()?.to_vec1())?;
    require!(given.chunks(chosen).all(|own| own[0] == UNROUTED || own.iter().all(|&it| (it as usize) < count)));
    let bias = routing.bias.as_ref().map_or(Ok(vec![0.0; count]), Tensor::to_vec1::<f32>)?;
    let logits = read::<f32>(logits)?;
    let mut pairs = Vec::from_iter(given.into_iter().map(|expert| (expert, 0.0)));
    let logits = &logits[..];
    for_rows(
        here!(),
        &mut pairs,
        chosen,
        #[inline(always)]
        |token, pairs| {
            let mut scratch = Scratch::take();
            let (scores, merits) = scratch.floats(2 * count).split_at_mut(count);
            score(&logits[token * count..][..count], routing.scoring, scores);
            if pairs[0].0 == UNROUTED {
                merits
                    .iter_mut()
                    .zip(scores.iter().zip(&bias))
                    .for_each(|(merit, (score, bias))| *merit = score + bias);
                if routing.sets > 1 {
                    close_sets(merits, routing);
                }
                for (expert, _) in pairs.iter_mut() {
                    *expert = take_best(merits).0 as u32;
                }
            }
            let divisor = divisor(routing, pairs.iter().map(|pair| scores[pair.0 as usize]));
            pairs.iter_mut().for_each(|pair| pair.1 = scores[pair.0 as usize] / divisor * routing.scale);
        },
    );
    let (experts, weights): (Vec<u32>, Vec<f32>) = pairs.into_iter().unzip();
    let experts = Tensor::from_vec(experts, (tokens, chosen), &Device::Cpu)?;
    Ok(Routes { weights: Tensor::from_vec(weights, experts.shape(), &Device::Cpu)?, experts })
}

pub fn route_backward(d: &Tensor, logits: &Tensor, routing: &Routing, experts: &Tensor) -> Result<Tensor> {
    let (tokens, count) = routing.sizes(logits, Some(experts))?;
    let chosen = routing.chosen;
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
            let pairs = || (token * chosen..(token + 1) * chosen).map(|pair| (experts[pair] as usize, d[pair]));
            let divisor = divisor(routing, pairs().map(|(expert, _)| scores[expert]));
            let shared = pairs().filter(|_| routing.normalises).map(|(expert, d)| d * scores[expert]);
            let mean = shared.sum::<f32>() / divisor;
            pairs().for_each(|(expert, d)| d_scores[expert] += (d - mean) / divisor * routing.scale);
            let mean = sum_pairs(d_scores, scores, |d, score| d * score);
            for (d, score) in d_scores.iter_mut().zip(scores) {
                *d = *score * if routing.scoring == Scoring::Softmax { *d - mean } else { *d * (1.0 - *score) };
            }
        },
    )
}

pub fn combine(x: &Tensor, places: &Indices, weights: &Tensor) -> Result<Tensor> {
    let [tokens, chosen, width] = combined_sizes(x, places, weights)?;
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
                for pair in token * chosen..(token + 1) * chosen {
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
    let [tokens, chosen, width] = combined_sizes(x, places, weights)?;
    require!(d.dims() == [tokens, width]);
    let d = read::<T>(d)?;
    let weights = read::<f32>(weights)?;
    let mut d_weights = vec![0.0; places.len()];
    let d = &d[..];
    let weights = &weights[..];
    let mut pairs = vec![0; places.len()];
    places.iter().enumerate().for_each(|(pair, &row)| pairs[row as usize] = pair);
    let of_token = |pair: usize| &d[pair / chosen * width..][..width];
    write::<T>(x, |x| {
        for_rows(
            here!(),
            &mut d_weights,
            1,
            #[inline(always)]
            |pair, d| d[0] = sum_pairs(of_token(pair), &x[places[pair] as usize * width..][..width], |d, x| d * x),
        );
        for_rows(
            here!(),
            x,
            width,
            #[inline(always)]
            |row, x| {
                let weight = weights[pairs[row]];
                x.iter_mut().zip(of_token(pairs[row])).for_each(|(x, d)| *x = T::round(d.widen() * weight));
            },
        );
        Ok(())
    })?;
    Tensor::from_vec(d_weights, (tokens, chosen), &Device::Cpu)
}
