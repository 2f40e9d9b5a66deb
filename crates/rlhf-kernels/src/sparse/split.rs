//! Sends the tokens within the budget to the dense kernels, and only the others to a device's sparse kernel.
//!
//! A token's position alone decides which kernel it gets, so it has the same bits in any batch.

use candle_core::{Result, Tensor};

use crate::layout::sparse::SparseLayout;
use crate::{AttentionOutput, BlockSelection, Heads, Indices, Kernels, PageTables, Qkv, Segments, require};

/// Computes the forward pass. `past_budget` returns a contiguous result for the whole batch, in which the rows within
/// the budget may hold anything.
pub fn attend(
    kernels: &dyn Kernels,
    input: &Qkv,
    heads: Heads,
    selection: &BlockSelection,
    segments: &Segments,
    past_budget: impl FnOnce(&SparseLayout) -> Result<AttentionOutput>,
) -> Result<AttentionOutput> {
    check(input, heads, selection, segments)?;
    let layout = segments.sparse_layout(selection.sparsity);
    if layout.is_all_dense() {
        return kernels.attend(input, heads, segments);
    }
    let attended = past_budget(&layout)?;
    let dense = kernels.attend(&gather(kernels, input, &layout.dense_rows)?, heads, &layout.dense_segments)?;
    scatter(kernels, &attended, &layout.dense_rows, &dense)?;
    Ok(attended)
}

/// Computes the backward pass. `past_budget` returns the gradients from the tokens past the budget. Those of the keys
/// and values are float32, and the queries' rows within the budget may hold anything.
#[expect(clippy::too_many_arguments, reason = "they are those of `Kernels::attend_sparse_backward`")]
pub fn attend_backward(
    kernels: &dyn Kernels,
    d: &Tensor,
    input: &Qkv,
    attended: &AttentionOutput,
    heads: Heads,
    selection: &BlockSelection,
    segments: &Segments,
    past_budget: impl FnOnce(&SparseLayout) -> Result<Qkv>,
) -> Result<Qkv> {
    let tokens = check(input, heads, selection, segments)?;
    require!(d.dims() == input.query.dims() && d.dims() == attended.output.dims());
    require!(attended.log_sum_exp.dims() == [tokens, heads.query]);
    let layout = segments.sparse_layout(selection.sparsity);
    if layout.is_all_dense() {
        return kernels.attend_backward(d, input, attended, heads, segments);
    }
    let rows = &layout.dense_rows;
    let dense = kernels.attend_backward(
        &kernels.gather(d, rows)?,
        &gather(kernels, input, rows)?,
        &AttentionOutput {
            output: kernels.gather(&attended.output, rows)?,
            log_sum_exp: attended.log_sum_exp.contiguous()?.index_select(rows.tensor(kernels.device())?, 0)?,
        },
        heads,
        &layout.dense_segments,
    )?;

    let Qkv { query, key, value } = past_budget(&layout)?;
    kernels.scatter(&query, rows, &dense.query)?;
    kernels.scatter_add(&key, rows, &dense.key)?;
    kernels.scatter_add(&value, rows, &dense.value)?;
    let precision = kernels.precision();
    Ok(Qkv { query, key: kernels.convert(&key, precision)?, value: kernels.convert(&value, precision)? })
}

/// Computes a decode step. `past_budget` is as in [`attend`].
pub fn attend_paged(
    kernels: &dyn Kernels,
    input: &Qkv,
    heads: Heads,
    selection: &BlockSelection,
    pages: &PageTables,
    past_budget: impl FnOnce() -> Result<AttentionOutput>,
) -> Result<AttentionOutput> {
    selection.check(pages.sequences(), heads)?;
    let rows: Indices = (0..pages.sequences()).filter(|&row| !selection.sparsity.limits(pages.tokens(row))).collect();
    if rows.len() == pages.sequences() {
        return kernels.attend_paged(input, heads, pages);
    }
    let attended = past_budget()?;
    if !rows.is_empty() {
        let input = Qkv { query: kernels.gather(&input.query, &rows)?, ..input.clone() };
        let sequences = rows.iter().map(|&row| pages.sequences[row as usize]).collect();
        let dense = kernels.attend_paged(&input, heads, &PageTables { size: pages.size, sequences })?;
        scatter(kernels, &attended, &rows, &dense)?;
    }
    Ok(attended)
}

/// Checks that the arguments describe the same packed batch, and returns its number of tokens.
fn check(input: &Qkv, heads: Heads, selection: &BlockSelection, segments: &Segments) -> Result<usize> {
    let tokens = input.tokens(heads, segments)?;
    require!(input.key.dim(0)? == tokens);
    selection.check(tokens, heads)?;
    Ok(tokens)
}

fn gather(kernels: &dyn Kernels, input: &Qkv, rows: &Indices) -> Result<Qkv> {
    Ok(Qkv {
        query: kernels.gather(&input.query, rows)?,
        key: kernels.gather(&input.key, rows)?,
        value: kernels.gather(&input.value, rows)?,
    })
}

fn scatter(kernels: &dyn Kernels, all: &AttentionOutput, rows: &Indices, part: &AttentionOutput) -> Result<()> {
    kernels.scatter(&all.output, rows, &part.output)?;
    kernels.scatter(&all.log_sum_exp, rows, &part.log_sum_exp.contiguous()?)
}
