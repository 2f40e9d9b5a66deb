//! Data files as people save them, and as they go wrong.

use serde_json::json;

use crate::common::{Sandbox, number};
use crate::{OFFLINE, ONLINE, rows};

#[test]
fn every_way_of_saving_gives_the_same_rows() {
    let sandbox = Sandbox::new();
    let read = |file: &str| -> Vec<_> {
        rows(&sandbox, file)
            .into_iter()
            .map(|row| (row.prompt, row.ground_truth, row.data_source, row.ability))
            .collect()
    };
    let clean = read("inputs/clean.parquet");
    assert_eq!(
        (clean.len(), clean[0].0[0].content.as_str(), clean[0].1.as_deref()),
        (12, "What is 7 + 5?", Some("12"))
    );
    for file in sandbox.path("inputs/ok").read_dir().unwrap() {
        let file = file.unwrap().path();
        assert_eq!(read(file.to_str().unwrap()), clean, "{}", file.display());
    }
}

#[test]
fn a_bad_file_is_refused_before_training_with_its_place_and_the_cause() {
    let sandbox = Sandbox::new();
    for (file, words) in [
        ("bad/truncated.parquet", &["truncated"][..]),
        ("bad/lfs_pointer.parquet", &["LFS"]),
        ("bad/empty.parquet", &["0 bytes"]),
        ("bad/empty.jsonl", &["0 bytes"]),
        ("bad/no_rows.parquet", &["no rows"]),
        ("bad/no_prompt_column.parquet", &["`prompt`", "`data_source`", "`ability`"]),
        ("bad/null_prompt.parquet", &["row 7", "`prompt` is null"]),
        ("bad/no_messages.parquet", &["row 3", "`prompt`", "no messages"]),
        ("bad/null_truth.parquet", &["row 10", "ground_truth"]),
        ("bad/broken_json.jsonl", &["line 5", "not valid JSON"]),
        ("bad/no_content.jsonl", &["line 9", "`content`"]),
        ("bad/mixed_encoding.jsonl", &["line 2", "UTF-8"]),
        ("offline/bad/nan_reward.parquet", &["row 6", "`reward`", "NaN"]),
        ("offline/bad/nan_reward.jsonl", &["line 6", "NaN"]),
        ("offline/bad/null_response.jsonl", &["line 11", "`response` is null"]),
        ("offline/bad/length_mismatch.jsonl", &["line 4", "`rollout_log_probs` has 5 values for 6"]),
        ("offline/bad/probabilities.jsonl", &["line 4", "`rollout_log_probs`"]),
        ("offline/bad/foreign_id.jsonl", &["line 4", "9999999", "vocabulary"]),
        ("absent.parquet", &["cannot open"]),
    ] {
        sandbox.refuse(
            &format!("train model.path=models/llama data.batch_size=1 data.train_files=inputs/{file}"),
            &[words, &[file]].concat(),
        );
    }
    assert!(!sandbox.path("runs").exists());
}

#[test]
fn stored_trajectories_train_with_all_their_rewards() {
    let sandbox = Sandbox::new();
    for (file, count, total) in [
        ("text.parquet", 48, 19.0),
        ("plain.jsonl", 48, 19.0),
        ("small_ids.jsonl", 48, 19.0),
        ("uneven_groups.jsonl", 35, 16.3),
    ] {
        let step = &sandbox.train(
            file,
            &format!("{OFFLINE} --plugin grpo data.train_files=inputs/offline/{file} data.batch_size={count}"),
        )[0];
        assert!((number(step, "critic/score/mean") * f64::from(count) - total).abs() < 1e-6, "{file}");
    }
}

