//! Tests of the real CUDA build on an emulated GPU (`tests/emulator`). `scripts/cuda check` builds both, and runs them.

mod decoding;
mod families;
mod faults;
mod install;
mod kernel_sources;
mod memory;
mod parallelism;
mod sweep;

use std::collections::BTreeSet;
use std::process::Command;

use rlhf_model::{DType, Head, Model, ModelConfig, ModelOptions, Training};
use serde_json::{Value, json};

use crate::common::{LAUNCHERS, Sandbox, column, distance, json_lines, number, succeed};
use crate::{OFFLINE, ONLINE, VAL};

/// Selects the GPU, and skips the self-check of its kernels, which is slow on the emulator.
const ON_GPU: &str = "device=cuda gpu.self_check=off";

/// Returns a sandbox on the emulated GPU. Its model `wide` has heads that are large enough for the fast attention
/// kernels.
fn with_wide_model(family: &str, layers: usize) -> Sandbox {
    let sandbox = Sandbox::new().on_emulated_gpu();
    sandbox.copy_model(family, "wide");
    let sizes = match family {
        "gpt2" => json!({"n_embd": 128, "n_head": 2, "n_layer": layers}),
        _ => json!({"head_dim": if family == "qwen3" { 128 } else { 64 }, "num_hidden_layers": layers}),
    };
    resize(&sandbox, "wide", &sizes);
    sandbox
}

/// Overrides sizes in a model's config, and replaces its weights with random ones that fit.
pub fn resize(sandbox: &Sandbox, name: &str, sizes: &Value) {
    sandbox.edit_json(&format!("{name}/config.json"), |config| {
        let text = if config.get("text_config").is_some() { &mut config["text_config"] } else { config };
        if sizes.get("num_hidden_layers").is_some() {
            text.as_object_mut().unwrap().remove("layer_types");
        }
        text.as_object_mut().unwrap().extend(sizes.as_object().unwrap().clone())
    });
    let config = ModelConfig::read(&sandbox.path(name)).unwrap();
    let model = Model::random(config, ModelOptions::new(Head::Language, Training::Full), 1).unwrap();
    model.save(&sandbox.path(name), DType::F32).unwrap();
}

/// Returns the lines that the emulator has traced since the last call.
fn take_trace(sandbox: &Sandbox) -> Vec<String> {
    let lines = sandbox.read("trace").lines().map(Into::into).collect();
    sandbox.write("trace", "");
    lines
}

/// Counts the occurrences of a line in a trace.
fn count(trace: &[String], line: &str) -> usize {
    trace.iter().filter(|traced| *traced == line).count()
}

/// Sums the bytes that were copied in one `direction`: `to the host`, `to the device` or `within the device`.
fn bytes_copied(trace: &[String], direction: &str) -> u64 {
    let start = format!("copied {direction}: ");
    trace.iter().filter_map(|line| line.strip_prefix(&start)?.parse::<u64>().ok()).sum()
}

/// Returns the names of rlhf's own kernels that were launched.
fn launched_kernels(trace: &[String]) -> BTreeSet<&str> {
    trace.iter().filter_map(|line| line.strip_prefix("kernel ")).collect()
}

fn on_four_gpus(sandbox: Sandbox) -> Sandbox {
    let mut sandbox = sandbox.with_launcher(LAUNCHERS[0]);
    sandbox.env.push(("EMULATED_GPUS", "4".into()));
    sandbox
}

/// Returns the text of each response of one step, for a run that had `rollout.dump_dir=RUN/dump`.
fn dumped_responses(sandbox: &Sandbox, run: &str, step: usize) -> Vec<Value> {
    json_lines(&sandbox.read(&format!("{run}/dump/{step}.jsonl"))).iter().map(|item| item["output"].clone()).collect()
}

/// Returns the distance between the models `got` and `want`, divided by the distance between `start` and `want`.
/// Distances are over all weights together.
fn relative_update_error(sandbox: &Sandbox, got: &str, want: &str, start: &str) -> f64 {
    let [got, want, start] = [got, want, start].map(|model| sandbox.weights(model));
    let from_want = |other: &std::collections::HashMap<_, _>| {
        want.iter().map(|(name, want)| distance(&other[name], want).powi(2)).sum::<f64>().sqrt()
    };
    from_want(&got) / from_want(&start)
}

