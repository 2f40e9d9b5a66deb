//! The convolution and the delta rule, a token at a time, with every state kept. They run on the host, since a launch
//! for each operation on each token would take longer.

use candle_core::{DType, Device, Result, Tensor};

use super::{assign, sigmoid, wide};
use crate::recurrent::{UNIT_EPSILON, convolved_sizes};
use crate::{Before, DeltaHeads, DeltaInput, Gradient, Scan, require, to_host};

fn on_host(x: &Tensor) -> Result<Tensor> {
    to_host(&wide(x)?)
}

fn like(model: &Tensor, values: &Tensor) -> Result<Tensor> {
    values.reshape((model.dim(0)?, ()))?.to_device(model.device())?.to_dtype(model.dtype())
}

fn add_to(sum: Gradient, term: &Tensor) -> Result<()> {
    sum.map_or(Ok(()), |sum| assign(sum, &(sum + term.reshape(sum.shape())?.to_device(sum.device())?)?))
}

/// The state before each row and after it. `step` leads from one to the other.
fn walk(
    scan: &Scan,
    (table, shape): (Option<&Tensor>, &[usize]),
    step: impl Fn(usize, &Tensor) -> Result<Tensor>,
) -> Result<Vec<[Tensor; 2]>> {
    let mut states = Vec::<[Tensor; 2]>::new();
    for (row, before) in scan.before.iter().enumerate() {
        let state = match (*before, table) {
            (Before::Row(parent), _) => states[parent][1].clone(),
            (Before::State(at), Some(table)) => on_host(&table.get(at)?)?.reshape(shape)?,
            _ => Tensor::zeros(shape, DType::F32, &Device::Cpu)?,
        };
        states.push([state.clone(), step(row, &state)?]);
    }
    Ok(states)
}

fn store(scan: &Scan, table: &Tensor, states: &[[Tensor; 2]]) -> Result<()> {
    let mut ends = scan.runs.iter().filter_map(|run| Some((run.to?, &states[run.rows.end - 1][1])));
    ends.try_for_each(|(to, state)| assign(&table.narrow(0, to, 1)?, &state.to_device(table.device())?))
}

/// From the last row to the first. `step` leads from the gradient of the state after a row to that before it.
fn walk_back(scan: &Scan, shape: &[usize], mut step: impl FnMut(usize, &Tensor) -> Result<Tensor>) -> Result<()> {
    require!(scan.is_whole());
    let mut d_states = vec![Tensor::zeros(shape, DType::F32, &Device::Cpu)?; scan.tokens()];
    for row in (0..scan.tokens()).rev() {
        let d_before = step(row, &d_states[row])?;
        if let Before::Row(parent) = scan.before[row] {
            d_states[parent] = (&d_states[parent] + d_before)?;
        }
    }
    Ok(())
}

/// The convolution's states, and each row's inputs as `[tokens, taps, channels]`.
fn windows(x: &Tensor, weight: &Tensor, table: Option<&Tensor>, scan: &Scan) -> Result<(Vec<[Tensor; 2]>, Tensor)> {
    let [tokens, channels, taps] = convolved_sizes(x, weight)?;
    let x = on_host(x)?;
    let window = |row: usize, state: &Tensor| Tensor::cat(&[state, &x.narrow(0, row, 1)?], 0);
    let states = walk(scan, (table, &[taps - 1, channels]), |row, state| window(row, state)?.narrow(0, 1, taps - 1))?;
    let windows = (0..tokens).map(|row| window(row, &states[row][0])).collect::<Result<Vec<_>>>()?;
    Ok((states, Tensor::stack(&windows, 0)?))
}

pub fn convolve(x: &Tensor, weight: &Tensor, table: &Tensor, scan: &Scan) -> Result<Tensor> {
    let (states, windows) = windows(x, weight, Some(table), scan)?;
    let output = windows.broadcast_mul(&on_host(weight)?.squeeze(1)?.t()?)?.sum(1)?;
    store(scan, table, &states).and_then(|()| like(x, &output))
}

