//! Tests of reward models, HTTP endpoints and Python functions: alone, in weighted sums, and when they fail.

mod functions;
mod judge;

use std::process::Stdio;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::common::{Sandbox, column, json_lines, number, read_json};
use crate::mock_server::{HttpRequest, MockServer, http_response};
use crate::{OFFLINE, ONLINE, VAL};

/// Writes rows with these responses, and returns the settings for one step that scores them and dumps the scores.
fn scoring_job(sandbox: &Sandbox, responses: &[&str]) -> String {
    let row = |text: &&str| {
        json!({
            "prompt": "Say it.",
            "response": text,
            "data_source": "mine",
            "answer": 7,
            "extra_info": {"level": 2},
        })
    };
    sandbox.write_rows("rows.jsonl", responses.iter().map(row));
    let count = responses.len();
    format!(
        "{OFFLINE} data.train_files=rows.jsonl data.batch_size={count} data.shuffle=false trainer.steps=1 \
         rollout.dump_dir=dump"
    )
}

/// Returns the scores that the first step dumped.
fn dumped_scores(sandbox: &Sandbox) -> Vec<f64> {
    column(&json_lines(&sandbox.read("dump/1.jsonl")), "score")
}

#[test]
fn reward_models_match_transformers() {
    let sandbox = Sandbox::new();
    let expected = read_json(&sandbox.path("classifiers/expected.json"));
    let responses: Vec<&str> =
        expected["responses"].as_array().unwrap().iter().map(|text| text.as_str().unwrap()).collect();
    let settings = scoring_job(&sandbox, &responses);
    let cases = expected["scores"].as_object().unwrap();
    assert!(cases.len() >= 6);
    for (index, (reward, want)) in cases.iter().enumerate() {
        let step = &sandbox.train(&index.to_string(), &format!("{settings} {reward}"))[0];
        assert_eq!(step["reward/model"], step["critic/score/mean"]);
        let got = dumped_scores(&sandbox);
        let want = serde_json::from_value::<Vec<f64>>(want.clone()).unwrap();
        assert_eq!(got.len(), want.len(), "{reward}: {got:?}, not {want:?}");
        assert!(got.iter().zip(&want).all(|(a, b)| (a - b).abs() < 1e-4), "{reward}: {got:?}, not {want:?}");
    }
    sandbox.run_expecting_error(
        &format!("train {settings} reward.model.path=classifiers/deberta"),
        &["reward.model.label"],
    );
    sandbox.run_expecting_error(&format!("train {settings} reward.model.path=models/llama"), &["no classifier"]);
}

#[test]
fn a_critic_starts_from_a_reward_model_and_rewards_add_up_by_weight() {
    let sandbox = Sandbox::new();
    let model = "reward.reward_model.enable=true reward.reward_model.model_path=models/llama_reward \
        critic.path=models/llama_reward";
    let steps =
        sandbox.train("run", &format!("{ONLINE} {VAL} {model} reward.weights.model=0.5 reward.weights.regex=-2"));
    let sum = |name: fn(&str) -> String, step| 0.5 * number(step, &name("model")) - 2.0 * number(step, &name("regex"));
    assert!((sum(|part| format!("reward/{part}"), &steps[1]) - number(&steps[1], "critic/score/mean")).abs() < 1e-9);
    let validated = number(&steps[0], "val-core/arithmetic/reward/mean@1");
    assert!((sum(|part| format!("val-aux/arithmetic/{part}/mean@1"), &steps[0]) - validated).abs() < 1e-9);
    assert!(number(&steps[1], "critic/values/max") > number(&steps[1], "critic/values/min"));
    sandbox.run_expecting_error(&format!("train {ONLINE} reward.weights.regx=2"), &["did you mean `regex`"]);
}

