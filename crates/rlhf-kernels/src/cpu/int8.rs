//! int8 quantization of frozen matrices, and the integer GEMM that multiplies by them.
//!
//! Each row of a matrix has its own scale. The activations are rounded to int16, with a scale for each row, which keeps
//! the outliers that int8 would lose. Integer sums are exact, so a row's result depends neither on the other rows nor
//! on the instruction set.

use candle_core::{CpuStorage, DType, Device, Result, Storage, Tensor, bail};
use rayon::prelude::*;

use super::dispatch::{here, vectorized};
use super::elementwise::cast;
use super::memory::{SharedPtr, UninitTensor, for_rows, read};
use super::tasks::{run_tasks, split_range, threads_for};
use crate::{Int8Matrix, Weight, require};

/// The number of terms that one vector instruction multiplies.
const STEP: usize = 16;
/// The number of partial sums. Each takes two of a step's terms.
const LANES: usize = STEP / 2;
/// The largest number of terms whose int32 sums cannot overflow.
const DEPTH: usize = 4096;
/// A register tile covers `ROWS` rows of the activations and `OUTPUTS` rows of the weight.
const ROWS: usize = 5;
const OUTPUTS: usize = 2;
/// The part of the weight that one task multiplies by: about half of an L2 cache.
const BLOCK_BYTES: usize = 1 << 17;

/// The distance between rows. A row is padded with zeros to a whole step, and then by one spare step, which keeps rows
/// whose length is a power of two from competing for the same cache sets.
fn stride(columns: usize) -> usize {
    columns.next_multiple_of(STEP) + STEP
}

/// Returns the scale that maps the largest magnitude among `values` to `limit`. It is not finite if any value is not.
#[inline(always)]
fn scale_for(values: impl Iterator<Item = f32>, limit: i16) -> f32 {
    let largest = values.fold(0, |largest, value| largest.max(value.abs().to_bits()));
    f32::from_bits(largest) / f32::from(limit) + f32::MIN_POSITIVE
}

/// Rounds to the nearest integer, which is in the low bits of the result. Adding 1.5 × 2²³ leaves no bits for a
/// fraction; a cast would not vectorise.
#[inline(always)]
fn rounded(value: f32) -> u32 {
    (value + 12_582_912.0).to_bits()
}

/// Quantizes a matrix to int8, with a scale for each row.
pub fn quantize(matrix: &Tensor) -> Result<Weight> {
    let (rows, columns) = matrix.dims2()?;
    let matrix = cast(matrix, DType::F32)?;
    let values = read::<f32>(&matrix)?;
    let mut bytes = vec![0; rows * stride(columns)];
    let quantize_row = |(bytes, values): (&mut [u8], &[f32])| {
        let scale = scale_for(values.iter().copied(), i8::MAX.into());
        for (byte, value) in bytes.iter_mut().zip(values) {
            *byte = rounded(value / scale) as u8;
        }
        scale
    };
    let scales: Vec<f32> =
        bytes.par_chunks_mut(stride(columns)).zip(values.par_chunks(columns)).map(quantize_row).collect();
    let padded = Tensor::from_vec(bytes, (rows, stride(columns)), &Device::Cpu)?;
    Ok(Weight::Int8(Int8Matrix {
        values: padded.narrow(1, 0, columns)?,
        scales: Tensor::from_vec(scales, rows, &Device::Cpu)?,
        is_transposed: false,
    }))
}

impl Int8Matrix {
    /// Returns `values × scales` in float32.
    pub(crate) fn dequantize(&self) -> Result<Tensor> {
        let dense = with_rows(self, |rows| {
            let mut values = vec![0.0; rows.count * rows.columns];
            values.par_chunks_mut(rows.columns).enumerate().for_each(|(row, values)| {
                let scale = rows.scale(row);
                for (value, &byte) in values.iter_mut().zip(rows.row(row)) {
                    *value = f32::from(byte as i8) * scale;
                }
            });
            Tensor::from_vec(values, self.values.shape(), &Device::Cpu)
        })?;
        if self.is_transposed { dense.t() } else { Ok(dense) }
    }
}

/// Borrowed rows of an int8 matrix, [`stride`] bytes apart.
#[derive(Clone, Copy)]
struct Rows<'a> {
    bytes: &'a [u8],
    /// The scale of each row, or `None` if the scales were folded into the activations.
    scales: Option<&'a [f32]>,
    count: usize,
    columns: usize,
}

