//! A model that learns: its optimizer, its schedule, and the loop over mini-batches that actor and critic share.

use std::f64::consts::TAU;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Result, ensure};
use rand::seq::SliceRandom;
use rlhf_data::{Batch, Tokenizer};
use rlhf_dist::{Group, interrupt};
use rlhf_model::{AdamW, AdamWConfig, ExpertLoad, Gradients, Model, Snapshot, StreamKey, stream};
use rlhf_settings::{Learning, Schedule};
use rlhf_track::console::Bar;
use rlhf_track::statistics::GB;
use rlhf_track::{Metrics, Step};
use serde::{Deserialize, Serialize};

use crate::columns::Flat;
use crate::loss::{Aggregator, count};
use crate::passes::Splitter;

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct LearnerState {
    /// Training steps in which it was updated; the schedule counts these.
    steps_taken: usize,
    optimizer_steps: i32,
    skips_in_a_row: usize,
}

/// What the guards ask of a step's updates.
#[derive(Clone, Copy)]
pub struct UpdateLimits {
    pub rate_factor: f64,
    pub target_kl: Option<f64>,
    pub max_nonfinite: usize,
    /// After a rollback a controller may raise its coefficient, but never takes it below these.
    pub kl_floors: Option<KlCoefficients>,
    pub wants_probe: bool,
}

#[derive(Clone, Copy)]
pub struct KlCoefficients {
    pub in_loss: f64,
    pub in_reward: f64,
}

/// What a mini-batch's passes add up, besides gradients.
#[derive(Default, Serialize, Deserialize)]
pub struct Tally {
    pub loss: f64,
    /// Means over tokens, whatever the aggregation: the KL from the step's starting policy, and to the reference.
    pub policy_kl: f64,
    pub reference_kl: f64,
    pub metrics: Metrics,
}

impl Tally {
    fn add(mut self, other: Self) -> Self {
        self.loss += other.loss;
        self.policy_kl += other.policy_kl;
        self.reference_kl += other.reference_kl;
        other.metrics.iter().for_each(|(name, share)| self.metrics.add(name, share));
        self
    }
}

pub type Sums = (Gradients, Tally);

/// How a step's updates went.
#[derive(Default)]
pub struct Updates {
    /// The learner's.
    pub name: &'static str,
    /// Skipped for a loss or gradient that was not finite.
    pub not_finite: usize,
    /// Skipped for the target KL.
    pub past_target: usize,
    /// The largest KL from the step's starting policy on any mini-batch.
    pub policy_kl: f64,
    /// That of each mini-batch that was learned from.
    pub reference_kls: Vec<f64>,
}

pub struct Learner {
    /// `actor` or `critic`, as metrics and settings begin.
    pub name: &'static str,
    pub model: Model,
    pub splitter: Splitter,
    learning: Learning,
    optimizer: AdamW,
    peak_flops: Option<f64>,
    total_steps: usize,
    state: LearnerState,
}

impl Learner {
    pub fn new(
        name: &'static str,
        model: Model,
        learning: Learning,
        splitter: Splitter,
        peak_flops: Option<f64>,
        total_steps: usize,
    ) -> Self {
        let Learning { betas, eps, weight_decay, clip_grad, optimizer_offload: offload, .. } = learning;
        let optimizer = AdamW::new(AdamWConfig { betas, epsilon: eps, weight_decay, clip_grad, offload });
        Self { name, model, splitter, learning, optimizer, peak_flops, total_steps, state: LearnerState::default() }
    }

    /// The batch's [sequences](Batch::sequences) for each optimizer step, over all epochs.
    pub fn mini_batches(&self, batch: &Batch, key: StreamKey) -> Vec<Vec<usize>> {
        self.mini_batches_in_runs(batch, 1, key)
    }