/// A reward endpoint that scores each response with its length. It answers `null` for the response `nan`.
fn score_by_length(request: &HttpRequest) -> Vec<u8> {
    let items = serde_json::from_slice::<Value>(&request.body).unwrap()["items"].take();
    let score = |item: &Value| match item["solution_str"].as_str().unwrap() {
        "nan" => Value::Null,
        text => json!({"score": text.len(), "level": item["extra_info"]["level"]}),
    };
    let scores: Vec<Value> = items.as_array().unwrap().iter().map(score).collect();
    http_response(200, "", json!({"scores": scores}).to_string().as_bytes())
}

fn with_loopback_endpoint() -> Sandbox {
    let mut sandbox = Sandbox::new();
    sandbox.env.extend([("NO_PROXY", "127.0.0.1".into()), ("RLHF_REWARD_TOKEN", "secret".into())]);
    sandbox
}

#[test]
fn an_endpoint_gets_batches_and_transient_errors_are_retried() {
    let server = MockServer::start(|request, earlier_requests| match earlier_requests {
        0 => http_response(503, "", b"starting"),
        1 => Vec::new(),
        _ => score_by_length(request),
    });
    let sandbox = with_loopback_endpoint();
    let settings = format!(
        "{} reward.http.url={} reward.http.batch_size=2",
        scoring_job(&sandbox, &["a", "bb", "nan", "dddd", "e"]),
        server.url
    );
    let stderr = sandbox.run(&format!("train --out run {settings}")).stderr;
    assert!(stderr.contains("rows.jsonl, line 3: the reward endpoint"), "{stderr}");
    assert!(!stderr.contains("secret"), "{stderr}");
    let step = &sandbox.metrics("run")[0];
    assert_eq!(dumped_scores(&sandbox), [1.0, 2.0, 4.0, 1.0]);
    assert_eq!(step["reward/failures"], 1.0);
    assert_eq!(step["reward/http/level"], 2.0);
    assert_eq!(server.requests().len(), 5);
    assert!(server.requests().iter().all(|request| request.headers.contains("bearer secret")));
    sandbox.run_expecting_error(&format!("train {settings} reward.max_failed=0.1"), &["line 3", "reward.max_failed"]);
}

#[test]
fn an_endpoint_that_keeps_failing_stops_the_run_after_a_bounded_number_of_tries() {
    let sandbox = with_loopback_endpoint();
    let settings = format!("train {} reward.http.retries=1 reward.timeout=0.3", scoring_job(&sandbox, &["a", "b"]));
    let hang = || {
        std::thread::sleep(Duration::from_secs(60));
        Vec::new()
    };
    let answers = [
        ((|| http_response(500, "", b"out of memory")) as fn() -> Vec<u8>, "out of memory", 2),
        (hang, "timed out", 2),
        (|| http_response(404, "", b""), "404", 1),
        (|| http_response(200, "", b"[1]"), "with 2 finite `scores`", 1),
    ];
    for (answer, cause, tries) in answers {
        let server = MockServer::start(move |_, _| answer());
        sandbox.run_expecting_error(&format!("{settings} reward.http.url={}", server.url), &["line 1", cause]);
        assert_eq!(server.requests().len(), tries, "{cause}");
    }
}

#[test]
fn a_reward_that_fails_permanently_leaves_a_checkpoint_to_resume_from() {
    let server =
        MockServer::start(
            |request, earlier_requests| {
                if earlier_requests == 2 { http_response(400, "", b"no") } else { score_by_length(request) }
            },
        );
    let sandbox = with_loopback_endpoint();
    let settings = format!("{ONLINE} trainer.steps=4 reward.http.url={}", server.url);
    sandbox
        .run_expecting_error(&format!("train --out run {settings}"), &["step 3", "Saved run/checkpoints/step-000002"]);
    for out in ["run", "whole"] {
        sandbox.train(out, &settings);
    }
    assert!(sandbox.has_same_weights("run/model", "whole/model"));
}

