//! The gated delta rule in chunks of up to 64 tokens, with a launch for each level of the prefix tree.

use candle_core::{DType, Result, Tensor};

use super::Cuda;
use super::attention_forward::TILE_THREADS;
use super::launch::{Argument, CHUNK, Grid, Pointer, address, launch, pointer};
use super::scan::ScanLists;
use crate::layout::tiles::TILE;
use crate::workspace::DELTA_PREPARED;
use crate::{DeltaHeads, DeltaInput, Gradient, Kernels, Scan, require};

/// As in `delta.cuh`.
const LINE: usize = 16;
const THREADS: usize = 128;
const _: () = assert!(LINE * CHUNK == DeltaHeads::LARGEST);

/// So many blocks, each with so many lines.
pub fn lines(blocks: usize, lines: usize) -> Grid {
    Grid { blocks: [blocks, lines.div_ceil(THREADS / LINE)], threads: THREADS }
}

/// `DeltaInput` and `DeltaHeads`
pub fn described(input: &DeltaInput) -> Result<([u64; 8], [u64; 2])> {
    let DeltaHeads { key, value, key_size, value_size } = input.heads;
    require!(key_size.max(value_size) <= DeltaHeads::LARGEST && input.tokens()? > 0);
    let [a, b, c] = [input.qkv.words()?, input.interval.words()?, input.strength.words()?];
    let [log_rate, bias] = [&input.log_rate, &input.interval_bias].map(|x| pointer(x, DType::F32));
    let sizes = bytemuck::cast([key, value, key_size, value_size].map(|size| size as u32));
    Ok(([a[0], a[1], b[0], b[1], c[0], c[1], log_rate?.0, bias?.0], sizes))
}

/// What the kernels of one forward or backward pass share.
struct Chunks<'a> {
    cuda: &'a Cuda,
    input: &'a DeltaInput,
    lists: &'a ScanLists,
    /// `Prepared` and `DeltaHeads`
    prepared: [u64; 4],
    heads: [u64; 2],
    /// What `prepared` points into.
    _room: Vec<Tensor>,
}

impl<'a> Chunks<'a> {
    /// Computes all that needs no state, for every chunk in parallel.
    fn prepare(cuda: &'a Cuda, input: &'a DeltaInput, scan: &'a Scan) -> Result<Self> {
        let tokens = input.tokens()?;
        require!(scan.tokens() == tokens && input.qkv.dtype() == cuda.precision());
        let (operands, heads) = described(input)?;
        let lists = ScanLists::of(scan)?;
        let room_for = |&floats: &usize| cuda.empty((tokens, input.heads.value, floats), DType::F32);
        let room = DELTA_PREPARED.iter().map(room_for).collect::<Result<Vec<_>>>()?;
        let prepared = [address(&room[0])?, address(&room[1])?, address(&room[2])?, cuda.indices(&lists.runs)?.0];
        let chunks = Self { cuda, input, lists, prepared, heads, _room: room };
        let kernel = chunks.in_precision("delta_prepare_bf16", "delta_prepare_f32");
        // SAFETY: the scan covers these rows, and each has room for what is prepared.
        unsafe { launch!(cuda, kernel, chunks.grid(scan.runs.len(), 1), prepared, operands, heads) }?;
        Ok(chunks)
    }

    fn in_precision(&self, bfloat16: &'static str, float32: &'static str) -> &'static str {
        if self.cuda.precision() == DType::BF16 { bfloat16 } else { float32 }
    }

    /// A block for each value head of so many runs or branches, and for each tile of so many columns.
    fn grid(&self, count: usize, columns: usize) -> Grid {
        Grid { blocks: [count * self.input.heads.value, columns.div_ceil(TILE)], threads: TILE_THREADS }
    }

    fn activations(&self, x: &Tensor) -> Result<Pointer> {
        pointer(x, self.cuda.precision())
    }

    /// Fills in the table of `states`, and either the output or the errors for the backward pass.
    ///
    /// # Safety
    /// The table has the scan's states, and the result has a row for each token.
    unsafe fn follow_branches(&self, out: Option<Pointer>, errors: Option<Pointer>, states: Pointer) -> Result<()> {
        let kernel = self.in_precision("delta_chunks_bf16", "delta_chunks_f32");
        let qkv = self.activations(&self.input.qkv)?;
        for level in &self.lists.levels {
            let grid = self.grid(level.len() / 2, self.input.heads.value_size);
            let branches = self.cuda.indices(level)?;
            // SAFETY: the caller's promise.
            unsafe { launch!(self.cuda, kernel, grid, out, errors, states, self.prepared, qkv, self.heads, branches) }?;
        }
        Ok(())
    }
}

