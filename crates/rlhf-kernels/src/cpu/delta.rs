//! The gated delta rule, a token at a time, so that a token has the same bits in a pack and in decoding.
//!
//! The columns of a head's state do not meet, so a task takes a *strip* of them, which stays in its L1 cache.

use candle_core::{DType, Result, Tensor};

use super::dispatch::{here, vectorized};
use super::element::{convert, with_elements};
use super::elementwise::in_type;
use super::memory::{Output, Scratch, Shared, from_rows, read, write};
use super::simd::sum;
use super::tasks::for_tasks;
use crate::recurrent::UNIT_EPSILON;
use crate::{DeltaHeads, DeltaInput, Scan};

pub const STRIP: usize = 64;
/// A row of a strip.
pub type Lanes = [f32; STRIP];

/// As many of `values` as fit, and then zeros.
#[inline(always)]
pub fn lanes(values: &[f32]) -> Lanes {
    values.first_chunk().copied().unwrap_or_else(|| std::array::from_fn(|at| values.get(at).copied().unwrap_or(0.0)))
}

#[inline(always)]
pub fn times(factor: f32, mut lanes: Lanes) -> Lanes {
    for lane in &mut lanes {
        *lane *= factor;
    }
    lanes
}

/// `keyᵀ × strip`
#[inline(always)]
pub fn recall(strip: &[Lanes], key: &[f32]) -> Lanes {
    let mut sums = [0.0; STRIP];
    for (row, key) in strip.iter().zip(key) {
        for lane in 0..STRIP {
            sums[lane] = key.mul_add(row[lane], sums[lane]);
        }
    }
    sums
}

