//! A model in training, with its optimizer, its learning-rate schedule and its loop over mini-batches. The actor and
//! the critic are both learners.

use std::f64::consts::TAU;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Result, ensure};
use rand::seq::SliceRandom;
use rlhf_data::{Batch, Tokenizer};
use rlhf_dist::{ProcessGroup, interrupt};
use rlhf_model::{AdamW, AdamWConfig, ExpertLoad, Gradients, Model, StreamKey, WeightSnapshot, stream};
use rlhf_settings::{Learning, Schedule};
use rlhf_track::console::Bar;
use rlhf_track::statistics::GB;
use rlhf_track::{Metrics, StepContext};
use serde::{Deserialize, Serialize};

use crate::columns::FlatBatch;
use crate::loss::{Aggregator, count_unmasked};
use crate::micro_batcher::MicroBatcher;

/// The counters that a checkpoint stores for a learner.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct LearnerState {
    /// The number of training steps in which the learner was updated. The learning-rate schedule counts these.
    steps_taken: usize,
    optimizer_steps: i32,
    /// The number of consecutive updates that were skipped because the loss or the gradient was not finite.
    skips_in_a_row: usize,
}

/// The guards' constraints on a step's updates.
#[derive(Clone, Copy)]
pub struct UpdateLimits {
    /// A multiplier on the learning rate.
    pub lr_factor: f64,
    /// The step's remaining updates are skipped once the KL from its starting policy exceeds this.
    pub target_kl: Option<f64>,
    /// The step stops updating after this many consecutive updates whose loss or gradient was not finite.
    pub max_nonfinite: usize,
    /// After a rollback, a KL controller may raise its coefficient but may not lower it below these.
    pub kl_floors: Option<KlCoefficients>,
    /// Whether to check the policy's health after its update.
    pub checks_health: bool,
}

#[derive(Clone, Copy)]
pub struct KlCoefficients {
    pub in_loss: f64,
    pub in_reward: f64,
}

/// The loss and the metrics of a mini-batch, summed over its micro-batches.
#[derive(Default, Serialize, Deserialize)]
pub struct LossTotals {
    pub loss: f64,
    /// The KL from the policy at the start of the step. It is a mean over tokens, whatever the aggregation mode.
    pub policy_kl: f64,
    /// The KL to the reference policy, also as a mean over tokens.
    pub reference_kl: f64,
    pub metrics: Metrics,
}

impl LossTotals {
    fn add(mut self, other: Self) -> Self {
        self.loss += other.loss;
        self.policy_kl += other.policy_kl;
        self.reference_kl += other.reference_kl;
        for (name, value) in other.metrics.iter() {
            self.metrics.add(name, value);
        }
        self
    }
}

/// The result of a mini-batch's forward and backward passes on all ranks.
pub struct Accumulated {
    pub gradients: Gradients,
    pub totals: LossTotals,
}

/// The outcome of one learner's updates in a step.
#[derive(Default)]
pub struct UpdateReport {
    /// The learner's name.
    pub name: &'static str,
    /// The number of updates that were skipped because the loss or the gradient was not finite.
    pub not_finite: usize,
    /// The number of updates that were skipped because the KL passed its target.
    pub skipped_for_kl: usize,
    /// The largest KL from the step's starting policy on any mini-batch.
    pub policy_kl: f64,
    /// The KL to the reference policy on each mini-batch that led to an update.
    pub reference_kls: Vec<f64>,
}

