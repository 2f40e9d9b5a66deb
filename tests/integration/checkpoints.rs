//! A run that is stopped in any way ends as one that was left alone, and a folder never loses or mixes runs.

use std::fs::File;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rand::{Rng, SeedableRng, rngs::StdRng};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use crate::common::{Sandbox, column, read_json, succeed};
use crate::{OFFLINE, ONLINE, VAL, without_timing};

/// Has every kind of state: moments, a schedule, shuffles, a KL controller, a critic, and epochs of three steps.
pub fn stateful() -> String {
    format!(
        "{ONLINE} {VAL} data.train_max_samples=13 data.val_max_samples=4 val.every=1 val.temperature=1 \
         actor.shuffle=true actor.mini_batch_size=2 actor.lr_warmup_steps=4 --plugin low_var_kl --plugin \
         adaptive_kl:horizon=20"
    )
}

fn saved(sandbox: &Sandbox, out: &str) -> Vec<String> {
    let entries = sandbox.path(out).join("checkpoints").read_dir().unwrap();
    let mut names: Vec<String> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[track_caller]
pub fn assert_same_run(sandbox: &Sandbox, a: &str, b: &str) {
    assert!(sandbox.has_same_weights(&format!("{a}/model"), &format!("{b}/model")), "{b}");
    assert_eq!(without_timing(&sandbox.metrics(a)), without_timing(&sandbox.metrics(b)), "{b}");
    for log in ["events.jsonl", "samples.jsonl"] {
        assert_eq!(sandbox.read(&format!("{a}/{log}")), sandbox.read(&format!("{b}/{log}")), "{b}/{log}");
    }
}

pub fn steps_logged(sandbox: &Sandbox, out: &str) -> usize {
    std::fs::read_to_string(sandbox.path(out).join("metrics.jsonl")).unwrap_or_default().lines().count()
}

/// Starts a run, and returns once it has logged so many lines, or has ended.
pub fn start(sandbox: &Sandbox, out: &str, settings: &str, lines: usize) -> Child {
    start_under("--default-signal=HUP", sandbox, out, settings, lines)
}

/// `option` is one of `env`'s. What the run says goes to the file `notes`.
fn start_under(option: &str, sandbox: &Sandbox, out: &str, settings: &str, lines: usize) -> Child {
    let mut command = sandbox.command_under_env(option, &format!("train --out {out} {settings}"));
    let notes = File::create(sandbox.path("notes")).unwrap();
    let mut child = command.stdout(Stdio::null()).stderr(notes).spawn().unwrap();
    while steps_logged(sandbox, out) < lines && child.try_wait().unwrap().is_none() {
        std::thread::sleep(Duration::from_millis(1));
    }
    child
}

#[test]
fn resumed_equals_uninterrupted_within_and_between_epochs() {
    let sandbox = Sandbox::new();
    let stored = format!("{OFFLINE} --plugin grpo --plugin low_var_kl");
    let refilled = format!("{ONLINE} --plugin grpo algorithm.filter_groups.enable=true rollout.n=2");
    let rolled_back = format!("{ONLINE} actor.lr=1 guard.rollback=true guard.max_rollbacks=9");
    for (name, settings) in [
        ("ppo", stateful()),
        ("lora", format!("{} model.lora_rank=2", stateful())),
        ("stored", stored),
        ("refilled", refilled),
        ("rolled_back", rolled_back),
    ] {
        let whole = format!("{name}_whole");
        let parts = format!("{name}_parts");
        sandbox.train(&whole, &format!("{settings} trainer.steps=7"));
        for steps in [2, 3, 6, 7] {
            let notes = sandbox.run(&format!("train --out {parts} {settings} trainer.steps={steps}")).stderr;
            assert_eq!(notes.contains("Resuming after step"), steps > 2);
        }
        assert_same_run(&sandbox, &whole, &parts);
    }
    assert!(sandbox.has_same_weights("ppo_whole/critic", "ppo_parts/critic"));
    assert!(!sandbox.events("rolled_back_whole", "rollback").is_empty());
}

#[test]
fn killed_at_50_random_moments_it_ends_with_the_same_bytes() {
    assert_kills_change_nothing(50, "");
}

pub fn assert_kills_change_nothing(kills: usize, more: &str) {
    let sandbox = Sandbox::new();
    let mut rng = StdRng::seed_from_u64(0);
    let settings = format!(
        "{} actor.lr_schedule=cosine trainer.steps=120 trainer.epochs=40 checkpoint.every=1 checkpoint.keep=2 {more}",
        stateful()
    );
    let started = Instant::now();
    sandbox.train("whole", &settings);
    let step_time = started.elapsed() / 120;

    for kill in 0..kills {
        // Most are let into a step or a save, and the others are killed as they start or resume.
        let lines = if kill % 4 == 0 { 0 } else { steps_logged(&sandbox, "killed") + 1 };
        let mut child = start(&sandbox, "killed", &settings, lines);
        std::thread::sleep(step_time.mul_f64(rng.random_range(0.0..1.5)));
        child.kill().unwrap();
        assert!(matches!(child.wait().unwrap().code(), None | Some(0)), "restart {kill} failed");
    }
    sandbox.train("killed", &settings);
    assert_same_run(&sandbox, "whole", "killed");
    assert_eq!(saved(&sandbox, "killed"), ["step-000119", "step-000120"]);
}

#[test]
fn a_polite_stop_leaves_a_checkpoint() {
    let sandbox = Sandbox::new();
    let settings = format!("{} trainer.steps=80", stateful());
    sandbox.train("whole", &settings);
    for (signal, code, checkpoints) in [(Signal::INT, 130, 1), (Signal::TERM, 143, 2), (Signal::HUP, 129, 3)] {
        let mut child = start(&sandbox, "stopped", &settings, steps_logged(&sandbox, "stopped") + 3);
        kill_process(Pid::from_child(&child), signal).unwrap();
        assert_eq!(child.wait().unwrap().code(), Some(code));
        assert_eq!(saved(&sandbox, "stopped").len(), checkpoints);
        assert!(!sandbox.path("stopped/model").exists());
        let notes = sandbox.read("notes");
        assert!(notes.contains("The run was stopped by SIG"), "{notes}");
        assert!(!notes.contains("error"), "{notes}");
    }
    let mut detached =
        start_under("--ignore-signal=HUP", &sandbox, "stopped", &settings, steps_logged(&sandbox, "stopped") + 3);
    kill_process(Pid::from_child(&detached), Signal::HUP).unwrap();
    assert!(detached.wait().unwrap().success());
    assert_same_run(&sandbox, "whole", "stopped");
}

#[test]
fn files_that_vanish_during_a_run_are_noticed_and_written_again() {
    let sandbox = Sandbox::new();
    let settings = format!("{ONLINE} trainer.steps=80 trainer.logger=[tensorboard]");
    sandbox.train("whole", &settings);
    let mut child = start(&sandbox, "run", &settings, 3);
    while !sandbox.path("run/tensorboard").read_dir().is_ok_and(|mut files| files.next().is_some()) {}
    std::fs::rename(sandbox.path("run"), sandbox.path("moved")).unwrap();
    assert!(child.wait().unwrap().success());
    assert_same_run(&sandbox, "whole", "run");
    let notes = sandbox.read("notes");
    for name in ["run/metrics.jsonl", "run/samples.jsonl", "run/config.yaml", "run/run.json", "run/tensorboard"] {
        assert!(notes.lines().any(|line| line.starts_with("warning") && line.contains(name)), "{name}: {notes}");
    }
    std::fs::remove_file(sandbox.path("run/metrics.jsonl")).unwrap();
    let resumed = sandbox.run(&format!("train --out run {settings} trainer.steps=81")).stderr;
    assert!(resumed.contains("run/metrics.jsonl lacks steps"), "{resumed}");
    assert!(resumed.contains("Resuming after step 80"), "{resumed}");
}

#[test]
fn no_command_writes_over_a_runs_own_files() {
    let sandbox = Sandbox::new();
    let settings = format!("{ONLINE} {VAL} val.every=2 val.dump_dir=answers");
    sandbox.train("run", &settings);
    std::os::unix::fs::symlink("run/model", sandbox.path("link")).unwrap();
    let files = ["run/metrics.jsonl", "run/report.html", "run/model/config.json", "answers/0.jsonl", "answers/2.jsonl"];
    let before = files.map(|name| sandbox.read(name));
    for command in [
        "report run --out run/metrics.jsonl".into(),
        "report run --out new/../link/config.json".into(),
        "report run v1/run --out run/report.html".into(),
        format!("ablate {ONLINE} --vary seed=1,2 --out run"),
        format!("train {ONLINE} --out run/model"),
        format!("train {ONLINE} rollout.dump_dir=run/checkpoints/step-000002"),
        format!("rollout {ONLINE} --out run/model/samples.parquet"),
    ] {
        sandbox.run_expecting_error(&command, &["belongs to the run in"]);
    }
    sandbox.run_expecting_error(&format!("train {settings} rollout.dump_dir=./answers"), &["one folder"]);
    sandbox.run("eval run data.val_max_samples=1");
    sandbox.run(&format!("train --out run {settings} val.only=true data.val_max_samples=1"));
    assert!(files.map(|name| sandbox.read(name)) == before);
    assert!(["0", "2"].iter().all(|step| sandbox.read(&format!("answers/{step}-eval-1.jsonl")).lines().count() == 1));
    sandbox.run("report run --out run/report.html");
}

#[test]
fn a_branch_with_a_damaged_checkpoint_is_refused_like_any_run() {
    let sandbox = Sandbox::new();
    sandbox.train("trunk", ONLINE);
    let from = |run: &str, step: u8| {
        format!(
            "train --out branch {ONLINE} checkpoint.every=1 checkpoint.resume_from={run}/checkpoints/step-00000{step}"
        )
    };
    sandbox.run(&format!("{} trainer.steps=4", from("trunk", 2)));
    let damage = || sandbox.write("branch/checkpoints/step-000004/state.json", "{}");
    damage();
    let offer = "checkpoint.resume_from=branch/checkpoints/step-000003";
    sandbox.run_expecting_error(&format!("{} trainer.steps=5", from("trunk", 2)), &["step-000004 is damaged", offer]);
    // The offer can be taken, however often it is made.
    sandbox.run(&format!("{} trainer.steps=4", from("branch", 3)));
    damage();
    assert!(sandbox.run(&format!("{} trainer.steps=5", from("branch", 3))).stderr.contains("step-000004 is damaged"));
}

#[test]
fn a_failed_write_leaves_the_previous_checkpoint_whole() {
    let sandbox = Sandbox::new();
    let settings = format!("{ONLINE} checkpoint.every=1 checkpoint.keep=1");
    sandbox.train("run", &settings);
    // A limit on the size of files fails a write as a full disk does.
    let train =
        format!("ulimit -f 200; exec {} train --out run {settings} trainer.steps=4", env!("CARGO_BIN_EXE_rlhf"));
    let output = Command::new("sh").current_dir(sandbox.path("")).args(["-c", &train]).output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.code() == Some(1), "{message}");
    assert!(message.contains("cannot write run/checkpoints/step-000003"), "{message}");
    assert_eq!(saved(&sandbox, "run"), ["step-000002"]);

    ["run", "whole"].iter().for_each(|out| drop(sandbox.train(out, &format!("{settings} trainer.steps=4"))));
    assert_same_run(&sandbox, "whole", "run");
}

