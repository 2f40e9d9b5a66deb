//! A second copy of a model, which samples on another thread while the first trains. Weights go from one to the other
//! through the host, so the two share no stream.

use anyhow::Result;
use candle_core::{Device, Tensor};

use crate::cluster::Cluster;
use crate::model::Model;
use crate::params::Params;

/// What a rank holds of a model's trainable weights, as passes read them. It is on the host, and does not change.
pub struct Weights(Vec<Option<Tensor>>);

impl Model {
    /// It lies on the `cluster` as this model does on its own, and has no use until it is given [`Weights`].
    pub fn replica(&self, cluster: &Cluster) -> Result<Self> {
        let (decoder, _) = self.config.plan(self.head, &self.training)?;
        let mut params = self.params.replica(cluster.kernels.clone(), cluster.ranks)?;
        if cluster.hardware().is_gpu() {
            params.joinable = self.params.joinable.clone();
            params.join_frozen()?;
        }
        Self::of(self.config.clone(), self.head, self.training.clone(), decoder, params)
    }

    pub fn weights(&self) -> Result<Weights> {
        let Params { all, .. } = &self.params;
        let copy = |at: usize| {
            all[at].value.to_dtype(self.params.working_type(at))?.force_contiguous()?.to_device(&Device::Cpu)
        };
        Ok(Weights((0..all.len()).map(|at| all[at].trainable.then(|| copy(at)).transpose()).collect::<Result<_, _>>()?))
    }

    /// In place, so a replica's graphs last.
    pub fn set_weights(&self, Weights(weights): &Weights) -> Result<()> {
        let mut trained =
            self.params.all.iter().zip(weights).filter_map(|(own, new)| Some((&own.value, new.as_ref()?)));
        trained.try_for_each(|(own, new)| self.kernels().assign(own, new))
    }
}
