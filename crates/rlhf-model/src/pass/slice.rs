//! One rank's part of a packed batch. Under sequence parallelism, each rank takes an equal range of the rows. Otherwise
//! the slice is the whole batch.

use std::ops::Range;

use anyhow::Result;
use rlhf_dist::ProcessGroup;
use rlhf_kernels::{Heads, Indices, Segment, TokenMask};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::layers::{ResponseRows, UlyssesAttention};
use crate::pass::pack::PackedBatch;

pub(crate) struct PackSlice {
    /// The sequence-parallel group.
    group: ProcessGroup,
    /// This rank's rows of the packed batch. Any rows past the end of the batch are padding.
    pub rows: Range<usize>,
    /// The token id of each local row, `[rows]`.
    pub tokens: Indices,
    /// The position of each local row in its sequence, `[rows]`.
    pub positions: Indices,
    pub ulysses: UlyssesAttention,
    /// The local row that predicts each local output, `[local outputs]`. A slice without outputs gets a dummy one,
    /// because no kernel accepts an empty tensor.
    pub predictors: Indices,
    /// The response token of each local output, `[local outputs]`.
    pub targets: Vec<u32>,
    /// The mask of each local output. It is empty if no output is constrained.
    pub token_masks: Vec<Option<TokenMask>>,
    /// The index of each local output among the outputs of the packed batch. The dummy is not listed.
    output_indices: Vec<usize>,
    /// The outputs that count towards the routers' load balancing.
    pub balanced_outputs: ResponseRows,
}

impl PackSlice {
    pub fn new(heads: &[Heads], pack: &PackedBatch, group: ProcessGroup) -> Self {
        let length = pack.tokens.len().div_ceil(group.size());
        let rows = group.rank() * length..(group.rank() + 1) * length;
        let local_rows_of = |values: &[u32]| rows.clone().map(|row| values.get(row).copied().unwrap_or(0)).collect();
        let mut segments = pack.segments.clone();
        for padding in pack.tokens.len()..length * group.size() {
            segments.push(Segment { rows: padding..padding + 1, context: Vec::new() });
        }

        let mut output_indices = Vec::new();
        let mut predictors = Vec::new();
        let mut targets = Vec::new();
        let mut sequences = Vec::new();
        for (output, &predictor) in pack.predictors.iter().enumerate() {
            if rows.contains(&(predictor as usize)) {
                output_indices.push(output);
                predictors.push(predictor - rows.start as u32);
                targets.push(pack.targets[output]);
                sequences.push(pack.sequences[output]);
            }
        }
        if output_indices.is_empty() {
            predictors.push(0);
            targets.push(0);
        }
        Self {
            group,
            token_masks: output_indices.iter().filter_map(|&output| pack.token_masks.get(output).cloned()).collect(),
            balanced_outputs: ResponseRows { sequences, rows: predictors.clone() },
            tokens: local_rows_of(&pack.tokens),
            positions: local_rows_of(&pack.positions),
            ulysses: UlyssesAttention::new(heads, segments.into_iter().collect(), group, length),
            predictors: predictors.into_iter().collect(),
            targets,
            output_indices,
            rows,
        }
    }

    /// All-gathers a result for each local output into a result for each output of the packed batch.
    pub fn gather_outputs<T: Serialize + DeserializeOwned>(&self, local: Vec<T>) -> Result<Vec<T>> {
        let local: Vec<(usize, T)> = self.output_indices.iter().copied().zip(local).collect();
        let mut all: Vec<(usize, T)> = self.group.all_gather_object(local)?.into_iter().flatten().collect();
        all.sort_by_key(|(output, _)| *output);
        Ok(all.into_iter().map(|(_, result)| result).collect())
    }

    /// Selects the local outputs' entries from a value for each output of the packed batch. The dummy output gets 0.
    pub fn select_outputs(&self, all: &[f32]) -> Vec<f32> {
        let mut local: Vec<f32> = self.output_indices.iter().map(|&output| all[output]).collect();
        local.resize(self.targets.len(), 0.0);
        local
    }
}
