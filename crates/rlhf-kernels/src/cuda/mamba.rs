//! Launches Mamba-2's selective scan. A packed batch uses the chunked form, with one launch for the states of each
//! level of the prefix tree, and one for all the outputs.

use candle_core::{DType, Result, Tensor};

use super::Cuda;
use super::attention_forward::TILE_THREADS;
use super::delta::kernel_for_precision;
use super::launch::{Argument, Grid, address, launch, pointer};
use super::scan::ScanLists;
use crate::layout::tiles::TILE;
use crate::{Indices, Kernels, MambaGradients, MambaHeads, MambaInput, MambaParameterGradients, Scan, require};

/// The threads of a block in a decode step, and the columns of a state that it takes. They must match the constants in
/// `mamba_step.cuh`.
const STEP_THREADS: usize = 256;
const STEP_COLUMNS: usize = 128;

/// Encodes the kernels' `MambaInput` and `MambaHeads` structs.
fn kernel_arguments(input: &MambaInput) -> Result<([u64; 8], [u64; 2])> {
    let MambaHeads { heads, size, groups, state_size } = input.heads;
    let [xbc, xbc_is_bf16, ..] = input.xbc.encode()?;
    let [interval, interval_is_bf16, ..] = input.interval.encode()?;
    let log_rate = pointer(&input.log_rate, DType::F32)?.0;
    let bias = pointer(&input.interval_bias, DType::F32)?.0;
    let skip = pointer(&input.skip, DType::F32)?.0;
    let limits = bytemuck::cast(input.interval_limits);
    let sizes = bytemuck::cast([heads, size, groups, state_size].map(|size| size as u32));
    Ok(([xbc, xbc_is_bf16, interval, interval_is_bf16, log_rate, bias, skip, limits], sizes))
}

fn tile_grid(blocks: usize, tiles: usize) -> Grid {
    Grid { blocks: [blocks, tiles], threads: TILE_THREADS }
}

/// The arguments that all the chunked kernels of one forward or backward pass share.
struct Chunks<'a> {
    cuda: &'a Cuda,
    sizes: MambaHeads,
    lists: &'a ScanLists,
    /// The kernels' `MambaScan`, `MambaInput` and `MambaHeads` structs.
    scan: [u64; 2],
    input: [u64; 8],
    heads: [u64; 2],
}

impl<'a> Chunks<'a> {
    fn new(cuda: &'a Cuda, input: &'a MambaInput, states: &'a Tensor, scan: &'a Scan) -> Result<Self> {
        scan.check(input.tokens()?, states, input.heads.state_width())?;
        require!(input.xbc.dtype() == cuda.precision());
        let lists = ScanLists::of(scan)?;
        let (operands, heads) = kernel_arguments(input)?;
        let scan = [cuda.indices(&lists.runs)?.0, address(states)?];
        Ok(Self { cuda, sizes: input.heads, lists, scan, input: operands, heads })
    }

    /// Returns a grid with one block for each tile of each head's state, in each branch of a level.
    fn state_grid(&self, level: &Indices) -> Grid {
        let MambaHeads { heads, size, state_size, .. } = self.sizes;
        tile_grid(level.len() / 2 * heads, state_size.div_ceil(TILE) * size.div_ceil(TILE))
    }

    fn fill_states(&self) -> Result<()> {
        let cuda = self.cuda;
        let kernel = kernel_for_precision(cuda, "mamba_states_bf16", "mamba_states_f32");
        for level in &self.lists.levels {
            let branches = cuda.indices(level)?;
            // SAFETY: `new` has checked the input and the table against the scan.
            unsafe { launch!(cuda, kernel, self.state_grid(level), self.scan, self.input, self.heads, branches) }?;
        }
        Ok(())
    }
}

