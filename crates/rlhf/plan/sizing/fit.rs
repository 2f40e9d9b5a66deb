//! Chooses the sizes that the user has left open: the fastest that the memory plan allows.

use anyhow::Result;
use rlhf_core::Sharded;
use rlhf_model::Footprint;
use rlhf_settings::{Hold, Recompute, Settings};
use rlhf_track::statistics::GB;

use super::{Layout, Sizing};
use crate::plan::options::{CACHE_GB, actor_options, engine_config, fastest_pass};

/// In tokens: the smallest pass that is ever chosen, and the smallest on a GPU that is faster than recomputing.
const SMALLEST_PASS: usize = 256;
const SMALLEST_FAST_GPU_PASS: usize = 4096;
/// The smallest that is worth taking so that gradients can be held.
const SMALLEST_HELD_PASS: usize = 2048;
/// How far the plan may underrate a pass.
const MARGIN: f64 = 0.15;
/// The most of a GPU's memory for the buffers of decoding, which it keeps.
const DECODING_SHARE: f64 = 0.02;

impl Sizing {
    pub fn fit(&self, settings: &mut Settings) -> Result<()> {
        self.fit_below(fastest_pass(self.layout.machines.hardware), settings)
    }

    /// With passes of at most `fastest` tokens. If nothing fits, the fastest sizes are left, for the refusal to judge.
    pub fn fit_below(&self, fastest: usize, settings: &mut Settings) -> Result<()> {
        self.fit_sequences(settings)?;
        let mut candidates = Vec::new();
        for (hold, tokens, recomputes) in self.choices(fastest, settings) {
            let mut candidate = settings.clone();
            for learning in [&mut candidate.actor.learning, &mut candidate.critic.learning] {
                learning.max_tokens.get_or_insert(tokens);
                if learning.recompute == Recompute::Auto {
                    learning.recompute = Recompute::Set(recomputes);
                }
                if learning.hold == Hold::Auto {
                    learning.hold = hold;
                }
            }
            self.fit_cache(&mut candidate)?;
            candidates.push((self.budget(&candidate)?, candidate));
            if candidates[candidates.len() - 1].0.fits_with(MARGIN) {
                break;
            }
        }
        let first_within = |margin| candidates.iter().position(|(budget, _)| budget.fits_with(margin));
        *settings = candidates.swap_remove(first_within(MARGIN).or(first_within(0.0)).unwrap_or(0)).1;
        Ok(())
    }

    /// What is held, the tokens of a pass, and whether it recomputes: the fastest first.
    fn choices(&self, fastest: usize, settings: &Settings) -> Vec<(Hold, usize, bool)> {
        let Layout { machines, plan } = self.layout;
        let sizes = |hold: Hold, moves_state: bool, smallest: usize| {
            // Recomputing keeps the bits and a smaller pass does not, so the CPU tries that first.
            let smallest_fast = match moves_state {
                _ if !machines.hardware.is_gpu() => fastest,
                false => SMALLEST_FAST_GPU_PASS,
                true => 2 * SMALLEST_FAST_GPU_PASS,
            };
            let halves =
                |least: usize| (0..).map(move |times| fastest >> times).take_while(move |&tokens| tokens >= least);
            let kept = halves(smallest_fast).map(move |tokens| (hold, tokens, false));
            kept.chain(halves(smallest).map(move |tokens| (hold, tokens, true)))
        };
        // Within a node, links are fast and memory is better spent on passes.
        if !self.layout.shards_span_nodes() || settings.actor.learning.hold != Hold::Auto {
            return sizes(Hold::Auto, plan.sharded >= Sharded::Gradients, SMALLEST_PASS).collect();
        }
        let (gathers, smallest) = (plan.sharded == Sharded::Parameters, SMALLEST_HELD_PASS.min(fastest));
        let weights = sizes(Hold::Weights, false, smallest).filter(|_| gathers && plan.gather_for_sampling);
        weights
            .chain(sizes(Hold::Gradients, gathers, smallest))
            .chain(sizes(Hold::Nothing, true, SMALLEST_PASS))
            .collect()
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
        let (gpu_bytes, rollout) = (self.layout.machines.hardware.gpu_bytes, &settings.rollout);
        if !self.samples() || gpu_bytes.map_or(rollout.cache_gb, |_| rollout.gpu_memory_utilization).is_some() {
            return Ok(());
        }
        let mut unbounded = settings.clone();
        (unbounded.rollout.cache_gb, unbounded.rollout.gpu_memory_utilization) = (Some(f64::MAX), Some(f64::MAX));
        let [least, _, free] = self.budget(&unbounded)?.cache_choices().map(|bytes| bytes as f64);
        // In steps, so that a little more or less free memory changes nothing.
        let in_steps = |bytes: f64, unit: f64, steps: f64| {
            ((bytes / unit * steps).floor() / steps).max(((least / unit * 1e3).floor() + 1.0) / 1e3)
        };
        if let Some(all) = gpu_bytes.map(|all| all as f64) {
            settings.rollout.gpu_memory_utilization = Some(in_steps(free / (1.0 + MARGIN), all, 20.0).min(1.0));
        } else {
            unbounded.rollout.cache_gb = Some(in_steps(0.0, GB, 10.0));
            let in_training = self.budget(&unbounded)?.cache_choices()[1] as f64;
            let bytes = in_training.max(CACHE_GB * GB).min(free / (1.0 + MARGIN));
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
            let (hardware, rollout) = (self.layout.machines.hardware, &settings.rollout);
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
