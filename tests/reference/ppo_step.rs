//! One whole PPO update, run by the real binary from verl's command line, and compared with verl's metrics and weights.

use crate::common::{LAUNCHERS, Sandbox, number, tensors};
use crate::{Tolerance, cases, reference};

fn check(folder: &str, extra: &str) {
    check_in(&Sandbox::with_reference(&reference("")), folder, extra);
}

/// Runs the update with some extra settings, and compares it with the expected results in `folder`.
fn check_in(sandbox: &Sandbox, folder: &str, extra: &str) {
    let metrics = sandbox.train("run", &format!("{} {extra}", sandbox.read("ppo_step/overrides.txt")));
    assert_eq!(metrics.len(), 1);
    let case = cases(&format!("{folder}/expected.json"), |_| true).remove(0);
    for (name, want) in case.expected["metrics"].as_object().unwrap() {
        let tolerance = Tolerance { absolute: 1e-4, relative: 1e-3 };
        tolerance.check(&format!("{name} with `{extra}`"), [number(&metrics[0], name)], want);
    }
    let weights = |path: &str| tensors(&reference(&format!("{path}_after.safetensors")));
    sandbox.assert_same_update("run/model", &weights(&format!("{folder}/actor")), "models/llama");
    sandbox.assert_same_update("run/critic", &weights("ppo_step/critic"), "models/llama_critic");
}

#[test]
fn at_any_micro_batch_size() {
    check("ppo_step", "");
    for size in [1, 2, 3, 8] {
        let key = "ppo_micro_batch_size_per_gpu";
        check("ppo_step", &format!("actor_rollout_ref.actor.{key}={size} critic.{key}={size}"));
    }
}

#[test]
fn at_any_token_budget() {
    for tokens in [1, 50, 90] {
        check("ppo_step", &format!("actor_rollout_ref.actor.use_dynamic_bsz=true actor.max_tokens={tokens}"));
    }
}

#[test]
fn with_activation_checkpointing_or_without_shared_prefixes() {
    check("ppo_step", "actor_rollout_ref.model.enable_gradient_checkpointing=true");
    check("ppo_step", "model.share_prefixes=false");
}

#[test]
fn with_a_separate_reference() {
    check("ppo_step/separate_ref", "+actor_rollout_ref.ref.model.path=ppo_step/separate_ref/ref_model");
}

#[test]
#[ignore = "needs MPICH and Open MPI"]
fn on_several_ranks_under_each_strategy() {
    let data_parallel =
        ["ddp", "fsdp"].into_iter().flat_map(|name| (2..=4).map(move |ranks| format!("{ranks} --plugin {name}")));
    for strategy in data_parallel.chain(["2 --plugin ulysses".into(), "4 --plugin fsdp --plugin ulysses".into()]) {
        for launcher in LAUNCHERS {
            check_in(
                &Sandbox::with_reference(&reference("")).with_launcher(launcher),
                "ppo_step",
                &format!("--ranks {strategy}"),
            );
        }
    }
}

#[test]
#[ignore = "needs MPICH and Open MPI"]
fn under_tensor_parallelism() {
    let layouts = [
        "2 --plugin tensor_parallel",
        "4 --plugin tensor_parallel:size=4",
        "4 --plugin fsdp --plugin tensor_parallel actor.recompute=true actor.micro_batch_size=1",
        "8 --plugin tensor_parallel:size=4 --plugin fsdp",
        "4 --plugin tensor_parallel --plugin ulysses",
        "4 --plugin expert_parallel --plugin fsdp actor.hold=weights actor.micro_batch_size=1",
    ];
    for (layout, launcher) in layouts.into_iter().zip(LAUNCHERS.into_iter().cycle()) {
        check_in(
            &Sandbox::with_reference(&reference("")).with_launcher(launcher),
            "ppo_step",
            &format!("--ranks {layout}"),
        );
    }
}

const ON_GPU: &str = "device=cuda precision=float32 gpu.self_check=off";

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn cuda_in_float32_with_activation_checkpointing_or_offloading() {
    let offload = "actor.param_offload=true actor.optimizer_offload=true critic.optimizer_offload=true \
        reference.param_offload=true";
    for extra in ["", "actor.recompute=true actor.micro_batch_size=3", offload] {
        check_in(&Sandbox::with_reference(&reference("")).on_emulated_gpu(), "ppo_step", &format!("{ON_GPU} {extra}"));
    }
}

#[test]
#[ignore = "needs `scripts/cuda check`, and MPICH"]
fn slow_cuda_on_several_ranks_through_nccl() {
    for (strategy, collective) in [
        ("2", "all_reduce"),
        ("3 --plugin fsdp:prefetch=true", "all_gather"),
        ("2 --plugin fsdp:shard=optimizer actor.param_offload=true", "reduce_scatter"),
        ("4 --plugin fsdp:size=2 --plugin ulysses critic.param_offload=true", "all_to_all"),
        ("2 --plugin tensor_parallel", "all_reduce"),
        ("8 --plugin tensor_parallel:size=4 --plugin fsdp", "reduce_scatter"),
        ("4 --plugin tensor_parallel:size=4", "all_reduce"),
        ("4 --plugin tensor_parallel --plugin fsdp:prefetch=true actor.micro_batch_size=2", "all_gather"),
    ] {
        let mut sandbox = Sandbox::with_reference(&reference("")).on_emulated_gpu().with_launcher(LAUNCHERS[0]);
        sandbox.env.push(("EMULATED_GPUS", "8".into()));
        check_in(&sandbox, "ppo_step", &format!("{ON_GPU} --ranks {strategy}"));
        assert!(sandbox.read("trace").contains(&format!("nccl {collective}")), "{strategy}");
    }
}
