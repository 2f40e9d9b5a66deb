//! The reference for the causal convolution and the delta rule. It takes one token at a time and keeps every state. It
//! runs on the host, since a GPU launch for each operation on each token would be slower.

use candle_core::{DType, Device, Result, Tensor};

use super::{assign, sigmoid, to_f32};
use crate::recurrent::{ConvolutionSizes, UNIT_EPSILON};
use crate::{
    DeltaGradients, DeltaHeads, DeltaInput, DeltaParameterGradients, Filter, Gradient, Predecessor, Scan, require,
    to_host,
};

pub fn on_host(x: &Tensor) -> Result<Tensor> {
    to_host(&to_f32(x)?)
}

/// Returns `values` with the rows, device and dtype of `model`.
pub fn like(model: &Tensor, values: &Tensor) -> Result<Tensor> {
    values.reshape((model.dim(0)?, ()))?.to_device(model.device())?.to_dtype(model.dtype())
}

pub fn add_to(gradient: Gradient, term: &Tensor) -> Result<()> {
    let Some(gradient) = gradient else { return Ok(()) };
    let term = term.reshape(gradient.shape())?.to_device(gradient.device())?;
    assign(gradient, &(gradient + term)?)
}

/// Computes in float64, in which adding 1 keeps the digits of a small exponential.
pub fn softplus(x: &Tensor) -> Result<Tensor> {
    let x = x.to_dtype(DType::F64)?;
    to_f32(&(x.relu()? + (x.abs()?.neg()?.exp()? + 1.0)?.log()?)?)
}

/// The recurrent state on either side of one token.
pub struct TokenStates {
    pub before: Tensor,
    pub after: Tensor,
}

/// Returns the states of each row. `step` maps the state before a row to the state after it, and `table` has the
/// initial states, if there are any.
pub fn walk(
    scan: &Scan,
    table: Option<&Tensor>,
    shape: &[usize],
    step: impl Fn(usize, &Tensor) -> Result<Tensor>,
) -> Result<Vec<TokenStates>> {
    let mut states = Vec::<TokenStates>::new();
    for (row, predecessor) in scan.before.iter().enumerate() {
        let before = match (*predecessor, table) {
            (Predecessor::Row(parent), _) => states[parent].after.clone(),
            (Predecessor::State(index), Some(table)) => on_host(&table.get(index)?)?.reshape(shape)?,
            _ => Tensor::zeros(shape, DType::F32, &Device::Cpu)?,
        };
        let after = step(row, &before)?;
        states.push(TokenStates { before, after });
    }
    Ok(states)
}

/// Writes the state at the end of each chunk to its row of `table`, if it has one.
pub fn store(scan: &Scan, table: &Tensor, states: &[TokenStates]) -> Result<()> {
    for chunk in &scan.chunks {
        if let Some(index) = chunk.to {
            let state = &states[chunk.rows.end - 1].after;
            assign(&table.narrow(0, index, 1)?, &state.to_device(table.device())?)?;
        }
    }
    Ok(())
}

/// Visits the rows from last to first. `step` maps the gradient of the state after a row to that of the state before
/// it.
pub fn walk_back(scan: &Scan, shape: &[usize], mut step: impl FnMut(usize, &Tensor) -> Result<Tensor>) -> Result<()> {
    require!(scan.has_no_cached_state());
    let mut d_states = vec![Tensor::zeros(shape, DType::F32, &Device::Cpu)?; scan.tokens()];
    for row in (0..scan.tokens()).rev() {
        let d_before = step(row, &d_states[row])?;
        if let Predecessor::Row(parent) = scan.before[row] {
            d_states[parent] = (&d_states[parent] + d_before)?;
        }
    }
    Ok(())
}

/// Returns the convolution's states, and each row's window of inputs, `[tokens, history + 1, channels]`.
fn windows(x: &Tensor, filter: &Filter, table: Option<&Tensor>, scan: &Scan) -> Result<(Vec<TokenStates>, Tensor)> {
    let ConvolutionSizes { tokens, channels, history, .. } = filter.sizes(x)?;
    let x = on_host(x)?;
    let window = |row: usize, state: &Tensor| Tensor::cat(&[state, &x.narrow(0, row, 1)?], 0);
    let states = walk(scan, table, &[history, channels], |row, state| window(row, state)?.narrow(0, 1, history))?;
    let windows = (0..tokens).map(|row| window(row, &states[row].before)).collect::<Result<Vec<_>>>()?;
    Ok((states, Tensor::stack(&windows, 0)?))
}