pub fn forward(cuda: &Cuda, input: &MambaInput, states: &Tensor, scan: &Scan) -> Result<Tensor> {
    let chunks = Chunks::new(cuda, input, states, scan)?;
    let sizes = input.heads;
    let out = cuda.empty((scan.tokens(), sizes.inner_width()), cuda.precision())?;
    let compute_outputs = || {
        let kernel = kernel_for_precision(cuda, "mamba_outputs_bf16", "mamba_outputs_f32");
        let grid = tile_grid(scan.chunks.len() * sizes.heads, sizes.size.div_ceil(TILE));
        let out = pointer(&out, cuda.precision())?;
        // SAFETY: `Chunks::new` has checked the input and the table, and the output has a row for each token.
        unsafe { launch!(cuda, kernel, grid, out, chunks.scan, chunks.input, chunks.heads) }
    };
    // The outputs read the state before each chunk. A decode step overwrites those, so it reads them first.
    if scan.chunks.iter().all(|chunk| chunk.from == chunk.to) {
        compute_outputs()?;
        chunks.fill_states()?;
    } else {
        chunks.fill_states()?;
        compute_outputs()?;
    }
    Ok(out)
}

pub fn backward(
    cuda: &Cuda,
    d: &Tensor,
    input: &MambaInput,
    scan: &Scan,
    gradients: MambaParameterGradients,
) -> Result<MambaGradients> {
    let tokens = input.backward_tokens(d, scan)?;
    let sizes = input.heads;
    let runs = scan.chunks.len();
    let states = cuda.empty((scan.states(), sizes.state_width()), DType::F32)?;
    let d_states = cuda.empty((runs, sizes.state_width()), DType::F32)?;
    let d_xbc = cuda.empty(input.xbc.shape(), input.xbc.dtype())?;
    let d_gates = cuda.empty((3, tokens, sizes.heads), DType::F32)?;
    let chunks = Chunks::new(cuda, input, &states, scan)?;
    chunks.fill_states()?;

    // These are the fields of the kernels' `MambaWork` struct.
    let children = cuda.indices(&chunks.lists.children)?.0;
    let work = [chunks.scan[0], chunks.scan[1], address(&d_states)?, children, address(d)?];
    let d_xbc_pointer = pointer(&d_xbc, cuda.precision())?;
    let d_gates_pointer = pointer(&d_gates, DType::F32)?;
    let state_kernel = kernel_for_precision(cuda, "mamba_states_backward_bf16", "mamba_states_backward_f32");
    let head_kernel = kernel_for_precision(cuda, "mamba_heads_backward_bf16", "mamba_heads_backward_f32");
    let group_kernel = kernel_for_precision(cuda, "mamba_groups_backward_bf16", "mamba_groups_backward_f32");
    let head_grid = tile_grid(runs * sizes.heads, 1);
    let group_grid = tile_grid(runs * sizes.groups, sizes.state_size.div_ceil(TILE));
    // SAFETY: the input and `d` are checked above, and each tensor has the shape that `mamba_backward.cuh` documents.
    unsafe {
        for level in chunks.lists.levels.iter().rev() {
            let branches = cuda.indices(level)?;
            launch!(cuda, state_kernel, chunks.state_grid(level), work, chunks.input, chunks.heads, branches)?;
        }
        launch!(
            cuda,
            head_kernel,
            head_grid,
            d_xbc_pointer,
            d_gates_pointer,
            work,
            chunks.input,
            chunks.heads,
            tokens
        )?;
        launch!(cuda, group_kernel, group_grid, d_xbc_pointer, work, chunks.input, chunks.heads)?;
    }
    for (index, gradient) in [gradients.interval_bias, gradients.log_rate, gradients.skip].into_iter().enumerate() {
        if let Some(gradient) = gradient {
            cuda.add_rows(gradient, &d_gates.get(index)?)?;
        }
    }
    Ok(MambaGradients { xbc: d_xbc, interval: cuda.convert(&d_gates.get(0)?, input.interval.dtype())? })
}

/// Takes one decode step. `batch` is the kernels' `Batch` struct. The caller has checked that it has these rows, and
/// that its second table has states of this width.
pub fn step(cuda: &Cuda, out: &Tensor, input: &MambaInput, batch: [u64; 5]) -> Result<()> {
    let rows = input.tokens()?;
    let sizes = input.heads;
    require!(out.dims() == [rows, sizes.inner_width()]);
    let (operands, heads) = kernel_arguments(input)?;
    let grid = Grid { blocks: [rows * sizes.heads, sizes.size.div_ceil(STEP_COLUMNS)], threads: STEP_THREADS };
    // SAFETY: the shapes are checked above, and the batch has checked its states against its cache.
    unsafe { launch!(cuda, "selective_scan_step", grid, out, operands, heads, batch) }
}
