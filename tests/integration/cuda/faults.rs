//! Kernels that crash or hang, and collectives that never finish.

use super::{ON_GPU, on_four_gpus, with_wide_model};
use crate::common::Sandbox;
use crate::{OFFLINE, ONLINE};

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn slow_cuda_the_doctor_continues_past_a_kernel_that_crashes_and_one_that_hangs() {
    let mut sandbox = with_wide_model("qwen2", 1);
    sandbox.env.push(("EMULATED_CRASH", "embed".into()));
    sandbox.env.push(("EMULATED_HANG", "norm_forward_fast".into()));
    let report = sandbox.run_expecting_error(
        "doctor --rounds 1 --only add,norm,rotate,embed,combine,decode --timeout 15 --model wide --time --tokens 64 \
         --decode 3x70",
        &["3 of the checks failed"],
    );
    let (bfloat16, float32) = report.split_once("in float32").unwrap();
    let (verdicts, timings) = bfloat16.split_once("The device's limits").unwrap();
    assert!(verdicts.contains("WRONG norm                    hangs"), "{report}");
    assert!(verdicts.contains("WRONG embed                   fails"), "{report}");
    assert!(verdicts.contains("ILLEGAL_ADDRESS"), "{report}");
    for name in ["add", "rotate", "combine"] {
        assert_eq!(verdicts.matches(&format!("ok    {name} ")).count(), 2, "{name}: {report}");
        assert_eq!(timings.matches(&format!("\n  {name} ")).count(), 1, "{name}: {report}");
    }
    assert!(timings.contains("decode 3x70"), "{report}");
    assert!(timings.contains("with the reference for norm, embed"), "{report}");
    assert!(float32.contains("ok    norm "), "{report}");
    assert!(float32.contains("ok    combine "), "{report}");

    let report = sandbox.run("doctor --rounds 1 --only add,norm,embed --skip norm,embed").stdout;
    assert_eq!(report.matches("  ok ").count(), 2, "{report}");
    sandbox.run_expecting_error("doctor --only decode", &["nothing to check", "--time"]);
    sandbox.run_expecting_error("doctor --skip nrom", &["--skip", "`nrom`", "norm"]);
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn the_doctor_finds_a_driver_that_reads_pageable_memory_late() {
    let mut sandbox = Sandbox::new().on_emulated_gpu();
    sandbox.env.push(("EMULATED_FAULT", "pageable_uploads".into()));
    sandbox.run_expecting_error(
        "doctor --only pageable_uploads,offloading",
        &["WRONG pageable_uploads", "ok    offloading"],
    );
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn a_run_self_checks_only_its_models_kernels_and_names_one_that_crashes_or_hangs() {
    let mut sandbox = with_wide_model("qwen2", 1);
    let job = format!("train {OFFLINE} model.path=wide device=cuda --plugin grpo trainer.steps=1");
    let unused = "delta_prepare_bf16,route,sink,convolve,attend_64,attend_256,flash_128,key_gradients_128,sample";
    sandbox.env.push(("EMULATED_CRASH", format!("{unused},activate")));
    sandbox.run_expecting_error(
        &job,
        &["self-check of the kernel `activate`", "gpu.use_reference=[activate]", "ILLEGAL_ADDRESS"],
    );
    let stderr = sandbox.run(&format!("{job} gpu.use_reference=[activate]")).stderr;
    assert!(!stderr.contains("WRONG"), "{stderr}");

    sandbox.env.push(("EMULATED_CRASH", String::new()));
    sandbox.env.push(("EMULATED_HANG", "activate".into()));
    let fragments =
        ["self-check of the kernel `activate`", "gpu.use_reference=[activate]", "has not finished after 2 s"];
    sandbox.run_expecting_error(&format!("{job} trainer.hang_timeout=2"), &fragments);
}

#[test]
#[ignore = "needs `scripts/cuda check`, and MPICH"]
fn slow_cuda_a_stuck_collective_ends_the_job_and_names_the_rank_and_the_operation() {
    let mut sandbox = on_four_gpus(with_wide_model("llama", 1));
    sandbox.env.push(("EMULATED_FAULTY_GPU", "1".into()));
    let job = format!("train {ONLINE} {ON_GPU} model.path=wide --plugin grpo --ranks 2");

    sandbox.env.push(("EMULATED_HANG", "reduce_scatter".into()));
    let report = sandbox
        .run_expecting_error(&format!("{job} --plugin fsdp actor_rollout_ref.nccl_timeout=5"), &["hang_timeout"]);
    assert!(report.contains(" of 2: NCCL's reduce_scatter among ranks [0, 1] has not finished after 5 s"), "{report}");

    sandbox.env.push(("EMULATED_HANG", "all_gather_in_graph".into()));
    let report = sandbox.run_expecting_error(&format!("{job} --plugin tensor_parallel trainer.hang_timeout=5"), &[]);
    assert!(report.contains("all_gather in a decoding step among ranks [0, 1] has not finished"), "{report}");

    // A network error is reported immediately, without waiting for the timeout.
    sandbox.env.push(("EMULATED_CRASH", "all_reduce".into()));
    sandbox.run_expecting_error(
        &job,
        &["rank 1 of 2: NCCL's all_reduce among ranks [0, 1] has failed", "ncclRemoteError"],
    );
}
