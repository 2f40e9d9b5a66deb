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
use crate::params::{Gradients, Parameter};

/// The names of Adam's two moments in torch.
const MOMENTS: [&str; 2] = ["exp_avg", "exp_avg_sq"];

/// The limit on the number of weights in a bucket of offloaded updates. A larger tensor gets a bucket of its own.
const MAX_BUCKET_ELEMENTS: usize = 1 << 24;
const MIN_BUCKETS: usize = 32;

#[derive(Clone, Copy, Debug)]
pub struct AdamWConfig {
    pub betas: [f64; 2],
    pub epsilon: f64,
    /// As in verl, weight decay applies to every tensor.
    pub weight_decay: f64,
    /// The limit on the global gradient norm.
    pub clip_grad: f64,
    /// Whether to keep the moments in host memory, and copy each to the GPU only for its update.
    pub offload: bool,
}

pub struct AdamW {
    config: AdamWConfig,
    steps: i32,
    /// The two moments of each trainable parameter. They are allocated at the first step.
    moments: Vec<[Tensor; 2]>,
}

impl AdamW {
    pub fn new(config: AdamWConfig) -> Self {
        Self { config, steps: 0, moments: Vec::new() }
    }

    /// The number of steps taken. Steps that were skipped for a non-finite gradient do not count.
    pub fn steps(&self) -> i32 {
        self.steps
    }

    /// Returns to the state before the first step.
    pub fn reset(&mut self) -> Result<()> {
        self.steps = 0;
        for moment in self.moments.iter().flatten() {
            moment.zero_set()?;
        }
        Ok(())
    }

    /// Moves a moment to where it is kept between steps.
    fn place(&self, kernels: &dyn Kernels, moment: &Tensor) -> Result<Tensor> {
        if self.config.offload { kernels.offload(moment) } else { kernels.fetch(moment) }
    }

    /// Writes each moment unsharded, under its parameter's name.
    pub fn save(&self, path: &Path, model: &Model) -> Result<()> {
        let mut entries = Vec::new();
        for ((parameter, place), moments) in model.params.trainable_places().zip(&self.moments) {
            for (name, moment) in MOMENTS.iter().zip(moments) {
                entries.push(TensorEntry::new(format!("{}.{name}", parameter.name), place, moment, Sharded::Optimizer));
            }
        }
        write_tensors(path, entries, &[], &[], model.params.ranks.world)
    }

    /// Reads the moments that were saved after this many steps.
    pub fn load(&mut self, path: &Path, model: &Model, steps: i32) -> Result<()> {
        let mut stored = TensorReader::of_files([path.to_owned()])?;
        let mut moments = Vec::new();
        // Before the first step there are no moments.
        if steps > 0 {
            for (parameter, place) in model.params.trainable_places() {
                let mut read = |name: &str| {
                    let moment =
                        stored.take_float32(&format!("{}.{name}", parameter.name), place, Sharded::Optimizer)?;
                    self.place(model.kernels(), &moment)
                };
                let context = || format!("cannot load {}", path.display());
                moments.push([read(MOMENTS[0]).with_context(context)?, read(MOMENTS[1]).with_context(context)?]);
            }
        }
        self.moments = moments;
        self.steps = steps;
        Ok(())
    }

    /// The bytes of weights, gradients and moments that this rank holds.
    pub fn state_bytes(&self, model: &Model, gradients: &Gradients) -> usize {
        let weights = model.params.all.iter().map(|parameter| &parameter.value);
        let all =
            weights.chain(gradients.of(&model.params.all).map(|(_, sum)| sum)).chain(self.moments.iter().flatten());
        all.map(|tensor| tensor.elem_count() * tensor.dtype().size_in_bytes()).sum()
    }

