//! Weights that are divided among ranks, and gathered a *unit* at a time: a block, or all that lies outside the blocks.
//!
//! Each tensor is flattened, padded with zeros, and cut into equal shards. Ranks that share weights must walk the blocks
//! in step, so each walk begins with a roll call, and a rank that has run out of work follows the others' walks.

use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use rlhf_core::{Plan, Sharded};
use rlhf_dist::{Group, Pending};
use safetensors::View;

use crate::parameters::Id;
use crate::{Gradients, Model};

/// A plan, and this rank's groups under it. By default, one rank alone.
#[derive(Clone, Copy, Default)]
pub struct Ranks {
    pub plan: Plan,
    pub world: Group,
    /// Those that share one copy of what is sharded.
    pub shards: Group,
    /// Those that hold the same shards.
    pub replicas: Group,
    /// Those that divide each pass's tokens.
    pub sequence: Group,
}

impl Ranks {
    pub fn new(world: Group, plan: Plan) -> Result<Self> {
        let (rank, size) = (world.rank(), if plan.sharded == Sharded::Nothing { 1 } else { plan.shard_ranks });
        let (shards, replicas) = (world.split(rank / size)?, world.split(rank % size)?);
        Ok(Self { plan, world, shards, replicas, sequence: world.split(rank / plan.sequence_ranks)? })
    }

    pub(crate) fn divides(&self, what: Sharded) -> bool {
        self.shards.size() > 1 && self.plan.sharded >= what
    }

    pub(crate) fn shard_length(&self, shape: &[usize]) -> usize {
        shape.iter().product::<usize>().div_ceil(self.shards.size())
    }

    /// What this rank holds of a tensor that is `what`: its shard, or all of it.
    pub(crate) fn part(&self, what: Sharded, whole: Tensor) -> Result<Tensor> {
        if !self.divides(what) {
            return Ok(whole);
        }
        let (length, flat) = (self.shard_length(whole.dims()), whole.flatten_all()?);
        let start = (self.shards.rank() * length).min(flat.elem_count());
        Ok(match length.min(flat.elem_count() - start) {
            0 => Tensor::zeros(length, flat.dtype(), flat.device())?,
            // A view would keep the whole alive.
            real => flat.narrow(0, start, real)?.force_contiguous()?.pad_with_zeros(0, 0, length - real)?,
        })
    }

    pub(crate) fn gather(&self, shard: &Tensor) -> Result<Gathering> {
        Ok(match shard.dtype() {
            DType::F32 => Gathering::Floats(self.shards.all_gather(shard.to_vec1()?)?),
            dtype => Gathering::Bytes(self.shards.all_gather(shard.data().into_owned())?, dtype),
        })
    }
}

pub(crate) enum Gathering {
    Floats(Pending<f32>),
    Bytes(Pending<u8>, DType),
}

impl Gathering {
    pub fn finish(self, shape: &[usize], device: &Device) -> Result<Tensor> {
        let count: usize = shape.iter().product();
        Ok(match self {
            Self::Floats(pending) => {
                let mut values = pending.wait()?;
                values.truncate(count);
                Tensor::from_vec(values, shape, device)?
            }
            Self::Bytes(pending, dtype) => {
                Tensor::from_raw_buffer(&pending.wait()?[..count * dtype.size_in_bytes()], dtype, shape, device)?
            }
        })
    }
}

/// The whole tensors that a model with sharded weights has at the moment.
#[derive(Default)]
pub(crate) struct Gathered(Mutex<Stock>);

#[derive(Default)]
struct Stock {
    /// For each parameter.
    tensors: Vec<Option<Tensor>>,
    /// For each unit.
    holds: Vec<usize>,
    prefetched: Option<(usize, Vec<Gathering>)>,
}

impl Gathered {
    pub fn new(parameters: usize, units: usize) -> Self {
        Self(Mutex::new(Stock { tensors: vec![None; parameters], holds: vec![0; units], prefetched: None }))
    }

    fn lock(&self) -> MutexGuard<'_, Stock> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// While it exists, a unit's weights are whole.
pub(crate) struct Held<'a>(&'a Model, usize);

impl Drop for Held<'_> {
    fn drop(&mut self) {
        let (Self(model, unit), mut stock) = (&*self, self.0.gathered.lock());
        stock.holds[*unit] -= 1;
        if stock.holds[*unit] == 0 {
            model.units[*unit].iter().for_each(|&at| stock.tensors[at] = None);
        }
    }
}

impl Model {
    /// It is whole if its unit is held.
    pub(crate) fn tensor(&self, id: Id) -> Tensor {
        self.gathered.lock().tensors[id.0].as_ref().unwrap_or(&self.parameters[id.0].value).clone()
    }

    /// One tensor, gathered if need be.
    pub(crate) fn whole(&self, id: Id) -> Result<Tensor> {
        let value = &self.parameters[id.0].value;
        if self.ranks.divides(Sharded::Parameters) {
            self.ranks.gather(value)?.finish(&self.shapes[id.0], value.device())
        } else {
            Ok(value.clone())
        }
    }

    pub(crate) fn outer_unit(&self) -> usize {
        self.config.layers
    }

    pub(crate) fn hold(&self, unit: usize, next: Option<usize>) -> Result<Held<'_>> {
        let mut stock = self.gathered.lock();
        if self.ranks.divides(Sharded::Parameters) && stock.holds[unit] == 0 {
            let start = |unit: usize| {
                self.units[unit]
                    .iter()
                    .map(|&at| self.ranks.gather(&self.parameters[at].value))
                    .collect::<Result<Vec<_>>>()
            };
            let prefetched = stock.prefetched.take_if(|(prefetched, _)| *prefetched == unit);
            let gatherings = prefetched.map_or_else(|| start(unit), |(_, gatherings)| Ok(gatherings))?;
            stock.prefetched = next
                .filter(|_| self.ranks.plan.prefetch)
                .map(|next| start(next).map(|started| (next, started)))
                .transpose()?;
            for (&at, gathering) in self.units[unit].iter().zip(gatherings) {
                stock.tensors[at] = Some(gathering.finish(&self.shapes[at], self.kernels.device())?);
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
        let gathers = self.ranks.divides(Sharded::Parameters) && self.gathered.lock().holds[0] == 0;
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
