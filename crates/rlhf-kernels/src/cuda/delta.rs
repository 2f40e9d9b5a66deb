//! Launches the gated delta rule in its chunked form. A chunk has up to 64 tokens, and each level of the prefix tree
//! takes one launch.

use candle_core::{DType, Result, Tensor};

use super::Cuda;
use super::attention_forward::TILE_THREADS;
use super::launch::{Argument, CHUNK, Grid, Pointer, address, launch, pointer};
use super::scan::ScanLists;
use crate::layout::tiles::TILE;
use crate::workspace::DELTA_PREPARED;
use crate::{DeltaHeads, DeltaInput, Gradient, Kernels, Scan, require};

/// The lanes in a *line*, which hold one vector of a head. This must match `LINE` in `delta.cuh`.
const LINE: usize = 16;
const THREADS: usize = 128;
const _: () = assert!(LINE * CHUNK == DeltaHeads::MAX_SIZE);

/// Returns a grid of `blocks` rows, each with at least `lines` lines.
pub fn line_grid(blocks: usize, lines: usize) -> Grid {
    Grid { blocks: [blocks, lines.div_ceil(THREADS / LINE)], threads: THREADS }
}

/// Picks the instance of a kernel that is compiled for the type of the activations.
pub fn kernel_for_precision(cuda: &Cuda, bfloat16: &'static str, float32: &'static str) -> &'static str {
    if cuda.precision() == DType::BF16 { bfloat16 } else { float32 }
}

/// Encodes the kernels' `DeltaInput` and `DeltaHeads` structs.
pub fn kernel_arguments(input: &DeltaInput) -> Result<([u64; 8], [u64; 2])> {
    let DeltaHeads { key, value, key_size, value_size } = input.heads;
    require!(key_size.max(value_size) <= DeltaHeads::MAX_SIZE && input.tokens()? > 0);
    let [qkv, qkv_is_bf16, ..] = input.qkv.encode()?;
    let [interval, interval_is_bf16, ..] = input.interval.encode()?;
    let [strength, strength_is_bf16, ..] = input.strength.encode()?;
    let log_rate = pointer(&input.log_rate, DType::F32)?.0;
    let bias = pointer(&input.interval_bias, DType::F32)?.0;
    let sizes = bytemuck::cast([key, value, key_size, value_size].map(|size| size as u32));
    Ok(([qkv, qkv_is_bf16, interval, interval_is_bf16, strength, strength_is_bf16, log_rate, bias], sizes))
}

/// The per-chunk values that all the kernels of one forward or backward pass share.
struct PreparedChunks<'a> {
    cuda: &'a Cuda,
    input: &'a DeltaInput,
    lists: &'a ScanLists,
    /// `prepared` and `heads` are the kernels' `Prepared` and `DeltaHeads` structs.
    prepared: [u64; 4],
    heads: [u64; 2],
    /// The tensors that `prepared` points into.
    _buffers: Vec<Tensor>,
}

impl<'a> PreparedChunks<'a> {
    /// Computes everything that does not depend on the recurrent state, for all chunks in parallel.
    fn prepare(cuda: &'a Cuda, input: &'a DeltaInput, scan: &'a Scan) -> Result<Self> {
        let tokens = input.tokens()?;
        require!(scan.tokens() == tokens && input.qkv.dtype() == cuda.precision());
        let (operands, heads) = kernel_arguments(input)?;
        let lists = ScanLists::of(scan)?;
        let allocate = |&floats: &usize| cuda.empty((tokens, input.heads.value, floats), DType::F32);
        let buffers = DELTA_PREPARED.iter().map(allocate).collect::<Result<Vec<_>>>()?;
        let prepared =
            [address(&buffers[0])?, address(&buffers[1])?, address(&buffers[2])?, cuda.indices(&lists.runs)?.0];
        let chunks = Self { cuda, input, lists, prepared, heads, _buffers: buffers };
        let kernel = kernel_for_precision(cuda, "delta_prepare_bf16", "delta_prepare_f32");
        // SAFETY: the scan covers these rows, and the buffers have space for each of them.
        unsafe { launch!(cuda, kernel, chunks.grid(scan.chunks.len(), 1), prepared, operands, heads) }?;
        Ok(chunks)
    }

    /// Returns a grid with one block for each value head of `count` runs or branches, and for each tile of `columns`.
    fn grid(&self, count: usize, columns: usize) -> Grid {
        Grid { blocks: [count * self.input.heads.value, columns.div_ceil(TILE)], threads: TILE_THREADS }
    }

    fn activations(&self, x: &Tensor) -> Result<Pointer> {
        pointer(x, self.cuda.precision())
    }

