//! The machines of a job, and the strategies that divide its work among them.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Result, anyhow, bail, ensure};
use rlhf_core::{Plan, Sharded, Work};
use rlhf_dist::World;
use rlhf_host::{Instance, Kind, Registry};
use rlhf_model::{
    Cluster, Config as ModelConfig, Division, Footprint, Hardware, Head, Kernels, Options, Ranks, Training,
};
use rlhf_settings::Config;
use rlhf_track::statistics::GB;

use super::plugins::start_all;
use crate::memory::available;

/// The strategies that plan first wherever they are named, since the others go by a rank's part of the model.
const SPLITTING: [&str; 2] = ["tensor_parallel", "expert_parallel"];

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
    /// Starts the strategies, and has each refine the plan. verl's key for splitting matrices is only a wish, since its
    /// scripts are run here on other ranks than they were written for.
    pub fn plan(self, config: &mut Config, registry: &Registry, actor: &ModelConfig) -> Result<(Strategies, Plan)> {
        let size = config.verl_tensor_ranks();
        if size > 1 && self.ranks > 1 {
            let mut wished = config.clone();
            let specs = &mut wished.settings.plugins.slot("parallel")?.specs;
            let is_named = specs.iter().any(|spec| spec.name.as_deref() == Some(SPLITTING[0]));
            specs.push(format!("{}:size={size}", SPLITTING[0]).parse()?);
            let outcome = if is_named {
                Err(anyhow!("that plugin is named"))
            } else {
                let lag = wished.settings.rollout.lag;
                let planned = self.plan_as_named(&mut wished, registry, actor);
                planned.and_then(|planned| self.check_lag(planned.1, lag, actor).map(|()| planned))
            };
            match outcome {
                Ok(planned) => {
                    *config = wished;
                    return Ok(planned);
                }
                Err(why) => config.set_aside(&["verl.tensor_parallel"], &format!("{}", why.root_cause())),
            }
        }
        self.plan_as_named(config, registry, actor)
    }

    pub fn plan_as_named(
        self,
        config: &mut Config,
        registry: &Registry,
        actor: &ModelConfig,
    ) -> Result<(Strategies, Plan)> {
        let mut strategies = start_all(config, registry, "parallel")?;
        if self.ranks > 1 && strategies.first().is_none_or(|first| first.descriptor().name != "ddp") {
            strategies.insert(0, Instance::create(&registry.find(&"ddp".parse()?, Some(Kind::Parallel))?, &[])?);
        }
        let footprint = Footprint::on(self.hardware, actor, &Options::new(Head::Language, Training::Full))?;
        let blocks = [vec![footprint.block.working; actor.layers], vec![footprint.outer.working]].concat();
        let mut cluster = rlhf_core::Cluster::default();
        (cluster.ranks, cluster.ranks_per_node, cluster.memory_bytes) = (self.ranks, self.ranks_per_node, self.memory);
        (cluster.query_heads, cluster.key_heads, cluster.block_bytes) = (actor.heads.query, actor.heads.key, &blocks);
        cluster.experts = actor.experts;
        let mut in_turn = Vec::from_iter(&mut strategies);
        in_turn.sort_by_key(|strategy| !SPLITTING.contains(&&*strategy.descriptor().name));
        let mut plan = in_turn.into_iter().try_fold(Plan::default(), |plan, strategy| strategy.plan(&cluster, plan))?;
        if [1, plan.tensor_ranks].contains(&plan.shard_ranks) || plan.sharded == Sharded::Nothing {
            (plan.sharded, plan.shard_ranks) = (Sharded::Nothing, 1);
        }
        self.check(plan, actor)?;
        let is_whole = plan.sharded < Sharded::Parameters && plan.tensor_ranks * plan.expert_ranks == 1;
        ensure!(
            !config.settings.model.int8 || is_whole,
            "model.int8 needs weights that are not sharded or split; leave it out, or use only --plugin ddp"
        );
        Ok((Strategies(Arc::new(strategies.into())), plan))
    }

    /// That the strategies' sizes agree with each other.
    fn check(self, plan: Plan, actor: &ModelConfig) -> Result<()> {
        let Plan { tensor_ranks, sequence_ranks, expert_ranks, shard_ranks, .. } = plan;
        let ranks = self.ranks;
        for (name, size) in [("ulysses", sequence_ranks), ("expert_parallel", expert_ranks)] {
            ensure!(
                ranks.is_multiple_of(tensor_ranks * size),
                "tensor_parallel's size of {tensor_ranks} times {name}'s of {size} is {}, which must divide the \
                 {ranks} ranks",
                tensor_ranks * size
            );
        }
        let is_sharded = plan.sharded != Sharded::Nothing;
        let spread = tensor_ranks * expert_ranks;
        ensure!(
            !is_sharded || shard_ranks.is_multiple_of(tensor_ranks),
            "fsdp's size of {shard_ranks} ranks must be a multiple of tensor_parallel's of {tensor_ranks}"
        );
        ensure!(
            shard_ranks.is_multiple_of(spread) || spread.is_multiple_of(shard_ranks),
            "fsdp's size of {shard_ranks} ranks must divide, or be a multiple of, the {spread} that hold \
             a layer's experts"
        );
        let heads = actor.divided(Division::first(&plan))?.heads.query;
        ensure!(
            sequence_ranks <= heads,
            "ulysses' size of {sequence_ranks} is more than the {heads} heads that tensor_parallel's of \
             {tensor_ranks} leaves a rank"
        );
        Ok(())
    }

    /// Refuses a layout in which the sampler and the trainer would use NCCL from two threads of one process. NCCL needs
    /// every rank to launch its collectives in one order, and can otherwise deadlock.
    pub fn check_lag(self, plan: Plan, lag: usize, actor: &ModelConfig) -> Result<()> {
        let conflict = if lag == 0 || !self.hardware.is_gpu() {
            return Ok(());
        } else if plan.tensor_ranks > 1 {
            "tensor_parallel"
        } else if plan.expert_ranks > 1 && actor.routers > 0 {
            "expert_parallel"
        } else if plan.sharded == Sharded::Parameters && !plan.gather_for_sampling {
            "fsdp while its gather_for_sampling is false, as it is by default for a large model"
        } else {
            return Ok(());
        };
        bail!(
            "on GPUs, rollout.lag={lag} cannot be combined with {conflict}: the sampler and the trainer would use \
             NCCL at the same time, which can deadlock. Set rollout.lag=0, or use only ddp, ulysses and \
             fsdp:gather_for_sampling=true, under which each GPU samples from a whole copy of the model"
        )
    }

    pub fn describe(self, plan: Plan, actor: &ModelConfig) -> String {
        let Plan { tensor_ranks, sequence_ranks, expert_ranks, shard_ranks, .. } = plan;
        let mut parts = vec![format!("ranks: {}, {} to a node", self.ranks, self.ranks_per_node)];
        let groups = if tensor_ranks > 1 { " such groups" } else { "" };
        parts.extend((tensor_ranks > 1).then(|| format!("every {tensor_ranks} split each matrix")));
        let none = if actor.experts == 0 { ", of which the actor has none" } else { "" };
        parts.extend((expert_ranks > 1).then(|| format!("every {expert_ranks}{groups} spread the experts{none}")));
        let shard = |what: &str| Some(format!("every {shard_ranks} shard the {what}"));
        parts.extend(match plan.sharded {
            Sharded::Nothing => (parts.len() == 1).then(|| "each holds the whole of every model".into()),
            Sharded::Optimizer => shard("moments"),
            Sharded::Gradients => shard("gradients and moments"),
            _ => shard("weights, gradients and moments"),
        });
        parts.extend((sequence_ranks > 1).then(|| format!("every {sequence_ranks}{groups} split each pass")));
        parts.extend(plan.bfloat16_gradients.then(|| "gradients travel in bfloat16".into()));
        parts.join("; ")
    }
}

