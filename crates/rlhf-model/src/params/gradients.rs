//! Gradients: float32 sums that backward passes add to in place, and their reduction over the ranks.
//!
//! A unit's gradients are one bucket, which is sent as soon as the backward pass has left the unit, and travels while
//! the next is computed. Unless gradients are sharded, only the last pass of a mini-batch sends.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;

use anyhow::Result;
use candle_core::{DType, Tensor};
use rlhf_core::Sharded;
use rlhf_dist::Transfer;
use rlhf_kernels::Kernels;

use crate::params::balance::Balance;
use crate::params::shard::Ranks;
use crate::params::{Id, Parameter, Params};

/// Buckets under way, beyond which the backward pass waits.
const MOST_IN_FLIGHT: usize = 2;

#[derive(Default)]
pub struct Gradients {
    /// For each trainable parameter: its gradient, or where the optimizer is sharded, this rank's shard of it.
    sums: Vec<Option<Tensor>>,
    /// Where those are shards: this rank's own whole gradients, for the units that are open.
    open: RefCell<Vec<Option<Tensor>>>,
    in_flight: RefCell<VecDeque<(usize, Transfer)>>,
    pub(super) is_last_pass: Cell<bool>,
    pub(crate) balance: RefCell<Balance>,
    ranks: Ranks,
}

impl Gradients {
    /// For one rank alone.
    pub fn zeros(parameters: &[Parameter]) -> Result<Self> {
        let zeros = |parameter: &Parameter| parameter.trainable.then(|| parameter.value.zeros_like()).transpose();
        Ok(Self { sums: parameters.iter().map(zeros).collect::<Result<_, _>>()?, ..Self::default() })
    }

    pub(super) fn for_ranks(Params { all, shapes, kernels, ranks, .. }: &Params) -> Result<Self> {
        let zeros = |(parameter, shape): (&Parameter, &Vec<usize>)| {
            let shape = if ranks.divides(Sharded::Optimizer) { vec![ranks.shard_length(shape)] } else { shape.clone() };
            parameter.trainable.then(|| kernels.zeros(&shape.into(), DType::F32)).transpose()
        };
        let sums = all.iter().zip(shapes).map(zeros).collect::<Result<_, _>>()?;
        Ok(Self { sums, open: vec![None; all.len()].into(), ranks: *ranks, ..Self::default() })
    }

    /// Each trainable parameter with its gradient.
    pub fn of<'a>(&'a self, parameters: &'a [Parameter]) -> impl Iterator<Item = (&'a Parameter, &'a Tensor)> {
        parameters.iter().zip(&self.sums).filter_map(|(parameter, gradient)| Some((parameter, gradient.as_ref()?)))
    }

    /// Of the whole gradient, over all shards.
    pub(crate) fn norm(&self, kernels: &dyn Kernels) -> Result<f64> {
        let squares: f64 = kernels.sum_squares(&self.sums.iter().flatten().collect::<Vec<_>>())?.into_iter().sum();
        Ok(self.ranks.shards.exchange(squares)?.into_iter().sum::<f64>().sqrt())
    }

    /// Where a backward pass adds.
    pub(crate) fn get(&self, id: Id) -> Option<Tensor> {
        if self.ranks.divides(Sharded::Optimizer) { self.open.borrow()[id.0].clone() } else { self.sums[id.0].clone() }
    }

    fn members<'a>(&'a self, params: &'a Params, unit: usize) -> impl Iterator<Item = (usize, &'a Tensor)> {
        params.units[unit].iter().filter_map(|&at| Some((at, self.sums[at].as_ref()?)))
    }

    pub(super) fn open(&self, params: &Params, unit: usize) -> Result<()> {
        let mut open = self.open.borrow_mut();
        for (at, _) in self.members(params, unit).filter(|_| self.ranks.divides(Sharded::Optimizer)) {
            if open[at].is_none() {
                open[at] = Some(params.kernels.zeros(&params.shapes[at][..].into(), DType::F32)?);
            }
        }
        Ok(())
    }

    pub(super) fn close(&self, params: &Params, unit: usize) -> Result<()> {
        let Ranks { world, shards, replicas, .. } = self.ranks;
        if world.size() == 1 || !(self.is_last_pass.get() || self.ranks.divides(Sharded::Gradients)) {
            return Ok(());
        }
        let mut members = Vec::new();
        for (at, sum) in self.members(params, unit) {
            let whole = self.open.borrow_mut()[at].take().unwrap_or(sum.clone()).flatten_all()?;
            let padding = shards.size() * sum.elem_count() - whole.elem_count();
            members.push(whole.pad_with_zeros(0, 0, padding)?.reshape((shards.size(), ()))?);
        }
        if members.is_empty() {
            return Ok(());
        }
        // [shards, each member's shard end to end]
        let bucket = Tensor::cat(&std::mem::take(&mut members), 1)?;
        let pending = if shards.size() > 1 { shards.reduce_scatter(&bucket)? } else { replicas.all_reduce(&bucket)? };
        self.in_flight.borrow_mut().push_back((unit, pending));
        self.receive(params, MOST_IN_FLIGHT)
    }

    /// Takes in the buckets that have arrived, and waits until at most `left` have not.
    fn receive(&self, params: &Params, left: usize) -> Result<()> {
        let mut in_flight = self.in_flight.borrow_mut();
        while let Some((unit, mut pending)) = in_flight.pop_front() {
            if in_flight.len() < left && !pending.is_done()? {
                in_flight.push_front((unit, pending));
                break;
            }
            let (bucket, mut start) = (pending.wait()?, 0);
            for (_, sum) in self.members(params, unit) {
                let reduced = bucket.narrow(0, start, sum.elem_count())?.reshape(sum.shape())?;
                match self.ranks.shards.size() {
                    1 => sum.slice_set(&reduced, 0, 0)?,
                    _ => params.kernels.add(&sum.unsqueeze(0)?, &reduced)?,
                }
                start += sum.elem_count();
            }
        }
        Ok(())
    }

    /// Sends what lies outside the blocks, and waits for every bucket.
    pub(super) fn finish(&self, params: &Params) -> Result<()> {
        self.close(params, params.outer_unit())?;
        self.receive(params, 0)?;
        let Ranks { shards, replicas, .. } = self.ranks;
        for sum in self.sums.iter().flatten().filter(|_| shards.size() > 1 && replicas.size() > 1) {
            sum.slice_set(&replicas.all_reduce(sum)?.wait()?, 0, 0)?;
        }
        Ok(())
    }
}
