//! Estimates a job's peak memory before any weights are loaded, and refuses one that cannot fit.

use anyhow::{Result, bail, ensure};
use rlhf_model::{Config as ModelConfig, Footprint, Head, Options, Training};
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use crate::policy::Responder;
use crate::rewards::Rewards;
use crate::settings::Settings;

pub const GB: f64 = 1e9;
/// The program, its tokenizer and the kernels' working space.
const OVERHEAD: u64 = 200_000_000;

/// The fewest tokens in a pass at which the products run at full speed.
pub fn default_token_budget() -> usize {
    (256 * rayon::current_num_threads()).clamp(1024, 4096)
}

/// In bytes.
pub struct Budget {
    limit: u64,
    /// Of what is trained: the weights, two moments, and with rollback a snapshot.
    weight_copies: u64,
    /// Weights and moments, which are held throughout.
    resident: u64,
    /// The most that any one phase adds: gradients and activations, or the KV cache.
    transient: u64,
}

impl Budget {
    pub fn new(settings: &Settings, rewards: &Rewards) -> Self {
        Self {
            limit: settings.trainer.memory_gb.map_or_else(available, |gb| (gb * GB) as u64),
            resident: OVERHEAD + rewards.learned().map_or(0, |learned| learned.config.bytes()),
            weight_copies: 3 + u64::from(settings.guard.rollback),
            transient: 0,
        }
    }

    /// `shared` says that its frozen weights are another model's. `tokens` are the most in a pass.
    pub fn add_model(&mut self, config: &ModelConfig, options: &Options, shared: bool, tokens: usize) -> Result<()> {
        // A pass with no backward keeps no more than one that recomputes.
        let recompute = options.recompute || options.training == Training::Frozen;
        let footprint = Footprint::of(config, &Options { recompute, ..options.clone() })?;
        self.resident += self.weight_copies * footprint.trainable + if shared { 0 } else { footprint.frozen };
        self.transient = self.transient.max(footprint.trainable + footprint.pass(tokens));
        Ok(())
    }

    /// For answering `at_once` prompts in one call.
    pub fn add_sampling(
        &mut self,
        config: &ModelConfig,
        responder: &Responder,
        longest_prompt: usize,
        at_once: usize,
    ) -> Result<()> {
        let sampler = &responder.config;
        let footprint =
            Footprint::of(config, &Options { recompute: true, ..Options::new(Head::Language, Training::Frozen) })?;
        let one = sampler.tokens_for_one(longest_prompt) as u64 * footprint.cached_token;
        ensure!(
            one <= sampler.cache_bytes as u64,
            "the longest response needs more KV cache than rollout.cache_gb allows; set rollout.cache_gb={:.3} or more",
            (one as f64 / GB * 1e3).ceil() / 1e3
        );
        let sequences = (at_once * responder.n).min(sampler.limits.sequences);
        let cache = one.saturating_mul(sequences as u64).min(sampler.cache_bytes as u64);
        let tokens = (longest_prompt * at_once).min(sampler.limits.tokens).max(longest_prompt);
        self.transient = self.transient.max(cache + footprint.pass(tokens));
        Ok(())
    }

    pub fn peak(&self) -> u64 {
        self.resident + self.transient
    }

    /// `remedies` is given the limit, and gives the settings under which the job would fit in it.
    pub fn check(&self, remedies: impl FnOnce(u64) -> Result<Vec<String>>) -> Result<()> {
        if self.peak() <= self.limit {
            return Ok(());
        }
        let remedies = remedies(self.limit)?;
        let advice = if remedies.is_empty() {
            "Use a smaller model, shorter responses or a lower rollout.cache_gb.".to_owned()
        } else {
            format!("It would fit with any of these:\n  {}", remedies.join("\n  "))
        };
        bail!(
            "this job needs about {:.1} GB of memory, and {:.1} GB is available (trainer.memory_gb sets that figure).\n{advice}",
            self.peak() as f64 / GB,
            self.limit as f64 / GB
        )
    }
}

/// This process's resident memory in bytes, if the system says. Freed memory is kept, so this is also about its peak.
pub fn resident() -> Option<u64> {
    let (mut system, id) = (System::new().ok()?, sysinfo::get_current_pid().ok()?);
    system.refresh_processes_specifics(
        ProcessesToUpdate::Some(&[id]),
        false,
        ProcessRefreshKind::nothing().with_memory(),
    );
    Some(system.process(id)?.memory())
}

fn available() -> u64 {
    let Ok(mut system) = System::new() else { return u64::MAX };
    system.refresh_memory();
    let container = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory);
    // 0 means that the system does not say.
    Some(system.available_memory()).filter(|&bytes| bytes > 0).unwrap_or(u64::MAX).min(container)
}