#[track_caller]
fn assert_every_kernel_ran(sandbox: &Sandbox, trace: &[String]) {
    let compiled = std::fs::read_to_string(sandbox.emulator_folder().join("all.cu.o.names")).unwrap();
    let flash = ["flash_64", "flash_128"];
    assert_eq!(launched_kernels(trace), compiled.split('"').skip(1).step_by(2).chain(flash).collect());
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn every_kernel_runs_and_agrees_with_its_reference() {
    let sandbox = Sandbox::new().on_emulated_gpu();
    let report = sandbox.run("doctor --rounds 4").stdout;
    for part in [
        "in bfloat16",
        "in float32",
        "ok    offloading",
        "ok    pageable_uploads",
        "all_to_all              is right through NCCL, on one rank",
        "All is well",
    ] {
        assert!(report.contains(part), "{report}");
    }

    let trace = take_trace(&sandbox);
    assert_every_kernel_ran(&sandbox, &trace);
    assert!(count(&trace, "graph") > 0);
    assert_eq!(count(&trace, "nccl all_gather"), 1);
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn slow_cuda_the_doctor_checks_and_times_a_models_shapes() {
    let mut sandbox = with_wide_model("qwen2", 1);
    let report =
        sandbox.run("doctor --rounds 1 --model wide/config.json --time --tokens 64 --decode 3x70,9x200").stdout;
    let (checks, times) = report.split_once("The device's limits: 989 TFLOP/s, 3352 GB/s").expect(&report);
    let checked =
        checks.split_once("at the model's shapes").unwrap().1.lines().filter_map(|item| item.strip_prefix("  ok "));
    let names: Vec<&str> = checked.filter_map(|line| line.split_whitespace().next()).collect();
    assert_eq!(names, rlhf_kernels::check::operations().collect::<Vec<_>>());
    for name in names.into_iter().filter(|&name| name != "recording").chain(["decode 3x70", "decode 9x200"]) {
        assert!(
            times.lines().any(|line| line.starts_with(&format!("  {name} ")) && line.contains('%')),
            "{name}: {times}"
        );
    }

    // A model with heads of 128 uses only this kernel, and the first round of small test shapes never runs it.
    sandbox.edit_json("wide/config.json", |config| config["head_dim"] = 128.into());
    sandbox.env.push(("EMULATED_FAULT", "key_gradients_128".into()));
    let report = sandbox.run_expecting_error("doctor --rounds 1 --model wide --only attend_backward", &[]);
    let (small, real) = report.split_once("at the model's shapes").unwrap();
    assert!(!small.contains("WRONG"), "{report}");
    assert!(real.contains("WRONG attend_backward"), "{report}");
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn rebuilt_kernels_are_loaded_in_place_of_the_embedded_ones() {
    let sandbox = with_wide_model("llama", 1);
    sandbox.write("other.cu", "extern \"C\" __global__ void other() {}");
    succeed(Command::new("nvcc").args(["--fatbin", "other.cu", "-o", "other.fatbin"]).current_dir(sandbox.path("")));
    // The emulator runs its own build of the kernels whichever file is loaded, but it traces the size in the file's
    // header.
    let loaded = format!("module of {} bytes", sandbox.path("other.fatbin").metadata().unwrap().len() - 16);
    let job = format!("train --dry-run {OFFLINE} {ON_GPU} model.path=wide");
    for (extra, times) in [("", 0), ("gpu.kernels=other.fatbin", 1)] {
        sandbox.run(&format!("{job} {extra}"));
        assert_eq!(count(&take_trace(&sandbox), &loaded), times);
    }
    sandbox.run_expecting_error(&format!("{job} gpu.kernels=other.cu"), &["other.cu", "not a fatbin", "nvcc-options"]);
    sandbox.run_expecting_error("doctor --kernels missing.fatbin", &["missing.fatbin"]);
    sandbox.run_expecting_error(&format!("{job} gpu.use_reference=atend"), &["gpu.use_reference", "`atend`", "attend"]);
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn a_planted_wrong_kernel_is_named_and_replaced_or_fatal() {
    let mut sandbox = with_wide_model("llama", 2);
    let job = format!("{OFFLINE} model.path=wide device=cuda --plugin grpo");
    sandbox.train("sound", &format!("{job} gpu.self_check=off"));

    sandbox.env.push(("EMULATED_FAULT", "rotate".into()));
    sandbox.train("unchecked", &format!("{job} gpu.self_check=off"));
    let stderr = sandbox.run(&format!("train --out checked {job}")).stderr;
    assert!(stderr.contains("WRONG KERNELS"), "{stderr}");
    assert_eq!(stderr.matches("\n  `").count(), 1, "{stderr}");
    assert!(stderr.contains("`rotate` differs"), "{stderr}");
    let [unchecked, checked] =
        ["unchecked/model", "checked/model"].map(|got| relative_update_error(&sandbox, got, "sound/model", "wide"));
    assert!(checked < 0.01, "off by {checked} with the check, and {unchecked} without");
    assert!(unchecked > 3.0 * checked, "off by {checked} with the check, and {unchecked} without");

    sandbox.env.push(("EMULATED_FAULT", "key_gradients_64".into()));
    sandbox.run_expecting_error(
        &format!("train --out fatal {job} gpu.self_check=fatal"),
        &["`attend_backward` gives values that are not finite"],
    );
    assert!(!sandbox.path("fatal").exists());
    sandbox.env.push(("EMULATED_FAULT", "join_splits".into()));
    sandbox
        .run_expecting_error("doctor --rounds 1 --only attend,attend_paged", &["WRONG attend_paged", "ok    attend "]);
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn a_step_in_bfloat16_is_close_to_the_cpus_in_float32() {
    for (family, extra) in
        [("llama", "actor.recompute=true"), ("qwen3", ""), ("gpt2", ""), ("llama", "model.lora_rank=4")]
    {
        let sandbox = with_wide_model(family, 2);
        let job =
            format!("{OFFLINE} model.path=wide --plugin gae --plugin low_var_kl actor.entropy_coeff=0.01 {extra}");
        let want = sandbox.train("cpu", &format!("{job} device=cpu"));
        let stderr = sandbox.run(&format!("train --out gpu {job} {ON_GPU}")).stderr;
        assert!(stderr.contains("Emulated H100"), "{stderr}");
        assert!(stderr.contains("bfloat16"), "{stderr}");
        assert!(!stderr.contains("reference path"), "{stderr}");
        for name in ["actor/grad_norm", "critic/grad_norm", "critic/vf_loss", "actor/entropy"] {
            for (got, want) in column(&sandbox.metrics("gpu"), name).iter().zip(column(&want, name)) {
                assert!((got / want - 1.0).abs() < 0.03, "{family} {extra}: {name} is {got}, not {want}");
            }
        }
        // On the GPU a frozen base model is rounded to bfloat16, so the merged weights of a LoRA run cannot be
        // compared.
        if !extra.contains("lora") {
            let error = relative_update_error(&sandbox, "gpu/model", "cpu/model", "wide");
            assert!(error < 0.05, "{family}: off by {error}");
        }
    }
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn in_float32_it_samples_and_learns_what_the_cpu_does() {
    let sandbox = Sandbox::new().on_emulated_gpu();
    let job = format!("{ONLINE} {VAL} data.val_max_samples=4 rollout.top_k=50 --plugin gae --plugin low_var_kl");
    let want = sandbox.train("cpu", &format!("{job} device=cpu"));
    let stderr = sandbox.run(&format!("train --out gpu {job} {ON_GPU} precision=float32")).stderr;
    assert_eq!(stderr.matches("takes the slow reference path").count(), 1, "{stderr}");
    assert_eq!(column(&sandbox.metrics("gpu")[1..], "critic/score/mean"), column(&want[1..], "critic/score/mean"));
    sandbox.assert_same_update("gpu/model", &sandbox.weights("cpu/model"), "models/llama");
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn reward_models_score_as_on_the_cpu() {
    let sandbox = Sandbox::new().on_emulated_gpu();
    for model in ["classifiers/deberta", "classifiers/distilbert", "models/llama_reward"] {
        let job = format!(
            "eval --json model.path=models/llama {VAL} data.val_max_samples=3 data.max_response_length=4 \
             precision=float32 reward.model.path={model} reward.model.label=0"
        );
        let [got, want] = [ON_GPU, "device=cpu"]
            .map(|device| serde_json::from_str::<Value>(&sandbox.run(&format!("{job} {device}")).stdout).unwrap());
        for name in want.as_object().unwrap().keys() {
            assert!((number(&got, name) - number(&want, name)).abs() < 1e-4, "{model}: {got} {want}");
        }
    }
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn host_synchronizations_do_not_grow_with_layers_or_sequences() {
    let waits = [(2, 3), (4, 3), (2, 6)].map(|(layers, n)| {
        let sandbox = with_wide_model("llama", layers);
        let job = format!("{ONLINE} {ON_GPU} model.path=wide --plugin gae --plugin low_var_kl");
        sandbox.train("run", &format!("{job} rollout.ignore_eos=true rollout.n={n}"));
        let trace = take_trace(&sandbox);
        let marks: Vec<&str> = trace.iter().filter_map(|line| line.strip_prefix("push ")).collect();
        let phases = [
            "gen",
            "reward",
            "guard",
            "old_log_prob",
            "ref",
            "values",
            "adv",
            "update_critic",
            "update_actor",
            "guard",
        ];
        assert_eq!(marks, [phases, phases].concat());
        assert_eq!(count(&trace, "pop"), 20);
        let [start, end] = ["push gen", "push guard"].map(|mark| trace.iter().rposition(|line| line == mark).unwrap());
        ["wait", "download", "upload", "upload pinned"].map(|line| count(&trace[start..end], line))
    });
    assert_eq!(waits[0], waits[1], "{waits:?}");
    assert_eq!(waits[0], waits[2], "{waits:?}");
    assert!(waits[0][3] > 6, "{waits:?}");
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn offloading_saves_memory_and_neither_it_nor_resuming_changes_the_weights() {
    let sandbox = with_wide_model("qwen3", 2);
    let job = format!(
        "{ONLINE} {ON_GPU} model.path=wide trainer.steps=3 --plugin gae --plugin low_var_kl guard.rollback=true"
    );
    let offload = ["actor_rollout_ref.actor.fsdp_config", "critic.fsdp"]
        .map(|key| format!("{key}.param_offload=true {key}.optimizer_offload=true"))
        .join(" ");
    let resident = sandbox.train("resident", &job);
    assert!(!take_trace(&sandbox).iter().any(|line| line.starts_with("overlap")));
    sandbox.train("offloaded", &format!("{job} {offload} trainer.steps=1"));
    let offloaded = sandbox.train("offloaded", &format!("{job} {offload} reference.param_offload=true"));
    assert!(sandbox.has_same_weights("resident/model", "offloaded/model"));
    assert!(sandbox.has_same_weights("resident/critic", "offloaded/critic"));
    let trace = take_trace(&sandbox);
    assert!(count(&trace, "overlap product") > 0);
    assert!(count(&trace, "overlap download") > 0);

    // Each model's weights and Adam moments move to the host.
    let [with, without] = [&offloaded, &resident].map(|steps| number(&steps[2], "perf/max_memory_allocated_gb"));
    assert!(without - with > 1.4 * number(&resident[2], "perf/actor_state_gb"), "{with} and {without}");
    // A matrix weight costs two FLOPs per token in the forward pass and four in the backward pass. Attention adds a
    // little.
    let seconds_at_peak = |phase| {
        number(&resident[2], &format!("perf/mfu/{phase}")) * number(&resident[2], &format!("timing_s/update_{phase}"))
    };
    let parameters = number(&resident[2], "perf/actor_state_gb") * 1e9 / 16.0;
    let max_flops = 6.0 * parameters * number(&resident[2], "perf/total_num_tokens");
    for phase in ["actor", "critic"] {
        let flops = seconds_at_peak(phase) * 989e12;
        assert!((0.1..1.5).contains(&(flops / max_flops)), "{resident:?}");
    }
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn a_small_kv_cache_changes_no_response_and_running_out_of_memory_gives_advice() {
    let mut sandbox = with_wide_model("llama", 2);
    let job = format!("{ONLINE} {ON_GPU} model.path=wide --plugin grpo trainer.steps=1");
    sandbox.run_expecting_error(
        &format!("train {job} rollout.gpu_memory_utilization=1e-6"),
        &["set rollout.gpu_memory_utilization=0.001"],
    );
    let decoded = ["0.5", "3e-5"].map(|share| {
        sandbox.train(share, &format!("{job} actor_rollout_ref.rollout.gpu_memory_utilization={share}"));
        count(&take_trace(&sandbox), "graph")
    });
    assert!(decoded[0] < decoded[1], "{decoded:?}");
    assert!(sandbox.has_same_weights("0.5/model", "3e-5/model"), "{decoded:?}");

    // cuBLAS's workspace takes 33.6 MB.
    for bytes in ["1e6", "34.2e6", "36e6"] {
        sandbox.env.push(("EMULATED_BYTES", bytes.into()));
        sandbox.run_expecting_error(
            &format!("train {job} trainer.memory_gb=80"),
            &["ran out of memory", "actor.max_tokens"],
        );
    }
    sandbox.run_expecting_error(&format!("train {job}"), &["this job needs about"]);
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn non_finite_weights_are_reported() {
    let sandbox = with_wide_model("llama", 2);
    sandbox.edit_weights("wide", |weights| {
        let norm = weights.get_mut("model.norm.weight").unwrap();
        *norm = (&*norm * f64::NAN).unwrap();
    });
    sandbox.run_expecting_error(
        &format!("train {ONLINE} {ON_GPU} model.path=wide rollout.top_p=0.5"),
        &["logits are not finite"],
    );
    sandbox.run_expecting_error(&format!("train {OFFLINE} {ON_GPU} model.path=wide --plugin grpo"), &["finite"]);
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn a_missing_gpu_or_driver_is_reported() {
    let mut sandbox = Sandbox::new().on_emulated_gpu();
    sandbox.run_expecting_error(&format!("train {OFFLINE} device=cuda:1"), &["device=cuda:1", "0 to 0"]);
    // Without the emulator, only the toolkit's stub of the driver is loaded.
    sandbox.env.retain(|(name, _)| *name != "LD_PRELOAD");
    sandbox.run_expecting_error(&format!("train {OFFLINE} device=cuda"), &["device=cuda", "nvidia-smi"]);
    assert!(sandbox.run(&format!("train {OFFLINE}")).stderr.contains("using the CPU, because the NVIDIA driver"));
}

#[test]
#[ignore = "needs `scripts/cuda check`, and MPICH"]
fn each_rank_takes_its_own_gpu_and_together_they_learn_what_one_does() {
    let mut sandbox = with_wide_model("llama", 2).with_launcher(LAUNCHERS[0]);
    let job = format!("{ONLINE} {ON_GPU} model.path=wide --plugin grpo trainer.steps=1");
    sandbox.run_expecting_error(&format!("train {job} --ranks 2"), &["each of the 2 ranks needs a GPU of its own"]);
    sandbox.env.push(("EMULATED_GPUS", "3".into()));
    let report = sandbox.run("doctor --rounds 1 --ranks 2 --only add,nccl").stdout;
    assert!(report.contains("ok    all_to_all"), "{report}");

    let want = sandbox.train("one", &job);
    for (index, strategy) in
        ["2 --plugin fsdp", "3 --plugin fsdp:gather_for_sampling=false --plugin ulysses:size=3"].iter().enumerate()
    {
        let got = sandbox.train(&index.to_string(), &format!("{job} --ranks {strategy}"));
        assert_eq!(column(&got, "critic/score/mean"), column(&want, "critic/score/mean"));
        let error = relative_update_error(&sandbox, &format!("{index}/model"), "one/model", "wide");
        assert!(error < 0.02, "{strategy}: off by {error}");
    }
}
