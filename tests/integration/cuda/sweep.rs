//! Pairwise coverage of the GPU path's features. Each run must sample and learn what the CPU does.

use super::{ON_GPU, dumped_responses, on_four_gpus, relative_update_error};
use crate::ONLINE;
use crate::common::Sandbox;
use crate::sweep::covering_cases;

/// The first so many features change what is learned, so the CPU run gets them too.
const SHARED_WITH_CPU: usize = 3;
const FEATURES: [&[&str]; 6] = [
    &["model.path=families/qwen3_5_moe", "model.path=families/gpt_oss"],
    &["", "rollout.lag=1"],
    &["", "model.lora_rank=2"],
    &["", "--ranks 2 --plugin fsdp", "--ranks 2 --plugin expert_parallel"],
    &["", "gpu.graphs=false rollout.max_sequences=4"],
    &["", "actor.param_offload=true actor.recompute=true"],
];

#[test]
#[ignore = "needs `scripts/cuda check`, and MPICH"]
fn slow_cuda_every_pair_of_features_agrees_with_the_cpu() {
    for case in covering_cases(FEATURES, |case| case[1].contains("lag") && case[3].contains("expert_parallel")) {
        let sandbox = on_four_gpus(Sandbox::new().on_emulated_gpu());
        let folder = sandbox.add_family(case[0].rsplit('/').next().unwrap());
        let job = format!(
            "{ONLINE} --plugin grpo precision=float32 data.batch_size=2 data.max_response_length=6 actor.entropy_coeff=0.1 {}",
            case[..SHARED_WITH_CPU].join(" ")
        );
        sandbox.train("cpu", &format!("{job} device=cpu rollout.dump_dir=cpu/dump"));
        sandbox
            .train("gpu", &format!("{job} {ON_GPU} {} rollout.dump_dir=gpu/dump", case[SHARED_WITH_CPU..].join(" ")));
        assert_eq!(dumped_responses(&sandbox, "gpu", 2), dumped_responses(&sandbox, "cpu", 2), "{case:?}");
        let error = relative_update_error(&sandbox, "gpu/model", "cpu/model", &folder);
        assert!(error < 1e-3, "{case:?}: off by {error}");
    }
}
