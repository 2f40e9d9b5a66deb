//! Tests on the sample data files, and of how a run uses their rows.

use serde_json::{Value, json};

use crate::common::{Sandbox, number, read_json};
use crate::{OFFLINE, ONLINE, prompts_and_ground_truths, rows};

/// Returns the files for which `inputs/expected.json` gives this result, each with its entry there.
fn files_with_result(sandbox: &Sandbox, result: &str) -> Vec<(String, Value)> {
    let Value::Object(all) = read_json(&sandbox.path("inputs/expected.json")) else { panic!() };
    let files: Vec<_> = all.into_iter().filter(|(_, case)| case["result"] == result).collect();
    assert!(files.len() > 5);
    files
}

#[test]
fn every_file_format_gives_the_same_rows() {
    let sandbox = Sandbox::new();
    let clean = sandbox.data_show_json("inputs/clean.parquet");
    assert_eq!(clean[0]["prompt"], json!([{"role": "user", "content": "What is 7 + 5?"}]));
    assert_eq!(clean[0]["reward_model"]["ground_truth"], "12");
    for (file, case) in files_with_result(&sandbox, "loads") {
        let rows = sandbox.data_show_json(&format!("inputs/{file}"));
        assert_eq!(prompts_and_ground_truths(&rows), prompts_and_ground_truths(&clean), "{file}");
        assert!(case["same_as_clean"] != "all" || rows == clean, "{file}");
    }
}

#[test]
fn a_bad_file_is_rejected_before_training_with_the_location_and_the_cause() {
    let sandbox = Sandbox::new();
    let train = "train model.path=models/llama data.batch_size=1 data.train_files=inputs";
    for (file, case) in files_with_result(&sandbox, "refused") {
        let file = file.trim_end_matches('/');
        let message = sandbox.run_expecting_error(&format!("{train}/{file}"), &[file]).replace(file, "").to_lowercase();
        for fragments in serde_json::from_value::<Vec<Vec<String>>>(case["words"].clone()).unwrap() {
            assert!(
                fragments.iter().any(|word| message.contains(&word.to_lowercase())),
                "{file} lacks {fragments:?}: {message}"
            );
        }
    }
    sandbox.run_expecting_error(&format!("{train}/absent.parquet"), &["absent.parquet", "cannot open"]);
    assert!(!sandbox.path("runs").exists());
}

#[test]
fn stored_trajectories_train_with_all_their_groups_and_rewards() {
    let sandbox = Sandbox::new();
    for (index, (file, case)) in files_with_result(&sandbox, "trains").into_iter().enumerate() {
        let count = &case["rows"];
        let summary = sandbox.run(&format!("data show inputs/{file}")).stdout;
        assert!(
            summary.starts_with(&format!("{count} rows of stored trajectories, in {} groups", case["groups"])),
            "{summary}"
        );
        // This file has SmolLM2's token ids, so only the test with the real model, below, can train on it.
        if !file.contains("smollm2") {
            let settings = format!(
                "{OFFLINE} --plugin grpo data.train_files=inputs/{file} data.batch_size={count} \
                 rollout.dump_dir=dump{index}"
            );
            let step = &sandbox.train(&index.to_string(), &settings)[0];
            let total = number(step, "critic/score/mean") * number(&case, "rows");
            assert!((total - number(&case, "reward_sum")).abs() < 1e-6, "{file}");
            let dumped = sandbox.run(&format!("data show dump{index}/1.jsonl")).stdout;
            assert_eq!(dumped.lines().next(), summary.lines().next(), "{file}");
        }
    }
}

#[test]
#[ignore = "downloads SmolLM2 from the hub"]
fn slow_serial_the_real_models_stored_log_probabilities_give_a_ratio_of_1() {
    let mut sandbox = Sandbox::new();
    sandbox.env.clear();
    let settings = "model.path=HuggingFaceTB/SmolLM2-135M-Instruct data.train_files=inputs/offline/smollm2_ids.parquet \
        data.batch_size=48 trainer.steps=1 model.lora_rank=2 --plugin grpo";
    let step = &sandbox.train("run", settings)[0];
    for end in ["min", "max"] {
        assert!((number(step, &format!("rollout_corr/rollout_is_{end}")) - 1.0).abs() < 1e-3);
    }
}

#[test]
fn gsm8k_is_converted_from_a_local_copy() {
    let sandbox = Sandbox::new();
    let problem = json!({"question": "Twice 600?", "answer": "2 * 600 = 1,200\n#### 1,200"});
    sandbox.write_rows("copy/train.jsonl", [problem.clone(), problem.clone()]);
    sandbox.write_rows("copy/test.jsonl", [problem]);
    assert!(sandbox.run("data gsm8k --from copy --out gsm8k").stdout.starts_with("2 problems"));
    let row = &sandbox.data_show_json("gsm8k/test.parquet")[0];
    assert_eq!(
        row["prompt"][0]["content"],
        "Twice 600? Let's think step by step and output the final answer after \"####\"."
    );
    assert_eq!(row["data_source"], "openai/gsm8k");
    assert_eq!(row["reward_model"]["ground_truth"], "1200");
    assert_eq!(row["extra_info"]["split"], "test");
    sandbox.run_expecting_error("data gsm8k --from inputs/clean.parquet --out other", &["`train` or `test`"]);
}

