//! Adds up one rank's peak memory, before any weights are loaded.

use anyhow::{Result, bail, ensure};
use rlhf_core::Sharded;
use rlhf_model::{
    ClassifierConfig, DType, EngineConfig, Footprint, Head, Hold, MicroBatchSize, ModelConfig, ModelOptions,
    ShardingShape, Training, WeightBytes,
};
use rlhf_track::statistics::GB;

use crate::layout::Layout;
use crate::spec::PromptBatch;

/// On the CPU: the program, and the kernels' workspace.
const CPU_OVERHEAD: u64 = 50_000_000;
/// On a GPU: cuBLAS, NCCL, CUDA graphs, and fragmentation of the memory pool.
const GPU_OVERHEAD: u64 = 1_500_000_000;
/// The tokenizer's size for each token of its vocabulary.
const TOKENIZER_BYTES_PER_TOKEN: u64 = 1500;
/// What the host holds for each response of a batch, and for each of its tokens.
const BATCH_BYTES_PER_RESPONSE: u64 = 1080;
const BATCH_BYTES_PER_TOKEN: u64 = 40;
/// What a forked Python worker does not share with its parent, if the task holds little data.
const BYTES_PER_EPISODE: u64 = 5 << 20;
/// Absurd settings are capped at this many bytes, so that no sum overflows.
const MAX_BYTES: u64 = 1 << 56;

/// One rank's memory in bytes, on its GPU if it has one. A step's phases run one after another, so the peak is what is
/// resident plus the most that any one phase adds.
pub struct MemoryEstimate {
    layout: Layout,
    /// Whether rollback keeps a snapshot of the trained weights.
    keeps_snapshot: bool,
    /// Weights and optimizer states, which are held throughout the run.
    resident: u64,
    /// Weights and optimizer states that are in host memory instead.
    pub offloaded: u64,
    /// The responses and all that is computed for them. Every rank holds the whole batch, in host memory.
    pub batch: u64,
    /// The gradients of the largest model, since the models are updated one after another.
    gradients: u64,
    /// The most that any one phase adds: gradients, activations and buffers, or the KV cache.
    transient: u64,
    /// What sampling would take with all the KV cache that it can use. A GPU gives it only what is free.
    sampling_with_full_cache: u64,
    sampling_without_cache: u64,
    cache_for_one_response: u64,
    /// The decode buffers, which CUDA graphs keep throughout the run.
    decode_buffers: u64,
    tokenizer: u64,
}

pub(super) struct ModelLoad<'a> {
    pub config: &'a ModelConfig,
    pub options: &'a ModelOptions<'a>,
    /// Whether its frozen weights are the actor's, and so already counted.
    pub shares_frozen_weights: bool,
    pub offloads_optimizer: bool,
    pub micro_batch: MicroBatchSize,
}

pub(super) struct SamplingLoad<'a> {
    pub config: &'a ModelConfig,
    pub options: &'a ModelOptions<'a>,
    pub engine: &'a EngineConfig,
    /// The prompts over all ranks.
    pub prompts: PromptBatch,
    /// The responses to each prompt.
    pub n: usize,
    /// `rollout.lag`. If it is above 0, sampling overlaps training and has its own copy of the weights.
    pub lag: usize,
}

/// Sizes in bytes that the KV cache could have.
pub(crate) struct CacheBounds {
    pub one_response: u64,
    /// The largest size that does not raise the peak memory above that of training.
    pub within_training_peak: u64,
    /// The largest size that fits in memory.
    pub largest: u64,
}

impl MemoryEstimate {
    pub(super) fn new(layout: Layout, keeps_snapshot: bool) -> Self {
        Self {
            layout,
            keeps_snapshot,
            resident: 0,
            offloaded: 0,
            batch: 0,
            gradients: 0,
            transient: 0,
            sampling_with_full_cache: 0,
            sampling_without_cache: 0,
            cache_for_one_response: 0,
            decode_buffers: 0,
            tokenizer: 0,
        }
    }

    fn footprint(&self, config: &ModelConfig, options: &ModelOptions) -> Result<Footprint> {
        Footprint::on(self.layout.hardware(), &self.layout.partition(config)?, options)
    }

