//! The gated delta rule (Gated DeltaNet) in its recurrent form. It processes one token at a time, so a token has the
//! same bits in a packed batch and in decoding.
//!
//! The columns of a head's `[key size, value size]` state are independent. So the kernel works on one *strip* of
//! columns at a time, which stays in the L1 cache.

use candle_core::{DType, Result, Tensor};

use super::dispatch::{here, vectorized};
use super::element::{convert, with_elements};
use super::elementwise::cast;
use super::memory::{Scratch, SharedPtr, UninitTensor, from_rows, read, write};
use super::simd::sum;
use super::tasks::run_tasks;
use crate::recurrent::UNIT_EPSILON;
use crate::{DeltaHeads, DeltaInput, Scan};

/// The number of columns in a strip.
pub const STRIP_WIDTH: usize = 64;
/// One row of a strip.
pub type StripRow = [f32; STRIP_WIDTH];

/// Loads the start of `values` as a row, and pads it with zeros if `values` is shorter.
#[inline(always)]
pub fn load_row(values: &[f32]) -> StripRow {
    match values.first_chunk() {
        Some(row) => *row,
        None => std::array::from_fn(|lane| values.get(lane).copied().unwrap_or(0.0)),
    }
}

#[inline(always)]
pub fn scaled(factor: f32, mut row: StripRow) -> StripRow {
    for value in &mut row {
        *value *= factor;
    }
    row
}

/// Returns `keyᵀ × strip`.
#[inline(always)]
pub fn read_state(strip: &[StripRow], key: &[f32]) -> StripRow {
    let mut sums = [0.0; STRIP_WIDTH];
    for (row, key) in strip.iter().zip(key) {
        for lane in 0..STRIP_WIDTH {
            sums[lane] = key.mul_add(row[lane], sums[lane]);
        }
    }
    sums
}

/// Sets `strip = decay × strip + key × updateᵀ`, and returns `queryᵀ × strip` for the new strip.
#[inline(always)]
pub fn step(strip: &mut [StripRow], decay: f32, key: &[f32], update: StripRow, query: &[f32]) -> StripRow {
    let mut sums = [0.0; STRIP_WIDTH];
    for (row, (key, query)) in strip.iter_mut().zip(key.iter().zip(query)) {
        let mut values = *row;
        for lane in 0..STRIP_WIDTH {
            values[lane] = key.mul_add(update[lane], decay * values[lane]);
            sums[lane] = query.mul_add(values[lane], sums[lane]);
        }
        *row = values;
    }
    sums
}

pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

pub fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

/// The gates of one token and one value head.
#[derive(Clone, Copy)]
pub struct Gates {
    /// The factor by which the state decays: α in the Gated DeltaNet paper.
    pub decay: f32,
    pub log_decay: f32,
    /// The derivative of `log_decay` with respect to the interval.
    pub slope: f32,
    /// The strength of the update: β in the paper.
    pub strength: f32,
}

/// The input of one token and one value head.
pub struct TokenInput<'a> {
    pub query: &'a [f32],
    pub key: &'a [f32],
    pub value: &'a [f32],
    pub gates: Gates,
}

/// What [`DeltaOperands::run`] returns for each token and value head.
#[derive(Clone, Copy)]
pub enum Emit {
    Output,
    /// The value minus the state's prediction of it, which the backward pass needs.
    Error,
}

/// The input in float32, with L2-normalised queries and keys.
pub struct DeltaOperands<'a> {
    pub heads: DeltaHeads,
    qkv: &'a [f32],
    gates: Vec<Gates>,
}

/// Returns the factor that L2-normalises a query or a key.
#[inline(always)]
pub fn inverse_norm(head: &[f32]) -> f32 {
    (sum(head, |x| x * x) + UNIT_EPSILON).sqrt().recip()
}

