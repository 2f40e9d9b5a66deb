//! The weights as a pass reads them, a *unit* at a time: a block, or all that lies outside the blocks.
//!
//! A parameter's *working copy* is on the device, and in the kernels' precision if it is a matrix. It lasts until the
//! weights change or, if they are offloaded, until the model's work is done. Where weights are sharded, working copies
//! are gathered for as long as their unit is held. Ranks that share weights must walk the blocks in step, so each walk
//! begins with a roll call, and a rank that has run out of work follows the others' walks.

use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use candle_core::{DType, Tensor};
use rlhf_core::Sharded;
use rlhf_dist::Transfer;

use crate::parameters::Id;
use crate::shard::assemble;
use crate::{Gradients, Model};

#[derive(Default)]
pub(crate) struct Working(Mutex<Stock>);

#[derive(Default)]
struct Stock {
    /// Both for each parameter.
    copies: Vec<Option<Tensor>>,
    gathered: Vec<Option<Tensor>>,
    /// For each unit.
    holds: Vec<usize>,
    prefetched: Option<(usize, Vec<Transfer>)>,
}

impl Working {
    pub fn new(parameters: usize, units: usize) -> Self {
        let none = vec![None; parameters];
        Self(Mutex::new(Stock { copies: none.clone(), gathered: none, holds: vec![0; units], prefetched: None }))
    }

    fn lock(&self) -> MutexGuard<'_, Stock> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// While it exists, a unit's weights are ready for a pass.
pub(crate) struct Held<'a>(&'a Model, usize);

impl Drop for Held<'_> {
    fn drop(&mut self) {
        let (Self(model, unit), mut stock) = (&*self, self.0.working.lock());
        stock.holds[*unit] -= 1;
        if stock.holds[*unit] == 0 {
            model.units[*unit].iter().for_each(|&at| stock.gathered[at] = None);
            if model.offload && *unit == model.outer_unit() {
                stock.copies.fill(None);
            }
        }
    }
}

impl Model {
    /// It is ready for a pass if its unit is held, or if it is neither sharded nor offloaded.
    pub(crate) fn tensor(&self, Id(at): Id) -> Tensor {
        let stock = self.working.lock();
        stock.gathered[at].as_ref().or(stock.copies[at].as_ref()).unwrap_or(&self.parameters[at].value).clone()
    }

    /// One parameter's own values, gathered if need be.
    pub(crate) fn whole(&self, Id(at): Id) -> Result<Tensor> {
        let value = &self.parameters[at].value;
        if self.ranks.divides(Sharded::Parameters) {
            assemble(self.ranks.shards.all_gather(value)?, &self.shapes[at])
        } else {
            Ok(value.clone())
        }
    }

    pub(crate) fn outer_unit(&self) -> usize {
        self.config.layers
    }

    /// Drops the working copies, when the weights change.
    pub(crate) fn forget_copies(&mut self) {
        self.working = Working::new(self.parameters.len(), self.units.len());
    }

    fn working_type(&self, at: usize) -> DType {
        let parameter = &self.parameters[at];
        if parameter.trainable && self.shapes[at].len() == 2 {
            self.kernels.precision()
        } else {
            parameter.value.dtype()
        }
    }

    /// Of the working copies that a walk would have to make.
    pub(crate) fn missing_bytes(&self) -> u64 {
        let stock = self.working.lock();
        let bytes = |at: usize| {
            let (value, dtype) = (&self.parameters[at].value, self.working_type(at));
            let is_own = value.dtype() == dtype && value.device().same_device(self.kernels.device());
            if is_own || stock.copies[at].is_some() { 0 } else { (value.elem_count() * dtype.size_in_bytes()) as u64 }
        };
        (0..self.parameters.len()).map(bytes).sum()
    }