impl<'a> Rows<'a> {
    #[inline(always)]
    fn row(self, index: usize) -> &'a [u8] {
        &self.bytes[index * stride(self.columns)..][..stride(self.columns) - STEP]
    }

    #[inline(always)]
    fn scale(self, index: usize) -> f32 {
        self.scales.map_or(1.0, |scales| scales[index])
    }

    /// Copies `count` columns, starting at `first`, into padded rows.
    fn transposed(self, first: usize, count: usize) -> Vec<u8> {
        let step = stride(self.count);
        let mut bytes = vec![0; count * stride(self.count)];
        for start in (0..self.count).step_by(8) {
            let rows: [&[u8]; 8] =
                std::array::from_fn(|index| &self.row((start + index).min(self.count - 1))[first..][..count]);
            for (column, out) in bytes.chunks_exact_mut(step).enumerate() {
                let word = rows.iter().rev().fold(0, |word, row| word << 8 | u64::from(row[column]));
                out[start..start + 8].copy_from_slice(&word.to_le_bytes());
            }
        }
        bytes
    }
}

/// Calls `work` with the rows of `matrix` in their stored orientation.
fn with_rows<T>(matrix: &Int8Matrix, work: impl FnOnce(Rows) -> Result<T>) -> Result<T> {
    let (count, columns) = matrix.values.dims2()?;
    let (storage, layout) = matrix.values.storage_and_layout();
    let Storage::Cpu(CpuStorage::U8(bytes)) = &*storage else { bail!("expected 8 bits on the CPU, not {matrix:?}") };
    let bytes = &bytes[layout.start_offset()..];
    let scales = read::<f32>(&matrix.scales)?;
    require!(layout.stride() == [stride(columns), 1] && bytes.len() >= count * stride(columns));
    require!(scales.len() == count);
    work(Rows { bytes, scales: Some(&scales[..]), count, columns })
}

