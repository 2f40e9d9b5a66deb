//! Sends GEMMs and attention to the float32 tile, to the processor's bfloat16 instructions, or to a quantized GEMM.

use candle_core::{DType, Result, Tensor};
use rayon::prelude::*;

use super::attention::selected::SelectedKeys;
use super::bfloat::{self, Bf16Backend};
use super::element::Precision;
use super::elementwise::{add, cast, zeros};
use super::gemm::output::{Destination, GemmOutput};
use super::memory::{SharedPtr, UninitTensor, write};
use super::{attention, gemm, int4, int8};
use crate::{AttentionOutput, Heads, PageTables, Qkv, Quantization, Segments, Stack, Weight, require};

/// The instructions that GEMMs and attention run on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GemmBackend {
    Float32,
    /// bfloat16 operands, widened to float32 as the float32 tile reads them. Their products are exact.
    Widened,
    /// bfloat16 operands on instructions that multiply pairs of them: AMX, AVX512-BF16, or a model of those in
    /// software.
    Paired(Bf16Backend),
}

impl GemmBackend {
    pub fn precision(self) -> DType {
        if self == Self::Float32 { DType::F32 } else { DType::BF16 }
    }

    pub fn matmul(self, a: &Tensor, b: &Weight, dtype: DType) -> Result<Tensor> {
        require!(dtype == DType::F32 || dtype == self.precision());
        let shape = (a.dim(0)?, b.columns()?);
        match b {
            Weight::Quantized(b) if b.format == Quantization::Int8 => cast(&int8::matmul(1.0, a, b)?, dtype),
            _ if dtype == DType::F32 => new_product(shape, |c| self.multiply(Destination::F32(c), a, b)),
            _ => new_product(shape, |c| self.multiply(Destination::Bf16(c), a, b)),
        }
    }

    /// Computes `c += scale × a × b`, or `c = a × b` if there is no `scale`.
    pub fn matmul_into(self, c: &Tensor, scale: Option<f32>, a: &Tensor, b: &Weight) -> Result<()> {
        require!(c.dims() == [a.dim(0)?, b.columns()?] && (c.dtype() == DType::F32 || c.dtype() == self.precision()));
        match b {
            Weight::Quantized(b) if b.format == Quantization::Int8 => {
                let product = int8::matmul(scale.unwrap_or(1.0), a, b)?;
                if scale.is_some() { add(c, &product) } else { c.slice_set(&cast(&product, c.dtype())?, 0, 0) }
            }
            _ => write_either_type(c, scale, |c| self.multiply(c, a, b)),
        }
    }

    pub fn matmul_groups(self, c: Option<Tensor>, a: &Tensor, b: &Stack, starts: &[usize]) -> Result<Tensor> {
        let scale = c.is_some().then_some(1.0);
        let c = match c {
            Some(c) => c,
            None => zeros(&(a.dim(0)?, b.dims()[1]).into(), self.precision())?,
        };
        let groups = b.split_rows(a, &c, starts)?;
        // Each group may have only a few rows, so the threads divide the groups among them.
        if matches!(&b.matrix, Weight::Quantized(matrix) if matrix.format == Quantization::Int8) {
            let products: Vec<Tensor> = groups
                .par_iter()
                .map(|group| self.matmul(&group.input, &b.get(group.index)?, DType::F32))
                .collect::<Result<_>>()?;
            for (group, product) in groups.iter().zip(&products) {
                add(&group.output, product)?;
            }
            return Ok(c);
        }
        write_either_type(&c, scale, |c| {
            groups.par_iter().try_for_each(|group| {
                self.multiply(c.rows_from(starts[group.index]), &group.input, &b.get(group.index)?)
            })
        })?;
        Ok(c)
    }

    pub fn matmul_groups_backward(self, d_b: &Stack, a: &Tensor, d: &Tensor, starts: &[usize]) -> Result<()> {
        require!(!d_b.is_transposed);
        let groups = d_b.split_rows(a, d, starts)?;
        write_product(d_b.matrix.dense()?, Some(1.0), |gradient| {
            groups.par_iter().try_for_each(|group| {
                let destination = Destination::F32(gradient).rows_from(d_b.first_row(group.index));
                self.multiply(destination, &group.input.t()?, &group.output.clone().into())
            })
        })
    }

    /// Multiplies by any weight but an int8 one, whose sums must be scaled before they reach `c`.
    fn multiply(self, c: Destination, a: &Tensor, b: &Weight) -> Result<()> {
        if let Weight::Quantized(b) = b {
            require!(b.format == Quantization::Int4);
            return int4::multiply(c, a, b);
        }
        let b = b.dense()?;
        let a = &cast(a, self.precision())?;
        let b = &if self == Self::Float32 { b.clone() } else { cast(b, DType::BF16)? };
        match (self, c) {
            (Self::Paired(backend), Destination::F32(c)) => bfloat::gemm::multiply(backend, c, a, b),
            (Self::Paired(backend), Destination::Bf16(c)) => bfloat::gemm::multiply(backend, c, a, b),
            _ => gemm::multiply(c, a, b),
        }
    }