    /// The same where each `run` of neighbouring episodes stays together.
    pub fn mini_batches_in_runs(&self, batch: &Batch, run: usize, key: StreamKey) -> Vec<Vec<usize>> {
        let spans = batch.spans();
        let mut rng = stream(key);
        let mut mini_batches = Vec::new();
        let mut runs: Vec<_> = spans.chunks(run).collect();
        for _ in 0..self.learning.epochs {
            if self.learning.shuffle {
                runs.shuffle(&mut rng);
            }
            let parts = runs.chunks(self.learning.mini_batch_size * batch.per_row / run);
            mini_batches.extend(parts.map(|runs| runs.concat().into_iter().flatten().collect()));
        }
        mini_batches
    }

    pub fn mini_batch_size(&self) -> usize {
        self.learning.mini_batch_size
    }

    pub fn aggregator(&self, mini_batch: &Flat) -> Aggregator {
        let tokens = count(&mini_batch.mask);
        let sequences = mini_batch.offsets.len() - 1;
        let mode = self.learning.loss_agg_mode;
        let scale_factor = self.learning.loss_scale_factor.unwrap_or(1.0);
        Aggregator { mode, tokens, sequences, scale_factor }
    }

    /// The gradients and tally of every worker's `passes`, to which `pass` adds one's. They are made afresh for each
    /// mini-batch, so that actor, critic and KV cache take turns with the memory.
    pub fn add_up(
        &self,
        passes: &[Vec<usize>],
        bar: &Bar,
        mut pass: impl FnMut(&[usize], &Gradients, &mut Tally) -> Result<()>,
    ) -> Result<Sums> {
        let mut tally = Tally::default();
        let ranks = self.splitter.cluster.ranks;
        let gradients = self.model.accumulate(passes.len(), |at, sums| {
            pass(&passes[at], sums, &mut tally)?;
            bar.advance(passes[at].len() * ranks.workers.size());
            Ok(())
        })?;
        Ok((gradients, self.splitter.cluster.pool(vec![tally])?.into_iter().fold(Tally::default(), Tally::add)))
    }

    /// One optimizer step for each mini-batch, whose gradient and tally `accumulate` gives. Sets the metrics' means.
    pub fn update(
        &mut self,
        mini_batches: &[Vec<usize>],
        limits: UpdateLimits,
        means: &mut Metrics,
        mut accumulate: impl FnMut(&Self, &[usize]) -> Result<Sums>,
    ) -> Result<Updates> {
        let rate = limits.rate_factor * learning_rate(&self.learning, self.state.steps_taken, self.total_steps);
        let (name, mut taken, mut updates) = (self.name, Vec::new(), Updates { name: self.name, ..Updates::default() });
        let started = Instant::now();
        let flops = self.model.flops.useful();
        for (done, mini_batch) in mini_batches.iter().enumerate() {
            self.model.balancing = self.learning.router_loss_coef / mini_batch.len() as f64;
            let (gradients, Tally { loss, policy_kl, reference_kl, mut metrics }) = accumulate(self, mini_batch)?;
            updates.policy_kl = updates.policy_kl.max(policy_kl);
            if limits.target_kl.is_some_and(|target| policy_kl > target) {
                updates.past_target = mini_batches.len() - done;
                break;
            }
            let norm = if loss.is_finite() { self.optimizer.update(&mut self.model, &gradients, rate)? } else { loss };
            if norm.is_finite() {
                self.state.skips_in_a_row = 0;
                updates.reference_kls.push(reference_kl);
                metrics.set(format!("{name}/loss"), loss);
                metrics.set(format!("{name}/grad_norm"), norm);
                metrics.set(
                    format!("perf/{name}_state_gb"),
                    self.optimizer.state_bytes(&self.model, &gradients) as f64 / GB,
                );
                if let Some(ExpertLoad { imbalance, unused, loss }) = self.model.expert_load(&gradients)? {
                    metrics.set(format!("{name}/expert_imbalance"), imbalance);
                    metrics.set(format!("{name}/unused_experts"), unused);
                    if self.learning.router_loss_coef > 0.0 {
                        metrics.set(format!("{name}/router_loss"), loss / self.learning.router_loss_coef);
                    }
                }
                taken.push(metrics);
            } else {
                self.state.skips_in_a_row += 1;
                updates.not_finite += 1;
                if self.state.skips_in_a_row >= limits.max_nonfinite {
                    break;
                }
            }
        }
        self.state.steps_taken += 1;
        means.extend(Metrics::mean(&taken));
        means.set(format!("{name}/lr"), rate);
        means.set(format!("{name}/nonfinite_updates"), updates.not_finite as f64);
        if let Some(mfu) = self.utilisation(started, flops)? {
            means.set(format!("perf/mfu/{name}"), mfu);
        }
        Ok(updates)
    }

