//! What attention takes of the emulated GPU's memory, against the plan; and what is copied to the host.

use serde_json::{Value, json};

use super::{UNCHECKED, copied, resize, take_trace, with_wide_model};
use crate::agents::serving::Served;
use crate::common::{Sandbox, number};
use crate::{OFFLINE, ONLINE};

/// The measured and the planned peak in bytes, of a step on so many one-token responses to one prompt.
fn peaks(sandbox: &Sandbox, prompt_length: usize, responses: usize, more: &str) -> [f64; 2] {
    let row = |at: usize| json!({"prompt_ids": vec![5; prompt_length], "response_ids": [7 + at, 8], "reward": at % 2});
    sandbox.write_rows("rows.jsonl", (0..responses).map(row));
    let job = format!(
        "{OFFLINE} {UNCHECKED} model.path=wide data.train_files=rows.jsonl data.batch_size={responses} trainer.steps=1 \
         data.max_prompt_length={prompt_length} actor.max_tokens={} --plugin reinforce_plus_plus {more}",
        prompt_length + responses + 1
    );
    let plan: Value = serde_json::from_str(&sandbox.run(&format!("plan --json {job}")).stdout).unwrap();
    std::fs::remove_dir_all(sandbox.path("run")).ok();
    let measured = number(&sandbox.train("run", &job)[0], "perf/max_memory_allocated_gb");
    [measured, number(&plan["memory_gb"], "peak")].map(|gb| 1e9 * gb)
}

/// Both peaks have a fixed part, which on a GPU is mostly the libraries', so only their growth is compared.
#[track_caller]
fn assert_growth_is_planned(small: [f64; 2], large: [f64; 2], most_excess: f64) {
    let [measured, planned] = [0, 1].map(|at| large[at] - small[at]);
    println!("the peak grew by {measured:.0} bytes, and the plan by {planned:.0}");
    assert!(measured <= planned, "the peak grew by {measured} bytes, and the plan by only {planned}");
    assert!(planned < most_excess * measured, "the peak grew by {measured} bytes, and the plan by {planned}");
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
fn the_plan_covers_what_a_longer_pass_takes() {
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
    for (head_size, more) in [(16, ""), (64, "gpu.use_reference=attend_backward")] {
        let sandbox = with_one_layer(4, head_size);
        assert_growth_is_planned(peaks(&sandbox, 64, 2, more), peaks(&sandbox, 320, 2, more), 2.0);
    }
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn top_logprobs_download_only_what_was_asked_for() {
    let sandbox = with_wide_model("qwen2", 1);
    let row_of_logits = 4 * sandbox.weights("wide")["model.embed_tokens.weight"].dims()[0] as u64;
    for (more, most_bytes) in [("", 100), ("gpu.use_reference=top_tokens", 100 + row_of_logits)] {
        let served = Served::start(&sandbox, &format!("model.path=wide model.max_length=64 {UNCHECKED} {more}"));
        take_trace(&sandbox);
        let body = json!({"prompt": [3, 4, 5], "max_tokens": 10, "ignore_eos": true, "logprobs": 5});
        let answer = served.ask("/v1/completions", &body);
        assert_eq!(answer["choices"][0]["logprobs"]["top_logprobs"].as_array().unwrap().len(), 10);
        let for_a_token = copied(&take_trace(&sandbox), "to the host") / 10;
        assert!((5 * 8..most_bytes).contains(&for_a_token), "{more}: {for_a_token} bytes for each token");
    }
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn the_stand_in_for_sampling_downloads_only_the_rows_in_use() {
    let sandbox = with_wide_model("qwen2", 1);
    let row_of_logits = 4 * sandbox.weights("wide")["model.embed_tokens.weight"].dims()[0] as u64;
    let job = format!("{ONLINE} {UNCHECKED} model.path=wide --plugin grpo trainer.steps=1 rollout.ignore_eos=true");
    // A step of 9 rows is padded to 16.
    sandbox.train("run", &format!("{job} data.batch_size=3 gpu.use_reference=sample"));
    let trace = take_trace(&sandbox);
    let sampling = trace.split(|line| line == "push gen" || line == "push reward").nth(1).unwrap();
    let rows = copied(sampling, "to the host") / row_of_logits;
    assert!((7 * 9..8 * 9).contains(&rows), "{rows} rows were downloaded for 7 steps of 9");
}
