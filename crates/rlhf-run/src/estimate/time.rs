//! Simulates a step, and records its computation and communication in a [`Ledger`].
//!
//! It assumes that every response reaches its length limit and is trained on, and that experts are chosen evenly. It
//! leaves out validation, checkpoints and waiting for rewards.

use anyhow::Result;
use rlhf_core::Sharded;
use rlhf_model::{
    Collectives, CostModel, Footprint, Head, Hold, ModelConfig, ModelOptions, PassCost, PassSize, Training,
};
use rlhf_settings::{Objective, Settings};

use super::batch::SimulatedBatch;
use super::ledger::CollectiveKind::{AllGather, AllReduce, AllToAll, ReduceScatter};
use super::ledger::{Computation, Ledger, Rates};
use crate::layout::Layout;
use crate::options::{engine_config, micro_batch_limits, model_options};
use crate::spec::{Role, RunSpec, SourceKind};

/// The bytes that ranks all-gather for each token that was sampled, and for each that a model has scored.
const BYTES_PER_SAMPLED_TOKEN: f64 = 16.0;
const BYTES_PER_SCORED_TOKEN: f64 = 8.0;

pub fn step_time(spec: &RunSpec, batch: &SimulatedBatch, rates: Rates) -> Result<Ledger> {
    let layout = spec.layout;
    let settings = &spec.settings;
    let mut ledger = Ledger::new(layout, rates);
    let share_results = |ledger: &mut Ledger, bytes_per_token: f64| {
        let bytes = bytes_per_token * batch.shape.response_tokens() as f64;
        ledger.send("batch", AllGather, layout.groups().data_parallel(), Collectives { count: 2.0, bytes });
    };

    for (role, config) in spec.decoders() {
        let model = ModelOnRank::new(layout, config, &model_options(role, settings))?;
        let learning = role.learning(settings);
        let mini_batches = settings.data.batch_size.div_ceil(learning.mini_batch_size);
        let updates = (mini_batches * learning.epochs) as f64;
        // Returns one rank's micro-batches for one part, when the batch is split into `parts` equal parts.
        let rows_of_one_in = |parts: usize| {
            let limits = micro_batch_limits(learning, settings, layout.hardware());
            let rows = batch.micro_batches(parts, layout.groups().workers(), limits)?;
            let ranks = layout.plan.sequence_ranks as f64;
            anyhow::Ok(PassSize {
                tokens: rows.tokens / ranks,
                outputs: rows.outputs / ranks,
                pairs: rows.pairs / ranks,
                ..rows
            })
        };

        if role == Role::Actor && !spec.data.is_offline {
            model.sample(&mut ledger, batch, settings)?;
            share_results(&mut ledger, BYTES_PER_SAMPLED_TOKEN);
        }
        let fraction = scored_fraction(spec, role, mini_batches);
        if role == Role::Teacher && settings.objective == Objective::Distill {
            // The teacher runs within each update.
            model.forward(&mut ledger, rows_of_one_in(mini_batches)?, updates);
        } else if fraction > 0.0 {
            model.forward(&mut ledger, fraction_of(rows_of_one_in(1)?, fraction), 1.0);
            share_results(&mut ledger, fraction * BYTES_PER_SCORED_TOKEN);
        }
        if role.is_trained() {
            model.update(&mut ledger, rows_of_one_in(mini_batches)?, updates);
        }
    }

    if let Some(decoder) = spec.models.reward.as_ref().and_then(|reward| reward.decoder()) {
        let group = layout.groups().data_parallel();
        let limits = micro_batch_limits(&settings.actor.learning, settings, layout.hardware());
        let outputs = batch.shape.sequence_count() as f64 / group.size() as f64;
        let rows = PassSize { outputs, ..batch.micro_batches(1, group, limits)? };
        let model = ModelOnRank::new(layout, decoder, &ModelOptions::new(Head::Score, Training::Frozen))?;
        // A reward model reads whole sequences, even under sequence parallelism.
        ModelOnRank { splits_sequences: false, ..model }.forward(&mut ledger, rows, 1.0);
    }
    Ok(ledger)
}

