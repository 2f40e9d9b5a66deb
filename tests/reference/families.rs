//! Each family's outputs, greedy tokens and update, against transformers' and verl's.

use std::sync::Arc;

use rlhf_kernels::Reference;
use rlhf_model::{Config, Cpu, Head, Kernels, Model, Options, Training};

use crate::common::{LAUNCHERS, Sandbox, number};
use crate::models::{CLOSE, greedy, pack_whole};
use crate::tiny::{FAMILIES, recurs};
use crate::{Case, cases, ids, reference};

fn case(family: &str, parameter: &str) -> Case {
    cases(&format!("families/{family}/expected.json"), |params| params.get(parameter).is_some()).remove(0)
}

fn lists(value: &serde_json::Value) -> Vec<Vec<u32>> {
    value.as_array().unwrap().iter().map(ids).collect()
}

#[test]
fn outputs_and_greedy_tokens_match_under_both_spellings_of_the_config() {
    let sandbox = Sandbox::with_reference(&reference(""));
    for family in FAMILIES {
        let folder = sandbox.add_family(family);
        let forward = case(family, "smallest_margin");
        let continued = case(family, "max_new_tokens");
        let all: [Arc<dyn Kernels>; 3] = [Arc::new(Cpu), Arc::new(Reference::beside(&Cpu)), Arc::new(Cpu)];
        for (kernels, config) in all.into_iter().zip(["config", "config", "config.v5"]) {
            sandbox.write(&format!("{folder}/config.json"), sandbox.read(&format!("{folder}/{config}.json")));
            let options = Options { kernels, ..Options::new(Head::Language, Training::Frozen) };
            let model = Model::load(&sandbox.path(&folder), options).unwrap();
            let stats = model.token_stats(&pack_whole(&lists(&forward.inputs["input_ids"])), 1.0).unwrap();
            CLOSE.check(&forward.name, stats.iter().map(|stats| stats.log_prob), &forward.expected["log_probs"]);
            CLOSE.check(&forward.name, stats.iter().map(|stats| stats.entropy), &forward.expected["entropy"]);

            let prompts = lists(&continued.inputs["prompt_ids"]);
            let ends = ids(&continued.params["eos_token_id"]);
            let (tokens, (log_probs, _)) = greedy(&model, &prompts, &continued, ends);
            assert_eq!(tokens, ids(&continued.expected["response_ids"]), "{family}");
            CLOSE.check(&continued.name, log_probs, &continued.expected["log_probs"]);
        }
    }
}

fn check_update(sandbox: &Sandbox, family: &str, more: &str) {
    let folder = sandbox.add_family(family);
    let out = format!("{family}-{}", more.replace([' ', ':'], "_"));
    let metrics =
        sandbox.train(&out, &format!("model.path={folder} {} {more}", sandbox.read("families/overrides.txt")));
    for (name, want) in case(family, "actor.lr").expected["metrics"].as_object().unwrap() {
        CLOSE.check(&format!("{out}: {name}"), [number(&metrics[0], name)], want);
    }
    sandbox.assert_updated(&format!("{out}/model"), family);
}

#[test]
fn the_update_matches() {
    let sandbox = Sandbox::with_reference(&reference(""));
    for family in FAMILIES {
        check_update(&sandbox, family, "");
        check_update(&sandbox, family, "actor.recompute=true actor.micro_batch_size=3 model.share_prefixes=false");
    }
}

#[test]
#[ignore = "needs MPICH"]
fn the_update_matches_on_several_ranks() {
    let sandbox = Sandbox::with_reference(&reference("")).with_launcher(LAUNCHERS[0]);
    for family in FAMILIES {
        check_update(&sandbox, family, "--ranks 2 --plugin fsdp");
        check_update(&sandbox, family, if recurs(family) { "--ranks 2" } else { "--ranks 2 --plugin ulysses" });
    }
}

/// Those that suit a family.
fn layouts(family: &str) -> &'static [&'static str] {
    const ALL: [&str; 6] = [
        "2 --plugin tensor_parallel",
        "4 --plugin tensor_parallel:size=4",
        "4 --plugin tensor_parallel --plugin fsdp actor.recompute=true",
        "2 --plugin expert_parallel",
        "4 --plugin expert_parallel --plugin fsdp actor.recompute=true actor.micro_batch_size=3",
        "4 --plugin expert_parallel --plugin tensor_parallel",
    ];
    let config = Config::read(&reference(&format!("families/{family}"))).unwrap();
    &ALL[..if config.experts > 0 { 6 } else { 3 }]
}

#[test]
#[ignore = "needs MPICH"]
fn the_update_matches_with_matrices_split_and_experts_spread() {
    let sandbox = Sandbox::with_reference(&reference("")).with_launcher(LAUNCHERS[0]);
    for family in FAMILIES {
        layouts(family).iter().for_each(|layout| check_update(&sandbox, family, &format!("--ranks {layout}")));
    }
}

#[test]
#[ignore = "needs `scripts/cuda check`, and MPICH"]
fn cuda_matches_the_update_with_matrices_split_and_experts_spread() {
    let mut sandbox = Sandbox::with_reference(&reference("")).on_emulated_gpu().with_launcher(LAUNCHERS[0]);
    sandbox.env.push(("EMULATED_GPUS", "4".into()));
    for (family, at) in [("olmo3", 1), ("lfm2", 2), ("deepseek_v3", 3), ("gpt_oss", 4), ("qwen3_5_moe", 5)] {
        check_update(&sandbox, family, &format!("device=cuda gpu.self_check=off --ranks {}", layouts(family)[at]));
    }
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn cuda_matches_the_update_in_float32() {
    let sandbox = Sandbox::with_reference(&reference("")).on_emulated_gpu();
    // Between them, these have every layer and every kernel.
    for family in ["gemma3", "gpt_oss", "deepseek_v3", "qwen3_5_moe", "lfm2"] {
        check_update(&sandbox, family, "device=cuda gpu.self_check=off");
    }
}
