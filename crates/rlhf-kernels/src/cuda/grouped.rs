//! Grouped GEMMs and biases, in which each group of rows has its own matrix. Each is one launch, however many groups
//! there are.

use candle_core::{DType, Result, Tensor};

use super::attention_forward::TILE_THREADS;
use super::blas::{Product, gemm_grouped};
use super::launch::{CHUNK, Grid, WARP, address, f32_pointer, is_aligned, launch, pointer, u32_pointer};
use super::{Cuda, quantized};
use crate::experts::check_starts;
use crate::{Indices, Kernels, Quantization, Stack, Weight, require};

/// The side of a tile of the weight gradient. It must match `grouped.cuh`.
const GRADIENT_TILE: usize = 128;

/// Whether every row of these matrices starts at a multiple of 16 bytes, as with any real model's sizes.
fn have_aligned_rows(matrices: [&Tensor; 3]) -> bool {
    matrices.iter().all(|x| is_aligned(x, x.dtype()) && x.dims()[1].is_multiple_of(CHUNK))
}

fn as_indices(starts: &[usize]) -> Indices {
    starts.iter().copied().collect()
}

/// Implements [`Kernels::matmul_groups`], where the host knows the size of each group.
pub fn matmul(cuda: &Cuda, c: Option<Tensor>, a: &Tensor, b: &Stack, starts: &[usize]) -> Result<Tensor> {
    let b = &Stack { matrix: quantized::to_dense(cuda, &b.matrix)?.into(), ..b.clone() };
    let accumulates = c.is_some();
    let c = match c {
        Some(c) => c,
        None => cuda.empty((a.dim(0)?, b.dims()[1]), cuda.precision())?,
    };
    let groups = b.split_rows(a, &c, starts)?;
    if have_aligned_rows([a, b.matrix.dense()?, &c]) {
        let mut products = Vec::with_capacity(groups.len());
        for group in groups {
            products.push(Product { a: group.input, b: b.get(group.index)?.dense()?.clone(), c: group.output });
        }
        gemm_grouped(cuda, f32::from(accumulates), &products)?;
    } else {
        let starts = as_indices(starts);
        let grouping =
            Grouping { groups: b.groups, starts: Some(starts.tensor(cuda.device())?), bias: None, accumulates };
        // SAFETY: `split_rows` has checked the starts.
        unsafe { matmul_streaming(cuda, &c, a, b, grouping) }?;
    }
    Ok(c)
}

/// The arguments of the struct of the same name in `grouped.cuh`.
pub struct Grouping<'a> {
    /// The number of groups. If the stack has only one quantized matrix, they all use that.
    pub groups: usize,
    /// The first row of each group, `[groups + 1]`, or `None` if the groups are of equal size.
    pub starts: Option<&'a Tensor>,
    pub bias: Option<&'a Tensor>,
    pub accumulates: bool,
}

/// Runs a grouped GEMM with our own kernels, which read the group boundaries on the GPU.
///
/// # Safety
/// When the kernel runs, the starts must be sorted and within the rows of `a`.
pub unsafe fn matmul_streaming(cuda: &Cuda, c: &Tensor, a: &Tensor, b: &Stack, grouping: Grouping) -> Result<()> {
    let [terms, columns] = b.dims();
    let rows = a.dim(0)?;
    let Grouping { groups, starts, bias, accumulates } = grouping;
    require!(a.dims() == [rows, terms] && c.dims() == [rows, columns] && b.rows.end <= b.rows_per_group());
    require!(a.dtype() == cuda.precision());
    let is_bf16 = a.dtype() == DType::BF16;
    let (stack, [fast_kernel, any_kernel]) = match &b.matrix {
        Weight::Dense(matrix) => {
            require!(matrix.dtype() == cuda.precision() && matrix.is_contiguous() && groups == b.groups);
            let width = matrix.dim(1)?;
            let first = address(&matrix.narrow(0, b.rows.start, 1)?)? as usize;
            let [term_stride, column_stride] = if b.is_transposed { [1, width] } else { [width, 1] };
            let stack =
                [first, is_bf16.into(), b.rows_per_group() * width, term_stride, column_stride, terms, columns, 0];
            (stack.map(|word| word as u64), ["matmul_groups_fast", "matmul_groups_any"])
        }
        Weight::Quantized(matrix) => {
            require!(groups == b.groups || b.groups == 1);
            let fast_kernel = match matrix.format {
                Quantization::Int8 => "matmul_int8_fast",
                Quantization::Int4 => "matmul_int4_fast",
            };
            (quantized::stack_argument(b, matrix)?, [fast_kernel, "matmul_quantized_any"])
        }
    };
    let grouping = [
        u32_pointer(starts, groups + 1)?.0,
        (rows / groups) as u64,
        f32_pointer(bias, groups * columns)?.0,
        accumulates.into(),
    ];
    let threads = 4 * WARP;
    let first_weight = stack[0];
    let is_fast =
        is_bf16 && b.is_transposed && terms.is_multiple_of(32) && (first_weight | address(a)?).is_multiple_of(16);
    let kernel = if is_fast { fast_kernel } else { any_kernel };
    let grid = Grid { blocks: [columns.div_ceil(if is_fast { threads / 2 } else { threads }), groups], threads };
    // SAFETY: the shapes and the alignment are checked above, and the caller promises the rest.
    unsafe { launch!(cuda, kernel, grid, c, a, stack, grouping) }
}

