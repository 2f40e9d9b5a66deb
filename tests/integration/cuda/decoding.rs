//! Decoding on the emulated GPU: the launches and copies that a token costs, and that neither CUDA graphs nor reference
//! kernels change the results.

use serde_json::json;

use super::{ON_GPU, count, dumped_responses, resize, take_trace, with_wide_model};
use crate::agents::serving::RlhfServer;
use crate::common::{Sandbox, column, repository};
use crate::{OFFLINE, ONLINE, VAL, without_timing};

fn is_launch(line: &&String) -> bool {
    ["kernel ", "candle ", "cublas"].iter().any(|start| line.starts_with(start))
}

/// Returns the trace's lines within each CUDA graph capture.
pub fn captures(trace: &[String]) -> Vec<&[String]> {
    let begun = trace.split(|line| line == "capture").skip(1);
    begun.filter_map(|rest| rest.split(|line| line == "captured").next()).collect()
}

/// Returns a job in which some responses end early, others wait for a slot in the batch, and all cross a page of the KV
/// cache.
fn ragged_job(sandbox: &Sandbox) -> String {
    sandbox.edit_json("wide/config.json", |config| config["eos_token_id"] = json!((100..112).collect::<Vec<_>>()));
    format!(
        "{ONLINE} {ON_GPU} model.path=wide --plugin grpo data.max_response_length=40 rollout.max_sequences=10 \
         rollout.recompute_log_probs=true rollout.temperature=0.6 rollout.top_p=0.9"
    )
}

