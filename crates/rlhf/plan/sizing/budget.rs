//! Estimates a job's peak memory before any weights are loaded, and refuses one that cannot fit.

use anyhow::{Result, bail, ensure};
use rlhf_core::{Plan, Sharded};
use rlhf_model::{
    Bytes, ClassifierConfig, Config as ModelConfig, DType, EngineConfig, Footprint, Head, Hold, MicroBatch, Options,
    Training,
};
use rlhf_track::statistics::GB;

use super::layout::{Layout, Sharding};
use crate::plan::machines::Machines;

/// The program and the kernels' working space; and the tokenizer, for each token of the vocabulary.
const OVERHEAD: u64 = 50_000_000;
const WORD_BYTES: u64 = 1500;
/// On a GPU: cuBLAS, NCCL, graphs, and what the pool cannot use again.
const GPU_OVERHEAD: u64 = 1_500_000_000;

/// What the host holds for each response of a batch, and for each of its tokens.
const RESPONSE_BYTES: u64 = 1080;
const TOKEN_BYTES: u64 = 40;
/// What a forked Python worker does not share with its parent, if the task holds little.
const EPISODE_BYTES: u64 = 5 << 20;

/// One rank's memory, in bytes: its GPU's, if it has one.
pub struct Budget {
    layout: Layout,
    machines: Machines,
    plan: Plan,
    /// Whether the trained weights have a snapshot.
    rollback: bool,
    /// Weights and moments, which are held throughout.
    resident: u64,
    /// Those that are held in the host's memory instead.
    pub offloaded: u64,
    /// The responses and all that is computed for them, which every rank holds whole, on the host.
    pub batch: u64,
    /// The largest of any one model, since they take turns.
    gradients: u64,
    /// The most that any one phase adds: gradients, activations and buffers, or the KV cache.
    transient: u64,
    /// The most that sampling would like for its KV cache, beside all that it needs. A GPU gives only what is free.
    sampling_wish: u64,
    /// What sampling needs besides its cache, and that for one response.
    sampling_rest: u64,
    least_cache: u64,
    /// The buffers of decoding, which graphs keep throughout.
    decoding: u64,
    tokenizer: u64,
}

impl Budget {
    pub fn new(layout @ Layout { machines, plan }: Layout, rollback: bool) -> Self {
        Self {
            layout,
            machines,
            plan,
            rollback,
            resident: 0,
            offloaded: 0,
            batch: 0,
            gradients: 0,
            transient: 0,
            sampling_wish: 0,
            sampling_rest: 0,
            least_cache: 0,
            decoding: 0,
            tokenizer: 0,
        }
    }

    /// `shared` says that its frozen weights are another model's.
    pub fn add_model(
        &mut self,
        config: &ModelConfig,
        options: &Options,
        shared: bool,
        offload_moments: bool,
        pass: MicroBatch,
    ) -> Result<()> {
        // A pass with no backward keeps no more than one that recomputes.
        let recompute = options.recompute || options.training == Training::Frozen;
        let hardware = self.machines.hardware;
        let footprint @ Footprint { all, block, outer, .. } =
            Footprint::on(hardware, &self.layout.divide(config)?, &Options { recompute, ..options.clone() })?;
        self.tokenizer = self.tokenizer.max(WORD_BYTES * config.vocabulary as u64);
        let layout = self.layout;
        let copies = 1 + u64::from(self.rollback);
        let held = |what, field: &dyn Fn(Bytes) -> u64| layout.held(&footprint, what, field);
        let weights = held(Sharded::Parameters, &|it| copies * it.trainable + if shared { 0 } else { it.frozen });
        let rounded =
            if hardware.precision == DType::F32 { 0 } else { held(Sharded::Parameters, &|it| it.working - it.frozen) };
        let shard = held(Sharded::Optimizer, &|it| it.trainable);
        for (bytes, is_offloaded) in [(weights, options.offload), (2 * shard, offload_moments)] {
            *(if is_offloaded && hardware.is_gpu() { &mut self.offloaded } else { &mut self.resident }) += bytes;
        }
        self.resident += if options.offload && hardware.is_gpu() { 0 } else { rounded };

        let (gradients, whole_gradients) = match self.plan.sharded {
            Sharded::Nothing => (all.trainable, 0),
            _ if options.hold > Hold::Nothing => (all.trainable, 0),
            Sharded::Optimizer => (all.trainable + shard, 0),
            _ => (shard, outer.trainable + block.trainable),
        };
        let buckets = self.buckets(&footprint);
        let weights = self.fetched(&footprint, options) + self.gathered(&footprint, options.hold == Hold::Weights);
        self.gradients = self.gradients.max(gradients);
        self.transient = self.transient.max(gradients + whole_gradients + buckets + weights + footprint.pass(pass));
        Ok(())
    }

