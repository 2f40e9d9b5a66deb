//! The weights as a pass reads them, a unit at a time.
//!
//! A parameter's *working copy* is on the device, and in the kernels' precision if it is a matrix. It keeps its place
//! when the weights change, so graphs last; if they are offloaded, it lasts until the model's work is done. Where
//! weights are sharded, working copies are gathered for as long as their unit is held.

use std::collections::HashMap;
use std::sync::{MutexGuard, PoisonError};

use anyhow::Result;
use candle_core::{DType, Tensor};
use rlhf_core::Sharded;
use rlhf_dist::Transfer;
use rlhf_kernels::{Fetching, Weight};

use crate::hardware::Hardware;
use crate::params::shard::assemble;
use crate::params::{Id, Params};

#[derive(Default)]
pub(super) struct WorkingCopies {
    /// Each for each parameter.
    copies: Vec<Option<Tensor>>,
    is_current: Vec<bool>,
    gathered: Vec<Option<Tensor>>,
    /// Matrices whose rows are several working copies, by the first of those.
    joints: HashMap<usize, Tensor>,
    /// For each unit.
    holds: Vec<usize>,
    /// The unit that is expected next, on its way from the host and from the other ranks.
    fetching: Option<(usize, Fetching)>,
    prefetched: Option<(usize, Vec<Transfer>)>,
}

impl WorkingCopies {
    pub fn new(parameters: usize, units: usize) -> Self {
        let none = vec![None; parameters];
        let is_current = vec![false; parameters];
        Self { copies: none.clone(), is_current, gathered: none, holds: vec![0; units], ..Self::default() }
    }
}

/// While it exists, a unit's weights are ready for a pass.
pub(crate) struct Held<'a>(&'a Params, usize);

impl Drop for Held<'_> {
    fn drop(&mut self) {
        let Self(params, unit) = &*self;
        let mut working = self.0.working();
        working.holds[*unit] -= 1;
        if working.holds[*unit] == 0 {
            params.units[*unit].iter().for_each(|&at| working.gathered[at] = None);
            if params.offload && *unit == params.outer_unit() {
                working.copies.fill(None);
                working.is_current.fill(false);
                working.joints.clear();
                working.fetching = None;
            }
        }
    }
}

impl Params {
    fn working(&self) -> MutexGuard<'_, WorkingCopies> {
        self.working.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// It is ready for a pass if its unit is held, or if it is neither sharded nor offloaded.
    pub fn tensor(&self, Id(at): Id) -> Tensor {
        let working = self.working();
        working.gathered[at].as_ref().or(working.copies[at].as_ref()).unwrap_or(&self.all[at].value).clone()
    }

    /// When the weights change. The next pass refreshes their working copies.
    pub fn outdate_copies(&mut self) {
        let mut working = self.working();
        working.is_current.iter_mut().zip(&self.all).for_each(|(is_current, it)| *is_current &= !it.trainable);
        (working.fetching, working.prefetched) = (None, None);
    }

    /// Returns the fused matrix of the [group](Self::joinable) that starts with this weight, if it has been fused.
    pub fn fused_weight(&self, Id(first): Id) -> Option<Weight> {
        self.working().joints.get(&first).cloned().map(Weight::Dense)
    }

    /// The groups of a unit that are worth joining: the CPU's products gain nothing, and shards are flat.
    fn groups(&self, unit: usize) -> &[Vec<Id>] {
        let joins = !Hardware::of(&*self.kernels).reads_as_stored() && !self.divides(Sharded::Parameters);
        self.joinable.get(unit).filter(|_| joins).map_or(&[], Vec::as_slice)
    }

    /// Room for a group's working copies, as the rows of one matrix.
    fn join(&self, working: &mut WorkingCopies, group: &[Id]) -> Result<()> {
        let Id(first) = group[0];
        let height = group.iter().map(|Id(at)| self.places[*at].shape[0]).sum::<usize>();
        let joint =
            Tensor::zeros((height, self.places[first].shape[1]), self.working_type(first), self.kernels.device())?;
        let mut start = 0;
        for &Id(at) in group {
            working.copies[at] = Some(joint.narrow(0, start, self.places[at].shape[0])?);
            start += self.places[at].shape[0];
        }
        working.joints.insert(first, joint);
        Ok(())
    }

    /// Frozen weights on the device are their own working copies, so they themselves move together.
    pub fn join_frozen(&mut self) -> Result<()> {
        let is_frozen = |group: &&Vec<Id>| !self.offload && !self.all[group[0].0].trainable;
        let groups: Vec<_> =
            (0..self.outer_unit()).flat_map(|unit| self.groups(unit)).filter(is_frozen).cloned().collect();
        for group in groups {
            self.join(&mut self.working(), &group)?;
            for Id(at) in group {
                let place = self.tensor(Id(at));
                place.slice_set(&self.all[at].value, 0, 0)?;
                self.all[at].value = place;
            }
        }
        Ok(())
    }

