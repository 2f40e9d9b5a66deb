//! Attention's memory on the emulated GPU, compared with the plan, and the bytes that are copied to the host.

use serde_json::{Value, json};

use super::{ON_GPU, bytes_copied, resize, take_trace, with_wide_model};
use crate::agents::serving::RlhfServer;
use crate::common::{Sandbox, number};
use crate::{OFFLINE, ONLINE};

/// The peak GPU memory of a step, in bytes.
struct PeakMemory {
    measured: f64,
    planned: f64,
}

/// Plans and runs one step on this many very short responses to one prompt.
fn peaks(sandbox: &Sandbox, prompt_length: usize, responses: usize, extra: &str) -> PeakMemory {
    let row = |index: usize| {
        json!({
            "prompt_ids": vec![5; prompt_length],
            "response_ids": [7 + index, 8],
            "reward": index % 2,
        })
    };
    sandbox.write_rows("rows.jsonl", (0..responses).map(row));
    let job = format!(
        "{OFFLINE} {ON_GPU} model.path=wide data.train_files=rows.jsonl data.batch_size={responses} trainer.steps=1 \
         data.max_prompt_length={prompt_length} actor.max_tokens={} --plugin reinforce_plus_plus {extra}",
        prompt_length + responses + 1
    );
    let plan: Value = serde_json::from_str(&sandbox.run(&format!("plan --json {job}")).stdout).unwrap();
    std::fs::remove_dir_all(sandbox.path("run")).ok();
    let measured = number(&sandbox.train("run", &job)[0], "perf/max_memory_allocated_gb");
    PeakMemory { measured: 1e9 * measured, planned: 1e9 * number(&plan["memory_gb"], "peak") }
}

/// Both peaks have a fixed part, which on a GPU is mostly the libraries' workspace, so only their growth is compared.
/// The plan must cover the measured growth, and exceed it by a factor of less than `max_ratio`.
#[track_caller]
fn assert_growth_is_planned(small: PeakMemory, large: PeakMemory, max_ratio: f64) {
    let measured = large.measured - small.measured;
    let planned = large.planned - small.planned;
    println!("the peak grew by {measured:.0} bytes, and the plan by {planned:.0}");
    assert!(measured <= planned, "the peak grew by {measured} bytes, and the plan by only {planned}");
    assert!(planned < max_ratio * measured, "the peak grew by {measured} bytes, and the plan by {planned}");
}

fn with_one_layer(heads: usize, head_size: usize) -> Sandbox {
    let sandbox = with_wide_model("llama", 1);
    let sizes = json!({
        "max_position_embeddings": 2048,
        "num_attention_heads": heads,
        "num_key_value_heads": 1,
        "head_dim": head_size,
    });
    resize(&sandbox, "wide", &sizes);
    sandbox
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn the_plan_covers_a_longer_sequence() {
    let sandbox = with_one_layer(1, 64);
    assert_growth_is_planned(peaks(&sandbox, 256, 2, ""), peaks(&sandbox, 512, 2, ""), 10.0);
}

/// A copy of the prompt's keys and values for each response would take 20 MB.
#[test]
#[ignore = "needs `scripts/cuda check`"]
fn the_plan_covers_a_long_prompt_with_many_short_responses() {
    let sandbox = with_one_layer(1, 64);
    assert_growth_is_planned(peaks(&sandbox, 256, 2, ""), peaks(&sandbox, 400, 200, ""), 10.0);
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn the_plan_covers_the_scores_of_the_reference_attention() {
    for (head_size, extra) in [(16, ""), (64, "gpu.use_reference=attend_backward")] {
        let sandbox = with_one_layer(4, head_size);
        assert_growth_is_planned(peaks(&sandbox, 64, 2, extra), peaks(&sandbox, 320, 2, extra), 2.0);
    }
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn top_logprobs_download_only_what_was_asked_for() {
    let sandbox = with_wide_model("qwen2", 1);
    let row_of_logits = 4 * sandbox.weights("wide")["model.embed_tokens.weight"].dims()[0] as u64;
    for (extra, max_bytes) in [("", 100), ("gpu.use_reference=top_tokens", 100 + row_of_logits)] {
        let server = RlhfServer::start(&sandbox, &format!("model.path=wide model.max_length=64 {ON_GPU} {extra}"));
        take_trace(&sandbox);
        let body = json!({"prompt": [3, 4, 5], "max_tokens": 10, "ignore_eos": true, "logprobs": 5});
        let answer = server.post_json("/v1/completions", &body);
        assert_eq!(answer["choices"][0]["logprobs"]["top_logprobs"].as_array().unwrap().len(), 10);
        let bytes_per_token = bytes_copied(&take_trace(&sandbox), "to the host") / 10;
        assert!((5 * 8..max_bytes).contains(&bytes_per_token), "{extra}: {bytes_per_token} bytes for each token");
    }
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn the_reference_sampling_kernel_downloads_only_the_rows_in_use() {
    let sandbox = with_wide_model("qwen2", 1);
    let row_of_logits = 4 * sandbox.weights("wide")["model.embed_tokens.weight"].dims()[0] as u64;
    let job = format!("{ONLINE} {ON_GPU} model.path=wide --plugin grpo trainer.steps=1 rollout.ignore_eos=true");
    // A decode batch of 9 rows is padded to 16.
    sandbox.train("run", &format!("{job} data.batch_size=3 gpu.use_reference=sample"));
    let trace = take_trace(&sandbox);
    let sampling = trace.split(|line| line == "push gen" || line == "push reward").nth(1).unwrap();
    let rows = bytes_copied(sampling, "to the host") / row_of_logits;
    assert!((7 * 9..8 * 9).contains(&rows), "{rows} rows were downloaded for 7 steps of 9");
}
