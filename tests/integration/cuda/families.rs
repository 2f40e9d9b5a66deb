//! Sliding-window attention, MLA, MoE and recurrent layers on the emulated GPU, in bfloat16.

use rlhf_kernels::check::operations;
use rlhf_model::{ModelConfig, ModelUse};
use serde_json::json;

use super::decoding::captures;
use super::{ON_GPU, count, launched_kernels, relative_update_error, resize, take_trace};
use crate::common::{Sandbox, column};
use crate::{OFFLINE, ONLINE};

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn a_decode_step_is_one_graph_launch_and_the_sampler_agrees_with_the_trainer() {
    for (family, head_size, kernels) in [
        ("gemma3", Some(256), &["attend_split_256", "attend_256", "key_gradients_256"][..]),
        ("gpt_oss", Some(64), &["attend_split_64", "attend_64", "flash_64", "sink_backward", "matmul_groups_fast"]),
        ("olmo3", Some(64), &["copy_view"]),
        ("deepseek_v3", None, &["attend_split_any", "matmul_groups_any"]),
        ("qwen3_5_moe", None, &["delta_rule_step", "delta_chunks_bf16", "delta_keys_backward_bf16", "sort_pairs"]),
        ("glm4", Some(64), &["copy_view"]),
        ("qwen3_next", None, &["delta_rule_step", "copy_view"]),
        ("lfm2", None, &["convolve_step", "convolve_weight_backward"]),
        ("gemma4", None, &["attend_split_any"]),
        ("nemotron_h", None, &["selective_scan_step", "mamba_outputs_bf16", "mamba_heads_backward_bf16"]),
        ("qwen4_moe", Some(64), &["delta_rule_step", "embed_ngrams", "keep_best_blocks", "sparse_key_gradients_64"]),
    ] {
        let sandbox = Sandbox::new().on_emulated_gpu();
        let folder = sandbox.add_family(family);
        resize(&sandbox, &folder, &head_size.map_or(json!({}), |size| json!({"head_dim": size})));
        let job = format!(
            "{ONLINE} {ON_GPU} model.path={folder} --plugin grpo trainer.steps=1 data.batch_size=2 \
             data.max_response_length=20 rollout.ignore_eos=true rollout.recompute_log_probs=true actor.entropy_coeff=0.1"
        );
        let steps = sandbox.train("run", &job);
        let trace = take_trace(&sandbox);
        let gap = column(&steps, "training/rollout_log_probs_diff_max")[0];
        println!("{family}: the sampler and the trainer differ by at most {gap:.4}");
        // The delta rule's chunked and recurrent forms round differently. A test below compares them.
        assert!(gap < 0.03 || kernels.contains(&"delta_rule_step"), "{family}");
        let launched = launched_kernels(&trace);
        assert!(kernels.iter().all(|kernel| launched.contains(kernel)), "{family} launched {launched:?}");
        assert_eq!(captures(&trace).len(), 1, "{family}");
        assert_eq!(count(captures(&trace)[0], "allocation"), 0, "{family}");
        let first = trace.iter().position(|line| line == "graph").unwrap();
        let last = trace.iter().rposition(|line| line == "graph").unwrap();
        let decoding = &trace[first..=last];
        assert_eq!(
            ["graph", "download", "wait", "allocation"].map(|line| count(decoding, line)),
            [19, 0, 0, 0],
            "{family}"
        );

        // The self-check skips the operations that a model does not list, so the run must never call one of those.
        let used = ModelConfig::read(&sandbox.path(&folder)).unwrap().operations(ModelUse {
            trains: true,
            samples: true,
            is_quantized: false,
        });
        let used = used.unwrap();
        let unused = Vec::from_iter(operations().filter(|operation| !used.contains(operation))).join(",");
        sandbox.train("without", &format!("{job} gpu.use_reference=[{unused}]"));
        assert!(take_trace(&sandbox) == trace, "{family} uses one of {unused}");
    }
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn the_number_of_launches_in_an_update_does_not_depend_on_the_number_of_experts() {
    let calls = [4, 16].map(|experts| {
        let sandbox = Sandbox::new().on_emulated_gpu();
        let folder = sandbox.add_family("gpt_oss");
        resize(&sandbox, &folder, &json!({"num_local_experts": experts, "head_dim": 64}));
        let job = format!("{OFFLINE} {ON_GPU} model.path={folder} --plugin grpo trainer.steps=1 data.batch_size=4");
        sandbox.train("run", &job);
        let trace = take_trace(&sandbox);
        let update = trace.split(|line| line == "push update_actor").nth(1).unwrap();
        let update = update.split(|line| line == "push guard").next().unwrap();
        ["cublas", "kernel matmul_groups_backward_fast", "kernel add_groups", "kernel add_groups_backward"]
            .map(|line| count(update, line))
    });
    assert!(calls[0].iter().all(|&count| count > 0), "{calls:?}");
    assert_eq!(calls[0], calls[1]);
}

/// The second step samples with adapters that are no longer zero.
#[test]
#[ignore = "needs `scripts/cuda check`"]
fn adapters_on_experts_and_the_head_sample_and_learn_as_on_the_cpu() {
    let sandbox = Sandbox::new().on_emulated_gpu();
    for family in ["deepseek_v3", "nemotron_h"] {
        let folder = sandbox.add_family(family);
        let job = format!(
            "{ONLINE} model.path={folder} --plugin grpo data.batch_size=2 model.lora_rank=3 actor.lr=0.1 \
             model.lora_targets=[all-linear,lm_head] rollout.recompute_log_probs=true actor.entropy_coeff=0.1"
        );
        sandbox.train(&format!("{family}-cpu"), &format!("{job} device=cpu"));
        sandbox.train(&format!("{family}-gpu"), &format!("{job} {ON_GPU} precision=float32"));
        let want = sandbox.weights(&format!("{family}-cpu/model"));
        sandbox.assert_same_update(&format!("{family}-gpu/model"), &want, &folder);

        let steps = sandbox.train(&format!("{family}-int8"), &format!("{job} {ON_GPU} model.int8=true"));
        assert!(column(&steps, "actor/grad_norm")[0] > 0.0, "{family}");
        assert!(column(&steps, "training/rollout_log_probs_diff_max")[1] < 0.03, "{family}: {steps:?}");
    }
}

/// The heads have a real model's size. The shared prompt ends inside a chunk, and the responses end before, at and
/// after a chunk's boundary.
#[test]
#[ignore = "needs `scripts/cuda check`"]
fn the_chunked_delta_rule_learns_what_the_cpus_recurrent_form_does() {
    let sandbox = Sandbox::new().on_emulated_gpu();
    let folder = sandbox.add_family("qwen3_5");
    let sizes = json!({
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
    });
    resize(&sandbox, &folder, &sizes);
    let tokens =
        |count: usize, seed: usize| Vec::from_iter((0..count).map(|index| 3 + (index * index + 31 * seed) % 300));
    let row =
        |length: usize| json!({"prompt_ids": tokens(70, 0), "response_ids": tokens(length, length), "reward": length});
    sandbox.write_rows("rows.jsonl", [1, 64, 65, 130].map(row));
    let job = format!(
        "{OFFLINE} model.path={folder} data.train_files=rows.jsonl data.batch_size=4 --plugin grpo trainer.steps=1"
    );

    sandbox.train("cpu", &format!("{job} device=cpu"));
    sandbox.train("float32", &format!("{job} {ON_GPU} precision=float32"));
    sandbox.assert_same_update("float32/model", &sandbox.weights("cpu/model"), &folder);
    sandbox.train("chunks", &format!("{job} {ON_GPU}"));
    sandbox.train("tokens", &format!("{job} device=cpu precision=bfloat16"));
    let [chunks, tokens] =
        ["chunks/model", "tokens/model"].map(|model| relative_update_error(&sandbox, model, "cpu/model", &folder));
    assert!(chunks < 1.1 * tokens, "bfloat16 is off by {chunks} in chunks, and by {tokens} a token at a time");
}

/// One activation that rounds the other way moves a log-probability of this model by 0.03. So in bfloat16 the mismatch
/// is compared with the difference between bfloat16 and float32, not with a fixed tolerance.
#[test]
#[ignore = "needs `scripts/cuda check`"]
fn delta_rule_decoding_agrees_with_the_chunked_form() {
    let sandbox = Sandbox::new().on_emulated_gpu();
    let folder = sandbox.add_family("qwen3_5");
    let sampling = format!("{ONLINE} {ON_GPU} model.path={folder} data.max_response_length=70 rollout.ignore_eos=true");
    let steps = sandbox.train(
        "online",
        &format!("{sampling} --plugin grpo trainer.steps=1 data.batch_size=2 rollout.recompute_log_probs=true precision=float32"),
    );
    assert!(column(&steps, "training/rollout_log_probs_diff_max")[0] < 1e-4, "{steps:?}");

    sandbox.run(&format!("rollout {sampling} data.train_max_samples=2 --out sampled.parquet"));
    let job = format!("{OFFLINE} {ON_GPU} model.path={folder} data.train_files=sampled.parquet --plugin grpo");
    let [bfloat16, float32] = ["bfloat16", "float32"].map(|precision| {
        let steps = sandbox.train(precision, &format!("{job} data.batch_size=6 trainer.steps=1 precision={precision}"));
        column(&steps, "rollout_corr/rollout_is_std")[0]
    });
    assert!(bfloat16 < float32 / 4.0, "the ratios vary by {bfloat16} in bfloat16, and by {float32} in float32");
}
