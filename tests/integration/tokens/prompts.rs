//! Tests of how a row's columns and the settings become the prompt.

use rlhf_data::{Message, Row};
use serde_json::{Value, json};

use super::tokenizer;
use crate::common::{Sandbox, read_json, repository};
use crate::{ONLINE, rows};

const WITH_TOOLS: &str = "{{ tools | tojson }}{% for m in messages %}|{{ m.content }}{{ m.tool_calls }}{% endfor %}";

fn with_model() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.copy_model("llama", "model");
    sandbox
}

/// Samples a response to each row into `out.parquet`. Returns the prompts as the model saw them, and the standard
/// error.
fn sample(sandbox: &Sandbox, given: &[Value], settings: &str) -> (Vec<String>, String) {
    sandbox.write_rows("rows.jsonl", given.iter().cloned());
    let _ = std::fs::remove_file(sandbox.path("out.parquet"));
    let common = "model.path=model data.train_files=rows.jsonl rollout.n=1 --out out.parquet";
    let stderr = sandbox.run(&format!("rollout {ONLINE} {common} {settings}")).stderr;
    let tokenizer = tokenizer(sandbox, json!({}));
    let decode_prompt = |row: Row| tokenizer.decode_with_special_tokens(&row.prompt_ids.unwrap()).unwrap();
    (rows(sandbox, "out.parquet").into_iter().map(decode_prompt).collect(), stderr)
}

