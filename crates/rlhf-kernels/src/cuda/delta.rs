//! The gated delta rule: a launch for each level of the tree.

use candle_core::{DType, Result, Tensor};

use super::Cuda;
use super::launch::{Argument, CHUNK, Grid, Pointer, address, launch, pointer};
use super::scan::ScanLists;
use crate::{DeltaHeads, DeltaInput, Gradient, Kernels, Scan, require};

/// As in `delta.cuh`.
const LINE: usize = 16;
const THREADS: usize = 128;
const _: () = assert!(LINE * CHUNK == DeltaHeads::LARGEST);

/// So many blocks, each with so many lines.
pub fn grid(blocks: usize, lines: usize) -> Grid {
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

/// Fills in either the output, or the errors for the backward pass.
fn run(
    cuda: &Cuda,
    (out, errors): (Option<&Tensor>, Option<Pointer>),
    input: &DeltaInput,
    states: &Tensor,
    scan: &Scan,
) -> Result<()> {
    scan.check(input.tokens()?, states, input.heads.state_width())?;
    let ((of, heads), lists, states) = (described(input)?, ScanLists::of(scan)?, pointer(states, DType::F32)?);
    lists.levels.iter().try_for_each(|level| {
        let (grid, runs) =
            (grid(level.len() / 2 * input.heads.value, input.heads.value_size), cuda.indices(&lists.runs)?);
        // SAFETY: the scan covers these rows, its table has its states, and both callers have room for the result.
        unsafe { launch!(cuda, "delta_rule", grid, out, errors, states, of, heads, runs, cuda.indices(level)?) }
    })
}

pub fn forward(cuda: &Cuda, input: &DeltaInput, states: &Tensor, scan: &Scan) -> Result<Tensor> {
    let out = cuda.empty((input.tokens()?, input.heads.value_width()), input.qkv.dtype())?;
    run(cuda, (Some(&out), None), input, states, scan).map(|()| out)
}

pub fn backward(
    cuda: &Cuda,
    d: &Tensor,
    input: &DeltaInput,
    scan: &Scan,
    [d_log_rate, d_bias]: [Gradient; 2],
) -> Result<[Tensor; 3]> {
    let (sizes @ DeltaHeads { key, value, key_size, value_size }, tokens) = (input.heads, input.tokens()?);
    require!(d.dims() == [tokens, sizes.value_width()] && scan.is_whole());
    let ((of, heads), lists, runs) = (described(input)?, ScanLists::of(scan)?, scan.runs.len());
    let (by_token, state, keys) = ((tokens, sizes.value_width()), sizes.state_width(), value * key_size);
    // As `DeltaWork` has them.
    let shapes = [by_token, by_token, (scan.states(), state), (runs, state), (tokens, 2 * keys), (runs, keys)];
    let room = shapes.into_iter().map(|shape| cuda.empty(shape, DType::F32)).collect::<Result<Vec<_>>>()?;
    let mut work = [0, 0, 0, 0, 0, 0, cuda.indices(&lists.runs)?.0, cuda.indices(&lists.children)?.0];
    work.iter_mut().zip(&room).try_for_each(|(word, x)| address(x).map(|start| *word = start))?;
    run(cuda, (None, Some(Pointer(work[0]))), input, &room[2], scan)?;

    let (d_qkv, d_gates) =
        (cuda.empty(input.qkv.shape(), input.qkv.dtype())?, cuda.empty((3, tokens, value), DType::F32)?);
    let gates = pointer(&d_gates, DType::F32)?;
    // SAFETY: the forward pass has checked the scan, and each tensor has the shape that the kernels state.
    unsafe {
        for level in lists.levels.iter().rev() {
            let grid = grid(level.len() / 2 * value, value_size);
            launch!(cuda, "delta_values_backward", grid, d, work, of, heads, cuda.indices(level)?)?;
        }
        launch!(cuda, "delta_keys_backward", grid(runs * value, key_size), d, work, of, heads)?;
        launch!(cuda, "delta_gates_backward", grid(runs, value), gates, &d_qkv, work, of, heads, tokens)?;
        launch!(cuda, "delta_units_backward", grid(tokens, 2 * key), &d_qkv, work, of, heads)?;
    }
    for (sum, terms) in [(d_log_rate, 2), (d_bias, 0)] {
        sum.map_or(Ok(()), |sum| cuda.add_rows(sum, &d_gates.get(terms)?))?;
    }
    let narrow = |gate: usize| cuda.convert(&d_gates.get(gate)?, input.qkv.dtype());
    Ok([d_qkv, narrow(0)?, narrow(1)?])
}
