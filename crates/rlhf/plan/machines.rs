//! The machines of a job, and the strategies that divide its work among them.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use rlhf_core::{Plan, Sharded, Work};
use rlhf_dist::World;
use rlhf_host::{Instance, Kind, Registry};
use rlhf_model::{Cluster, Config as ModelConfig, Footprint, Hardware, Head, Options, Ranks, Training};
use rlhf_settings::Config;
use rlhf_track::statistics::GB;

use super::device;
use super::plugins::start_all;
use crate::memory::available;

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

/// The plugins of the kind `parallel`, which a [`Cluster`] calls too.
#[derive(Clone)]
pub struct Strategies(Arc<Mutex<Vec<Instance>>>);

impl Strategies {
    pub fn lock(&self) -> MutexGuard<'_, Vec<Instance>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn balance(&self, work: &Work) -> Result<Vec<u32>> {
        self.lock().iter_mut().try_fold(vec![0; work.prompts.len()], |owners, strategy| strategy.balance(work, owners))
    }
}

/// Opens this rank's device, and divides the ranks as the strategies say.
pub fn start_cluster(
    world: World,
    config: &mut Config,
    registry: &Registry,
    actor: &ModelConfig,
) -> Result<(Cluster, Machines, Strategies)> {
    let kernels = device::open(config, world)?;
    let own = match (config.settings.trainer.memory_gb, kernels.gpu()) {
        (Some(gb), _) => (gb * GB) as u64,
        (None, Some(gpu)) => gpu.memory()?.free,
        (None, None) => available() / world.placement.ranks_here as u64,
    };
    let memory = world.all.exchange(own)?.into_iter().min().unwrap_or(own);
    let (ranks, ranks_per_node) = (world.all.size(), world.placement.ranks_per_node);
    let machines = Machines { ranks, ranks_per_node, memory, hardware: Hardware::of(&*kernels) };
    let (strategies, plan) = machines.plan(config, registry, actor)?;
    if config.verl_cluster().is_some_and(|[nodes, each]| nodes * each != ranks) {
        config.set_aside(
            &["verl.nodes", "verl.ranks_per_node"],
            "the launcher or --ranks decides how many ranks there are",
        );
    }
    if ranks == 1 {
        let keys = ["plugins.parallel", "verl.strategy", "verl.fsdp_size", "verl.prefetch", "verl.ulysses"];
        config.set_aside(&keys, "this is one process (see --ranks)");
    }
    let strategies = Strategies(Arc::new(strategies.into()));
    let (ranks, balancers) = (Ranks::new(world.all, plan, kernels.device())?, strategies.clone());
    Ok((Cluster { ranks, kernels, balance: Box::new(move |work| balancers.balance(work)) }, machines, strategies))
}