    /// Runs the recurrence along every branch. It fills in the table of `states`, and either the output or the errors
    /// that the backward pass needs.
    ///
    /// # Safety
    /// The table must have a row for each state of the scan, and the result a row for each token.
    unsafe fn run_recurrence(&self, out: Option<Pointer>, errors: Option<Pointer>, states: Pointer) -> Result<()> {
        let kernel = kernel_for_precision(self.cuda, "delta_chunks_bf16", "delta_chunks_f32");
        let qkv = self.activations(&self.input.qkv)?;
        for level in &self.lists.levels {
            let grid = self.grid(level.len() / 2, self.input.heads.value_size);
            let branches = self.cuda.indices(level)?;
            // SAFETY: the caller guarantees the tensors.
            unsafe { launch!(self.cuda, kernel, grid, out, errors, states, self.prepared, qkv, self.heads, branches) }?;
        }
        Ok(())
    }
}

pub fn forward(cuda: &Cuda, input: &DeltaInput, states: &Tensor, scan: &Scan) -> Result<Tensor> {
    scan.check(input.tokens()?, states, input.heads.state_width())?;
    let chunks = PreparedChunks::prepare(cuda, input, scan)?;
    let out = cuda.empty((input.tokens()?, input.heads.value_width()), cuda.precision())?;
    // SAFETY: the table is checked above.
    unsafe { chunks.run_recurrence(Some(chunks.activations(&out)?), None, pointer(states, DType::F32)?) }?;
    Ok(out)
}

/// Returns the gradients of `qkv`, `interval` and `strength`, and adds to those of `log_rate` and `interval_bias`.
pub fn backward(
    cuda: &Cuda,
    d: &Tensor,
    input: &DeltaInput,
    scan: &Scan,
    [d_log_rate, d_bias]: [Gradient; 2],
) -> Result<[Tensor; 3]> {
    let sizes = input.heads;
    let tokens = input.tokens()?;
    let runs = scan.chunks.len();
    require!(d.dims() == [tokens, sizes.value_width()] && scan.has_no_cached_state());
    let chunks = PreparedChunks::prepare(cuda, input, scan)?;

    let errors = cuda.empty((tokens, sizes.value_width()), DType::F32)?;
    let d_values = cuda.empty((tokens, sizes.value_width()), DType::F32)?;
    let states = cuda.empty((scan.states(), sizes.state_width()), DType::F32)?;
    let d_states = cuda.empty((runs, sizes.state_width()), DType::F32)?;
    let d_normalized = cuda.empty((tokens, sizes.value, 2, sizes.key_size), DType::F32)?;
    let d_log_decays = cuda.empty((tokens, sizes.value, DeltaHeads::MAX_SIZE / TILE), DType::F32)?;
    // These are the fields of the kernels' `DeltaWork` struct.
    let work = [
        address(&errors)?,
        address(&d_values)?,
        address(&states)?,
        address(&d_states)?,
        address(&d_normalized)?,
        address(&d_log_decays)?,
        cuda.indices(&chunks.lists.children)?.0,
    ];
    let d_qkv = cuda.empty(input.qkv.shape(), input.qkv.dtype())?;
    let d_gates = cuda.empty((3, tokens, sizes.value), DType::F32)?;

    let (operands, heads) = kernel_arguments(input)?;
    let gates = pointer(&d_gates, DType::F32)?;
    let d = chunks.activations(d)?;
    let qkv = chunks.activations(&input.qkv)?;
    let value_kernel = kernel_for_precision(cuda, "delta_values_backward_bf16", "delta_values_backward_f32");
    let key_kernel = kernel_for_precision(cuda, "delta_keys_backward_bf16", "delta_keys_backward_f32");
    // SAFETY: `prepare` has checked the scan, and each tensor has the shape that `delta_backward.cuh` documents.
    unsafe {
        chunks.run_recurrence(None, Some(pointer(&errors, DType::F32)?), pointer(&states, DType::F32)?)?;
        for level in chunks.lists.levels.iter().rev() {
            let grid = chunks.grid(level.len() / 2, sizes.value_size);
            launch!(cuda, value_kernel, grid, d, work, chunks.prepared, qkv, heads, cuda.indices(level)?)?;
        }
        launch!(cuda, key_kernel, chunks.grid(runs, sizes.key_size), d, work, chunks.prepared, qkv, heads)?;
        launch!(cuda, "delta_gates_backward", line_grid(tokens, sizes.value), gates, &d_qkv, work, operands, heads)?;
        launch!(cuda, "delta_units_backward", line_grid(tokens, 2 * sizes.key), &d_qkv, work, operands, heads)?;
    }
    let d_interval = d_gates.get(0)?;
    let d_strength = d_gates.get(1)?;
    if let Some(d_log_rate) = d_log_rate {
        cuda.add_rows(d_log_rate, &d_gates.get(2)?)?;
    }
    if let Some(d_bias) = d_bias {
        cuda.add_rows(d_bias, &d_interval)?;
    }
    let dtype = input.qkv.dtype();
    Ok([d_qkv, cuda.convert(&d_interval, dtype)?, cuda.convert(&d_strength, dtype)?])
}
