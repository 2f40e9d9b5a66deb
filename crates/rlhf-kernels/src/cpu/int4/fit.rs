//! Chooses each group's scale and minimum, and rounds its weights to levels.

use candle_core::{DType, Device, Result, Tensor};
use half::bf16;

use super::{GROUP, GROUP_BYTES, LEVEL_SHIFT, LEVELS_PER_WORD, WORDS_PER_GROUP};
use crate::cpu::dispatch::here;
use crate::cpu::element::{Element, Precision};
use crate::cpu::elementwise::cast;
use crate::cpu::memory::{SharedPtr, for_rows, read};
use crate::cpu::transpose::MAX_LANES;

const MAX_LEVEL: f32 = 15.0;
/// How often a group's scale and minimum are refitted to its levels by least squares.
const REFITS: usize = 2;

/// The groups that are fitted together, one in each SIMD lane. A single group would be bound by its reductions' latency.
const GROUPS_PER_BATCH: usize = MAX_LANES;

/// One number for each group of a batch.
type PerGroup = [f32; GROUPS_PER_BATCH];

/// The scales and minimums of a batch of groups.
struct GroupScales {
    scales: PerGroup,
    minimums: PerGroup,
}

impl GroupScales {
    /// Returns scales that span each group's values, refitted to reduce their squared error. The results are rounded to
    /// bfloat16.
    #[inline(always)]
    fn fit(values: &[PerGroup; GROUP]) -> Self {
        let mut minimums = values[0];
        let mut maximums = values[0];
        let mut means = [0.0; GROUPS_PER_BATCH];
        for values in values {
            for (group, &value) in values.iter().enumerate() {
                minimums[group] = minimums[group].min(value);
                maximums[group] = maximums[group].max(value);
                means[group] += value / GROUP as f32;
            }
        }
        let mut fitted = Self { scales: maximums, minimums };
        for (scale, minimum) in fitted.scales.iter_mut().zip(minimums) {
            *scale = (*scale - minimum) / MAX_LEVEL;
        }
        for _ in 0..REFITS {
            fitted = Self::least_squares(values, &means, &fitted.levels(values));
        }
        fitted
    }

    /// Regresses each group's values on its levels.
    #[inline(always)]
    fn least_squares(values: &[PerGroup; GROUP], means: &PerGroup, levels: &[PerGroup; GROUP]) -> Self {
        let mut level_sums = [0.0; GROUPS_PER_BATCH];
        let mut squares = [0.0; GROUPS_PER_BATCH];
        let mut products = [0.0; GROUPS_PER_BATCH];
        for (values, levels) in values.iter().zip(levels) {
            for group in 0..GROUPS_PER_BATCH {
                level_sums[group] += levels[group];
                squares[group] += levels[group] * levels[group];
                products[group] += levels[group] * (values[group] - means[group]);
            }
        }
        let mut fitted = Self { scales: *means, minimums: *means };
        for group in 0..GROUPS_PER_BATCH {
            let mean_level = level_sums[group] / GROUP as f32;
            let spread = squares[group] - level_sums[group] * mean_level;
            let scale = if spread > 0.0 { bf16::round(products[group] / spread).widen() } else { 0.0 };
            fitted.scales[group] = scale;
            // A value that is not finite makes the minimum so too, and is therefore not hidden.
            fitted.minimums[group] = bf16::round(means[group] - scale * mean_level).widen();
        }
        fitted
    }

    /// Returns the nearest level to each value.
    #[inline(always)]
    fn levels(&self, values: &[PerGroup; GROUP]) -> [PerGroup; GROUP] {
        let mut inverses = self.scales;
        for scale in &mut inverses {
            *scale = if *scale > f32::MIN_POSITIVE { scale.recip() } else { 0.0 };
        }
        let mut levels = *values;
        for levels in &mut levels {
            for (group, level) in levels.iter_mut().enumerate() {
                *level = ((*level - self.minimums[group]) * inverses[group]).clamp(0.0, MAX_LEVEL).round_ties_even();
            }
        }
        levels
    }
}

/// Quantizes up to a batch of groups. A short last group repeats its values.
#[inline(always)]
fn quantize_batch(floats: &[f32], bytes: &mut [[u8; GROUP_BYTES]]) -> GroupScales {
    let mut values = [[0.0; GROUPS_PER_BATCH]; GROUP];
    for (group, floats) in floats.chunks(GROUP).enumerate() {
        let floats: [f32; GROUP] =
            floats.try_into().unwrap_or_else(|_| std::array::from_fn(|index| floats[index % floats.len()]));
        for (values, value) in values.iter_mut().zip(floats) {
            values[group] = value;
        }
    }
    let fitted = GroupScales::fit(&values);
    let mut words = [[0; GROUPS_PER_BATCH]; WORDS_PER_GROUP];
    for (index, levels) in fitted.levels(&values).iter().enumerate() {
        for (word, level) in words[index / LEVELS_PER_WORD].iter_mut().zip(levels) {
            *word |= ((level + 16.0).to_bits() >> LEVEL_SHIFT & 15) << (4 * (index % LEVELS_PER_WORD));
        }
    }
    for (group, bytes) in bytes.iter_mut().enumerate() {
        for (bytes, words) in bytes.as_chunks_mut::<4>().0.iter_mut().zip(&words) {
            *bytes = words[group].to_le_bytes();
        }
    }
    fitted
}

/// Returns the values and the scales of a matrix in [`Quantization::Int4`](crate::Quantization::Int4).
pub fn quantize(matrix: &Tensor) -> Result<[Tensor; 2]> {
    let (rows, columns) = matrix.dims2()?;
    let matrix = cast(matrix, DType::F32)?;
    let floats = read::<f32>(&matrix)?;
    let floats = &floats[..];
    let groups = columns.div_ceil(GROUP);
    let mut bytes = vec![0_u8; rows * groups * GROUP_BYTES];
    let mut scales = vec![[bf16::ZERO; 2]; rows * groups];
    let scales_ptr = SharedPtr(scales.as_mut_ptr());
    for_rows(
        here!(),
        &mut bytes,
        groups * GROUP_BYTES,
        #[inline(always)]
        |row, bytes| {
            let row_values = floats[row * columns..][..columns].chunks(GROUPS_PER_BATCH * GROUP);
            let row_bytes = bytes.as_chunks_mut::<GROUP_BYTES>().0.chunks_mut(GROUPS_PER_BATCH);
            for (batch, (values, bytes)) in row_values.zip(row_bytes).enumerate() {
                let GroupScales { scales, minimums } = quantize_batch(values, bytes);
                for group in 0..bytes.len() {
                    let stored = scales_ptr.at(row * groups + batch * GROUPS_PER_BATCH + group);
                    // SAFETY: `scales` has an element for each group, and each row belongs to one task.
                    unsafe { stored.write([scales[group], minimums[group]].map(bf16::round)) };
                }
            }
        },
    );
    Ok([
        Tensor::from_vec(bytes, (rows, groups * GROUP_BYTES), &Device::Cpu)?,
        Tensor::from_vec(scales.into_flattened(), (rows, 2 * groups), &Device::Cpu)?,
    ])
}