    fn is_its_own_copy(&self, at: usize) -> bool {
        let value = &self.all[at].value;
        value.dtype() == self.working_type(at) && value.device().same_device(self.kernels.device())
    }

    pub fn working_type(&self, at: usize) -> DType {
        let parameter = &self.all[at];
        if parameter.trainable && self.places[at].shape.len() == 2 {
            self.kernels.precision()
        } else {
            parameter.value.dtype()
        }
    }

    /// Of the working copies that a walk would have to make.
    pub fn missing_bytes(&self) -> u64 {
        let working = self.working();
        let missing = (0..self.all.len()).filter(|&at| !self.is_its_own_copy(at) && working.copies[at].is_none());
        missing.map(|at| (self.all[at].value.elem_count() * self.working_type(at).size_in_bytes()) as u64).sum()
    }

    fn outdated(&self, working: &WorkingCopies, unit: usize) -> Vec<usize> {
        self.units[unit].iter().copied().filter(|&at| !working.is_current[at]).collect()
    }

    fn start_fetching(&self, working: &WorkingCopies, unit: usize) -> Result<Fetching> {
        let values: Vec<&Tensor> = self.outdated(working, unit).into_iter().map(|at| &self.all[at].value).collect();
        self.kernels.start_fetching(&values)
    }

    /// Brings a unit's working copies up to date. The `next` unit's weights leave the host meanwhile.
    fn refresh(&self, working: &mut WorkingCopies, unit: usize, next: Option<usize>) -> Result<()> {
        let outdated = self.outdated(working, unit);
        if outdated.is_empty() {
            return Ok(());
        }
        let started = working.fetching.take().filter(|(expected, _)| *expected == unit);
        let fetching = started.map_or_else(|| self.start_fetching(working, unit), |(_, fetching)| Ok(fetching))?;
        working.fetching =
            next.map(|next| self.start_fetching(working, next).map(|started| (next, started))).transpose()?;
        for group in self.groups(unit) {
            if working.copies[group[0].0].is_none() && !self.is_its_own_copy(group[0].0) {
                self.join(working, group)?;
            }
        }
        for (at, value) in outdated.into_iter().zip(fetching.finish()?) {
            match &working.copies[at] {
                Some(copy) if copy.id() == value.id() => {}
                Some(copy) => self.kernels.copy(copy, &value)?,
                None if value.dtype() == self.working_type(at) => working.copies[at] = Some(value),
                None => working.copies[at] = Some(self.kernels.convert(&value, self.working_type(at))?),
            }
            working.is_current[at] = true;
        }
        Ok(())
    }

    fn start_gathering(&self, working: &mut WorkingCopies, unit: usize, next: Option<usize>) -> Result<Vec<Transfer>> {
        self.refresh(working, unit, next)?;
        let gather = |&at: &usize| Some(self.places[at].sharding.shards.all_gather(working.copies[at].as_ref()?));
        self.units[unit].iter().filter_map(gather).collect()
    }

    /// Every block, if they are `wanted`.
    pub fn hold_blocks(&self, wanted: bool) -> Result<Vec<Held<'_>>> {
        let layers = self.outer_unit();
        let blocks = (0..layers).filter(|_| wanted);
        blocks.map(|block| self.hold(block, Some(block + 1).filter(|&next| next < layers))).collect()
    }

    pub fn hold(&self, unit: usize, next: Option<usize>) -> Result<Held<'_>> {
        let working = &mut *self.working();
        if !self.divides(Sharded::Parameters) {
            self.refresh(working, unit, next)?;
        } else if working.holds[unit] == 0 {
            let prefetched = working.prefetched.take_if(|(prefetched, _)| *prefetched == unit);
            let gatherings = prefetched
                .map_or_else(|| self.start_gathering(working, unit, next), |(_, gatherings)| Ok(gatherings))?;
            let after = |next: usize| (2 * next).checked_sub(unit).filter(|&after| after < self.outer_unit());
            working.prefetched = next
                .filter(|&next| self.ranks.plan.prefetch && working.holds[next] == 0)
                .map(|next| self.start_gathering(working, next, after(next)).map(|started| (next, started)))
                .transpose()?;
            for (&at, gathering) in self.units[unit].iter().zip(gatherings) {
                working.gathered[at] = Some(assemble(gathering, &self.places[at].shape)?);
            }
        }
        working.holds[unit] += 1;
        Ok(Held(self, unit))
    }

    pub fn holds_blocks(&self) -> bool {
        self.working().holds[0] > 0
    }
}
