//! The weights as the kernels read them, prepared one unit at a time.
//!
//! A parameter's *working copy* is on the device, and in the kernels' precision if it is a matrix. It is refreshed in
//! place after an update, so captured CUDA graphs stay valid. With offloading, it is freed when the model's work is
//! done. With sharded weights, the working copies are all-gathered for as long as their unit is *held*.

use std::collections::HashMap;
use std::sync::{MutexGuard, PoisonError};

use anyhow::Result;
use candle_core::{DType, Tensor};
use rlhf_core::Sharded;
use rlhf_dist::PendingCollective;
use rlhf_kernels::{PendingFetch, Weight};

use crate::params::shard::assemble;
use crate::params::{ParamId, ParamStore};

#[derive(Default)]
pub(super) struct WorkingCopies {
    /// The working copy of each parameter, or of its shard.
    copies: Vec<Option<Tensor>>,
    /// For each parameter, whether its working copy has the current weights.
    is_current: Vec<bool>,
    /// For each sharded parameter of a held unit, the all-gathered working copy.
    gathered: Vec<Option<Tensor>>,
    /// The fused matrices, whose rows are several working copies, by the index of their first parameter.
    fused: HashMap<usize, Tensor>,
    /// The number of live [`UnitGuard`]s of each unit.
    holds: Vec<usize>,
    /// The unit that is expected next, and its copy from the host.
    fetching: Option<(usize, PendingFetch)>,
    /// The unit that is expected next, and its all-gathers.
    prefetched: Option<(usize, Vec<PendingCollective>)>,
}

impl WorkingCopies {
    pub fn new(parameters: usize, units: usize) -> Self {
        let none = vec![None; parameters];
        let is_current = vec![false; parameters];
        Self { copies: none.clone(), is_current, gathered: none, holds: vec![0; units], ..Self::default() }
    }
}

/// Keeps a unit's weights ready for the kernels until it is dropped.
pub(crate) struct UnitGuard<'a> {
    params: &'a ParamStore,
    unit: usize,
}

impl Drop for UnitGuard<'_> {
    fn drop(&mut self) {
        let Self { params, unit } = *self;
        let mut working = params.working();
        working.holds[unit] -= 1;
        if working.holds[unit] > 0 {
            return;
        }
        for &index in &params.units[unit] {
            working.gathered[index] = None;
        }
        // The outer unit is held for as long as the model is in use.
        if params.offload && unit == params.outer_unit() {
            working.copies.fill(None);
            working.is_current.fill(false);
            working.fused.clear();
            working.fetching = None;
        }
    }
}

impl ParamStore {
    fn working(&self) -> MutexGuard<'_, WorkingCopies> {
        self.working.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns a dense parameter as the kernels read it. If weights are sharded or offloaded, its unit must be held.
    pub fn tensor(&self, ParamId(index): ParamId) -> Tensor {
        let working = self.working();
        working.gathered[index].as_ref().or(working.copies[index].as_ref()).unwrap_or(&self.all[index].value).clone()
    }

    /// Marks the working copies of the trainable weights as stale, so that the next forward pass refreshes them.
    pub fn invalidate_copies(&mut self) {
        let mut working = self.working();
        for (is_current, parameter) in working.is_current.iter_mut().zip(&self.all) {
            *is_current &= !parameter.trainable;
        }
        working.fetching = None;
        working.prefetched = None;
    }

    /// Returns the fused matrix of the [group](Self::fusable) that starts with this weight, if it has been fused.
    pub fn fused_weight(&self, ParamId(first): ParamId) -> Option<Weight> {
        self.working().fused.get(&first).cloned().map(Weight::Dense)
    }

    /// Returns the groups of a unit's matrices that can be fused. Shards are flat, so they cannot.
    fn groups_to_fuse(&self, unit: usize) -> &[Vec<ParamId>] {
        if self.is_sharded(Sharded::Parameters) {
            return &[];
        }
        self.fusable.get(unit).map_or(&[], Vec::as_slice)
    }

    /// Allocates the working copies of a group as the rows of one matrix.
    fn allocate_fused(&self, working: &mut WorkingCopies, group: &[ParamId]) -> Result<()> {
        let ParamId(first) = group[0];
        let height = group.iter().map(|ParamId(index)| self.places[*index].shape[0]).sum::<usize>();
        let matrix =
            Tensor::zeros((height, self.places[first].shape[1]), self.working_dtype(first), self.kernels.device())?;
        let mut start = 0;
        for &ParamId(index) in group {
            working.copies[index] = Some(matrix.narrow(0, start, self.places[index].shape[0])?);
            start += self.places[index].shape[0];
        }
        working.fused.insert(first, matrix);
        Ok(())
    }

    /// Moves each group of frozen weights into one fused matrix. Frozen weights on the device are their own working
    /// copies, so the parameters themselves move.
    pub fn fuse_frozen(&mut self) -> Result<()> {
        if self.offload {
            return Ok(());
        }
        for unit in 0..self.outer_unit() {
            let groups = self.groups_to_fuse(unit).to_vec();
            for group in groups {
                let ParamId(first) = group[0];
                // In float32 the CPU keeps each matrix in the type that it was stored in, and those may differ.
                let has_one_type = group.iter().all(|id| self.working_dtype(id.0) == self.working_dtype(first));
                if self.all[first].trainable || !has_one_type {
                    continue;
                }
                self.allocate_fused(&mut self.working(), &group)?;
                for ParamId(index) in group {
                    let rows = self.tensor(ParamId(index));
                    rows.slice_set(&self.all[index].value, 0, 0)?;
                    self.all[index].value = rows;
                }
            }
        }
        Ok(())
    }

