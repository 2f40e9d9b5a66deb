//! Serving, and episodes with tools or an agent.

mod calls;
mod doors;
mod episodes;
mod faults;
mod peers;
mod requests;
pub mod serving;

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use rlhf_data::{Row, Tokenizer};
use serde_json::{Map, Value, json};

use crate::common::{Sandbox, repository};

/// A short job for the model `caller`. Its rate is small, so that it goes on calling.
const JOB: &str = "model.path=caller data.train_files=rows.jsonl data.shuffle=false data.batch_size=4 rollout.n=3 \
    data.max_prompt_length=1024 data.max_response_length=400 trainer.steps=2 \
    actor.lr=1e-3 actor.eps=1e-2 critic.eps=1e-2";

const ADD: &str = r#"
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

/// Teaches a tiny model, as `sft/model`, to call `add` twice with some digit and then to say another.
fn teach_calls(sandbox: &Sandbox, template: &Path) {
    let chat = |at: usize| {
        let call = |a: usize| {
            let function = json!({"name": "add", "arguments": {"a": a}});
            let reply =
                json!({"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]});
            [reply, json!({"role": "tool", "content": (a + 1).to_string()})]
        };
        let answer = json!({"role": "assistant", "content": format!("It is {}", at / 9 % 3)});
        let question = json!({"role": "user", "content": format!("Row {}", at / 27)});
        let mut schema = schema();
        if at % 2 == 1 {
            // As the Agents SDK sends it.
            schema["function"]["strict"] = true.into();
        }
        json!({
            "messages": ([&[question][..], &call(at % 3), &call(at / 3 % 3), &[answer]].concat()),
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

/// With such a model as `caller`, `tools.py`, and four rows.
fn with_caller() -> Sandbox {
    static MODEL: OnceLock<Vec<(PathBuf, Vec<u8>)>> = OnceLock::new();
    let files = MODEL.get_or_init(|| {
        let sandbox = Sandbox::new();
        teach_calls(&sandbox, &repository("examples/calculator/template.jinja"));
        let files = sandbox.path("sft/model").read_dir().unwrap().map(Result::unwrap);
        files.map(|file| (file.file_name().into(), std::fs::read(file.path()).unwrap())).collect()
    });
    let sandbox = Sandbox::new();
    files.iter().for_each(|(name, bytes)| sandbox.write(&format!("caller/{}", name.display()), bytes));
    sandbox.write("tools.py", ADD);
    sandbox
        .write_rows("rows.jsonl", (0..4).map(|at| json!({"prompt": format!("Row {at}"), "number": at, "answer": "1"})));
    sandbox
}

fn tokenizer(sandbox: &Sandbox, model: &str) -> Tokenizer {
    Tokenizer::load(&sandbox.path(model), &Map::new()).unwrap()
}

/// The episodes of `rlhf rollout`.
#[track_caller]
fn rollout(sandbox: &Sandbox, settings: &str) -> (Vec<Row>, String) {
    let _ = std::fs::remove_file(sandbox.path("out.parquet"));
    let notes = sandbox.run(&format!("rollout {JOB} {settings} --out out.parquet")).stderr;
    (crate::rows(sandbox, "out.parquet"), notes)
}

/// A sequence's runs of trained tokens, or else of the others.
fn runs(row: &Row, trained: bool) -> Vec<Vec<u32>> {
    let tokens: Vec<_> = row.response_ids.iter().flatten().zip(row.response_mask.iter().flatten()).collect();
    let runs = tokens.chunk_by(|a, b| a.1 == b.1).filter(|run| *run[0].1 == trained);
    runs.map(|run| run.iter().map(|(token, _)| **token).collect()).collect()
}