#[test]
fn a_damaged_checkpoint_is_named_and_the_one_before_it_offered() {
    let sandbox = Sandbox::new();
    let settings = format!("{ONLINE} checkpoint.every=1");
    let mut rng = StdRng::seed_from_u64(0);
    sandbox.train("run", &settings);
    let longer = format!("train --out run {settings} trainer.steps=3");
    let metrics = sandbox.read("run/metrics.jsonl");
    let offer = "checkpoint.resume_from=run/checkpoints/step-000001";
    for file in ["actor/model.safetensors", "critic_optimizer.safetensors", "state.json", "SHA256SUMS"] {
        let name = format!("run/checkpoints/step-000002/{file}");
        let whole = std::fs::read(sandbox.path(&name)).unwrap();
        for _ in 0..4 {
            let at = rng.random_range(0..whole.len() - 1);
            let mut flipped = whole.clone();
            flipped[at] ^= 1 << rng.random_range(0..8);
            for damaged in [&flipped[..], &whole[..at]] {
                sandbox.write(&name, damaged);
                sandbox.run_expecting_error(&longer, &["step-000002 is damaged", offer]);
            }
        }
        std::fs::remove_file(sandbox.path(&name)).unwrap();
        sandbox.run_expecting_error(&longer, &["step-000002 is damaged", file, offer]);
        sandbox.write(&name, whole);
    }
    assert_eq!(sandbox.read("run/metrics.jsonl"), metrics);

    sandbox.write("run/checkpoints/step-000002/state.json", "");
    sandbox.run(&format!("{longer} {offer}"));
    assert_eq!(saved(&sandbox, "run"), ["step-000001", "step-000002", "step-000002.set-aside-1", "step-000003"]);
    assert!(sandbox.run(&format!("{longer} {offer} trainer.steps=4")).stderr.contains("Resuming after step 3"));
    sandbox.train("whole", &format!("{settings} trainer.steps=4"));
    assert_same_run(&sandbox, "whole", "run");

    std::fs::remove_dir_all(sandbox.path("run/checkpoints")).unwrap();
    sandbox.run_expecting_error(&format!("{longer} trainer.steps=5"), &["checkpoints in run are missing"]);
}

