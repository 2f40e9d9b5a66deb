//! Tests of reward functions with TRL's signature, of several functions together, and of async ones. `packages.rs`
//! compares an update with TRL's.

use serde_json::json;

use super::{dumped_scores, scoring_job};
use crate::ONLINE;
use crate::common::{LAUNCHERS, Sandbox, json_lines};

const TRL_FUNCTIONS: &str = r#"
import json

def helper(completions):
    return [len(each) for each in completions]

def length(completions, **kwargs):
    print(json.dumps({**kwargs, "trainer_state": vars(kwargs["trainer_state"])}, default=str), file=open("given", "w"))
    return helper(completions)

async def is_even(prompts, completions, log_extra, **_):
    log_extra("why", [f"it is {each}" for each in completions])
    return [None if each == "skip" else len(each) % 2 == 0 for each in completions]
"#;

const VERL_FUNCTION: &str = r#"
def compute_score(data_source, solution_str, ground_truth, extra_info, answer, prompt=None, response="its own"):
    assert prompt == [{"role": "user", "content": "Say it."}] and response == "its own"
    return {"score": answer, "tidy": 1}
"#;

const MISBEHAVING: &str = r#"
import os, time

def throws(completions, **_): return [float(each) for each in completions]
def some(completions, **_): return [{"1": None, "x": float("nan")}.get(each, 1) for each in completions]
def short(completions, **_): return [1]
def scalar(completions, **_): return 1
def hangs(completions, **_): time.sleep(600)
def dies(completions, **_): os._exit(3)
def misspelt(completions, answers, **_): ...
def positional(completions, /): ...
"#;

#[test]
#[ignore = "needs Python"]
fn functions_from_several_files_add_up_by_weight_and_get_every_column() {
    let sandbox = Sandbox::new();
    for (name, text) in [("batches.py", TRL_FUNCTIONS), ("verl_form.py", VERL_FUNCTION)] {
        sandbox.write(name, text);
    }
    let rows = scoring_job(&sandbox, &["a", "bb", "skip"]);
    let all = format!("{rows} reward.function.path=[batches.py,verl_form.py] reward.weights.is_even=100");
    let stderr = sandbox.run(&format!("train --out run {all}")).stderr;
    assert!(stderr.contains("1 × length + 100 × is_even + 1 × verl_form"));
    assert!(stderr.contains("chat_template=none"));
    let step = &sandbox.metrics("run")[0];
    let given = &json_lines(&sandbox.read("given"))[0];
    assert_eq!(dumped_scores(&sandbox), [8.0, 109.0, 11.0]);
    assert_eq!(step["reward/is_even"], 0.5);
    assert_eq!(step["reward/failures"], 0.0);
    assert_eq!(given["prompts"], json!(["Say it.", "Say it.", "Say it."]));
    assert_eq!(given["answer"], json!([7, 7, 7]));
    assert_eq!(given["extra_info"][2], json!({"level": 2}), "{given}");
    assert!(given.get("prompt").is_none(), "{given}");
    assert_eq!(given["trainer_state"], json!({"global_step": 0, "max_steps": 1, "epoch": 0.0, "num_train_epochs": 1}));
    let page = sandbox.read("run/report.html");
    for part in ["Reward: length", "Reward: is_even", "Reward: verl_form&#x2f;tidy", "it is bb", "· tidy 1"] {
        assert!(page.contains(part), "the report lacks {part}");
    }
    sandbox.train("again", "run/config.yaml");
    assert!(sandbox.has_same_weights("run/model", "again/model"));

    for (named, want) in [
        ("path=[batches.py#length,verl_form.py#compute_score]", [8.0, 9.0, 11.0]),
        ("path=batches.py reward.function.name=[helper,length]", [2.0, 4.0, 8.0]),
        ("path=listed.py", [3.0, 6.0, 12.0]),
    ] {
        sandbox.write(
            "listed.py",
            "from batches import helper\nreward_funcs = [helper, helper, lambda **it: helper(it['completions'])]",
        );
        sandbox.run(&format!("train {rows} reward.function.{named}"));
        assert_eq!(dumped_scores(&sandbox), want, "{named}");
    }
}