/// Returns a chat message.
fn say(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

#[test]
fn a_template_file_and_a_system_prompt_are_applied() {
    let sandbox = with_model();
    let given = [json!({"prompt": "Why?"}), json!({"prompt": [say("system", "Own."), say("user", "How?")]})];
    sandbox.write("mine.jinja", "\u{feff}{% for m in messages %}\r\n{{ m.role }}: {{ m.content }}\r\n{% endfor %}\r\n");
    let (prompts, stderr) = sample(&sandbox, &given, "data.chat_template=mine.jinja data.system_prompt=Brief.");
    assert_eq!(prompts, ["system: Brief.\nuser: Why?\n", "system: Own.\nuser: How?\n"]);
    assert!(stderr.contains("1 of 2 rows do not get data.system_prompt"), "{stderr}");
    assert_eq!(sample(&sandbox, &given, "data.chat_template=none").0, ["Why?", "Own.\nHow?"]);
    let (prompts, _) = sample(&sandbox, &given, "+data.apply_chat_template_kwargs.add_generation_prompt=false");
    assert_eq!(prompts[0], "<|im_start|>user\nWhy?<|im_end|>\n");
}

#[test]
fn continue_final_message_prefills_the_assistants_turn() {
    let sandbox = with_model();
    let given = [json!({"prompt": [say("user", "Why?"), say("assistant", "As ")]}), json!({"prompt": "Why?"})];
    let asked = "<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n";
    let prefill = "data.template_args.continue_final_message=true";
    let (prompts, stderr) = sample(&sandbox, &given, "");
    assert_eq!(prompts[0], format!("{asked}As <|im_end|>\n<|im_start|>assistant\n"));
    assert!(stderr.contains(prefill), "{stderr}");
    assert_eq!(sample(&sandbox, &given, prefill).0, [format!("{asked}As "), asked.into()]);
    sandbox.write("model/chat_template.jinja", "{% for m in messages %}{{ m.content | trim }}.{% endfor %}");
    assert_eq!(sample(&sandbox, &given, prefill).0[0], "Why?.As");
    sandbox.write("model/chat_template.jinja", "{{ messages[0].content }}");
    sandbox.run_expecting_error(
        &format!("train {ONLINE} model.path=model data.train_files=rows.jsonl {prefill}"),
        &["line 1", "cannot be continued"],
    );
}

#[test]
fn tools_and_calls_reach_the_template_and_the_stored_trajectories() {
    let sandbox = with_model();
    let call =
        json!({"role": "assistant", "content": null, "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]});
    let given = [
        json!({"prompt": [say("user", "?"), call, say("tool", "7")], "tools": [{"a": {"default": null}, "b": null}]}),
        json!({"prompt": "?", "tools": "[{\"b\": 1}]"}),
    ];
    let train = format!("train --dry-run {ONLINE} model.path=model data.train_files=rows.jsonl data.batch_size=1");
    sandbox.write_rows("rows.jsonl", [given[1].clone()]);
    sandbox.run_expecting_error(&train, &["line 1", "leaves out its `tools`"]);
    sandbox.write("model/chat_template.jinja", WITH_TOOLS);
    sandbox.write_rows("rows.jsonl", [json!({"prompt": "?", "tools": "a hammer"})]);
    sandbox.run_expecting_error(&train, &["line 1", "not a list of JSON schemas"]);
    let (prompts, _) = sample(&sandbox, &given, "");
    let with_call = r#"[{"a": {"default": null}}]|?|[{'function': {'name': 'f', 'arguments': {}}}]|7"#;
    assert_eq!(prompts, [with_call, r#"[{"b": 1}]|?"#]);
    let tokenizer = tokenizer(&sandbox, json!({}));
    assert!(rows(&sandbox, "out.parquet").iter().map(|row| tokenizer.render_prompt(row).unwrap()).eq(prompts));

    sandbox.write("python.csv", "prompt,tools\n?,[{'name': 'add'}]");
    sandbox.run_expecting_error("data show python.csv", &["line 2", "`tools`", "json.dumps"]);
}

#[test]
fn a_ground_truth_keeps_its_type_through_stored_trajectories() {
    let sandbox = with_model();
    let truths = [json!(12), json!(12.0), json!("12"), json!(true), json!([1, "a"]), json!({"a": 0.5}), json!("[1]")];
    sample(&sandbox, &truths.clone().map(|truth| json!({"prompt": "?", "answer": truth})), "");
    std::os::unix::fs::symlink(repository("tests/data/v2"), sandbox.path("v2")).unwrap();
    for file in ["rows.jsonl", "out.parquet", "v2/trajectories.parquet"] {
        let rows = rows(&sandbox, file);
        assert_eq!(rows.iter().map(Row::typed_truth).collect::<Vec<_>>(), truths, "{file}");
        assert!(rows[..3].iter().all(|row| row.ground_truth.as_deref() == Some("12")));
    }
    let first = rows(&sandbox, "v2/trajectories.parquet").remove(0);
    assert_eq!(first.tools.unwrap(), json!([{"type": "function", "function": {"name": "add"}}]));
    assert_eq!(first.chat.unwrap()[0]["content"][0]["text"].clone(), json!("?"));
}

#[test]
fn the_answers_column_is_named_and_responses_can_be_ignored() {
    let sandbox = with_model();
    let row = json!({"prompt": "?", "answer": "usual", "Solution": 7, "meta": {"gold": "deep"}, "response": "said"});
    for (key, want) in [("solution", "7"), ("meta.gold", "deep"), ("response", "said")] {
        sample(&sandbox, std::slice::from_ref(&row), &format!("data.answer_key={key}"));
        assert_eq!(rows(&sandbox, "out.parquet")[0].ground_truth.as_deref(), Some(want));
    }
    assert_eq!(sandbox.data_show_json("out.parquet --answer-key solution")[0]["reward_model"]["ground_truth"], "said");
    let train = format!("train --dry-run {ONLINE} data.train_files=rows.jsonl data.batch_size=1 rollout.n=1");
    sandbox
        .run_expecting_error(&format!("{train} data.answer_key=gold"), &["line 1", "no `gold` column", "`Solution`"]);
    let stderr = sandbox.run(&train).stderr;
    assert!(stderr.contains("data: 1 stored trajectories"), "{stderr}");
    assert!(stderr.contains("data.ignore_responses=true"), "{stderr}");
    for setting in ["data.ignore_responses=true", "data.answer_key=response", "rollout.n=4"] {
        assert!(sandbox.run(&format!("{train} {setting}")).stderr.contains("data: 1 prompts"));
    }
}

#[test]
fn rows_with_images_videos_or_audio_are_rejected() {
    let sandbox = Sandbox::new();
    let picture = json!([{"role": "user", "content": [{"type": "text", "text": "?"}, {"type": "image"}]}]);
    for (column, value, word) in [
        ("images", json!([{"bytes": null, "path": "a.png"}]), "`images`"),
        ("Image", json!("a.png"), "`Image`"),
        ("videos", json!([{"video": "a.mp4"}]), "`videos`"),
        ("prompt", picture, "the type `image`"),
    ] {
        let mut row = json!({"prompt": "?"});
        row[column] = value;
        sandbox.write_rows("rows.jsonl", [json!({"prompt": "?", "images": [], "videos": null}), row]);
        sandbox.run_expecting_error("data show rows.jsonl", &["line 2", word, "text only"]);
    }
}

#[test]
fn data_show_prints_a_prompt_as_the_model_sees_it_and_the_columns_that_nothing_uses() {
    let sandbox = Sandbox::new();
    let row = json!({
        "prompt": "Why?", "question": "?", "ground_truth": "1", "answer": "2", "level": 3, "reward": 1,
    });
    sandbox.write_rows("rows.jsonl", [row]);
    let shown = sandbox.run("data show rows.jsonl --model models/llama --system-prompt Brief.").stdout;
    let prompt = "\n<|im_start|>system\nBrief.<|im_end|>\n<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n◀";
    assert!(shown.contains(prompt), "{shown}");
    assert!(shown.contains("nothing uses: answer, level, question, reward\n"), "{shown}");
    assert!(!sandbox.run("data show inputs/clean.parquet").stdout.contains("nothing uses"));
}

#[test]
fn an_added_token_that_the_model_lacks_is_rejected_only_where_it_is_used() {
    let sandbox = with_model();
    sandbox.edit_json("model/tokenizer_config.json", |config| config["pad_token"] = "<pad>".into());
    assert_eq!(sample(&sandbox, &[json!({"prompt": "?"})], "data.chat_template=none").0, ["?"]);
    sandbox.write_rows("rows.jsonl", [json!({"prompt": "a <pad>"})]);
    sandbox.run_expecting_error(
        &format!("train --dry-run {ONLINE} model.path=model data.train_files=rows.jsonl"),
        &["line 1", "id 384"],
    );
}

#[test]
fn only_the_ends_of_a_prompt_far_past_its_limit_are_tokenized() {
    let sandbox = with_model();
    let text: String = (0..60_000).map(|index| format!("é{index} ")).collect();
    let tokenizer = tokenizer(&sandbox, json!({}));
    let row = Row { prompt: vec![Message::user(&text)], ..Row::default() };
    let [short, whole] = [100, usize::MAX].map(|limit| tokenizer.encode_prompt(&row, limit).unwrap());
    assert!(short.is_shortened);
    assert!(!whole.is_shortened);
    assert!(short.ids.len() < whole.ids.len() / 3);
    let (_, stderr) = sample(&sandbox, &[json!({"prompt": text})], "data.max_prompt_length=100 data.truncation=middle");
    let want = [&whole.ids[..50], &whole.ids[whole.ids.len() - 50..]].concat();
    assert_eq!(rows(&sandbox, "out.parquet")[0].prompt_ids, Some(want), "{stderr}");
    let counted = rlhf_data::estimate_token_count(&tokenizer, &text.repeat(3)).unwrap();
    assert!(counted.abs_diff(3 * whole.ids.len()) < counted / 20);
    sandbox.run_expecting_error(
        &format!("train {ONLINE} data.train_files=rows.jsonl"),
        &["line 1", "the prompt has more than"],
    );
}

#[test]
fn a_template_sees_the_time_at_which_its_run_first_started() {
    let mut sandbox = with_model();
    sandbox.write("model/chat_template.jinja", "{{ strftime_now('%-d %b, %H') }} {{ messages[0].content }}");
    assert_eq!(sample(&sandbox, &[json!({"prompt": "?"})], "data.template_time=2024-02-09").0, ["9 Feb, 00 ?"]);

    let settings = format!("{ONLINE} model.path=model checkpoint.every=1");
    sandbox.env.push(("TZ", "AAA+11".into()));
    sandbox.train("whole", &settings);
    sandbox.train("resumed", &format!("{settings} trainer.steps=1"));
    let began = &read_json(&sandbox.path("resumed/run.json"))["identity"]["settings"]["data.template_time"];
    sandbox.run(&format!("train --out again {settings} data.template_time={}", began.as_str().unwrap()));
    sandbox.env.push(("TZ", "BBB-13".into()));
    sandbox.train("resumed", &settings);
    sandbox.train("branch", &format!("{settings} checkpoint.resume_from=whole/checkpoints/step-000001"));
    sandbox.train("later", &settings);
    assert!(sandbox.has_same_weights("again/model", "resumed/model"));
    assert!(sandbox.has_same_weights("whole/model", "branch/model"));
    assert!(!sandbox.has_same_weights("whole/model", "later/model"));
}

#[test]
fn a_run_does_not_resume_with_other_templates_or_tools() {
    let sandbox = with_model();
    let write_rows = |name: &str| sandbox.write_rows("rows.jsonl", [json!({"prompt": "?", "tools": [{"name": name}]})]);
    let settings = format!("{ONLINE} model.path=model data.train_files=rows.jsonl data.batch_size=1");
    write_rows("add");
    for name in ["a.jinja", "moved.jinja", "model/chat_template.jinja"] {
        sandbox.write(name, WITH_TOOLS);
    }
    sandbox.train("own", &format!("{settings} trainer.steps=1"));
    sandbox.train("file", &format!("{settings} trainer.steps=1 data.chat_template=a.jinja"));
    sandbox.write("a.jinja", format!("other {WITH_TOOLS}"));
    sandbox.run_expecting_error(
        &format!("train --out file {settings} data.chat_template=a.jinja"),
        &["of data.chat_template"],
    );
    assert_eq!(sandbox.train("file", &format!("{settings} data.chat_template=moved.jinja")).len(), 2);
    sandbox.write("model/generation_config.json", json!({"eos_token_id": 9}).to_string());
    sandbox.run_expecting_error(&format!("train --out own {settings}"), &["its templates or end tokens"]);
    write_rows("subtract");
    sandbox.run_expecting_error(&format!("train --out own {settings}"), &["its tools"]);
}

#[test]
fn a_custom_image_key_of_verls_is_rejected() {
    let sandbox = Sandbox::new();
    sandbox.run(&format!("train --dry-run {ONLINE} data.image_key=images"));
    sandbox.run_expecting_error(&format!("train {ONLINE} data.image_key=pictures"), &["images, videos or sound"]);
}

#[test]
fn a_reward_models_template_sees_the_runs_time_too() {
    let sandbox = with_model();
    sandbox.copy_model("llama_reward", "judge");
    let score = |template: &str, time: &str| {
        sandbox.write("judge/chat_template.jinja", template);
        sample(&sandbox, &[json!({"prompt": "?"})], &format!("reward.model.path=judge data.template_time={time}"));
        rows(&sandbox, "out.parquet")[0].reward
    };
    let dated = "{{ strftime_now('%Y') }}";
    assert_eq!(score(dated, "1999-01-01"), score("1999", "null"));
    assert_ne!(score(dated, "2001-01-01"), score("1999", "null"));
}
