//! Goes through a step as a run would, and enters its work in a ledger. Every response is taken to reach its limit and
//! to be trained on, and experts to be chosen evenly. Validation, checkpoints and waiting for rewards are left out.

use anyhow::Result;
use rlhf_core::{Plan, Sharded};
use rlhf_model::{Bytes, Config, Costs, DType, Footprint, Head, Hold, Messages, Options, Rows, Training};
use rlhf_settings::{Importance, Learning, Objective, Settings};

use super::layout::{Layout, Sharding};
use super::ledger::Collective::{Gather, Sum};
use super::ledger::{Ledger, Rates};
use super::work::{Rehearsal, Sample};
use super::{Role, Sizing};
use crate::plan::options::{engine_config, pass_limits};

/// What ranks tell each other of a token, in bytes: of one that is sampled, and of one that is scored.
const SAMPLED_BYTES: f64 = 16.0;
const SCORED_BYTES: f64 = 8.0;

/// One model on one rank.
struct Part {
    layout: Layout,
    layers: f64,
    footprint: Footprint,
    costs: Costs,
    hold: Hold,
}

impl Sizing {
    pub fn predict(
        &self,
        settings: &Settings,
        rehearsal @ Rehearsal { sample, .. }: &Rehearsal,
        rates: Rates,
    ) -> Result<Ledger> {
        let layout = self.layout;
        let mut ledger = Ledger::new(self.layout, rates);
        let passes = |parts: usize, learning: &Learning| {
            let rows =
                rehearsal.passes(parts, layout.workers(), pass_limits(learning, settings, layout.machines.hardware))?;
            let each = layout.plan.sequence_ranks as f64;
            anyhow::Ok(Rows {
                tokens: rows.tokens / each,
                outputs: rows.outputs / each,
                pairs: rows.pairs / each,
                ..rows
            })
        };
        let results = |ledger: &mut Ledger, bytes: f64| {
            let bytes = bytes * sample.response_tokens() as f64;
            ledger.send("batch", Gather, layout.column(), Messages { count: 2.0, bytes });
        };
        for (at, Role { config, options, learning, .. }) in self.roles(settings).enumerate() {
            let part = Part::new(layout, config, &options)?;
            let count = settings.data.batch_size.div_ceil(learning.mini_batch_size);
            if at == 0 && !self.lengths.is_offline {
                part.sample(&mut ledger, rehearsal, settings)?;
                results(&mut ledger, SAMPLED_BYTES);
            }
            let is_frozen = options.training == Training::Frozen;
            let updates = (count * learning.epochs) as f64;
            if settings.objective == Objective::Distill && is_frozen {
                part.score(&mut ledger, passes(count, learning)?, updates, true);
            } else if at > 0 || settings.objective == Objective::Ppo {
                let share = if at > 0 { 1.0 } else { self.share_described_again(settings, sample, count) };
                let Rows { passes, tokens, outputs, pairs } = passes(1, learning)?;
                let [tokens, outputs, pairs] = [tokens, outputs, pairs].map(|all| share * all);
                part.score(
                    &mut ledger,
                    Rows { passes: (share * passes).ceil(), tokens, outputs, pairs },
                    share.ceil(),
                    true,
                );
                results(&mut ledger, share * SCORED_BYTES);
            }
            if !is_frozen {
                part.update(&mut ledger, passes(count, learning)?, updates);
            }
        }
        if let Some(decoder) = self.reward.as_ref().and_then(|reward| reward.decoder()) {
            let rows = rehearsal.passes(
                1,
                layout.column(),
                pass_limits(&settings.actor.learning, settings, layout.machines.hardware),
            )?;
            let rows = Rows { outputs: sample.count() as f64 / layout.column().size as f64, ..rows };
            Part::new(layout, decoder, &Options::new(Head::Score, Training::Frozen))?.score(
                &mut ledger,
                rows,
                1.0,
                false,
            );
        }
        Ok(ledger)
    }

    /// Of the batch, what needs a pass of its own for its old log-probabilities, if it has so many mini-batches.
    fn share_described_again(
        &self,
        Settings { algorithm, rollout, .. }: &Settings,
        sample: &Sample,
        count: usize,
    ) -> f64 {
        let hardware = self.layout.machines.hardware;
        let is_stale = self.lengths.is_offline || rollout.lag > 0;
        let weighs = match algorithm.importance {
            Importance::Auto => sample.has_log_probs || (rollout.lag > 0 && !self.lengths.is_offline),
            other => other != Importance::Off,
        };
        let needs_all = !algorithm.rejection.is_empty() || (weighs && algorithm.importance_normalize);
        let compares = rollout.recompute_log_probs || ((weighs || needs_all) && !algorithm.bypass);
        let is_exact = !hardware.is_gpu() || hardware.precision == DType::F32;
        if !is_stale && !compares && (is_exact || algorithm.bypass) {
            0.0
        } else if (!is_stale && compares) || needs_all || algorithm.bypass || algorithm.kl_in_reward {
            1.0
        } else {
            1.0 - 1.0 / count as f64
        }
    }
}

impl Part {
    fn new(layout: Layout, config: &Config, options: &Options) -> Result<Self> {
        let hardware = layout.machines.hardware;
        let own = layout.divide(config)?;
        let footprint = Footprint::on(hardware, &own, options)?;
        let costs = Costs::on(hardware, &own, options)?;
        Ok(Self { layout, layers: config.layers as f64, footprint, costs, hold: options.hold })
    }