#[test]
#[ignore = "needs Python"]
fn serial_a_faulty_function_is_named_and_never_scored_0() {
    let sandbox = Sandbox::new();
    sandbox.write("misbehaving.py", MISBEHAVING);
    let row = |(uid, text)| json!({"prompt": "Go.", "uid": uid, "response": text, "answer": 1});
    let settings =
        format!("{} reward.timeout=0.3 reward.function.path=misbehaving.py", scoring_job(&sandbox, &["."; 4]));
    sandbox.write_rows("rows.jsonl", [("a", "1"), ("a", "2"), ("b", "3"), ("b", "x")].map(row));
    let stderr = sandbox.run(&format!("train {settings}#throws")).stderr;
    assert_eq!(dumped_scores(&sandbox), [1.0, 2.0], "{stderr}");
    assert!(stderr.contains("line 4: the reward function `throws`"), "{stderr}");
    let stderr = sandbox.run(&format!("train {settings}#some")).stderr;
    assert_eq!(dumped_scores(&sandbox), [1.0, 1.0], "{stderr}");
    assert!(stderr.contains("line 1: every reward function gave None"), "{stderr}");
    for (name, fragment) in [
        ("short", "1 values for 2 completions"),
        ("scalar", "not a list"),
        ("hangs", "timed out after 1.2 s"),
        ("dies", "died"),
        ("misspelt --dry-run", "did you mean `answer`"),
        ("positional --dry-run", "positional"),
        ("absent --dry-run", "it has throws, some"),
    ] {
        sandbox.run_expecting_error(&format!("train {settings}#{name}"), &["misbehaving.py", fragment]);
    }
}

/// An async reward function in which no call returns until `expected` calls have begun.
const BARRIER_FUNCTION: &str = r#"
import asyncio, time

arrived = 0

async def compute_score(data_source, solution_str, ground_truth, extra_info, expected):
    global arrived
    arrived += 1
    while arrived < expected:
        await asyncio.sleep(0.01)
    if solution_str == "block":
        time.sleep(600)
    if solution_str == "wait":
        await asyncio.sleep(600)
    await asyncio.sleep(0.01)
    return 1 / len(solution_str.strip("0"))
"#;

#[test]
#[ignore = "needs Python"]
fn serial_async_calls_run_concurrently_and_one_that_hangs_fails_alone() {
    let sandbox = Sandbox::new();
    sandbox.write("meeting.py", BARRIER_FUNCTION);
    let function = "reward.function.path=meeting.py reward.workers=1 reward.function.kwargs.expected";
    sandbox.run(&format!("train {} {function}=32", scoring_job(&sandbox, &["ab"; 32])));
    assert_eq!(dumped_scores(&sandbox), [0.5; 32]);
    let limited = "reward.function.concurrency=2 reward.timeout=0.5";
    sandbox.run_expecting_error(
        &format!("train {} {function}=3 {limited}", scoring_job(&sandbox, &["a"; 3])),
        &["timed out"],
    );

    let rows = scoring_job(&sandbox, &["a", "block", "bb", "wait", "0", "dddd"]);
    let stderr = sandbox.run(&format!("train {rows} {function}=1 reward.timeout=1")).stderr;
    assert_eq!(dumped_scores(&sandbox), [1.0, 0.5, 0.25], "{stderr}");
    assert!(stderr.contains("ZeroDivisionError"), "{stderr}");
}

#[test]
#[ignore = "needs MPI and Python"]
fn a_batch_function_sees_the_whole_batch_on_several_ranks() {
    let sandbox = Sandbox::new().with_launcher(LAUNCHERS[0]);
    sandbox.write("place.py", "def place(completions, **_):\n    return [at**2 for at in range(len(completions))]");
    let settings = format!("{ONLINE} --plugin grpo reward.function.path=place.py");
    sandbox.train("one", &settings);
    sandbox.train("two", &format!("{settings} --ranks 2"));
    sandbox.assert_same_update("two/model", &sandbox.weights("one/model"), "models/llama");
}
