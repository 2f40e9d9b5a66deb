//! The cases for the MoE kernels. An operation that a decode step also has is checked in both forms.

use anyhow::Result;
use candle_core::Tensor;

use super::decoding::any_batch;
use super::{CheckInputs, Results};
use crate::{ExpertGroups, Indices, Kernels, NOT_LOCAL, Op, Routes, Routing, Scoring, Stack, UNROUTED};

/// Returns a routing rule, and logits for it.
fn routing(inputs: &mut CheckInputs) -> Result<(Routing, Tensor)> {
    let (experts, routing) = match inputs.round % 4 {
        0 => (inputs.size(2..9), Routing::top(2)),
        1 => (inputs.size(100..300), Routing { normalises: false, ..Routing::top(8) }),
        2 => (1, Routing { scoring: Scoring::Sigmoid, normalises: false, ..Routing::top(1) }),
        _ => {
            let bias = Some(inputs.floats(&[72], 0.3)?);
            (
                72,
                Routing {
                    scoring: Scoring::Sigmoid,
                    scale: 2.5,
                    bias,
                    expert_groups: 6,
                    top_groups: 2,
                    ..Routing::top(5)
                },
            )
        }
    };
    let tokens = inputs.size(3..40);
    Ok((routing, inputs.floats(&[tokens, experts], 3.0)?))
}

fn u32_tensor(kernels: &dyn Kernels, values: impl IntoIterator<Item = usize>) -> Result<Tensor> {
    Ok(Tensor::from_iter(values.into_iter().map(|value| value as u32), kernels.device())?)
}

pub fn route(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    let (mut routing, logits) = routing(inputs)?;
    if inputs.round_bit(0) {
        routing.expert_scales = Some(inputs.floats(&[logits.dim(1)?], 2.0)?);
    }
    let other = inputs.reference.route(&logits.neg()?, &routing, None)?;
    let mut given: Vec<Vec<u32>> = other.experts.to_vec2()?;
    for experts in given.iter_mut().step_by(2) {
        experts.fill(UNROUTED);
    }
    let replayed = kernels.route(&logits, &routing, Some(&Tensor::new(given, kernels.device())?))?;
    kernels.decode(&Op::Route { routes: other.clone(), logits, routing }, &any_batch(kernels, inputs)?)?;
    Ok([replayed, other].into_iter().flat_map(|Routes { experts, weights }| [experts, weights]).collect())
}

pub fn route_backward(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    let (routing, logits) = routing(inputs)?;
    let experts = inputs.reference.route(&logits, &routing, None)?.experts;
    Ok(vec![kernels.route_backward(&inputs.floats(experts.dims(), 9.0)?, &logits, &routing, &experts)?])
}

const EXPERTS: usize = 5;

/// Returns each token's experts, `[tokens × top_k]`, and `top_k`. The third expert gets no token.
fn pairs(inputs: &mut CheckInputs) -> (Vec<u32>, usize) {
    let tokens = inputs.size(if inputs.round_bit(1) { 90..150 } else { 1..9 });
    let top_k = inputs.size(1..4);
    (inputs.rows(tokens * top_k, EXPERTS - 1).iter().map(|&expert| expert + u32::from(expert > 1)).collect(), top_k)
}

pub fn dispatch(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    let (experts, top_k) = pairs(inputs);
    let width = inputs.hidden(1..200);
    let count = experts.len();
    let experts = Tensor::new(experts, kernels.device())?.reshape(((), top_k))?;
    let x = inputs.activations(&[count / top_k, width], 1.0)?;
    let out = inputs.activations(&[count, width], 1.0)?;
    // Every second round has only the middle experts, as one rank of several would.
    let local = if inputs.round_bit(0) { 1..EXPERTS - 1 } else { 0..EXPERTS };
    let places = u32_tensor(kernels, 0..count)?;
    let starts = u32_tensor(kernels, 0..=local.len())?;
    let first_expert = local.start;
    let op =
        Op::Dispatch { out: out.clone(), places: places.clone(), starts: starts.clone(), x, experts, first_expert };
    kernels.decode(&op, &any_batch(kernels, inputs)?)?;

    // Adding 1 wraps `NOT_LOCAL` to 0. Its large value would otherwise put any wrong place within the tolerance.
    let places = u32_tensor(kernels, places.to_vec1::<u32>()?.into_iter().map(|place| place.wrapping_add(1) as usize))?;
    let filled = starts.to_vec1::<u32>()?[local.len()] as usize;
    let rows = (1..=count).contains(&filled).then(|| out.narrow(0, 0, filled)).transpose()?;
    Ok([places, starts].into_iter().chain(rows).collect())
}

