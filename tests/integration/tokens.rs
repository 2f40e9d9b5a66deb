//! Tests of BOS and EOS tokens, of chat templates, and of which tokens are trained on.

mod conversion;
mod families;
mod prompts;
mod templates;

use rlhf_data::{Message, Row, Tokenizer};
use serde_json::{Map, Value, json};

use crate::common::{Sandbox, number};
use crate::{OFFLINE, ONLINE, rows};

fn tokenizer(sandbox: &Sandbox, args: Value) -> Tokenizer {
    Tokenizer::load(&sandbox.path("model"), &serde_json::from_value::<Map<_, _>>(args).unwrap()).unwrap()
}

#[test]
fn the_bos_token_appears_once_with_or_without_a_template() {
    let sandbox = Sandbox::new();
    sandbox.copy_model("llama", "model");
    let question = "What is the sum of 359 and 223?";
    let want = [&[1], &tokenizer(&sandbox, json!({})).encode(question).unwrap()[..]].concat();
    sandbox.edit_json("model/tokenizer.json", |file| {
        let start = json!({"SpecialToken": {"id": "<|im_start|>", "type_id": 0}});
        let text = json!({"Sequence": {"id": "A", "type_id": 0}});
        let special = json!({"<|im_start|>": {"id": "<|im_start|>", "ids": [1], "tokens": ["<|im_start|>"]}});
        file["post_processor"] = json!({
            "type": "TemplateProcessing",
            "single": [start, text],
            "pair": [start, text],
            "special_tokens": special,
        });
        file["truncation"] = json!({"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0});
        file["padding"] = json!({
            "strategy": {"Fixed": 64},
            "direction": "Left",
            "pad_to_multiple_of": null,
            "pad_id": 0,
            "pad_type_id": 0,
            "pad_token": "<|endoftext|>",
        });
    });
    for template in [json!("{{ bos_token }}{{ messages[0].content }}"), Value::Null] {
        sandbox.write(
            "model/tokenizer_config.json",
            json!({"bos_token": {"content": "<|im_start|>"}, "chat_template": template}).to_string(),
        );
        let row = Row { prompt: vec![Message::user(question)], ..Row::default() };
        assert_eq!(tokenizer(&sandbox, json!({})).encode_prompt(&row, 64).unwrap().ids, want);
    }
}

#[test]
fn a_template_can_reject_a_chat() {
    let sandbox = Sandbox::new();
    sandbox.copy_model("llama", "model");
    sandbox.write("model/chat_template.jinja", "{{ raise_exception('roles must alternate') }}");
    sandbox.run_expecting_error(&format!("train {ONLINE} model.path=model"), &["row 1", "roles must alternate"]);
}

#[test]
fn every_configured_eos_token_ends_a_response() {
    let sandbox = Sandbox::new();
    sandbox.copy_model("llama", "model");
    sandbox.edit_json("model/config.json", |config| config["eos_token_id"] = (100..110).collect());
    sandbox.write("model/generation_config.json", json!({"eos_token_id": (200..210).collect::<Vec<_>>()}).to_string());
    let settings = format!("rollout {ONLINE} model.path=model data.max_response_length=12 rollout.temperature=2");
    sandbox.run(&format!("{settings} --out ended.parquet"));
    sandbox.run(&format!("{settings} rollout.ignore_eos=true --out endless.parquet"));

    let mut endings = std::collections::BTreeSet::new();
    for (ended, endless) in rows(&sandbox, "ended.parquet").into_iter().zip(rows(&sandbox, "endless.parquet")) {
        let endless = endless.response_ids.unwrap();
        let end = endless.iter().position(|id| matches!(id, 2 | 100..110 | 200..210));
        assert_eq!(endless.len(), 12);
        assert_eq!(ended.response_ids.unwrap(), endless[..=end.unwrap_or(11)]);
        endings.insert(end.map(|end| endless[end] / 100));
    }
    assert_eq!(Vec::from_iter(endings), [None, Some(0), Some(1), Some(2)]);
}

#[test]
fn text_gets_one_eos_token_ids_take_precedence_and_a_truncated_response_gets_none() {
    let sandbox = Sandbox::new();
    sandbox.copy_model("llama", "model");
    // Masks must come from lengths, even when the padding token is the EOS token.
    sandbox.edit_json("model/tokenizer_config.json", |config| config["pad_token"] = config["eos_token"].clone());
    let long = "7 + 8 + 9 + 10 + 11 + 12";
    let [short_ids, long_ids] = ["12", long].map(|text| tokenizer(&sandbox, json!({})).encode(text).unwrap());
    let ended = [&short_ids[..], &[2]].concat();
    let responses = [("12", &ended[..]), ("12<|im_end|>", &ended), ("", &[2]), (long, &long_ids[..6])];
    sandbox.write_rows(
        "text.jsonl",
        (0..4).map(|index| json!({"prompt": "Sum?", "response": responses[index].0, "reward": index})),
    );
    sandbox.write_rows(
        "ids.jsonl",
        (0..4).map(
            |index| json!({"prompt": "Sum?", "response": "no", "response_ids": responses[index].1, "reward": index}),
        ),
    );

    let settings =
        format!("{OFFLINE} model.path=model data.batch_size=4 data.max_response_length=6 --plugin truncation_penalty");
    sandbox.run_expecting_error(
        &format!("train {settings} data.train_files=text.jsonl"),
        &["line 4", "data.max_response_length=6"],
    );
    let settings = format!("{settings} data.truncation=right");
    let stderr = sandbox.run(&format!("train --out text {settings} data.train_files=text.jsonl")).stderr;
    assert!(stderr.contains("1 of 4 rows had their responses cut"), "{stderr}");
    let step = &sandbox.train("ids", &format!("{settings} data.train_files=ids.jsonl"))[0];
    assert!(sandbox.has_same_weights("text/model", "ids/model"));
    assert_eq!(
        ["response_length/min", "response_length/clip_ratio", "shaper/truncation_penalty"]
            .map(|name| number(step, name)),
        [1.0, 0.25, -0.25]
    );
}

#[test]
fn the_reward_lands_on_the_last_trained_token() {
    let sandbox = Sandbox::new();
    sandbox.write_rows(
        "rows.jsonl",
        [json!({"prompt_ids": [5], "response_ids": [0, 9, 2, 2], "response_mask": [1, 0, 1, 0], "reward": 1})],
    );
    let step = &sandbox
        .train("run", &format!("{OFFLINE} data.train_files=rows.jsonl data.batch_size=1 algorithm.gamma=0.5"))[0];
    assert_eq!(number(step, "critic/returns/min"), 0.5);
    assert_eq!(number(step, "critic/returns/max"), 1.0);
}

/// Random tokens seldom survive being decoded and encoded again, so the ids themselves must be stored.
#[test]
fn the_sampled_ids_are_stored_and_trained_on() {
    let sandbox = Sandbox::new();
    sandbox.copy_model("qwen2", "model");
    sandbox.run(&format!("rollout {ONLINE} model.path=model data.train_max_samples=8 --out stored.parquet"));
    let stored = rows(&sandbox, "stored.parquet");
    let tokenizer = tokenizer(&sandbox, json!({}));
    assert!(stored.iter().any(|row| tokenizer.encode(row.response.as_ref().unwrap()).ok() != row.response_ids));
    let step = &sandbox
        .train("run", &format!("{OFFLINE} model.path=model data.train_files=stored.parquet data.batch_size=24"))[0];
    assert!(number(step, "rollout_corr/kl").abs() < 1e-5);
}
