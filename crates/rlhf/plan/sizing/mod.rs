//! All that a run's memory and traffic depend on, besides its settings. It needs no weights, data or ranks.

mod budget;
mod fit;

use anyhow::{Result, ensure};
use rlhf_core::{Plan, Sharded};
use rlhf_model::{Config, Footprint, Options, Training};
use rlhf_settings::{Learning, Objective, Section, Settings};
use rlhf_track::statistics::GB;

pub use self::budget::Budget;
use super::machines::Machines;
use super::options::{actor_options, critic_options, engine_config, frozen_options, pass_limits};
use super::recipe::Others;

pub struct Sizing {
    pub actor: Config,
    /// Each with whether it is the actor's model.
    pub others: Others<(Config, bool)>,
    pub reward_bytes: u64,
    pub lengths: Lengths,
    pub machines: Machines,
    pub plan: Plan,
}

/// In tokens.
#[derive(Clone, Copy)]
pub struct Lengths {
    pub is_offline: bool,
    /// The longest of each.
    pub prompt: usize,
    pub sequence: usize,
    /// Of the sequences.
    pub mean: usize,
    /// The longest prompt, and how many are answered at once.
    pub validation: Option<[usize; 2]>,
}

/// One of a run's models.
struct Role<'a> {
    config: &'a Config,
    options: Options<'static>,
    learning: &'a Learning,
    /// Whether its frozen weights are the actor's.
    shares_base: bool,
}

/// The bytes that a rank sends in a step.
#[derive(Default)]
pub struct Traffic {
    pub weights: f64,
    pub gradients: f64,
    pub attention: f64,
}

impl Sizing {
    fn roles<'a>(&'a self, settings: &'a Settings) -> impl Iterator<Item = Role<'a>> {
        let actor = Role {
            config: &self.actor,
            options: actor_options(settings),
            learning: &settings.actor.learning,
            shares_base: false,
        };
        let others = [
            (&self.others.critic, critic_options(settings), &settings.critic.learning),
            (&self.others.reference, frozen_options(settings.reference.param_offload), &settings.actor.learning),
            (&self.others.teacher, frozen_options(settings.teacher.param_offload), &settings.actor.learning),
        ];
        let role = |(model, options, learning): (&'a Option<(Config, bool)>, _, _)| {
            model.as_ref().map(|(config, is_same)| Role {
                config,
                options,
                learning,
                shares_base: *is_same && settings.model.lora_rank > 0,
            })
        };
        [actor].into_iter().chain(others.into_iter().filter_map(role))
    }

    /// For so many prompts or stored rows: a worker's passes, and the most tokens of any on one of its ranks.
    fn passes(&self, rows: usize, learning: &Learning, settings: &Settings) -> [usize; 2] {
        let (limits, Lengths { sequence: longest, mean, .. }) =
            (pass_limits(learning, settings, self.machines.hardware), self.lengths);
        let n = if self.lengths.is_offline { 1 } else { settings.rollout.n };
        let sequences = (rows * n).div_ceil(self.machines.ranks / self.plan.sequence_ranks);
        let tokens = limits.tokens.min(longest + mean * (limits.sequences.min(sequences) - 1)).max(longest);
        [(sequences * mean).div_ceil(tokens), tokens.div_ceil(self.plan.sequence_ranks)]
    }

    pub fn budget(&self, settings: &Settings) -> Result<Budget> {
        let mut budget = Budget::new(self.machines, self.plan, self.reward_bytes, settings.guard.rollback);
        for Role { config, options, learning, shares_base } in self.roles(settings) {
            ensure!(
                self.plan.sequence_ranks == 1 || learning.router_loss_coef == 0.0 || config.routers == 0,
                "the balancing loss needs whole sequences, and ulysses divides them; leave that plugin out, or \
                 actor.router_loss_coef and critic.router_loss_coef at 0"
            );
            let [_, tokens] = self.passes(learning.mini_batch_size, learning, settings);
            budget.add_model(config, &options, shares_base, learning.optimizer_offload, tokens)?;
        }
        let Lengths { is_offline, mean, .. } = self.lengths;
        if let Some((teacher, _)) = self.others.teacher.as_ref().filter(|_| settings.objective == Objective::Distill) {
            let [passes, tokens] =
                self.passes(settings.actor.learning.mini_batch_size, &settings.actor.learning, settings);
            budget.add_teaching(teacher, passes * tokens, tokens);
        }
        let (n, tokens) = if is_offline { (1, mean) } else { (settings.rollout.n, settings.data.max_response_length) };
        budget.add_batch(settings.data.batch_size * n, tokens);
        let training =
            (!self.lengths.is_offline).then_some(([self.lengths.prompt, settings.data.batch_size], settings.rollout.n));
        for (prompts, n) in training.into_iter().chain(self.lengths.validation.map(|prompts| (prompts, settings.val.n)))
        {
            budget.add_sampling(
                &self.actor,
                &actor_options(settings),
                &engine_config(settings, self.machines.hardware),
                prompts,
                n,
            )?;
        }
        Ok(budget)
    }

