//! Curriculum plugins, and rows from `data.generator`.

use std::process::Command;

use rlhf_core::{Group, Selection};
use serde_json::json;

use crate::common::{LAUNCHERS, Sandbox, column, json_lines, number, plugin, repository, succeed};

const JOB: &str = "model.path=models/llama data.batch_size=4 rollout.n=4 data.max_response_length=6 actor.lr=1e-3 \
    actor.eps=1e-2 plugins.reward=regex:pattern=e --plugin grpo";
const PROMPTS: &str = "data.train_files=prompts.jsonl";
const GENERATOR: &str = "import random\n\ndef row(index, seed):\n    \
    return {'prompt': f'Row {index} {random.Random(seed).random():.3f} {random.random():.3f}'}\n";

fn with_prompts() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write_rows("prompts.jsonl", (0..40).map(|index| json!({"prompt": format!("Row {index}")})));
    sandbox.write("generator.py", GENERATOR);
    sandbox
}

/// Returns the distinct prompts of one step, from its dump.
fn prompts(sandbox: &Sandbox, folder: &str, step: usize) -> Vec<String> {
    let lines = json_lines(&sandbox.read(&format!("{folder}/{step}.jsonl")));
    let mut prompts = Vec::from_iter(lines.iter().map(|line| line["input"].as_str().unwrap().to_owned()));
    prompts.dedup();
    prompts
}

#[test]
fn pass_rate_samples_rows_in_proportion_to_the_variance_of_passing() {
    let mut curriculum = plugin("pass_rate");
    for (row, scores) in [[0.0; 4], [1.0; 4], [1.0, 1.0, 0.0, 0.0], [1.0, 0.0, 0.0, 0.0]].iter().enumerate() {
        let mut group = Group::default();
        group.row = row as u64;
        group.scores = scores;
        curriculum.record(&group).unwrap();
    }
    let mut counts = [0_u32; 4];
    for seed in 0..7000 {
        let mut selection = Selection::default();
        selection.seed = seed;
        selection.batch_size = 2;
        let rows = curriculum.select(&selection, &[10, 11]).unwrap();
        assert_eq!(rows[0], 10);
        counts[rows[1] as usize] += 1;
    }
    // The weights are 4/16 and 3/16, and a count's standard deviation is 41.
    assert_eq!(counts[..2], [0, 0]);
    assert!(counts[2].abs_diff(4000) < 160, "{counts:?}");
}

/// With roles, each role's episodes of a row are a group of their own.
#[test]
fn pass_rate_keeps_a_row_while_any_of_its_roles_has_mixed_results() {
    const MIXED: [f64; 2] = [1.0, 0.0];
    const SOLVED: [f64; 2] = [1.0, 1.0];
    let mut curriculum = plugin("pass_rate:fraction=1");
    for (batch, row, roles) in [
        (1, 0, [MIXED, SOLVED]),
        (1, 1, [SOLVED, MIXED]),
        (1, 2, [SOLVED, SOLVED]),
        (1, 3, [MIXED, MIXED]),
        (2, 3, [SOLVED, SOLVED]),
    ] {
        for scores in &roles {
            let mut group = Group::default();
            group.batch = batch;
            group.row = row;
            group.scores = scores;
            curriculum.record(&group).unwrap();
        }
    }
    let mut selection = Selection::default();
    selection.batch_size = 4;
    let mut rows = curriculum.select(&selection, &[10, 11, 12, 13]).unwrap();
    rows.sort_unstable();
    assert_eq!(rows, [0, 1, 10, 11]);
}

#[test]
#[ignore = "needs Python"]
fn with_a_lag_a_generated_row_is_made_once() {
    let sandbox = with_prompts();
    let generator =
        "def row(index, seed):\n    print(index, file=open('made.txt', 'a'))\n    return {'prompt': 'Row'}\n";
    sandbox.write("generator.py", generator);
    sandbox
        .train("run", &format!("{JOB} data.generator=generator.py rollout.lag=1 data.batch_size=40 trainer.steps=2"));
    // The first 64 rows are also made at the start, to check them.
    assert_eq!(sandbox.read("made.txt").lines().filter(|&index| index == "70").count(), 1);
}

#[test]
fn replay_trains_on_earlier_groups_with_importance_weights() {
    let sandbox = with_prompts();
    let steps =
        sandbox.train("run", &format!("{JOB} {PROMPTS} --plugin replay trainer.steps=3 rollout.dump_dir=dumps"));
    assert_eq!(column(&steps, "curriculum/replayed_groups"), [0.0, 2.0, 2.0]);
    let first = prompts(&sandbox, "dumps", 1);
    assert!(prompts(&sandbox, "dumps", 2)[4..].iter().all(|prompt| first.contains(prompt)));
    assert_eq!(number(&steps[0], "rollout_corr/rollout_is_std"), 0.0);
    assert!(number(&steps[1], "rollout_corr/rollout_is_std") > 0.0);
}