pub fn forward(cuda: &Cuda, input: &DeltaInput, states: &Tensor, scan: &Scan) -> Result<Tensor> {
    scan.check(input.tokens()?, states, input.heads.state_width())?;
    let chunks = Chunks::prepare(cuda, input, scan)?;
    let out = cuda.empty((input.tokens()?, input.heads.value_width()), cuda.precision())?;
    // SAFETY: the table is checked above.
    unsafe { chunks.follow_branches(Some(chunks.activations(&out)?), None, pointer(states, DType::F32)?) }?;
    Ok(out)
}

pub fn backward(
    cuda: &Cuda,
    d: &Tensor,
    input: &DeltaInput,
    scan: &Scan,
    [d_log_rate, d_bias]: [Gradient; 2],
) -> Result<[Tensor; 3]> {
    let sizes = input.heads;
    let tokens = input.tokens()?;
    let runs = scan.runs.len();
    require!(d.dims() == [tokens, sizes.value_width()] && scan.is_whole());
    let chunks = Chunks::prepare(cuda, input, scan)?;

    let errors = cuda.empty((tokens, sizes.value_width()), DType::F32)?;
    let d_values = cuda.empty((tokens, sizes.value_width()), DType::F32)?;
    let states = cuda.empty((scan.states(), sizes.state_width()), DType::F32)?;
    let d_states = cuda.empty((runs, sizes.state_width()), DType::F32)?;
    let d_units = cuda.empty((tokens, sizes.value, 2, sizes.key_size), DType::F32)?;
    let d_log_decays = cuda.empty((tokens, sizes.value, DeltaHeads::LARGEST / TILE), DType::F32)?;
    // `DeltaWork`
    let work = [
        address(&errors)?,
        address(&d_values)?,
        address(&states)?,
        address(&d_states)?,
        address(&d_units)?,
        address(&d_log_decays)?,
        cuda.indices(&chunks.lists.children)?.0,
    ];
    let d_qkv = cuda.empty(input.qkv.shape(), input.qkv.dtype())?;
    let d_gates = cuda.empty((3, tokens, sizes.value), DType::F32)?;

    let (operands, heads) = described(input)?;
    let gates = pointer(&d_gates, DType::F32)?;
    let d = chunks.activations(d)?;
    let qkv = chunks.activations(&input.qkv)?;
    let of_values = chunks.in_precision("delta_values_backward_bf16", "delta_values_backward_f32");
    let of_keys = chunks.in_precision("delta_keys_backward_bf16", "delta_keys_backward_f32");
    // SAFETY: `prepare` has checked the scan, and each tensor has the shape that the kernels state.
    unsafe {
        chunks.follow_branches(None, Some(pointer(&errors, DType::F32)?), pointer(&states, DType::F32)?)?;
        for level in chunks.lists.levels.iter().rev() {
            let grid = chunks.grid(level.len() / 2, sizes.value_size);
            launch!(cuda, of_values, grid, d, work, chunks.prepared, qkv, heads, cuda.indices(level)?)?;
        }
        launch!(cuda, of_keys, chunks.grid(runs, sizes.key_size), d, work, chunks.prepared, qkv, heads)?;
        launch!(cuda, "delta_gates_backward", lines(tokens, sizes.value), gates, &d_qkv, work, operands, heads)?;
        launch!(cuda, "delta_units_backward", lines(tokens, 2 * sizes.key), &d_qkv, work, operands, heads)?;
    }
    for (sum, terms) in [(d_log_rate, 2), (d_bias, 0)] {
        sum.map_or(Ok(()), |sum| cuda.add_rows(sum, &d_gates.get(terms)?))?;
    }
    let narrow = |gate: usize| cuda.convert(&d_gates.get(gate)?, input.qkv.dtype());
    Ok([d_qkv, narrow(0)?, narrow(1)?])
}
