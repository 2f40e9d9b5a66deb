//! Tests of hub revisions, the download cache, and the environment variables of `huggingface_hub`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::folders::{files_read, publish, start_mock_hub};
use crate::OFFLINE;
use crate::common::read_json;
use crate::mock_server::http_response;

#[test]
fn a_revision_can_be_named_and_a_branch_is_followed() {
    let (mut sandbox, _) = start_mock_hub(|_| None);
    for (name, paths) in
        [("set", "train-new.jsonl"), ("set@v1", "train-old.jsonl test.jsonl"), ("set@refs%2Fpr%2F7", "a/b.jsonl")]
    {
        publish(&sandbox, name, paths);
    }
    sandbox.write("hub/set/README.md", "The same in every commit.");
    assert_eq!(files_read(&sandbox, "team/set"), "train-new.jsonl");
    publish(&sandbox, "set", "train-newer.jsonl");
    sandbox.copy_model("llama", "hub/tiny@v1");
    sandbox.write("hub/tiny@v1/additional_chat_templates/short.jinja", "{{ messages[0].content }} in short");
    sandbox.run_expecting_error("data show team/set@v2", &["team/set@v2", "does not know"]);
    for offline in ["0", "1"] {
        sandbox.env.push(("HF_HUB_OFFLINE", offline.into()));
        for (name, want) in [
            ("team/set", "train-new.jsonl train-newer.jsonl"),
            ("team/set@v1", "train-old.jsonl"),
            ("team/set@v1:test", "test.jsonl"),
            ("hf://datasets/team/set@v1/test.jsonl", "test.jsonl"),
            ("hf://datasets/team/set@refs/pr/7/a/*", "a/b.jsonl"),
            ("team/set@refs%2Fpr%2F7", "a/b.jsonl"),
        ] {
            assert_eq!(files_read(&sandbox, name), want);
        }
        assert!(
            sandbox.run("data show team/set --model team/tiny@v1 --chat-template short").stdout.contains(" in short◀")
        );
    }
}

#[test]
fn a_partly_cached_dataset_is_never_taken_for_a_complete_one() {
    let (mut sandbox, _) = start_mock_hub(|_| None);
    publish(&sandbox, "set", "data/train-00000-of-00002.jsonl data/train-00001-of-00002.jsonl");
    publish(&sandbox, "loose", "a.jsonl b.jsonl");
    for first in ["set/data/train-00000-*", "loose/a.jsonl"] {
        files_read(&sandbox, &format!("hf://datasets/team/{first}"));
    }
    sandbox.env.push(("TRANSFORMERS_OFFLINE", "ON".into()));
    sandbox.run_expecting_error(
        "data show team/set",
        &["train-00001-of-00002.jsonl is not in", "TRANSFORMERS_OFFLINE is set"],
    );
    sandbox.run_expecting_error("data show team/loose", &["b.jsonl is not in"]);
    // Another program would leave the cache without rlhf's listing of the repository.
    for name in ["set", "loose"] {
        std::fs::remove_dir_all(sandbox.path(&format!("home/.cache/huggingface/hub/datasets--team--{name}/.rlhf")))
            .unwrap();
    }
    sandbox.run_expecting_error("data show team/set", &["only 1 of the 2 shards"]);
    assert!(sandbox.run("data show team/loose").stderr.contains("may have files that are not in the cache"));
}

#[test]
fn a_hub_that_stops_answering_times_out() {
    let is_silent = Arc::new(AtomicBool::new(false));
    let flag = is_silent.clone();
    let (mut sandbox, _) = start_mock_hub(move |request| {
        let is_stuck = request.path.ends_with(&format!("/{}.jsonl", request.method));
        (is_stuck || flag.load(Ordering::Relaxed)).then(|| {
            std::thread::sleep(std::time::Duration::from_secs(3600));
            http_response(500, "", b"")
        })
    });
    publish(&sandbox, "set", "a.jsonl HEAD.jsonl GET.jsonl");
    sandbox.write("hub/set/README.md", "");
    sandbox.copy_model("llama", "hub/tiny");
    let show = "data show hf://datasets/team/set/a.jsonl --model team/tiny";
    let shown = sandbox.run(show).stdout;
    sandbox.env.extend([("HF_HUB_ETAG_TIMEOUT", "1".into()), ("HF_HUB_DOWNLOAD_TIMEOUT", "0.2".into())]);
    for method in ["HEAD", "GET"] {
        sandbox.run_expecting_error(
            &format!("data show hf://datasets/team/set/{method}.jsonl"),
            &["did not answer within"],
        );
    }
    is_silent.store(true, Ordering::Relaxed);
    sandbox.env.push(("HF_HUB_ETAG_TIMEOUT", "0.2".into()));
    let output = sandbox.run(show);
    assert_eq!(output.stdout, shown, "{}", output.stderr);
    assert!(output.stderr.contains("team/tiny is read from the cache"), "{}", output.stderr);
    sandbox.env.push(("HF_HUB_ETAG_TIMEOUT", "soon".into()));
    sandbox.run_expecting_error(show, &["HF_HUB_ETAG_TIMEOUT is `soon`"]);
}

#[test]
fn the_token_and_the_cache_are_found_as_huggingface_hub_finds_them() {
    for (variables, token, cache) in [
        ("", Some("stored"), "home/.cache/huggingface/hub"),
        ("HF_TOKEN=\tgiven\r\n HUGGING_FACE_HUB_TOKEN=older HF_HOME=~/hf", Some("given"), "home/hf/hub"),
        ("HUGGING_FACE_HUB_TOKEN=older HF_HUB_DISABLE_IMPLICIT_TOKEN=0 HF_HUB_CACHE=$HOME/a", Some("older"), "home/a"),
        ("HF_TOKEN=given HF_HUB_DISABLE_IMPLICIT_TOKEN=yes XDG_CACHE_HOME=~/x", None, "home/x/huggingface/hub"),
        ("HF_TOKEN_PATH=~/other HUGGINGFACE_HUB_CACHE=~/b", Some("other"), "home/b"),
        ("HF_TOKEN_PATH=~/absent HF_HUB_OFFLINE=0 TRANSFORMERS_OFFLINE=1", None, "home/.cache/huggingface/hub"),
    ] {
        let (mut sandbox, hub) = start_mock_hub(|_| None);
        publish(&sandbox, "set", "a.jsonl");
        sandbox.write("home/.cache/huggingface/token", "stored\n");
        sandbox.write("home/other", "other");
        for (name, value) in variables.split(' ').filter_map(|pair| pair.split_once('=')) {
            sandbox.env.push((name, value.into()));
        }
        assert_eq!(files_read(&sandbox, "team/set"), "a.jsonl");
        assert!(sandbox.path(cache).join("datasets--team--set/refs/main").exists(), "{variables}");
        for request in hub.requests() {
            assert_eq!(request.headers.lines().find_map(|line| line.strip_prefix("authorization: bearer ")), token);
        }
    }
}

#[test]
fn an_adapter_records_its_base_models_revision_as_peft_does() {
    let (sandbox, _) = start_mock_hub(|_| None);
    sandbox.copy_model("llama", "hub/tiny@v1");
    sandbox.train("run", &format!("{OFFLINE} model.path=team/tiny@v1 model.lora_rank=2 trainer.steps=1"));
    let config = read_json(&sandbox.path("run/adapter/adapter_config.json"));
    assert_eq!(config["base_model_name_or_path"], "team/tiny");
    assert_eq!(config["revision"], "v1");
    assert!(sandbox.run("data show inputs/clean.parquet --model run/adapter").stdout.contains("as the model sees it"));
}