/// The plugins of the kind `parallel`, which a [`Cluster`] calls too.
#[derive(Clone)]
pub struct Strategies(Arc<Mutex<Vec<Instance>>>);

impl Strategies {
    pub fn lock(&self) -> MutexGuard<'_, Vec<Instance>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn cluster(&self, ranks: Ranks, kernels: Arc<dyn Kernels>) -> Cluster {
        let balancers = self.clone();
        Cluster { ranks, kernels, balance: Box::new(move |work| balancers.balance(work)) }
    }

    pub fn balance(&self, work: &Work) -> Result<Vec<u32>> {
        self.lock().iter_mut().try_fold(vec![0; work.prompts.len()], |owners, strategy| strategy.balance(work, owners))
    }
}

/// Divides the ranks as the strategies say.
pub fn start_cluster(
    world: World,
    kernels: Arc<dyn Kernels>,
    config: &mut Config,
    registry: &Registry,
    actor: &ModelConfig,
) -> Result<(Cluster, Machines, Strategies)> {
    let own = match (config.settings.trainer.memory_gb, kernels.gpu()) {
        (Some(gb), _) => (gb * GB) as u64,
        (None, Some(gpu)) => gpu.memory()?.free,
        (None, None) => available() / world.placement.ranks_here as u64,
    };
    let memory = world.all.exchange(own)?.into_iter().min().unwrap_or(own);
    let ranks = world.all.size();
    let ranks_per_node = world.placement.ranks_per_node;
    let machines = Machines { ranks, ranks_per_node, memory, hardware: Hardware::of(&*kernels) };
    let (strategies, plan) = machines.plan(config, registry, actor)?;
    if config.verl_cluster().is_some_and(|[nodes, each]| nodes * each != ranks) {
        config.set_aside(
            &["verl.nodes", "verl.ranks_per_node"],
            "the launcher or --ranks decides how many ranks there are",
        );
    }
    if ranks == 1 {
        let keys = "plugins.parallel verl.strategy verl.fsdp_size verl.prefetch verl.ulysses verl.tensor_parallel";
        config.set_aside(&Vec::from_iter(keys.split(' ')), "this is one process (see --ranks)");
    }
    if plan.sharded < Sharded::Gradients {
        config.set_aside(&["actor.hold", "critic.hold"], "no gradients are sharded (see --plugin fsdp)");
    }
    let cluster = strategies.cluster(Ranks::new(world.all, plan, kernels.device())?, kernels);
    Ok((cluster, machines, strategies))
}