    fn copies(&self, stock: &mut Stock, unit: usize) -> Result<Vec<Tensor>> {
        let copy = |&at: &usize| {
            if stock.copies[at].is_none() {
                let (value, dtype) = (self.kernels.fetch(&self.parameters[at].value)?, self.working_type(at));
                stock.copies[at] =
                    Some(if value.dtype() == dtype { value } else { self.kernels.convert(&value, dtype)? });
            }
            Ok(stock.copies[at].clone())
        };
        self.units[unit].iter().map(copy).filter_map(Result::transpose).collect()
    }

    fn start_gathering(&self, stock: &mut Stock, unit: usize) -> Result<Vec<Transfer>> {
        self.copies(stock, unit)?.iter().map(|shard| self.ranks.shards.all_gather(shard)).collect()
    }

    pub(crate) fn hold(&self, unit: usize, next: Option<usize>) -> Result<Held<'_>> {
        let stock = &mut *self.working.lock();
        if !self.ranks.divides(Sharded::Parameters) {
            self.copies(stock, unit)?;
        } else if stock.holds[unit] == 0 {
            let prefetched = stock.prefetched.take_if(|(prefetched, _)| *prefetched == unit);
            let gatherings =
                prefetched.map_or_else(|| self.start_gathering(stock, unit), |(_, gatherings)| Ok(gatherings))?;
            stock.prefetched = next
                .filter(|_| self.ranks.plan.prefetch)
                .map(|next| self.start_gathering(stock, next).map(|started| (next, started)))
                .transpose()?;
            for (&at, gathering) in self.units[unit].iter().zip(gatherings) {
                stock.gathered[at] = Some(assemble(gathering, &self.shapes[at])?);
            }
        }
        stock.holds[unit] += 1;
        Ok(Held(self, unit))
    }

    /// Every rank calls this at once, each with however many passes of its own in `work`, which changes no weight.
    pub fn together<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let _outer = self.hold(self.outer_unit(), None)?;
        let result = work()?;
        self.follow_others(None)?;
        Ok(result)
    }

    /// Visits each block with its weights whole: forwards, or with `sums` to add to, backwards.
    pub(crate) fn walk(&self, sums: Option<&Gradients>, visit: impl FnMut(usize) -> Result<()>) -> Result<()> {
        self.roll_call(sums, if sums.is_some() { BACKWARDS } else { FORWARDS })?;
        self.visit_blocks(sums, visit)
    }

    pub(crate) fn follow_others(&self, sums: Option<&Gradients>) -> Result<()> {
        while let direction @ (FORWARDS | BACKWARDS) = self.roll_call(sums, DONE)? {
            self.visit_blocks(sums.filter(|_| direction == BACKWARDS), |_| Ok(()))?;
        }
        Ok(())
    }

    /// The direction in which any rank is about to walk, if a walk involves the others.
    fn roll_call(&self, sums: Option<&Gradients>, direction: usize) -> Result<usize> {
        let gathers = self.ranks.divides(Sharded::Parameters) && self.working.lock().holds[0] == 0;
        let scatters = sums.is_some() && self.ranks.divides(Sharded::Gradients);
        if gathers || scatters { self.ranks.shards.max(direction) } else { Ok(direction) }
    }

    fn visit_blocks(&self, sums: Option<&Gradients>, mut visit: impl FnMut(usize) -> Result<()>) -> Result<()> {
        let layers = self.config.layers;
        let layer_at = |turn: usize| (turn < layers).then(|| if sums.is_some() { layers - 1 - turn } else { turn });
        for (turn, layer) in (0..).map_while(layer_at).enumerate() {
            let _held = self.hold(layer, layer_at(turn + 1))?;
            sums.map_or(Ok(()), |sums| sums.open(self, layer))?;
            visit(layer)?;
            sums.map_or(Ok(()), |sums| sums.close(self, layer))?;
        }
        Ok(())
    }
}

const DONE: usize = 0;
const FORWARDS: usize = 1;
const BACKWARDS: usize = 2;