/// With checksums that agree, so that the loader itself is reached.
#[test]
fn any_bytes_in_a_checkpoint_give_a_run_or_an_error() {
    let sandbox = Sandbox::new();
    let mut rng = StdRng::seed_from_u64(0);
    let settings = format!("{} checkpoint.at_end=false checkpoint.every=2", stateful());
    sandbox.train("run", &settings);
    let folder = "run/checkpoints/step-000002";
    let files = ["actor/model.safetensors", "actor_optimizer.safetensors", "state.json"];
    let sums = sandbox.read(&format!("{folder}/SHA256SUMS"));
    let mut refused = 0;
    for case in 0..45 {
        let name = format!("{folder}/{}", files[case % 3]);
        let whole = std::fs::read(sandbox.path(&name)).unwrap();
        let mut changed = whole.clone();
        let digits: Vec<usize> =
            (0..whole.len().min(6000)).filter(|&at| at < 8 || whole[at].is_ascii_digit()).collect();
        changed[digits[rng.random_range(0..digits.len())]] = b"0199-\xff"[rng.random_range(0..6)];
        sandbox.write(&name, &changed);
        sandbox.write(
            &format!("{folder}/SHA256SUMS"),
            sums.replace(&rlhf_data::sha256(&whole), &rlhf_data::sha256(&changed)),
        );
        let resume = format!("train --out {case} {settings} trainer.steps=3 checkpoint.resume_from={folder}");
        let output = sandbox.command(&resume).output().unwrap();
        assert!(matches!(output.status.code(), Some(0 | 1)), "{name}: {}", String::from_utf8_lossy(&output.stderr));
        refused += usize::from(!output.status.success());
        sandbox.write(&name, whole);
    }
    assert!(refused > 10);
}

