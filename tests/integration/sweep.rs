//! Pairwise coverage of the features. Each run has a twin that is killed and resumed, under settings that must not
//! change the result, and the two must end with the same bytes. To cover a new feature, add a value to `FEATURES`.

use std::collections::BTreeSet;
use std::process::Stdio;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

use crate::common::{Sandbox, repository};

const ROLLOUT_SETTINGS: &str =
    "data.train_files=prompts.jsonl data.max_response_length=6 plugins.reward=regex:pattern=e";
/// Each entry lists the values of one feature. Those of the last entry are given only to the twin.
const FEATURES: [&[&str]; 6] = [
    &[
        "train --plugin grpo",
        "train --plugin gae --plugin low_var_kl",
        "train --plugin grpo agent.path=agent.py",
        "train --plugin grpo agent.path=players.py --plugin replay",
        "train --plugin rloo --plugin pass_rate data.train_files=[] data.generator=generator.py",
        "sft data.train_files=chats.jsonl",
        "dpo data.train_files=pairs.jsonl",
        "distill data.train_files=chats.jsonl teacher.path=models/llama3",
    ],
    &[
        "model.path=families/gemma4",
        "model.path=families/qwen4_moe",
        "model.path=families/nemotron_h",
        "model.path=start/adapter",
    ],
    &["", "model.lora_rank=2 model.modules_to_save=[lm_head]", "model.lora_rank=2 model.int4=true"],
    &["", "rollout.lag=1"],
    &["", "data.system_prompt=Brief. data.shuffle=false"],
    &[
        "checkpoint.minutes=1e-9",
        "checkpoint.every=2 actor.recompute=true rollout.speculate=off",
        "checkpoint.at_end=false rollout.max_sequences=3",
    ],
];
const AGENT: &str = "from wire import *\n\ndef run(data, base_url, api_key):\n    \
    return [len(ask(base_url, api_key, [user(data['prompt'])], max_tokens=2)['message']['content']) for _ in 'ab'][-1]\n";

/// Two roles with structured output and turn scores, and the frozen model.
const PLAYERS: &str = "from wire import *\n\ndef run(data, base_url, api_key):\n    \
    digit = {'type': 'json_schema', 'json_schema': {'schema': {'enum': [1, 2, 3]}}}\n    \
    play = lambda **who: int(ask(base_url, api_key, [user(data['prompt'])], response_format=digit, **who)['message']['content'])\n    \
    a, b, c = play(user='a'), play(user='b'), play(model='reference')\n    \
    return {'score': {'a': a - b, 'b': b - c}, 'turn_scores': [a / 4, None]}\n";

/// Returns every pair of a case's values, each with the index of its feature.
fn value_pairs<const N: usize>(case: [&str; N]) -> BTreeSet<[(usize, &str); 2]> {
    let after = move |first: usize| (first + 1..N).map(move |second| [first, second].map(|index| (index, case[index])));
    (0..N).flat_map(after).collect()
}

/// Returns cases that together cover every pair of feature values. They are chosen greedily from seeded random
/// candidates, and `RLHF_SWEEP_SEED` gives other combinations.
pub fn covering_cases<const N: usize>(
    features: [&[&'static str]; N],
    is_invalid: impl Fn(&[&str; N]) -> bool,
) -> Vec<[&'static str; N]> {
    let mut rng = StdRng::seed_from_u64(std::env::var("RLHF_SWEEP_SEED").map_or(0, |seed| seed.parse().unwrap()));
    let random_cases = std::iter::repeat_with(|| features.map(|values| values[rng.random_range(0..values.len())]));
    let candidates = Vec::from_iter(random_cases.filter(|case| !is_invalid(case)).take(300));
    let mut uncovered = BTreeSet::from_iter(candidates.iter().copied().flat_map(value_pairs));
    let mut cases = Vec::new();
    while !uncovered.is_empty() {
        let best = *candidates.iter().max_by_key(|&&case| value_pairs(case).intersection(&uncovered).count()).unwrap();
        uncovered = &uncovered - &value_pairs(best);
        cases.push(best);
    }
    cases
}

/// Writes five rows of each kind of data, so that an epoch ends with a smaller batch.
fn with_inputs() -> Sandbox {
    let sandbox = Sandbox::new();
    for family in ["gemma4", "qwen4_moe", "nemotron_h"] {
        sandbox.add_family(family);
    }
    let write = |name: &str, row: fn(String) -> Value| {
        sandbox.write_rows(name, (0..5).map(|index| row(format!("Row {index}"))))
    };
    write("prompts.jsonl", |text| json!({"prompt": text}));
    write("pairs.jsonl", |text| json!({"system": "Choose.", "input": text, "chosen": "Yes", "rejected": "No"}));
    write(
        "chats.jsonl",
        |text| json!({"conversations": [{"from": "human", "value": text}, {"from": "gpt", "value": text}]}),
    );
    sandbox.write("wire.py", std::fs::read(repository("tests/python/wire.py")).unwrap());
    sandbox.write("agent.py", AGENT);
    sandbox.write("players.py", PLAYERS);
    sandbox.write("generator.py", "def row(index, seed):\n    return {'prompt': f'Row {seed % 100}'}\n");
    sandbox.run("sft model.path=models/llama data.train_files=chats.jsonl model.lora_rank=2 --out start");
    sandbox
}

#[test]
#[ignore = "needs Python"]
fn every_pair_of_features_ends_on_the_same_bytes_after_a_kill() {
    let sandbox = with_inputs();
    for (number, case) in covering_cases(FEATURES, |_| false).into_iter().enumerate() {
        let [job @ .., twin_settings] = case;
        let rollout_settings = if job[0].starts_with("train") { ROLLOUT_SETTINGS } else { "" };
        let job = job.join(" ");
        let (command, settings) = job.split_once(' ').unwrap();
        let job = format!("{command} {rollout_settings} {settings} data.batch_size=2 trainer.steps=6 actor.lr=1e-3");
        sandbox.run(&format!("{job} --out {number}"));

        let twin = format!("{job} {twin_settings} --out twin-{number}");
        let mut child = sandbox.command(&twin).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        let log = sandbox.path(&format!("twin-{number}/metrics.jsonl"));
        let steps = || std::fs::read_to_string(&log).map_or(0, |text| text.lines().count());
        while steps() <= number % 5 && child.try_wait().unwrap().is_none() {
            std::thread::sleep(Duration::from_millis(1));
        }
        child.kill().and_then(|()| child.wait()).unwrap();
        sandbox.run(&twin);
        assert!(sandbox.has_same_weights(&format!("{number}/model"), &format!("twin-{number}/model")), "{case:?}");
        assert_eq!(steps(), 6, "{case:?}");
    }
}