    /// So many `times`, with what lies outside the blocks gathered once in each and the blocks once for each of
    /// `walks`.
    fn gather(&self, ledger: &mut Ledger, times: f64, walks: f64) {
        let walks = if self.hold == Hold::Weights { 1.0 } else { walks };
        let slices = self.layout.by_sharding(&self.footprint, |it| it.working);
        for ((Sharding { shards, .. }, bytes), outer) in slices.into_iter().zip([self.footprint.outer.working, 0]) {
            let bytes = times * (walks * (bytes - outer) as f64 + outer as f64);
            if self.layout.plan.sharded == Sharded::Parameters {
                ledger.send("weights", Gather, shards, Messages { count: times * walks * self.layers, bytes });
            }
        }
    }

    fn score(&self, ledger: &mut Ledger, rows: Rows, times: f64, divides_tokens: bool) {
        let cost = self.costs.forward(rows);
        self.gather(ledger, times, rows.passes);
        ledger.compute("scoring", times * cost.flops, [times * rows.passes * self.footprint.all.working as f64, 0.0]);
        ledger.send_within_passes(cost, times, divides_tokens);
    }

    fn update(&self, ledger: &mut Ledger, rows: Rows, updates: f64) {
        // A backward pass also reads and writes every gradient, which is what makes a small micro-batch slow.
        let Bytes { working, trainable, .. } = self.footprint.all;
        for (cost, bytes) in [(self.costs.forward(rows), working), (self.costs.backward(rows), working + 2 * trainable)]
        {
            ledger.compute("training", updates * cost.flops, [updates * rows.passes * bytes as f64, 0.0]);
            ledger.send_within_passes(cost, updates, true);
        }
        self.gather(ledger, updates, 2.0 * rows.passes);

        let Plan { sharded, bfloat16_gradients, .. } = self.layout.plan;
        let sends = if sharded >= Sharded::Gradients && self.hold == Hold::Nothing { rows.passes } else { 1.0 };
        let each_update =
            |count: f64, bytes: f64| Messages { count: updates * count * self.layers, bytes: updates * bytes };
        ledger.send("gradients", Sum, self.layout.tensor(), each_update(sends, sends * self.costs.copies));
        let slices = self.layout.by_sharding(&self.footprint, |it| it.trainable);
        for ((Sharding { shards, replicas }, bytes), outer) in
            slices.into_iter().zip([self.footprint.outer.trainable, 0])
        {
            let bytes = bytes as f64;
            let outer = outer as f64;
            let width = if bfloat16_gradients { 0.5 } else { 1.0 };
            ledger.send("gradients", Gather, shards, each_update(sends, width * (sends * (bytes - outer) + outer)));
            ledger.send("gradients", Sum, replicas, each_update(1.0, width * bytes / shards.size as f64));
            if sharded < Sharded::Parameters {
                ledger.send("weights", Gather, shards, each_update(1.0, bytes));
            }
        }
    }

    fn sample(
        &self,
        ledger: &mut Ledger,
        rehearsal @ Rehearsal { sample, .. }: &Rehearsal,
        settings: &Settings,
    ) -> Result<()> {
        let Self { layout, footprint, costs, .. } = self;
        let length = sample.response_length;
        let hardware = layout.machines.hardware;
        let engine = engine_config(settings, layout.machines.hardware);
        let prompts = rehearsal.prompt_passes(layout.column(), engine.limits)?;
        // Responses are decoded in waves, of as many as the cache holds at their full length.
        let responses = sample.count() as f64 / layout.column().size as f64;
        let prompt = sample.mean_prompt();
        let room =
            engine.cache_bytes as u64 / footprint.cache.bytes(length + prompt.div_ceil(settings.rollout.n), 1).max(1);
        let waves = (responses / (room as usize).clamp(1, engine.limits.sequences) as f64).ceil();
        let steps = waves * (length - 1) as f64;
        let tokens = responses * (length - 1) as f64;
        let context = prompt + length / 2;
        let decoding = Rows { passes: steps, tokens, outputs: tokens, pairs: tokens * context as f64 };

        self.gather(ledger, 1.0, if layout.plan.gather_for_sampling { 1.0 } else { prompts.passes + steps });
        for (rows, cache) in [(prompts, 0.0), (decoding, tokens * footprint.cache.bytes(context, 1) as f64)] {
            let mut cost = costs.forward(rows);
            if cache > 0.0 {
                // The rows that pad a step are added up and gathered too.
                let at_once = (responses / waves).ceil();
                let padding = hardware.decoding_rows(at_once as usize) as f64 / at_once;
                (cost.summed.bytes, cost.gathered.bytes) = (padding * cost.summed.bytes, padding * cost.gathered.bytes);
                if hardware.is_gpu() {
                    let own = costs.gathered_for_experts(rows);
                    let bytes = padding * own.bytes * layout.experts().size as f64;
                    ledger.send("experts", Gather, layout.experts(), Messages { bytes, ..own });
                    cost.routed = Messages::default();
                }
            }
            ledger.compute("sampling", cost.flops, [rows.passes * footprint.all.working as f64, cache]);
            ledger.send_within_passes(cost, 1.0, false);
        }
        Ok(())
    }
}