/// A reward endpoint that answers for each response with the `reply` in its row's `extra_info`.
fn echo(request: &HttpRequest, _: usize) -> Vec<u8> {
    let items = serde_json::from_slice::<Value>(&request.body).unwrap()["items"].take();
    let replies: Value = items.as_array().unwrap().iter().map(|item| item["extra_info"]["reply"].clone()).collect();
    http_response(200, "", replies.to_string().as_bytes())
}

#[test]
fn validation_covers_every_row_and_a_failed_reward_never_raises_the_score() {
    let sandbox = with_loopback_endpoint();
    let server = MockServer::start(echo);
    let eval = format!(
        "eval --json model.path=models/llama data.val_files=rows.jsonl data.max_response_length=1 reward.http.url={}",
        server.url
    );
    let validate = |replies: Value, extra: &str| {
        let row = |reply| json!({"prompt": "Go.", "data_source": "s", "extra_info": {"reply": reply}});
        sandbox.write_rows("rows.jsonl", replies.as_array().unwrap().iter().map(row));
        serde_json::from_str::<Value>(&sandbox.run(&format!("{eval} {extra}")).stdout).unwrap()
    };
    for (replies, want) in [
        (json!([1, null, 1, 0]), 0.5),
        (json!([-3, null, -1, -1]), -2.0),
        (json!([0, {"score": 1, "tidy": 1}, {"score": 1, "tidy": 0}, {"score": 1}]), 0.75),
        (json!([{"score": 0}, {"score": 5, "acc": 1}, null, {"score": -5, "acc": 0}]), 0.25),
    ] {
        let metrics = validate(replies, "reward.failure_score=9");
        assert_eq!(metrics["val-core/s/acc/mean@1"], want, "{metrics}");
    }
    let metrics = validate(json!([{"score": 2, "tidy": 1}, null]), "val.n=2 val.temperature=1");
    for (name, want) in [("core/s/reward/best@2/mean", 1.0), ("aux/s/tidy/mean@2", 0.5), ("aux/reward_failures", 2.0)] {
        assert_eq!(metrics[format!("val-{name}")], want, "{metrics}");
    }
    sandbox.run_expecting_error(&format!("{eval} reward.max_failed=0.4"), &["line 2", "1 of 2", "reward.max_failed"]);
    // The share of failures is over the whole validation set, although the last row is scored in a batch of its own.
    let last_fails: Value = (0..1025).map(|index| (index < 1024).then_some(1)).collect();
    assert_eq!(validate(last_fails, "reward.http.batch_size=2000")["val-core/s/acc/mean@1"], 1024.0 / 1025.0);
}

#[test]
fn a_failure_can_be_given_a_score_in_training() {
    let sandbox = with_loopback_endpoint();
    let server = MockServer::start(|request, _| score_by_length(request));
    let rows = scoring_job(&sandbox, &["e", "nan", "nan", "bbb"]);
    let settings = format!("{rows} --plugin regex:pattern=. reward.http.url={} reward.failure_score=-2", server.url);
    let stderr = sandbox.run(&format!("train --out run {settings}")).stderr;
    assert!(stderr.contains("a response scores -2"), "{stderr}");
    assert_eq!(dumped_scores(&sandbox), [2.0, -2.0, -2.0, 4.0]);
    assert_eq!(sandbox.metrics("run")[0]["reward/failures"], 2.0);
    sandbox.run_expecting_error(&format!("train {settings} reward.max_failed=0.25"), &["reward.max_failed"]);
}

