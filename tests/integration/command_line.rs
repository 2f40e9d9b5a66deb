//! The help, hints and start-up lines that guide a new user.

use std::process::Command;

use crate::common::{Sandbox, path_with_rlhf, succeed};
use crate::{ONLINE, PAIRS};

/// Returns the keys in the table that `rlhf settings` prints.
fn listed_settings(sandbox: &Sandbox, words: &str) -> Vec<String> {
    let table = sandbox.run(format!("settings {words}").trim_end()).stdout;
    table.lines().filter_map(|line| Some(line.strip_prefix("| `")?.split('`').next()?.to_owned())).collect()
}

#[test]
fn the_help_names_ten_settings_that_exist() {
    let sandbox = Sandbox::new();
    let help = sandbox.run("train --help").stdout;
    let (_, after_heading) = help.split_once("most runs need:\n").unwrap();
    let lines = after_heading.lines().take_while(|line| !line.is_empty());
    let named: Vec<&str> = lines.map(|line| line.trim().split('=').next().unwrap()).collect();
    assert_eq!(named.len(), 10);
    let all = listed_settings(&sandbox, "");
    for key in named {
        assert!(all.iter().any(|setting| setting == key), "{key}");
    }
}

#[test]
fn settings_are_found_by_name_by_description_and_by_other_trainers_names() {
    let sandbox = Sandbox::new();
    for (words, expected) in [
        ("LoRA", "model.lora_rank"),
        ("nucleus", "rollout.top_p"),
        ("judge concurrent", "reward.judge.concurrency"),
        ("num_generations", "rollout.n"),
        ("ppo_mini_batch_size", "actor.mini_batch_size"),
    ] {
        let found = listed_settings(&sandbox, words);
        assert!(found.iter().any(|key| key == expected), "{words}: {found:?}");
        assert!(!found.iter().any(|key| key == "data.shuffle"), "{words}: {found:?}");
    }
    sandbox.run_expecting_error("settings temprature", &["no setting matches", "did you mean `temperature`"]);
    let verl = sandbox.run("settings --verl kl_loss_coef").stdout;
    assert!(verl.contains("A.actor.kl_loss_coef"));
    assert!(!verl.contains("data.train_batch_size"));
}

#[test]
fn trls_names_get_a_hint_as_settings_and_as_flags() {
    let sandbox = Sandbox::new();
    sandbox.run_expecting_error("train learning_rate=1e-5", &["TRL", "`actor.lr`"]);
    sandbox.run_expecting_error("train model=models/llama", &["did you mean `model.path`"]);
    let output = sandbox.command("train --num_generations 4").output().unwrap();
    assert!(!output.status.success());
    assert!(String::from_utf8_lossy(&output.stderr).contains("`rollout.n`"));
}

#[test]
fn the_start_up_lines_give_each_models_learning_rate_and_lora() {
    let arguments = "model.path=models/llama data.train_files=builtin:arithmetic/train data.batch_size=4 \
        data.max_response_length=8 model.lora_rank=4 critic.lora_rank=0";
    let notes = Sandbox::new().run(&format!("train --dry-run {arguments}")).stderr;
    assert!(notes.contains("actor: learning rate 1e-5 (constant); LoRA of rank 4"), "{notes}");
    assert!(notes.contains("critic: learning rate 1e-5 (constant); no LoRA"), "{notes}");
}

#[test]
fn a_runs_folder_stands_for_the_model_that_it_trained() {
    let sandbox = Sandbox::new();
    sandbox.train("first", ONLINE);
    let next = format!("{ONLINE} --plugin low_var_kl");
    sandbox.train("by_run", &format!("{next} model.path=first reference.path=first"));
    sandbox.train("by_export", &format!("{next} model.path=first/model"));
    assert!(sandbox.has_same_weights("by_run/model", "by_export/model"));
    sandbox.run_expecting_error(&format!("train {next} critic.path=first"), &["name its `critic`"]);
}

#[test]
fn the_closing_hint_trains_every_objective_for_longer() {
    let sandbox = Sandbox::new();
    let model = "model.path=models/llama data.batch_size=4 trainer.epochs=1";
    for (command, arguments) in [
        ("train", ONLINE.to_owned()),
        ("sft", format!("{model} data.train_files=objectives/sft_messages/data.jsonl")),
        ("reward", format!("{model} data.train_files=objectives/dpo/data.jsonl")),
        ("dpo", PAIRS.to_owned()),
        ("distill", format!("{model} data.train_files=objectives/distill/data.jsonl teacher.path=models/llama")),
    ] {
        let folder = format!("{command} run");
        let first = succeed(sandbox.command(&format!("{command} {arguments}")).args(["--out", &folder])).stdout;
        let steps = sandbox.metrics(&folder).len();
        let hint = first.lines().find_map(|line| line.trim().strip_prefix("to go on")).unwrap();

        let mut shell = Command::new("sh");
        shell.current_dir(sandbox.path("")).envs(sandbox.env.clone()).env("PATH", path_with_rlhf());
        succeed(shell.args(["-c", hint]));
        assert_eq!(sandbox.metrics(&folder).len(), 2 * steps, "{hint}");
    }
}