    pub(super) fn add_model(&mut self, model: ModelLoad) -> Result<()> {
        let options = model.options;
        // A forward pass with no backward keeps no more activations than one with activation checkpointing.
        let recompute = options.recompute || options.training == Training::Frozen;
        let footprint = self.footprint(model.config, &ModelOptions { recompute, ..options.clone() })?;
        self.tokenizer = self.tokenizer.max(TOKENIZER_BYTES_PER_TOKEN * model.config.vocabulary as u64);

        let layout = self.layout;
        let trainable_copies = 1 + u64::from(self.keeps_snapshot);
        let frozen_copies = u64::from(!model.shares_frozen_weights);
        let weights = layout.bytes_per_rank(&footprint, Sharded::Parameters, |bytes| {
            trainable_copies * bytes.trainable + frozen_copies * bytes.frozen
        });
        if options.offload && layout.is_gpu() {
            self.offloaded += weights;
        } else {
            self.resident += weights;
            if layout.hardware().precision != DType::F32 {
                self.resident += layout.bytes_per_rank(&footprint, Sharded::Parameters, trained_working_copy);
            }
        }
        // AdamW has two moments for each weight of the rank's shard.
        let shard = layout.bytes_per_rank(&footprint, Sharded::Optimizer, |bytes| bytes.trainable);
        if model.offloads_optimizer && layout.is_gpu() {
            self.offloaded += 2 * shard;
        } else {
            self.resident += 2 * shard;
        }

        let mut unsharded_block_gradients = 0;
        let gradients = match layout.plan.sharded {
            Sharded::Nothing => footprint.all.trainable,
            _ if options.hold > Hold::Nothing => footprint.all.trainable,
            Sharded::Optimizer => footprint.all.trainable + shard,
            _ => {
                unsharded_block_gradients = footprint.outer.trainable + footprint.block.trainable;
                shard
            }
        };
        let update = gradients
            + unsharded_block_gradients
            + self.gradient_buckets(&footprint)
            + self.fetched_weights(&footprint, options)
            + self.gathered_weights(&footprint, options.hold == Hold::Weights)
            + footprint.training_bytes(model.micro_batch);
        self.gradients = self.gradients.max(gradients);
        self.transient = self.transient.max(update);
        Ok(())
    }

    /// Returns the copies of gradients that are being reduced.
    fn gradient_buckets(&self, footprint: &Footprint) -> u64 {
        let copies = |sharding: ShardingShape| match (sharding.shards.size(), sharding.replicas.size()) {
            (1, 1) => 0.0,
            // On the CPU a rank sums its shard itself, and so receives every other rank's part of it.
            (2.., _) if !self.layout.is_gpu() => 7.0,
            _ => 4.0,
        };
        let [dense, experts] = self.layout.parameter_groups(footprint, |bytes| bytes.trainable);
        let expert_fraction =
            experts.bytes as f64 / (footprint.all.trainable - footprint.outer.trainable).max(1) as f64;
        let mean_copies = expert_fraction * copies(experts.sharding) + (1.0 - expert_fraction) * copies(dense.sharding);
        let outer = if copies(dense.sharding) > 0.0 { footprint.outer.trainable } else { 0 };
        (footprint.block.trainable as f64 * mean_copies) as u64 + outer
    }

    /// Returns the GPU's working copy of offloaded weights.
    fn fetched_weights(&self, footprint: &Footprint, options: &ModelOptions) -> u64 {
        if options.offload && self.layout.is_gpu() {
            self.layout.bytes_per_rank(footprint, Sharded::Parameters, |bytes| bytes.working)
        } else {
            0
        }
    }

    /// Returns the weights that FSDP has all-gathered at one time: those of every block, or of one and any prefetched.
    fn gathered_weights(&self, footprint: &Footprint, gathers_all_blocks: bool) -> u64 {
        if self.layout.plan.sharded != Sharded::Parameters {
            return 0;
        }
        if gathers_all_blocks {
            let groups = self.layout.parameter_groups(footprint, |bytes| bytes.working);
            return groups.iter().filter(|group| group.sharding.shards.size() > 1).map(|group| group.bytes).sum();
        }
        footprint.outer.working + (1 + u64::from(self.layout.plan.prefetch)) * footprint.block.working
    }

    pub(super) fn add_reward_model(&mut self, config: &ClassifierConfig, micro_batch: MicroBatchSize) -> Result<()> {
        let Some(decoder) = config.decoder() else {
            // An encoder is small, and every rank holds all of it.
            self.resident += config.parameters * size_of::<f32>() as u64;
            return Ok(());
        };
        let footprint =
            self.footprint(decoder, &ModelOptions::new(Head::Labels(config.labels.len()), Training::Frozen))?;
        self.resident += self.layout.bytes_per_rank(&footprint, Sharded::Parameters, WeightBytes::total);
        let scoring = self.gathered_weights(&footprint, false) + footprint.prefill_bytes(micro_batch, 0);
        self.transient = self.transient.max(scoring);
        Ok(())
    }

