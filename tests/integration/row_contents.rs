//! Either all of a row's content reaches the model, or the row is rejected.

use rlhf_data::{ChatOptions, ColumnOptions, EncodedTranscript, Tokenizer, read_rows};
use serde_json::{Map, Value, json};

use crate::ONLINE;
use crate::common::{Sandbox, read_json, repository, succeed, torch_python};

const SFT: &str = "sft model.path=models/llama data.train_files=rows.jsonl data.batch_size=1";

/// Returns a ChatML template that renders each message's body with the Jinja in `turn`.
fn template(turn: &str) -> String {
    format!(
        "{{% if tools %}}{{{{ tools | tojson }}}}{{% endif %}}{{{{ mode }}}}{{% for m in messages %}}<|im_start|>{{{{ m.role }}}}\n\
         {turn}<|im_end|>\n{{% endfor %}}{{% if add_generation_prompt %}}<|im_start|>assistant\n{{% endif %}}"
    )
}

const PLAIN: &str = "{{ m.content }}";
const WITH_CALLS: &str =
    "{{ m.content or '' }}{% if m.tool_calls is defined %}CALL {{ m.tool_calls[0].function | tojson }}{% endif %}";

/// Returns a chat message.
fn say(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

/// Returns a row as `rlhf data show` prints it, with ChatML's tags shortened to `<` and `>`. The brackets `⟦` and `⟧`
/// enclose the tokens that are trained on.
fn render(row: Value, template: &str) -> String {
    let sandbox = Sandbox::new();
    sandbox.write_rows("rows.jsonl", [row]);
    sandbox.write("chat.jinja", template);
    let render = sandbox.run("data show rows.jsonl --model models/llama --chat-template chat.jinja").stdout;
    let (_, text) = render.split_once("as the model sees it").unwrap().1.split_once(":\n").unwrap();
    text.replace("<|im_start|>", "<").replace("<|im_end|>", ">").replace('\n', " ").trim().into()
}

#[test]
fn each_common_column_convention_reaches_the_text() {
    let chat = [say("user", "Q"), say("assistant", "A")];
    for (row, want) in [
        (json!({"instruction": "Q", "context": "C", "response": "A"}), "<user Q C> <assistant ⟦A> ⟧"),
        (json!({"input": "Q", "output": "A"}), "<user Q> <assistant ⟦A> ⟧"),
        (json!({"system": "S", "prompt": "Q", "completion": "A"}), "<system S> <user Q> <assistant ⟦A> ⟧"),
        (json!({"messages": chat, "chat_template_kwargs": {"mode": "M"}}), "M<user Q> <assistant ⟦A> ⟧"),
        (json!({"messages": [say("developer", "S"), chat[0], chat[1]]}), "<system S> <user Q> <assistant ⟦A> ⟧"),
        (json!({"prompt": "Q", "completion": r#"[{"from": "Oslo"}]"#}), r#"Q⟦[{"from": "Oslo"}]>⟧"#),
        (
            json!({"system": "S", "question": "Q", "input": "I"}),
            "<system S> <user Q I> <assistant ◀ (the response starts here)",
        ),
        (
            json!({"system": "S", "input": "Q", "chosen": "A", "rejected": "B"}),
            "chosen: <system S> <user Q> <assistant ⟦A> ⟧ rejected: <system S> <user Q> <assistant ⟦B> ⟧",
        ),
    ] {
        assert_eq!(render(row.clone(), &template(PLAIN)), want, "{row}");
    }
}

#[test]
fn a_turn_with_zero_weight_is_not_trained_on() {
    for (field, off) in
        [("weight", json!(0)), ("loss", json!(false)), ("loss_mask", json!(0)), ("trainable", json!(false))]
    {
        let wrong = json!({"role": "assistant", "content": "X", field: off});
        let row = json!({"messages": [say("user", "Q"), wrong, say("user", "R"), say("assistant", "A")]});
        assert_eq!(render(row, &template(PLAIN)), "<user Q> <assistant X> <user R> <assistant ⟦A> ⟧", "{field}");
    }
    let sandbox = Sandbox::new();
    sandbox
        .write_rows("rows.jsonl", [true, false].map(|label| json!({"prompt": "Q", "completion": "A", "label": label})));
    let stderr = sandbox.run(&format!("{SFT} --dry-run")).stderr;
    assert!(stderr.contains("1 of 2 rows were left out, since their `label` is false"), "{stderr}");
}

#[test]
fn every_encoding_of_a_tool_call_gives_the_same_text() {
    let function = json!({"name": "f", "arguments": {"x": 1}});
    let as_logged = json!({"name": "f", "arguments": "{\"x\": 1}"});
    for call in [
        json!({"role": "assistant", "tool_calls": [{"type": "function", "function": as_logged}]}),
        json!({"role": "assistant", "function_call": as_logged}),
        json!({"role": "tool_call", "content": function.to_string()}),
        json!({"from": "function_call", "value": function.to_string()}),
        json!({"from": "gpt", "value": "", "tool_calls": [function]}),
    ] {
        let answer = json!({"role": "assistant", "content": "A", "tool_calls": []});
        let row = json!({"messages": [say("user", "Q"), call, say("tool", "R"), answer]});
        let want = r#"<user Q> <assistant ⟦CALL {"name": "f", "arguments": {"x": 1}}> ⟧<tool R> <assistant ⟦A> ⟧"#;
        assert_eq!(render(row, &template(WITH_CALLS)), want, "{call}");
    }
}

#[test]
fn tool_calls_in_separate_messages_join_the_preceding_turn() {
    let call = |name: &str| say("tool_call", &json!({"name": name, "arguments": {}}).to_string());
    let row = json!({"messages": [say("user", "Q"), say("assistant", "A"), call("f"), call("g")]});
    let turn = "{{ m.content }}{% for call in m.tool_calls %} {{ call.function.name }}(){% endfor %}";
    assert_eq!(render(row, &template(turn)), "<user Q> <assistant ⟦A f() g()> ⟧");
}

#[test]
fn the_last_turns_reasoning_is_trained_on_even_if_the_template_would_drop_it() {
    let cutting = template("{{ m.content.split('</think>')[-1] }}").replace("assistant\n", "assistant\n<think>\n");
    for last in [
        say("assistant", "<think>W\n</think>\n\nA"),
        say("assistant", "W\n</think>\n\nA"),
        json!({"role": "assistant", "content": "A", "reasoning_content": "W"}),
    ] {
        let row =
            json!({"messages": [say("user", "Q"), say("assistant", "<think>V</think>B"), say("user", "R"), last]});
        let want = "<user Q> <assistant ⟦B> ⟧<user R> <assistant <think> ⟦W </think>  A> ⟧";
        assert_eq!(render(row, &cutting), want, "{last}");
    }
    let row = json!({"messages": [say("user", "Q"), {"role": "assistant", "content": "A", "reasoning": "W"}]});
    assert_eq!(render(row, &template("{{ m.thinking }}{{ m.content }}")), "<user Q> <assistant ⟦WA> ⟧");
}

#[test]
fn content_that_the_template_leaves_out_is_rejected_by_name() {
    let sandbox = Sandbox::new();
    let calls = ["f", "g"].map(|name| json!({"function": {"name": name, "arguments": {}}}));
    for (message, turn, chat_words) in [
        (json!({"role": "assistant", "content": "A", "tool_calls": calls}), WITH_CALLS, "`tool_calls` of message 2"),
        (say("critic", "Q"), "{{ m.content if m.role != 'critic' }}", "whose role is `critic`"),
        (json!({"role": "assistant", "content": "A", "thinking": "W"}), PLAIN, "no place for any"),
        (json!({"role": "assistant", "content": "A", "weight": 0.5}), PLAIN, "give 1 or 0"),
    ] {
        sandbox.write_rows("rows.jsonl", [json!({"messages": [say("user", "Q"), message]})]);
        sandbox.write("chat.jinja", template(turn));
        sandbox.run_expecting_error(&format!("{SFT} data.chat_template=chat.jinja"), &["line 1", chat_words]);
    }
}

#[test]
fn a_base_model_tuned_on_chats_stops_at_the_end_of_a_turn() {
    let sandbox = Sandbox::new();
    sandbox.copy_model("llama", "base");
    sandbox.edit_json("base/config.json", |config| config["eos_token_id"] = 0.into());
    sandbox.edit_json("base/tokenizer_config.json", |config| config["eos_token"] = "<|endoftext|>".into());
    sandbox.write("base/generation_config.json", json!({"eos_token_id": 0}).to_string());
    sandbox.write_rows("rows.jsonl", [json!({"messages": [say("user", "Q"), say("assistant", "A")]})]);
    sandbox.run(&format!("{SFT} model.path=base --out run"));
    assert_eq!(read_json(&sandbox.path("run/model/generation_config.json"))["eos_token_id"], json!([0, 2]));
}

#[test]
fn a_folder_gives_its_train_split_and_a_nested_field_names_the_source() {
    let sandbox = Sandbox::new();
    for split in ["train", "test"] {
        let row = json!({"prompt": split, "answer": 1, "meta": {"task": "arithmetic"}});
        sandbox.write(&format!("set/{split}.jsonl"), row.to_string());
    }
    let job =
        "data.train_files=set data.val_files=set data.batch_size=1 data.reward_fn_key=meta.task plugins.reward=[]";
    let steps = sandbox.train("run", &format!("{ONLINE} {job} rollout.dump_dir=trained val.dump_dir=validated"));
    assert!(steps[0].get("val-core/arithmetic/acc/mean@1").is_some(), "{}", steps[0]);
    assert!(!sandbox.read_all_files("trained").contains("user\\ntest"));
    assert!(!sandbox.read_all_files("validated").contains("user\\ntrain"));
}

/// Each piece of a generated chat is one word, whose first letter says where it is from. `U` and `T` are from the user
/// and a tool, `A` is the assistant's, and `R` is its reasoning in an earlier turn.
#[test]
#[ignore = "needs Python with transformers and TRL"]
fn slow_under_trls_stock_templates_a_chat_is_trained_on_whole_or_rejected() {
    let sandbox = Sandbox::new();
    let mut python = torch_python();
    succeed(python.current_dir(sandbox.path("")).arg(repository("tests/python/trained_tokens.py")).arg("models/llama"));
    let found = read_json(&sandbox.path("trained.json"));
    let chats = read_rows(
        sandbox.path("chats.jsonl").to_str().unwrap(),
        &ColumnOptions { shape: None, ..ColumnOptions::default() },
    )
    .unwrap();
    let mut trained_on = 0;
    let mut rejected = 0;
    let mut compared = 0;
    let mut wrong = Vec::new();
    for (path, theirs) in found["templates"].as_object().unwrap() {
        let options = ChatOptions { template: Some(path), args: &Map::new() };
        let tokenizer = Tokenizer::load_with(&sandbox.path("models/llama"), options).unwrap();
        for (index, row) in chats.iter().enumerate() {
            let chat_words =
                Vec::from_iter(found["words"][index].as_array().unwrap().iter().map(|item| item.as_str().unwrap()));
            let mut fault = |what: String| wrong.push(format!("{path}, chat {index}: {what}"));
            let EncodedTranscript { ids, mask, .. } =
                match tokenizer.encode_transcript(&row.transcripts[0], row.template_inputs(), 1 << 20) {
                    Ok(encoded) => encoded,
                    Err(error) => {
                        rejected += 1;
                        // A template that puts a tool's result inside the assistant's turn needs generation markers.
                        if theirs[index]["is_whole"] == true
                            && !error.to_string().contains("within the assistant's turn")
                        {
                            fault(format!("{error:#}"));
                        }
                        continue;
                    }
                };
            trained_on += 1;
            let trained_ids =
                Vec::from_iter(ids.iter().zip(&mask).filter(|(_, is_trained)| **is_trained).map(|(id, _)| *id));
            let [whole, trained] = [&ids, &trained_ids].map(|ids| tokenizer.decode_with_special_tokens(ids).unwrap());
            // If a template has generation markers, they decide what is trained on, and some deliberately leave
            // reasoning out.
            let is_marked = theirs[index]["ids"].is_array();
            for word in chat_words {
                let is_right = match &word[..1] {
                    "A" | "R" if is_marked => whole.contains(word) || word.starts_with('R'),
                    "A" => trained.contains(word),
                    "R" => trained.contains(word) == whole.contains(word),
                    _ => whole.contains(word) && !trained.contains(word),
                };
                if !is_right {
                    fault(format!("{word} in {trained:?}"));
                }
            }
            if theirs[index]["ids"] == json!(ids) {
                compared += 1;
                if theirs[index]["mask"] != json!(mask) {
                    fault(format!("TRL trains on other tokens than {trained:?}"));
                }
            }
        }
    }
    println!("{trained_on} chats are trained on, {compared} of them with TRL's tokens, and {rejected} are rejected");
    assert!(wrong.is_empty(), "{}\n{} are wrong", wrong.join("\n"), wrong.len());
    assert!(compared > 300);
}