    /// The copies of gradients that are on their way. The host adds up shards itself, and so receives every rank's.
    fn buckets(&self, footprint @ Footprint { all, block, outer, .. }: &Footprint) -> u64 {
        let copies = |Sharding { shards, replicas }| match (shards.size, replicas.size) {
            (1, 1) => 0.0,
            (2.., _) if !self.machines.hardware.is_gpu() => 7.0,
            _ => 4.0,
        };
        let [(dense, _), (spread, bytes)] = self.layout.by_sharding(footprint, |it| it.trainable);
        let share = bytes as f64 / (all.trainable - outer.trainable).max(1) as f64;
        let blocks = block.trainable as f64 * (share * copies(spread) + (1.0 - share) * copies(dense));
        blocks as u64 + if copies(dense) > 0.0 { outer.trainable } else { 0 }
    }

    pub fn add_reward_model(&mut self, config: &ClassifierConfig, pass: MicroBatch) -> Result<()> {
        let Some(decoder) = config.decoder() else {
            self.resident += config.parameters * size_of::<f32>() as u64;
            return Ok(());
        };
        let options = Options::new(Head::Labels(config.labels.len()), Training::Frozen);
        let footprint = Footprint::on(self.machines.hardware, &self.layout.divide(decoder)?, &options)?;
        self.resident += self.layout.held(&footprint, Sharded::Parameters, Bytes::total);
        self.transient = self.transient.max(self.gathered(&footprint, false) + footprint.prompt_pass(pass, 0));
        Ok(())
    }

    /// A teacher's last hidden state for each of a mini-batch's `tokens`, and its logits, with their temporaries.
    pub fn add_teaching(&mut self, teacher: &ModelConfig, tokens: usize, in_a_pass: usize) {
        let hardware = self.machines.hardware;
        let features = tokens * teacher.shape().hidden * hardware.precision.size_in_bytes();
        let logits = (in_a_pass * teacher.vocabulary).min(hardware.logit_chunk()) * size_of::<f32>();
        self.transient += (features + logits * if hardware.is_gpu() { 8 } else { 2 }) as u64;
    }

    /// The Python processes of a task's concurrent episodes. They take the host's memory, so a GPU's plan has none.
    pub fn add_episodes(&mut self, count: usize) {
        if !self.machines.hardware.is_gpu() {
            self.resident += count as u64 * EPISODE_BYTES;
        }
    }

    /// The reference's log-probabilities of stored rows, which the host keeps between epochs.
    pub fn add_reference_cache(&mut self) {
        if !self.machines.hardware.is_gpu() {
            self.resident += rlhf_train::REFERENCE_CACHE_BYTES as u64;
        }
    }

    pub fn add_batch(&mut self, responses: usize, tokens_in_each: usize) {
        let bytes = (responses as u64).saturating_mul(RESPONSE_BYTES + TOKEN_BYTES * tokens_in_each as u64);
        // So that no sum overflows.
        self.batch = self.batch.max(bytes.min(1 << 56));
    }

    /// The working copies of offloaded weights.
    fn fetched(&self, footprint: &Footprint, options: &Options) -> u64 {
        if options.offload && self.machines.hardware.is_gpu() {
            self.layout.held(footprint, Sharded::Parameters, |it| it.working)
        } else {
            0
        }
    }

    /// With `all_blocks` at once, or one at a time.
    fn gathered(&self, footprint @ Footprint { block, outer, .. }: &Footprint, all_blocks: bool) -> u64 {
        let slices = self.layout.by_sharding(footprint, |it| it.working);
        match self.plan.sharded {
            Sharded::Parameters if all_blocks => {
                slices.iter().filter(|(it, _)| it.shards.size > 1).map(|it| it.1).sum()
            }
            Sharded::Parameters => outer.working + (1 + u64::from(self.plan.prefetch)) * block.working,
            _ => 0,
        }
    }

