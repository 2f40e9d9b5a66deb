//! The backward pass of the selective scan, in the chunked form of the Mamba-2 paper (state space duality).
//!
//! First each head walks the prefix tree, to recompute the state before each chunk and to find the gradient of the
//! state after it. The chunks are then independent, and `chunk.rs` computes their gradients.

use std::ops::Range;

use candle_core::{DType, Result, Tensor};
use rayon::prelude::*;

use super::chunk::GroupBackward;
use super::matrices::{add_product, gather};
use super::{Gates, Operands};
use crate::cpu::dispatch::{here, vectorized};
use crate::cpu::element::{Element, Precision, with_precision};
use crate::cpu::elementwise::{add_to, cast, scatter_add};
use crate::cpu::memory::{Scratch, SharedPtr, UninitTensor, read};
use crate::cpu::tasks::run_tasks;
use crate::cpu::tile::Matrix;
use crate::layout::scan::MAX_CHUNK_ROWS;
use crate::{MambaGradients, MambaHeads, MambaInput, MambaParameterGradients, Scan};

/// One value for each token of a chunk, and zeros past its end.
pub type PerToken = [f32; MAX_CHUNK_ROWS];

/// Multiplies two decays. A negligible result becomes 0, which keeps slow subnormal numbers out of later products.
#[inline(always)]
pub fn compound(first: f32, second: f32) -> f32 {
    const NEGLIGIBLE: f32 = 1e-18;
    let decay = first * second;
    if decay < NEGLIGIBLE { 0.0 } else { decay }
}

/// What one head needs to backpropagate through one chunk. The states are transposed, to `[size, state size]`.
pub struct HeadChunk {
    pub gates: Vec<Gates>,
    /// The decay from the state before the chunk to each token's output.
    pub from_start: PerToken,
    /// The decay from each token's update to the state after the chunk.
    pub to_end: PerToken,
    /// The state before the chunk, or `None` if it is zero.
    pub state: Option<Vec<f32>>,
    /// The gradient of the state after the chunk, or `None` if it is zero.
    pub d_state: Option<Vec<f32>>,
}

impl HeadChunk {
    fn new(gates: Vec<Gates>) -> Self {
        let mut from_start = [0.0; MAX_CHUNK_ROWS];
        let mut decay = 1.0;
        for (token, gates) in gates.iter().enumerate() {
            decay = compound(decay, gates.decay);
            from_start[token] = decay;
        }
        let mut to_end = [0.0; MAX_CHUNK_ROWS];
        let mut decay = 1.0;
        for (token, gates) in gates.iter().enumerate().rev() {
            to_end[token] = decay;
            decay = compound(decay, gates.decay);
        }
        Self { gates, from_start, to_end, state: None, d_state: None }
    }

    /// Returns the decay over the whole chunk.
    pub fn decay(&self) -> f32 {
        self.from_start[self.gates.len() - 1]
    }

    /// Returns the factor of each token's `B xᵀ` in the state after the chunk.
    pub fn update_weights(&self) -> PerToken {
        std::array::from_fn(|token| self.gates.get(token).map_or(0.0, |gates| gates.step_size * self.to_end[token]))
    }
}

/// Returns `decay × state + (factors × left)ᵀ × right`, which carries a state or its gradient across a chunk.
fn carry<T: Element>(
    state: Option<&[f32]>,
    decay: f32,
    factors: &PerToken,
    left: Matrix<T>,
    right: Matrix<T>,
) -> Vec<f32> {
    let [mut left_scratch, mut right_scratch] = Scratch::take_several();
    vectorized(
        here!(),
        #[inline(always)]
        || {
            let mut carried = vec![0.0; left.columns * right.columns];
            for (carried, value) in carried.iter_mut().zip(state.unwrap_or_default()) {
                *carried = decay * value;
            }
            let left = gather(left, Some(&factors[..]), &mut left_scratch);
            add_product(&mut carried, left.transposed(), gather(right, None, &mut right_scratch));
            carried
        },
    )
}

pub struct Backward<'a, T> {
    pub(super) operands: Operands<'a, T>,
    /// The output's gradient, `[tokens, heads × size]`.
    d: &'a [T],
    /// `[tokens, heads.width()]`
    pub d_xbc: SharedPtr<T>,
    /// `[tokens, heads]` each: the gradient of the interval, and each token's terms of those of `log_rate` and `skip`.
    pub d_gates: [SharedPtr; 3],
}