pub fn convolve_backward(d: &Tensor, x: &Tensor, weight: &Tensor, scan: &Scan, d_weight: Gradient) -> Result<Tensor> {
    let [tokens, channels, taps] = convolved_sizes(x, weight)?;
    let d = on_host(d)?.unsqueeze(1)?;
    add_to(d_weight, &windows(x, weight, None, scan)?.1.broadcast_mul(&d)?.sum(0)?.t()?)?;
    let d_windows = d.broadcast_mul(&on_host(weight)?.squeeze(1)?.t()?)?;
    let mut d_x = Vec::with_capacity(tokens);
    walk_back(scan, &[taps - 1, channels], |row, d_state| {
        let d_window = (d_windows.get(row)? + d_state.pad_with_zeros(0, 1, 0)?)?;
        d_x.push(d_window.get(taps - 1)?);
        d_window.narrow(0, 0, taps - 1)
    })?;
    d_x.reverse();
    like(x, &Tensor::stack(&d_x, 0)?)
}

/// The delta rule's operands, each `[tokens, value heads, _, _]` so that it broadcasts over a token's state.
struct Delta {
    /// The unit queries and keys, and what they were divided by.
    units: [Tensor; 2],
    lengths: [Tensor; 2],
    value: Tensor,
    /// With its bias.
    interval: Tensor,
    rate: Tensor,
    log_decay: Tensor,
    strength: Tensor,
}

impl Delta {
    fn new(input: &DeltaInput) -> Result<Self> {
        let heads @ DeltaHeads { key, value, key_size, .. } = input.heads;
        let tokens = input.tokens()?;
        let qkv = on_host(&input.qkv)?;
        let scalars = |x: &Tensor| on_host(x)?.reshape(((), value, 1, 1));
        let unit = |at: usize| {
            let own = qkv.narrow(1, at * heads.key_width(), heads.key_width())?.reshape((tokens, key, 1, key_size))?;
            let own = own.broadcast_as((tokens, key, value / key, key_size))?.reshape((tokens, value, key_size, 1))?;
            let length = (own.sqr()?.sum_keepdim(2)? + f64::from(UNIT_EPSILON))?.sqrt()?;
            Result::Ok((own.broadcast_div(&length)?, length))
        };
        let (query, query_length) = unit(0)?;
        let (key, key_length) = unit(1)?;
        let interval = scalars(&input.interval)?.broadcast_add(&scalars(&input.interval_bias)?)?;
        let exact = interval.to_dtype(DType::F64)?;
        let softplus = wide(&(exact.relu()? + (exact.abs()?.neg()?.exp()? + 1.0)?.log()?)?)?;
        let rate = scalars(&input.log_rate)?.exp()?;
        Ok(Self {
            units: [query, key],
            lengths: [query_length, key_length],
            value: qkv.narrow(1, 2 * heads.key_width(), heads.value_width())?.reshape((tokens, value, 1, ()))?,
            log_decay: softplus.broadcast_mul(&rate)?.neg()?,
            strength: sigmoid(&scalars(&input.strength)?)?,
            interval,
            rate,
        })
    }

    /// The decayed state, and how far what that recalls is from the value.
    fn error(&self, row: usize, state: &Tensor) -> Result<(Tensor, Tensor)> {
        let decayed = state.broadcast_mul(&self.log_decay.get(row)?.exp()?)?;
        let recalled = decayed.broadcast_mul(&self.units[1].get(row)?)?.sum_keepdim(1)?;
        Ok((decayed, (self.value.get(row)? - recalled)?))
    }