/// The reward counts the letter `e`, so long and repetitive responses score best.
#[test]
fn the_shapers_prevent_reward_hacking_by_length_and_repetition() {
    let count = |request: &HttpRequest, _| {
        let items = serde_json::from_slice::<Value>(&request.body).unwrap()["items"].take();
        let score = |item: &Value| item["solution_str"].as_str().unwrap().matches('e').count() as f64 / 16.0;
        http_response(
            200,
            "",
            json!(items.as_array().unwrap().iter().map(score).collect::<Vec<_>>()).to_string().as_bytes(),
        )
    };
    let sandbox = with_loopback_endpoint();
    let server = MockServer::start(count);
    let task = format!(
        "{ONLINE} plugins.reward=null reward.http.url={} --plugin grpo data.batch_size=4 rollout.n=16 \
         data.max_response_length=16 actor.lr=5e-3 actor.eps=1e-8 trainer.steps=40",
        server.url
    );
    let last = |out: &str, shaper: &str| sandbox.train(out, &format!("{task} {shaper}")).remove(39);
    let gamed = last("gamed", "");
    let varied = last("varied", "--plugin repetition_penalty:max_penalty=3");
    let short = last("short", "--plugin length_penalty:per_token=0.2");
    let repetition = "response/repetition";
    let length = "response_length/mean";
    assert!(number(&gamed, repetition) > 0.5, "{gamed}");
    assert!(number(&gamed, length) > 15.0, "{gamed}");
    assert!(number(&varied, repetition) < 0.1, "{varied}");
    assert!(number(&varied, "critic/score/mean") > 0.5, "{varied}");
    assert!(number(&short, length) < 4.0, "{short}");
}

const FUNCTION: &str = r#"
import asyncio, os, subprocess, time

def compute_score(data_source, solution_str, ground_truth, extra_info=None, scale=1):
    assert (data_source, str(ground_truth), extra_info["level"]) == ("mine", "7", 2)
    if solution_str == "throw":
        raise ValueError("no good")
    if solution_str == "die":
        os._exit(3)
    if solution_str == "hang":
        child = subprocess.Popen(["sleep", "600"], start_new_session=False)
        with open("pids", "a") as pids:
            print(os.getpid(), child.pid, file=pids)
        time.sleep(600)
    if solution_str == "print":
        print("{noise" * 100_000)
        os.write(1, b'{"result": 0}\n')
    return {"nan": float("nan"), "none": None, "dict": {"score": 9, "acc": True, "pred": "x"}}.get(solution_str, scale * len(solution_str))

async def later(solution_str, **_):
    await asyncio.sleep(0)
    return len(solution_str)
"#;

