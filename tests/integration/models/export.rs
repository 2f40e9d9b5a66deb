//! Tests of the tokenizer files, templates and generation config that are exported beside the weights.

use rlhf_data::{Message, Tokenizer};
use serde_json::{Map, json};

use crate::OFFLINE;
use crate::common::{Sandbox, read_json};

const FILES: [&str; 4] =
    ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "additional_chat_templates/tool_use.jinja"];

fn with_templates() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.copy_model("llama", "model");
    sandbox.write("model/chat_template.jinja", "own {{ messages[0].content }}");
    sandbox.write("model/additional_chat_templates/tool_use.jinja", "{{ tools }}");
    sandbox
}

#[test]
fn the_tokenizers_files_are_exported_even_if_its_folder_has_moved() {
    let sandbox = with_templates();
    let tokenizer = Tokenizer::load(&sandbox.path("model"), &Map::new()).unwrap();
    std::fs::rename(sandbox.path("model"), sandbox.path("moved")).unwrap();
    tokenizer.copy_to(&sandbox.path("export")).unwrap();
    for file in FILES {
        assert_eq!(sandbox.read(&format!("export/{file}")), sandbox.read(&format!("moved/{file}")));
    }
}

#[test]
fn the_export_has_the_template_that_was_trained_with() {
    let sandbox = with_templates();
    sandbox.write("mine.jinja", "mine {{ messages[0].content }}");
    for (run, template, want) in [("own", "null", "own ?"), ("mine", "mine.jinja", "mine ?"), ("raw", "none", "?")] {
        sandbox.train(run, &format!("{OFFLINE} model.path=model trainer.steps=1 data.chat_template={template}"));
        for folder in ["model", "checkpoints/step-000001/actor"].map(|name| sandbox.path(run).join(name)) {
            let tokenizer = Tokenizer::load(&folder, &Map::new()).unwrap();
            assert_eq!(tokenizer.render(&[Message::user("?")], true).unwrap(), want);
            let for_tools = std::fs::read_to_string(folder.join(FILES[3])).unwrap_or_default();
            assert_eq!(for_tools.starts_with("mine"), run == "mine");
            assert_eq!(for_tools.is_empty(), run == "raw");
        }
    }
}

#[test]
fn the_export_stops_on_every_token_that_ended_a_response() {
    let sandbox = with_templates();
    sandbox.edit_json("model/config.json", |config| config["eos_token_id"] = 5.into());
    let exported = || {
        Tokenizer::load(&sandbox.path("model"), &Map::new()).unwrap().copy_to(&sandbox.path("export")).unwrap();
        read_json(&sandbox.path("export/generation_config.json"))
    };
    assert_eq!(exported(), json!({"bos_token_id": 1, "pad_token_id": 0, "eos_token_id": [2, 5]}));
    sandbox.write("model/generation_config.json", json!({"eos_token_id": [7], "top_k": 3}).to_string());
    assert_eq!(exported(), json!({"eos_token_id": [2, 7, 5], "top_k": 3}));
}
