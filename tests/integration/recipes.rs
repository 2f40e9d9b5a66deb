//! The recipes in `examples/`.

use crate::common::{Sandbox, number, repository};

#[test]
fn every_recipe_trains_at_a_tiny_size() {
    let sandbox = Sandbox::new();
    let tiny = "model.path=models/qwen3 data.val_files=inputs/clean.parquet data.batch_size=4 actor.mini_batch_size=2 \
        data.max_prompt_length=256 data.max_response_length=6 trainer.steps=3";
    let (prompts, stored) = ("data.train_files=inputs/clean.parquet", "data.train_files=inputs/offline/text.parquet");
    let recipes = [
        ("gsm8k-ppo", prompts.to_owned()),
        ("gsm8k-ppo", format!("{stored} --plugin scheduled_kl --plugin length_penalty --plugin repetition_penalty")),
        ("gsm8k-verl", prompts.into()),
        ("gsm8k-grpo", prompts.into()),
        ("gsm8k-dapo", format!("{prompts} --plugin length_penalty:overlong_len=2")),
        ("offline-ppo", stored.into()),
        ("sentiment", "reward.model.path=classifiers/distilbert".into()),
    ];
    for (at, (name, data)) in recipes.iter().enumerate() {
        let recipe = repository(&format!("examples/{name}.yaml"));
        let steps = sandbox.train(&at.to_string(), &format!("{} {tiny} {data}", recipe.display()));
        assert!(steps.len() == 4 && number(&steps[3], "actor/grad_norm").is_finite(), "{name}");
    }
    let files =
        repository("examples").read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    for file in files.filter(|file| file.ends_with(".yaml")) {
        assert!(recipes.iter().any(|(name, _)| file == format!("{name}.yaml")), "{file} is not tested");
    }
}
