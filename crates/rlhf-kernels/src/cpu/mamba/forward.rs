//! The selective scan in its recurrent form. A task takes one head along one branch of the prefix tree, so that its
//! `[state size, size]` state stays in the L1 cache.

use std::mem::MaybeUninit;
use std::ops::Range;

use candle_core::{Result, Tensor};

use super::{Gates, Operands, prefetch_elements};
use crate::cpu::dispatch::{here, vector_shape, vectorized};
use crate::cpu::element::{Precision, convert, with_precision};
use crate::cpu::memory::{Scratch, SharedPtr, UninitTensor, read, write};
use crate::cpu::tasks::run_tasks;
use crate::layout::scan::ScanChunk;
use crate::{MambaHeads, MambaInput, Scan};

/// One token's input to one head, and where its output goes.
struct Token<'a, T> {
    x: &'a [T],
    b: &'a [f32],
    c: &'a [f32],
    gates: Gates,
    out: &'a mut [MaybeUninit<T>],
}

/// Advances `WIDTH` columns of the state, from `first` on, over consecutive `tokens`. Returns the next column.
#[inline(always)]
fn advance_columns<T: Precision, const TOKENS: usize, const WIDTH: usize>(
    state: &mut [f32],
    first: usize,
    skip: f32,
    tokens: &mut [Token<T>; TOKENS],
) -> usize {
    let mut updates = [[0.0; WIDTH]; TOKENS];
    let mut sums = [[0.0; WIDTH]; TOKENS];
    let mut decays = [0.0; TOKENS];
    for (index, token) in tokens.iter().enumerate() {
        let x = &token.x[first..][..WIDTH];
        for lane in 0..WIDTH {
            updates[index][lane] = token.gates.step_size * x[lane].widen();
            sums[index][lane] = skip * x[lane].widen();
        }
        decays[index] = token.gates.decay;
    }
    for (position, row) in state.chunks_exact_mut(tokens[0].x.len()).enumerate() {
        let row: &mut [f32; WIDTH] = row[first..].first_chunk_mut().expect("a row is as long as `x`");
        let mut values = *row;
        for index in 0..TOKENS {
            let b = tokens[index].b[position];
            let c = tokens[index].c[position];
            for lane in 0..WIDTH {
                values[lane] = b.mul_add(updates[index][lane], decays[index] * values[lane]);
                sums[index][lane] = c.mul_add(values[lane], sums[index][lane]);
            }
        }
        *row = values;
    }
    for (token, sums) in tokens.iter_mut().zip(sums) {
        let mut rounded = [MaybeUninit::uninit(); WIDTH];
        for lane in 0..WIDTH {
            rounded[lane].write(T::round(sums[lane]));
        }
        token.out[first..][..WIDTH].copy_from_slice(&rounded);
    }
    first + WIDTH
}

/// Advances the state over consecutive `tokens`, and writes their outputs. Each element goes through the same
/// operations however the tokens and columns are grouped, so the grouping changes no bits.
#[inline(always)]
fn advance<T: Precision, const TOKENS: usize>(state: &mut [f32], skip: f32, mut tokens: [Token<T>; TOKENS]) {
    // Wide groups of columns hide the latency of the sums. For several tokens, they fit only in AVX-512's registers.
    let is_wide = TOKENS == 1 || vector_shape().0 == 16;
    let size = tokens[0].x.len();
    let mut first = 0;
    while first < size {
        first = match size - first {
            80 if is_wide => advance_columns::<T, TOKENS, 80>(state, first, skip, &mut tokens),
            64.. if is_wide => advance_columns::<T, TOKENS, 64>(state, first, skip, &mut tokens),
            16.. => advance_columns::<T, TOKENS, 16>(state, first, skip, &mut tokens),
            4.. => advance_columns::<T, TOKENS, 4>(state, first, skip, &mut tokens),
            _ => advance_columns::<T, TOKENS, 1>(state, first, skip, &mut tokens),
        };
    }
}

struct Forward<'a, T> {
    operands: Operands<'a, T>,
    /// The table of states.
    states: SharedPtr,
    /// `[tokens, heads × size]`
    output: SharedPtr<T>,
}