/// Returns the positions in a window that the taps read.
fn tap_positions(sizes: ConvolutionSizes) -> Result<Tensor> {
    Tensor::from_iter((0..sizes.taps).map(|tap| (tap * sizes.dilation) as u32), &Device::Cpu)
}

pub fn convolve(x: &Tensor, filter: &Filter, table: &Tensor, scan: &Scan) -> Result<Tensor> {
    let (states, windows) = windows(x, filter, Some(table), scan)?;
    let tapped = windows.index_select(&tap_positions(filter.sizes(x)?)?, 1)?;
    let output = tapped.broadcast_mul(&on_host(&filter.weight)?.squeeze(1)?.t()?)?.sum(1)?;
    store(scan, table, &states)?;
    like(x, &output)
}

pub fn convolve_backward(d: &Tensor, x: &Tensor, filter: &Filter, scan: &Scan, d_weight: Gradient) -> Result<Tensor> {
    let sizes @ ConvolutionSizes { tokens, channels, history, .. } = filter.sizes(x)?;
    let d = on_host(d)?.unsqueeze(1)?;
    let positions = tap_positions(sizes)?;
    let (_, windows) = windows(x, filter, None, scan)?;
    add_to(d_weight, &windows.index_select(&positions, 1)?.broadcast_mul(&d)?.sum(0)?.t()?)?;
    let d_tapped = d.broadcast_mul(&on_host(&filter.weight)?.squeeze(1)?.t()?)?;
    let d_windows = windows.zeros_like()?.index_add(&positions, &d_tapped.contiguous()?, 1)?;
    let mut d_x = Vec::with_capacity(tokens);
    walk_back(scan, &[history, channels], |row, d_state| {
        let d_window = (d_windows.get(row)? + d_state.pad_with_zeros(0, 1, 0)?)?;
        d_x.push(d_window.get(history)?);
        d_window.narrow(0, 0, history)
    })?;
    d_x.reverse();
    like(x, &Tensor::stack(&d_x, 0)?)
}

/// The delta rule's operands. Each is `[tokens, value heads, _, _]`, so that one token's part broadcasts over its
/// state.
struct DeltaOperands {
    /// The L2-normalised queries and keys.
    query: Tensor,
    key: Tensor,
    /// The norms that they were divided by.
    query_norm: Tensor,
    key_norm: Tensor,
    value: Tensor,
    /// The input of the decay gate, with its bias added.
    interval: Tensor,
    rate: Tensor,
    log_decay: Tensor,
    strength: Tensor,
}

impl DeltaOperands {
    fn new(input: &DeltaInput) -> Result<Self> {
        let heads @ DeltaHeads { key, value, key_size, .. } = input.heads;
        let tokens = input.tokens()?;
        let qkv = on_host(&input.qkv)?;
        let scalars = |x: &Tensor| on_host(x)?.reshape(((), value, 1, 1));
        let unit = |index: usize| {
            let head =
                qkv.narrow(1, index * heads.key_width(), heads.key_width())?.reshape((tokens, key, 1, key_size))?;
            let head =
                head.broadcast_as((tokens, key, value / key, key_size))?.reshape((tokens, value, key_size, 1))?;
            let length = (head.sqr()?.sum_keepdim(2)? + f64::from(UNIT_EPSILON))?.sqrt()?;
            Result::Ok((head.broadcast_div(&length)?, length))
        };
        let (query, query_norm) = unit(0)?;
        let (key, key_norm) = unit(1)?;
        let interval = scalars(&input.interval)?.broadcast_add(&scalars(&input.interval_bias)?)?;
        let rate = scalars(&input.log_rate)?.exp()?;
        Ok(Self {
            query,
            key,
            query_norm,
            key_norm,
            value: qkv.narrow(1, 2 * heads.key_width(), heads.value_width())?.reshape((tokens, value, 1, ()))?,
            log_decay: softplus(&interval)?.broadcast_mul(&rate)?.neg()?,
            strength: sigmoid(&scalars(&input.strength)?)?,
            interval,
            rate,
        })
    }

    /// Returns the decayed state, and the row's value minus what that state predicts for the row's key.
    fn error(&self, row: usize, state: &Tensor) -> Result<(Tensor, Tensor)> {
        let decayed = state.broadcast_mul(&self.log_decay.get(row)?.exp()?)?;
        let predicted = decayed.broadcast_mul(&self.key.get(row)?)?.sum_keepdim(1)?;
        Ok((decayed, (self.value.get(row)? - predicted)?))
    }