    /// Refuses a run that cannot fit, with the settings under which it would.
    pub fn check_memory(&self, settings: &Settings) -> Result<()> {
        let recompute = "actor.recompute=true critic.recompute=true";
        let small = format!("{recompute} actor.max_tokens=256 critic.max_tokens=256 rollout.max_sequences=8");
        let lora = "model.lora_rank=16";
        let moments = "actor.optimizer_offload=true critic.optimizer_offload=true";
        let offload =
            format!("{moments} actor.param_offload=true critic.param_offload=true reference.param_offload=true");
        let candidates = [
            recompute,
            moments,
            &offload,
            &format!("{offload} {recompute}"),
            "rollout.max_sequences=8",
            &small,
            lora,
            &format!("{lora} {recompute}"),
            &format!("{lora} {small}"),
            &format!("data.batch_size={}", settings.actor.learning.mini_batch_size.min(settings.data.batch_size)),
        ];
        self.budget(settings)?.check(|limit| {
            let mut remedies = Vec::new();
            for candidate in
                candidates.iter().filter(|changes| self.machines.hardware.is_gpu() || !changes.contains("offload"))
            {
                let (mut settings, mut changes) = (settings.clone(), candidate.split(' ').collect::<Vec<_>>());
                changes.retain(|change| self.others.critic.is_some() || !change.starts_with("critic."));
                changes.retain(|change| self.others.reference.is_some() || !change.starts_with("reference."));
                for (key, value) in changes.iter().filter_map(|change| change.split_once('=')) {
                    settings.set(key, &value.into())?;
                }
                let peak = self.budget(&settings)?.peak();
                remedies.extend((peak <= limit).then(|| format!("{} ({:.1} GB)", changes.join(" "), peak as f64 / GB)));
            }
            Ok(remedies)
        })
    }

    /// If every response reaches the limit. A ring collective over n ranks sends (n - 1) / n of its data.
    pub fn traffic(&self, settings: &Settings) -> Result<Traffic> {
        let ring = |ranks: usize| (ranks - 1) as f64 / ranks as f64;
        let (Plan { sharded, shard_ranks, sequence_ranks, .. }, mut traffic) = (self.plan, Traffic::default());
        let (shards, replicas, batch) =
            (ring(shard_ranks), ring(self.machines.ranks / shard_ranks), settings.data.batch_size);
        for (at, Role { config, options, learning, .. }) in self.roles(settings).enumerate() {
            let footprint = Footprint::on(self.machines.hardware, config, &options)?;
            let is_trained = options.training != Training::Frozen;
            let updates =
                if is_trained { batch.div_ceil(learning.mini_batch_size) * learning.epochs } else { 0 } as f64;
            let [passes, tokens] = self.passes(learning.mini_batch_size, learning, settings).map(|count| count as f64);
            // The sampler gives the actor's old log-probabilities.
            let samples = at == 0 && !self.lengths.is_offline;
            let scoring = if samples { 0.0 } else { self.passes(batch, learning, settings)[0] as f64 };
            let sampling = match self.plan.gather_for_sampling {
                _ if !samples => 0.0,
                true => 1.0,
                false => {
                    (settings.data.max_response_length
                        * (batch * settings.rollout.n).div_ceil(
                            self.machines.ranks * engine_config(settings, self.machines.hardware).limits.sequences,
                        )) as f64
                }
            };

            let (trainable, outer) = (footprint.all.trainable as f64, footprint.outer);
            traffic.weights += shards
                * match sharded {
                    Sharded::Parameters => {
                        let blocks = (footprint.all.working - outer.working) as f64;
                        blocks * (sampling + scoring + 2.0 * updates * passes) + outer.working as f64 * (1.0 + updates)
                    }
                    _ => trainable * updates,
                };
            let again =
                if sharded >= Sharded::Gradients { (passes - 1.0) * (trainable - outer.trainable as f64) } else { 0.0 };
            traffic.gradients +=
                updates * (shards * (trainable + again) + 2.0 * replicas * trainable / shard_ranks as f64);
            let walks = scoring + updates * passes * if options.recompute { 3.0 } else { 2.0 };
            traffic.attention += ring(sequence_ranks) * walks * tokens * footprint.attention_token as f64;
        }
        Ok(traffic)
    }
}