    /// Whether the kernels can read a parameter as it is stored, so that it needs no separate working copy.
    fn is_its_own_copy(&self, index: usize) -> bool {
        let value = &self.all[index].value;
        value.dtype() == self.working_dtype(index) && value.device().same_device(self.kernels.device())
    }

    pub fn working_dtype(&self, index: usize) -> DType {
        let parameter = &self.all[index];
        if parameter.trainable && self.places[index].shape.len() == 2 {
            self.kernels.precision()
        } else {
            parameter.value.dtype()
        }
    }

    /// Returns the size of the working copies that the next forward pass would allocate.
    pub fn missing_bytes(&self) -> u64 {
        let working = self.working();
        let missing =
            (0..self.all.len()).filter(|&index| !self.is_its_own_copy(index) && working.copies[index].is_none());
        missing
            .map(|index| (self.all[index].value.elem_count() * self.working_dtype(index).size_in_bytes()) as u64)
            .sum()
    }

    fn stale(&self, working: &WorkingCopies, unit: usize) -> Vec<usize> {
        self.units[unit].iter().copied().filter(|&index| !working.is_current[index]).collect()
    }

    fn start_fetching(&self, working: &WorkingCopies, unit: usize) -> Result<PendingFetch> {
        let values: Vec<&Tensor> = self.stale(working, unit).into_iter().map(|index| &self.all[index].value).collect();
        self.kernels.start_fetching(&values)
    }

    /// Brings a unit's working copies up to date, and starts to copy the `next` unit's weights from the host.
    fn refresh(&self, working: &mut WorkingCopies, unit: usize, next: Option<usize>) -> Result<()> {
        let stale = self.stale(working, unit);
        if stale.is_empty() {
            return Ok(());
        }
        let prefetched = working.fetching.take().filter(|(expected, _)| *expected == unit);
        let fetching = match prefetched {
            Some((_, fetching)) => fetching,
            None => self.start_fetching(working, unit)?,
        };
        if let Some(next) = next {
            working.fetching = Some((next, self.start_fetching(working, next)?));
        }
        for group in self.groups_to_fuse(unit) {
            let ParamId(first) = group[0];
            if working.copies[first].is_none() && !self.is_its_own_copy(first) {
                self.allocate_fused(working, group)?;
            }
        }
        for (index, value) in stale.into_iter().zip(fetching.finish()?) {
            match &working.copies[index] {
                Some(copy) if copy.id() == value.id() => {}
                Some(copy) => self.kernels.copy(copy, &value)?,
                None if value.dtype() == self.working_dtype(index) => working.copies[index] = Some(value),
                None => working.copies[index] = Some(self.kernels.convert(&value, self.working_dtype(index))?),
            }
            working.is_current[index] = true;
        }
        Ok(())
    }

    /// Refreshes a unit's shards, and starts an all-gather of each.
    fn start_gathering(
        &self,
        working: &mut WorkingCopies,
        unit: usize,
        next: Option<usize>,
    ) -> Result<Vec<PendingCollective>> {
        self.refresh(working, unit, next)?;
        let gather =
            |&index: &usize| Some(self.places[index].sharding.shards.all_gather(working.copies[index].as_ref()?));
        self.units[unit].iter().filter_map(gather).collect()
    }

    /// Holds every block if `enabled` is set, and none otherwise.
    pub fn hold_blocks(&self, enabled: bool) -> Result<Vec<UnitGuard<'_>>> {
        let mut held = Vec::new();
        if enabled {
            let layers = self.outer_unit();
            for block in 0..layers {
                let next = (block + 1 < layers).then_some(block + 1);
                held.push(self.hold(block, next)?);
            }
        }
        Ok(held)
    }

    /// Makes a unit's weights ready for the kernels until the guard is dropped, and prefetches those of the `next`
    /// unit.
    pub fn hold(&self, unit: usize, next: Option<usize>) -> Result<UnitGuard<'_>> {
        let working = &mut *self.working();
        if !self.is_sharded(Sharded::Parameters) {
            self.refresh(working, unit, next)?;
        } else if working.holds[unit] == 0 {
            self.all_gather_unit(working, unit, next)?;
        }
        working.holds[unit] += 1;
        Ok(UnitGuard { params: self, unit })
    }

    fn all_gather_unit(&self, working: &mut WorkingCopies, unit: usize, next: Option<usize>) -> Result<()> {
        let transfers = match working.prefetched.take_if(|(prefetched, _)| *prefetched == unit) {
            Some((_, transfers)) => transfers,
            None => self.start_gathering(working, unit, next)?,
        };
        working.prefetched = match next {
            Some(next) if self.ranks.plan.prefetch && working.holds[next] == 0 => {
                // The unit after `next`, in the direction of this forward or backward pass.
                let after_next = (2 * next).checked_sub(unit).filter(|&after| after < self.outer_unit());
                Some((next, self.start_gathering(working, next, after_next)?))
            }
            _ => None,
        };
        for (&index, transfer) in self.units[unit].iter().zip(transfers) {
            working.gathered[index] = Some(assemble(transfer, &self.places[index].shape)?);
        }
        Ok(())
    }

    /// Whether [`hold_blocks`](Self::hold_blocks) is in effect.
    pub fn holds_blocks(&self) -> bool {
        self.working().holds[0] > 0
    }
}