/// Returns the starts of some groups, and the rows and columns of each group's matrix. Two rounds in four have sizes
/// for tensor cores, and one of those needs several tiles.
fn groups(inputs: &mut CheckInputs) -> (Vec<usize>, [usize; 2]) {
    let (experts, top_k) = pairs(inputs);
    let extra = if inputs.round % 4 == 2 { 128 } else { 0 };
    let columns = if inputs.round_bit(0) { inputs.size(1..90) } else { extra + 32 * inputs.size(1..4) };
    (ExpertGroups::new(&experts, top_k, EXPERTS).starts, [extra + inputs.width(1..90), columns])
}

pub fn matmul_groups(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    let (starts, [rows, columns]) = groups(inputs);
    let batch = any_batch(kernels, inputs)?;
    let b =
        Stack { rows: 3..3 + rows, ..Stack::new(inputs.activations(&[EXPERTS * (rows + 4), columns], 1.0)?, EXPERTS) };
    let x = inputs.activations(&[starts[EXPERTS], columns], 1.0)?;
    let y = inputs.activations(&[starts[EXPERTS], rows], 1.0)?;
    let by_head = inputs.activations(&[3 * EXPERTS, rows], 1.0)?;
    let c = inputs.activations(&[3 * EXPERTS, columns], 1.0)?;
    // The decode operations below overwrite `y` and `c`, and the clones in the results see that.
    let mut results = vec![kernels.matmul_groups(None, &x, &b.t(), &starts)?];
    results.extend([kernels.matmul_groups(Some(x.copy()?), &y, &b, &starts)?, y.clone(), c.clone()]);
    let bias = Some(inputs.floats(&[EXPERTS * rows], 1.0)?);
    let starts = Some(u32_tensor(kernels, starts)?);
    kernels.decode(&Op::MatmulGroups { c: y, a: x, b: b.t(), bias, starts }, &batch)?;
    kernels.decode(&Op::MatmulGroups { c, a: by_head, b, bias: None, starts: None }, &batch)?;
    Ok(results)
}

pub fn matmul_groups_backward(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    let (starts, [rows, columns]) = groups(inputs);
    let d_b = Stack { rows: 3..3 + rows, ..Stack::new(inputs.floats(&[EXPERTS * (rows + 4), columns], 1.0)?, EXPERTS) };
    let a = inputs.activations(&[starts[EXPERTS], rows], 1.0)?;
    let d = inputs.activations(&[starts[EXPERTS], columns], 1.0)?;
    kernels.matmul_groups_backward(&d_b, &a, &d, &starts)?;
    Ok(vec![d_b.matrix.to_dense()?])
}

pub fn add_groups(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    let (starts, [width, _]) = groups(inputs);
    let x = inputs.activations(&[starts[EXPERTS], width], 1.0)?;
    kernels.add_groups(&x, &inputs.floats(&[EXPERTS * width], 1.0)?, &starts)?;
    Ok(vec![x])
}

pub fn add_groups_backward(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    let (starts, [width, _]) = groups(inputs);
    let sums = inputs.floats(&[EXPERTS * width], 1.0)?;
    kernels.add_groups_backward(&sums, &inputs.activations(&[starts[EXPERTS], width], 1.0)?, &starts)?;
    Ok(vec![sums])
}

struct CombineInputs {
    /// The experts' outputs, `[pairs, width]`.
    x: Tensor,
    places: Indices,
    weights: Tensor,
    /// `[tokens, width]`: a buffer for the output, or the output's gradient.
    per_token: Tensor,
}

fn combine_inputs(inputs: &mut CheckInputs) -> Result<CombineInputs> {
    let (experts, top_k) = pairs(inputs);
    let width = inputs.hidden(1..400);
    let tokens = experts.len() / top_k;
    Ok(CombineInputs {
        x: inputs.activations(&[experts.len(), width], 1.0)?,
        places: ExpertGroups::new(&experts, top_k, EXPERTS).places,
        weights: inputs.floats(&[tokens, top_k], 1.0)?,
        per_token: inputs.activations(&[tokens, width], 1.0)?,
    })
}

pub fn combine(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    let CombineInputs { x, places, weights, per_token: out } = combine_inputs(inputs)?;
    let results = vec![kernels.combine(&x, &places, &weights)?, out.clone()];
    // In one round in four, the second half of the sorted pairs is on another rank.
    let local = if inputs.round % 4 == 3 { places.len() / 2 } else { places.len() };
    let places = places.iter().map(|&place| if (place as usize) < local { place } else { NOT_LOCAL });
    let places = inputs.round_bit(0).then_some(Tensor::from_iter(places, kernels.device())?);
    kernels.decode(&Op::Combine { out, x, places, weights }, &any_batch(kernels, inputs)?)?;
    Ok(results)
}

pub fn combine_backward(kernels: &dyn Kernels, inputs: &mut CheckInputs) -> Results {
    let CombineInputs { x, places, weights, per_token: d } = combine_inputs(inputs)?;
    Ok(vec![kernels.combine_backward(&d, &x, &places, &weights)?, x])
}