/// `scripts/cuda check` shows the table that this test prints.
#[test]
#[ignore = "needs `scripts/cuda check`"]
fn a_decode_step_stays_within_its_budget_of_launches_allocations_and_copies() {
    let run = |layers: usize, tokens: usize| {
        let sandbox = with_wide_model("qwen2", layers);
        let job = format!("{ONLINE} {ON_GPU} {VAL} data.val_max_samples=4 val.every=1 model.path=wide --plugin grpo");
        sandbox.train("run", &format!("{job} rollout.ignore_eos=true data.max_response_length={tokens}"));
        take_trace(&sandbox)
    };
    let base = run(2, 8);
    let deeper = run(3, 8);
    let longer = run(2, 12);
    let launches = |trace: &[String]| captures(trace)[0].iter().filter(is_launch).count();
    let second_step = |trace: &[String]| trace[trace.iter().rposition(|line| line == "push gen").unwrap()..].to_vec();
    let per_token = |kinds: &[&str]| {
        let [few, many] = [&base, &longer].map(|trace| {
            let sampling = second_step(trace).into_iter().take_while(|line| line != "push reward");
            sampling.filter(|line| kinds.contains(&line.as_str())).count()
        });
        (many - few).div_ceil(4)
    };
    let counts = [
        ("launches for a layer, in decoding", launches(&deeper) - launches(&base), 10),
        (
            "allocations inside a decoding graph",
            captures(&deeper).iter().map(|graph| count(graph, "allocation")).sum(),
            0,
        ),
        ("allocations for a token, outside it", per_token(&["allocation"]), 0),
        ("graphs captured in a second step of the same sizes", count(&second_step(&base), "capture"), 0),
        ("graphs launched for a token", per_token(&["graph"]), 1),
        ("uploads for a token", per_token(&["upload", "upload pinned"]), 1),
        ("downloads for a token that the next one waits for", per_token(&["download", "wait"]), 0),
    ];
    println!("For a Qwen2 model:");
    for (what, found, limit) in counts.iter() {
        println!("  {what:<52}{found:>3} (at most {limit})");
    }
    for (what, found, limit) in &counts {
        assert!(found <= limit, "{what}: {found}");
    }
    assert_eq!(per_token(&["wait with work behind"]), 1);
    assert_eq!(per_token(&["graph"]), 1);
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn cuda_graphs_equal_eager_decoding_and_the_sampler_agrees_with_the_trainer() {
    for (family, extra) in [
        ("qwen2", ""),
        ("gpt2", "rollout.top_p=1"),
        ("qwen3", "rollout.top_p=1 model.lora_rank=4 model.lora_targets=[v_proj]"),
    ] {
        let sandbox = with_wide_model(family, 2);
        let job = format!("{} {extra}", ragged_job(&sandbox));
        let with_graphs = sandbox.train("replayed", &job);
        assert!(count(&take_trace(&sandbox), "graph") > 40);
        let eager = sandbox.train("eager", &format!("{job} actor_rollout_ref.rollout.enforce_eager=true"));
        assert_eq!(count(&take_trace(&sandbox), "graph"), 0);
        assert_eq!(without_timing(&with_graphs), without_timing(&eager));
        assert!(sandbox.has_same_weights("replayed/model", "eager/model"));
        assert!(
            column(&with_graphs, "training/rollout_log_probs_diff_max")
                .iter()
                .all(|&max_difference| max_difference < 0.03),
            "{with_graphs:?}"
        );
    }
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn long_responses_are_split_and_preempted_and_still_agree_with_the_trainer() {
    let sandbox = with_wide_model("qwen2", 1);
    sandbox.edit_json("wide/config.json", |config| config["eos_token_id"] = 100.into());
    let job = format!(
        "{ONLINE} {ON_GPU} model.path=wide --plugin grpo trainer.steps=1 data.batch_size=2 rollout.n=2 \
         data.max_response_length=220 rollout.recompute_log_probs=true rollout.gpu_memory_utilization=3e-5"
    );
    let steps = sandbox.train("run", &job);
    let max_difference = column(&steps, "training/rollout_log_probs_diff_max")[0];
    let preemptions = column(&steps, "perf/sampling/preemptions")[0];
    let max_length = column(&steps, "response_length/max")[0];
    assert!(max_difference < 0.03, "{steps:?}");
    assert!(preemptions > 0.0, "{steps:?}");
    assert!(max_length > 128.0, "{steps:?}");
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn replacing_one_kernel_with_its_reference_leaves_the_others_in_the_graph() {
    let mut sandbox = with_wide_model("qwen2", 2);
    let job = format!("{} trainer.steps=1 data.max_response_length=10", ragged_job(&sandbox));
    let want = column(&sandbox.train("sound", &job), "critic/score/mean");
    let kernels_in_graphs = |trace: &[String]| {
        let mut names: Vec<String> = captures(trace).concat().iter().filter(is_launch).cloned().collect();
        names.sort();
        names.dedup();
        names
    };
    let all = kernels_in_graphs(&take_trace(&sandbox));
    for (operation, kernels) in [
        ("embed", &["embed"][..]),
        ("cache_qkv", &["cache_qkv"]),
        ("attend_paged", &["attend_split_64", "join_splits"]),
        ("sample", &["sample"]),
        ("adamw", &["adamw"]),
    ] {
        sandbox.env.push(("EMULATED_FAULT", kernels[0].into()));
        let steps = sandbox.train(operation, &format!("{job} gpu.use_reference={operation}"));
        let is_not_replaced = |line: &&String| kernels.iter().all(|kernel| **line != format!("kernel {kernel}"));
        let trace = take_trace(&sandbox);
        assert!(trace.iter().all(|line| is_not_replaced(&line)), "{operation}");
        assert!(count(&trace, "graph") > 8, "{operation}");
        assert_eq!(kernels_in_graphs(&trace), all.iter().filter(is_not_replaced).cloned().collect::<Vec<_>>());
        assert_eq!(column(&steps, "critic/score/mean"), want, "{operation}");
        assert!(column(&steps, "training/rollout_log_probs_diff_max")[0] < 0.03, "{operation}: {steps:?}");
    }

    sandbox.env.push(("EMULATED_FAULT", "cache_qkv".into()));
    let stderr = sandbox.run(&format!("train --out checked {job} gpu.self_check=warn")).stderr;
    assert_eq!(stderr.matches("\n  `").count(), 1, "{stderr}");
    assert!(stderr.contains("`cache_qkv` differs"), "{stderr}");
    assert!(sandbox.has_same_weights("checked/model", "cache_qkv/model"));
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn prefill_over_the_prefix_cache_agrees_with_the_cpu() {
    let sandbox = with_wide_model("qwen2", 2);
    let [gpu, cpu] = [ON_GPU, "device=cpu"].map(|device| {
        RlhfServer::start(&sandbox, &format!("model.path=wide model.max_length=128 rollout.max_sequences=8 {device}"))
    });
    for (length, cached) in [(50, 0), (80, 50)] {
        let body = json!({
            "prompt": Vec::from_iter(3..3 + length),
            "max_tokens": 3,
            "ignore_eos": true,
            "logprobs": 1,
            "seed": 1,
        });
        let [got, want] = [&gpu, &cpu].map(|server| server.post_json("/v1/completions", &body));
        assert_eq!(got["usage"]["prompt_tokens_details"]["cached_tokens"], cached);
        let likeliest = |answer: &serde_json::Value| {
            let top_logprobs = answer["choices"][0]["logprobs"]["top_logprobs"][0].as_object().unwrap();
            top_logprobs.values().next().unwrap().as_f64().unwrap()
        };
        assert!((likeliest(&got) - likeliest(&want)).abs() < 0.02, "{got}\n{want}");
    }
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn constrained_decoding_and_training_agree_with_the_cpu() {
    let sandbox = Sandbox::new().on_emulated_gpu();
    let devices = [&format!("{ON_GPU} precision=float32"), "device=cpu"];
    let [got, want] = devices.map(|device| {
        let settings = format!("model.path=models/qwen2 model.max_length=128 rollout.max_sequences=8 {device}");
        let schema = json!({"type": "array", "items": {"enum": [1, 22, "x"]}, "minItems": 4, "maxItems": 6});
        let format = json!({"type": "json_schema", "json_schema": {"schema": schema}});
        let body = json!({"prompt": "A", "response_format": format, "n": 4, "max_tokens": 60, "seed": 1});
        RlhfServer::start(&sandbox, &settings).post_json("/v1/completions", &body)["choices"].take()
    });
    assert_eq!(got, want);

    let stored = repository("tests/data/v3/trajectories.parquet");
    let job =
        format!("model.path=models/qwen2 data.train_files={} data.batch_size=8 trainer.steps=1", stored.display());
    for (out, device) in ["gpu", "cpu"].into_iter().zip(devices) {
        sandbox.train(out, &format!("{job} --plugin grpo actor.lr=1e-2 actor.eps=1e-2 {device}"));
    }
    sandbox.assert_same_update("gpu/model", &sandbox.weights("cpu/model"), "models/qwen2");
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn drafts_are_verified_inside_the_graphs() {
    let sandbox = with_wide_model("qwen2", 2);
    let job = format!(
        "{ONLINE} {ON_GPU} precision=float32 model.path=wide --plugin gae trainer.steps=1 \
         data.batch_size=2 rollout.n=1 rollout.temperature=0.01 rollout.ignore_eos=true data.max_response_length=60"
    );
    let [auto, off] = ["auto", "off"].map(|mode| {
        sandbox.train(mode, &format!("{job} rollout.speculate={mode} rollout.dump_dir={mode}/dump"));
        take_trace(&sandbox)
    });
    let graphs = [&auto, &off].map(|trace| count(trace, "graph"));
    assert!(graphs[0] < graphs[1] * 3 / 4, "{graphs:?}");
    assert_eq!(count(&auto, "capture"), count(&off, "capture"));
    assert_eq!(dumped_responses(&sandbox, "auto", 1), dumped_responses(&sandbox, "off", 1));
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn a_quantized_base_decodes_in_a_graph_and_learns_what_the_cpu_does() {
    for (format, family) in [("int8", "qwen2"), ("int4", "qwen2"), ("int4", "qwen3_moe")] {
        let sandbox = Sandbox::new().on_emulated_gpu();
        sandbox.copy_model("qwen2", "qwen2");
        let folder = if family == "qwen2" { family.into() } else { sandbox.add_family(family) };
        resize(&sandbox, &folder, &json!({"hidden_size": 64, "head_dim": 64}));
        let model = format!("model.path={folder} model.lora_rank=4 model.{format}=true --plugin grpo");

        let online = format!("{ONLINE} {ON_GPU} {model} data.batch_size=2 rollout.recompute_log_probs=true");
        let steps = sandbox.train("online", &online);
        let trace = take_trace(&sandbox);
        assert!(column(&steps, "training/rollout_log_probs_diff_max")[0] < 0.03, "{format} {family}");
        assert!(count(captures(&trace)[0], &format!("kernel matmul_{format}_fast")) > 0, "{format} {family}");
        assert_eq!(count(captures(&trace)[0], "allocation"), 0);

        // The asynchronous sampler has its own copy of the weights, and its first step is not stale.
        let lagged = sandbox.train("lagged", &format!("{online} rollout.lag=1"));
        let entropy_gap = column(&lagged, "actor/entropy")[0] - column(&steps, "actor/entropy")[0];
        assert!(entropy_gap.abs() < 1e-4, "{format} {family}: {entropy_gap}");

        let offline = format!("{OFFLINE} {model} trainer.steps=1 data.batch_size=4 precision=float32");
        let [cpu, gpu] = ["cpu", "cuda"].map(|device| sandbox.train(device, &format!("{offline} device={device}")));
        for metric in ["actor/entropy", "actor/grad_norm"] {
            let ratio = column(&gpu, metric)[0] / column(&cpu, metric)[0];
            assert!((ratio - 1.0).abs() < 1e-3, "{format} {family}: {metric} {ratio}");
        }
    }
}
