//! Decoding on the emulated GPU: what a token costs, and that graphs and stand-ins change nothing else.

use serde_json::json;

use super::{UNCHECKED, count, take_trace, with_wide_model};
use crate::agents::serving::Served;
use crate::common::{Sandbox, column};
use crate::{ONLINE, VAL, without_timing};

fn is_launch(line: &&String) -> bool {
    ["kernel ", "candle ", "cublas"].iter().any(|start| line.starts_with(start))
}

/// What was traced within each capture.
pub fn captures(trace: &[String]) -> Vec<&[String]> {
    let begun = trace.split(|line| line == "capture").skip(1);
    begun.filter_map(|rest| rest.split(|line| line == "captured").next()).collect()
}

/// Some responses end early, others wait for a place, and all cross a page.
fn ragged_job(sandbox: &Sandbox) -> String {
    sandbox.edit_json("wide/config.json", |config| config["eos_token_id"] = json!((100..112).collect::<Vec<_>>()));
    format!(
        "{ONLINE} {UNCHECKED} model.path=wide --plugin grpo data.max_response_length=40 rollout.max_sequences=10 \
         rollout.recompute_log_probs=true rollout.temperature=0.6 rollout.top_p=0.9"
    )
}

/// `scripts/cuda check` shows what this prints.
#[test]
#[ignore = "needs `scripts/cuda check`"]
fn what_lies_between_the_products() {
    let run = |layers: usize, tokens: usize| {
        let sandbox = with_wide_model("qwen2", layers);
        let job =
            format!("{ONLINE} {UNCHECKED} {VAL} data.val_max_samples=4 val.every=1 model.path=wide --plugin grpo");
        sandbox.train("run", &format!("{job} rollout.ignore_eos=true data.max_response_length={tokens}"));
        take_trace(&sandbox)
    };
    let base = run(2, 8);
    let deeper = run(3, 8);
    let longer = run(2, 12);
    let launches = |trace: &[String]| captures(trace)[0].iter().filter(is_launch).count();
    let second_step = |trace: &[String]| trace[trace.iter().rposition(|line| line == "push gen").unwrap()..].to_vec();
    let for_a_token = |kinds: &[&str]| {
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
        ("allocations for a token, outside it", for_a_token(&["allocation"]), 0),
        ("graphs captured in a second step of the same sizes", count(&second_step(&base), "capture"), 0),
        ("graphs launched for a token", for_a_token(&["graph"]), 1),
        ("uploads for a token", for_a_token(&["upload", "upload pinned"]), 1),
        ("downloads for a token that the next one waits for", for_a_token(&["download", "wait"]), 0),
    ];
    println!("For a Qwen2 model:");
    counts.iter().for_each(|(what, found, bar)| println!("  {what:<52}{found:>3} (at most {bar})"));
    assert!(counts.iter().all(|(_, found, bar)| found <= bar));
    assert_eq!([for_a_token(&["wait with work behind"]), for_a_token(&["graph"])], [1, 1]);
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn graphs_change_nothing_and_the_sampler_agrees_with_the_trainer() {
    for (family, more) in [
        ("qwen2", ""),
        ("gpt2", "rollout.top_p=1"),
        ("qwen3", "rollout.top_p=1 model.lora_rank=4 model.lora_targets=[v_proj]"),
    ] {
        let sandbox = with_wide_model(family, 2);
        let job = format!("{} {more}", ragged_job(&sandbox));
        let replayed = sandbox.train("replayed", &job);
        assert!(count(&take_trace(&sandbox), "graph") > 40);
        let eager = sandbox.train("eager", &format!("{job} actor_rollout_ref.rollout.enforce_eager=true"));
        assert_eq!(count(&take_trace(&sandbox), "graph"), 0);
        assert_eq!(without_timing(&replayed), without_timing(&eager));
        assert!(sandbox.same_bits("replayed/model", "eager/model"));
        assert!(column(&replayed, "training/rollout_log_probs_diff_max").iter().all(|&gap| gap < 0.03), "{replayed:?}");
    }
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn long_responses_are_split_and_preempted_and_still_agree_with_the_trainer() {
    let sandbox = with_wide_model("qwen2", 1);
    sandbox.edit_json("wide/config.json", |config| config["eos_token_id"] = 100.into());
    let job = format!(
        "{ONLINE} {UNCHECKED} model.path=wide --plugin grpo trainer.steps=1 data.batch_size=2 rollout.n=2 \
         data.max_response_length=220 rollout.recompute_log_probs=true rollout.gpu_memory_utilization=3e-5"
    );
    let steps = sandbox.train("run", &job);
    let [gap, preemptions, longest] =
        ["training/rollout_log_probs_diff_max", "perf/sampling/preemptions", "response_length/max"]
            .map(|it| column(&steps, it)[0]);
    assert!(gap < 0.03 && preemptions > 0.0 && longest > 128.0, "{steps:?}");
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn a_replaced_kernel_costs_only_itself() {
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
        let is_spared = |line: &&String| kernels.iter().all(|kernel| **line != format!("kernel {kernel}"));
        let trace = take_trace(&sandbox);
        assert!(trace.iter().all(|line| is_spared(&line)) && count(&trace, "graph") > 8, "{operation}");
        assert_eq!(kernels_in_graphs(&trace), all.iter().filter(is_spared).cloned().collect::<Vec<_>>());
        assert_eq!(column(&steps, "critic/score/mean"), want, "{operation}");
        assert!(column(&steps, "training/rollout_log_probs_diff_max")[0] < 0.03, "{operation}: {steps:?}");
    }

    sandbox.env.push(("EMULATED_FAULT", "cache_qkv".into()));
    let notes = sandbox.run(&format!("train --out checked {job} gpu.self_check=warn")).stderr;
    assert!(notes.matches("\n  `").count() == 1 && notes.contains("`cache_qkv` differs"), "{notes}");
    assert!(sandbox.same_bits("checked/model", "cache_qkv/model"));
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn a_prompt_pass_over_the_prefix_cache_agrees_with_the_cpu() {
    let sandbox = with_wide_model("qwen2", 2);
    let [gpu, cpu] = [UNCHECKED, "device=cpu"].map(|device| {
        Served::start(&sandbox, &format!("model.path=wide model.max_length=128 rollout.max_sequences=8 {device}"))
    });
    for (length, cached) in [(50, 0), (80, 50)] {
        let body = json!({
            "prompt": Vec::from_iter(3..3 + length),
            "max_tokens": 3,
            "ignore_eos": true,
            "logprobs": 1,
            "seed": 1,
        });
        let [got, want] = [&gpu, &cpu].map(|served| served.ask("/v1/completions", &body));
        assert_eq!(got["usage"]["prompt_tokens_details"]["cached_tokens"], cached);
        let likeliest = |answer: &serde_json::Value| {
            answer["choices"][0]["logprobs"]["top_logprobs"][0]
                .as_object()
                .unwrap()
                .values()
                .next()
                .unwrap()
                .as_f64()
                .unwrap()
        };
        assert!((likeliest(&got) - likeliest(&want)).abs() < 0.02, "{got}\n{want}");
    }
}
