//! One linear layer for each group of rows, such as each expert's rows or each head's, computed as a grouped GEMM. It
//! may have a LoRA adapter for each group.

use std::ops::Range;

use anyhow::Result;
use candle_core::Tensor;
use rlhf_kernels::{Activation, Stack, Weight};

use crate::layers::forward::{DispatchOf, Forward};
use crate::layers::layout::BackwardContext;
use crate::layers::runtime::Runtime;
use crate::params::ParamId;

/// A parameter whose rows are divided equally among the groups, as the operand of a grouped GEMM.
#[derive(Clone)]
pub(crate) struct GroupedMatrix {
    pub id: ParamId,
    /// The number of groups on this rank, or 1 if all groups share the matrix.
    pub groups: usize,
    /// The rows of each group that are used, if not all are.
    pub rows: Option<Range<usize>>,
    /// Whether each group's rows are its outputs, as in a linear layer, and not its inputs.
    pub rows_are_outputs: bool,
}

impl GroupedMatrix {
    /// A parameter of `[groups × outputs, inputs]`.
    pub fn new(id: ParamId, groups: usize) -> Self {
        Self { id, groups, rows: None, rows_are_outputs: true }
    }

    /// Divides the parameter, or its gradient, into the groups' matrices as they are stored.
    fn stack(&self, matrix: impl Into<Weight>) -> Stack {
        let whole = Stack::new(matrix, self.groups);
        Stack { rows: self.rows.clone().unwrap_or(whole.rows.clone()), ..whole }
    }

    /// Returns each group's matrix as `[inputs, outputs]`.
    fn operand(&self, rt: Runtime) -> Stack {
        let stack = self.stack(rt.weight(self.id));
        if self.rows_are_outputs { stack.t() } else { stack }
    }

    /// Returns the first row of each of this matrix's groups, given those of all groups.
    fn own_starts(&self, starts: &[usize]) -> Vec<usize> {
        if self.groups == 1 { vec![0, starts[starts.len() - 1]] } else { starts.into() }
    }

    fn backward(
        &self,
        back: BackwardContext,
        x: &Tensor,
        d_y: &Tensor,
        d_x: Option<Tensor>,
        starts: &[usize],
    ) -> Result<Tensor> {
        let rt = back.rt;
        let starts = self.own_starts(starts);
        if let Some(d_matrix) = back.grads.get(self.id) {
            let (left, right) = if self.rows_are_outputs { (d_y, x) } else { (x, d_y) };
            rt.matmul_groups_backward(&self.stack(d_matrix), left, right, &starts)?;
        }
        rt.matmul_groups(d_x, d_y, &self.operand(rt).t(), &starts)
    }
}

/// A LoRA adapter, which adds `scale × second(first(x))` to a layer's output.
pub(crate) struct GroupedAdapter<Matrix = GroupedMatrix> {
    pub first: Matrix,
    pub second: Matrix,
    pub scale: f32,
}

pub(crate) struct GroupedLinear {
    pub weight: GroupedMatrix,
    /// `[groups × outputs]`
    pub bias: Option<ParamId>,
    pub adapter: Option<GroupedAdapter>,
}

/// The current weights of a [`GroupedLinear`]. It borrows nothing, so a decode step's operations can own it.
pub(crate) struct GroupedWeights {
    matrices: Stack,
    bias: Option<Tensor>,
    adapter: Option<GroupedAdapter<Stack>>,
}

/// Runs the operations of grouped layers, and knows which rows belong to each group.
pub(super) trait GroupedOps {
    fn matmul(&mut self, x: &Tensor, matrices: &Stack, bias: Option<&Tensor>) -> Result<Tensor>;

    fn activate(&mut self, activation: Activation, x: &Tensor, up: Option<&Tensor>) -> Result<Tensor>;

    fn add(&mut self, x: &Tensor, y: &Tensor) -> Result<()>;
}

/// Runs grouped layers as part of a forward pass. Without a `dispatch`, the groups are of equal size.
pub(super) struct PassOps<'a, F: Forward> {
    pub pass: &'a mut F,
    pub dispatch: Option<&'a DispatchOf<F>>,
}

impl<F: Forward> GroupedOps for PassOps<'_, F> {
    fn matmul(&mut self, x: &Tensor, matrices: &Stack, bias: Option<&Tensor>) -> Result<Tensor> {
        self.pass.matmul_groups(x, matrices.clone(), bias.cloned(), self.dispatch)
    }

    fn activate(&mut self, activation: Activation, x: &Tensor, up: Option<&Tensor>) -> Result<Tensor> {
        self.pass.activate(activation, x, up)
    }

    fn add(&mut self, x: &Tensor, y: &Tensor) -> Result<()> {
        self.pass.add(x, y)
    }
}

impl GroupedWeights {
    pub(super) fn forward(&self, ops: &mut impl GroupedOps, x: &Tensor) -> Result<Tensor> {
        let y = ops.matmul(x, &self.matrices, self.bias.as_ref())?;
        if let Some(GroupedAdapter { first, second, scale }) = &self.adapter {
            let low_rank = ops.matmul(x, first, None)?;
            let scaled = ops.activate(Activation::Linear(*scale), &low_rank, None)?;
            let update = ops.matmul(&scaled, second, None)?;
            ops.add(&y, &update)?;
        }
        Ok(y)
    }

    /// Returns the FLOPs of the GEMMs on this many rows.
    pub fn flops(&self, rows: usize) -> u64 {
        let adapter = self.adapter.iter().flat_map(|adapter| [&adapter.first, &adapter.second]);
        let weights: usize = adapter.chain([&self.matrices]).map(|stack| stack.dims().iter().product::<usize>()).sum();
        2 * (rows * weights) as u64
    }
}

impl GroupedLinear {
    pub fn weights(&self, rt: Runtime) -> GroupedWeights {
        let adapter = self.adapter.as_ref().map(|adapter| GroupedAdapter {
            first: adapter.first.operand(rt),
            second: adapter.second.operand(rt),
            scale: adapter.scale,
        });
        GroupedWeights { matrices: self.weight.operand(rt), bias: self.bias.map(|bias| rt.tensor(bias)), adapter }
    }

    /// Runs the layer on groups of equal size.
    pub fn forward(&self, pass: &mut impl Forward, x: &Tensor) -> Result<Tensor> {
        self.weights(pass.runtime()).forward(&mut PassOps { pass, dispatch: None }, x)
    }

    /// Works as [`Linear::backward`](crate::layers::Linear::backward) does. Group `i` has the rows from `starts[i]`.
    pub fn backward(
        &self,
        back: BackwardContext,
        x: &Tensor,
        d_y: &Tensor,
        d_x: Option<Tensor>,
        starts: &[usize],
    ) -> Result<Tensor> {
        let rt = back.rt;
        if let Some(d_bias) = self.bias.and_then(|bias| back.grads.get(bias)) {
            rt.kernels.add_groups_backward(&d_bias, d_y, starts)?;
        }
        let d_x = self.weight.backward(back, x, d_y, d_x, starts)?;
        let Some(GroupedAdapter { first, second, scale }) = &self.adapter else { return Ok(d_x) };
        let low_rank = rt.matmul_groups(None, x, &first.operand(rt), &first.own_starts(starts))?;
        let d_scaled = second.backward(back, &rt.scale(&low_rank, *scale)?, d_y, None, starts)?;
        first.backward(back, x, &rt.scale(&d_scaled, *scale)?, Some(d_x), starts)
    }
}
