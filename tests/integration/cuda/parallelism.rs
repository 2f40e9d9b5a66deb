//! Tensor parallelism, expert parallelism and asynchronous rollouts on emulated GPUs.

use serde_json::{Value, json};

use super::decoding::captures;
use super::{
    ON_GPU, bytes_copied, count, dumped_responses, on_four_gpus, relative_update_error, take_trace, with_wide_model,
};
use crate::common::{Sandbox, column};
use crate::distributed::assert_close;
use crate::{ONLINE, without_timing};

#[test]
#[ignore = "needs `scripts/cuda check`, and MPICH"]
fn in_float32_each_layout_samples_and_learns_what_one_gpu_does_and_sends_what_was_planned() {
    let sandbox = on_four_gpus(Sandbox::new().on_emulated_gpu());
    let folder = sandbox.add_family("qwen3_moe");
    let job = format!(
        "{ONLINE} {ON_GPU} precision=float32 model.path={folder} --plugin grpo --plugin low_var_kl trainer.steps=1 \
         rollout.ignore_eos=true checkpoint.at_end=false"
    );
    let outputs = |run: &str| dumped_responses(&sandbox, run, 1);
    sandbox.train("one", &format!("{job} rollout.dump_dir=one/dump"));
    for (index, (ranks, layout)) in [
        (4, "--plugin tensor_parallel:size=4"),
        (4, "--plugin tensor_parallel --plugin fsdp"),
        (2, "--plugin expert_parallel"),
        (4, "--plugin expert_parallel --plugin fsdp"),
    ]
    .into_iter()
    .enumerate()
    {
        let job = format!("{job} --ranks {ranks} {layout} rollout.dump_dir={index}/dump");
        let plan: Value =
            serde_json::from_str(&sandbox.run(&format!("plan --json {job} trainer.memory_gb=8")).stdout).unwrap();
        take_trace(&sandbox);
        sandbox.train(&index.to_string(), &job);
        assert_eq!(outputs(&index.to_string()), outputs("one"), "{layout}");
        assert_close(&sandbox, &index.to_string(), "one", &folder);

        let trace = take_trace(&sandbox);
        let total_sent: f64 = trace.iter().filter_map(|line| line.strip_prefix("sent ")?.parse::<f64>().ok()).sum();
        let sent = total_sent / f64::from(ranks);
        let through_nccl = plan["traffic_gb"].as_object().unwrap().iter().filter(|(name, _)| *name != "batch");
        let planned = 1e9 * through_nccl.map(|(_, gb)| gb.as_f64().unwrap()).sum::<f64>();
        println!("{layout}: {sent} bytes were sent, and {planned:.0} planned");
        assert!((planned / sent - 1.0).abs() < 0.05, "{layout}");
    }
}

#[test]
#[ignore = "needs `scripts/cuda check`, and MPICH"]
fn with_tensor_parallelism_a_decode_step_is_still_one_graph_launch() {
    let sandbox = on_four_gpus(with_wide_model("llama", 2));
    let job = format!(
        "{ONLINE} {ON_GPU} model.path=wide --plugin grpo rollout.ignore_eos=true rollout.recompute_log_probs=true"
    );
    let steps = sandbox.train("run", &format!("{job} --ranks 2 --plugin tensor_parallel"));
    assert!(column(&steps, "training/rollout_log_probs_diff_max").iter().all(|&gap| gap < 0.03));
    // Each of two ranks captures graphs for 8 and 16 rows, and then launches 7 graphs in each of two training steps.
    let trace = take_trace(&sandbox);
    assert_eq!(captures(&trace).len(), 2 * 2);
    assert_eq!(count(&trace, "graph"), 2 * 7 * 2);
}

#[test]
#[ignore = "needs `scripts/cuda check`, and MPICH"]
fn asynchronous_rollouts_resume_exactly_and_learn_what_the_cpu_does() {
    let sandbox = on_four_gpus(with_wide_model("llama", 1));
    let job = format!("{ONLINE} {ON_GPU} model.path=wide --plugin grpo rollout.lag=1 data.batch_size=2");
    for (name, extra) in [("full", ""), ("lora", "model.lora_rank=2"), ("sharded", "--ranks 2 --plugin fsdp")] {
        let whole = sandbox.train(name, &format!("{job} {extra} trainer.steps=3"));
        assert_eq!(column(&whole, "training/staleness"), [0.0, 1.0, 1.0]);
        sandbox.train(&format!("{name}-parts"), &format!("{job} {extra} trainer.steps=1"));
        let parts = sandbox.train(&format!("{name}-parts"), &format!("{job} {extra} trainer.steps=3"));
        assert!(without_timing(&parts) == without_timing(&whole), "{name}");
    }
    let job = format!("{job} trainer.steps=3 precision=float32");
    sandbox.train("gpu", &job);
    sandbox.train("cpu", &format!("{job} device=cpu"));
    assert!(relative_update_error(&sandbox, "gpu/model", "cpu/model", "wide") < 1e-3);
}