/// Returns `scale × a × b` in float32.
pub fn matmul(scale: f32, a: &Tensor, b: &Int8Matrix) -> Result<Tensor> {
    let a = cast(a, DType::F32)?;
    let is_transposed = b.is_transposed;
    let (rows, terms) = a.dims2()?;
    let (b_rows, outputs) = b.dims2()?;
    require!(terms == b_rows);
    with_rows(b, |matrix| {
        // In the backward pass `b` is not transposed, so each term has its own scale. Those are folded into `a`.
        let factors: Vec<f32> =
            (0..terms).map(|index| if is_transposed { scale } else { scale * matrix.scale(index) }).collect();
        let operand = round_rows(&read::<f32>(&a)?, &factors);
        let mut c = UninitTensor::new((rows, outputs));
        let threads = threads_for(rows * terms * outputs);
        let tasks = (terms * outputs).div_ceil(BLOCK_BYTES).next_multiple_of(threads).min(outputs.div_ceil(OUTPUTS));
        let results = c.shared();
        run_tasks(tasks, |task| {
            let columns = split_range(task, tasks, outputs, OUTPUTS);
            let copy;
            let block = if is_transposed {
                let bytes = &matrix.bytes[columns.start * stride(terms)..];
                let scales = matrix.scales.map(|scales| &scales[columns.start..]);
                Rows { bytes, scales, count: columns.len(), columns: terms }
            } else {
                copy = matrix.transposed(columns.start, columns.len());
                Rows { bytes: &copy, scales: None, count: columns.len(), columns: terms }
            };
            let results = SharedPtr(results.at(columns.start));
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

/// Rounds each row of `values × factors` to int16. Rows are [`stride`] apart, and the spare step of each starts with
/// its float32 scale.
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

/// Multiplies every row of `operand` by every row of `block`.
///
/// # Safety
/// `results` must point to one writable row of `block.count` floats for each row of `operand`, `width` floats apart.
#[inline(always)]
unsafe fn multiply_block(operand: &[i16], block: Rows, results: SharedPtr, width: usize) {
    let step = stride(block.columns);
    for (group, rows) in operand.chunks(ROWS * step).enumerate() {
        let results = SharedPtr(results.at(group * ROWS * width));
        // SAFETY: the caller guarantees that these rows of `results` are writable.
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
unsafe fn multiply_rows<const R: usize>(operand: &[i16], block: Rows, results: SharedPtr, width: usize) {
    let step = stride(block.columns);
    let rows: [&[i16]; R] = std::array::from_fn(|index| &operand[index * step..][..step - STEP]);
    let scales: [f32; R] =
        std::array::from_fn(|index| bytemuck::cast([0, 1].map(|half| operand[(index + 1) * step - STEP + half])));
    for first in (0..block.count).step_by(OUTPUTS) {
        // An index past the end repeats the last row.
        let outputs: [usize; OUTPUTS] = std::array::from_fn(|index| (first + index).min(block.count - 1));
        let mut sums = [[0.0; OUTPUTS]; R];
        for start in (0..step - STEP).step_by(DEPTH) {
            let terms = start..(start + DEPTH).min(step - STEP);
            let partials =
                tile(rows.map(|row| &row[terms.clone()]), outputs.map(|index| &block.row(index)[terms.clone()]));
            for (sum, partial) in sums.as_flattened_mut().iter_mut().zip(partials.as_flattened()) {
                *sum += partial;
            }
        }
        for (column, output) in outputs.into_iter().enumerate() {
            for row in 0..R {
                // SAFETY: the caller guarantees that this element of `results` is writable.
                unsafe {
                    results.at(row * width + output).write(sums[row][column] * scales[row] * block.scale(output))
                };
            }
        }
    }
}

/// Returns the dot product of each of `rows` with each row of `weights`.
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
            let term = |index: usize| i32::from(row[index]) * i32::from(weights[index] as i8);
            lanes
                .iter_mut()
                .enumerate()
                .for_each(|(index, sum)| *sum = sum.wrapping_add(term(2 * index) + term(2 * index + 1)));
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
    for index in (0..terms).step_by(STEP) {
        let mut wide = lanes[0];
        for (wide, weights) in wide.iter_mut().zip(weights) {
            // SAFETY: the assertion covers one step from `index`.
            *wide = avx2._mm256_cvtepi8_epi16(unsafe {
                weights.as_ptr().add(index).cast::<std::arch::x86_64::__m128i>().read_unaligned()
            });
        }
        for (lanes, row) in lanes.iter_mut().zip(rows) {
            // SAFETY: as above.
            let values = unsafe { row.as_ptr().add(index).cast::<std::arch::x86_64::__m256i>().read_unaligned() };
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
        let value = |index: usize| (index as f32 * rate).sin() * (1 + index / columns % 7) as f32;
        Tensor::from_iter((0..rows * columns).map(value), &Device::Cpu).unwrap().reshape((rows, columns)).unwrap()
    }

    fn error(got: &Tensor, want: &Tensor) -> f32 {
        let norm = |x: &Tensor| x.sqr().unwrap().sum_all().unwrap().to_scalar::<f32>().unwrap().sqrt();
        norm(&(got - want).unwrap()) / norm(want)
    }

    #[test]
    fn forward_and_backward_gemms_match_the_dequantized_matrix() {
        let reference = Reference::matching(&Cpu);
        for (rows, terms, outputs) in [(1, 3, 2), (7, 50, 33), (13, 4200, 70), (4, 37, 4111)] {
            let original = wavy(outputs, terms, 0.37);
            let quantized = quantize(&original).unwrap();
            assert!(error(&quantized.to_dense().unwrap(), &original) < 0.005);

            let forward = (wavy(rows, terms, 0.37), quantized.t().unwrap());
            let backward = (wavy(rows, outputs, 0.37 * terms as f32), quantized);
            for (a, b) in [forward, backward] {
                let got = Cpu.matmul(&a, &b, DType::F32).unwrap();
                let want = reference.matmul(&a, &b, DType::F32).unwrap();
                assert!(error(&got, &want) < 2e-4, "{rows} {terms} {outputs}");

                let last_row = Cpu.matmul(&a.narrow(0, rows - 1, 1).unwrap(), &b, DType::F32).unwrap();
                assert_eq!(last_row.to_vec2::<f32>().unwrap()[0], got.to_vec2::<f32>().unwrap()[rows - 1]);

                let from_nan = Cpu.matmul(&(a * f64::NAN).unwrap(), &b, DType::F32).unwrap();
                assert!(from_nan.to_vec2::<f32>().unwrap()[0][0].is_nan());
            }
        }
    }

    #[test]
    fn a_view_of_some_rows_keeps_their_scales() {
        let quantized = quantize(&wavy(9, 20, 0.37)).unwrap();
        let got = quantized.narrow_rows(3, 4).unwrap().to_dense().unwrap();
        let want = quantized.to_dense().unwrap().narrow(0, 3, 4).unwrap();
        assert_eq!(got.to_vec2::<f32>().unwrap(), want.to_vec2::<f32>().unwrap());
    }

    #[test]
    fn the_largest_terms_do_not_overflow_and_every_tile_gives_the_same_bits() {
        let row: Vec<i16> = (0..DEPTH).map(|index| i16::MAX - (index % 5) as i16).collect();
        let largest = vec![i8::MAX as u8; DEPTH];
        let mixed: Vec<u8> = (0..DEPTH).map(|index| (index * index) as u8).collect();
        let sums = tile([&row], [&largest, &mixed]);
        assert_eq!(sums, tile_portable([&row], [&largest, &mixed]));
        assert!((sums[0][0] / (32765.0 * 127.0 * DEPTH as f32) - 1.0).abs() < 1e-6);
    }
}
