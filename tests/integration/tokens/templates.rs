//! Chat templates and added tokens, compared with transformers.

use rlhf_data::{ChatOptions, Message, Row, Tokenizer};
use serde_json::{Map, Value, json};

use super::tokenizer;
use crate::common::{Sandbox, json_lines, read_json, repository, succeed, torch_python};
use crate::rows;

/// Reads a file of `tests/data/prompts`. Returns its first line, which all cases share, and then the cases.
fn read_cases(name: &str) -> (Value, Vec<Value>) {
    let mut lines = json_lines(&std::fs::read_to_string(repository("tests/data/prompts").join(name)).unwrap());
    (lines.remove(0), lines)
}

#[test]
fn jinja_expressions_render_as_in_transformers() {
    let sandbox = Sandbox::new();
    let (mut args, cases) = read_cases("templates.jsonl");
    let mut wrong = Vec::new();
    for case in &cases {
        args["chat_template"] = case[0].clone();
        let tokenizer = Tokenizer::load(&sandbox.path("models/llama"), args.as_object().unwrap());
        let text = tokenizer.and_then(|tokenizer| tokenizer.render(&[Message::user("?")], true));
        if text.as_deref().ok() != case[1].as_str() {
            wrong.push(format!("{case} gave {text:?}"));
        }
    }
    assert!(cases.len() > 100, "{}", wrong.join("\n"));
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn a_tokenizers_side_files_add_the_same_tokens_as_in_transformers() {
    let (common, cases) = read_cases("tokenizers.jsonl");
    for case in cases {
        let sandbox = Sandbox::new();
        sandbox.copy_model("llama", "model");
        for (name, contents) in case["files"].as_object().unwrap() {
            sandbox.write(&format!("model/{name}"), contents.to_string());
        }
        let tokenizer = tokenizer(&sandbox, json!({"chat_template": common["template"]}));
        let ids = tokenizer.encode(common["text"].as_str().unwrap()).unwrap();
        assert_eq!(tokenizer.render(&[], true).unwrap(), case["names"], "{}", case["files"]);
        assert_eq!(json!(ids), case["ids"], "{}", case["files"]);
        assert_eq!(tokenizer.decode(&ids).unwrap(), case["decoded"], "{}", case["files"]);
    }
}

#[test]
fn tools_select_the_tool_use_template_unless_the_user_names_one() {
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
    sandbox.run_expecting_error(
        &format!("{show} --chat-template other"),
        &["`none`, `default`, `rag`, `tool_use` or a Jinja file"],
    );
    sandbox.run_expecting_error(
        &format!("{show} --template-args {{\"max_length\":9}}"),
        &["data.template_args.max_length"],
    );
}

#[test]
fn content_parts_reach_a_template_that_reads_them_and_are_joined_for_any_other() {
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
fn slow_trls_stock_templates_render_as_in_transformers() {
    let sandbox = Sandbox::new();
    let now = "2024-02-09T08:07:06";
    let mut python = torch_python();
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
        tokenizer.pin_template_time(now.parse().unwrap());
        for (row, accepted) in files.iter().flat_map(|rows| rows.iter().zip(chats.as_array().unwrap())) {
            let text = tokenizer.render_prompt(row);
            let accepted = accepted.as_array().unwrap();
            let is_right =
                text.as_ref().map_or(accepted.is_empty(), |text| accepted.iter().any(|accepted| accepted == text));
            if !is_right {
                wrong.push(format!("{path}, {}\n  {text:?}\n  {:?}", row.origin, accepted.first()));
            }
            count += 1;
        }
    }
    println!("{count} chats under {} templates", rendered.as_object().unwrap().len());
    assert!(count > 1000, "{}\n{} of {count} differ", wrong.join("\n"), wrong.len());
    assert!(wrong.is_empty(), "{}\n{} of {count} differ", wrong.join("\n"), wrong.len());
}