#[test]
fn the_limit_counts_earlier_checkpoints_and_spares_the_best_and_other_files() {
    let sandbox = Sandbox::new();
    let settings = format!("{ONLINE} checkpoint.every=2 trainer.max_actor_ckpt_to_keep=2");
    sandbox.train("run", &format!("{settings} trainer.steps=4"));
    sandbox.write("run/checkpoints/step-1/notes.txt", "mine");
    sandbox.train("run", &format!("{settings} trainer.steps=5"));
    assert_eq!(saved(&sandbox, "run"), ["step-000004", "step-000005", "step-1"]);
    succeed(
        Command::new("sha256sum").current_dir(sandbox.path("run/checkpoints/step-000005")).args(["-c", "SHA256SUMS"]),
    );

    // A negative weight makes the accuracy fall as the run learns.
    let name = "val-core/arithmetic/acc/mean@1";
    let falling = format!(
        "{ONLINE} {VAL} reward.weights.regex=-1 val.every=1 val.temperature=1 checkpoint.keep=1 checkpoint.best={name}"
    );
    sandbox.train("best", &format!("{falling} trainer.steps=3"));
    let scores = column(&sandbox.train("best", &format!("{falling} trainer.steps=8")), name);
    let best = (1..=8).rev().max_by(|&a, &b| scores[a].total_cmp(&scores[b])).unwrap();
    assert_eq!(saved(&sandbox, "best"), [format!("step-{best:06}"), "step-000008".into()]);
    let only = sandbox.run(&format!(
        "train --out best {falling} val.only=true checkpoint.resume_from=best/checkpoints/step-{best:06}"
    ));
    assert!(only.stdout.contains(&format!("{name}  {:.4}", scores[best])), "{}", only.stdout);
    sandbox.run_expecting_error(&format!("train {falling} checkpoint.best=accuracy"), &["no validation metric", name]);
}