#[test]
fn groups_are_found_by_identity_and_batched_whole() {
    let sandbox = Sandbox::new();
    // Four groups of three, interleaved. Each has equal rewards, so only a wrong grouping gives an advantage.
    let row = |at: usize| json!({"prompt": format!("Question {}", at % 4), "response": "x".repeat(at), "reward": 0.9 + (at % 4) as f64});
    sandbox.write_rows("rows.jsonl", (0..12).map(row));
    let settings = format!("train {OFFLINE} --plugin grpo data.train_files=rows.jsonl");
    assert!(
        sandbox.run(&format!("{settings} data.batch_size=7 trainer.steps=5 --out run")).stderr.contains("no signal")
    );
    for step in sandbox.metrics("run") {
        assert_eq!([&step["critic/advantages/min"], &step["critic/advantages/max"]], [0.0, 0.0]);
        let tokens = number(&step, "prompt_length/mean") + number(&step, "response_length/mean");
        assert_eq!((number(&step, "perf/total_num_tokens") / tokens).round(), 6.0);
    }
    sandbox.refuse(&format!("{settings} data.batch_size=2"), &["rows.jsonl, line 9", "group has more rows"]);
}

#[test]
fn the_reward_follows_the_data_source_unless_one_is_named() {
    let sandbox = Sandbox::new();
    let row = |source: &str, truth: &str| json!({"prompt": "?", "response": "It is 18", "data_source": source, "reward_model": {"ground_truth": truth}});
    let settings = format!("{OFFLINE} data.train_files=rows.jsonl data.batch_size=2");
    sandbox.write_rows("rows.jsonl", [row("openai/gsm8k", "18"), row("arithmetic", "18")]);
    assert_eq!(sandbox.train("by_source", &settings)[0]["critic/score/mean"], 0.5);
    assert_eq!(
        sandbox.train("named", &format!("{settings} --plugin gsm8k:method=flexible"))[0]["critic/score/mean"],
        1.0
    );

    sandbox.write_rows("rows.jsonl", [row("arithmetic", "18"), row("poems", "18")]);
    sandbox.refuse(&format!("train {settings}"), &["line 2", "`poems`", "--plugin"]);
    sandbox.write_rows("rows.jsonl", [row("arithmetic", "18"), row("arithmetic", "many")]);
    sandbox.refuse(&format!("train {settings} --dry-run"), &["line 2", "last_number", "not a number"]);
}

#[test]
fn overlong_prompts_are_refused_dropped_or_cut() {
    let sandbox = Sandbox::new();
    sandbox
        .write_rows("rows.jsonl", [json!({"prompt_ids": [10, 11]}), json!({"prompt_ids": [10, 11, 12, 13, 14, 15]})]);
    let settings = format!("{ONLINE} data.train_files=rows.jsonl data.max_prompt_length=3 rollout.n=1");
    sandbox.refuse(&format!("train {settings}"), &["line 2", "6 tokens", "data.max_prompt_length is 3"]);
    let dropping = format!("train {settings} data.filter_overlong_prompts=true data.batch_size=2");
    sandbox.refuse(&dropping, &["1 of 2 rows were dropped", "1 usable rows, fewer than one batch of 2"]);
    for (side, want) in [("left", [13, 14, 15]), ("right", [10, 11, 12]), ("middle", [10, 14, 15])] {
        sandbox.run(&format!("rollout {settings} data.truncation={side} --out {side}.parquet"));
        assert_eq!(rows(&sandbox, &format!("{side}.parquet"))[1].prompt_ids.as_deref(), Some(&want[..]));
    }
    let learned_positions =
        format!("train {settings} model.path=models/gpt2 data.max_prompt_length=512 data.max_response_length=252");
    sandbox.refuse(&learned_positions, &["line 2", "context of 256"]);
}

#[test]
fn the_built_in_task_holds_its_validation_problems_out() {
    let [train, test] = [rlhf_data::arithmetic::TRAIN, rlhf_data::arithmetic::TEST]
        .map(|name| rlhf_data::read_rows(name, &Default::default()).unwrap());
    assert_eq!((train.len(), test.len()), (299, 64));
    assert!(test.iter().all(|held_out| train.iter().all(|row| row.prompt != held_out.prompt)));
    for row in train.iter().chain(&test) {
        let words: Vec<&str> = row.prompt[0].content.trim_end_matches('?').split(' ').collect();
        let [a, b] = [words[2], words[4]].map(|number| number.parse::<i32>().unwrap());
        assert_eq!(row.ground_truth, Some([a + b, a - b, a * b]["+-*".find(words[3]).unwrap()].to_string()));
    }
}