    /// Runs [`step`](Self::step) on a model. Every rank calls this together. If the optimizer is sharded and the
    /// weights are not (ZeRO stages 1 and 2), each rank updates its shard of the weights, and the shards are then
    /// all-gathered.
    pub fn update(&mut self, model: &mut Model, gradients: &Gradients, learning_rate: f64) -> Result<f64> {
        model.params.invalidate_copies();
        let params = &model.params;
        if !params.is_sharded(Sharded::Optimizer) || params.is_sharded(Sharded::Parameters) {
            return self.step(model.kernels(), &params.all, gradients, learning_rate);
        }
        let mut shards = params.all.clone();
        for (shard, place) in shards.iter_mut().zip(&params.places).filter(|(shard, _)| shard.trainable) {
            shard.value = place.sharding.local_part(Sharded::Optimizer, shard.value.clone())?;
        }
        let norm = self.step(model.kernels(), &shards, gradients, learning_rate)?;
        for ((parameter, place), shard) in params.trainable_places().zip(shards.iter().filter(|shard| shard.trainable))
        {
            if place.sharding.is_sharded(Sharded::Optimizer) {
                let slice = assemble(place.sharding.shards.all_gather(&shard.value)?, &place.shape)?;
                model.kernels().assign(&parameter.value, &slice)?;
            }
        }
        Ok(norm)
    }

    /// Takes one step, and returns the gradient norm before clipping. If the norm is not finite, nothing is changed.
    pub fn step(
        &mut self,
        kernels: &dyn Kernels,
        parameters: &[Parameter],
        gradients: &Gradients,
        learning_rate: f64,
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
            decay: 1.0 - learning_rate * weight_decay,
            rate: learning_rate / (1.0 - betas[0].powi(self.steps)),
            v_correction: 1.0 - betas[1].powi(self.steps),
        };
        let mut updates = Vec::new();
        for ((parameter, gradient), [m, v]) in gradients.of(parameters).zip(&self.moments) {
            updates.push(Update { state: [&parameter.value, m, v], gradient });
        }
        apply(kernels, &updates, &step)?;
        Ok(norm)
    }
}

/// The tensors of one parameter's update.
struct Update<'a> {
    /// The weight and its two moments, any of which may be offloaded.
    state: [&'a Tensor; 3],
    gradient: &'a Tensor,
}

/// Applies the updates one bucket at a time. The next bucket's offloaded tensors are copied to the device while this
/// bucket's are copied back.
fn apply(kernels: &dyn Kernels, updates: &[Update], step: &AdamStep) -> Result<()> {
    let buckets = split_into_buckets(updates);
    let start_fetching =
        |bucket: &&[Update]| kernels.start_fetching(&Vec::from_iter(bucket.iter().flat_map(|update| update.state)));
    let mut fetches = buckets.iter().map(start_fetching);
    let mut next_fetch = fetches.next().transpose()?;
    for bucket in &buckets {
        let fetch = next_fetch.context("a bucket was not fetched")?;
        next_fetch = fetches.next().transpose()?;
        let on_device = fetch.finish()?;
        for (update, [weight, m, v]) in bucket.iter().zip(on_device.as_chunks().0) {
            kernels.adamw(weight, update.gradient, &[m.clone(), v.clone()], step)?;
        }
        for (stored, updated) in bucket.iter().flat_map(|update| update.state).zip(&on_device) {
            kernels.assign(stored, updated)?;
        }
    }
    Ok(())
}

fn split_into_buckets<'a, 'b>(updates: &'a [Update<'b>]) -> Vec<&'a [Update<'b>]> {
    let total: usize = updates.iter().map(|update| update.gradient.elem_count()).sum();
    let capacity = MAX_BUCKET_ELEMENTS.min(total / MIN_BUCKETS);
    let mut buckets = Vec::new();
    let mut start = 0;
    let mut filled = 0;
    for (index, update) in updates.iter().enumerate() {
        let elements = update.gradient.elem_count();
        if index > start && filled + elements > capacity {
            buckets.push(&updates[start..index]);
            start = index;
            filled = 0;
        }
        filled += elements;
    }
    if start < updates.len() {
        buckets.push(&updates[start..]);
    }
    buckets
}
