//! AdamW with gradient clipping, as in torch. Weights, gradients and moments are float32.

use std::path::Path;

use anyhow::{Context, Result};
use candle_core::{DType, Tensor};
use rlhf_core::Sharded;
use rlhf_kernels::{AdamStep, Kernels};

use crate::files::reader::TensorReader;
use crate::files::writer::{TensorEntry, write_tensors};
use crate::model::Model;
use crate::params::shard::assemble;
use crate::params::{Gradients, Parameter, Place};

/// As torch names them.
const MOMENTS: [&str; 2] = ["exp_avg", "exp_avg_sq"];

/// The most weights in a bucket of offloaded updates, unless one tensor has more.
const BUCKET: usize = 1 << 24;
const FEWEST_BUCKETS: usize = 32;

#[derive(Clone, Copy, Debug)]
pub struct AdamWConfig {
    pub betas: [f64; 2],
    pub epsilon: f64,
    /// On every tensor, as in verl.
    pub weight_decay: f64,
    /// The largest norm of all gradients together.
    pub clip_grad: f64,
    /// Keep the moments in host memory, and bring each to the GPU only for its update.
    pub offload: bool,
}

pub struct AdamW {
    config: AdamWConfig,
    steps: i32,
    /// For each trainable parameter; made at the first step.
    moments: Vec<[Tensor; 2]>,
}

impl AdamW {
    pub fn new(config: AdamWConfig) -> Self {
        Self { config, steps: 0, moments: Vec::new() }
    }

    /// The steps taken, not counting those refused.
    pub fn steps(&self) -> i32 {
        self.steps
    }

    /// Forgets every step.
    pub fn reset(&mut self) -> Result<()> {
        self.steps = 0;
        Ok(self.moments.iter().flatten().try_for_each(Tensor::zero_set)?)
    }

    fn place(&self, kernels: &dyn Kernels, moment: &Tensor) -> Result<Tensor> {
        if self.config.offload { kernels.park(moment) } else { kernels.fetch(moment) }
    }

    /// Writes each moment whole, under its parameter's name.
    pub fn save(&self, path: &Path, model: &Model) -> Result<()> {
        let mut entries = Vec::new();
        for ((parameter, place), moments) in model.params.trainable_places().zip(&self.moments) {
            for (name, moment) in MOMENTS.iter().zip(moments) {
                entries.push(TensorEntry::new(format!("{}.{name}", parameter.name), place, moment, Sharded::Optimizer));
            }
        }
        write_tensors(path, entries, &[], model.params.ranks.world)
    }

    /// Reads the moments that were saved after this many steps.
    pub fn load(&mut self, path: &Path, model: &Model, steps: i32) -> Result<()> {
        let mut stored = TensorReader::of_files([path.to_owned()])?;
        let mut moments = |(parameter, place): (&Parameter, &Place)| {
            let [first, second] =
                MOMENTS.map(|name| stored.take_part(&format!("{}.{name}", parameter.name), place, Sharded::Optimizer));
            anyhow::Ok([self.place(model.kernels(), &first?)?, self.place(model.kernels(), &second?)?])
        };
        let moments: Result<Vec<_>> = model.params.trainable_places().filter(|_| steps > 0).map(&mut moments).collect();
        (self.moments, self.steps) = (moments.with_context(|| format!("cannot load {}", path.display()))?, steps);
        Ok(())
    }

    /// The bytes of weights, gradients and moments that this rank holds.
    pub fn state_bytes(&self, model: &Model, gradients: &Gradients) -> usize {
        let weights = model.params.all.iter().map(|parameter| &parameter.value);
        let all =
            weights.chain(gradients.of(&model.params.all).map(|(_, sum)| sum)).chain(self.moments.iter().flatten());
        all.map(|tensor| tensor.elem_count() * tensor.dtype().size_in_bytes()).sum()
    }

