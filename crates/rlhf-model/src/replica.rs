//! A second copy of a model, which samples on another thread while the first trains.
//!
//! On a GPU the replica has its own stream, and its weights are copied to it within the device. It also holds them
//! whole where the trainer's are sharded: the trainer's thread all-gathers them, so the sampler's never uses NCCL.

use anyhow::Result;
use candle_core::Tensor;
use rlhf_core::Sharded;
use rlhf_kernels::Kernels;

use crate::cluster::Cluster;
use crate::model::Model;
use crate::params::shard::assemble;
use crate::params::{Parameter, Params, Place};

/// A snapshot of a model's trainable weights, as a replica holds them.
pub struct Weights(Vec<Option<Tensor>>);

impl Model {
    /// It lies on the `cluster`, and has no use until it is given [`Weights`].
    pub fn replica(&self, cluster: &Cluster) -> Result<Self> {
        let (decoder, _) = self.config.plan(self.head, &self.training)?;
        let kernels = &*cluster.kernels;
        let place_of = |own: &Place| Place::new(own.whole.clone(), own.split.clone(), &cluster.ranks);
        let places = Vec::from_iter(self.params.places.iter().map(place_of));
        let mut all = Vec::new();
        for (at, own) in self.params.all.iter().enumerate() {
            let shape = places[at].held_shape(Sharded::Parameters);
            let room = || Tensor::zeros(shape, self.params.working_type(at), kernels.device());
            let value = if own.trainable {
                room()?
            } else if kernels.gpu().is_some() {
                let value = room()?;
                let snapshot = snapshot(&self.params, at)?;
                synchronize(self.kernels())?;
                copy(kernels, &value, &snapshot)?;
                synchronize(kernels)?;
                value
            } else {
                own.value.clone()
            };
            all.push(Parameter { name: own.name.clone(), value, trainable: false });
        }
        let mut params = self.params.replica(all, places, cluster.kernels.clone(), cluster.ranks);
        if kernels.gpu().is_some() {
            params.joinable = self.params.joinable.clone();
            params.join_frozen()?;
        }
        Self::of(self.config.clone(), self.head, self.training.clone(), decoder, params)
    }

    /// Every rank calls it together.
    pub fn weights(&self) -> Result<Weights> {
        let of = |(at, own): (usize, &Parameter)| own.trainable.then(|| snapshot(&self.params, at)).transpose();
        let weights = self.params.all.iter().enumerate().map(of).collect::<Result<_>>()?;
        // Another stream will read them.
        synchronize(self.kernels())?;
        Ok(Weights(weights))
    }

    /// In place, so a replica's graphs last. The snapshot may be dropped when this returns.
    pub fn set_weights(&self, Weights(weights): &Weights) -> Result<()> {
        for (own, new) in self.params.all.iter().zip(weights) {
            new.iter().try_for_each(|new| copy(self.kernels(), &own.value, new))?;
        }
        synchronize(self.kernels())
    }
}

/// A new tensor on the device, with one parameter as a replica holds it.
fn snapshot(params: &Params, at: usize) -> Result<Tensor> {
    let kernels = &*params.kernels;
    let place = &params.places[at];
    let own = kernels.convert(&kernels.fetch(&params.all[at].value)?, params.working_type(at))?;
    if kernels.gpu().is_some() && place.sharding.divides(Sharded::Parameters) {
        return assemble(place.sharding.shards.all_gather(&own)?, &place.shape);
    }
    Ok(own)
}

fn copy(kernels: &dyn Kernels, to: &Tensor, from: &Tensor) -> Result<()> {
    match kernels.gpu() {
        Some(gpu) => gpu.copy_from_other_stream(to, from),
        None => kernels.assign(to, from),
    }
}

fn synchronize(kernels: &dyn Kernels) -> Result<()> {
    kernels.gpu().map_or(Ok(()), |gpu| gpu.synchronize())
}
