//! Gradients: float32 sums that backward passes add to in place, and their reduction over the ranks.
//!
//! A unit's gradients are one bucket, and its spread experts' another. A bucket is sent as soon as the backward pass
//! has left the unit, and travels while the next is computed. Only the last pass of a mini-batch sends, unless
//! gradients are sharded and not [held](super::Hold).

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::VecDeque;

use anyhow::Result;
use candle_core::{DType, Tensor};
use rlhf_core::Sharded;
use rlhf_dist::{Group, Transfer};
use rlhf_kernels::Kernels;

use crate::params::balance::Balance;
use crate::params::shard::Sharding;
use crate::params::{Hold, Id, Parameter, Params, Place};

/// Buckets under way, beyond which the backward pass waits.
const MOST_IN_FLIGHT: usize = 2;

#[derive(Default)]
pub struct Gradients {
    /// For each trainable parameter: its slice's gradient, or where the optimizer is sharded, this rank's shard of it.
    sums: Vec<OnceCell<Tensor>>,
    /// Where those are shards: this rank's own gradients of the slices, for the units that are open.
    open: RefCell<Vec<Option<Tensor>>>,
    /// Each with its parameters.
    in_flight: RefCell<VecDeque<(Vec<usize>, Transfer)>>,
    pub(super) is_last_pass: Cell<bool>,
    pub(crate) balance: RefCell<Balance>,
    /// The views of the sums that this rank counts in their norm, and the ranks that count the rest.
    counted: Vec<Tensor>,
    world: Group,
}

impl Gradients {
    /// For one rank alone.
    pub fn zeros(parameters: &[Parameter]) -> Result<Self> {
        let zeros = |it: &Parameter| Ok(if it.trainable { it.value.zeros_like()?.into() } else { OnceCell::new() });
        let sums: Vec<OnceCell<Tensor>> = parameters.iter().map(zeros).collect::<Result<_>>()?;
        let counted = sums.iter().filter_map(OnceCell::get).cloned().collect();
        let open = vec![None; sums.len()].into();
        Ok(Self { sums, counted, open, ..Self::default() })
    }

    pub(super) fn for_ranks(params: &Params) -> Result<Self> {
        let count = params.all.len();
        let sums = vec![OnceCell::new(); count];
        let open = vec![None; count].into();
        let this = Self { sums, open, world: params.ranks.world, ..Self::default() };
        // The shards of gradients that are held are made as those are sent, and take their room.
        let is_due =
            |&at: &usize| params.hold == Hold::Nothing || !params.places[at].sharding.divides(Sharded::Optimizer);
        trainable(params, 0..count).filter(is_due).try_for_each(|at| this.sum(params, at).map(drop))?;
        Ok(this)
    }

    fn sum(&self, params: &Params, at: usize) -> Result<&Tensor> {
        if let Some(sum) = self.sums[at].get() {
            return Ok(sum);
        }
        let zeros = params.kernels.zeros(&params.places[at].held_shape(Sharded::Optimizer).into(), DType::F32)?;
        Ok(self.sums[at].get_or_init(|| zeros))
    }

