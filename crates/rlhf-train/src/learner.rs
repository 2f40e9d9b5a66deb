//! A model that learns: its optimizer, its schedule, and the loop over mini-batches that actor and critic share.

use std::f64::consts::TAU;

use anyhow::{Result, ensure};
use rand::seq::SliceRandom;
use rlhf_model::{AdamW, AdamWConfig, Gradients, Limits, Model, StreamKey, stream};
use rlhf_track::{Metrics, console};

use crate::loss::{Aggregator, count};
use crate::policy::limits;
use crate::settings::{Learning, Schedule, Settings};
use crate::trajectory::Flat;

/// Updates in a row with a gradient that is not finite, after which the run stops.
const MOST_SKIPS: usize = 5;
const ADVICE: &str = "check the model's weights and the size of the rewards";

pub(crate) struct Learner {
    /// `actor` or `critic`, as metrics and settings begin.
    name: &'static str,
    pub model: Model,
    pub limits: Limits,
    learning: Learning,
    scale_factor: f64,
    optimizer: AdamW,
    /// Training steps in which it was updated; the schedule counts these.
    steps_taken: usize,
    total_steps: usize,
    skips_in_a_row: usize,
}

impl Learner {
    pub fn new(name: &'static str, model: Model, learning: &Learning, settings: &Settings, total_steps: usize) -> Self {
        let &Learning { betas, eps, weight_decay, clip_grad, .. } = learning;
        Self {
            name,
            model,
            limits: limits(learning, settings),
            learning: learning.clone(),
            scale_factor: learning.loss_scale_factor.unwrap_or(settings.data.max_response_length as f64),
            optimizer: AdamW::new(AdamWConfig { betas, epsilon: eps, weight_decay, clip_grad }),
            steps_taken: 0,
            total_steps,
            skips_in_a_row: 0,
        }
    }

    /// The trajectories of each optimizer step, over all PPO epochs. `n` trajectories count as one prompt.
    pub fn mini_batches(&self, trajectories: usize, n: usize, key: StreamKey) -> Vec<Vec<usize>> {
        let (mut order, mut rng): (Vec<usize>, _) = ((0..trajectories).collect(), stream(key));
        let mut mini_batches = Vec::new();
        for _ in 0..self.learning.epochs {
            if self.learning.shuffle {
                order.shuffle(&mut rng);
            }
            mini_batches.extend(order.chunks(self.learning.mini_batch_size * n).map(Vec::from));
        }
        mini_batches
    }

    pub fn aggregator(&self, mini_batch: &Flat) -> Aggregator {
        let (tokens, sequences) = (count(&mini_batch.mask), mini_batch.offsets.len() - 1);
        Aggregator { mode: self.learning.loss_agg_mode, tokens, sequences, scale_factor: self.scale_factor }
    }

    /// One optimizer step for each mini-batch, whose gradient and metrics `accumulate` gives. Returns their means.
    pub fn update(
        &mut self,
        mini_batches: &[Vec<usize>],
        mut accumulate: impl FnMut(&Self, &[usize], &Gradients) -> Result<Metrics>,
    ) -> Result<Metrics> {
        let (name, rate) = (self.name, learning_rate(&self.learning, self.steps_taken, self.total_steps));
        let mut taken = Vec::new();
        for mini_batch in mini_batches {
            // Made afresh, so that actor, critic and KV cache take turns with the memory.
            let gradients = Gradients::zeros(self.model.parameters())?;
            let mut metrics = accumulate(self, mini_batch, &gradients)?;
            let norm = self.optimizer.step(self.model.kernels(), self.model.parameters(), &gradients, rate)?;
            if norm.is_finite() {
                self.skips_in_a_row = 0;
                metrics.set(format!("{name}/grad_norm"), norm);
                taken.push(metrics);
            } else {
                self.skips_in_a_row += 1;
                console::warn(format!("the {name}'s gradient is not finite, so an update was skipped"));
                ensure!(
                    self.skips_in_a_row < MOST_SKIPS,
                    "the {name}'s gradient was not finite {MOST_SKIPS} times in a row; lower {name}.lr, or {ADVICE}"
                );
            }
        }
        self.steps_taken += 1;
        let mut metrics = Metrics::mean(&taken);
        metrics.set(format!("{name}/lr"), rate);
        metrics.set(format!("{name}/nonfinite_updates"), (mini_batches.len() - taken.len()) as f64);
        Ok(metrics)
    }

    /// The trained model, without the optimizer's memory. A run too short for a streak of skips must not pass for one
    /// that learned.
    pub fn finish(self) -> Result<Model> {
        let name = self.name;
        ensure!(
            self.skips_in_a_row == 0 || self.optimizer.steps() > 0,
            "the {name}'s gradient was never finite, so nothing was learned; {ADVICE}"
        );
        Ok(self.model)
    }
}

/// The rate for a training step, counted from 0.
pub fn learning_rate(learning: &Learning, step: usize, total_steps: usize) -> f64 {
    let warmup = learning.lr_warmup_steps.unwrap_or((learning.lr_warmup_ratio * total_steps as f64) as usize);
    let step = step + usize::from(learning.lr_schedule == Schedule::Cosine && !learning.lr_from_step_zero);
    let share = match learning.lr_schedule {
        _ if step < warmup => step as f64 / warmup as f64,
        Schedule::Constant => 1.0,
        Schedule::Cosine => {
            let progress = (step - warmup) as f64 / total_steps.saturating_sub(warmup).max(1) as f64;
            let wave = 0.5 * (1.0 + (TAU * learning.lr_cycles * progress).cos());
            learning.min_lr_ratio + (1.0 - learning.min_lr_ratio) * wave
        }
    };
    learning.lr * share
}