    pub fn attend(self, input: &Qkv, heads: Heads, segments: &Segments) -> Result<AttentionOutput> {
        if let Self::Paired(backend) = self {
            return bfloat::attention::packed(backend, input, heads, segments);
        }
        let AttentionOutput { output, log_sum_exp } =
            attention::forward::packed(&qkv_in_type(input, DType::F32)?, heads, segments)?;
        Ok(AttentionOutput { output: cast(&output, self.precision())?, log_sum_exp })
    }

    pub fn attend_backward(
        self,
        d: &Tensor,
        input: &Qkv,
        attended: &AttentionOutput,
        heads: Heads,
        segments: &Segments,
    ) -> Result<Qkv> {
        if let Self::Paired(backend) = self {
            return bfloat::attention_backward::backward(backend, d, input, attended, heads, segments);
        }
        qkv_in_type(&backward_in_float32(d, input, attended, heads, None, segments)?, self.precision())
    }

    /// Computes the outputs of the queries that have selected keys, and leaves zeros for the others.
    pub fn attend_selected(self, input: &Qkv, heads: Heads, keys: SelectedKeys) -> Result<AttentionOutput> {
        if let Self::Paired(backend) = self {
            return bfloat::attention::sparse(backend, input, heads, keys);
        }
        let input = Qkv { query: cast(&input.query, DType::F32)?, ..input.clone() };
        let AttentionOutput { output, log_sum_exp } = attention::forward::sparse(&input, heads, keys)?;
        Ok(AttentionOutput { output: cast(&output, self.precision())?, log_sum_exp })
    }

    /// Returns the gradients from the queries that have selected keys. Those of the keys and values are float32.
    ///
    /// Every backend uses the float32 tile, since a key's gradient from one token has only a GQA group of terms, which
    /// would leave most of a bfloat16 block empty.
    pub fn attend_selected_backward(
        self,
        d: &Tensor,
        input: &Qkv,
        attended: &AttentionOutput,
        heads: Heads,
        keys: SelectedKeys,
        segments: &Segments,
    ) -> Result<Qkv> {
        let gradients = backward_in_float32(d, input, attended, heads, Some(keys), segments)?;
        Ok(Qkv { query: cast(&gradients.query, self.precision())?, ..gradients })
    }

    pub fn attend_paged(self, input: &Qkv, heads: Heads, pages: &PageTables) -> Result<AttentionOutput> {
        if let Self::Paired(backend) = self {
            return bfloat::attention::paged(backend, input, heads, pages);
        }
        let input = Qkv { query: cast(&input.query, DType::F32)?, ..input.clone() };
        let AttentionOutput { output, log_sum_exp } = attention::decode::attend(&input, heads, pages)?;
        Ok(AttentionOutput { output: cast(&output, self.precision())?, log_sum_exp })
    }
}

fn backward_in_float32(
    d: &Tensor,
    input: &Qkv,
    attended: &AttentionOutput,
    heads: Heads,
    selected: Option<SelectedKeys>,
    segments: &Segments,
) -> Result<Qkv> {
    let d = cast(d, DType::F32)?;
    let input = qkv_in_type(input, DType::F32)?;
    let attended =
        AttentionOutput { output: cast(&attended.output, DType::F32)?, log_sum_exp: attended.log_sum_exp.clone() };
    attention::backward::backward(&d, &input, &attended, heads, selected, segments)
}

/// Allocates the result of a product, and has `multiply` fill it.
pub fn new_product<T: Precision>(
    (rows, columns): (usize, usize),
    multiply: impl FnOnce(GemmOutput<T>) -> Result<()>,
) -> Result<Tensor> {
    let mut c = UninitTensor::new((rows, columns));
    multiply(GemmOutput { start: c.shared(), width: columns, scale: 1.0, add: false })?;
    // SAFETY: the tasks of a product cover `c`, and with `add` off each writes before it reads.
    unsafe { c.finish() }
}

/// Has `multiply` add `scale` times its product to `c`, or overwrite `c` if there is no `scale`.
fn write_product<T: Precision>(
    c: &Tensor,
    scale: Option<f32>,
    multiply: impl FnOnce(GemmOutput<T>) -> Result<()>,
) -> Result<()> {
    let width = c.dim(1)?;
    let add = scale.is_some();
    let scale = scale.unwrap_or(1.0);
    write(c, |c| multiply(GemmOutput { start: SharedPtr(c.as_mut_ptr()), width, scale, add }))
}

/// Calls [`write_product`] for a `c` in float32 or bfloat16.
fn write_either_type(c: &Tensor, scale: Option<f32>, multiply: impl FnOnce(Destination) -> Result<()>) -> Result<()> {
    match c.dtype() {
        DType::F32 => write_product(c, scale, |c| multiply(Destination::F32(c))),
        _ => write_product(c, scale, |c| multiply(Destination::Bf16(c))),
    }
}

fn qkv_in_type(Qkv { query, key, value }: &Qkv, dtype: DType) -> Result<Qkv> {
    Ok(Qkv { query: cast(query, dtype)?, key: cast(key, dtype)?, value: cast(value, dtype)? })
}
