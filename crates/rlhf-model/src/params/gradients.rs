//! Gradients: the float32 tensors that backward passes accumulate into, and their reduction over the data-parallel
//! ranks.
//!
//! Each unit's gradients form one bucket, and its expert-parallel experts' form another. A bucket's reduction starts as
//! soon as the backward pass leaves the unit, and overlaps with the next unit's computation. Only the last micro-batch
//! of a mini-batch reduces, unless gradients are sharded and not [kept whole](super::Hold).

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::VecDeque;

use anyhow::Result;
use candle_core::{DType, Tensor};
use rlhf_core::Sharded;
use rlhf_dist::{PendingCollective, ProcessGroup};
use rlhf_kernels::Kernels;

use crate::params::balance::Balance;
use crate::params::shard::Sharding;
use crate::params::{Hold, ParamId, ParamLayout, ParamStore, Parameter};

/// The backward pass waits when more than this many buckets are being reduced.
const MAX_IN_FLIGHT: usize = 2;

#[derive(Default)]
pub struct Gradients {
    /// For each trainable parameter, the gradient of this rank's partition. If the optimizer is sharded, it is this
    /// rank's shard of that.
    sums: Vec<OnceCell<Tensor>>,
    /// If the optimizer is sharded, the unsharded local gradients that have not been reduced yet.
    unreduced: RefCell<Vec<Option<Tensor>>>,
    /// The reductions that have started, each with the parameters in its bucket.
    in_flight: RefCell<VecDeque<(Vec<usize>, PendingCollective)>>,
    pub(super) is_last_micro_batch: Cell<bool>,
    pub(crate) balance: RefCell<Balance>,
    /// The views that this rank adds to the gradient norm. Over all ranks, they cover each element once.
    counted: Vec<Tensor>,
    world: ProcessGroup,
}

impl Gradients {
    /// Returns zero gradients for a model on one rank.
    pub fn zeros(parameters: &[Parameter]) -> Result<Self> {
        let mut sums = Vec::new();
        for parameter in parameters {
            sums.push(if parameter.trainable {
                OnceCell::from(parameter.value.zeros_like()?)
            } else {
                OnceCell::new()
            });
        }
        let counted = sums.iter().filter_map(OnceCell::get).cloned().collect();
        let unreduced = vec![None; sums.len()].into();
        Ok(Self { sums, counted, unreduced, ..Self::default() })
    }

    pub(super) fn for_ranks(params: &ParamStore) -> Result<Self> {
        let count = params.all.len();
        let gradients = Self {
            sums: vec![OnceCell::new(); count],
            unreduced: vec![None; count].into(),
            world: params.ranks.world,
            ..Self::default()
        };
        for index in trainable(params, 0..count) {
            // If whole gradients are kept, their shards are allocated only at the reduction, and reuse that memory.
            let is_deferred =
                params.hold != Hold::Nothing && params.places[index].sharding.is_sharded(Sharded::Optimizer);
            if !is_deferred {
                gradients.sum(params, index)?;
            }
        }
        Ok(gradients)
    }

    /// Returns a parameter's accumulated gradient, which is allocated on first use.
    fn sum(&self, params: &ParamStore, index: usize) -> Result<&Tensor> {
        if let Some(sum) = self.sums[index].get() {
            return Ok(sum);
        }
        let zeros = params.kernels.zeros(&params.places[index].local_shape(Sharded::Optimizer).into(), DType::F32)?;
        Ok(self.sums[index].get_or_init(|| zeros))
    }