impl<T: Precision> Forward<'_, T> {
    /// Returns a head's token in `row`, whose `B` and `C` it widens into `buffer`.
    ///
    /// # Safety
    /// It must be called only once for each row and head.
    #[inline(always)]
    unsafe fn token<'a>(&'a self, row: usize, head: usize, buffer: &'a mut [f32]) -> Token<'a, T> {
        let heads @ MambaHeads { size, state_size, .. } = self.operands.heads;
        let [b_start, c_start] = heads.group_columns(head / heads.heads_per_group());
        let xbc = &self.operands.xbc[row * heads.width()..];
        let (b, c) = buffer.split_at_mut(state_size);
        convert(&xbc[b_start..], b);
        convert(&xbc[c_start..], c);
        // Rows are too far apart for the hardware's prefetcher, so this fetches the row of the next pair.
        for (start, count) in [(head * size, size), (b_start, state_size), (c_start, state_size)] {
            prefetch_elements(xbc.as_ptr().wrapping_add(2 * heads.width() + start), count);
        }
        let output = self.output.at(row * heads.inner_width() + head * size);
        prefetch_elements(output.wrapping_add(2 * heads.inner_width()), size);
        // SAFETY: these columns are within the output, and the caller guarantees that nothing else borrows them.
        let out = unsafe { std::slice::from_raw_parts_mut(output.cast(), size) };
        Token { x: &xbc[head * size..][..size], b, c, gates: self.operands.gates(row, head), out }
    }

    /// Advances one head's `state` over `rows`, and writes their outputs. It takes two tokens at a time, which halves
    /// the loads and stores of the state.
    fn run_rows(&self, rows: Range<usize>, head: usize, state: &mut [f32]) {
        let state_size = self.operands.heads.state_size;
        let skip = self.operands.skips[head];
        let mut scratch = Scratch::take();
        let (first_buffer, second_buffer) = scratch.floats(4 * state_size).split_at_mut(2 * state_size);
        vectorized(
            here!(),
            #[inline(always)]
            || {
                for row in rows.clone().step_by(2) {
                    // SAFETY: each row of a head is in one chunk of one task, and this loop visits it once.
                    let first = unsafe { self.token(row, head, first_buffer) };
                    if row + 1 < rows.end {
                        // SAFETY: as for the first token.
                        let second = unsafe { self.token(row + 1, head, second_buffer) };
                        advance(state, skip, [first, second]);
                    } else {
                        advance(state, skip, [first]);
                    }
                }
            },
        );
    }

    fn run_branch(&self, chunks: &[ScanChunk], head: usize) {
        let heads = self.operands.heads;
        let floats = heads.state_size * heads.size;
        let stored = |state: usize| {
            std::ptr::slice_from_raw_parts_mut(self.states.at((state * heads.heads + head) * floats), floats)
        };
        // A decode step is bound by memory bandwidth, so it updates the state in place.
        if let [ScanChunk { rows, from: Some(from), to: Some(to), .. }] = chunks
            && from == to
        {
            // SAFETY: the state is within the table, and each row of a decode step has its own.
            return self.run_rows(rows.clone(), head, unsafe { &mut *stored(*to) });
        }
        let mut scratch = Scratch::take();
        let state = scratch.floats(floats);
        match chunks[0].from {
            // SAFETY: the state is within the table, and no task of this level writes it.
            Some(from) => state.copy_from_slice(unsafe { &*stored(from) }),
            None => state.fill(0.0),
        }
        for chunk in chunks {
            self.run_rows(chunk.rows.clone(), head, state);
            if let Some(to) = chunk.to {
                // SAFETY: the state is within the table, and only this chunk ends in it.
                unsafe { &mut *stored(to) }.copy_from_slice(state);
            }
        }
    }
}

pub fn forward(input: &MambaInput, states: &Tensor, scan: &Scan) -> Result<Tensor> {
    scan.check(input.tokens()?, states, input.heads.state_width())?;
    with_precision!(input.xbc.dtype(), |T| forward_typed::<T>(input, states, scan))
}

fn forward_typed<T: Precision>(input: &MambaInput, states: &Tensor, scan: &Scan) -> Result<Tensor> {
    let heads = input.heads.heads;
    let xbc = read::<T>(&input.xbc)?;
    let operands = Operands::new(input, &xbc)?;
    let mut output = UninitTensor::<T>::new((scan.tokens(), input.heads.inner_width()));
    write::<f32>(states, |states| {
        let forward = Forward { operands, states: SharedPtr(states.as_mut_ptr()), output: output.shared() };
        for level in &scan.levels {
            run_tasks(level.len() * heads, |task| {
                forward.run_branch(&scan.chunks[level[task / heads].clone()], task % heads);
            });
        }
        Ok(())
    })?;
    // SAFETY: the scan's branches cover every row, and the heads cover every column.
    unsafe { output.finish() }
}
