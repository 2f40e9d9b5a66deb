//! Each model family's outputs, greedy tokens and update, compared with those of transformers and verl.

use std::sync::Arc;

use rlhf_kernels::Reference;
use rlhf_model::{Cpu, Head, Kernels, Model, ModelConfig, ModelOptions, Training};

use crate::common::{LAUNCHERS, Sandbox, number};
use crate::models::{CLOSE, greedy, pack_whole};
use crate::tiny::{FAMILIES, is_recurrent};
use crate::{Case, cases, ids, reference};

/// Returns every family, except those that a set in `RLHF_REFERENCE_DIR` is too old to have.
fn families() -> impl Iterator<Item = &'static str> {
    let is_own_set = std::env::var_os("RLHF_REFERENCE_DIR").is_none();
    FAMILIES.into_iter().filter(move |family| is_own_set || reference(&format!("families/{family}")).exists())
}

/// Returns the first of a family's cases that has this parameter.
fn case(family: &str, parameter: &str) -> Case {
    cases(&format!("families/{family}/expected.json"), |params| params.get(parameter).is_some()).remove(0)
}

fn id_lists(value: &serde_json::Value) -> Vec<Vec<u32>> {
    value.as_array().unwrap().iter().map(ids).collect()
}

#[test]
fn outputs_and_greedy_tokens_match_under_the_configs_of_transformers_4_and_5() {
    let sandbox = Sandbox::with_reference(&reference(""));
    for family in families() {
        let folder = sandbox.add_family(family);
        let forward = case(family, "smallest_margin");
        let continued = case(family, "max_new_tokens");
        let all: [Arc<dyn Kernels>; 3] = [Arc::new(Cpu), Arc::new(Reference::matching(&Cpu)), Arc::new(Cpu)];
        for (kernels, config) in all.into_iter().zip(["config", "config", "config.v5"]) {
            sandbox.write(&format!("{folder}/config.json"), sandbox.read(&format!("{folder}/{config}.json")));
            let options = ModelOptions { kernels, ..ModelOptions::new(Head::Language, Training::Frozen) };
            let model = Model::load(&sandbox.path(&folder), options).unwrap();
            let stats = model.token_stats(&pack_whole(&id_lists(&forward.inputs["input_ids"])), 1.0).unwrap();
            CLOSE.check(&forward.name, stats.iter().map(|stats| stats.log_prob), &forward.expected["log_probs"]);
            CLOSE.check(&forward.name, stats.iter().map(|stats| stats.entropy), &forward.expected["entropy"]);

            let prompts = id_lists(&continued.inputs["prompt_ids"]);
            let ends = ids(&continued.params["eos_token_id"]);
            let got = greedy(&model, &prompts, &continued, ends);
            assert_eq!(got.tokens, ids(&continued.expected["response_ids"]), "{family}");
            CLOSE.check(&continued.name, got.log_probs, &continued.expected["log_probs"]);
        }
    }
}

fn check_update(sandbox: &Sandbox, family: &str, extra: &str) {
    let folder = sandbox.add_family(family);
    let out = format!("{family}-{}", extra.replace([' ', ':'], "_"));
    let metrics =
        sandbox.train(&out, &format!("model.path={folder} {} {extra}", sandbox.read("families/overrides.txt")));
    for (name, want) in case(family, "actor.lr").expected["metrics"].as_object().unwrap() {
        CLOSE.check(&format!("{out}: {name}"), [number(&metrics[0], name)], want);
    }
    sandbox.assert_reference_update(&format!("{out}/model"), family);
}

#[test]
fn the_update_matches() {
    let sandbox = Sandbox::with_reference(&reference(""));
    for family in families() {
        check_update(&sandbox, family, "");
        check_update(&sandbox, family, "actor.recompute=true actor.micro_batch_size=3 model.share_prefixes=false");
    }
}

#[test]
#[ignore = "needs MPICH"]
fn the_update_matches_on_several_ranks() {
    let sandbox = Sandbox::with_reference(&reference("")).with_launcher(LAUNCHERS[0]);
    for family in families() {
        check_update(&sandbox, family, "--ranks 2 --plugin fsdp");
        check_update(&sandbox, family, if is_recurrent(family) { "--ranks 2" } else { "--ranks 2 --plugin ulysses" });
    }
}

/// Returns the parallel layouts that suit a family. Each is the text that follows `--ranks`.
fn layouts(family: &str) -> &'static [&'static str] {
    const ALL: [&str; 6] = [
        "2 --plugin tensor_parallel",
        "4 --plugin tensor_parallel:size=4",
        "4 --plugin tensor_parallel --plugin fsdp actor.recompute=true",
        "2 --plugin expert_parallel",
        "4 --plugin expert_parallel --plugin fsdp actor.recompute=true actor.micro_batch_size=3",
        "4 --plugin expert_parallel --plugin tensor_parallel",
    ];
    let config = ModelConfig::read(&reference(&format!("families/{family}"))).unwrap();
    &ALL[..if config.experts > 0 { 6 } else { 3 }]
}

#[test]
#[ignore = "needs MPICH"]
fn the_update_matches_under_tensor_and_expert_parallelism() {
    let sandbox = Sandbox::with_reference(&reference("")).with_launcher(LAUNCHERS[0]);
    for family in families() {
        for layout in layouts(family).iter() {
            check_update(&sandbox, family, &format!("--ranks {layout}"));
        }
    }
}

#[test]
#[ignore = "needs `scripts/cuda check`, and MPICH"]
fn slow_cuda_matches_the_update_under_tensor_and_expert_parallelism() {
    let mut sandbox = Sandbox::with_reference(&reference("")).on_emulated_gpu().with_launcher(LAUNCHERS[0]);
    sandbox.env.push(("EMULATED_GPUS", "4".into()));
    let cases = [("olmo3", 1), ("lfm2", 2), ("deepseek_v3", 3), ("gpt_oss", 4), ("qwen3_5_moe", 5)];
    for (family, index) in cases.into_iter().chain([("gemma4", 2), ("nemotron_h", 5), ("qwen4_moe", 5)]) {
        check_update(&sandbox, family, &format!("device=cuda gpu.self_check=off --ranks {}", layouts(family)[index]));
    }
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn cuda_matches_the_update_in_float32() {
    let sandbox = Sandbox::with_reference(&reference("")).on_emulated_gpu();
    // Between them, these families use every kind of layer and every kernel.
    for family in ["gemma2", "gemma4", "gpt_oss", "deepseek_v3", "qwen4_moe", "nemotron_h", "lfm2"] {
        check_update(&sandbox, family, "device=cuda gpu.self_check=off");
    }
}
