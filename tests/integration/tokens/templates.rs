//! Templates and added tokens, against transformers.

use std::process::Command;

use rlhf_data::{ChatOptions, Message, Row, Tokenizer};
use serde_json::{Map, Value, json};

use super::tokenizer;
use crate::common::{Sandbox, json_lines, read_json, repository, succeed};
use crate::rows;

/// The first line, which is common to all, and the cases.
fn generated(name: &str) -> (Value, Vec<Value>) {
    let mut lines = json_lines(&std::fs::read_to_string(repository("tests/data/prompts").join(name)).unwrap());
    (lines.remove(0), lines)
}

#[test]
fn expressions_mean_what_they_do_to_transformers() {
    let sandbox = Sandbox::new();
    let (mut args, cases) = generated("templates.jsonl");
    let mut wrong = Vec::new();
    for case in &cases {
        args["chat_template"] = case[0].clone();
        let tokenizer = Tokenizer::load(&sandbox.path("models/llama"), args.as_object().unwrap());
        let text = tokenizer.and_then(|tokenizer| tokenizer.render(&[Message::user("?")], true));
        wrong.extend((text.as_deref().ok() != case[1].as_str()).then(|| format!("{case} gave {text:?}")));
    }
    assert!(cases.len() > 100 && wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn the_files_around_a_tokenizer_add_what_they_do_in_transformers() {
    let (common, cases) = generated("tokenizers.jsonl");
    for case in cases {
        let sandbox = Sandbox::new();
        sandbox.copy_model("llama", "model");
        for (name, contents) in case["files"].as_object().unwrap() {
            sandbox.write(&format!("model/{name}"), contents.to_string());
        }
        let tokenizer = tokenizer(&sandbox, json!({"chat_template": common["template"]}));
        let ids = tokenizer.encode(common["text"].as_str().unwrap()).unwrap();
        let got = json!([tokenizer.render(&[], true).unwrap(), ids, tokenizer.decode(&ids).unwrap()]);
        assert_eq!(got, json!([case["names"], case["ids"], case["decoded"]]), "{}", case["files"]);
    }
}

#[test]
fn tools_choose_the_template_named_for_them_unless_the_user_chooses() {
    let sandbox = Sandbox::new();
    let named = [("default", "plain"), ("tool_use", "{{ tools[0].name }}"), ("rag", "cited")];
    sandbox.copy_model("llama", "listed");
    sandbox.edit_json("listed/tokenizer_config.json", |config| {
        config["chat_template"] = named.map(|(name, template)| json!({"name": name, "template": template})).into();
    });
    sandbox.copy_model("llama", "files");
    sandbox.write("files/chat_template.jinja", named[0].1);
    for (name, template) in &named[1..] {
        sandbox.write(&format!("files/additional_chat_templates/{name}.jinja"), template);
    }
    let plain = Row { prompt: vec![Message::user("raw")], ..Row::default() };
    let with_tools = Row { tools: Some(json!([{"name": "add"}])), ..plain.clone() };
    for (template, args, want) in [
        (None, json!({}), ["plain", "add"]),
        (None, json!({"tools": [{"name": "sub"}]}), ["sub", "add"]),
        (None, json!({"chat_template": "rag"}), ["cited", "cited"]),
        (Some("rag"), json!({}), ["cited", "cited"]),
        (Some("none"), json!({}), ["raw", "raw"]),
    ] {
        for model in ["listed", "files"] {
            let options = ChatOptions { template, args: args.as_object().unwrap() };
            let tokenizer = Tokenizer::load_with(&sandbox.path(model), options).unwrap();
            assert_eq!([&plain, &with_tools].map(|row| tokenizer.render_prompt(row).unwrap()), want, "{model}");
        }
    }
    let show = "data show builtin:arithmetic/test --model files";
    sandbox.refuse(&format!("{show} --chat-template other"), &["`none`, `default`, `rag`, `tool_use` or a Jinja file"]);
    sandbox.refuse(&format!("{show} --template-args {{\"max_length\":9}}"), &["data.template_args.max_length"]);
}

#[test]
fn parts_reach_a_template_that_reads_them_and_are_joined_for_any_other() {
    let sandbox = Sandbox::new();
    sandbox.copy_model("llama", "model");
    let say =
        |role: &str| json!({"role": role, "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]});
    sandbox.write_rows("rows.jsonl", [json!({"prompt": [say("system"), say("user")]})]);
    let row = rows(&sandbox, "rows.jsonl").remove(0);
    let each = "{% for p in m.content %}{{ p.text }},{% endfor %}";
    for (body, want) in [
        (each, "a,b,;a,b,;"),
        ("{{ '>' + m.content }}", ">ab;>ab;"),
        ("{{ m.content }}", "ab;ab;"),
        ("{{ m.content if m.content is string }}", "ab;ab;"),
        (&format!("{{% if m.role == 'user' %}}{each}{{% else %}}{{{{ '>' + m.content }}}}{{% endif %}}"), ">ab;a,b,;"),
    ] {
        let template = format!("{{% for m in messages %}}{body};{{% endfor %}}");
        assert_eq!(tokenizer(&sandbox, json!({"chat_template": template})).render_prompt(&row).unwrap(), want);
    }
}

#[test]
#[ignore = "needs Python with transformers and TRL"]
fn trls_stock_templates_render_as_in_transformers() {
    let sandbox = Sandbox::new();
    let now = "2024-02-09T08:07:06";
    let mut python = Command::new(repository("benches/peers/run"));
    succeed(
        python
            .current_dir(sandbox.path(""))
            .arg(repository("tests/python/render_chats.py"))
            .args(["models/llama", now]),
    );
    let args = Map::from_iter([("continue_final_message".into(), true.into())]);
    let rendered = read_json(&sandbox.path("rendered.json"));
    let files = ["chats.jsonl", "chats.parquet"].map(|file| rows(&sandbox, file));
    let mut count = 0;
    let mut wrong = Vec::new();
    for (path, chats) in rendered.as_object().unwrap() {
        let options = ChatOptions { template: Some(path), args: &args };
        let mut tokenizer = Tokenizer::load_with(&sandbox.path("models/llama"), options).unwrap();
        tokenizer.set_clock(now.parse().unwrap());
        for (row, right) in files.iter().flat_map(|rows| rows.iter().zip(chats.as_array().unwrap())) {
            let text = tokenizer.render_prompt(row);
            let right = right.as_array().unwrap();
            let is_right = text.as_ref().map_or(right.is_empty(), |text| right.iter().any(|right| right == text));
            wrong.extend((!is_right).then(|| format!("{path}, {}\n  {text:?}\n  {:?}", row.origin, right.first())));
            count += 1;
        }
    }
    println!("{count} chats under {} templates", rendered.as_object().unwrap().len());
    assert!(count > 1000 && wrong.is_empty(), "{}\n{} of {count} differ", wrong.join("\n"), wrong.len());
}
