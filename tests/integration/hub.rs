//! Models and data sets by name, from a stand-in for the hub.

mod cache;
mod folders;
mod splits;

use serde_json::json;

use crate::common::{Sandbox, repository};
use crate::server::{Request, Server, reply};
use crate::{OFFLINE, essentials};

const TOKEN: &str = "hf_never_to_be_seen";
const COMMIT: &str = "0123456789012345678901234567890123456789";

fn contents(path: &str) -> Option<Vec<u8>> {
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

fn answer(request: &Request) -> Vec<u8> {
    let path = request.path.split('?').next().unwrap();
    let about = format!("x-repo-commit: {COMMIT}\r\n");
    let listing = |names: [&str; 3]| {
        let entries = names.map(|name| json!({"type": "file", "path": name, "size": 1, "oid": COMMIT}));
        reply(200, "", json!(entries).to_string().as_bytes())
    };
    match contents(path) {
        Some(bytes) => {
            let whole = reply(200, &format!("{about}etag: \"{}\"\r\n", rlhf_data::sha256(&bytes)), &bytes);
            whole[..whole.len() - if request.method == "HEAD" { bytes.len() } else { 0 }].into()
        }
        None if path.starts_with("/api/datasets/team/sums/tree") => {
            listing(["README.md", "data/train-00000-of-00001.parquet", "data/test-00000-of-00001.parquet"])
        }
        None if path.starts_with("/api/datasets/openai/gsm8k/tree") => {
            listing(["main/train-00000.jsonl", "main/test-00000.jsonl", "socratic/train-00000.jsonl"])
        }
        None if path.contains("/team/tiny/") => reply(404, &format!("{about}x-error-code: EntryNotFound\r\n"), b""),
        None if path.contains("/team/gated/") => reply(401, "x-error-code: GatedRepo\r\n", b""),
        None => reply(401, "x-error-code: RepoNotFound\r\n", b""),
    }
}

fn sandbox_with(hub: &Server) -> Sandbox {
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
fn a_data_set_is_read_by_name_and_then_from_the_cache() {
    let mut sandbox = sandbox_with(&Server::start(|request, _| answer(request)));
    let clean = sandbox.shown("inputs/clean.parquet");
    assert_eq!(sandbox.shown("team/sums"), clean);
    assert_eq!(
        essentials(&sandbox.shown("team/sums:test")),
        essentials(&sandbox.shown("inputs/ok/shards/part-00000.parquet"))
    );
    sandbox.refuse("data show team/sums:extra", &["team/sums", "`extra`"]);
    sandbox.refuse("data show team/absent", &["team/absent", "does not know"]);
    sandbox.run("data gsm8k --out gsm8k");
    assert_eq!(sandbox.shown("gsm8k/train.parquet")[0]["extra_info"]["question"], "main/train-00000.jsonl");
    sandbox.env.push(("HF_HUB_OFFLINE", "1".into()));
    assert_eq!(sandbox.shown("team/sums"), clean);
}

#[test]
fn a_gated_or_unknown_model_says_which_it_is() {
    let sandbox = sandbox_with(&Server::start(|request, _| answer(request)));
    for (name, words) in [("gated", "is gated"), ("absent", "does not know such a model")] {
        assert!(!sandbox.refuse(&format!("train {OFFLINE} model.path=team/{name}"), &[words]).contains(TOKEN));
    }
}

#[test]
fn a_broken_download_is_retried_and_never_cached_as_whole() {
    // The first command's three tries all fail, and so does the second's first.
    let hub = Server::start(|request, earlier| {
        let mut whole = answer(request);
        match earlier {
            _ if request.method != "GET" || !request.path.ends_with("model.safetensors") => {}
            0 | 3 => whole.truncate(whole.len() / 2),
            1 | 2 => *whole.last_mut().unwrap() ^= 1,
            _ => {}
        }
        whole
    });
    let sandbox = sandbox_with(&hub);
    let train = format!("train --out run {OFFLINE} model.path=team/tiny");
    sandbox.refuse(&train, &["cannot download model.safetensors of team/tiny"]);
    let output = sandbox.run(&train);
    sandbox.train("local", OFFLINE);
    assert!(sandbox.same_bits("run/model", "local/model"));

    assert!(hub.requests().iter().all(|request| request.headers.contains(TOKEN)));
    let files = ["config.yaml", "run.json", "checkpoints/step-000002/state.json"]
        .map(|file| sandbox.read(&format!("run/{file}")));
    assert!(![output.stdout, output.stderr, files.concat()].concat().contains(TOKEN));
}

#[test]
fn with_no_network_the_cache_serves_or_the_message_says_what_to_do() {
    // It hangs up on every caller.
    let mut sandbox = sandbox_with(&Server::start(|_, _| Vec::new()));
    sandbox.copy_model("llama", &format!("cache/models--team--tiny/snapshots/{COMMIT}"));
    sandbox.write("cache/models--team--tiny/refs/main", COMMIT);
    for (offline, cause) in [("1", "HF_HUB_OFFLINE is set"), ("0", "cannot be reached")] {
        sandbox.env.push(("HF_HUB_OFFLINE", offline.into()));
        sandbox
            .refuse("train --plugin gae --plugin low_var_kl", &["SmolLM2-135M-Instruct", cause, "model.path=FOLDER"]);
        assert_eq!(sandbox.train(offline, &format!("{OFFLINE} model.path=team/tiny")).len(), 2);
    }
}