/// Returns the fraction of the batch that a model makes a forward pass over before the updates.
fn scored_fraction(spec: &RunSpec, role: Role, mini_batches: usize) -> f64 {
    match (role, &spec.ppo) {
        (Role::Actor, Some(ppo)) => {
            ppo.old_policy.recomputed_fraction(spec.source() != SourceKind::Sampled, mini_batches)
        }
        (Role::Actor, None) => 0.0,
        _ => 1.0,
    }
}

fn fraction_of(rows: PassSize, fraction: f64) -> PassSize {
    PassSize {
        passes: (fraction * rows.passes).ceil(),
        tokens: fraction * rows.tokens,
        outputs: fraction * rows.outputs,
        pairs: fraction * rows.pairs,
    }
}

/// One rank's part of a model.
struct ModelOnRank {
    layout: Layout,
    layers: f64,
    footprint: Footprint,
    costs: CostModel,
    hold: Hold,
    /// Whether sequence parallelism applies to its micro-batches.
    splits_sequences: bool,
}

impl ModelOnRank {
    fn new(layout: Layout, config: &ModelConfig, options: &ModelOptions) -> Result<Self> {
        let partition = layout.partition(config)?;
        Ok(Self {
            layout,
            layers: config.layers as f64,
            footprint: Footprint::on(layout.hardware(), &partition, options)?,
            costs: CostModel::on(layout.hardware(), &partition, options)?,
            hold: options.hold,
            splits_sequences: true,
        })
    }

    /// Records FSDP's all-gathers for `repeats` phases. Each phase gathers the embedding and the head once, and the
    /// blocks once for each forward or backward pass.
    fn gather_weights(&self, ledger: &mut Ledger, repeats: f64, passes: f64) {
        if self.layout.plan.sharded != Sharded::Parameters {
            return;
        }
        let passes = if self.hold == Hold::Weights { 1.0 } else { passes };
        for group in self.layout.parameter_groups(&self.footprint, |bytes| bytes.working) {
            let bytes = repeats * (passes * (group.bytes - group.outer_bytes) as f64 + group.outer_bytes as f64);
            let messages = Collectives { count: repeats * passes * self.layers, bytes };
            ledger.send("weights", AllGather, group.sharding.shards, messages);
        }
    }

    /// Records the collectives of tensor and expert parallelism within the layers.
    fn send_activations(&self, ledger: &mut Ledger, cost: PassCost, repeats: f64) {
        let groups = self.layout.groups();
        ledger.send("tensor", AllReduce, groups.tensor(), repeated(cost.tensor_all_reduce, repeats));
        ledger.send("tensor", AllGather, groups.tensor(), repeated(cost.logits_all_gather, repeats));
        ledger.send("experts", AllToAll, groups.experts(), repeated(cost.expert_all_to_all, repeats));
    }

    /// Records the forward or the backward passes of some micro-batches.
    fn run_passes(&self, ledger: &mut Ledger, phase: &'static str, cost: PassCost, weight_bytes: f64, repeats: f64) {
        ledger.compute(phase, Computation { flops: repeats * cost.flops, weight_bytes, cache_bytes: 0.0 });
        self.send_activations(ledger, cost, repeats);
        if self.splits_sequences {
            ledger.send(
                "attention",
                AllToAll,
                self.layout.groups().sequence(),
                repeated(cost.sequence_all_to_all, repeats),
            );
        }
    }

    fn forward(&self, ledger: &mut Ledger, rows: PassSize, repeats: f64) {
        self.gather_weights(ledger, repeats, rows.passes);
        let weight_bytes = repeats * rows.passes * self.footprint.all.working as f64;
        self.run_passes(ledger, "scoring", self.costs.forward(rows), weight_bytes, repeats);
    }

    fn update(&self, ledger: &mut Ledger, rows: PassSize, updates: f64) {
        let weights = self.footprint.all.working;
        // A backward pass also reads and writes every gradient, which is what makes a small micro-batch slow.
        let weights_and_gradients = weights + 2 * self.footprint.all.trainable;
        let passes = updates * rows.passes;
        self.run_passes(ledger, "training", self.costs.forward(rows), passes * weights as f64, updates);
        self.run_passes(ledger, "training", self.costs.backward(rows), passes * weights_and_gradients as f64, updates);
        self.gather_weights(ledger, updates, 2.0 * rows.passes);
        self.reduce_gradients(ledger, rows.passes, updates);
    }

