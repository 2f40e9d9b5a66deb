//! Defaults that keep a run's work, and that waste none.

use serde_json::{Value, json};

use crate::common::{Sandbox, column, json_lines, read_json, repository};
use crate::{ONLINE, VAL};

const TEXTS: &str = "model.path=models/llama data.train_files=rows.jsonl data.batch_size=4 data.shuffle=false";

fn with_texts(count: usize) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write_rows("rows.jsonl", (0..count).map(|at| json!({"text": "word ".repeat(at + 1)})));
    sandbox
}

fn setting(sandbox: &Sandbox, run: &str, key: &str) -> Value {
    read_json(&sandbox.path(&format!("{run}/run.json")))["identity"]["settings"][key].take()
}

fn checkpoints(sandbox: &Sandbox, run: &str) -> Vec<String> {
    let entries = sandbox.path(&format!("{run}/checkpoints")).read_dir().unwrap();
    let mut names = Vec::from_iter(entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()));
    names.sort();
    names
}

#[test]
fn an_epoch_of_demonstrations_has_every_row() {
    let sandbox = with_texts(6);
    sandbox.run(&format!("sft {TEXTS} trainer.epochs=2 --out run"));
    let longest = column(&sandbox.metrics("run"), "response_length/max");
    assert_eq!(longest.len(), 4);
    assert!(longest[1] > longest[0], "{longest:?}");
}

#[test]
fn steps_alone_give_that_many_also_when_a_run_is_made_longer() {
    let sandbox = with_texts(4);
    sandbox.run(&format!("sft {TEXTS} --out run"));
    sandbox.run("train run/config.yaml --out run trainer.steps=35");
    assert_eq!(sandbox.metrics("run").len(), 35);
    sandbox.run(&format!("sft {TEXTS} trainer.steps=35 trainer.epochs=2 --out both"));
    assert_eq!(sandbox.metrics("both").len(), 2);
}

#[test]
fn a_group_estimator_has_a_group_and_an_adapter_a_higher_rate() {
    let sandbox = Sandbox::new();
    let job = "model.path=models/llama data.train_files=builtin:arithmetic/train data.batch_size=2 \
               data.max_response_length=2 trainer.steps=1";
    sandbox.train("grpo", &format!("{job} --plugin grpo model.lora_rank=2"));
    assert_eq!(setting(&sandbox, "grpo", "rollout.n"), 8);
    assert_eq!(setting(&sandbox, "grpo", "actor.lr"), 1e-5);
    sandbox.train("again", "grpo/config.yaml");
    assert_eq!(setting(&sandbox, "again", "actor.lr"), 1e-5);
    sandbox.train("gae", job);
    assert_eq!(setting(&sandbox, "gae", "rollout.n"), 1);
    assert_eq!(setting(&sandbox, "gae", "actor.lr"), 1e-6);
}

#[test]
fn the_final_model_is_validated() {
    let steps = Sandbox::new().train("run", &format!("{ONLINE} {VAL} val.every=0 val.before_train=false"));
    let is_validated = |step: &Value| step.as_object().unwrap().keys().any(|name| name.starts_with("val-core"));
    assert_eq!(Vec::from_iter(steps.iter().map(is_validated)), [false, true]);
}

#[test]
fn only_the_newest_timed_checkpoint_is_kept_and_saving_changes_nothing() {
    let sandbox = Sandbox::new();
    let job = format!("{ONLINE} trainer.steps=6 rollout.lag=2 --plugin grpo checkpoint.at_end=false");
    sandbox.train("never", &job);
    sandbox.train("timed", &format!("{job} checkpoint.minutes=1e-9 checkpoint.every=4 checkpoint.keep=1"));
    assert_eq!(checkpoints(&sandbox, "timed"), ["step-000004", "step-000005"]);
    assert!(sandbox.has_same_weights("timed/model", "never/model"));
}

#[test]
fn the_logs_of_steps_that_are_taken_again_are_kept() {
    let sandbox = Sandbox::new();
    sandbox.train("run", &format!("{ONLINE} trainer.steps=3 checkpoint.every=1"));
    sandbox.train("run", &format!("{ONLINE} trainer.steps=3 checkpoint.resume_from=run/checkpoints/step-000001"));
    assert_eq!(column(&json_lines(&sandbox.read("run/metrics.abandoned.jsonl")), "step"), [2.0, 3.0]);
}

#[test]
#[ignore = "needs Python"]
fn a_changed_module_makes_another_run_unless_the_run_had_failed() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "reward.py",
        "def compute_score(solution_str, **_):\n    import helper\n    return helper.score(solution_str)",
    );
    let job = format!("train --out run {ONLINE} reward.function.path=reward.py");
    sandbox.write("helper.py", "score = len");
    sandbox.run(&job);
    sandbox.write("helper.py", "score = None");
    sandbox.run_expecting_error(&job, &["another run", "the module helper.py", "checkpoint.allow_changed_code"]);
    sandbox.run_expecting_error(
        &format!("{job} trainer.steps=3 checkpoint.allow_changed_code=true"),
        &["reward.max_failed"],
    );
    sandbox.write("helper.py", "score = bool");
    sandbox.run(&format!("{job} trainer.steps=3"));
    assert_eq!(sandbox.metrics("run").len(), 3);
}

#[test]
fn a_response_ends_at_the_models_length_limit() {
    let steps = Sandbox::new()
        .train("run", &format!("{ONLINE} data.max_response_length=400 model.max_length=60 rollout.ignore_eos=true"));
    let longest = column(&steps, "response_length/max")[0] + column(&steps, "prompt_length/min")[0];
    assert_eq!(longest, 60.0);
}

/// `cargo install --git URL` refuses a repository with two.
#[test]
#[ignore = "needs git, and a clone"]
fn one_package_has_a_binary() {
    let mut git = std::process::Command::new("git");
    let manifests = git.current_dir(repository("")).args(["ls-files", "*Cargo.toml"]).output().unwrap().stdout;
    let has_binary = |path: &&str| {
        let manifest = std::fs::read_to_string(repository(path)).unwrap();
        let has_main =
            repository(path).with_file_name("src/main.rs").exists() && !manifest.contains("autobins = false");
        has_main || manifest.contains("[[bin]]")
    };
    assert_eq!(Vec::from_iter(str::from_utf8(&manifests).unwrap().lines().filter(has_binary)), ["Cargo.toml"]);
}

#[test]
fn each_run_of_an_ablation_has_its_own_dumps() {
    let sandbox = Sandbox::new();
    sandbox.run(&format!(
        "ablate {ONLINE} trainer.steps=1 rollout.dump_dir=dumps --vary rollout.n=2,3 --seeds 1 --out all"
    ));
    assert_eq!(sandbox.read_all_files("dumps").matches("\"gts\"").count(), 4 * 2 + 4 * 3);
}