/// `strip = decay × strip + key × updateᵀ`, and then `queryᵀ × strip`.
#[inline(always)]
pub fn step(strip: &mut [Lanes], decay: f32, (key, update): (&[f32], Lanes), query: &[f32]) -> Lanes {
    let mut sums = [0.0; STRIP];
    for (row, (key, query)) in strip.iter_mut().zip(key.iter().zip(query)) {
        let mut values = *row;
        for lane in 0..STRIP {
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

/// Of one token and value head.
#[derive(Clone, Copy)]
pub struct Gates {
    pub decay: f32,
    pub log_decay: f32,
    /// Of that, by the interval.
    pub slope: f32,
    pub strength: f32,
}

/// The input in float32, with unit queries and keys.
pub struct Operands<'a> {
    pub heads: DeltaHeads,
    qkv: &'a [f32],
    gates: Vec<Gates>,
}

#[inline(always)]
pub fn to_unit(head: &[f32]) -> f32 {
    (sum(head, |x| x * x) + UNIT_EPSILON).sqrt().recip()
}

impl Operands<'_> {
    pub fn with<T>(input: &DeltaInput, work: impl FnOnce(&Operands) -> Result<T>) -> Result<T> {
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
                    let factor = to_unit(head);
                    head.iter_mut().for_each(|x| *x *= factor);
                }
            }
        ))?;
        let [intervals, strengths, log_rates, biases] =
            [&input.interval, &input.strength, &input.log_rate, &input.interval_bias]
                .map(|x| in_type(x, DType::F32)?.flatten_all()?.to_vec1::<f32>());
        let intervals = intervals?;
        let strengths = strengths?;
        let log_rates = log_rates?;
        let biases = biases?;
        let gates = |at: usize| {
            let interval = intervals[at] + biases[at % heads.value];
            let rate = log_rates[at % heads.value].exp();
            let log_decay = -rate * (interval.max(0.0) + (-interval.abs()).exp().ln_1p());
            Gates {
                decay: log_decay.exp(),
                log_decay,
                slope: -rate * sigmoid(interval),
                strength: sigmoid(strengths[at]),
            }
        };
        let qkv = read::<f32>(&qkv)?;
        work(&Operands { heads, qkv: &qkv, gates: (0..intervals.len()).map(gates).collect() })
    }

    /// The query, key and value of a value head.
    #[inline(always)]
    pub fn at(&self, row: usize, head: usize) -> ([&[f32]; 3], Gates) {
        let heads @ DeltaHeads { key_size, value_size, .. } = self.heads;
        let all = &self.qkv[row * self.heads.width()..];
        let query = head / (heads.value / heads.key) * key_size;
        let value = 2 * heads.key_width() + head * value_size;
        let parts =
            [&all[query..][..key_size], &all[heads.key_width() + query..][..key_size], &all[value..][..value_size]];
        (parts, self.gates[row * heads.value + head])
    }

    /// Fills in the `states`, which are as [`Scan::check`] has them. For each token and value head, `keep` chooses
    /// between the output and the value less what the state recalled.
    pub fn run(&self, scan: &Scan, states: &mut [f32], keep: fn([Lanes; 2]) -> Lanes) -> Result<Tensor> {
        let heads @ DeltaHeads { key_size, value_size, .. } = self.heads;
        crate::require!(states.len() >= scan.states() * heads.state_width());
        let mut output = Output::<f32>::new((scan.tokens(), heads.value_width()));
        let strips = value_size.div_ceil(STRIP);
        let results = output.shared();
        let states = Shared(states.as_mut_ptr());
        let scale = heads.scale();
        for level in &scan.levels {
            for_tasks(level.len() * heads.value, |task| {
                let runs = &scan.runs[level[task / heads.value].clone()];
                let head = task % heads.value;
                let mut scratch = Scratch::take();
                let strip = scratch.floats(key_size * STRIP).as_chunks_mut().0;
                let mut work = |first: usize| {
                    let width = STRIP.min(value_size - first);
                    let stored = |state: usize, row: usize| {
                        let start = state * heads.state_width() + (head * key_size + row) * value_size + first;
                        std::ptr::slice_from_raw_parts_mut(states.at(start), width)
                    };
                    vectorized(
                        here!(),
                        #[inline(always)]
                        || {
                            for (at, row) in strip.iter_mut().enumerate() {
                                // SAFETY: it is within the table, and no other task of this level writes this state.
                                *row = runs[0].from.map_or([0.0; STRIP], |from| lanes(unsafe { &*stored(from, at) }));
                            }
                            for run in runs {
                                for row in run.rows.clone() {
                                    let ([query, key, value], gates) = self.at(row, head);
                                    let mut error = lanes(&value[first..]);
                                    let recalled = recall(strip, key);
                                    (0..STRIP).for_each(|lane| error[lane] -= gates.decay * recalled[lane]);
                                    let output = step(strip, gates.decay, (key, times(gates.strength, error)), query);
                                    let kept = keep([times(scale, output), error]);
                                    let start = head * value_size + first;
                                    let place = results.at(row * heads.value_width() + start);
                                    // SAFETY: these columns of this row are this task's alone.
                                    unsafe { place.copy_from_nonoverlapping(kept.as_ptr(), width) };
                                }
                                let Some(to) = run.to else { continue };
                                for (at, row) in strip.iter().enumerate() {
                                    // SAFETY: it is within the table, and only this run ends in this state.
                                    convert(row, unsafe { &mut *stored(to, at) });
                                }
                            }
                        },
                    );
                };
                (0..strips).for_each(|at| work(at * STRIP));
            });
        }
        // SAFETY: the branches cover every row, and the strips every column.
        unsafe { output.finish() }
    }
}

pub fn forward(input: &DeltaInput, states: &Tensor, scan: &Scan) -> Result<Tensor> {
    scan.check(input.tokens()?, states, input.heads.state_width())?;
    let mut output = input.qkv.clone();
    Operands::with(input, |operands| {
        write(states, |states| operands.run(scan, states, |[output, _]| output).map(|made| output = made))
    })?;
    in_type(&output, input.qkv.dtype())
}