    /// Returns each trainable parameter with its gradient.
    pub fn of<'a>(&'a self, parameters: &'a [Parameter]) -> impl Iterator<Item = (&'a Parameter, &'a Tensor)> {
        parameters.iter().zip(&self.sums).filter_map(|(parameter, gradient)| Some((parameter, gradient.get()?)))
    }

    /// Returns the L2 norm of the whole gradient, over all partitions and shards. Every rank must call it.
    pub(crate) fn norm(&self, kernels: &dyn Kernels) -> Result<f64> {
        let squares =
            if self.counted.is_empty() { Vec::new() } else { kernels.sum_squares(&Vec::from_iter(&self.counted))? };
        let local: f64 = squares.into_iter().sum();
        let total: f64 = self.world.all_gather_object(local)?.into_iter().sum();
        Ok(total.sqrt())
    }

    /// Returns the tensor that a backward pass adds a parameter's gradient to, or `None` if the parameter is frozen.
    pub(crate) fn get(&self, ParamId(index): ParamId) -> Option<Tensor> {
        self.unreduced.borrow()[index].as_ref().or(self.sums[index].get()).cloned()
    }

    /// Allocates a unit's unsharded gradients, if it needs any, before the backward pass enters it.
    pub(super) fn begin_unit(&self, params: &ParamStore, unit: usize) -> Result<()> {
        let mut unreduced = self.unreduced.borrow_mut();
        for index in trainable(params, params.units[unit].iter().copied()) {
            let ParamLayout { shape, sharding, .. } = &params.places[index];
            if sharding.is_sharded(Sharded::Optimizer) && unreduced[index].is_none() {
                unreduced[index] = Some(params.kernels.zeros(&shape[..].into(), DType::F32)?);
            }
        }
        Ok(())
    }

    /// Starts to reduce a unit's gradients, if that is due, after the backward pass has left it.
    pub(super) fn end_unit(&self, params: &ParamStore, unit: usize) -> Result<()> {
        for (expert_parallel, sharding) in [(true, params.ranks.expert_sharding), (false, params.ranks.dense_sharding)]
        {
            let every_micro_batch = sharding.is_sharded(Sharded::Gradients) && params.hold == Hold::Nothing;
            let members: Vec<usize> = trainable(params, params.units[unit].iter().copied())
                .filter(|&index| params.places[index].split.experts.is_some() == expert_parallel)
                .collect();
            if !members.is_empty() && (every_micro_batch || self.is_last_micro_batch.get()) {
                self.start_reduction(params, members, sharding)?;
            }
        }
        Ok(())
    }

    /// Starts a reduce-scatter of one bucket, or an all-reduce if nothing is sharded.
    fn start_reduction(&self, params: &ParamStore, members: Vec<usize>, sharding: Sharding) -> Result<()> {
        let Sharding { shards, replicas, .. } = sharding;
        let mut columns = Vec::new();
        for &index in &members {
            let sum = self.sum(params, index)?;
            let local = self.unreduced.borrow_mut()[index].take().unwrap_or(sum.clone());
            params.places[index].all_reduce_replicated(&local)?;
            let padding = shards.size() * sum.elem_count() - local.elem_count();
            columns.push(local.flatten_all()?.pad_with_zeros(0, 0, padding)?.reshape((shards.size(), ()))?);
        }
        if shards.size() * replicas.size() == 1 {
            return Ok(());
        }
        // Row `i` of the bucket has shard `i` of every member.
        let bucket = in_reduce_dtype(params, Tensor::cat(&std::mem::take(&mut columns), 1)?)?;
        let pending = if shards.size() > 1 { shards.reduce_scatter(&bucket)? } else { replicas.all_reduce(&bucket)? };
        self.in_flight.borrow_mut().push_back((members, pending));
        self.collect_reductions(params, MAX_IN_FLIGHT)
    }

    /// Stores the results of the reductions that have finished, and waits until at most `max_pending` remain.
    fn collect_reductions(&self, params: &ParamStore, max_pending: usize) -> Result<()> {
        let mut in_flight = self.in_flight.borrow_mut();
        while let Some((members, mut pending)) = in_flight.pop_front() {
            if in_flight.len() < max_pending && !pending.is_done()? {
                in_flight.push_front((members, pending));
                break;
            }
            let bucket = pending.wait()?.to_dtype(DType::F32)?;
            let mut start = 0;
            for index in members {
                let sum = self.sum(params, index)?;
                let reduced = bucket.narrow(0, start, sum.elem_count())?.reshape(sum.shape())?;
                if params.places[index].sharding.shards.size() == 1 {
                    sum.slice_set(&reduced, 0, 0)?;
                } else {
                    params.kernels.add(&sum.unsqueeze(0)?, &reduced)?;
                }
                start += sum.elem_count();
            }
        }
        Ok(())
    }

    /// Reduces the unit outside the blocks, and waits for every bucket.
    pub(super) fn finish(&mut self, params: &ParamStore) -> Result<()> {
        self.end_unit(params, params.outer_unit())?;
        self.collect_reductions(params, 0)?;
        for (sum, place) in self.sums.iter().zip(&params.places) {
            let Some(sum) = sum.get() else { continue };
            let Sharding { shards, replicas, .. } = place.sharding;
            // With hybrid sharding, the reduce-scatter covered only one replica's ranks.
            if shards.size() > 1 && replicas.size() > 1 {
                let reduced = replicas.all_reduce(&in_reduce_dtype(params, sum.clone())?)?.wait()?;
                sum.slice_set(&reduced.to_dtype(DType::F32)?, 0, 0)?;
            }
            if replicas.is_leader() {
                self.counted.extend(place.owned(Sharded::Optimizer, sum)?);
            }
        }
        Ok(())
    }
}

fn trainable(params: &ParamStore, among: impl Iterator<Item = usize>) -> impl Iterator<Item = usize> {
    among.filter(|&index| params.all[index].trainable)
}

fn in_reduce_dtype(params: &ParamStore, gradients: Tensor) -> Result<Tensor> {
    Ok(if params.ranks.plan.bfloat16_gradients { gradients.to_dtype(DType::BF16)? } else { gradients })
}