    /// Each trainable parameter with its gradient.
    pub fn of<'a>(&'a self, parameters: &'a [Parameter]) -> impl Iterator<Item = (&'a Parameter, &'a Tensor)> {
        parameters.iter().zip(&self.sums).filter_map(|(parameter, gradient)| Some((parameter, gradient.get()?)))
    }

    /// Of the whole gradient, over all slices and shards.
    pub(crate) fn norm(&self, kernels: &dyn Kernels) -> Result<f64> {
        let own =
            if self.counted.is_empty() { Vec::new() } else { kernels.sum_squares(&Vec::from_iter(&self.counted))? };
        Ok(self.world.exchange(own.into_iter().sum::<f64>())?.into_iter().sum::<f64>().sqrt())
    }

    /// Where a backward pass adds.
    pub(crate) fn get(&self, Id(at): Id) -> Option<Tensor> {
        self.open.borrow()[at].as_ref().or(self.sums[at].get()).cloned()
    }

    pub(super) fn open(&self, params: &Params, unit: usize) -> Result<()> {
        let mut open = self.open.borrow_mut();
        for at in trainable(params, params.units[unit].iter().copied()) {
            let Place { shape, sharding, .. } = &params.places[at];
            if sharding.divides(Sharded::Optimizer) && open[at].is_none() {
                open[at] = Some(params.kernels.zeros(&shape[..].into(), DType::F32)?);
            }
        }
        Ok(())
    }

    pub(super) fn close(&self, params: &Params, unit: usize) -> Result<()> {
        for (are_spread, sharding) in [(true, params.ranks.of_experts), (false, params.ranks.dense)] {
            let sends_now = sharding.divides(Sharded::Gradients) && params.hold == Hold::Nothing;
            let members = trainable(params, params.units[unit].iter().copied());
            let members = Vec::from_iter(members.filter(|&at| params.places[at].split.experts.is_some() == are_spread));
            if !members.is_empty() && (sends_now || self.is_last_pass.get()) {
                self.send(params, members, sharding)?;
            }
        }
        Ok(())
    }

    fn send(&self, params: &Params, members: Vec<usize>, Sharding { shards, replicas, .. }: Sharding) -> Result<()> {
        let mut columns = Vec::new();
        for &at in &members {
            let sum = self.sum(params, at)?;
            let slice = self.open.borrow_mut()[at].take().unwrap_or(sum.clone());
            params.places[at].add_up_copies(&slice)?;
            let padding = shards.size() * sum.elem_count() - slice.elem_count();
            columns.push(slice.flatten_all()?.pad_with_zeros(0, 0, padding)?.reshape((shards.size(), ()))?);
        }
        if shards.size() * replicas.size() == 1 {
            return Ok(());
        }
        // [shards, each member's shard end to end]
        let bucket = for_travel(params, Tensor::cat(&std::mem::take(&mut columns), 1)?)?;
        let pending = if shards.size() > 1 { shards.reduce_scatter(&bucket)? } else { replicas.all_reduce(&bucket)? };
        self.in_flight.borrow_mut().push_back((members, pending));
        self.receive(params, MOST_IN_FLIGHT)
    }

    /// Takes in the buckets that have arrived, and waits until at most `left` have not.
    fn receive(&self, params: &Params, left: usize) -> Result<()> {
        let mut in_flight = self.in_flight.borrow_mut();
        while let Some((members, mut pending)) = in_flight.pop_front() {
            if in_flight.len() < left && !pending.is_done()? {
                in_flight.push_front((members, pending));
                break;
            }
            let bucket = pending.wait()?.to_dtype(DType::F32)?;
            let mut start = 0;
            for at in members {
                let sum = self.sum(params, at)?;
                let reduced = bucket.narrow(0, start, sum.elem_count())?.reshape(sum.shape())?;
                match params.places[at].sharding.shards.size() {
                    1 => sum.slice_set(&reduced, 0, 0)?,
                    _ => params.kernels.add(&sum.unsqueeze(0)?, &reduced)?,
                }
                start += sum.elem_count();
            }
        }
        Ok(())
    }

    /// Sends what lies outside the blocks, and waits for every bucket.
    pub(super) fn finish(&mut self, params: &Params) -> Result<()> {
        self.close(params, params.outer_unit())?;
        self.receive(params, 0)?;
        for (sum, place) in self.sums.iter().zip(&params.places).filter_map(|(sum, place)| Some((sum.get()?, place))) {
            let Sharding { shards, replicas, .. } = place.sharding;
            if shards.size() > 1 && replicas.size() > 1 {
                let all = replicas.all_reduce(&for_travel(params, sum.clone())?)?.wait()?;
                sum.slice_set(&all.to_dtype(DType::F32)?, 0, 0)?;
            }
            if replicas.is_leader() {
                self.counted.extend(place.owned(Sharded::Optimizer, sum)?);
            }
        }
        Ok(())
    }
}

fn trainable(params: &Params, among: impl Iterator<Item = usize>) -> impl Iterator<Item = usize> {
    among.filter(|&at| params.all[at].trainable)
}

fn for_travel(params: &Params, gradients: Tensor) -> Result<Tensor> {
    Ok(if params.ranks.plan.bfloat16_gradients { gradients.to_dtype(DType::BF16)? } else { gradients })
}
