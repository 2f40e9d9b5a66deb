//! The cases for a mixture of experts. An operation that decoding has too is tried in both forms.

use anyhow::Result;
use candle_core::Tensor;

use super::decoding::any_batch;
use super::{Inputs, Results};
use crate::{Groups, Indices, Kernels, NOT_LOCAL, Op, Routes, Routing, Scoring, Stack, UNROUTED};

/// With logits for it.
fn routing(s: &mut Inputs) -> Result<(Routing, Tensor)> {
    let (experts, routing) = match s.round % 4 {
        0 => (s.size(2..9), Routing::top(2)),
        1 => (s.size(100..300), Routing { normalises: false, ..Routing::top(8) }),
        2 => (1, Routing { scoring: Scoring::Sigmoid, normalises: false, ..Routing::top(1) }),
        _ => {
            let bias = Some(s.floats(&[72], 0.3)?);
            (72, Routing { scoring: Scoring::Sigmoid, scale: 2.5, bias, sets: 6, open_sets: 2, ..Routing::top(5) })
        }
    };
    let tokens = s.size(3..40);
    Ok((routing, s.floats(&[tokens, experts], 3.0)?))
}

fn words(kernels: &dyn Kernels, values: impl IntoIterator<Item = usize>) -> Result<Tensor> {
    Ok(Tensor::from_iter(values.into_iter().map(|value| value as u32), kernels.device())?)
}

pub fn route(kernels: &dyn Kernels, s: &mut Inputs) -> Results {
    let (routing, logits) = routing(s)?;
    let other = s.reference.route(&logits.neg()?, &routing, None)?;
    let mut given: Vec<Vec<u32>> = other.experts.to_vec2()?;
    given.iter_mut().step_by(2).for_each(|experts| experts.fill(UNROUTED));
    let replayed = kernels.route(&logits, &routing, Some(&Tensor::new(given, kernels.device())?))?;
    kernels.decode(&Op::Route { routes: other.clone(), logits, routing }, &any_batch(kernels, s)?)?;
    Ok([replayed, other].into_iter().flat_map(|Routes { experts, weights }| [experts, weights]).collect())
}

pub fn route_backward(kernels: &dyn Kernels, s: &mut Inputs) -> Results {
    let (routing, logits) = routing(s)?;
    let experts = s.reference.route(&logits, &routing, None)?.experts;
    Ok(vec![kernels.route_backward(&s.floats(experts.dims(), 9.0)?, &logits, &routing, &experts)?])
}

const EXPERTS: usize = 5;

/// `[tokens × chosen]`, and how many are chosen. The third expert has no token.
fn pairs(s: &mut Inputs) -> (Vec<u32>, usize) {
    let tokens = s.size(if s.option(1) { 90..150 } else { 1..9 });
    let chosen = s.size(1..4);
    (s.rows(tokens * chosen, EXPERTS - 1).iter().map(|&expert| expert + u32::from(expert > 1)).collect(), chosen)
}

pub fn dispatch(kernels: &dyn Kernels, s: &mut Inputs) -> Results {
    let (experts, chosen) = pairs(s);
    let width = s.hidden(1..200);
    let count = experts.len();
    let experts = Tensor::new(experts, kernels.device())?.reshape(((), chosen))?;
    let x = s.activations(&[count / chosen, width], 1.0)?;
    let out = s.activations(&[count, width], 1.0)?;
    // Every second round has only the middle experts, as one rank of several would.
    let local = if s.option(0) { 1..EXPERTS - 1 } else { 0..EXPERTS };
    let places = words(kernels, 0..count)?;
    let starts = words(kernels, 0..=local.len())?;
    let first_expert = local.start;
    let op =
        Op::Dispatch { out: out.clone(), places: places.clone(), starts: starts.clone(), x, experts, first_expert };
    kernels.decode(&op, &any_batch(kernels, s)?)?;

    // Beside `NOT_LOCAL`, a wrong place would be within the tolerance.
    let places = words(kernels, places.to_vec1::<u32>()?.into_iter().map(|place| place.wrapping_add(1) as usize))?;
    let filled = starts.to_vec1::<u32>()?[local.len()] as usize;
    let rows = (1..=count).contains(&filled).then(|| out.narrow(0, 0, filled)).transpose()?;
    Ok([places, starts].into_iter().chain(rows).collect())
}

