//! Frozen matrices in 8 bits, and their products in integers.
//!
//! Each row of a matrix has its own scale. The other operand is rounded to 16 bits, a row at a time, which keeps the
//! outliers that 8 would lose. Sums of integers are exact, so a row's result does not depend on the rows beside it, or
//! on the instructions.

use candle_core::{CpuStorage, DType, Device, Result, Storage, Tensor, bail};
use rayon::prelude::*;

use super::dispatch::{here, vectorized};
use super::elementwise::in_type;
use super::memory::{Output, Shared, for_rows, read};
use super::tasks::{for_tasks, part, threads_for};
use crate::require;

/// Terms that are multiplied at once.
const STEP: usize = 16;
/// Sums that each take two of those.
const LANES: usize = STEP / 2;
/// The most terms whose sums cannot overflow.
const DEPTH: usize = 4096;
/// A tile's rows of the operand, and of the matrix.
const ROWS: usize = 5;
const OUTPUTS: usize = 2;
/// Of the matrix, in a task: about half of an L2 cache.
const BLOCK_BYTES: usize = 1 << 17;

/// A row is its values, zeros up to a whole step, and a step that starts with its scale.
fn stride(columns: usize) -> usize {
    columns.next_multiple_of(STEP) + STEP
}

/// The scale that takes the largest of `values` to `most`. It is not finite if any value is not.
#[inline(always)]
fn scale_for(values: impl Iterator<Item = f32>, most: i16) -> f32 {
    let largest = values.fold(0, |largest, value| largest.max(value.abs().to_bits()));
    f32::from_bits(largest) / f32::from(most) + f32::MIN_POSITIVE
}

/// To the nearest, by an addition that leaves no room for a fraction; a cast would not vectorise.
#[inline(always)]
fn rounded(value: f32) -> u32 {
    (value + 12_582_912.0).to_bits()
}

/// A matrix of the same shape in `U8`, which the CPU's products take as their second operand. It is a view that hides
/// the scales, so it may be transposed or cut into rows, but not copied.
pub fn quantize(matrix: &Tensor) -> Result<Tensor> {
    let (rows, columns) = matrix.dims2()?;
    let wide = in_type(matrix, DType::F32)?;
    let values = read::<f32>(&wide)?;
    let mut bytes = vec![0; rows * stride(columns)];
    bytes.par_chunks_mut(stride(columns)).zip(values.par_chunks(columns)).for_each(|(bytes, values)| {
        let scale = scale_for(values.iter().copied(), i8::MAX.into());
        bytes.iter_mut().zip(values).for_each(|(byte, value)| *byte = rounded(value / scale) as u8);
        bytes[stride(columns) - STEP..][..4].copy_from_slice(&scale.to_ne_bytes());
    });
    Tensor::from_vec(bytes, (rows, stride(columns)), &Device::Cpu)?.narrow(1, 0, columns)
}

/// The values that it stands for, in float32.
pub fn dequantize(matrix: &Tensor) -> Result<Tensor> {
    with_rows(matrix, |rows| {
        let mut values = vec![0.0; rows.count * rows.columns];
        values.par_chunks_mut(rows.columns).enumerate().for_each(|(at, values)| {
            let scale = rows.scale(at);
            values.iter_mut().zip(rows.row(at)).for_each(|(value, &byte)| *value = f32::from(byte as i8) * scale);
        });
        Tensor::from_vec(values, matrix.shape(), &Device::Cpu)
    })
}

#[derive(Clone, Copy)]
struct Rows<'a> {
    bytes: &'a [u8],
    count: usize,
    columns: usize,
}

