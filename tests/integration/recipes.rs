//! Tests of the recipes in `examples/`, and of stop strings.

use crate::ONLINE;
use crate::common::{Sandbox, json_lines, number, repository};

#[test]
fn a_stop_string_ends_a_response_at_the_token_that_completes_it() {
    let sandbox = Sandbox::new();
    let job = format!(
        "{ONLINE} --plugin grpo trainer.steps=1 rollout.n=16 data.max_response_length=60 rollout.ignore_eos=true"
    );
    let outputs = |out: &str, extra: &str| {
        sandbox.train(out, &format!("{job} rollout.dump_dir={out}/dump {extra}"));
        let rows = json_lines(&sandbox.read(&format!("{out}/dump/1.jsonl")));
        rows.iter().map(|row| row["output"].as_str().unwrap().to_owned()).collect::<Vec<_>>()
    };
    let whole = outputs("whole", "");
    // The stop strings are runs of letters from within the responses. Most of them span several tokens.
    let runs =
        whole.iter().filter_map(|text| text.as_bytes().windows(5).find(|run| run.iter().all(u8::is_ascii_alphabetic)));
    let stop_strings: Vec<&str> = runs.map(|run| str::from_utf8(run).unwrap()).take(12).collect();
    let stopped = outputs("stopped", &format!("rollout.stop=[{}]", stop_strings.join(",")));
    let end = |text: &str| stop_strings.iter().filter_map(|stop| Some(text.find(stop)? + stop.len())).min();
    for (whole, stopped) in whole.iter().zip(&stopped) {
        match end(whole) {
            Some(end) => {
                assert!(stopped.starts_with(&whole[..end]), "{whole:?}, {stopped:?}");
                assert!(stopped.len() < end + 12, "{whole:?}, {stopped:?}");
            }
            None => assert_eq!(whole, stopped),
        }
    }
    let ended = whole.iter().filter(|text| end(text).is_some()).count() as f64 / whole.len() as f64;
    assert_eq!(stop_strings.len(), 12, "{ended}");
    assert!(number(&sandbox.metrics("stopped")[0], "response_length/mean") < 60.0 - ended, "{ended}");
}

#[test]
fn every_recipe_trains_at_a_tiny_size() {
    let sandbox = Sandbox::new();
    let tiny = "model.path=models/qwen3 data.val_files=inputs/clean.parquet data.batch_size=4 actor.mini_batch_size=2 \
        data.max_prompt_length=256 data.max_response_length=6 trainer.steps=3";
    let prompts = "data.train_files=inputs/clean.parquet";
    let stored = "data.train_files=inputs/offline/text.parquet";
    let recipes = [
        ("gsm8k-ppo", prompts.to_owned()),
        ("gsm8k-ppo", format!("{stored} --plugin scheduled_kl --plugin length_penalty --plugin repetition_penalty")),
        ("gsm8k-verl", prompts.into()),
        ("gsm8k-grpo", prompts.into()),
        ("gsm8k-cpu", format!("{prompts} data.max_prompt_length=500")),
        ("gsm8k-dapo", format!("{prompts} --plugin length_penalty:overlong_len=2")),
        ("70b-grpo", format!("{prompts} device=cpu")),
        ("70b-ppo", format!("{prompts} device=cpu")),
        ("30b-moe-grpo", format!("{prompts} device=cpu model.path={}", sandbox.add_family("qwen3_moe"))),
        ("offline-ppo", format!("{stored} data.truncation=right")),
        ("sentiment", "reward.model.path=classifiers/distilbert".into()),
    ];
    for (index, (name, data)) in recipes.iter().enumerate() {
        let recipe = repository(&format!("examples/{name}.yaml"));
        let steps = sandbox.train(&index.to_string(), &format!("{} {tiny} {data}", recipe.display()));
        assert_eq!(steps.len(), 4, "{name}");
        assert!(number(&steps[3], "actor/grad_norm").is_finite(), "{name}");
    }
    let files =
        repository("examples").read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    for file in files.filter(|file| file.ends_with(".yaml")) {
        assert!(recipes.iter().any(|(name, _)| file == format!("{name}.yaml")), "{file} is not tested");
    }
}
