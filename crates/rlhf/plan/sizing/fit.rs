//! Chooses the sizes that the user has left open: of those that fit in memory, the ones with the shortest
//! predicted step.

use anyhow::Result;
use rlhf_core::Sharded;
use rlhf_model::Footprint;
use rlhf_settings::{Hold, Recompute, Settings};
use rlhf_track::statistics::GB;

use super::{Rates, Rehearsal, Sizing};
use crate::plan::options::{CACHE_GB, actor_options, engine_config};

/// In tokens: the smallest pass that is ever chosen.
const SMALLEST_PASS: usize = 256;
/// The smallest that is worth taking so that gradients can be held.
const SMALLEST_HELD_PASS: usize = 2048;
/// How far the plan may underrate a pass.
const MARGIN: f64 = 0.15;
/// The most of a GPU's memory for the buffers of decoding, which it keeps.
const DECODING_SHARE: f64 = 0.02;
/// How much faster than preferred sizes others must be predicted to be. The prediction leaves out what a small pass
/// loses in launches and in the products' efficiency.
const WORTHWHILE: f64 = 1.005;

/// The sizes of training.
#[derive(Clone, Copy)]
struct Choice {
    hold: Hold,
    tokens: usize,
    recomputes: bool,
}

impl Sizing {
    /// With passes of at most `fastest` tokens. If nothing fits, the preferred sizes are left, for the refusal to judge.
    pub fn fit_below(&self, fastest: usize, settings: &mut Settings, rehearsal: &Rehearsal) -> Result<()> {
        self.fit_sequences(settings)?;
        let is_gpu = self.layout.machines.hardware.is_gpu();
        let mut candidates = Vec::new();
        for choice in if is_gpu { self.gpu_choices(fastest) } else { self.cpu_choices(fastest, settings) } {
            let candidate = self.with_choice(settings, choice)?;
            let budget = self.budget(&candidate)?;
            // The CPU's list is fastest first, as long as sampling has all the cache that it wants.
            let is_settled = !is_gpu && budget.fits_with(MARGIN) && !self.lags(settings);
            candidates.push((budget, candidate));
            if is_settled {
                break;
            }
        }
        let within = |margin| Vec::from_iter(candidates.iter().filter(|it| it.0.fits_with(margin)).map(|it| &it.1));
        let mut fitting = within(MARGIN);
        if fitting.is_empty() {
            fitting = within(0.0);
        }
        // Each size of pass has its own best first, so a resumed run, which keeps that size, chooses the same again.
        let mut best_of_each = Vec::new();
        for alike in fitting.chunk_by(|a, b| a.actor.learning.max_tokens == b.actor.learning.max_tokens) {
            best_of_each.extend(self.fastest_of(alike, rehearsal)?);
        }
        *settings = self.fastest_of(&best_of_each, rehearsal)?.unwrap_or(&candidates[0].1).clone();
        Ok(())
    }

