//! A second copy of a model for asynchronous rollouts. It samples on another thread while the original trains.
//!
//! On a GPU the replica has its own stream, and receives its weights by device-to-device copies. It holds them
//! unsharded even if the trainer's are sharded. The trainer's thread all-gathers them, so the sampler's thread never
//! uses NCCL.

use anyhow::Result;
use candle_core::Tensor;
use rlhf_core::Sharded;
use rlhf_kernels::Kernels;

use crate::cluster::Cluster;
use crate::model::Model;
use crate::params::shard::assemble;
use crate::params::{ParamId, ParamLayout, ParamStore, Parameter};

/// A snapshot of a model's trainable weights, in the layout of a replica. Frozen parameters are `None`.
pub struct ReplicaWeights(Vec<Option<Tensor>>);

impl Model {
    /// Creates a replica on `cluster`. It cannot sample until it has been given [`ReplicaWeights`].
    pub fn replica(&self, cluster: &Cluster) -> Result<Self> {
        let (decoder, _) = self.config.build_decoder(self.head, &self.training)?;
        let kernels = &*cluster.kernels;
        let place_of = |original: &ParamLayout| {
            ParamLayout::new(original.full_shape.clone(), original.split.clone(), &cluster.ranks)
        };
        let places = Vec::from_iter(self.params.places.iter().map(place_of));
        let mut all = Vec::new();
        for (index, original) in self.params.all.iter().enumerate() {
            let shape = places[index].local_shape(Sharded::Parameters);
            let allocate = || Tensor::zeros(shape, self.params.working_dtype(index), kernels.device());
            let value = if original.trainable {
                allocate()?
            } else if kernels.gpu().is_some() && !self.params.is_quantized(ParamId(index)) {
                let value = allocate()?;
                let snapshot = snapshot(&self.params, index)?;
                synchronize(self.kernels())?;
                copy(kernels, &value, &snapshot)?;
                synchronize(kernels)?;
                value
            } else {
                original.value.clone()
            };
            all.push(Parameter { name: original.name.clone(), value, trainable: false });
        }
        let mut params = self.params.replica(all, places, cluster.kernels.clone(), cluster.ranks)?;
        if kernels.gpu().is_some() {
            params.fusable = self.params.fusable.clone();
            params.fuse_frozen()?;
        }
        Self::of(self.config.clone(), self.head, self.training.clone(), decoder, params)
    }

    /// Takes a snapshot of the trainable weights for a replica. Every rank calls this together.
    pub fn replica_weights(&self) -> Result<ReplicaWeights> {
        let mut weights = Vec::new();
        for (index, parameter) in self.params.all.iter().enumerate() {
            weights.push(if parameter.trainable { Some(snapshot(&self.params, index)?) } else { None });
        }
        // The replica will read the snapshot on another stream.
        synchronize(self.kernels())?;
        Ok(ReplicaWeights(weights))
    }

    /// Copies a snapshot into this replica. The copy is in place, so that captured graphs stay valid. The snapshot may
    /// be dropped as soon as this returns.
    pub fn set_weights(&self, ReplicaWeights(weights): &ReplicaWeights) -> Result<()> {
        for (parameter, new) in self.params.all.iter().zip(weights) {
            if let Some(new) = new {
                copy(self.kernels(), &parameter.value, new)?;
            }
        }
        synchronize(self.kernels())
    }
}

/// Copies one parameter into a new tensor on the device, in the layout of a replica.
fn snapshot(params: &ParamStore, index: usize) -> Result<Tensor> {
    let kernels = &*params.kernels;
    let place = &params.places[index];
    let local = kernels.convert(&kernels.fetch(&params.all[index].value)?, params.working_dtype(index))?;
    if kernels.gpu().is_some() && place.sharding.is_sharded(Sharded::Parameters) {
        return assemble(place.sharding.shards.all_gather(&local)?, &place.shape);
    }
    Ok(local)
}

fn copy(kernels: &dyn Kernels, to: &Tensor, from: &Tensor) -> Result<()> {
    match kernels.gpu() {
        Some(gpu) => gpu.copy_from_other_stream(to, from),
        None => kernels.assign(to, from),
    }
}

fn synchronize(kernels: &dyn Kernels) -> Result<()> {
    match kernels.gpu() {
        Some(gpu) => gpu.synchronize(),
        None => Ok(()),
    }
}
