//! AdamW with gradient clipping, as in torch. Weights, gradients and moments are float32.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use candle_core::Tensor;
use rlhf_kernels::{AdamStep, Kernels};

use crate::export::write_tensors;
use crate::weights::Weights;
use crate::{Gradients, Model, Parameter};

/// As torch names them.
const MOMENTS: [&str; 2] = ["exp_avg", "exp_avg_sq"];

#[derive(Clone, Copy, Debug)]
pub struct AdamWConfig {
    pub betas: [f64; 2],
    pub epsilon: f64,
    /// On every tensor, as in verl.
    pub weight_decay: f64,
    /// The largest norm of all gradients together.
    pub clip_grad: f64,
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
    pub fn reset(&mut self) {
        *self = Self::new(self.config);
    }

    /// Writes each moment whole, under its parameter's name.
    pub fn save(&self, path: &Path, model: &Model) -> Result<()> {
        let mut tensors = BTreeMap::new();
        for (parameter, moments) in model.trainable().zip(&self.moments) {
            tensors.extend(
                MOMENTS
                    .iter()
                    .zip(moments)
                    .map(|(name, moment)| (format!("{}.{name}", parameter.name), moment.clone())),
            );
        }
        write_tensors(path, &tensors)
    }

    /// Reads the moments that were saved after this many steps.
    pub fn load(&mut self, path: &Path, model: &Model, steps: i32) -> Result<()> {
        let mut stored = Weights::of_files([path.to_owned()])?;
        let mut moments = |parameter: &Parameter| {
            let [first, second] =
                MOMENTS.map(|name| stored.take_like(&format!("{}.{name}", parameter.name), &parameter.value));
            anyhow::Ok([first?, second?])
        };
        let moments: Result<Vec<_>> = model.trainable().filter(|_| steps > 0).map(&mut moments).collect();
        (self.moments, self.steps) = (moments.with_context(|| format!("cannot load {}", path.display()))?, steps);
        Ok(())
    }

    /// Takes a step, and gives the gradient's norm before clipping. If that is not finite, nothing has changed.
    pub fn step(
        &mut self,
        kernels: &dyn Kernels,
        parameters: &[Parameter],
        gradients: &Gradients,
        rate: f64,
    ) -> Result<f64> {
        let squares = gradients.of(parameters).map(|(_, gradient)| kernels.sum_squares(gradient));
        let norm = squares.sum::<candle_core::Result<f64>>()?.sqrt();
        if !norm.is_finite() {
            return Ok(norm);
        }
        if self.moments.is_empty() {
            for (_, gradient) in gradients.of(parameters) {
                self.moments.push([gradient.zeros_like()?, gradient.zeros_like()?]);
            }
        }

        self.steps += 1;
        let AdamWConfig { betas, epsilon, weight_decay, clip_grad } = self.config;
        let step = AdamStep {
            gradient_scale: (clip_grad / (norm + 1e-6)).min(1.0),
            betas,
            epsilon,
            decay: 1.0 - rate * weight_decay,
            rate: rate / (1.0 - betas[0].powi(self.steps)),
            v_correction: 1.0 - betas[1].powi(self.steps),
        };
        for ((parameter, gradient), moments) in gradients.of(parameters).zip(&self.moments) {
            kernels.adamw(&parameter.value, gradient, moments, &step)?;
        }
        Ok(norm)
    }
}
