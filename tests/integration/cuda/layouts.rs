//! Split matrices, spread experts and sampling ahead, on emulated GPUs.

use serde_json::Value;

use super::decoding::captures;
use super::{UNCHECKED, count, error, take_trace, with_wide_model};
use crate::common::{LAUNCHERS, Sandbox, column, json_lines};
use crate::distributed::assert_close;
use crate::{ONLINE, without_timing};

fn on_four_gpus(sandbox: Sandbox) -> Sandbox {
    let mut sandbox = sandbox.with_launcher(LAUNCHERS[0]);
    sandbox.env.push(("EMULATED_GPUS", "4".into()));
    sandbox
}

#[test]
#[ignore = "needs `scripts/cuda check`, and MPICH"]
fn in_float32_each_layout_samples_and_learns_what_one_gpu_does_and_sends_what_was_planned() {
    let sandbox = on_four_gpus(Sandbox::new().on_emulated_gpu());
    let folder = sandbox.add_family("qwen3_moe");
    let job = format!(
        "{ONLINE} {UNCHECKED} precision=float32 model.path={folder} --plugin grpo --plugin low_var_kl trainer.steps=1 \
         rollout.ignore_eos=true checkpoint.at_end=false"
    );
    let outputs = |run: &str| {
        Vec::from_iter(json_lines(&sandbox.read(&format!("{run}/dump/1.jsonl"))).iter().map(|it| it["output"].clone()))
    };
    sandbox.train("one", &format!("{job} rollout.dump_dir=one/dump"));
    for (at, (ranks, layout)) in [
        (4, "--plugin tensor_parallel:size=4"),
        (4, "--plugin tensor_parallel --plugin fsdp"),
        (2, "--plugin expert_parallel"),
        (4, "--plugin expert_parallel --plugin fsdp"),
    ]
    .into_iter()
    .enumerate()
    {
        let job = format!("{job} --ranks {ranks} {layout} rollout.dump_dir={at}/dump");
        let plan: Value =
            serde_json::from_str(&sandbox.run(&format!("plan --json {job} trainer.memory_gb=8")).stdout).unwrap();
        take_trace(&sandbox);
        sandbox.train(&at.to_string(), &job);
        assert_eq!(outputs(&at.to_string()), outputs("one"), "{layout}");
        assert_close(&sandbox, &at.to_string(), "one", &folder);

        let trace = take_trace(&sandbox);
        let sent = trace.iter().filter_map(|line| line.strip_prefix("sent ")?.parse::<f64>().ok()).sum::<f64>()
            / f64::from(ranks);
        let through_nccl = plan["traffic_gb"].as_object().unwrap().iter().filter(|(name, _)| *name != "batch");
        let planned = 1e9 * through_nccl.map(|(_, gb)| gb.as_f64().unwrap()).sum::<f64>();
        println!("{layout}: {sent} bytes were sent, and {planned:.0} planned");
        assert!((planned / sent - 1.0).abs() < 0.05, "{layout}");
    }
}

#[test]
#[ignore = "needs `scripts/cuda check`, and MPICH"]
fn with_each_matrix_split_a_token_is_still_one_graph() {
    let sandbox = on_four_gpus(with_wide_model("llama", 2));
    let job = format!(
        "{ONLINE} {UNCHECKED} model.path=wide --plugin grpo rollout.ignore_eos=true rollout.recompute_log_probs=true"
    );
    let steps = sandbox.train("run", &format!("{job} --ranks 2 --plugin tensor_parallel"));
    assert!(column(&steps, "training/rollout_log_probs_diff_max").iter().all(|&gap| gap < 0.03));
    // Two ranks record for 8 rows and for 16, and then each launches 7 graphs in each step.
    let trace = take_trace(&sandbox);
    assert_eq!([captures(&trace).len(), count(&trace, "graph")], [2 * 2, 2 * 7 * 2]);
}

#[test]
#[ignore = "needs `scripts/cuda check`, and MPICH"]
fn sampling_ahead_has_a_stream_and_communicators_of_its_own() {
    let sandbox = on_four_gpus(with_wide_model("llama", 1));
    let job = format!("{ONLINE} {UNCHECKED} model.path=wide --plugin grpo rollout.lag=1 data.batch_size=2");
    for (name, more) in [("full", ""), ("lora", "model.lora_rank=2"), ("split", "--ranks 2 --plugin tensor_parallel")] {
        let whole = sandbox.train(name, &format!("{job} {more} trainer.steps=3"));
        assert_eq!(column(&whole, "training/staleness"), [0.0, 1.0, 1.0]);
        sandbox.train(&format!("{name}-parts"), &format!("{job} {more} trainer.steps=1"));
        let parts = sandbox.train(&format!("{name}-parts"), &format!("{job} {more} trainer.steps=3"));
        assert!(without_timing(&parts) == without_timing(&whole), "{name}");
    }
    let job = format!("{job} trainer.steps=3 precision=float32");
    sandbox.train("gpu", &job);
    sandbox.train("cpu", &format!("{job} device=cpu"));
    assert!(error(&sandbox, "gpu/model", "cpu/model", "wide") < 1e-3);
}