impl<'a> Rows<'a> {
    #[inline(always)]
    fn row(self, at: usize) -> &'a [u8] {
        &self.bytes[at * stride(self.columns)..][..stride(self.columns) - STEP]
    }

    #[inline(always)]
    fn scale(self, at: usize) -> f32 {
        bytemuck::pod_read_unaligned(&self.bytes[(at + 1) * stride(self.columns) - STEP..][..4])
    }

    /// So many columns from `first`, as rows with a scale of 1.
    fn transposed(self, first: usize, count: usize) -> Vec<u8> {
        let step = stride(self.count);
        let mut bytes = vec![0; count * stride(self.count)];
        for start in (0..self.count).step_by(8) {
            let rows: [&[u8]; 8] =
                std::array::from_fn(|at| &self.row((start + at).min(self.count - 1))[first..][..count]);
            for (column, out) in bytes.chunks_exact_mut(step).enumerate() {
                let word = rows.iter().rev().fold(0, |word, row| word << 8 | u64::from(row[column]));
                out[start..start + 8].copy_from_slice(&word.to_le_bytes());
            }
        }
        bytes.chunks_exact_mut(step).for_each(|row| row[step - STEP..][..4].copy_from_slice(&1f32.to_ne_bytes()));
        bytes
    }
}

fn with_rows<T>(matrix: &Tensor, work: impl FnOnce(Rows) -> Result<T>) -> Result<T> {
    let (count, columns) = matrix.dims2()?;
    let (storage, layout) = matrix.storage_and_layout();
    let Storage::Cpu(CpuStorage::U8(bytes)) = &*storage else { bail!("expected 8 bits on the CPU, not {matrix:?}") };
    let bytes = &bytes[layout.start_offset()..];
    require!(layout.stride() == [stride(columns), 1] && bytes.len() >= count * stride(columns));
    work(Rows { bytes, count, columns })
}

/// `scale × a × b` in float32, where `b` is from [`quantize`], or its transpose.
pub fn matmul(scale: f32, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let a = in_type(a, DType::F32)?;
    let is_transposed = b.stride()[0] == 1;
    let (rows, terms) = a.dims2()?;
    let outputs = b.dim(1)?;
    require!(terms == b.dim(0)?);
    with_rows(&if is_transposed { b.t()? } else { b.clone() }, |matrix| {
        // Where the terms run down the matrix, so do its scales, and the operand takes them.
        let factors: Vec<f32> =
            (0..terms).map(|at| if is_transposed { scale } else { scale * matrix.scale(at) }).collect();
        let operand = round_rows(&read::<f32>(&a)?, &factors);
        let mut c = Output::new((rows, outputs));
        let threads = threads_for(rows * terms * outputs);
        let tasks = (terms * outputs).div_ceil(BLOCK_BYTES).next_multiple_of(threads).min(outputs.div_ceil(OUTPUTS));
        let results = c.shared();
        for_tasks(tasks, |task| {
            let own = part(task, tasks, outputs, OUTPUTS);
            let copy = if is_transposed { Vec::new() } else { matrix.transposed(own.start, own.len()) };
            let bytes = if is_transposed { &matrix.bytes[own.start * stride(terms)..] } else { &copy };
            let block = Rows { bytes, count: own.len(), columns: terms };
            let results = Shared(results.at(own.start));
            vectorized(
                here!(),
                #[inline(always)]
                // SAFETY: `c` has a row for each of the operand's, and these columns are this task's alone.
                || unsafe { multiply_block(&operand, block, results, outputs) },
            );
        });
        // SAFETY: the tasks cover every column, in every row.
        unsafe { c.finish() }
    })
}

/// `values × factors` in 16 bits, laid out as a matrix's rows are.
fn round_rows(values: &[f32], factors: &[f32]) -> Vec<i16> {
    let terms = factors.len();
    let width = stride(factors.len());
    let mut integers = vec![0; values.len() / terms * width];
    for_rows(
        here!(),
        &mut integers,
        width,
        #[inline(always)]
        |row, integers| {
            let scaled = || values[row * terms..][..terms].iter().zip(factors).map(|(value, factor)| value * factor);
            let scale = scale_for(scaled(), i16::MAX - 1);
            integers
                .iter_mut()
                .zip(scaled())
                .for_each(|(integer, value)| *integer = rounded(value * scale.recip()) as i16);
            integers[width - STEP..][..2].copy_from_slice(&bytemuck::cast::<f32, [i16; 2]>(scale));
        },
    );
    integers
}