    fn states(&self, heads: DeltaHeads, table: Option<&Tensor>, scan: &Scan) -> Result<Vec<TokenStates>> {
        walk(scan, table, &[heads.value, heads.key_size, heads.value_size], |row, state| {
            let (decayed, error) = self.error(row, state)?;
            let update = error.broadcast_mul(&self.strength.get(row)?)?;
            decayed + self.key.get(row)?.broadcast_mul(&update)?
        })
    }
}

pub fn delta_rule(input: &DeltaInput, table: &Tensor, scan: &Scan) -> Result<Tensor> {
    let delta = DeltaOperands::new(input)?;
    let states = delta.states(input.heads, Some(table), scan)?;
    let mut outputs = Vec::new();
    for (row, state) in states.iter().enumerate() {
        outputs.push(state.after.broadcast_mul(&delta.query.get(row)?)?.sum(1)?);
    }
    store(scan, table, &states)?;
    like(&input.qkv, &(Tensor::stack(&outputs, 0)? * f64::from(input.heads.scale()))?)
}

pub fn delta_rule_backward(
    d: &Tensor,
    input: &DeltaInput,
    scan: &Scan,
    gradients: DeltaParameterGradients,
) -> Result<DeltaGradients> {
    let delta = DeltaOperands::new(input)?;
    let heads = input.heads;
    let tokens = input.tokens()?;
    let d = (on_host(d)?.reshape((tokens, heads.value, 1, ()))? * f64::from(heads.scale()))?;
    let states = delta.states(heads, None, scan)?;

    // Each list is filled from the last row to the first.
    let mut d_queries = Vec::new();
    let mut d_keys = Vec::new();
    let mut d_values = Vec::new();
    let mut d_log_decays = Vec::new();
    let mut d_strengths = Vec::new();
    walk_back(scan, states[0].before.dims(), |row, d_state| {
        let key = delta.key.get(row)?;
        let strength = delta.strength.get(row)?;
        let d = d.get(row)?;
        let (decayed, error) = delta.error(row, &states[row].before)?;
        let d_state = (d_state + delta.query.get(row)?.broadcast_mul(&d)?)?;
        let d_update = d_state.broadcast_mul(&key)?.sum_keepdim(1)?;
        let d_value = d_update.broadcast_mul(&strength)?;
        let d_decayed = (&d_state - key.broadcast_mul(&d_value)?)?;
        let d_key = (d_state.broadcast_mul(&error.broadcast_mul(&strength)?)? - decayed.broadcast_mul(&d_value)?)?;
        d_queries.push(states[row].after.broadcast_mul(&d)?.sum_keepdim(2)?);
        d_keys.push(d_key.sum_keepdim(2)?);
        d_values.push(d_value);
        d_log_decays.push((&d_decayed * decayed)?.sum_keepdim((1, 2))?);
        d_strengths.push((d_update * error)?.sum_keepdim(2)?);
        d_decayed.broadcast_mul(&delta.log_decay.get(row)?.exp()?)
    })?;
    let stack = |rows: Vec<Tensor>| Tensor::stack(&Vec::from_iter(rows.into_iter().rev()), 0);

    // The backward pass of the L2 normalisation. It also sums over the value heads that share a key head.
    let normalise_backward = |d: Tensor, unit: &Tensor, norm: &Tensor| {
        let projection = unit.broadcast_mul(&(&d * unit)?.sum_keepdim(2)?)?;
        let d = (d - projection)?.broadcast_div(norm)?;
        d.reshape((tokens, heads.key, (), heads.key_size))?.sum(2)?.flatten_from(1)
    };
    let d_query = normalise_backward(stack(d_queries)?, &delta.query, &delta.query_norm)?;
    let d_key = normalise_backward(stack(d_keys)?, &delta.key, &delta.key_norm)?;
    let d_qkv = Tensor::cat(&[d_query, d_key, stack(d_values)?.flatten_from(1)?], 1)?;
    let d_log_decay = stack(d_log_decays)?;
    let d_interval = (&d_log_decay * sigmoid(&delta.interval)?)?.broadcast_mul(&delta.rate)?.neg()?;
    let d_strength = ((stack(d_strengths)? * &delta.strength)? * (1.0 - &delta.strength)?)?;
    add_to(gradients.log_rate, &(d_log_decay * &delta.log_decay)?.sum(0)?)?;
    add_to(gradients.interval_bias, &d_interval.sum(0)?)?;
    Ok(DeltaGradients {
        qkv: like(&input.qkv, &d_qkv)?,
        interval: like(&input.interval, &d_interval)?,
        strength: like(&input.strength, &d_strength)?,
    })
}
