//! Tests of `rlhf serve`, and of episodes with tools or an agent.

mod calls;
mod credit;
mod environments;
mod episodes;
mod faults;
mod requests;
pub mod serving;
mod structured_output;
mod third_party;
mod training;
mod wire_formats;

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use rlhf_data::{Row, Tokenizer};
use serde_json::{Map, Value, json};

use crate::common::{Sandbox, repository};

/// A short job for the model in `caller`. The learning rate is small, so that the model keeps calling its tool.
const JOB: &str = "model.path=caller data.train_files=rows.jsonl data.shuffle=false data.batch_size=4 rollout.n=3 \
    data.max_prompt_length=1024 data.max_response_length=400 trainer.steps=2 \
    actor.lr=1e-3 actor.eps=1e-2 critic.eps=1e-2";

/// The source of a Python tool. `schema` returns its JSON schema.
const ADD_TOOL: &str = r#"
def add(a: int):
    """Adds.

    Args:
        a: It.
    """
    return a + 1
"#;

fn schema() -> Value {
    let parameters =
        json!({"type": "object", "properties": {"a": {"type": "integer", "description": "It."}}, "required": ["a"]});
    json!({"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": parameters}})
}

/// Fine-tunes a tiny model to call `add` twice with some digit, and then to answer with a digit. It is saved in
/// `sft/model`.
fn train_tool_calling_model(sandbox: &Sandbox, template: &Path) {
    let chat = |index: usize| {
        let call = |a: usize| {
            let function = json!({"name": "add", "arguments": {"a": a}});
            let reply =
                json!({"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]});
            [reply, json!({"role": "tool", "content": (a + 1).to_string()})]
        };
        let answer = json!({"role": "assistant", "content": format!("It is {}", index / 9 % 3)});
        let question = json!({"role": "user", "content": format!("Row {}", index / 27)});
        let mut schema = schema();
        if index % 2 == 1 {
            // OpenAI's Agents SDK adds this field.
            schema["function"]["strict"] = true.into();
        }
        json!({
            "messages": ([&[question][..], &call(index % 3), &call(index / 3 % 3), &[answer]].concat()),
            "tools": [schema],
        })
    };
    sandbox.write_rows("chats.jsonl", (0..108).map(chat));
    sandbox.run(&format!(
        "sft model.path=models/qwen2 data.chat_template={} data.train_files=chats.jsonl data.batch_size=2 \
         actor.lr=1e-2 actor.lr_schedule=cosine trainer.epochs=6 checkpoint.at_end=false --out sft",
        template.display()
    ));
}

/// Returns a sandbox with a tool-calling model in `caller`, its tool in `tools.py`, and four prompts in `rows.jsonl`.
/// The model is trained once, and shared by all tests.
fn with_tool_calling_model() -> Sandbox {
    static MODEL: OnceLock<Vec<(PathBuf, Vec<u8>)>> = OnceLock::new();
    let files = MODEL.get_or_init(|| {
        let sandbox = Sandbox::new();
        train_tool_calling_model(&sandbox, &repository("examples/calculator/template.jinja"));
        let files = sandbox.path("sft/model").read_dir().unwrap().map(Result::unwrap);
        files.map(|file| (file.file_name().into(), std::fs::read(file.path()).unwrap())).collect()
    });
    let sandbox = Sandbox::new();
    for (name, bytes) in files.iter() {
        sandbox.write(&format!("caller/{}", name.display()), bytes);
    }
    sandbox.write("tools.py", ADD_TOOL);
    sandbox.write_rows(
        "rows.jsonl",
        (0..4).map(|index| json!({"prompt": format!("Row {index}"), "number": index, "answer": "1"})),
    );
    sandbox
}

fn tokenizer(sandbox: &Sandbox, model: &str) -> Tokenizer {
    Tokenizer::load(&sandbox.path(model), &Map::new()).unwrap()
}

/// Runs `rlhf rollout`, and returns its episodes and its standard error.
#[track_caller]
fn rollout(sandbox: &Sandbox, settings: &str) -> (Vec<Row>, String) {
    let _ = std::fs::remove_file(sandbox.path("out.parquet"));
    let stderr = sandbox.run(&format!("rollout {JOB} {settings} --out out.parquet")).stderr;
    (crate::rows(sandbox, "out.parquet"), stderr)
}

/// Returns the maximal spans of response tokens that are trained on, or those that are not if `trained` is false.
fn token_spans(row: &Row, trained: bool) -> Vec<Vec<u32>> {
    let tokens: Vec<_> = row.response_ids.iter().flatten().zip(row.response_mask.iter().flatten()).collect();
    let spans = tokens.chunk_by(|a, b| a.1 == b.1).filter(|span| *span[0].1 == trained);
    spans.map(|span| span.iter().map(|(token, _)| **token).collect()).collect()
}
