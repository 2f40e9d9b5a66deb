//! The ranks of a job: the plan that its strategies give, and who takes which sequences.
//!
//! Every rank holds the whole batch and runs the same step. Only the work on models and rewards is shared out, and its
//! results are exchanged, so advantages, guards and metrics see everything and come out the same on all.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use rlhf_core::{Plan, Sharded, Work};
use rlhf_dist::{Group, placement, world};
use rlhf_host::{Instance, Kind, Registry};
use rlhf_model::{Config as ModelConfig, Footprint, Hardware, Head, Kernels, Options, Ranks, Training};
use rlhf_settings::Config;
use rlhf_track::Metrics;
use rlhf_track::statistics::GB;

use crate::device;
use crate::memory::available;
use crate::plugins::start_all;
use crate::trajectory::numbered;

/// Real ones, or those that `rlhf plan` is told of.
#[derive(Clone, Copy)]
pub struct Machines {
    pub ranks: usize,
    pub ranks_per_node: usize,
    /// For each rank, in bytes: its GPU's, if it has one.
    pub memory: u64,
    pub hardware: Hardware,
}

impl Machines {
    /// Starts the strategies, and has each refine the plan.
    pub fn plan(self, config: &mut Config, registry: &Registry, actor: &ModelConfig) -> Result<(Vec<Instance>, Plan)> {
        let mut strategies = start_all(config, registry, "parallel")?;
        if self.ranks > 1 && strategies.first().is_none_or(|first| first.descriptor().name != "ddp") {
            strategies.insert(0, Instance::create(&registry.find(&"ddp".parse()?, Some(Kind::Parallel))?, &[])?);
        }
        let footprint = Footprint::on(self.hardware, actor, &Options::new(Head::Language, Training::Full))?;
        let blocks = [vec![footprint.block.working; actor.layers], vec![footprint.outer.working]].concat();
        let mut cluster = rlhf_core::Cluster::default();
        (cluster.ranks, cluster.ranks_per_node, cluster.memory_bytes) = (self.ranks, self.ranks_per_node, self.memory);
        (cluster.query_heads, cluster.key_heads, cluster.block_bytes) = (actor.heads.query, actor.heads.key, &blocks);
        let mut plan =
            strategies.iter_mut().try_fold(Plan::default(), |plan, strategy| strategy.plan(&cluster, plan))?;
        if plan.shard_ranks == 1 || plan.sharded == Sharded::Nothing {
            (plan.sharded, plan.shard_ranks) = (Sharded::Nothing, 1);
        }
        Ok((strategies, plan))
    }

    pub fn describe(self, plan: Plan) -> String {
        let holding = match plan.sharded {
            Sharded::Nothing => "each holds the whole of every model".into(),
            what => format!(
                "every {} shard the {}",
                plan.shard_ranks,
                match what {
                    Sharded::Optimizer => "moments",
                    Sharded::Gradients => "gradients and moments",
                    _ => "weights, gradients and moments",
                }
            ),
        };
        let sequences =
            Some(plan.sequence_ranks).filter(|&size| size > 1).map(|size| format!("; every {size} split each pass"));
        format!("ranks: {}, {} to a node; {holding}{}", self.ranks, self.ranks_per_node, sequences.unwrap_or_default())
    }
}

pub struct Cluster {
    pub machines: Machines,
    pub ranks: Ranks,
    pub kernels: Arc<dyn Kernels>,
    strategies: Mutex<Vec<Instance>>,
}

impl Cluster {
    pub fn start(config: &mut Config, registry: &Registry, actor: &ModelConfig) -> Result<Self> {
        let kernels = device::open(config)?;
        let own = match (config.settings.trainer.memory_gb, kernels.gpu()) {
            (Some(gb), _) => (gb * GB) as u64,
            (None, Some(gpu)) => gpu.memory()?.free,
            (None, None) => available() / placement().ranks_here as u64,
        };
        let memory = world().exchange(own)?.into_iter().min().unwrap_or(own);
        let machines = Machines {
            ranks: world().size(),
            ranks_per_node: placement().ranks_per_node,
            memory,
            hardware: Hardware::of(&*kernels),
        };
        let (strategies, plan) = machines.plan(config, registry, actor)?;
        if config.verl_cluster().is_some_and(|[nodes, each]| nodes * each != machines.ranks) {
            config.set_aside(
                &["verl.nodes", "verl.ranks_per_node"],
                "the launcher or --ranks decides how many ranks there are",
            );
        }
        if machines.ranks == 1 {
            let keys = ["plugins.parallel", "verl.strategy", "verl.fsdp_size", "verl.prefetch", "verl.ulysses"];
            config.set_aside(&keys, "this is one process (see --ranks)");
        }
        Ok(Self {
            machines,
            ranks: Ranks::new(world(), plan, kernels.device())?,
            kernels,
            strategies: strategies.into(),
        })
    }

    /// The options for a model on these ranks and their devices.
    pub fn place<'a>(&self, options: Options<'a>) -> Options<'a> {
        Options { ranks: self.ranks, kernels: self.kernels.clone(), ..options }
    }

    pub fn strategies(&self) -> MutexGuard<'_, Vec<Instance>> {
        self.strategies.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Which of these prompts and response lengths are this rank's. The ranks of `worker` get the same ones.
    pub fn own(&self, sequences: &[(&[u32], usize)], worker: Group, token_budget: usize) -> Result<Vec<usize>> {
        let mut owners = vec![0; sequences.len()];
        if self.machines.ranks > worker.size() && !sequences.is_empty() {
            let prompts = numbered(sequences.iter().map(|(prompt, _)| prompt));
            let (prompt_lengths, response_lengths): (Vec<_>, Vec<_>) =
                sequences.iter().map(|(prompt, length)| (prompt.len(), *length)).unzip();
            let mut work = Work::default();
            (work.workers, work.token_budget) = (self.machines.ranks / worker.size(), token_budget);
            (work.prompts, work.prompt_lengths, work.response_lengths) = (&prompts, &prompt_lengths, &response_lengths);
            // One rank's answer serves all, so that no strategy can have a sequence trained twice or never.
            owners = world().lead(|| {
                self.strategies().iter_mut().try_fold(owners, |owners, strategy| strategy.balance(&work, owners))
            })?;
        }
        Ok((0..sequences.len()).filter(|&at| owners[at] as usize == world().rank() / worker.size()).collect())
    }

    /// What every worker found. A worker's ranks all found the same, so the first speaks for it.
    pub fn pool<T: serde::Serialize + serde::de::DeserializeOwned>(&self, mut own: Vec<T>) -> Result<Vec<T>> {
        own.retain(|_| self.ranks.sequence.is_leader());
        Ok(world().exchange(own)?.into_iter().flatten().collect())
    }

    /// The sum of every worker's shares of some metrics.
    pub fn sum(&self, own: Metrics) -> Result<Metrics> {
        let mut sums = Metrics::default();
        self.pool(vec![own])?.iter().flat_map(Metrics::iter).for_each(|(name, share)| sums.add(name, share));
        Ok(sums)
    }
}
