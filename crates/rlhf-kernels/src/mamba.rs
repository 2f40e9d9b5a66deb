//! The arguments of Mamba-2's selective scan.

use candle_core::{DType, Result, Tensor};

use crate::{Gradient, Scan, require};

/// The numbers and sizes of a Mamba-2 layer's heads.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MambaHeads {
    pub heads: usize,
    pub size: usize,
    /// The number of pairs of `B` and `C`. It divides `heads`, and consecutive heads share a pair.
    pub groups: usize,
    pub state_size: usize,
}

impl MambaHeads {
    /// Returns the width of `x`, and of the output.
    pub fn inner_width(self) -> usize {
        self.heads * self.size
    }

    /// Returns the width of `x`, `B` and `C` together.
    pub fn width(self) -> usize {
        self.inner_width() + 2 * self.groups * self.state_size
    }

    /// Returns the number of floats in one sequence's state, which is `[heads, state size, size]`.
    pub fn state_width(self) -> usize {
        self.inner_width() * self.state_size
    }

    pub(crate) fn heads_per_group(self) -> usize {
        self.heads / self.groups
    }

    /// Returns the columns of `xbc` at which a group's `B` and `C` start.
    pub(crate) fn group_columns(self, group: usize) -> [usize; 2] {
        [group, self.groups + group].map(|index| self.inner_width() + index * self.state_size)
    }
}

/// The input of the selective scan. For each head:
///
/// ```text
/// Δ = clamp(softplus(interval + interval_bias), interval_limits)
/// S = exp(-exp(log_rate) × Δ) × S + Δ × B xᵀ
/// output = Cᵀ S + skip × x
/// ```
#[derive(Clone)]
pub struct MambaInput {
    pub heads: MambaHeads,
    /// `[tokens, heads.width()]`: `x`, then `B`, then `C`.
    pub xbc: Tensor,
    /// `[tokens, heads]`: transformers' `dt`.
    pub interval: Tensor,
    /// float32 `[heads]`: transformers' `A_log`.
    pub log_rate: Tensor,
    /// float32 `[heads]`: transformers' `dt_bias`.
    pub interval_bias: Tensor,
    /// float32 `[heads]`: transformers' `D`.
    pub skip: Tensor,
    pub interval_limits: [f32; 2],
}

impl MambaInput {
    /// Checks that the shapes and types agree, and returns the number of tokens.
    pub(crate) fn tokens(&self) -> Result<usize> {
        let heads = self.heads;
        let (tokens, width) = self.xbc.dims2()?;
        require!(width == heads.width() && heads.state_width() > 0 && heads.heads.is_multiple_of(heads.groups));
        require!(self.interval.dims() == [tokens, heads.heads]);
        require!(self.interval_limits.is_sorted());
        for parameter in [&self.log_rate, &self.interval_bias, &self.skip] {
            require!(parameter.dims() == [heads.heads] && parameter.dtype() == DType::F32);
        }
        Ok(tokens)
    }

    /// Checks the arguments of the backward pass, where `d` is the output's gradient, and returns the number of tokens.
    pub(crate) fn backward_tokens(&self, d: &Tensor, scan: &Scan) -> Result<usize> {
        let tokens = self.tokens()?;
        require!(d.dims() == [tokens, self.heads.inner_width()] && d.dtype() == self.xbc.dtype());
        require!(scan.tokens() == tokens && scan.has_no_cached_state());
        Ok(tokens)
    }
}

/// The gradients of the per-token tensors of a [`MambaInput`], in the same shapes.
pub struct MambaGradients {
    pub xbc: Tensor,
    pub interval: Tensor,
}

/// Where the selective scan's backward pass adds the gradients of its parameters.
#[derive(Clone, Copy, Default)]
pub struct MambaParameterGradients<'a> {
    pub log_rate: Gradient<'a>,
    pub interval_bias: Gradient<'a>,
    pub skip: Gradient<'a>,
}