    /// Adds the teacher's last hidden states for a mini-batch, and its logits and their temporaries for a micro-batch.
    pub(super) fn add_distillation(
        &mut self,
        teacher: &ModelConfig,
        mini_batch_tokens: usize,
        micro_batch_tokens: usize,
    ) {
        let hardware = self.layout.hardware();
        let hidden_states = mini_batch_tokens * teacher.shape().hidden * hardware.precision.size_in_bytes();
        let logits = (micro_batch_tokens * teacher.vocabulary).min(hardware.logit_chunk()) * size_of::<f32>();
        let logit_copies = if hardware.is_gpu() { 8 } else { 2 };
        self.transient += (hidden_states + logits * logit_copies) as u64;
    }

    /// Adds the Python processes of concurrent episodes. They use host memory, so they do not count on a GPU.
    pub(super) fn add_episodes(&mut self, count: usize) {
        if !self.layout.is_gpu() {
            self.resident += count as u64 * BYTES_PER_EPISODE;
        }
    }

    /// Adds the reference log-probabilities of stored rows, which the host keeps between epochs.
    pub(super) fn add_reference_cache(&mut self) {
        if !self.layout.is_gpu() {
            self.resident += rlhf_train::REFERENCE_CACHE_BYTES as u64;
        }
    }

    pub(super) fn add_batch(&mut self, responses: usize, tokens_per_response: usize) {
        let per_response = BATCH_BYTES_PER_RESPONSE + BATCH_BYTES_PER_TOKEN * tokens_per_response as u64;
        self.batch = self.batch.max((responses as u64).saturating_mul(per_response).min(MAX_BYTES));
    }

    /// With a lag, this must come after the models, since sampling then overlaps their updates.
    pub(super) fn add_sampling(&mut self, sampling: SamplingLoad) -> Result<()> {
        let SamplingLoad { config, options, engine, prompts, n, lag } = sampling;
        let is_gpu = self.layout.is_gpu();
        let footprint = self.footprint(config, &ModelOptions { recompute: true, ..options.clone() })?;
        let longest_sequence = engine.cache_tokens_for_one(prompts.longest);
        let one_response = footprint.cache.bytes(longest_sequence, 1);
        self.require_cache_for(one_response, engine)?;

        self.add_batch(prompts.count * n, engine.max_new_tokens);
        if is_gpu || lag > 0 {
            // The batch then holds the experts that the sampler chose, for route replay.
            let tokens = (prompts.count as u64).saturating_mul((prompts.longest + n * engine.max_new_tokens) as u64);
            self.batch += tokens.saturating_mul(footprint.routes_per_token).min(MAX_BYTES);
        }

        let own_prompts = prompts.count.div_ceil(self.layout.groups().data_parallel().size());
        let cached_tokens = engine.max_cache_tokens(prompts.longest, own_prompts, n);
        let cache = footprint.cache.bytes(cached_tokens, engine.max_cached_sequences(own_prompts * n, false));
        let cache = cache.min(engine.cache_bytes as u64);

        let decode_rows = (own_prompts * n).min(engine.limits.sequences);
        let prefill_tokens = (prompts.longest * own_prompts).min(engine.limits.tokens).max(prompts.longest);
        // A preempted response is prefilled again together with its prompt.
        let prefill = MicroBatchSize { tokens: prefill_tokens, longest: longest_sequence.min(prefill_tokens) };
        let mut without_cache = footprint.prefill_bytes(prefill, decode_rows.min(own_prompts));
        if engine.graphs {
            self.decode_buffers = self.decode_buffers.max(footprint.decode_bytes(decode_rows, longest_sequence));
        } else {
            without_cache += footprint.decode_bytes(decode_rows, longest_sequence);
        }
        // Asynchronous rollouts on a GPU have a whole copy of the weights, and so gather and fetch nothing.
        if lag == 0 || !is_gpu {
            let gathers_all_blocks = self.layout.plan.gather_for_sampling || options.hold == Hold::Weights;
            without_cache += self.gathered_weights(&footprint, gathers_all_blocks);
            without_cache += self.fetched_weights(&footprint, options);
        }
        if lag > 0 {
            self.add_snapshots(&footprint, lag.min(1 << 10) as u64);
            // Asynchronous sampling overlaps training, so their memory adds up.
            without_cache += self.transient;
        }

        // Without a lag, a GPU's cache shrinks to what is free, so only one response's worth is required.
        let required_cache = if is_gpu && lag == 0 { one_response } else { cache };
        self.transient = self.transient.max(without_cache + required_cache);
        self.sampling_without_cache = self.sampling_without_cache.max(without_cache);
        self.sampling_with_full_cache = self.sampling_with_full_cache.max(without_cache + cache);
        self.cache_for_one_response = self.cache_for_one_response.max(one_response);
        Ok(())
    }