    /// For `n` responses to each of `count` prompts in one call, over all ranks. With a `lag`, it goes on beside the
    /// models that were added, on weights of its own.
    pub fn add_sampling(
        &mut self,
        config: &ModelConfig,
        options: &Options,
        sampler: &EngineConfig,
        [longest_prompt, count, n]: [usize; 3],
        lag: usize,
    ) -> Result<()> {
        let hardware = self.machines.hardware;
        let footprint =
            Footprint::on(hardware, &self.layout.divide(config)?, &Options { recompute: true, ..options.clone() })?;
        let one = footprint.cache.bytes(sampler.tokens_for_one(longest_prompt), 1);
        let (key, unit) = hardware.gpu_bytes.map_or(("cache_gb", GB), |all| ("gpu_memory_utilization", all as f64));
        ensure!(
            one <= sampler.cache_bytes as u64,
            "the longest response needs more KV cache than rollout.{key} allows; set rollout.{key}={:.3} or more",
            (one as f64 / unit * 1e3).ceil() / 1e3
        );
        self.add_batch(count * n, sampler.max_new_tokens);
        if hardware.is_gpu() || lag > 0 {
            // The sampler's routes.
            let tokens = (count as u64).saturating_mul((longest_prompt + n * sampler.max_new_tokens) as u64);
            self.batch += tokens.saturating_mul(footprint.routed_token).min(1 << 56);
        }
        let prompts = count.div_ceil(self.layout.column().size);
        let cache = footprint
            .cache
            .bytes(sampler.most_tokens(longest_prompt, prompts, n), sampler.most_sequences(prompts * n, false));
        let cache = cache.min(sampler.cache_bytes as u64);
        let rows = (prompts * n).min(sampler.limits.sequences);
        let tokens = (longest_prompt * prompts).min(sampler.limits.tokens).max(longest_prompt);
        let decoding = footprint.decoding(rows);
        self.decoding = self.decoding.max(if sampler.graphs { decoding } else { 0 });
        let weights = self.gathered(&footprint, self.plan.gather_for_sampling || options.hold == Hold::Weights);
        // A GPU's replica has its weights whole, and on the device.
        let weights = if lag > 0 && hardware.is_gpu() { 0 } else { weights + self.fetched(&footprint, options) };
        // A response that was preempted is read again with its prompt.
        let longest = sampler.tokens_for_one(longest_prompt).min(tokens);
        let rest = weights + footprint.prompt_pass(MicroBatch { tokens, longest }, rows.min(prompts));
        let rest = rest + if sampler.graphs { 0 } else { decoding };
        let rest = rest + if lag > 0 { self.add_lag(&footprint, lag.min(1 << 10) as u64) } else { 0 };
        (self.sampling_rest, self.least_cache) = (self.sampling_rest.max(rest), self.least_cache.max(one));
        self.transient = self.transient.max(rest + if hardware.is_gpu() && lag == 0 { one } else { cache });
        self.sampling_wish = self.sampling_wish.max(rest + cache);
        Ok(())
    }

    /// Gives what training takes meanwhile.
    fn add_lag(&mut self, footprint: &Footprint, lag: u64) -> u64 {
        // The replica has one copy of the trained weights, and each batch that waits its turn has a snapshot. One more
        // snapshot exists only between two steps' training.
        let trained = |bytes: Bytes| bytes.working - bytes.frozen;
        if self.machines.hardware.is_gpu() {
            self.resident += footprint.all.frozen + lag * trained(footprint.all);
            self.transient = self.transient.max(trained(footprint.all));
        } else {
            // The CPU's replica is sharded as the trainer is, and shares its frozen weights.
            self.resident += lag * self.layout.held(footprint, Sharded::Parameters, trained);
        }
        self.batch = self.batch.saturating_mul(2 + lag).min(1 << 57) / 2;
        self.transient
    }

    /// Weights, gradients and moments.
    pub fn state(&self) -> u64 {
        self.resident + self.gradients
    }

    /// What no phase gives up.
    fn held(&self) -> u64 {
        self.resident
            + if self.machines.hardware.is_gpu() {
                GPU_OVERHEAD + self.decoding
            } else {
                OVERHEAD + self.tokenizer + self.batch
            }
    }

    pub fn peak(&self) -> u64 {
        (self.held() + self.transient).max((self.held() + self.sampling_wish).min(self.machines.memory))
    }

    /// Whether it fits even if passes take so much more than is expected.
    pub fn fits_with(&self, margin: f64) -> bool {
        self.held() + self.transient + ((self.transient - self.gradients) as f64 * margin) as u64
            <= self.machines.memory
    }

    /// For the KV cache: the least, as much as adds nothing to the peak of training, and the most that
    /// [fits with](Self::fits_with) this margin.
    pub fn cache_choices(&self, margin: f64) -> [u64; 3] {
        let reserve = (self.sampling_rest.saturating_sub(self.gradients) as f64 * margin) as u64;
        let free = self.machines.memory.saturating_sub(self.held() + self.sampling_rest + reserve);
        let free = (free as f64 / (1.0 + margin)) as u64;
        [self.least_cache, self.transient.saturating_sub(self.sampling_rest), free]
    }

    /// `remedies` is given the limit, and gives the settings under which the job would fit in it.
    pub fn check(&self, remedies: impl FnOnce(u64) -> Result<Vec<String>>) -> Result<()> {
        if self.peak() <= self.machines.memory {
            return Ok(());
        }
        let remedies = remedies(self.machines.memory)?;
        let advice = if remedies.is_empty() {
            let cache = if self.machines.hardware.is_gpu() { "more GPUs" } else { "a lower rollout.cache_gb" };
            format!("Use a smaller model, fewer or shorter responses in a step, or {cache}.")
        } else {
            format!("It would fit with any of these:\n  {}", remedies.join("\n  "))
        };
        let (each, sharding) = match self.plan.sharded {
            _ if self.machines.ranks == 1 => ("", ""),
            Sharded::Parameters => (" on each rank", ""),
            _ => (
                " on each rank",
                "\nOr shard the models over the ranks, with --plugin fsdp; `rlhf plan` recommends a layout.",
            ),
        };
        bail!(
            "this job needs about {:.1} GB of memory{each}, and {:.1} GB is available (trainer.memory_gb sets that \
             figure).\n{advice}{sharding}",
            self.peak() as f64 / GB,
            self.machines.memory as f64 / GB
        )
    }
}