#[test]
fn data_and_models_may_move_but_not_change() {
    let sandbox = Sandbox::new();
    let rows = |last: u32| [1, 2, 3, last].map(|at| json!({"prompt_ids": [at]}));
    let settings = |name: &str| format!("{ONLINE} --plugin low_var_kl model.path={name} data.train_files={name}.jsonl");
    for name in ["first", "moved"] {
        sandbox.copy_model("llama", name);
        sandbox.write_rows(&format!("{name}.jsonl"), rows(4));
    }
    sandbox.train("run", &settings("first"));
    let resume = format!("train --out run {} trainer.steps=3", settings("first"));
    sandbox.write_rows("first.jsonl", rows(5));
    sandbox.run_expecting_error(&resume, &["data.train_files", "changed"]);
    sandbox.write_rows("first.jsonl", rows(4));
    sandbox.edit_weights("first", |weights| weights.values_mut().for_each(|w| *w = w.affine(1.01, 0.0).unwrap()));
    sandbox.run_expecting_error(&resume, &[".path", "changed"]);

    ["run", "whole"].iter().for_each(|out| drop(sandbox.train(out, &format!("{} trainer.steps=3", settings("moved")))));
    assert_same_run(&sandbox, "whole", "run");
}

#[test]
fn a_folder_holds_one_run() {
    let sandbox = Sandbox::new();
    sandbox.train("run", ONLINE);
    let train = format!("train --out run {ONLINE}");
    let metrics = sandbox.read("run/metrics.jsonl");
    assert!(sandbox.run(&train).stdout.contains("already finished"));
    sandbox.run_expecting_error(&format!("{train} actor.lr=0.5"), &["another run", "actor.lr"]);
    sandbox.run_expecting_error(&format!("{train} --plugin gae:lam=0.5"), &["another run", "plugins.advantage"]);
    sandbox.run_expecting_error(&format!("{train} trainer.steps=1"), &["already taken 2 steps"]);
    sandbox.run_expecting_error(&format!("{train} trainer.steps=3 trainer.resume_mode=disable"), &["resuming is off"]);
    let lock = File::open(sandbox.path("run/.lock")).unwrap();
    lock.lock().unwrap();
    sandbox.run_expecting_error(&format!("{train} trainer.steps=3"), &["another run is using it"]);
    lock.unlock().unwrap();
    assert_eq!(sandbox.read("run/metrics.jsonl"), metrics);

    let branch = format!("{ONLINE} actor.lr=0.5 trainer.steps=3 checkpoint.resume_from=run/checkpoints/step-000002");
    assert_eq!(column(&sandbox.train("branch", &branch), "actor/lr"), [0.5]);
    sandbox.run_expecting_error(&format!("train {branch} data.batch_size=2"), &["data.batch_size", "cannot change"]);
    sandbox.train("unsaved", &format!("{ONLINE} checkpoint.at_end=false"));
    sandbox.run_expecting_error(&format!("train --out unsaved {ONLINE} trainer.steps=3"), &["no checkpoint"]);

    sandbox.write("mine/config.yaml", "seed: 1");
    sandbox.run_expecting_error(&format!("train --out mine {ONLINE}"), &["not a run's folder"]);
    (0..2).for_each(|_| drop(sandbox.run(&format!("train {ONLINE}"))));
    assert_eq!(sandbox.path("runs").read_dir().unwrap().count(), 2);
}

#[test]
fn a_stored_config_with_a_removed_setting_resumes() {
    let sandbox = Sandbox::new();
    sandbox.train("run", ONLINE);
    let stored = sandbox.read("run/config.yaml").replace("\nreward:\n", "\nreward:\n  keep_types: false\n");
    assert!(stored.contains("keep_types"));
    sandbox.write("run/config.yaml", stored);
    assert_eq!(sandbox.train("run", "run/config.yaml trainer.steps=3").len(), 3);
    assert!(!sandbox.read("run/config.yaml").contains("keep_types"));
}

#[test]
fn a_run_of_format_version_1_still_resumes() {
    let sandbox = Sandbox::new();
    succeed(Command::new("cp").current_dir(sandbox.path("")).args(["-R", "v1/run", "run"]));
    let settings = "v1/run/config.yaml trainer.steps=4";
    assert!(sandbox.run(&format!("train --out run {settings}")).stderr.contains("Resuming after step 2"));
    let whole = sandbox.train("whole", settings);
    sandbox.assert_same_update("run/model", &sandbox.weights("whole/model"), "models/llama");
    let [resumed, whole] = [&sandbox.metrics("run"), &whole].map(|steps| column(&steps[1..], "actor/kl_coef"));
    assert!(resumed == whole);
    assert!(whole[0] != whole[3]);

    assert_eq!(read_json(&sandbox.path("run/run.json"))["version"], 1);
    sandbox.edit_json("run/run.json", |manifest| manifest["version"] = 2.into());
    sandbox.run_expecting_error(&format!("train --out run {settings}"), &["run.json has format version 2"]);
}
