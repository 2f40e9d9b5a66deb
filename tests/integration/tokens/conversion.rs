//! Models whose vocabulary has to be converted to `tokenizer.json`.

use rlhf_data::Tokenizer;
use serde_json::{Map, json};

use crate::OFFLINE;
use crate::common::{Sandbox, read_json, repository, succeed, torch_python};

/// Returns the Python code of the command with which a model is rejected.
fn conversion_code(sandbox: &Sandbox, model: &str) -> String {
    let error = sandbox.run_expecting_error(&format!("train {OFFLINE} model.path={model}"), &["no tokenizer.json"]);
    let command = error.lines().find_map(|line| line.trim().strip_prefix("python -c ")).expect(&error);
    command.trim_matches('"').into()
}

#[test]
fn only_a_tokenizer_with_its_own_code_is_converted_by_running_that_code() {
    let sandbox = Sandbox::new();
    sandbox.copy_model("llama", "model");
    std::fs::remove_file(sandbox.path("model/tokenizer.json")).unwrap();
    assert!(!conversion_code(&sandbox, "model").contains("trust_remote_code"));
    sandbox.edit_json("model/tokenizer_config.json", |config| config["auto_map"] = json!({"AutoTokenizer": ["a.B"]}));
    assert!(conversion_code(&sandbox, "model").contains("trust_remote_code"));
}

#[test]
#[ignore = "needs Python with transformers, sentencepiece and tiktoken"]
fn slow_the_suggested_command_gives_the_original_librarys_tokens() {
    let sandbox = Sandbox::new();
    let text = "What is the sum of 359 and 223, in the café?";
    let models = ["sentencepiece", "tiktoken"];
    for model in models {
        sandbox.copy_model("llama", model);
    }
    let script = repository("tests/python/make_vocabularies.py");
    succeed(torch_python().current_dir(sandbox.path("")).arg(script).arg(text));
    let expected = read_json(&sandbox.path("expected.json"));
    for model in models {
        let code = conversion_code(&sandbox, model);
        let mut python = torch_python();
        python.env("HF_MODULES_CACHE", sandbox.path("modules")).env("TIKTOKEN_CACHE_DIR", "");
        succeed(python.current_dir(sandbox.path(model)).args(["-c", &code]));
        let tokenizer = Tokenizer::load(&sandbox.path(model), &Map::new()).unwrap();
        assert_eq!(json!(tokenizer.encode(text).unwrap()), expected[model], "{model}");
    }
}