    fn require_cache_for(&self, one_response: u64, engine: &EngineConfig) -> Result<()> {
        let gpu_bytes = self.layout.hardware().gpu_bytes;
        let key = if gpu_bytes.is_some() { "gpu_memory_utilization" } else { "cache_gb" };
        let unit = gpu_bytes.map_or(GB, |bytes| bytes as f64);
        ensure!(
            one_response <= engine.cache_bytes as u64,
            "the longest response needs more KV cache than rollout.{key} allows; set rollout.{key}={:.3} or more",
            (one_response as f64 / unit * 1e3).ceil() / 1e3
        );
        Ok(())
    }

    /// Adds what asynchronous rollouts hold: the sampler's copy of the trained weights, a snapshot for each batch that
    /// waits to be sampled, and the batches that wait to be trained on.
    fn add_snapshots(&mut self, footprint: &Footprint, lag: u64) {
        if self.layout.is_gpu() {
            self.resident += footprint.all.frozen + lag * trained_working_copy(footprint.all);
            // One more snapshot exists briefly, between two steps' updates.
            self.transient = self.transient.max(trained_working_copy(footprint.all));
        } else {
            // On the CPU the sampler's copy is sharded as the trainer's is, and shares its frozen weights.
            self.resident += lag * self.layout.bytes_per_rank(footprint, Sharded::Parameters, trained_working_copy);
        }
        // A waiting batch is about half the size of one that is being trained on.
        self.batch = self.batch.saturating_mul(2 + lag).min(2 * MAX_BYTES) / 2;
    }

    /// Returns the weights, gradients and optimizer states.
    pub fn state(&self) -> u64 {
        self.resident + self.gradients
    }

    /// Returns what no phase frees.
    fn permanent(&self) -> u64 {
        if self.layout.is_gpu() {
            self.resident + GPU_OVERHEAD + self.decode_buffers
        } else {
            self.resident + CPU_OVERHEAD + self.tokenizer + self.batch
        }
    }

    fn available(&self) -> u64 {
        self.layout.topology.memory
    }

    pub fn peak(&self) -> u64 {
        let sampling = (self.permanent() + self.sampling_with_full_cache).min(self.available());
        sampling.max(self.permanent() + self.transient)
    }

    pub fn fits(&self) -> bool {
        self.peak() <= self.available()
    }

    /// Whether the run fits even if its activations and buffers are larger than estimated by the fraction `margin`.
    pub(crate) fn fits_with(&self, margin: f64) -> bool {
        let reserve = ((self.transient - self.gradients) as f64 * margin) as u64;
        self.permanent() + self.transient + reserve <= self.available()
    }

    /// The largest size leaves the same `margin` as [`fits_with`](Self::fits_with).
    pub(crate) fn cache_bounds(&self, margin: f64) -> CacheBounds {
        let reserve = (self.sampling_without_cache.saturating_sub(self.gradients) as f64 * margin) as u64;
        let free = self.available().saturating_sub(self.permanent() + self.sampling_without_cache + reserve);
        CacheBounds {
            one_response: self.cache_for_one_response,
            within_training_peak: self.transient.saturating_sub(self.sampling_without_cache),
            largest: (free as f64 / (1.0 + margin)) as u64,
        }
    }

    /// Fails unless the job fits. The error lists `remedies`, the settings with which it would.
    pub(super) fn require_fit(&self, remedies: &[String]) -> Result<()> {
        if self.fits() {
            return Ok(());
        }
        let mut advice = if remedies.is_empty() {
            let last_resort = if self.layout.is_gpu() { "more GPUs" } else { "a lower rollout.cache_gb" };
            format!("Use a smaller model, fewer or shorter responses in a step, or {last_resort}.")
        } else {
            format!("It would fit with any of these:\n  {}", remedies.join("\n  "))
        };
        let has_several_ranks = self.layout.topology.world_size > 1;
        if has_several_ranks && self.layout.plan.sharded != Sharded::Parameters {
            advice += "\nOr shard the models over the ranks, with --plugin fsdp; `rlhf plan` recommends a layout.";
        }
        bail!(
            "this job needs about {:.1} GB of memory{}, and {:.1} GB is available (trainer.memory_gb sets that \
             figure).\n{advice}",
            self.peak() as f64 / GB,
            if has_several_ranks { " on each rank" } else { "" },
            self.available() as f64 / GB
        )
    }
}

/// Selects the trained weights in the compute precision.
fn trained_working_copy(bytes: WeightBytes) -> u64 {
    bytes.working - bytes.frozen
}