/// # Safety
/// From `results`, rows that are `width` apart may be written: one for each of the operand's, with `block.count`
/// floats.
#[inline(always)]
unsafe fn multiply_block(operand: &[i16], block: Rows, results: Shared, width: usize) {
    let step = stride(block.columns);
    for (group, rows) in operand.chunks(ROWS * step).enumerate() {
        let results = Shared(results.at(group * ROWS * width));
        // SAFETY: the caller's promise.
        unsafe {
            match rows.len() / step {
                1 => multiply_rows::<1>(rows, block, results, width),
                2 => multiply_rows::<2>(rows, block, results, width),
                3 => multiply_rows::<3>(rows, block, results, width),
                4 => multiply_rows::<4>(rows, block, results, width),
                _ => multiply_rows::<ROWS>(rows, block, results, width),
            }
        }
    }
}

/// # Safety
/// As for [`multiply_block`], with `R` rows.
#[inline(always)]
unsafe fn multiply_rows<const R: usize>(operand: &[i16], block: Rows, results: Shared, width: usize) {
    let step = stride(block.columns);
    let rows: [&[i16]; R] = std::array::from_fn(|at| &operand[at * step..][..step - STEP]);
    let scales: [f32; R] =
        std::array::from_fn(|at| bytemuck::cast([0, 1].map(|half| operand[(at + 1) * step - STEP + half])));
    for first in (0..block.count).step_by(OUTPUTS) {
        // One past the last repeats it.
        let outputs: [usize; OUTPUTS] = std::array::from_fn(|at| (first + at).min(block.count - 1));
        let mut sums = [[0.0; OUTPUTS]; R];
        for start in (0..step - STEP).step_by(DEPTH) {
            let terms = start..(start + DEPTH).min(step - STEP);
            let more = tile(rows.map(|row| &row[terms.clone()]), outputs.map(|at| &block.row(at)[terms.clone()]));
            sums.as_flattened_mut().iter_mut().zip(more.as_flattened()).for_each(|(sum, more)| *sum += more);
        }
        for (column, output) in outputs.into_iter().enumerate() {
            for row in 0..R {
                // SAFETY: the caller's promise.
                unsafe {
                    results.at(row * width + output).write(sums[row][column] * scales[row] * block.scale(output))
                };
            }
        }
    }
}

/// Each row's product with each row of weights.
#[inline(always)]
fn tile<const R: usize>(rows: [&[i16]; R], weights: [&[u8]; OUTPUTS]) -> [[f32; OUTPUTS]; R] {
    #[cfg(target_arch = "x86_64")]
    if let Some(simd) = pulp::x86::V3::try_new() {
        return tile_avx2(simd, rows, weights);
    }
    tile_portable(rows, weights)
}

