//! Every pair of the GPU path's features in one run or another, each of which must sample and learn what the CPU does.

use std::collections::BTreeSet;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::{UNCHECKED, dumped_responses, error, on_four_gpus};
use crate::ONLINE;
use crate::common::Sandbox;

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

type Case = [&'static str; FEATURES.len()];

fn pairs(case: Case) -> BTreeSet<[(usize, &'static str); 2]> {
    let after = move |first: usize| (first + 1..case.len()).map(move |second| [first, second].map(|at| (at, case[at])));
    (0..case.len()).flat_map(after).collect()
}

/// Greedily, from seeded draws. `RLHF_SWEEP_SEED` gives other combinations.
fn covering_cases() -> Vec<Case> {
    let mut rng = StdRng::seed_from_u64(std::env::var("RLHF_SWEEP_SEED").map_or(0, |seed| seed.parse().unwrap()));
    let draws = std::iter::repeat_with(|| FEATURES.map(|values| values[rng.random_range(0..values.len())]));
    let is_refused = |case: &Case| case[1].contains("lag") && case[3].contains("expert_parallel");
    let candidates = Vec::from_iter(draws.filter(|case| !is_refused(case)).take(300));
    let mut uncovered = BTreeSet::from_iter(candidates.iter().copied().flat_map(pairs));
    let mut cases = Vec::new();
    while !uncovered.is_empty() {
        let best = *candidates.iter().max_by_key(|&&case| pairs(case).intersection(&uncovered).count()).unwrap();
        uncovered = &uncovered - &pairs(best);
        cases.push(best);
    }
    cases
}

#[test]
#[ignore = "needs `scripts/cuda check`, and MPICH"]
fn every_pair_of_features_agrees_with_the_cpu() {
    for case in covering_cases() {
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
