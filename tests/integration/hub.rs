//! Tests of loading models and datasets by name, from a mock of the Hugging Face Hub.

mod cache;
mod folders;
mod splits;

use serde_json::json;

use crate::common::{Sandbox, repository};
use crate::mock_server::{HttpRequest, MockServer, http_response};
use crate::{OFFLINE, prompts_and_ground_truths};

const TOKEN: &str = "hf_never_to_be_seen";
const COMMIT: &str = "0123456789012345678901234567890123456789";

/// Returns the file that the mock hub serves at a URL's path.
fn hub_file(path: &str) -> Option<Vec<u8>> {
    let (name, file) = path.split_once("/resolve/")?;
    let file = file.split_once('/')?.1;
    let local = match (name, file) {
        ("/team/tiny", _) => format!("reference/models/llama/{file}"),
        ("/datasets/team/sums", "data/train-00000-of-00001.parquet") => "inputs/clean.parquet".into(),
        ("/datasets/team/sums", "data/test-00000-of-00001.parquet") => "inputs/ok/shards/part-00000.parquet".into(),
        ("/datasets/team/sums", "README.md") => return Some("# Sums".into()),
        ("/datasets/openai/gsm8k", _) => return Some(json!({"question": file, "answer": "#### 1"}).to_string().into()),
        _ => return None,
    };
    std::fs::read(repository("tests/data").join(local)).ok()
}

fn mock_hub_response(request: &HttpRequest) -> Vec<u8> {
    let path = request.path.split('?').next().unwrap();
    let commit_header = format!("x-repo-commit: {COMMIT}\r\n");
    let listing = |names: [&str; 3]| {
        let entries = names.map(|name| json!({"type": "file", "path": name, "size": 1, "oid": COMMIT}));
        http_response(200, "", json!(entries).to_string().as_bytes())
    };
    match hub_file(path) {
        Some(bytes) => {
            let mut response =
                http_response(200, &format!("{commit_header}etag: \"{}\"\r\n", rlhf_data::sha256(&bytes)), &bytes);
            if request.method == "HEAD" {
                response.truncate(response.len() - bytes.len());
            }
            response
        }
        None if path.starts_with("/api/datasets/team/sums/tree") => {
            listing(["README.md", "data/train-00000-of-00001.parquet", "data/test-00000-of-00001.parquet"])
        }
        None if path.starts_with("/api/datasets/openai/gsm8k/tree") => {
            listing(["main/train-00000.jsonl", "main/test-00000.jsonl", "socratic/train-00000.jsonl"])
        }
        None if path.contains("/team/tiny/") => {
            http_response(404, &format!("{commit_header}x-error-code: EntryNotFound\r\n"), b"")
        }
        None if path.contains("/team/gated/") => http_response(401, "x-error-code: GatedRepo\r\n", b""),
        None => http_response(401, "x-error-code: RepoNotFound\r\n", b""),
    }
}

fn sandbox_with(hub: &MockServer) -> Sandbox {
    let mut sandbox = Sandbox::new();
    sandbox.env = vec![
        ("HF_HUB_CACHE", sandbox.path("cache").display().to_string()),
        ("HF_ENDPOINT", hub.url.clone()),
        ("HF_TOKEN", TOKEN.into()),
        ("HF_HUB_OFFLINE", "0".into()),
        ("NO_PROXY", "127.0.0.1".into()),
    ];
    sandbox
}

#[test]
fn a_dataset_is_read_by_name_and_then_from_the_cache() {
    let mut sandbox = sandbox_with(&MockServer::start(|request, _| mock_hub_response(request)));
    let clean = sandbox.data_show_json("inputs/clean.parquet");
    assert_eq!(sandbox.data_show_json("team/sums"), clean);
    assert_eq!(
        prompts_and_ground_truths(&sandbox.data_show_json("team/sums:test")),
        prompts_and_ground_truths(&sandbox.data_show_json("inputs/ok/shards/part-00000.parquet"))
    );
    sandbox.run_expecting_error("data show team/sums:extra", &["team/sums", "`extra`"]);
    sandbox.run_expecting_error("data show team/absent", &["team/absent", "does not know"]);
    sandbox.run("data gsm8k --out gsm8k");
    assert_eq!(sandbox.data_show_json("gsm8k/train.parquet")[0]["extra_info"]["question"], "main/train-00000.jsonl");
    sandbox.env.push(("HF_HUB_OFFLINE", "1".into()));
    assert_eq!(sandbox.data_show_json("team/sums"), clean);
}

#[test]
fn a_gated_model_and_an_unknown_one_give_different_errors() {
    let sandbox = sandbox_with(&MockServer::start(|request, _| mock_hub_response(request)));
    for (name, fragment) in [("gated", "is gated"), ("absent", "does not know such a model")] {
        assert!(
            !sandbox
                .run_expecting_error(&format!("train {OFFLINE} model.path=team/{name}"), &[fragment])
                .contains(TOKEN)
        );
    }
}

#[test]
fn a_broken_download_is_retried_and_never_cached_as_complete() {
    // All three attempts of the first command fail, and so does the first attempt of the second.
    let hub = MockServer::start(|request, earlier_requests| {
        let mut response = mock_hub_response(request);
        match earlier_requests {
            _ if request.method != "GET" || !request.path.ends_with("model.safetensors") => {}
            0 | 3 => response.truncate(response.len() / 2),
            1 | 2 => *response.last_mut().unwrap() ^= 1,
            _ => {}
        }
        response
    });
    let sandbox = sandbox_with(&hub);
    let train = format!("train --out run {OFFLINE} model.path=team/tiny");
    sandbox.run_expecting_error(&train, &["cannot download model.safetensors of team/tiny"]);
    let output = sandbox.run(&train);
    sandbox.train("local", OFFLINE);
    assert!(sandbox.has_same_weights("run/model", "local/model"));

    assert!(hub.requests().iter().all(|request| request.headers.contains(TOKEN)));
    let files = ["config.yaml", "run.json", "checkpoints/step-000002/state.json"]
        .map(|file| sandbox.read(&format!("run/{file}")));
    assert!(![output.stdout, output.stderr, files.concat()].concat().contains(TOKEN));
}

#[test]
fn without_a_network_the_cache_is_used_or_the_error_says_what_to_do() {
    // This server closes every connection without an answer.
    let mut sandbox = sandbox_with(&MockServer::start(|_, _| Vec::new()));
    sandbox.copy_model("llama", &format!("cache/models--team--tiny/snapshots/{COMMIT}"));
    sandbox.write("cache/models--team--tiny/refs/main", COMMIT);
    for (offline, cause) in [("1", "HF_HUB_OFFLINE is set"), ("0", "cannot be reached")] {
        sandbox.env.push(("HF_HUB_OFFLINE", offline.into()));
        sandbox.run_expecting_error(
            "train --plugin gae --plugin low_var_kl",
            &["SmolLM2-135M-Instruct", cause, "model.path=FOLDER"],
        );
        assert_eq!(sandbox.train(offline, &format!("{OFFLINE} model.path=team/tiny")).len(), 2);
    }
}
