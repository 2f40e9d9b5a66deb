//! Tests of choosing a device and a precision, in a build without CUDA.

use serde_json::Value;

use crate::common::{Sandbox, column, distance, number};
use crate::{OFFLINE, ONLINE};

#[test]
fn updates_at_a_learning_rate_of_1e_6_survive_bfloat16() {
    let sandbox = Sandbox::new();
    for precision in ["float32", "bfloat16"] {
        let rates = "actor.lr=1e-6 actor.eps=1e-8 actor.weight_decay=0 --plugin grpo";
        sandbox.train(precision, &format!("{OFFLINE} {rates} precision={precision}"));
    }
    let [start, want, got] = ["models/llama", "float32/model", "bfloat16/model"].map(|model| sandbox.weights(model));
    for (name, start) in &start {
        // Adam's first steps follow the signs of the gradients, and rounding flips the sign of a few small ones.
        let moved = distance(&want[name], start);
        let error = distance(&got[name], &want[name]);
        assert!(moved > 0.0, "{name} is off by {error}, and moved by {moved}");
        assert!(error < 0.3 * moved, "{name} is off by {error}, and moved by {moved}");
    }
}

#[test]
fn bfloat16_forward_passes_use_the_latest_weights_even_after_a_resume() {
    let sandbox = Sandbox::new();
    let job = format!("{OFFLINE} --plugin low_var_kl");
    let want = column(&sandbox.train("exact", &job), "actor/kl_loss");
    let got = column(&sandbox.train("whole", &format!("{job} precision=bf16")), "actor/kl_loss");
    assert_eq!(got[0], 0.0, "{got:?}, where float32 has {want:?}");
    assert!((got[1] / want[1] - 1.0).abs() < 0.1, "{got:?}, where float32 has {want:?}");

    sandbox.train("parts", &format!("{job} precision=bf16 trainer.steps=1"));
    sandbox.train("parts", &format!("{job} precision=bf16"));
    assert!(sandbox.has_same_weights("whole/model", "parts/model"));
}

#[test]
fn in_bfloat16_the_samplers_log_probabilities_are_reused_as_the_old_ones() {
    let sandbox = Sandbox::new();
    let job = format!("{ONLINE} precision=bf16 actor.mini_batch_size=2 --plugin grpo");
    // With an entropy term, no response is skipped for having a zero advantage.
    let job = format!("{job} actor.entropy_coeff=0.01");
    let flops = |out, extra| {
        let step = &sandbox.train(out, &format!("{job} trainer.steps=1 {extra}"))[0];
        number(step, "perf/flops_per_second") * number(step, "timing_s/step")
    };
    // The sampler's log-probabilities are bit-identical to the trainer's, so bfloat16 needs no forward pass for them.
    let exact = flops("a", "precision=float32");
    let rounded = flops("b", "");
    let recomputed = flops("c", "rollout.recompute_log_probs=true");
    assert!((rounded / exact - 1.0).abs() < 0.01, "{exact}, {rounded}, {recomputed}");
    assert!(1.06 * rounded < recomputed, "{exact}, {rounded}, {recomputed}");
    assert!(sandbox.has_same_weights("b/model", "c/model"));
}

#[test]
fn a_gpu_is_rejected_and_gpu_settings_are_reported_as_unused() {
    let sandbox = Sandbox::new();
    sandbox.run_expecting_error(
        &format!("train {ONLINE} device=cuda:1"),
        &["device=cuda:1", "without CUDA", "scripts/cuda build"],
    );
    sandbox.run_expecting_error(&format!("train {ONLINE} device=tpu"), &["device", "cuda:1"]);
    let keys = "gpu.graphs=false actor.param_offload=true actor_rollout_ref.rollout.gpu_memory_utilization=0.6 \
        trainer.device=cuda";
    let stderr = sandbox.run(&format!("train --dry-run {ONLINE} {keys}")).stderr;
    let line = stderr.lines().find(|line| line.contains("runs on the CPU")).expect(&stderr);
    for given in keys.split(' ') {
        assert!(line.contains(given.split('=').next().unwrap()), "{line}");
    }
}

#[test]
fn a_plan_can_be_made_for_gpus_that_are_not_present() {
    let sandbox = Sandbox::new();
    let job = format!("plan --json model.path={}", crate::common::repository("examples/shapes/7b").display());
    let state = |extra: &str| {
        let json: Value =
            serde_json::from_str(&sandbox.run(&format!("{job} --plugin grpo trainer.memory_gb=80 {extra}")).stdout)
                .unwrap();
        ["state", "offloaded"].map(|key| json["memory_gb"][key].as_f64().unwrap_or(0.0))
    };
    // A parameter takes 16 bytes on the CPU: the weight, its gradient and two moments. A GPU adds a bfloat16 copy.
    let billions_of_parameters = state("device=cpu")[0] / 16.0;
    for (extra, bytes) in
        [("", [18, 0]), ("actor.optimizer_offload=true", [10, 8]), ("actor.param_offload=true", [12, 4])]
    {
        assert_eq!(
            state(&format!("device=cuda {extra}")).map(|gb| (1e3 * gb / billions_of_parameters).round() as i32),
            bytes.map(|bytes| 1000 * bytes),
            "{extra}"
        );
    }
    sandbox.run_expecting_error(&format!("{job} device=cuda"), &["trainer.memory_gb"]);
}

#[test]
fn the_doctor_checks_the_kernels_and_says_what_is_missing() {
    let mut sandbox = Sandbox::new();
    sandbox.env.push(("PATH", String::new()));
    let report = sandbox.run("doctor --rounds 1").stdout;
    for fragment in ["without CUDA", "no mpirun", "in Python need it", "ok    attend_backward", "All is well"] {
        assert!(report.contains(fragment), "no `{fragment}` in:\n{report}");
    }
    sandbox.run_expecting_error("doctor --device cuda", &["without CUDA"]);
    let report = sandbox
        .run("doctor --rounds 1 --model models/qwen2/config.json --time --tokens 32 --decode 8x100,2x99999")
        .stdout;
    for fragment in ["at the model's shapes", "\n  attend_backward ", "\n  decode 8x100  ", "2x99999 is past"] {
        assert!(report.contains(fragment), "no `{fragment}` in:\n{report}");
    }
    sandbox.run_expecting_error("doctor --model models/none", &["models/none"]);
}
