//! Asks the parallelism plugins for a plan, and checks that it suits the ranks and the model.

use anyhow::{Result, ensure};
use rlhf_core::{Plan, Sharded};
use rlhf_dist::World;
use rlhf_host::{Instance, Kind, Registry};
use rlhf_model::{Footprint, Hardware, Head, Kernels, ModelConfig, ModelOptions, Training};
use rlhf_settings::DraftSettings;
use rlhf_track::statistics::GB;

use super::plugins::start_all;
use crate::host_memory;
use crate::layout::{Layout, Topology};
use crate::strategies::Strategies;

const TENSOR_PARALLEL: &str = "tensor_parallel";
/// These plan first wherever they are named, since the other strategies depend on how much of the model a rank has.
const MODEL_PARALLEL: [&str; 2] = [TENSOR_PARALLEL, "expert_parallel"];

/// Returns the real ranks' topology. Each rank is taken to have as much memory as the one with the least.
pub fn measure_topology(world: World, kernels: &dyn Kernels, draft: &mut DraftSettings) -> Result<Topology> {
    let own_memory = match (draft.settings.trainer.memory_gb, kernels.gpu()) {
        (Some(gb), _) => (gb * GB) as u64,
        (None, Some(gpu)) => gpu.memory()?.free,
        (None, None) => host_memory::available() / world.placement.local_world_size as u64,
    };
    let memory = world.group.all_gather_object(own_memory)?.into_iter().min().unwrap_or(own_memory);
    let world_size = world.group.size();
    if draft.verl_cluster().is_some_and(|cluster| cluster.world_size != world_size) {
        let reason = "the launcher or --ranks decides how many ranks there are";
        draft.mark_unused(&["verl.nodes", "verl.ranks_per_node"], reason);
    }
    Ok(Topology { world_size, ranks_per_node: world.placement.ranks_per_node, memory, hardware: Hardware::of(kernels) })
}

/// Starts the strategies, and returns them with their plan. verl's tensor parallel size is used only where it works,
/// since verl's scripts are often run here on other ranks than they were written for.
pub fn plan(
    topology: Topology,
    draft: &mut DraftSettings,
    registry: &Registry,
    actor: &ModelConfig,
) -> Result<(Strategies, Layout)> {
    if draft.verl_tensor_parallel_size() > 1 && topology.world_size > 1 {
        let mut attempt = draft.clone();
        match plan_with_verl_tensor_size(topology, &mut attempt, registry, actor) {
            Ok(planned) => {
                *draft = attempt;
                return Ok(planned);
            }
            Err(error) => draft.mark_unused(&["verl.tensor_parallel"], &error.root_cause().to_string()),
        }
    }
    plan_with_named_strategies(topology, draft, registry, actor)
}

fn plan_with_verl_tensor_size(
    topology: Topology,
    draft: &mut DraftSettings,
    registry: &Registry,
    actor: &ModelConfig,
) -> Result<(Strategies, Layout)> {
    let size = draft.verl_tensor_parallel_size();
    let specs = &mut draft.settings.plugins.slot("parallel")?.specs;
    ensure!(specs.iter().all(|spec| spec.name.as_deref() != Some(TENSOR_PARALLEL)), "that plugin is named");
    specs.push(format!("{TENSOR_PARALLEL}:size={size}").parse()?);
    let (strategies, layout) = plan_with_named_strategies(topology, draft, registry, actor)?;
    layout.check_lag(draft.settings.rollout.lag, actor)?;
    Ok((strategies, layout))
}

/// Each strategy in `plugins.parallel` refines the plan of the one before it.
pub fn plan_with_named_strategies(
    topology: Topology,
    draft: &mut DraftSettings,
    registry: &Registry,
    actor: &ModelConfig,
) -> Result<(Strategies, Layout)> {
    let mut strategies = start_all(draft, registry, "parallel")?;
    if topology.world_size > 1 && strategies.first().is_none_or(|first| first.descriptor().name != "ddp") {
        let ddp = registry.find(&"ddp".parse()?, Some(Kind::Parallel))?;
        strategies.insert(0, Instance::create(&ddp, &[])?);
    }

    let footprint = Footprint::on(topology.hardware, actor, &ModelOptions::new(Head::Language, Training::Full))?;
    let mut block_bytes = vec![footprint.block.working; actor.layers];
    block_bytes.push(footprint.outer.working);
    let mut cluster = rlhf_core::Cluster::default();
    cluster.ranks = topology.world_size;
    cluster.ranks_per_node = topology.ranks_per_node;
    cluster.memory_bytes = topology.memory;
    cluster.query_heads = actor.heads.query;
    cluster.key_heads = actor.heads.key;
    cluster.block_bytes = &block_bytes;
    cluster.experts = actor.experts;

    let mut in_planning_order = Vec::from_iter(&mut strategies);
    in_planning_order.sort_by_key(|strategy| !MODEL_PARALLEL.contains(&&*strategy.descriptor().name));
    let mut plan = Plan::default();
    for strategy in in_planning_order {
        plan = strategy.plan(&cluster, plan)?;
    }
    let has_one_shard = plan.shard_ranks == 1 || plan.shard_ranks == plan.tensor_ranks;
    if has_one_shard || plan.sharded == Sharded::Nothing {
        plan.sharded = Sharded::Nothing;
        plan.shard_ranks = 1;
    }

    let layout = Layout { topology, plan };
    check_sizes_agree(layout, actor)?;
    super::checks::check_quantization(&draft.settings, layout)?;
    Ok((Strategies::new(strategies), layout))
}

/// Each strategy has checked its own size. This checks their combination.
fn check_sizes_agree(layout: Layout, actor: &ModelConfig) -> Result<()> {
    let Plan { tensor_ranks, sequence_ranks, expert_ranks, shard_ranks, sharded, .. } = layout.plan;
    let world_size = layout.topology.world_size;
    for (name, size) in [("ulysses", sequence_ranks), ("expert_parallel", expert_ranks)] {
        ensure!(
            world_size.is_multiple_of(tensor_ranks * size),
            "tensor_parallel's size of {tensor_ranks} times {name}'s of {size} is {}, which must divide the \
             {world_size} ranks",
            tensor_ranks * size
        );
    }
    ensure!(
        sharded == Sharded::Nothing || shard_ranks.is_multiple_of(tensor_ranks),
        "fsdp's size of {shard_ranks} ranks must be a multiple of tensor_parallel's of {tensor_ranks}"
    );
    let expert_span = tensor_ranks * expert_ranks;
    ensure!(
        shard_ranks.is_multiple_of(expert_span) || expert_span.is_multiple_of(shard_ranks),
        "fsdp's size of {shard_ranks} ranks must divide, or be a multiple of, the {expert_span} that hold a layer's \
         experts"
    );
    let heads = layout.partition(actor)?.heads.query;
    ensure!(
        sequence_ranks <= heads,
        "ulysses' size of {sequence_ranks} is more than the {heads} heads that tensor_parallel's of {tensor_ranks} \
         leaves a rank"
    );
    Ok(())
}
