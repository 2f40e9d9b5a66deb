//! The real CUDA build on an emulated GPU (`tests/emulator`). `scripts/cuda check` builds both, and runs these.

mod decoding;
mod families;
mod faults;
mod install;
mod layouts;
mod memory;
mod sources;
mod sweep;

use std::collections::BTreeSet;
use std::process::Command;

use rlhf_model::{Config, DType, Head, Model, Options, Training};
use serde_json::{Value, json};

use crate::common::{LAUNCHERS, Sandbox, column, distance, json_lines, number, succeed};
use crate::{OFFLINE, ONLINE, VAL};

const UNCHECKED: &str = "device=cuda gpu.self_check=off";

/// With `wide`, a model of this family whose heads reach the fast attention kernels.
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

/// With new random weights.
pub fn resize(sandbox: &Sandbox, name: &str, sizes: &Value) {
    sandbox.edit_json(&format!("{name}/config.json"), |config| {
        let text = if config.get("text_config").is_some() { &mut config["text_config"] } else { config };
        text.as_object_mut().unwrap().remove("layer_types");
        text.as_object_mut().unwrap().extend(sizes.as_object().unwrap().clone())
    });
    let config = Config::read(&sandbox.path(name)).unwrap();
    let model = Model::random(config, Options::new(Head::Language, Training::Full), 1).unwrap();
    model.save(&sandbox.path(name), DType::F32).unwrap();
}

/// The lines that the emulator has traced since the last call.
fn take_trace(sandbox: &Sandbox) -> Vec<String> {
    let lines = sandbox.read("trace").lines().map(Into::into).collect();
    sandbox.write("trace", "");
    lines
}

fn count(trace: &[String], line: &str) -> usize {
    trace.iter().filter(|traced| *traced == line).count()
}

/// The bytes that were copied `to the host`, `to the device` or `within the device`.
fn copied(trace: &[String], way: &str) -> u64 {
    let start = format!("copied {way}: ");
    trace.iter().filter_map(|line| line.strip_prefix(&start)?.parse::<u64>().ok()).sum()
}

/// The names of our kernels that were launched.
fn launched(trace: &[String]) -> BTreeSet<&str> {
    trace.iter().filter_map(|line| line.strip_prefix("kernel ")).collect()
}

fn on_four_gpus(sandbox: Sandbox) -> Sandbox {
    let mut sandbox = sandbox.with_launcher(LAUNCHERS[0]);
    sandbox.env.push(("EMULATED_GPUS", "4".into()));
    sandbox
}

/// The text of each response of one step, from `rollout.dump_dir=RUN/dump`.
fn dumped_responses(sandbox: &Sandbox, run: &str, step: usize) -> Vec<Value> {
    json_lines(&sandbox.read(&format!("{run}/dump/{step}.jsonl"))).iter().map(|it| it["output"].clone()).collect()
}

/// Over all weights together, as a share of how far `want` moved from `start`.
fn error(sandbox: &Sandbox, got: &str, want: &str, start: &str) -> f64 {
    let [got, want, start] = [got, want, start].map(|model| sandbox.weights(model));
    let from_want = |other: &std::collections::HashMap<_, _>| {
        want.iter().map(|(name, want)| distance(&other[name], want).powi(2)).sum::<f64>().sqrt()
    };
    from_want(&got) / from_want(&start)
}