/// Waits for the processes that the reward function listed in `pids` to end.
fn assert_no_process_is_left(sandbox: &Sandbox) {
    let pids = sandbox.read("pids");
    let started = Instant::now();
    let is_alive = |pid| std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "));
    while pids.split_whitespace().any(is_alive) {
        assert!(started.elapsed() < Duration::from_secs(20), "one of {pids} is still running");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[test]
#[ignore = "needs Python"]
fn a_verl_users_function_works_unchanged() {
    let sandbox = Sandbox::new();
    sandbox.write("mine.py", FUNCTION);
    let settings =
        format!("{} reward.custom_reward_function.path=mine.py", scoring_job(&sandbox, &["a", "dict", "ccc"]));
    let step = &sandbox.train("plain", &format!("{settings} +reward.custom_reward_function.reward_kwargs.scale=2"))[0];
    assert_eq!(dumped_scores(&sandbox), [2.0, 9.0, 6.0]);
    assert_eq!(step["reward/function/acc"], 1.0);
    sandbox.train("async", &format!("{settings} custom_reward_function.name=later"));
    assert_eq!(dumped_scores(&sandbox), [1.0, 4.0, 3.0]);
    sandbox.run_expecting_error(
        &format!("train --dry-run {settings} reward.function.name=absent"),
        &["mine.py", "compute_score, later"],
    );
    sandbox.run_expecting_error(&format!("train {settings} reward.function.python=./no-python"), &["needs Python"]);
}

#[test]
#[ignore = "needs Python"]
fn serial_a_function_that_misbehaves_is_reported_with_its_row_and_never_scored_0() {
    let sandbox = Sandbox::new();
    sandbox.write("mine.py", FUNCTION);
    let rows = scoring_job(&sandbox, &["throw", "die", "hang", "nan", "none", "print", "a", "bb", "ccc", "dddd"]);
    let stderr = sandbox.run(&format!("train --out run {rows} reward.function.path=mine.py reward.timeout=2")).stderr;
    for (cause, line) in ["ValueError: no good", "died", "timed out", "NaN", "None", "printed"].iter().zip(1..) {
        let is_reported = |note: &str| note.contains(&format!("rows.jsonl, line {line}:")) && note.contains(cause);
        assert!(stderr.lines().any(is_reported), "no `{cause}` in {stderr}");
    }
    assert_eq!(dumped_scores(&sandbox), [5.0, 1.0, 2.0, 3.0, 4.0]);
    assert_eq!(sandbox.metrics("run")[0]["reward/failures"], 5.0);
    assert_no_process_is_left(&sandbox);

    let train =
        format!("train {} reward.function.path=mine.py", scoring_job(&sandbox, &["hang", "throw", "hang", "a"]));
    sandbox.run_expecting_error(&format!("{train} reward.timeout=1"), &["reward.max_failed", "line 1", "timed out"]);
    assert_no_process_is_left(&sandbox);

    sandbox.write("pids", "");
    let mut killed = sandbox.command(&train).stderr(Stdio::null()).spawn().unwrap();
    while sandbox.read("pids").is_empty() && killed.try_wait().unwrap().is_none() {
        std::thread::sleep(Duration::from_millis(10));
    }
    killed.kill().unwrap();
    assert_eq!(killed.wait().unwrap().code(), None);
    assert_no_process_is_left(&sandbox);
}

/// A reward function that records its arguments. Its file is given the name of a library that it imports.
const RECORDING_FUNCTION: &str = r#"
import decimal, json

def compute_score(**given):
    with open("given.jsonl", "a") as file:
        print(json.dumps(given), file=file)
    return float(decimal.Decimal(3))

def judge(data_source, solution_str, ground_truth, extra_info, reward_router_address):
    return 0
"#;

#[test]
#[ignore = "needs Python"]
fn under_verls_keys_a_function_gets_what_verl_gives_it() {
    let sandbox = Sandbox::new();
    sandbox.write("judges/decimal.py", RECORDING_FUNCTION);
    let truths = [json!(7), json!(2.0), json!(true), json!("7"), json!([1, "b"])];
    let row = |truth| json!({"prompt": "Go.", "response": "x", "answer": truth, "extra_info": {"num_turns": 9}});
    sandbox.write_rows("rows.jsonl", truths.iter().map(row));
    let rows = format!("{OFFLINE} data.train_files=rows.jsonl data.batch_size=5 data.shuffle=false reward.workers=1");
    let given = |arguments: &str| {
        sandbox.write("given.jsonl", "");
        let stderr = sandbox.run(&format!("train {arguments}")).stderr;
        (json_lines(&sandbox.read("given.jsonl")), stderr)
    };
    let truths_of = |calls: &[Value]| calls[..5].iter().map(|call| call["ground_truth"].clone()).collect::<Vec<_>>();

    let verls = format!("{rows} reward.custom_reward_function.path=file://judges/decimal.py");
    let model = "reward.reward_model.enable=True reward.reward_model.model_path=models/llama_reward";
    let (calls, stderr) = given(&format!("--out run {verls} {model}"));
    assert_eq!(truths_of(&calls), truths, "{calls:?}");
    assert!(!stderr.contains("as text"), "{calls:?}");
    assert!(stderr.contains("function alone gives the score"));
    assert_eq!(sandbox.metrics("run")[0]["critic/score/mean"], 3.0);
    let extra = &calls[5]["extra_info"];
    assert_eq!(extra["num_turns"], 2);
    assert_eq!(extra["rollout_reward_scores"], json!({}));
    assert_eq!(extra["global_steps"], 1);
    assert_eq!(given("run/config.yaml").0, calls);
    for (manager, want) in
        [("dapo", json!({"num_turns": 9})), ("gdpo", json!({"num_turns": 9, "experiment_name": "e"}))]
    {
        let managed = format!("--out {manager} {verls} reward.reward_manager.name={manager} trainer.experiment_name=e");
        assert_eq!(given(&managed).0[0]["extra_info"], want);
    }

    let ours = format!("{rows} reward.function.path=pkg://judges/decimal");
    let (calls, _) = given(&ours);
    assert_eq!(truths_of(&calls), truths);
    assert_eq!(calls[0]["extra_info"]["num_turns"], 9);
    sandbox
        .run_expecting_error(&format!("train --dry-run {ours} reward.function.name=judge"), &["reward_router_address"]);
    sandbox.run_expecting_error(
        &format!("train --dry-run {rows} reward.function.path=pkg://absent"),
        &["No module named"],
    );
}

#[test]
#[ignore = "needs Python"]
fn serial_an_import_that_hangs_is_named_and_killed() {
    let sandbox = Sandbox::new();
    sandbox
        .write("slow.py", "import os, time\nprint(os.getpid(), file=open('pids', 'w'), flush=True)\ntime.sleep(600)");
    let limits = "reward.timeout=1 reward.function.import_timeout=3.5";
    sandbox.run_expecting_error(
        &format!("train {ONLINE} reward.function.path=slow.py {limits}"),
        &["Waiting up to 3.5 s", "slow.py: it timed out after 3.5 s (reward.function.import_timeout)"],
    );
    assert_no_process_is_left(&sandbox);
}

#[test]
#[ignore = "needs Python"]
fn a_secret_reaches_the_reward_function_but_no_file_and_the_run_resumes() {
    let mut sandbox = Sandbox::new();
    sandbox.write("judges/decimal.py", RECORDING_FUNCTION);
    sandbox.env.extend([("JUDGE", "hush-1-referred".into()), ("MY_API_TOKEN", "hush-2-expanded".into())]);
    let kwargs = "reward.function.kwargs";
    let literal = format!("{kwargs}.apiKey=hush-3 {kwargs}.store=pg://me:hush-4@db/x");
    let settings = format!(
        "{ONLINE} trainer.logger=[wandb,tensorboard] reward.function.path=judges/decimal.py {literal} \
         {kwargs}.headers={{X-Judge:'id-${{oc.env:JUDGE}}'}} {kwargs}.who=hush-2-expanded \
         {kwargs}.answer_key=final_answer plugins.reward=regex:pattern=e|${{oc.env:MY_API_TOKEN}}"
    );
    sandbox.env.push(("WANDB_MODE", "offline".into()));
    let printed = sandbox.run(&format!("train --out run {settings}"));
    let given = || json_lines(&sandbox.read("given.jsonl")).pop().unwrap();
    let sent = |call: Value| ["apiKey", "store", "headers", "who"].map(|name| call[name].clone());
    let first = sent(given());
    assert_eq!(
        json!(first),
        json!(["hush-3", "pg://me:hush-4@db/x", {"X-Judge": "id-hush-1-referred"}, "hush-2-expanded"])
    );

    sandbox.run_expecting_error("train run/config.yaml", &["RLHF_SECRET_API_KEY", "on the command line"]);
    assert!(
        sandbox.run(&format!("train run/config.yaml --out run trainer.steps=3 {literal}")).stderr.contains("Resuming")
    );
    assert_eq!(sent(given()), first);
    let rotated = format!("train --out run {settings} trainer.steps=4 {kwargs}.apiKey=hush-5");
    assert!(sandbox.run(&rotated).stderr.contains("Resuming after step 3"));
    sandbox.run_expecting_error(&format!("{rotated} {kwargs}.answer_key=other_answer"), &["another run"]);
    sandbox
        .run_expecting_error(&format!("ablate {settings} --vary {kwargs}.apiKey=a,b --out sweep"), &["lists a secret"]);
    let all = [sandbox.read_all_files("run"), printed.stdout, printed.stderr].concat();
    assert!(!all.contains("hush"));
    assert!(all.contains("final_answer"));
}