    fn reduce_gradients(&self, ledger: &mut Ledger, micro_batches: f64, updates: f64) {
        let plan = self.layout.plan;
        let reduces_each_micro_batch = plan.sharded >= Sharded::Gradients && self.hold == Hold::Nothing;
        let reductions = if reduces_each_micro_batch { micro_batches } else { 1.0 };
        let per_update =
            |count: f64, bytes: f64| Collectives { count: updates * count * self.layers, bytes: updates * bytes };
        let replicated = per_update(reductions, reductions * self.costs.replicated_gradient_bytes);
        ledger.send("gradients", AllReduce, self.layout.groups().tensor(), replicated);

        let width = if plan.bfloat16_gradients { 0.5 } else { 1.0 };
        for group in self.layout.parameter_groups(&self.footprint, |bytes| bytes.trainable) {
            let shards = group.sharding.shards;
            let bytes = group.bytes as f64;
            let outer = group.outer_bytes as f64;
            let scattered = width * (reductions * (bytes - outer) + outer);
            ledger.send("gradients", ReduceScatter, shards, per_update(reductions, scattered));
            let own_shard = width * bytes / shards.size() as f64;
            ledger.send("gradients", AllReduce, group.sharding.replicas, per_update(1.0, own_shard));
            if plan.sharded < Sharded::Parameters {
                // Each rank has updated only its shard of the weights.
                ledger.send("weights", AllGather, shards, per_update(1.0, bytes));
            }
        }
    }

    fn sample(&self, ledger: &mut Ledger, batch: &SimulatedBatch, settings: &Settings) -> Result<()> {
        let layout = self.layout;
        let engine = engine_config(settings, layout.hardware());
        let group = layout.groups().data_parallel();
        let prefill = batch.prefill_batches(group, engine.limits)?;

        // Responses are decoded in waves, each of as many as the KV cache holds at their full length.
        let responses = batch.shape.sequence_count() as f64 / group.size() as f64;
        let response_length = batch.shape.response_length;
        let prompt_length = batch.shape.mean_prompt_length();
        let own_tokens = response_length + prompt_length.div_ceil(settings.rollout.n);
        let cached_responses = engine.cache_bytes as u64 / self.footprint.cache.bytes(own_tokens, 1).max(1);
        let waves = (responses / (cached_responses as usize).clamp(1, engine.limits.sequences) as f64).ceil();
        let tokens = responses * (response_length - 1) as f64;
        let mean_context = prompt_length + response_length / 2;
        let steps = waves * (response_length - 1) as f64;
        let decode = PassSize { passes: steps, tokens, outputs: tokens, pairs: tokens * mean_context as f64 };

        self.gather_weights(ledger, 1.0, if layout.plan.gather_for_sampling { 1.0 } else { prefill.passes + steps });
        let weights = self.footprint.all.working as f64;
        let cost = self.costs.forward(prefill);
        ledger.compute(
            "sampling",
            Computation { flops: cost.flops, weight_bytes: prefill.passes * weights, cache_bytes: 0.0 },
        );
        self.send_activations(ledger, cost, 1.0);

        let mut cost = self.costs.forward(decode);
        if tokens > 0.0 {
            // The rows that pad a decode batch are communicated too.
            let batch_size = (responses / waves).ceil();
            let padding = layout.hardware().padded_decode_rows(batch_size as usize) as f64 / batch_size;
            cost.tensor_all_reduce.bytes *= padding;
            cost.logits_all_gather.bytes *= padding;
            if layout.is_gpu() {
                // A CUDA graph needs fixed sizes, so decoding all-gathers the experts' inputs instead of an all-to-all.
                let own = self.costs.expert_decode_collectives(decode);
                let bytes = padding * own.bytes * layout.groups().experts().size() as f64;
                ledger.send("experts", AllGather, layout.groups().experts(), Collectives { bytes, ..own });
                cost.expert_all_to_all = Collectives::default();
            }
        }
        let cache_bytes = tokens * self.footprint.cache.bytes(mean_context, 1) as f64;
        ledger.compute("sampling", Computation { flops: cost.flops, weight_bytes: steps * weights, cache_bytes });
        self.send_activations(ledger, cost, 1.0);
        Ok(())
    }
}

fn repeated(messages: Collectives, repeats: f64) -> Collectives {
    Collectives { count: repeats * messages.count, bytes: repeats * messages.bytes }
}