#[track_caller]
fn assert_every_kernel_ran(sandbox: &Sandbox, trace: &[String]) {
    let compiled = std::fs::read_to_string(sandbox.emulator().join("all.cu.o.names")).unwrap();
    let flash = ["flash_64", "flash_128"];
    assert_eq!(launched(trace), compiled.split('"').skip(1).step_by(2).chain(flash).collect());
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
    assert!(count(&trace, "graph") > 0 && count(&trace, "nccl all_gather") == 1);
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn the_doctor_checks_and_times_a_models_shapes() {
    let mut sandbox = with_wide_model("qwen2", 1);
    let report =
        sandbox.run("doctor --rounds 1 --model wide/config.json --time --tokens 64 --decode 3x70,9x200").stdout;
    let (checks, times) = report.split_once("The device's limits: 989 TFLOP/s, 3352 GB/s").expect(&report);
    let checked =
        checks.split_once("at the model's shapes").unwrap().1.lines().filter_map(|it| it.strip_prefix("  ok "));
    let names: Vec<&str> = checked.filter_map(|line| line.split_whitespace().next()).collect();
    assert_eq!(names, rlhf_kernels::check::operations().collect::<Vec<_>>());
    for name in names.into_iter().filter(|&name| name != "recording").chain(["decode 3x70", "decode 9x200"]) {
        assert!(
            times.lines().any(|line| line.starts_with(&format!("  {name} ")) && line.contains('%')),
            "{name}: {times}"
        );
    }

    // With heads of 128, only this kernel runs for the model, and the first round of small sizes never runs it.
    sandbox.edit_json("wide/config.json", |config| config["head_dim"] = 128.into());
    sandbox.env.push(("EMULATED_FAULT", "key_gradients_128".into()));
    let report = sandbox.refuse("doctor --rounds 1 --model wide --only attend_backward", &[]);
    let (small, real) = report.split_once("at the model's shapes").unwrap();
    assert!(!small.contains("WRONG") && real.contains("WRONG attend_backward"), "{report}");
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn rebuilt_kernels_are_loaded_in_place_of_the_embedded_ones() {
    let sandbox = with_wide_model("llama", 1);
    sandbox.write("other.cu", "extern \"C\" __global__ void other() {}");
    succeed(Command::new("nvcc").args(["--fatbin", "other.cu", "-o", "other.fatbin"]).current_dir(sandbox.path("")));
    // The emulator runs its own build whatever is loaded, and traces the size in the file's header.
    let loaded = format!("module of {} bytes", sandbox.path("other.fatbin").metadata().unwrap().len() - 16);
    let job = format!("train --dry-run {OFFLINE} {UNCHECKED} model.path=wide");
    for (more, times) in [("", 0), ("gpu.kernels=other.fatbin", 1)] {
        sandbox.run(&format!("{job} {more}"));
        assert_eq!(count(&take_trace(&sandbox), &loaded), times);
    }
    sandbox.refuse(&format!("{job} gpu.kernels=other.cu"), &["other.cu", "not a fatbin", "nvcc-options"]);
    sandbox.refuse("doctor --kernels missing.fatbin", &["missing.fatbin"]);
    sandbox.refuse(&format!("{job} gpu.use_reference=atend"), &["gpu.use_reference", "`atend`", "attend"]);
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn a_planted_wrong_kernel_is_named_and_replaced_or_fatal() {
    let mut sandbox = with_wide_model("llama", 2);
    let job = format!("{OFFLINE} model.path=wide device=cuda --plugin grpo");
    sandbox.train("sound", &format!("{job} gpu.self_check=off"));

    sandbox.env.push(("EMULATED_FAULT", "rotate".into()));
    sandbox.train("unchecked", &format!("{job} gpu.self_check=off"));
    let notes = sandbox.run(&format!("train --out checked {job}")).stderr;
    assert!(
        notes.contains("WRONG KERNELS") && notes.matches("\n  `").count() == 1 && notes.contains("`rotate` differs"),
        "{notes}"
    );
    let [unchecked, checked] =
        ["unchecked/model", "checked/model"].map(|got| error(&sandbox, got, "sound/model", "wide"));
    assert!(checked < 0.01 && unchecked > 3.0 * checked, "off by {checked} with the check, and {unchecked} without");

    sandbox.env.push(("EMULATED_FAULT", "key_gradients_64".into()));
    sandbox.refuse(
        &format!("train --out fatal {job} gpu.self_check=fatal"),
        &["`attend_backward` gives values that are not finite"],
    );
    assert!(!sandbox.path("fatal").exists());
    sandbox.env.push(("EMULATED_FAULT", "join_splits".into()));
    sandbox.refuse("doctor --rounds 1 --only attend,attend_paged", &["WRONG attend_paged", "ok    attend "]);
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn a_step_in_bfloat16_is_close_to_the_cpus_in_float32() {
    for (family, more) in
        [("llama", "actor.recompute=true"), ("qwen3", ""), ("gpt2", ""), ("llama", "model.lora_rank=4")]
    {
        let sandbox = with_wide_model(family, 2);
        let job = format!("{OFFLINE} model.path=wide --plugin gae --plugin low_var_kl actor.entropy_coeff=0.01 {more}");
        let want = sandbox.train("cpu", &format!("{job} device=cpu"));
        let notes = sandbox.run(&format!("train --out gpu {job} {UNCHECKED}")).stderr;
        assert!(
            notes.contains("Emulated H100") && notes.contains("bfloat16") && !notes.contains("reference path"),
            "{notes}"
        );
        for name in ["actor/grad_norm", "critic/grad_norm", "critic/vf_loss", "actor/entropy"] {
            for (got, want) in column(&sandbox.metrics("gpu"), name).iter().zip(column(&want, name)) {
                assert!((got / want - 1.0).abs() < 0.03, "{family} {more}: {name} is {got}, not {want}");
            }
        }
        // A frozen base is rounded, so with adapters only they can be compared.
        if !more.contains("lora") {
            let error = error(&sandbox, "gpu/model", "cpu/model", "wide");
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
    let notes = sandbox.run(&format!("train --out gpu {job} {UNCHECKED} precision=float32")).stderr;
    assert_eq!(notes.matches("takes the slow reference path").count(), 1, "{notes}");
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
        let [got, want] = [UNCHECKED, "device=cpu"]
            .map(|device| serde_json::from_str::<Value>(&sandbox.run(&format!("{job} {device}")).stdout).unwrap());
        for name in want.as_object().unwrap().keys() {
            assert!((number(&got, name) - number(&want, name)).abs() < 1e-4, "{model}: {got} {want}");
        }
    }
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn the_host_waits_no_more_often_for_more_blocks_or_sequences() {
    let waits = [(2, 3), (4, 3), (2, 6)].map(|(layers, n)| {
        let sandbox = with_wide_model("llama", layers);
        let job = format!("{ONLINE} {UNCHECKED} model.path=wide --plugin gae --plugin low_var_kl");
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
        assert_eq!((marks, count(&trace, "pop")), ([phases, phases].concat(), 20));
        let [start, end] = ["push gen", "push guard"].map(|mark| trace.iter().rposition(|line| line == mark).unwrap());
        ["wait", "download", "upload", "upload pinned"].map(|line| count(&trace[start..end], line))
    });
    assert!(waits[0] == waits[1] && waits[0] == waits[2] && waits[0][3] > 6, "{waits:?}");
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn offloading_saves_memory_and_neither_it_nor_resuming_changes_a_bit() {
    let sandbox = with_wide_model("qwen3", 2);
    let job = format!(
        "{ONLINE} {UNCHECKED} model.path=wide trainer.steps=3 --plugin gae --plugin low_var_kl guard.rollback=true"
    );
    let offload = ["actor_rollout_ref.actor.fsdp_config", "critic.fsdp"]
        .map(|key| format!("{key}.param_offload=true {key}.optimizer_offload=true"))
        .join(" ");
    let resident = sandbox.train("resident", &job);
    assert!(!take_trace(&sandbox).iter().any(|line| line.starts_with("overlap")));
    sandbox.train("offloaded", &format!("{job} {offload} trainer.steps=1"));
    let offloaded = sandbox.train("offloaded", &format!("{job} {offload} reference.param_offload=true"));
    assert!(
        sandbox.same_bits("resident/model", "offloaded/model")
            && sandbox.same_bits("resident/critic", "offloaded/critic")
    );
    let trace = take_trace(&sandbox);
    assert!(count(&trace, "overlap product") > 0 && count(&trace, "overlap download") > 0);

    // Of each model's state, the weights and the moments leave.
    let [with, without] = [&offloaded, &resident].map(|steps| number(&steps[2], "perf/max_memory_allocated_gb"));
    assert!(without - with > 1.4 * number(&resident[2], "perf/actor_state_gb"), "{with} and {without}");
    // Two operations for each weight of a matrix and token, three times over, and a little for attention.
    let sum = |phase| {
        number(&resident[2], &format!("perf/mfu/{phase}")) * number(&resident[2], &format!("timing_s/update_{phase}"))
    };
    let most =
        6.0 * number(&resident[2], "perf/actor_state_gb") * 1e9 / 16.0 * number(&resident[2], "perf/total_num_tokens");
    assert!(
        ["actor", "critic"].map(sum).iter().all(|seconds| (0.1..1.5).contains(&(seconds * 989e12 / most))),
        "{resident:?}"
    );
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn a_small_cache_changes_no_response_and_running_out_of_memory_gives_advice() {
    let mut sandbox = with_wide_model("llama", 2);
    let job = format!("{ONLINE} {UNCHECKED} model.path=wide --plugin grpo trainer.steps=1");
    sandbox.refuse(
        &format!("train {job} rollout.gpu_memory_utilization=1e-6"),
        &["set rollout.gpu_memory_utilization=0.001"],
    );
    let decoded = ["0.5", "3e-5"].map(|share| {
        sandbox.train(share, &format!("{job} actor_rollout_ref.rollout.gpu_memory_utilization={share}"));
        count(&take_trace(&sandbox), "graph")
    });
    assert!(decoded[0] < decoded[1] && sandbox.same_bits("0.5/model", "3e-5/model"), "{decoded:?}");

    // cuBLAS's workspace takes 33.6 MB.
    for bytes in ["1e6", "34.2e6", "36e6"] {
        sandbox.env.push(("EMULATED_BYTES", bytes.into()));
        sandbox.refuse(&format!("train {job} trainer.memory_gb=80"), &["ran out of memory", "actor.max_tokens"]);
    }
    sandbox.refuse(&format!("train {job}"), &["this job needs about"]);
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn weights_that_are_not_finite_are_not_hidden() {
    let sandbox = with_wide_model("llama", 2);
    sandbox.edit_weights("wide", |weights| {
        let norm = weights.get_mut("model.norm.weight").unwrap();
        *norm = (&*norm * f64::NAN).unwrap();
    });
    sandbox
        .refuse(&format!("train {ONLINE} {UNCHECKED} model.path=wide rollout.top_p=0.5"), &["logits are not finite"]);
    sandbox.refuse(&format!("train {OFFLINE} {UNCHECKED} model.path=wide --plugin grpo"), &["finite"]);
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn without_a_gpu_it_says_so() {
    let mut sandbox = Sandbox::new().on_emulated_gpu();
    sandbox.refuse(&format!("train {OFFLINE} device=cuda:1"), &["device=cuda:1", "0 to 0"]);
    // This leaves the toolkit's stub of a driver.
    sandbox.env.retain(|(name, _)| *name != "LD_PRELOAD");
    sandbox.refuse(&format!("train {OFFLINE} device=cuda"), &["device=cuda", "nvidia-smi"]);
    assert!(sandbox.run(&format!("train {OFFLINE}")).stderr.contains("using the CPU, because the NVIDIA driver"));
}

#[test]
#[ignore = "needs `scripts/cuda check`, and MPICH"]
fn ranks_take_a_gpu_each_and_learn_what_one_does() {
    let mut sandbox = with_wide_model("llama", 2).with_launcher(LAUNCHERS[0]);
    let job = format!("{ONLINE} {UNCHECKED} model.path=wide --plugin grpo trainer.steps=1");
    sandbox.refuse(&format!("train {job} --ranks 2"), &["each of the 2 ranks needs a GPU of its own"]);
    sandbox.env.push(("EMULATED_GPUS", "3".into()));
    let report = sandbox.run("doctor --rounds 1 --ranks 2 --only add,nccl").stdout;
    assert!(report.contains("ok    all_to_all"), "{report}");

    let want = sandbox.train("one", &job);
    for (at, strategy) in
        ["2 --plugin fsdp", "3 --plugin fsdp:gather_for_sampling=false --plugin ulysses:size=3"].iter().enumerate()
    {
        let got = sandbox.train(&at.to_string(), &format!("{job} --ranks {strategy}"));
        assert_eq!(column(&got, "critic/score/mean"), column(&want, "critic/score/mean"));
        let error = error(&sandbox, &format!("{at}/model"), "one/model", "wide");
        assert!(error < 0.02, "{strategy}: off by {error}");
    }
}