    /// The first of those that are predicted to be about as fast as any.
    fn fastest_of<'a>(&self, candidates: &[&'a Settings], rehearsal: &Rehearsal) -> Result<Option<&'a Settings>> {
        if candidates.len() < 2 {
            return Ok(candidates.first().copied());
        }
        let rates = Rates::usual(self.layout.machines.hardware);
        let predict = |candidate: &&Settings| Ok(self.predict(candidate, rehearsal, rates)?.seconds());
        let seconds: Vec<f64> = candidates.iter().map(predict).collect::<Result<_>>()?;
        let least = seconds.iter().copied().fold(f64::INFINITY, f64::min);
        Ok(seconds.iter().position(|&own| own <= least * WORTHWHILE).map(|at| candidates[at]))
    }

    /// What the user has set stays as it is.
    fn with_choice(&self, settings: &Settings, choice: Choice) -> Result<Settings> {
        let mut candidate = settings.clone();
        for learning in [&mut candidate.actor.learning, &mut candidate.critic.learning] {
            learning.max_tokens.get_or_insert(choice.tokens);
            if learning.recompute == Recompute::Auto {
                learning.recompute = Recompute::Set(choice.recomputes);
            }
            if learning.hold == Hold::Auto {
                learning.hold = choice.hold;
            }
        }
        self.fit_cache(&mut candidate).map(|()| candidate)
    }

    /// Every combination, with the preferred first: large passes, and then little memory for anything else.
    fn gpu_choices(&self, fastest: usize) -> Vec<Choice> {
        let plan = self.layout.plan;
        let holds: &[Hold] = match plan.sharded {
            Sharded::Parameters if plan.gather_for_sampling => &[Hold::Nothing, Hold::Gradients, Hold::Weights],
            Sharded::Parameters | Sharded::Gradients => &[Hold::Nothing, Hold::Gradients],
            _ => &[Hold::Auto],
        };
        let mut choices = Vec::new();
        // A pass holds at least one sequence, so a limit under half of the longest saves no more memory.
        let smallest = (self.lengths.sequence / 2 + 1).clamp(SMALLEST_PASS, fastest);
        for tokens in halves(fastest, smallest) {
            for &hold in holds {
                choices.extend([false, true].map(|recomputes| Choice { hold, tokens, recomputes }));
            }
        }
        choices
    }

    /// Recomputing keeps a run's bits and a smaller pass does not, so the CPU tries that first.
    fn cpu_choices(&self, fastest: usize, settings: &Settings) -> Vec<Choice> {
        let plan = self.layout.plan;
        let sizes = |hold: Hold, smallest: usize| {
            let recomputing = halves(fastest, smallest).map(move |tokens| Choice { hold, tokens, recomputes: true });
            [Choice { hold, tokens: fastest, recomputes: false }].into_iter().chain(recomputing)
        };
        // Within a node, links are fast and memory is better spent on passes.
        if !self.layout.shards_span_nodes() || settings.actor.learning.hold != Hold::Auto {
            return sizes(Hold::Auto, SMALLEST_PASS).collect();
        }
        let smallest = SMALLEST_HELD_PASS.min(fastest);
        let may_hold_weights = plan.sharded == Sharded::Parameters && plan.gather_for_sampling;
        let weights = sizes(Hold::Weights, smallest).filter(|_| may_hold_weights);
        weights.chain(sizes(Hold::Gradients, smallest)).chain(sizes(Hold::Nothing, SMALLEST_PASS)).collect()
    }

    /// Whether the KV cache must fit beside training's memory.
    pub(super) fn lags(&self, settings: &Settings) -> bool {
        settings.rollout.lag > 0 && !self.lengths.is_offline
    }

    fn samples(&self) -> bool {
        !self.lengths.is_offline || self.lengths.validation.is_some()
    }

    pub(super) fn actor_footprint(&self, settings: &Settings) -> Result<Footprint> {
        Footprint::on(self.layout.machines.hardware, &self.layout.divide(&self.actor)?, &actor_options(settings))
    }

    fn fit_sequences(&self, settings: &mut Settings) -> Result<()> {
        let hardware = self.layout.machines.hardware;
        if let Some(all) = hardware.gpu_bytes.filter(|_| self.samples() && settings.rollout.max_sequences.is_none()) {
            let row = self.actor_footprint(settings)?.decoding_row;
            let affordable = ((all as f64 * DECODING_SHARE) as u64 / row) as usize / 128 * 128;
            let wanted = engine_config(settings, hardware).limits.sequences;
            settings.rollout.max_sequences = Some(affordable.clamp(128, wanted));
        }
        Ok(())
    }

    /// A GPU's takes most of what is free. The CPU's shares the machine, so it takes what training needs anyway, or
    /// [`CACHE_GB`].
    fn fit_cache(&self, settings: &mut Settings) -> Result<()> {
        let gpu_bytes = self.layout.machines.hardware.gpu_bytes;
        let rollout = &settings.rollout;
        if !self.samples() || gpu_bytes.map_or(rollout.cache_gb, |_| rollout.gpu_memory_utilization).is_some() {
            return Ok(());
        }
        let mut unbounded = settings.clone();
        (unbounded.rollout.cache_gb, unbounded.rollout.gpu_memory_utilization) = (Some(f64::MAX), Some(f64::MAX));
        let [least, _, free] = self.budget(&unbounded)?.cache_choices(MARGIN).map(|bytes| bytes as f64);
        // In steps, so that a little more or less free memory changes nothing.
        let in_steps = |bytes: f64, unit: f64, steps: f64| {
            ((bytes / unit * steps).floor() / steps).max(((least / unit * 1e3).floor() + 1.0) / 1e3)
        };
        if let Some(all) = gpu_bytes.map(|all| all as f64) {
            settings.rollout.gpu_memory_utilization = Some(in_steps(free, all, 20.0).min(1.0));
        } else {
            unbounded.rollout.cache_gb = Some(in_steps(0.0, GB, 10.0));
            let in_training = self.budget(&unbounded)?.cache_choices(MARGIN)[1] as f64;
            let bytes = in_training.max(CACHE_GB * GB).min(free);
            settings.rollout.cache_gb = Some(in_steps(bytes, GB, 10.0));
        }
        Ok(())
    }

    /// The sizes in force, as the settings that would fix them.
    pub fn describe(&self, settings: &Settings) -> Result<String> {
        let mut sizes = Vec::new();
        let critic = self.others.critic.as_ref().map(|_| ("critic", &settings.critic.learning));
        for (name, learning) in [("actor", &settings.actor.learning)].into_iter().chain(critic) {
            sizes.extend(learning.max_tokens.map(|tokens| format!("{name}.max_tokens={tokens}")));
            sizes.push(format!("{name}.recompute={}", learning.recompute == Recompute::Set(true)));
            if learning.hold != Hold::Auto && self.layout.plan.sharded >= Sharded::Gradients {
                sizes.push(format!("{name}.hold={:?}", learning.hold).to_lowercase());
            }
        }
        if self.samples() {
            let hardware = self.layout.machines.hardware;
            let rollout = &settings.rollout;
            let sampler = engine_config(settings, hardware);
            let token = self.actor_footprint(settings)?.cache.token();
            let tokens =
                (sampler.cache_bytes as u64).checked_div(token).map(|tokens| format!(" (up to {tokens} tokens)"));
            let (key, cache) = if hardware.is_gpu() {
                ("gpu_memory_utilization", rollout.gpu_memory_utilization)
            } else {
                ("cache_gb", rollout.cache_gb)
            };
            sizes.push(format!("rollout.max_sequences={}", sampler.limits.sequences));
            sizes.extend(cache.map(|cache| format!("rollout.{key}={cache}{}", tokens.unwrap_or_default())));
        }
        Ok(format!("sizes: {}", sizes.join(" ")))
    }
}

fn halves(largest: usize, smallest: usize) -> impl Iterator<Item = usize> {
    (0..).map(move |times| largest >> times).take_while(move |&tokens| tokens >= smallest)
}
