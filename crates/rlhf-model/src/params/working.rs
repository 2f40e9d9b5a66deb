//! The weights as a pass reads them, a *unit* at a time: a block, or all that lies outside the blocks.
//!
//! A parameter's *working copy* is on the device, and in the kernels' precision if it is a matrix. It keeps its place
//! when the weights change, so graphs last; if they are offloaded, it lasts until the model's work is done. Where
//! weights are sharded, working copies are gathered for as long as their unit is held.
//!
//! Ranks that share weights must walk the blocks in step, so each walk begins with a roll call, and a rank that has
//! run out of work follows the others' walks.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use candle_core::{DType, Tensor};
use rlhf_core::Sharded;
use rlhf_dist::Transfer;
use rlhf_kernels::Fetching;

use crate::arch::builder::Head;
use crate::engine::decoding::Decoding;
use crate::hardware::Hardware;
use crate::model::Model;
use crate::params::Id;
use crate::params::gradients::Gradients;
use crate::params::shard::assemble;

#[derive(Default)]
pub(crate) struct Working(Mutex<Stock>);

#[derive(Default)]
struct Stock {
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
    decoding: Option<Decoding>,
}

impl Working {
    pub fn new(parameters: usize, units: usize) -> Self {
        let (none, is_current) = (vec![None; parameters], vec![false; parameters]);
        Self(Mutex::new(Stock {
            copies: none.clone(),
            is_current,
            gathered: none,
            holds: vec![0; units],
            ..Stock::default()
        }))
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
                stock.is_current.fill(false);
                stock.joints.clear();
                stock.fetching = None;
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

    /// When the weights change. The next pass refreshes their working copies.
    pub(crate) fn outdate_copies(&mut self) {
        let mut stock = self.working.lock();
        stock.is_current.iter_mut().zip(&self.parameters).for_each(|(is_current, it)| *is_current &= !it.trainable);
        (stock.fetching, stock.prefetched) = (None, None);
    }

    /// The matrix of this weight and the others of its [group](crate::layers::block::Block::joinable).
    pub(crate) fn joint(&self, Id(first): Id) -> Option<Tensor> {
        self.working.lock().joints.get(&first).cloned()
    }

    /// The groups of a unit that are worth joining: the CPU's products gain nothing, and shards are flat.
    fn groups(&self, unit: usize) -> impl Iterator<Item = Vec<Id>> {
        let joins = self.head == Head::Language
            && !Hardware::of(self.kernels()).reads_as_stored()
            && !self.ranks.divides(Sharded::Parameters);
        self.decoder.blocks.get(unit).filter(|_| joins).into_iter().flat_map(|block| block.joinable())
    }

    /// Room for a group's working copies, as the rows of one matrix.
    fn join(&self, stock: &mut Stock, group: &[Id]) -> Result<()> {
        let (Id(first), height) = (group[0], group.iter().map(|Id(at)| self.shapes[*at][0]).sum::<usize>());
        let joint = Tensor::zeros((height, self.shapes[first][1]), self.working_type(first), self.kernels.device())?;
        let mut start = 0;
        for &Id(at) in group {
            stock.copies[at] = Some(joint.narrow(0, start, self.shapes[at][0])?);
            start += self.shapes[at][0];
        }
        stock.joints.insert(first, joint);
        Ok(())
    }

    /// Frozen weights on the device are their own working copies, so they themselves move together.
    pub(crate) fn join_frozen(&mut self) -> Result<()> {
        let is_frozen = |group: &Vec<Id>| !self.offload && !self.parameters[group[0].0].trainable;
        for group in (0..self.config.layers).flat_map(|unit| self.groups(unit)).filter(is_frozen).collect::<Vec<_>>() {
            let mut stock = self.working.lock();
            self.join(&mut stock, &group)?;
            for Id(at) in group {
                if let Some(place) = stock.copies[at].clone() {
                    place.slice_set(&self.parameters[at].value, 0, 0)?;
                    self.parameters[at].value = place;
                }
            }
        }
        Ok(())
    }

    /// Recordings hold the weights' addresses, so they are kept only where those last.
    pub(crate) fn keep_decoding(&self, decoding: Decoding) {
        self.working.lock().decoding = (!self.offload && !self.ranks.divides(Sharded::Parameters)).then_some(decoding);
    }

    pub(crate) fn take_decoding(&self) -> Option<Decoding> {
        self.working.lock().decoding.take()
    }

    fn is_its_own_copy(&self, at: usize) -> bool {
        let value = &self.parameters[at].value;
        value.dtype() == self.working_type(at) && value.device().same_device(self.kernels.device())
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
        let missing = (0..self.parameters.len()).filter(|&at| !self.is_its_own_copy(at) && stock.copies[at].is_none());
        missing.map(|at| (self.parameters[at].value.elem_count() * self.working_type(at).size_in_bytes()) as u64).sum()
    }

    fn outdated(&self, stock: &Stock, unit: usize) -> Vec<usize> {
        self.units[unit].iter().copied().filter(|&at| !stock.is_current[at]).collect()
    }

    fn start_fetching(&self, stock: &Stock, unit: usize) -> Result<Fetching> {
        let values: Vec<&Tensor> =
            self.outdated(stock, unit).into_iter().map(|at| &self.parameters[at].value).collect();
        self.kernels.start_fetching(&values)
    }

    /// Brings a unit's working copies up to date. The `next` unit's weights leave the host meanwhile.
    fn refresh(&self, stock: &mut Stock, unit: usize, next: Option<usize>) -> Result<()> {
        let outdated = self.outdated(stock, unit);
        if outdated.is_empty() {
            return Ok(());
        }
        let started = stock.fetching.take().filter(|(expected, _)| *expected == unit);
        let fetching = started.map_or_else(|| self.start_fetching(stock, unit), |(_, fetching)| Ok(fetching))?;
        stock.fetching =
            next.map(|next| self.start_fetching(stock, next).map(|started| (next, started))).transpose()?;
        for group in self.groups(unit) {
            if stock.copies[group[0].0].is_none() && !self.is_its_own_copy(group[0].0) {
                self.join(stock, &group)?;
            }
        }
        for (at, value) in outdated.into_iter().zip(fetching.finish()?) {
            match &stock.copies[at] {
                Some(copy) if copy.id() == value.id() => {}
                Some(copy) => self.kernels.copy(copy, &value)?,
                None if value.dtype() == self.working_type(at) => stock.copies[at] = Some(value),
                None => stock.copies[at] = Some(self.kernels.convert(&value, self.working_type(at))?),
            }
            stock.is_current[at] = true;
        }
        Ok(())
    }

    fn start_gathering(&self, stock: &mut Stock, unit: usize, next: Option<usize>) -> Result<Vec<Transfer>> {
        self.refresh(stock, unit, next)?;
        self.units[unit]
            .iter()
            .flat_map(|&at| &stock.copies[at])
            .map(|shard| self.ranks.shards.all_gather(shard))
            .collect()
    }

    /// Every block, for sampling; or none, if each token is to gather them afresh.
    pub(crate) fn hold_blocks(&self) -> Result<Vec<Held<'_>>> {
        let (layers, is_sharded) = (self.config.layers, self.ranks.divides(Sharded::Parameters));
        let blocks = (0..layers).filter(|_| self.ranks.plan.gather_for_sampling || !is_sharded);
        blocks.map(|block| self.hold(block, Some(block + 1).filter(|&next| next < layers))).collect()
    }

    pub(crate) fn hold(&self, unit: usize, next: Option<usize>) -> Result<Held<'_>> {
        let stock = &mut *self.working.lock();
        if !self.ranks.divides(Sharded::Parameters) {
            self.refresh(stock, unit, next)?;
        } else if stock.holds[unit] == 0 {
            let prefetched = stock.prefetched.take_if(|(prefetched, _)| *prefetched == unit);
            let gatherings =
                prefetched.map_or_else(|| self.start_gathering(stock, unit, next), |(_, gatherings)| Ok(gatherings))?;
            let after = |next: usize| (2 * next).checked_sub(unit).filter(|&after| after < self.config.layers);
            stock.prefetched = next
                .filter(|_| self.ranks.plan.prefetch)
                .map(|next| self.start_gathering(stock, next, after(next)).map(|started| (next, started)))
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