#[inline(always)]
fn tile_portable<const R: usize>(rows: [&[i16]; R], weights: [&[u8]; OUTPUTS]) -> [[f32; OUTPUTS]; R] {
    let product = |row: &[i16], weights: &[u8]| {
        let mut lanes = [0i32; LANES];
        for (row, weights) in row.as_chunks::<STEP>().0.iter().zip(weights.as_chunks::<STEP>().0) {
            let term = |at: usize| i32::from(row[at]) * i32::from(weights[at] as i8);
            lanes.iter_mut().enumerate().for_each(|(at, sum)| *sum = sum.wrapping_add(term(2 * at) + term(2 * at + 1)));
        }
        let [a, b, c, d, e, f, g, h] = lanes.map(|lane| lane as f32);
        ((a + b) + (c + d)) + ((e + f) + (g + h))
    };
    rows.map(|row| weights.map(|weights| product(row, weights)))
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn tile_avx2<const R: usize>(simd: pulp::x86::V3, rows: [&[i16]; R], weights: [&[u8]; OUTPUTS]) -> [[f32; OUTPUTS]; R] {
    let pulp::x86::V3 { avx, avx2, sse, .. } = simd;
    let terms = weights[0].len();
    assert!(terms.is_multiple_of(STEP) && weights[1].len() == terms && rows.iter().all(|row| row.len() == terms));
    let mut lanes = [[avx._mm256_setzero_si256(); OUTPUTS]; R];
    for at in (0..terms).step_by(STEP) {
        let mut wide = lanes[0];
        for (wide, weights) in wide.iter_mut().zip(weights) {
            // SAFETY: the assertion covers a step from `at`.
            *wide = avx2._mm256_cvtepi8_epi16(unsafe {
                weights.as_ptr().add(at).cast::<std::arch::x86_64::__m128i>().read_unaligned()
            });
        }
        for (lanes, row) in lanes.iter_mut().zip(rows) {
            // SAFETY: as above.
            let values = unsafe { row.as_ptr().add(at).cast::<std::arch::x86_64::__m256i>().read_unaligned() };
            for (sum, wide) in lanes.iter_mut().zip(wide) {
                *sum = avx2._mm256_add_epi32(*sum, avx2._mm256_madd_epi16(values, wide));
            }
        }
    }
    let mut sums = [[0.0; OUTPUTS]; R];
    for (sums, [first, second]) in sums.iter_mut().zip(lanes) {
        let pairs = avx._mm256_hadd_ps(avx._mm256_cvtepi32_ps(first), avx._mm256_cvtepi32_ps(second));
        let fours = avx._mm256_hadd_ps(pairs, pairs);
        let whole: [f32; 4] =
            bytemuck::cast(sse._mm_add_ps(avx._mm256_castps256_ps128(fours), avx._mm256_extractf128_ps::<1>(fours)));
        *sums = [whole[0], whole[1]];
    }
    sums
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Cpu, Kernels, Reference};

    fn wavy(rows: usize, columns: usize, rate: f32) -> Tensor {
        let value = |at: usize| (at as f32 * rate).sin() * (1 + at / columns % 7) as f32;
        Tensor::from_iter((0..rows * columns).map(value), &Device::Cpu).unwrap().reshape((rows, columns)).unwrap()
    }

    fn error(got: &Tensor, want: &Tensor) -> f32 {
        let norm = |x: &Tensor| x.sqr().unwrap().sum_all().unwrap().to_scalar::<f32>().unwrap().sqrt();
        norm(&(got - want).unwrap()) / norm(want)
    }

    #[test]
    fn products_in_both_directions_are_those_of_the_values_that_a_matrix_stands_for() {
        for (rows, terms, outputs) in [(1, 3, 2), (7, 50, 33), (13, 4200, 70), (4, 37, 4111)] {
            let weights = wavy(outputs, terms, 0.37);
            let small = quantize(&weights).unwrap();
            let reference = Reference::beside(&Cpu);
            let wide = dequantize(&small).unwrap();
            assert!(error(&wide, &weights) < 0.005);
            for (a, b, want) in [
                (wavy(rows, terms, 0.37), small.t().unwrap(), wide.t().unwrap()),
                (wavy(rows, outputs, 0.37 * terms as f32), small, wide),
            ] {
                let got = Cpu.matmul(&a, &b, DType::F32).unwrap();
                assert!(
                    error(&got, &reference.matmul(&a, &want, DType::F32).unwrap()) < 2e-4,
                    "{rows} {terms} {outputs}"
                );
                let alone = Cpu.matmul(&a.narrow(0, rows - 1, 1).unwrap(), &b, DType::F32).unwrap();
                assert_eq!(alone.to_vec2::<f32>().unwrap()[0], got.to_vec2::<f32>().unwrap()[rows - 1]);
                assert!(
                    Cpu.matmul(&(a * f64::NAN).unwrap(), &b, DType::F32).unwrap().to_vec2::<f32>().unwrap()[0][0]
                        .is_nan()
                );
            }
        }
    }

    #[test]
    fn the_largest_terms_do_not_overflow_and_every_tile_gives_the_same_bits() {
        let row: Vec<i16> = (0..DEPTH).map(|at| i16::MAX - (at % 5) as i16).collect();
        let (most, mixed): (_, Vec<u8>) = (vec![i8::MAX as u8; DEPTH], (0..DEPTH).map(|at| (at * at) as u8).collect());
        let sums = tile([&row], [&most, &mixed]);
        assert_eq!(sums, tile_portable([&row], [&most, &mixed]));
        assert!((sums[0][0] / (32765.0 * 127.0 * DEPTH as f32) - 1.0).abs() < 1e-6);
    }
}
