//! Checks of the CUDA kernels for data races, and of the machine code that they compile to.

use std::path::PathBuf;
use std::process::Command;

use super::{assert_every_kernel_ran, take_trace};
use crate::common::{Sandbox, repository, succeed};

fn under_thread_sanitizer() -> Sandbox {
    let mut sandbox = Sandbox::new().on_emulated_gpu();
    let libraries = ["libtsan.so", "libemulator-races.so"].map(|name| sandbox.emulator_folder().join(name));
    sandbox.env.retain(|(name, _)| *name != "NVTX_INJECTION64_PATH");
    sandbox.env.push(("LD_PRELOAD", format!("{}:{}", libraries[0].display(), libraries[1].display())));
    // Only rlhf's kernels are instrumented, so ThreadSanitizer cannot judge the memcpy calls of the rest of the
    // process.
    sandbox.env.push(("TSAN_OPTIONS", "halt_on_error=1 ignore_interceptors_accesses=1".into()));
    sandbox
}

fn source(name: &str) -> PathBuf {
    repository("crates/rlhf-kernels/cuda").join(name)
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn slow_cuda_every_kernel_agrees_with_its_reference_and_has_no_data_race() {
    let sandbox = under_thread_sanitizer();
    let report = sandbox.run("doctor --rounds 4 --timeout 3000");
    assert!(report.stdout.contains("All is well"), "{}", report.stdout);
    assert!(!report.stderr.contains("ThreadSanitizer"), "{}", report.stderr);
    assert_every_kernel_ran(&sandbox, &take_trace(&sandbox));
}

#[test]
#[ignore = "needs `scripts/cuda check`"]
fn slow_cuda_a_removed_barrier_is_caught() {
    let mut sandbox = under_thread_sanitizer();
    // Each case removes the first barrier that follows the given text in the given file.
    for (file, after, operation) in [
        // Without this barrier every result is still right, so only the sanitizer can notice.
        ("experts.cuh", "DEVICE uint32_t take_best", "route"),
        ("attention_tiles.cuh", "finish_copies();", "matmul_groups_backward"),
        ("squares.cuh", "DEVICE Staged stage(", "delta_rule"),
    ] {
        let text = std::fs::read_to_string(source(file)).unwrap();
        let mut lines = (1..).zip(text.lines()).skip_while(|(_, line)| !line.contains(after));
        let (number, _) = lines.find(|(_, line)| line.contains("__syncthreads()")).unwrap();
        sandbox.env.push(("EMULATED_REMOVED_BARRIER", format!("{file}:{number}")));
        let wrong = format!("WRONG {operation}");
        sandbox.run_expecting_error(
            &format!("doctor --rounds 3 --only {operation}"),
            &["ThreadSanitizer: data race", &wrong],
        );
    }
}

/// `scripts/cuda check` runs the same script on the real kernels.
#[test]
#[ignore = "needs `scripts/cuda check`"]
fn slow_cuda_the_machine_code_check_finds_planted_branches_and_spills() {
    let sandbox = Sandbox::new();
    let kernel = std::fs::read_to_string(source("attention_backward.cuh")).unwrap();
    let (templates, _) = kernel.split_once("BACKWARD_FOR(64, 64)").unwrap();
    for (original, planted, message) in [
        ("__expf(sees ? exponent : -INFINITY)", "sees ? 1 / expf(-exponent) : 0", "between its products"),
        ("__launch_bounds__(TILE_THREADS)", "__launch_bounds__(TILE_THREADS, 8)", "it spills"),
    ] {
        assert!(templates.contains(original));
        sandbox.write("planted.cu", templates.replace(original, planted) + "BACKWARD_FOR(64, 64)");
        let mut nvcc = Command::new("nvcc");
        nvcc.args(["-std=c++17", "--cubin", "-arch=sm_90", "planted.cu", "-I"]).arg(source(""));
        succeed(nvcc.current_dir(sandbox.path("")));
        let mut script = Command::new(repository("scripts/machine_code.py"));
        let output = script.arg(sandbox.path("planted.cubin")).output().unwrap();
        let errors = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success(), "{message}: {errors}");
        assert!(errors.contains(message), "{message}: {errors}");
    }
}