#[test]
fn interleaved_groups_are_recognized_and_batched_whole() {
    let sandbox = Sandbox::new();
    // There are four interleaved groups of three. Rewards are equal within each, so only a wrong grouping gives an
    // advantage.
    let row = |index: usize| {
        json!({
            "prompt": format!("Question {}", index % 4),
            "response": "x".repeat(index),
            "reward": 0.9 + (index % 4) as f64,
        })
    };
    sandbox.write_rows("rows.jsonl", (0..12).map(row));
    let settings = format!("train {OFFLINE} --plugin grpo data.train_files=rows.jsonl");
    assert!(
        sandbox.run(&format!("{settings} data.batch_size=7 trainer.steps=5 --out run")).stderr.contains("no signal")
    );
    for step in sandbox.metrics("run") {
        assert_eq!(step["critic/advantages/min"], 0.0);
        assert_eq!(step["critic/advantages/max"], 0.0);
        let tokens = number(&step, "prompt_length/mean") + number(&step, "response_length/mean");
        assert_eq!((number(&step, "perf/total_num_tokens") / tokens).round(), 6.0);
    }
    sandbox
        .run_expecting_error(&format!("{settings} data.batch_size=2"), &["rows.jsonl, line 9", "group has more rows"]);
}

#[test]
fn the_reward_follows_the_data_source_unless_one_is_named() {
    let sandbox = Sandbox::new();
    let row = |source: &str, truth: &str| {
        json!({
            "prompt": "?",
            "response": "It is 18",
            "data_source": source,
            "reward_model": {"ground_truth": truth},
        })
    };
    let settings = format!("{OFFLINE} data.train_files=rows.jsonl data.batch_size=2");
    sandbox.write_rows("rows.jsonl", [row("openai/gsm8k", "18"), row("arithmetic", "18")]);
    assert_eq!(sandbox.train("by_source", &settings)[0]["critic/score/mean"], 0.5);
    assert_eq!(
        sandbox.train("named", &format!("{settings} --plugin gsm8k:method=flexible"))[0]["critic/score/mean"],
        1.0
    );

    sandbox.write_rows("rows.jsonl", [row("arithmetic", "18"), row("poems", "18")]);
    sandbox.run_expecting_error(&format!("train {settings}"), &["line 2", "`poems`", "--plugin"]);
    sandbox.write_rows("rows.jsonl", [row("arithmetic", "18"), row("arithmetic", "many")]);
    sandbox.run_expecting_error(&format!("train {settings} --dry-run"), &["line 2", "last_number", "not a number"]);
}

#[test]
fn overlong_prompts_are_rejected_dropped_or_truncated() {
    let sandbox = Sandbox::new();
    sandbox
        .write_rows("rows.jsonl", [json!({"prompt_ids": [10, 11]}), json!({"prompt_ids": [10, 11, 12, 13, 14, 15]})]);
    let settings = format!("{ONLINE} data.train_files=rows.jsonl data.max_prompt_length=3 rollout.n=1");
    sandbox.run_expecting_error(&format!("train {settings}"), &["line 2", "6 tokens", "data.max_prompt_length is 3"]);
    let dropping = format!("train {settings} data.filter_overlong_prompts=true data.batch_size=2");
    sandbox.run_expecting_error(&dropping, &["1 of 2 rows were dropped", "1 usable rows, fewer than one batch of 2"]);
    for (side, want) in [("left", [13, 14, 15]), ("right", [10, 11, 12]), ("middle", [10, 14, 15])] {
        sandbox.run(&format!("rollout {settings} data.truncation={side} --out {side}.parquet"));
        assert_eq!(rows(&sandbox, &format!("{side}.parquet"))[1].prompt_ids.as_deref(), Some(&want[..]));
    }
    let learned_positions =
        format!("train {settings} model.path=models/gpt2 data.max_prompt_length=512 data.max_response_length=252");
    sandbox.run_expecting_error(&learned_positions, &["line 2", "context of 256"]);
}

#[test]
fn the_built_in_task_holds_its_validation_problems_out() {
    let [train, test] = [rlhf_data::builtin::ARITHMETIC_TRAIN, rlhf_data::builtin::ARITHMETIC_TEST]
        .map(|name| rlhf_data::read_rows(name, &Default::default()).unwrap());
    assert_eq!(train.len(), 299);
    assert_eq!(test.len(), 64);
    assert!(test.iter().all(|held_out| train.iter().all(|row| row.prompt != held_out.prompt)));
    for row in train.iter().chain(&test) {
        let terms: Vec<&str> = row.prompt[0].content.trim_end_matches('?').split(' ').collect();
        let a: i32 = terms[2].parse().unwrap();
        let b: i32 = terms[4].parse().unwrap();
        let answer = match terms[3] {
            "+" => a + b,
            "-" => a - b,
            "*" => a * b,
            other => panic!("unknown operator {other}"),
        };
        assert_eq!(row.ground_truth, Some(answer.to_string()));
    }
}
