//! All that a run's memory and traffic depend on, besides its settings. It needs no weights, data or ranks.

mod budget;
mod fit;
mod layout;
mod ledger;
mod step;
mod work;

use std::sync::Arc;

use anyhow::{Result, ensure};
use rlhf_model::{ClassifierConfig, Config, MicroBatch, Options};
use rlhf_settings::{Learning, Objective, Section, Settings};
use rlhf_track::statistics::GB;

pub use self::budget::Budget;
pub use self::layout::Layout;
pub use self::ledger::{Ledger, Rates};
pub use self::work::{Rehearsal, Sample};
use super::options::{actor_options, critic_options, engine_config, frozen_options, pass_limits};
use super::recipe::Others;

#[derive(Clone)]
pub struct Sizing {
    pub actor: Config,
    /// Each with whether it is the actor's model.
    pub others: Others<(Config, bool)>,
    pub reward: Option<Arc<ClassifierConfig>>,
    pub lengths: Lengths,
    pub layout: Layout,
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
            (
                &self.others.reference,
                frozen_options(settings.reference.param_offload, settings),
                &settings.actor.learning,
            ),
            (&self.others.teacher, frozen_options(settings.teacher.param_offload, settings), &settings.actor.learning),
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
        let limits = pass_limits(learning, settings, self.layout.machines.hardware);
        let Lengths { is_offline, sequence: longest, mut mean, .. } = self.lengths;
        let n = if is_offline { 1 } else { settings.rollout.n };
        let sequences = (rows * n).div_ceil(self.layout.workers().size);
        if limits.share_prefixes {
            // A group's prompt is computed once.
            let sharing = n.min(sequences).min(limits.sequences);
            mean -= mean.saturating_sub(settings.data.max_response_length) * (sharing - 1) / sharing;
        }
        let tokens = limits.tokens.min(longest + mean * (limits.sequences.min(sequences) - 1)).max(longest);
        [(sequences * mean).div_ceil(tokens), tokens.div_ceil(self.layout.plan.sequence_ranks)]
    }

    pub fn budget(&self, settings: &Settings) -> Result<Budget> {
        if self.lags(settings) {
            self.layout.machines.check_lag(self.layout.plan, settings.rollout.lag, &self.actor)?;
        }
        let mut budget = Budget::new(self.layout, settings.guard.rollback);
        let pass_of = |tokens: usize| MicroBatch { tokens, longest: self.lengths.sequence };
        for Role { config, options, learning, shares_base } in self.roles(settings) {
            ensure!(
                self.layout.plan.sequence_ranks == 1 || !config.recurs(),
                "ulysses cannot divide a sequence among ranks in a {} model, whose recurrent layers read it in order; \
                 leave that plugin out",
                config.model_type()
            );
            ensure!(
                self.layout.plan.sequence_ranks == 1 || learning.router_loss_coef == 0.0 || config.routers == 0,
                "the balancing loss needs whole sequences, and ulysses divides them; leave that plugin out, or \
                 actor.router_loss_coef and critic.router_loss_coef at 0"
            );
            let [_, tokens] = self.passes(learning.mini_batch_size, learning, settings);
            budget.add_model(config, &options, shares_base, learning.optimizer_offload, pass_of(tokens))?;
        }
        let Lengths { is_offline, mean, .. } = self.lengths;
        let actor = &settings.actor.learning;
        let [_, tokens] = self.passes(settings.data.batch_size, actor, settings);
        self.reward.iter().try_for_each(|reward| budget.add_reward_model(reward, pass_of(tokens)))?;
        if let Some((teacher, _)) = self.others.teacher.as_ref().filter(|_| settings.objective == Objective::Distill) {
            let [passes, tokens] = self.passes(actor.mini_batch_size, actor, settings);
            budget.add_teaching(teacher, passes * tokens, tokens);
        }
        let (n, tokens) = if is_offline { (1, mean) } else { (settings.rollout.n, settings.data.max_response_length) };
        budget.add_batch(settings.data.batch_size * n, tokens);
        if is_offline && self.others.reference.is_some() {
            budget.add_reference_cache();
        }
        if settings.has_task() && !is_offline {
            let episodes = (settings.data.batch_size * n).div_ceil(self.layout.column().size);
            budget.add_episodes(episodes.min(settings.rollout.max_episodes));
        }
        let options = actor_options(settings);
        let sampler = engine_config(settings, self.layout.machines.hardware);
        let training =
            (!is_offline).then_some(([self.lengths.prompt, settings.data.batch_size, n], settings.rollout.lag));
        let validation = self.lengths.validation.map(|[longest, count]| ([longest, count, settings.val.n], 0));
        for (prompts, lag) in training.into_iter().chain(validation) {
            budget.add_sampling(&self.actor, &options, &sampler, prompts, lag)?;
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
            "rollout.lag=0",
            "rollout.max_episodes=8",
            &small,
            lora,
            &format!("{lora} {recompute}"),
            &format!("{lora} {small}"),
            &format!("data.batch_size={}", settings.actor.learning.mini_batch_size.min(settings.data.batch_size)),
        ];
        self.budget(settings)?.check(|limit| {
            let mut remedies = Vec::new();
            for candidate in candidates
                .iter()
                .filter(|changes| self.layout.machines.hardware.is_gpu() || !changes.contains("offload"))
            {
                let mut settings = settings.clone();
                let mut changes = candidate.split(' ').collect::<Vec<_>>();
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
}