#[test]
#[ignore = "needs `scripts/cuda check`, and MPICH"]
fn with_expert_parallelism_a_decode_step_is_one_graph_launch_and_never_synchronizes() {
    let sandbox = on_four_gpus(Sandbox::new().on_emulated_gpu());
    let folder = sandbox.add_family("qwen3_moe");
    let job = format!(
        "{ONLINE} {ON_GPU} model.path={folder} --plugin grpo trainer.steps=1 rollout.ignore_eos=true \
         rollout.recompute_log_probs=true --ranks 2 --plugin expert_parallel"
    );
    let [short, long] = [8, 12].map(|tokens| {
        let steps = sandbox.train(&tokens.to_string(), &format!("{job} data.max_response_length={tokens}"));
        assert!(column(&steps, "training/rollout_log_probs_diff_max")[0] < 0.03, "{steps:?}");
        let trace = take_trace(&sandbox);
        ["graph", "wait", "download", "upload", "allocation"].map(|line| count(&trace, line))
    });
    // Four more tokens on each of two ranks add eight graph launches, and nothing else.
    assert_eq!(std::array::from_fn(|index| long[index] - short[index]), [4 * 2, 0, 0, 0, 0]);
}

/// Responses end at different times and queue for a slot, so one rank prefills while another decodes or has finished.
/// With four ranks, one has no prompt at all.
#[test]
#[ignore = "needs `scripts/cuda check`, and MPICH"]
fn expert_parallel_ranks_with_uneven_work_serve_each_others_tokens() {
    let sandbox = on_four_gpus(Sandbox::new().on_emulated_gpu());
    let folder = sandbox.add_family("gpt_oss");
    sandbox
        .edit_json(&format!("{folder}/config.json"), |config| config["eos_token_id"] = json!(Vec::from_iter(100..140)));
    let job = format!(
        "{ONLINE} {ON_GPU} precision=float32 model.path={folder} --plugin grpo trainer.steps=1 data.batch_size=3 \
         rollout.n=4 data.max_response_length=12"
    );
    sandbox.train("one", &format!("{job} device=cpu rollout.dump_dir=one/dump"));
    for (index, extra) in [
        "--ranks 2 rollout.max_sequences=3",
        "--ranks 2 rollout.max_sequences=3 gpu.use_reference=[dispatch,matmul_groups,combine,activate]",
        "--ranks 2 --plugin fsdp:gather_for_sampling=false",
        "--ranks 4 --plugin expert_parallel:size=4",
    ]
    .into_iter()
    .enumerate()
    {
        let expert_parallel = if extra.contains("expert_parallel") { "" } else { "--plugin expert_parallel" };
        sandbox.train(&index.to_string(), &format!("{job} {expert_parallel} {extra} rollout.dump_dir={index}/dump"));
        assert_eq!(dumped_responses(&sandbox, &index.to_string(), 1), dumped_responses(&sandbox, "one", 1), "{extra}");
    }
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn the_asynchronous_sampler_copies_its_weights_within_the_device_and_has_stream_priority() {
    let sandbox = with_wide_model("llama", 1);
    let weight_bytes: u64 = sandbox.weights("wide").values().map(|weight| 2 * weight.elem_count() as u64).sum();
    let job = format!("{ONLINE} {ON_GPU} model.path=wide --plugin grpo rollout.lag=1 checkpoint.at_end=false");
    let [two, three] = [2, 3].map(|steps| {
        sandbox.train(&steps.to_string(), &format!("{job} trainer.steps={steps}"));
        take_trace(&sandbox)
    });
    let bytes_per_step = |direction: &str| bytes_copied(&three, direction) - bytes_copied(&two, direction);
    assert!(bytes_per_step("within the device") >= weight_bytes);
    assert!(bytes_per_step("to the host") < weight_bytes / 10, "{} of {weight_bytes}", bytes_per_step("to the host"));
    assert!(
        bytes_per_step("to the device") < weight_bytes / 2,
        "{} of {weight_bytes}",
        bytes_per_step("to the device")
    );
    assert!(count(&three, "graph") > 0);
    assert_eq!(count(&three, "high priority"), count(&three, "graph"));
}

#[test]
#[ignore = "needs `scripts/cuda check`, and MPICH"]
fn asynchronous_rollouts_are_rejected_where_the_sampler_would_need_nccl() {
    let sandbox = on_four_gpus(Sandbox::new().on_emulated_gpu());
    let folder = sandbox.add_family("qwen3_moe");
    let job = format!("train {ONLINE} {ON_GPU} model.path={folder} rollout.lag=1 --ranks 2");
    for layout in ["tensor_parallel", "expert_parallel", "fsdp:gather_for_sampling=false"] {
        let name = layout.split(':').next().unwrap();
        sandbox.run_expecting_error(
            &format!("{job} --plugin {layout}"),
            &["rollout.lag=1", name, "deadlock", "rollout.lag=0"],
        );
    }
    // verl's key is only a preference, so it is not an error.
    sandbox.run(&format!("{job} --dry-run actor_rollout_ref.rollout.tensor_model_parallel_size=2"));
}