/// Implements [`Kernels::matmul_groups_backward`].
pub fn matmul_backward(cuda: &Cuda, d_b: &Stack, a: &Tensor, d: &Tensor, starts: &[usize]) -> Result<()> {
    require!(!d_b.is_transposed && [a, d].iter().all(|x| x.dtype() == cuda.precision()));
    let groups = d_b.split_rows(a, d, starts)?;
    let d_matrix = d_b.matrix.dense()?;
    let is_aligned = have_aligned_rows([a, d, d_matrix]);
    if is_aligned && cuda.precision() == DType::F32 {
        let mut products = Vec::with_capacity(groups.len());
        for group in groups {
            products.push(Product { a: group.input.t()?, b: group.output, c: d_b.get(group.index)?.dense()?.clone() });
        }
        return gemm_grouped(cuda, 1.0, &products);
    }
    let [a_columns, d_columns] = d_b.dims();
    let (kernel, mut grid) = if is_aligned {
        let tiles = a_columns.div_ceil(GRADIENT_TILE) * d_columns.div_ceil(GRADIENT_TILE);
        ("matmul_groups_backward_fast", Grid::new(tiles, TILE_THREADS))
    } else {
        ("matmul_groups_backward_any", Grid::chunks(a_columns, d_columns))
    };
    grid.blocks[1] = d_b.groups;
    let starts = as_indices(starts);
    let gradient = [
        pointer(d_b.get(0)?.dense()?, DType::F32)?.0,
        (d_matrix.elem_count() / d_b.groups) as u64,
        a_columns as u64,
        d_columns as u64,
        cuda.indices(&starts)?.0,
    ];
    // SAFETY: `split_rows` has checked the shapes and the starts, and the fast kernel's alignment is checked above.
    unsafe { launch!(cuda, kernel, grid, gradient, a, d) }
}

/// Checks that `biases` has a row for each group of `x`, and returns the number of groups.
fn biased_groups(x: &Tensor, biases: &Tensor, starts: &[usize]) -> Result<usize> {
    let (rows, width) = x.dims2()?;
    check_starts(starts, rows)?;
    require!(biases.dims() == [(starts.len() - 1) * width]);
    Ok(starts.len() - 1)
}

/// Implements [`Kernels::add_groups`].
pub fn add(cuda: &Cuda, x: &Tensor, biases: &Tensor, starts: &[usize]) -> Result<()> {
    let groups = biased_groups(x, biases, starts)?;
    let (rows, width) = x.dims2()?;
    let starts = as_indices(starts);
    // SAFETY: the shapes and the starts are checked above.
    unsafe { launch!(cuda, "add_groups", Grid::chunks(rows, width), x, biases, cuda.indices(&starts)?, groups, width) }
}

/// Implements [`Kernels::add_groups_backward`].
pub fn add_backward(cuda: &Cuda, sums: &Tensor, d: &Tensor, starts: &[usize]) -> Result<()> {
    let groups = biased_groups(d, sums, starts)?;
    let width = d.dim(1)?;
    let starts = as_indices(starts);
    let grid = Grid::chunks(groups, width);
    // SAFETY: the shapes and the starts are checked above.
    unsafe { launch!(cuda, "add_groups_backward", grid, sums, d, cuda.indices(&starts)?, groups, width) }
}