pub struct Learner {
    /// `actor` or `critic`, which is the prefix of the learner's metrics and settings.
    pub name: &'static str,
    pub model: Model,
    pub batcher: MicroBatcher,
    /// The settings of the optimizer, the schedule and the mini-batches.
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
        batcher: MicroBatcher,
        peak_flops: Option<f64>,
        total_steps: usize,
    ) -> Self {
        let Learning { betas, eps, weight_decay, clip_grad, optimizer_offload: offload, .. } = learning;
        let optimizer = AdamW::new(AdamWConfig { betas, epsilon: eps, weight_decay, clip_grad, offload });
        Self { name, model, batcher, learning, optimizer, peak_flops, total_steps, state: LearnerState::default() }
    }

    /// Returns the mini-batches of all epochs, in order. Each is a list of indices into [`Batch::sequences`].
    pub fn mini_batches(&self, batch: &Batch, key: StreamKey) -> Vec<Vec<usize>> {
        self.mini_batches_in_units(batch, 1, key)
    }

    /// Like [`mini_batches`](Self::mini_batches), but each run of `unit_size` consecutive episodes, such as a
    /// preference pair, stays in one mini-batch.
    pub fn mini_batches_in_units(&self, batch: &Batch, unit_size: usize, key: StreamKey) -> Vec<Vec<usize>> {
        let spans = batch.sequence_ranges();
        let mut rng = stream(key);
        let mut mini_batches = Vec::new();
        let mut units: Vec<_> = spans.chunks(unit_size).collect();
        for _ in 0..self.learning.epochs {
            if self.learning.shuffle {
                units.shuffle(&mut rng);
            }
            // `mini_batch_size` counts rows of the data, and each row has `per_row` episodes.
            let units_per_mini_batch = self.learning.mini_batch_size * batch.per_row / unit_size;
            let parts = units.chunks(units_per_mini_batch);
            mini_batches.extend(parts.map(|units| units.concat().into_iter().flatten().collect()));
        }
        mini_batches
    }

    pub fn mini_batch_size(&self) -> usize {
        self.learning.mini_batch_size
    }

    pub fn aggregator(&self, mini_batch: &FlatBatch) -> Aggregator {
        let tokens = count_unmasked(&mini_batch.mask);
        let sequences = mini_batch.offsets.len() - 1;
        let mode = self.learning.loss_agg_mode;
        let scale_factor = self.learning.loss_scale_factor.unwrap_or(1.0);
        Aggregator { mode, tokens, sequences, scale_factor }
    }

    /// Calls `backward` on each of this data-parallel worker's micro-batches, and sums the gradients and totals over
    /// all workers.
    ///
    /// The gradients are allocated anew for each mini-batch, so that the actor, the critic and the KV cache can use the
    /// same memory in turn.
    pub fn accumulate(
        &self,
        micro_batches: &[Vec<usize>],
        bar: &Bar,
        mut backward: impl FnMut(&[usize], &Gradients, &mut LossTotals) -> Result<()>,
    ) -> Result<Accumulated> {
        let cluster = &self.batcher.cluster;
        let mut local_totals = LossTotals::default();
        let gradients = self.model.accumulate(micro_batches.len(), |index, gradients| {
            backward(&micro_batches[index], gradients, &mut local_totals)?;
            bar.advance(micro_batches[index].len() * cluster.ranks.workers.size());
            Ok(())
        })?;
        let totals = cluster.all_gather(vec![local_totals])?.into_iter().fold(LossTotals::default(), LossTotals::add);
        Ok(Accumulated { gradients, totals })
    }

    /// Takes one optimizer step for each mini-batch, with the gradients that `accumulate` computes. Sets each metric in
    /// `step_metrics` to its mean over the steps that were taken.
    pub fn update(
        &mut self,
        mini_batches: &[Vec<usize>],
        limits: UpdateLimits,
        step_metrics: &mut Metrics,
        mut accumulate: impl FnMut(&Self, &[usize]) -> Result<Accumulated>,
    ) -> Result<UpdateReport> {
        let name = self.name;
        let lr = limits.lr_factor * learning_rate(&self.learning, self.state.steps_taken, self.total_steps);
        let mut report = UpdateReport { name, ..UpdateReport::default() };
        let mut update_metrics = Vec::new();
        let started = Instant::now();
        let flops_before = self.model.flops.useful();
        for (done, mini_batch) in mini_batches.iter().enumerate() {
            self.model.router_loss_weight = self.learning.router_loss_coef / mini_batch.len() as f64;
            let Accumulated { gradients, totals } = accumulate(self, mini_batch)?;
            let LossTotals { loss, policy_kl, reference_kl, mut metrics } = totals;
            report.policy_kl = report.policy_kl.max(policy_kl);
            if limits.target_kl.is_some_and(|target| policy_kl > target) {
                report.skipped_for_kl = mini_batches.len() - done;
                break;
            }
            // A loss that is not finite stands in for the norm, so that both cases count as a skipped update.
            let norm = if loss.is_finite() { self.optimizer.update(&mut self.model, &gradients, lr)? } else { loss };
            if norm.is_finite() {
                self.state.skips_in_a_row = 0;
                report.reference_kls.push(reference_kl);
                metrics.set(format!("{name}/loss"), loss);
                metrics.set(format!("{name}/grad_norm"), norm);
                self.add_model_metrics(&gradients, &mut metrics)?;
                update_metrics.push(metrics);
            } else {
                self.state.skips_in_a_row += 1;
                report.not_finite += 1;
                if self.state.skips_in_a_row >= limits.max_nonfinite {
                    break;
                }
            }
        }
        self.state.steps_taken += 1;
        step_metrics.extend(Metrics::mean(&update_metrics));
        step_metrics.set(format!("{name}/lr"), lr);
        step_metrics.set(format!("{name}/nonfinite_updates"), report.not_finite as f64);
        if let Some(mfu) = self.mfu(started, flops_before)? {
            step_metrics.set(format!("perf/mfu/{name}"), mfu);
        }
        Ok(report)
    }

    /// Reports the memory of the training state, and the load on any experts.
    fn add_model_metrics(&self, gradients: &Gradients, metrics: &mut Metrics) -> Result<()> {
        let name = self.name;
        let state_bytes = self.optimizer.state_bytes(&self.model, gradients);
        metrics.set(format!("perf/{name}_state_gb"), state_bytes as f64 / GB);
        if let Some(ExpertLoad { imbalance, unused, loss }) = self.model.expert_load(gradients)? {
            metrics.set(format!("{name}/expert_imbalance"), imbalance);
            metrics.set(format!("{name}/unused_experts"), unused);
            if self.learning.router_loss_coef > 0.0 {
                metrics.set(format!("{name}/router_loss"), loss / self.learning.router_loss_coef);
            }
        }
        Ok(())
    }

    /// Runs [`update`](Self::update) as the whole step of an objective with one learner. `accumulate` also receives the
    /// step's progress bar.
    pub fn train_step(
        &mut self,
        mini_batches: &[Vec<usize>],
        limits: UpdateLimits,
        step: &mut StepContext,
        mut accumulate: impl FnMut(&Self, &[usize], &Bar) -> Result<Accumulated>,
    ) -> Result<UpdateReport> {
        // The weights change from here on, so signals are deferred until the end of the step.
        let _deferred_signals = interrupt::defer();
        let bar = Bar::new("update", mini_batches.iter().map(Vec::len).sum());
        step.enter("update_actor")?;
        let report = self.update(mini_batches, limits, &mut step.metrics, |learner, mini_batch| {
            accumulate(learner, mini_batch, &bar)
        })?;
        step.enter("guard")?;
        Ok(report)
    }

    /// Returns the model FLOPs utilization since the time `since`, averaged over all GPUs. `flops_before` is the
    /// model's FLOP count at that time. Returns `None` on the CPU, or if a GPU's peak rate is unknown.
    fn mfu(&self, since: Instant, flops_before: u64) -> Result<Option<f64>> {
        let Some(gpu) = self.model.kernels().gpu() else { return Ok(None) };
        gpu.synchronize()?;
        let rate = (self.model.flops.useful() - flops_before) as f64 / since.elapsed().as_secs_f64();
        let utilizations: Option<f64> =
            self.world().all_gather_object(self.peak_flops.map(|peak| rate / peak))?.into_iter().sum();
        Ok(utilizations.map(|utilizations| utilizations / self.world().size() as f64))
    }

    /// Describes the current streak of skipped updates, if it has reached this length.
    pub fn skip_streak(&self, length: usize) -> Option<String> {
        let name = self.name;
        let skips = self.state.skips_in_a_row;
        (skips >= length).then(|| format!("the {name}'s loss or gradient was not finite {skips} times in a row"))
    }

    /// Restores a snapshot. The optimizer is reset too, because its moments contain the harmful gradients.
    pub fn roll_back(&mut self, healthy: WeightSnapshot) -> Result<()> {
        self.state.skips_in_a_row = 0;
        self.model.restore(healthy)?;
        self.optimizer.reset()
    }

    /// Fails if every update was skipped. Otherwise a run that is too short to reach `guard.max_nonfinite` would appear
    /// to succeed.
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

    /// Writes the folder `NAME/`, which transformers or peft can load, and `NAME_optimizer.safetensors`.
    pub fn save(&self, checkpoint: &Path, base: &str, tokenizer: &Tokenizer) -> Result<()> {
        let folder = checkpoint.join(self.name);
        self.world().broadcast_from_leader(|| {
            std::fs::create_dir(&folder)?;
            tokenizer.copy_to(&folder)
        })?;
        self.model.save_trained(&folder, base)?;
        self.optimizer.save(&self.moments_file(checkpoint), &self.model)
    }

    pub fn load(&mut self, checkpoint: &Path, state: LearnerState) -> Result<()> {
        self.model.load_trained(&checkpoint.join(self.name))?;
        self.state = state;
        self.optimizer.load(&self.moments_file(checkpoint), &self.model, state.optimizer_steps)
    }

    fn world(&self) -> ProcessGroup {
        self.batcher.cluster.ranks.world
    }

    fn moments_file(&self, checkpoint: &Path) -> PathBuf {
        checkpoint.join(format!("{}_optimizer.safetensors", self.name))
    }
}

/// The learning rate at a training step, counted from 0.
pub fn learning_rate(learning: &Learning, step: usize, total_steps: usize) -> f64 {
    let warmup = learning.lr_warmup_steps.unwrap_or((learning.lr_warmup_ratio * total_steps as f64) as usize);
    let counts_from_one = learning.lr_schedule == Schedule::Cosine && !learning.lr_from_step_zero;
    let step = step + usize::from(counts_from_one);
    let factor = match learning.lr_schedule {
        _ if step < warmup => step as f64 / warmup as f64,
        Schedule::Constant => 1.0,
        Schedule::Cosine => {
            let progress = (step - warmup) as f64 / total_steps.saturating_sub(warmup).max(1) as f64;
            let wave = 0.5 * (1.0 + (TAU * learning.lr_cycles * progress).cos());
            learning.min_lr_ratio + (1.0 - learning.min_lr_ratio) * wave
        }
    };
    learning.lr * factor
}