impl DeltaOperands<'_> {
    /// Prepares the operands from `input`, and calls `work` with them.
    pub fn with<T>(input: &DeltaInput, work: impl FnOnce(&DeltaOperands) -> Result<T>) -> Result<T> {
        let heads = input.heads;
        let tokens = input.tokens()?;
        crate::require!(input.qkv.is_contiguous());
        let qkv = with_elements!(input.qkv, |raw| from_rows::<f32>(
            here!(),
            (tokens, heads.width()),
            heads.width(),
            #[inline(always)]
            |token, row| {
                convert(&raw[token * heads.width()..], row);
                for head in row[..2 * heads.key_width()].chunks_mut(heads.key_size) {
                    let factor = inverse_norm(head);
                    for x in head {
                        *x *= factor;
                    }
                }
            }
        ))?;
        let to_floats = |x: &Tensor| cast(x, DType::F32)?.flatten_all()?.to_vec1::<f32>();
        let intervals = to_floats(&input.interval)?;
        let strengths = to_floats(&input.strength)?;
        let log_rates = to_floats(&input.log_rate)?;
        let biases = to_floats(&input.interval_bias)?;
        let gates = |index: usize| {
            let interval = intervals[index] + biases[index % heads.value];
            let rate = log_rates[index % heads.value].exp();
            let log_decay = -rate * softplus(interval);
            Gates {
                decay: log_decay.exp(),
                log_decay,
                slope: -rate * sigmoid(interval),
                strength: sigmoid(strengths[index]),
            }
        };
        let qkv = read::<f32>(&qkv)?;
        work(&DeltaOperands { heads, qkv: &qkv, gates: (0..intervals.len()).map(gates).collect() })
    }

    /// Returns the input of the token in `row`, for the value head `head`.
    #[inline(always)]
    pub fn at(&self, row: usize, head: usize) -> TokenInput<'_> {
        let heads @ DeltaHeads { key_size, value_size, .. } = self.heads;
        let qkv = &self.qkv[row * self.heads.width()..];
        let query_start = head / (heads.value / heads.key) * key_size;
        let value_start = 2 * heads.key_width() + head * value_size;
        TokenInput {
            query: &qkv[query_start..][..key_size],
            key: &qkv[heads.key_width() + query_start..][..key_size],
            value: &qkv[value_start..][..value_size],
            gates: self.gates[row * heads.value + head],
        }
    }

    /// Runs the recurrence, reading and writing the scan's table of `states`. Returns what `emit` selects, as float32
    /// `[tokens, value heads × value size]`.
    pub fn run(&self, scan: &Scan, states: &mut [f32], emit: Emit) -> Result<Tensor> {
        let heads @ DeltaHeads { key_size, value_size, .. } = self.heads;
        crate::require!(states.len() >= scan.states() * heads.state_width());
        let mut output = UninitTensor::<f32>::new((scan.tokens(), heads.value_width()));
        let strips = value_size.div_ceil(STRIP_WIDTH);
        let results = output.shared();
        let states = SharedPtr(states.as_mut_ptr());
        let scale = heads.scale();
        for level in &scan.levels {
            run_tasks(level.len() * heads.value, |task| {
                let runs = &scan.chunks[level[task / heads.value].clone()];
                let head = task % heads.value;
                let mut scratch = Scratch::take();
                let strip = scratch.floats(key_size * STRIP_WIDTH).as_chunks_mut().0;
                let mut run_strip = |first: usize| {
                    let width = STRIP_WIDTH.min(value_size - first);
                    let stored = |state: usize, row: usize| {
                        let start = state * heads.state_width() + (head * key_size + row) * value_size + first;
                        std::ptr::slice_from_raw_parts_mut(states.at(start), width)
                    };
                    vectorized(
                        here!(),
                        #[inline(always)]
                        || {
                            for (index, row) in strip.iter_mut().enumerate() {
                                // SAFETY: the row is within the table, and no other task of this level writes this
                                // state.
                                *row = runs[0]
                                    .from
                                    .map_or([0.0; STRIP_WIDTH], |from| load_row(unsafe { &*stored(from, index) }));
                            }
                            for run in runs {
                                for row in run.rows.clone() {
                                    let TokenInput { query, key, value, gates } = self.at(row, head);
                                    let mut error = load_row(&value[first..]);
                                    let predicted = read_state(strip, key);
                                    for lane in 0..STRIP_WIDTH {
                                        error[lane] -= gates.decay * predicted[lane];
                                    }
                                    let output = step(strip, gates.decay, key, scaled(gates.strength, error), query);
                                    let result = match emit {
                                        Emit::Output => scaled(scale, output),
                                        Emit::Error => error,
                                    };
                                    let start = head * value_size + first;
                                    let address = results.at(row * heads.value_width() + start);
                                    // SAFETY: only this task writes these columns of this row.
                                    unsafe { address.copy_from_nonoverlapping(result.as_ptr(), width) };
                                }
                                let Some(to) = run.to else { continue };
                                for (index, row) in strip.iter().enumerate() {
                                    // SAFETY: the row is within the table, and only this run ends in this state.
                                    convert(row, unsafe { &mut *stored(to, index) });
                                }
                            }
                        },
                    );
                };
                for index in 0..strips {
                    run_strip(index * STRIP_WIDTH);
                }
            });
        }
        // SAFETY: the scan's branches cover every row, and the strips cover every column.
        unsafe { output.finish() }
    }
}

pub fn forward(input: &DeltaInput, states: &Tensor, scan: &Scan) -> Result<Tensor> {
    scan.check(input.tokens()?, states, input.heads.state_width())?;
    let mut output = input.qkv.clone();
    DeltaOperands::with(input, |operands| {
        write(states, |states| {
            output = operands.run(scan, states, Emit::Output)?;
            Ok(())
        })
    })?;
    cast(&output, input.qkv.dtype())
}
