//! The operations that are made of products, by what multiplies: float32's tile, or a unit for bfloat16.

use candle_core::{DType, Result, Tensor};
use rayon::prelude::*;

use super::bfloat::{self, Unit};
use super::element::Precision;
use super::elementwise::{add, in_type, zeros};
use super::memory::{Output, Shared, write};
use super::target::{Destination, Target};
use super::{attention, attention_backward, gemm, int8};
use crate::{Attended, Heads, Pages, Qkv, Segments, Stack, require};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Products {
    Float32,
    /// bfloat16 operands on float32's tile, which multiplies them exactly.
    Widened,
    Paired(Unit),
}

impl Products {
    pub fn precision(self) -> DType {
        if self == Self::Float32 { DType::F32 } else { DType::BF16 }
    }

    pub fn matmul(self, a: &Tensor, b: &Tensor, dtype: DType) -> Result<Tensor> {
        require!(dtype == DType::F32 || dtype == self.precision());
        match dtype {
            _ if b.dtype() == DType::U8 => in_type(&int8::matmul(1.0, a, b)?, dtype),
            DType::F32 => new_product(a, b, |c| self.multiply(Destination::Wide(c), a, b)),
            _ => new_product(a, b, |c| self.multiply(Destination::Narrow(c), a, b)),
        }
    }

    /// Adds with a `scale`, and overwrites without.
    pub fn matmul_into(self, c: &Tensor, scale: Option<f32>, a: &Tensor, b: &Tensor) -> Result<()> {
        require!(c.dims() == [a.dim(0)?, b.dim(1)?] && (c.dtype() == DType::F32 || c.dtype() == self.precision()));
        match c.dtype() {
            _ if b.dtype() == DType::U8 => {
                let product = int8::matmul(scale.unwrap_or(1.0), a, b)?;
                if scale.is_some() { add(c, &product) } else { c.slice_set(&in_type(&product, c.dtype())?, 0, 0) }
            }
            DType::F32 => change(c, scale, |c| self.multiply(Destination::Wide(c), a, b)),
            _ => change(c, scale, |c| self.multiply(Destination::Narrow(c), a, b)),
        }
    }

    /// The groups are shared among the threads, since each may have only a few rows.
    pub fn matmul_groups(self, c: Option<Tensor>, a: &Tensor, b: &Stack, starts: &[usize]) -> Result<Tensor> {
        let scale = c.is_some().then_some(1.0);
        let c = c.map_or_else(|| zeros(&(a.dim(0)?, b.dims()[1]).into(), self.precision()), Ok)?;
        let parts = b.parts(a, &c, starts)?;
        let each = |c: Destination| {
            parts.par_iter().try_for_each(|(at, [a, _])| self.multiply(c.rows_from(starts[*at]), a, &b.get(*at)?))
        };
        match c.dtype() {
            _ if b.matrix.dtype() == DType::U8 => {
                parts.iter().try_for_each(|(at, [a, c])| self.matmul_into(c, scale, a, &b.get(*at)?))
            }
            DType::F32 => change(&c, scale, |c| each(Destination::Wide(c))),
            _ => change(&c, scale, |c| each(Destination::Narrow(c))),
        }
        .map(|()| c)
    }

    pub fn matmul_groups_backward(self, d_b: &Stack, a: &Tensor, d: &Tensor, starts: &[usize]) -> Result<()> {
        require!(!d_b.is_transposed);
        let parts = d_b.parts(a, d, starts)?;
        change(&d_b.matrix, Some(1.0), |sums| {
            let own = |group: usize| Destination::Wide(sums).rows_from(d_b.first_row(group));
            parts.par_iter().try_for_each(|(group, [a, d])| self.multiply(own(*group), &a.t()?, d))
        })
    }

    fn multiply(self, c: Destination, a: &Tensor, b: &Tensor) -> Result<()> {
        let a = &in_type(a, self.precision())?;
        let b = &if self == Self::Float32 { b.clone() } else { in_type(b, DType::BF16)? };
        match (self, c) {
            (Self::Paired(unit), Destination::Wide(c)) => bfloat::gemm::multiply(unit, c, a, b),
            (Self::Paired(unit), Destination::Narrow(c)) => bfloat::gemm::multiply(unit, c, a, b),
            _ => gemm::multiply(c, a, b),
        }
    }

    pub fn attend(self, input: &Qkv, heads: Heads, segments: &Segments) -> Result<Attended> {
        if let Self::Paired(unit) = self {
            return bfloat::attention::packed(unit, input, heads, segments);
        }
        let Attended { output, log_sum_exp } = attention::packed(&each_in(input, DType::F32)?, heads, segments)?;
        Ok(Attended { output: in_type(&output, self.precision())?, log_sum_exp })
    }

    pub fn attend_backward(
        self,
        d: &Tensor,
        input: &Qkv,
        attended: &Attended,
        heads: Heads,
        segments: &Segments,
    ) -> Result<Qkv> {
        if let Self::Paired(unit) = self {
            return bfloat::attention_backward::backward(unit, d, input, attended, heads, segments);
        }
        let d = in_type(d, DType::F32)?;
        let input = each_in(input, DType::F32)?;
        let attended =
            Attended { output: in_type(&attended.output, DType::F32)?, log_sum_exp: attended.log_sum_exp.clone() };
        each_in(&attention_backward::backward(&d, &input, &attended, heads, segments)?, self.precision())
    }

    pub fn attend_paged(self, input: &Qkv, heads: Heads, pages: &Pages) -> Result<Attended> {
        if let Self::Paired(unit) = self {
            return bfloat::attention::paged(unit, input, heads, pages);
        }
        let input = Qkv { query: in_type(&input.query, DType::F32)?, ..input.clone() };
        let Attended { output, log_sum_exp } = attention::paged(&input, heads, pages)?;
        Ok(Attended { output: in_type(&output, self.precision())?, log_sum_exp })
    }
}

fn new_product<T: Precision>(a: &Tensor, b: &Tensor, multiply: impl FnOnce(Target<T>) -> Result<()>) -> Result<Tensor> {
    let mut c = Output::new((a.dim(0)?, b.dim(1)?));
    multiply(Target { start: c.shared(), width: b.dim(1)?, scale: 1.0, add: false })?;
    // SAFETY: the tasks of a product cover `c`, and with `add` off each writes before it reads.
    unsafe { c.finish() }
}

fn change<T: Precision>(c: &Tensor, scale: Option<f32>, multiply: impl FnOnce(Target<T>) -> Result<()>) -> Result<()> {
    let width = c.dim(1)?;
    let add = scale.is_some();
    let scale = scale.unwrap_or(1.0);
    write(c, |c| multiply(Target { start: Shared(c.as_mut_ptr()), width, scale, add }))
}

fn each_in(Qkv { query, key, value }: &Qkv, dtype: DType) -> Result<Qkv> {
    Ok(Qkv { query: in_type(query, dtype)?, key: in_type(key, dtype)?, value: in_type(value, dtype)? })
}
