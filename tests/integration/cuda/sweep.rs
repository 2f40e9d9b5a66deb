//! Every pair of the GPU path's features in one run or another, each of which must sample and learn what the CPU does.

use super::{UNCHECKED, dumped_responses, error, on_four_gpus};
use crate::ONLINE;
use crate::common::Sandbox;
use crate::sweep::covering_cases;

/// Those that change what is learned, and so are given to the CPU too.
const OF_THE_JOB: usize = 3;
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
fn every_pair_of_features_agrees_with_the_cpu() {
    for case in covering_cases(FEATURES, |case| case[1].contains("lag") && case[3].contains("expert_parallel")) {
        let sandbox = on_four_gpus(Sandbox::new().on_emulated_gpu());
        let folder = sandbox.add_family(case[0].rsplit('/').next().unwrap());
        let job = format!(
            "{ONLINE} --plugin grpo precision=float32 data.batch_size=2 data.max_response_length=6 actor.entropy_coeff=0.1 {}",
            case[..OF_THE_JOB].join(" ")
        );
        sandbox.train("cpu", &format!("{job} device=cpu rollout.dump_dir=cpu/dump"));
        sandbox.train("gpu", &format!("{job} {UNCHECKED} {} rollout.dump_dir=gpu/dump", case[OF_THE_JOB..].join(" ")));
        assert_eq!(dumped_responses(&sandbox, "gpu", 2), dumped_responses(&sandbox, "cpu", 2), "{case:?}");
        let error = error(&sandbox, "gpu/model", "cpu/model", &folder);
        assert!(error < 1e-3, "{case:?}: off by {error}");
    }
}