    /// As [`step`](Self::step), on all ranks. Where only the optimizer is sharded, each updates its shard of the
    /// weights, and the shards are then gathered.
    pub fn update(&mut self, model: &mut Model, gradients: &Gradients, rate: f64) -> Result<f64> {
        model.params.outdate_copies();
        let params = &model.params;
        if !params.divides(Sharded::Optimizer) || params.divides(Sharded::Parameters) {
            return self.step(model.kernels(), &params.all, gradients, rate);
        }
        let mut shards = params.all.clone();
        for (shard, place) in shards.iter_mut().zip(&params.places).filter(|(shard, _)| shard.trainable) {
            shard.value = place.sharding.part(Sharded::Optimizer, shard.value.clone())?;
        }
        let norm = self.step(model.kernels(), &shards, gradients, rate)?;
        for ((parameter, place), shard) in params.trainable_places().zip(shards.iter().filter(|it| it.trainable)) {
            if place.sharding.divides(Sharded::Optimizer) {
                let slice = assemble(place.sharding.shards.all_gather(&shard.value)?, &place.shape)?;
                model.kernels().assign(&parameter.value, &slice)?;
            }
        }
        Ok(norm)
    }

    /// Takes a step, and gives the gradient's norm before clipping. If that is not finite, nothing has changed.
    pub fn step(
        &mut self,
        kernels: &dyn Kernels,
        parameters: &[Parameter],
        gradients: &Gradients,
        rate: f64,
    ) -> Result<f64> {
        let norm = gradients.norm(kernels)?;
        if !norm.is_finite() {
            return Ok(norm);
        }
        if self.moments.is_empty() {
            for (_, gradient) in gradients.of(parameters) {
                let zeros = || self.place(kernels, &kernels.zeros(gradient.shape(), DType::F32)?);
                self.moments.push([zeros()?, zeros()?]);
            }
        }

        self.steps += 1;
        let AdamWConfig { betas, epsilon, weight_decay, clip_grad, .. } = self.config;
        let step = AdamStep {
            gradient_scale: (clip_grad / (norm + 1e-6)).min(1.0),
            betas,
            epsilon,
            decay: 1.0 - rate * weight_decay,
            rate: rate / (1.0 - betas[0].powi(self.steps)),
            v_correction: 1.0 - betas[1].powi(self.steps),
        };
        let updates = gradients.of(parameters).zip(&self.moments);
        let updates: Vec<Update> = updates.map(|((it, gradient), [m, v])| ([&it.value, m, v], gradient)).collect();
        apply(kernels, &updates, &step).map(|()| norm)
    }
}

/// A weight and its moments, wherever they are, and its gradient.
type Update<'a> = ([&'a Tensor; 3], &'a Tensor);

/// What is offloaded goes a bucket at a time: the next comes to the device while this one goes back.
fn apply(kernels: &dyn Kernels, updates: &[Update], step: &AdamStep) -> Result<()> {
    let total: usize = updates.iter().map(|(_, gradient)| gradient.elem_count()).sum();
    let most = BUCKET.min(total / FEWEST_BUCKETS);
    let mut filled = 0;
    let mut buckets = Vec::<Vec<Update>>::new();
    for update in updates {
        filled += update.1.elem_count();
        match buckets.last_mut() {
            Some(bucket) if filled <= most => bucket.push(*update),
            _ => {
                buckets.push(vec![*update]);
                filled = update.1.elem_count();
            }
        }
    }
    let start =
        |bucket: &Vec<Update>| kernels.start_fetching(&bucket.iter().flat_map(|update| update.0).collect::<Vec<_>>());
    let mut fetches = buckets.iter().map(start);
    let mut next = fetches.next().transpose()?;
    for bucket in &buckets {
        let fetching = std::mem::replace(&mut next, fetches.next().transpose()?).context("a bucket was not fetched")?;
        let fetched = fetching.finish()?;
        for ((_, gradient), [weight, m, v]) in bucket.iter().zip(fetched.as_chunks().0) {
            kernels.adamw(weight, gradient, &[m.clone(), v.clone()], step)?;
        }
        bucket.iter().flat_map(|update| update.0).zip(&fetched).try_for_each(|(to, from)| kernels.assign(to, from))?;
    }
    Ok(())
}