    /// A whole step of an objective with one learner. `accumulate` is also given the step's progress bar.
    pub fn learn(
        &mut self,
        mini_batches: &[Vec<usize>],
        limits: UpdateLimits,
        step: &mut Step,
        mut accumulate: impl FnMut(&Self, &[usize], &Bar) -> Result<Sums>,
    ) -> Result<Updates> {
        // From here on weights change, so a signal waits for the step's end.
        let _hold = interrupt::hold();
        let bar = Bar::new("update", mini_batches.iter().map(Vec::len).sum());
        step.enter("update_actor")?;
        let updates =
            self.update(mini_batches, limits, &mut step.metrics, |this, each| accumulate(this, each, &bar))?;
        step.enter("guard").map(|()| updates)
    }

    /// The share of all GPUs' peak rate that went into useful work, since the model had done `flops`.
    fn utilisation(&self, since: Instant, flops: u64) -> Result<Option<f64>> {
        let Some(gpu) = self.model.kernels().gpu() else { return Ok(None) };
        gpu.synchronize()?;
        let rate = (self.model.flops.useful() - flops) as f64 / since.elapsed().as_secs_f64();
        let shares: Option<f64> = self.world().exchange(self.peak_flops.map(|peak| rate / peak))?.into_iter().sum();
        Ok(shares.map(|shares| shares / self.world().size() as f64))
    }

    /// Describes a streak of skipped updates, if it has reached this length.
    pub fn streak(&self, length: usize) -> Option<String> {
        let name = self.name;
        let skips = self.state.skips_in_a_row;
        (skips >= length).then(|| format!("the {name}'s loss or gradient was not finite {skips} times in a row"))
    }

    /// The moments hold the gradients that did the harm, so they go too.
    pub fn roll_back(&mut self, healthy: Snapshot) -> Result<()> {
        self.state.skips_in_a_row = 0;
        self.model.restore(healthy)?;
        self.optimizer.reset()
    }

    /// A run too short for a streak of skips must not pass for one that learned.
    pub fn require_learned(&self) -> Result<()> {
        ensure!(
            self.state.skips_in_a_row == 0 || self.optimizer.steps() > 0,
            "the {}'s gradient was never finite, so nothing was learned; check the model's weights and the size of the \
             rewards",
            self.name
        );
        Ok(())
    }

    pub fn state(&self) -> LearnerState {
        LearnerState { optimizer_steps: self.optimizer.steps(), ..self.state }
    }

    /// Writes `NAME/`, which transformers or peft loads, and `NAME_optimizer.safetensors`.
    pub fn save(&self, checkpoint: &Path, base: &str, tokenizer: &Tokenizer) -> Result<()> {
        let folder = checkpoint.join(self.name);
        self.world()
            .lead(|| std::fs::create_dir(&folder).map_err(Into::into).and_then(|()| tokenizer.copy_to(&folder)))?;
        self.model.save_trained(&folder, base)?;
        self.optimizer.save(&self.moments_file(checkpoint), &self.model)
    }

    pub fn load(&mut self, checkpoint: &Path, state: LearnerState) -> Result<()> {
        self.model.load_trained(&checkpoint.join(self.name))?;
        self.state = state;
        self.optimizer.load(&self.moments_file(checkpoint), &self.model, state.optimizer_steps)
    }

    fn world(&self) -> Group {
        self.splitter.cluster.ranks.world
    }

    fn moments_file(&self, checkpoint: &Path) -> PathBuf {
        checkpoint.join(format!("{}_optimizer.safetensors", self.name))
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