    fn states(&self, heads: DeltaHeads, table: Option<&Tensor>, scan: &Scan) -> Result<Vec<[Tensor; 2]>> {
        walk(scan, (table, &[heads.value, heads.key_size, heads.value_size]), |row, state| {
            let (decayed, error) = self.error(row, state)?;
            decayed + self.units[1].get(row)?.broadcast_mul(&error.broadcast_mul(&self.strength.get(row)?)?)?
        })
    }
}

pub fn delta_rule(input: &DeltaInput, table: &Tensor, scan: &Scan) -> Result<Tensor> {
    let delta = Delta::new(input)?;
    let states = delta.states(input.heads, Some(table), scan)?;
    let output = |(row, [_, state]): (usize, &[Tensor; 2])| state.broadcast_mul(&delta.units[0].get(row)?)?.sum(1);
    let output = Tensor::stack(&states.iter().enumerate().map(output).collect::<Result<Vec<_>>>()?, 0)?;
    store(scan, table, &states)?;
    like(&input.qkv, &(output * f64::from(input.heads.scale()))?)
}

pub fn delta_rule_backward(
    d: &Tensor,
    input: &DeltaInput,
    scan: &Scan,
    [d_log_rate, d_bias]: [Gradient; 2],
) -> Result<[Tensor; 3]> {
    let delta = Delta::new(input)?;
    let heads = input.heads;
    let tokens = input.tokens()?;
    let d = (on_host(d)?.reshape((tokens, heads.value, 1, ()))? * f64::from(heads.scale()))?;
    let states = delta.states(heads, None, scan)?;
    let mut terms = Vec::new();
    walk_back(scan, states[0][0].dims(), |row, d_state| {
        let [query, key, strength, d] = [&delta.units[0], &delta.units[1], &delta.strength, &d].map(|x| x.get(row));
        let key = key?;
        let strength = strength?;
        let d = d?;
        let (decayed, error) = delta.error(row, &states[row][0])?;
        let d_state = (d_state + query?.broadcast_mul(&d)?)?;
        let d_update = d_state.broadcast_mul(&key)?.sum_keepdim(1)?;
        let d_value = d_update.broadcast_mul(&strength)?;
        let d_decayed = (&d_state - key.broadcast_mul(&d_value)?)?;
        let d_key = (d_state.broadcast_mul(&error.broadcast_mul(&strength)?)? - decayed.broadcast_mul(&d_value)?)?;
        terms.push([
            states[row][1].broadcast_mul(&d)?.sum_keepdim(2)?,
            d_key.sum_keepdim(2)?,
            d_value,
            (&d_decayed * decayed)?.sum_keepdim((1, 2))?,
            (d_update * error)?.sum_keepdim(2)?,
        ]);
        d_decayed.broadcast_mul(&delta.log_decay.get(row)?.exp()?)
    })?;
    let column = |at: usize| Tensor::stack(&terms.iter().rev().map(|row| &row[at]).collect::<Vec<_>>(), 0);
    let before_unit = |at: usize| {
        let d = column(at)?;
        let unit = &delta.units[at];
        let d = (&d - unit.broadcast_mul(&(&d * unit)?.sum_keepdim(2)?)?)?.broadcast_div(&delta.lengths[at])?;
        d.reshape((tokens, heads.key, (), heads.key_size))?.sum(2)?.flatten_from(1)
    };
    let d_qkv = Tensor::cat(&[before_unit(0)?, before_unit(1)?, column(2)?.flatten_from(1)?], 1)?;
    let d_interval = (column(3)? * sigmoid(&delta.interval)?)?.broadcast_mul(&delta.rate)?.neg()?;
    let d_strength = ((column(4)? * &delta.strength)? * (1.0 - &delta.strength)?)?;
    add_to(d_log_rate, &(column(3)? * &delta.log_decay)?.sum(0)?)?;
    add_to(d_bias, &d_interval.sum(0)?)?;
    Ok([like(&input.qkv, &d_qkv)?, like(&input.interval, &d_interval)?, like(&input.strength, &d_strength)?])
}