/// The starts of some groups, and the rows and columns of each one's matrix. Two rounds of four suit tensor cores, and
/// one of those needs several of their tiles.
fn groups(s: &mut Inputs) -> (Vec<usize>, [usize; 2]) {
    let (experts, chosen) = pairs(s);
    let least = if s.round % 4 == 2 { 128 } else { 0 };
    let columns = if s.option(0) { s.size(1..90) } else { least + 32 * s.size(1..4) };
    (Groups::new(&experts, chosen, EXPERTS).starts, [least + s.width(1..90), columns])
}

pub fn matmul_groups(kernels: &dyn Kernels, s: &mut Inputs) -> Results {
    let (starts, [rows, columns]) = groups(s);
    let batch = any_batch(kernels, s)?;
    let b = Stack { rows: 3..3 + rows, ..Stack::new(s.activations(&[EXPERTS * (rows + 4), columns], 1.0)?, EXPERTS) };
    let x = s.activations(&[starts[EXPERTS], columns], 1.0)?;
    let y = s.activations(&[starts[EXPERTS], rows], 1.0)?;
    let by_head = s.activations(&[3 * EXPERTS, rows], 1.0)?;
    let c = s.activations(&[3 * EXPERTS, columns], 1.0)?;
    let mut results = vec![kernels.matmul_groups(None, &x, &b.t(), &starts)?];
    results.extend([kernels.matmul_groups(Some(x.copy()?), &y, &b, &starts)?, y.clone(), c.clone()]);
    let bias = Some(s.floats(&[EXPERTS * rows], 1.0)?);
    let starts = Some(words(kernels, starts)?);
    kernels.decode(&Op::MatmulGroups { c: y, a: x, b: b.t(), bias, starts }, &batch)?;
    kernels.decode(&Op::MatmulGroups { c, a: by_head, b, bias: None, starts: None }, &batch)?;
    Ok(results)
}

pub fn matmul_groups_backward(kernels: &dyn Kernels, s: &mut Inputs) -> Results {
    let (starts, [rows, columns]) = groups(s);
    let d_b = Stack { rows: 3..3 + rows, ..Stack::new(s.floats(&[EXPERTS * (rows + 4), columns], 1.0)?, EXPERTS) };
    let a = s.activations(&[starts[EXPERTS], rows], 1.0)?;
    let d = s.activations(&[starts[EXPERTS], columns], 1.0)?;
    kernels.matmul_groups_backward(&d_b, &a, &d, &starts)?;
    Ok(vec![d_b.matrix.to_dense()?])
}

pub fn add_groups(kernels: &dyn Kernels, s: &mut Inputs) -> Results {
    let (starts, [width, _]) = groups(s);
    let x = s.activations(&[starts[EXPERTS], width], 1.0)?;
    kernels.add_groups(&x, &s.floats(&[EXPERTS * width], 1.0)?, &starts)?;
    Ok(vec![x])
}

pub fn add_groups_backward(kernels: &dyn Kernels, s: &mut Inputs) -> Results {
    let (starts, [width, _]) = groups(s);
    let sums = s.floats(&[EXPERTS * width], 1.0)?;
    kernels.add_groups_backward(&sums, &s.activations(&[starts[EXPERTS], width], 1.0)?, &starts)?;
    Ok(vec![sums])
}

/// The experts' results, their places and their weights; and a tensor like the output.
fn combined(s: &mut Inputs) -> Result<(Tensor, Indices, Tensor, Tensor)> {
    let (experts, chosen) = pairs(s);
    let width = s.hidden(1..400);
    let x = s.activations(&[experts.len(), width], 1.0)?;
    let tokens = experts.len() / chosen;
    let places = Groups::new(&experts, chosen, EXPERTS).places;
    Ok((x, places, s.floats(&[tokens, chosen], 1.0)?, s.activations(&[tokens, width], 1.0)?))
}

pub fn combine(kernels: &dyn Kernels, s: &mut Inputs) -> Results {
    let (x, places, weights, out) = combined(s)?;
    let results = vec![kernels.combine(&x, &places, &weights)?, out.clone()];
    // In one round of four, the last half of the sorted pairs are another rank's.
    let local = if s.round % 4 == 3 { places.len() / 2 } else { places.len() };
    let places = places.iter().map(|&place| if (place as usize) < local { place } else { NOT_LOCAL });
    let places = s.option(0).then_some(Tensor::from_iter(places, kernels.device())?);
    kernels.decode(&Op::Combine { out, x, places, weights }, &any_batch(kernels, s)?)?;
    Ok(results)
}

pub fn combine_backward(kernels: &dyn Kernels, s: &mut Inputs) -> Results {
    let (x, places, weights, d) = combined(s)?;
    Ok(vec![kernels.combine_backward(&d, &x, &places, &weights)?, x])
}