impl<T: Precision> Backward<'_, T> {
    fn xbc(&self, rows: &Range<usize>, start: usize, columns: usize) -> Matrix<'_, T> {
        let width = self.operands.heads.width();
        Matrix::row_major(&self.operands.xbc[rows.start * width + start..], rows.len(), columns, width)
    }

    pub fn x(&self, rows: &Range<usize>, head: usize) -> Matrix<'_, T> {
        let size = self.operands.heads.size;
        self.xbc(rows, head * size, size)
    }

    pub fn b_and_c(&self, rows: &Range<usize>, group: usize) -> [Matrix<'_, T>; 2] {
        let heads = self.operands.heads;
        heads.group_columns(group).map(|start| self.xbc(rows, start, heads.state_size))
    }

    pub fn d_output(&self, rows: &Range<usize>, head: usize) -> Matrix<'_, T> {
        let heads @ MambaHeads { size, .. } = self.operands.heads;
        let width = heads.inner_width();
        Matrix::row_major(&self.d[rows.start * width + head * size..], rows.len(), size, width)
    }

    /// Walks the tree for one head, down for the states and up for their gradients.
    fn walk(&self, scan: &Scan, head: usize) -> Vec<HeadChunk> {
        let group = head / self.operands.heads.heads_per_group();
        let gates = |rows: &Range<usize>| rows.clone().map(|row| self.operands.gates(row, head)).collect();
        let mut chunks = Vec::from_iter(scan.chunks.iter().map(|chunk| HeadChunk::new(gates(&chunk.rows))));
        for (index, chunk) in scan.chunks.iter().enumerate() {
            let Some((&first_child, others)) = chunk.children.split_first() else { continue };
            let own = &chunks[index];
            let [b, _] = self.b_and_c(&chunk.rows, group);
            let state = carry(own.state.as_deref(), own.decay(), &own.update_weights(), self.x(&chunk.rows, head), b);
            for &child in others {
                chunks[child].state = Some(state.clone());
            }
            chunks[first_child].state = Some(state);
        }
        for (index, chunk) in scan.chunks.iter().enumerate().rev() {
            let d_states = chunk.children.iter().map(|&child| {
                let rows = &scan.chunks[child].rows;
                let child = &chunks[child];
                let [_, c] = self.b_and_c(rows, group);
                carry(child.d_state.as_deref(), child.decay(), &child.from_start, self.d_output(rows, head), c)
            });
            chunks[index].d_state = d_states.reduce(|mut sum, d_state| {
                add_to(&mut sum, &d_state);
                sum
            });
        }
        chunks
    }
}

pub fn backward(
    d: &Tensor,
    input: &MambaInput,
    scan: &Scan,
    gradients: MambaParameterGradients,
) -> Result<MambaGradients> {
    let tokens = input.backward_tokens(d, scan)?;
    let (d_xbc, d_gates) = with_precision!(d.dtype(), |T| backward_typed::<T>(d, input, scan))?;
    for (index, gradient) in [gradients.interval_bias, gradients.log_rate, gradients.skip].into_iter().enumerate() {
        if let Some(gradient) = gradient {
            crate::require!(gradient.dtype() == DType::F32);
            scatter_add(&gradient.unsqueeze(0)?, &vec![0; tokens], &d_gates.get(index)?)?;
        }
    }
    Ok(MambaGradients { xbc: d_xbc, interval: cast(&d_gates.get(0)?, input.interval.dtype())? })
}

/// Returns the gradient of `xbc`, and [`Backward::d_gates`] as `[3, tokens, heads]`.
fn backward_typed<T: Precision>(d: &Tensor, input: &MambaInput, scan: &Scan) -> Result<(Tensor, Tensor)> {
    let sizes @ MambaHeads { heads, groups, .. } = input.heads;
    let xbc = read::<T>(&input.xbc)?;
    let d = read::<T>(d)?;
    let mut d_xbc = UninitTensor::<T>::new(input.xbc.shape());
    let mut d_gates = UninitTensor::<f32>::new((3, scan.tokens(), heads));
    let backward = Backward {
        operands: Operands::new(input, &xbc)?,
        d: &d,
        d_xbc: d_xbc.shared(),
        d_gates: std::array::from_fn(|index| SharedPtr(d_gates.shared().at(index * scan.tokens() * heads))),
    };
    // A group's states are freed as soon as its chunks are done, so only as many groups as threads hold any.
    run_tasks(groups, |group| {
        let group_heads = group * sizes.heads_per_group()..(group + 1) * sizes.heads_per_group();
        let walks: Vec<_> = group_heads.clone().into_par_iter().map(|head| backward.walk(scan, head)).collect();
        scan.chunks.par_iter().enumerate().for_each(|(index, chunk)| {
            let head_chunks = group_heads.clone().zip(walks.iter().map(|walk| &walk[index]));
            GroupBackward::run(&backward, &chunk.rows, group, head_chunks);
        });
    });
    // SAFETY: the chunks cover every row, and the groups and their heads cover every column.
    unsafe { Ok((d_xbc.finish()?, d_gates.finish()?)) }
}