#[track_caller]
fn assert_resumes_to_the_same_bytes(sandbox: &Sandbox, name: &str, settings: &str) {
    sandbox.train(&format!("{name}-whole"), &format!("{JOB} {settings} trainer.steps=7"));
    for steps in [3, 4, 7] {
        sandbox.train(&format!("{name}-resumed"), &format!("{JOB} {settings} trainer.steps={steps}"));
    }
    assert!(sandbox.has_same_weights(&format!("{name}-whole/model"), &format!("{name}-resumed/model")), "{settings}");
}

#[test]
fn the_built_in_curricula_resume_to_the_same_bytes_with_and_without_a_lag() {
    let sandbox = with_prompts();
    sandbox.train("plain", &format!("{JOB} {PROMPTS} trainer.steps=7"));
    for curriculum in ["pass_rate", "replay"] {
        for lag in [0, 2] {
            let settings = format!("{PROMPTS} --plugin {curriculum} rollout.lag={lag}");
            assert_resumes_to_the_same_bytes(&sandbox, &format!("{curriculum}-{lag}"), &settings);
        }
        assert!(!sandbox.has_same_weights("plain/model", &format!("{curriculum}-0-whole/model")));
    }
}

#[test]
fn a_stored_replay_buffer_and_queue_of_format_version_3_resume() {
    let sandbox = Sandbox::new();
    succeed(Command::new("cp").arg("-R").arg(repository("tests/data/v3/replaying")).arg(sandbox.path("run")));
    sandbox.write("stored.yaml", sandbox.read("run/config.yaml"));
    let [resumed, whole] = ["run", "whole"].map(|out| sandbox.train(out, "stored.yaml trainer.steps=3"));
    assert_eq!(column(&resumed, "curriculum/replayed_groups"), [0.0, 1.0, 1.0]);
    assert_eq!(column(&resumed, "critic/score/mean"), column(&whole, "critic/score/mean"));
    sandbox.assert_same_update("run/model", &sandbox.weights("whole/model"), "models/llama");
}

#[test]
#[ignore = "needs MPI and Python"]
fn two_ranks_take_the_rows_that_one_does_and_resume_alike() {
    let sandbox = with_prompts().with_launcher(LAUNCHERS[0]);
    for curriculum in ["pass_rate", "replay"] {
        let settings = format!("data.generator=generator.py --plugin {curriculum} rollout.lag=1");
        sandbox.train(curriculum, &format!("{JOB} {settings} trainer.steps=7 rollout.dump_dir={curriculum}-1"));
        let on_two = format!("{settings} --ranks 2 rollout.dump_dir={curriculum}-2");
        assert_resumes_to_the_same_bytes(&sandbox, curriculum, &on_two);
        assert_eq!(prompts(&sandbox, &format!("{curriculum}-1"), 7), prompts(&sandbox, &format!("{curriculum}-2"), 7));
    }
}

#[test]
#[ignore = "needs Python"]
fn a_generator_makes_new_rows_for_each_step_and_seed() {
    let sandbox = with_prompts();
    let job = format!("{JOB} data.generator=generator.py");
    for seed in [0, 1] {
        sandbox.train(
            &format!("run-{seed}"),
            &format!("{job} trainer.steps=20 seed={seed} rollout.dump_dir=dumps-{seed}"),
        );
    }
    let last = prompts(&sandbox, "dumps-0", 20);
    assert!(last[3].contains("Row 79 "), "{last:?}");
    assert_ne!(last, prompts(&sandbox, "dumps-1", 20));

    sandbox.run_expecting_error(&format!("train {job}"), &["no end", "trainer.steps"]);
    sandbox.run_expecting_error(&format!("train {job} {PROMPTS}"), &["only one of"]);
    sandbox.write("generator.py", "def row(index, seed):\n    return {'prompt': str(1 / (index - 2))}\n");
    sandbox.run_expecting_error(&format!("train {job} trainer.steps=1"), &["generator.py", "ZeroDivisionError"]);
}

#[test]
#[ignore = "needs Python"]
fn a_curriculum_that_breaks_the_rules_is_named() {
    let sandbox = with_prompts().with_numpy();
    for (index, (body, message)) in [
        ("def select(self, selection, rows): return [0, 1, 2, 40]", "it chose row 40"),
        ("def select(self, selection, rows): return [0] * 4", "a row twice"),
        ("def select(self, selection, rows): return rows[1:]", "3 rows for a batch of 4"),
        ("needs = ['episodes']\n    def replay(self, selection): return [b'no']", "bytes that it was never given"),
    ]
    .into_iter()
    .enumerate()
    {
        sandbox.write("mine.py", format!("class Mine:\n    kind = 'curriculum'\n    {body}\n"));
        sandbox.run_expecting_error(
            &format!("train {JOB} {PROMPTS} --plugin ./mine.py --out {index}"),
            &["`mine`", message],
        );
    }
}
