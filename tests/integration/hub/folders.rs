//! A stand-in for the hub that serves a sandbox's folders: `hub/NAME` is the repository `team/NAME`, and `hub/NAME@v1`
//! its revision `v1`.

use std::path::Path;

use serde_json::json;

use crate::common::Sandbox;
use crate::server::{Request, Server, reply};

const REVISIONS: [&str; 3] = ["main", "v1", "refs%2Fpr%2F7"];

/// `fault` may answer in its place.
pub fn start(fault: impl Fn(&Request) -> Option<Vec<u8>> + Send + Sync + 'static) -> (Sandbox, Server) {
    let mut sandbox = Sandbox::new();
    let root = sandbox.path("hub");
    let hub = Server::start(move |request, _| {
        fault(request).or_else(|| answer(&root, request)).unwrap_or_else(|| reply(404, "", b""))
    });
    sandbox.env = vec![
        ("HOME", sandbox.path("home").display().to_string()),
        ("HF_ENDPOINT", hub.url.clone()),
        ("NO_PROXY", "127.0.0.1".into()),
    ];
    let unset = "HF_HOME HF_HUB_CACHE HUGGINGFACE_HUB_CACHE XDG_CACHE_HOME HF_TOKEN HUGGING_FACE_HUB_TOKEN \
                 HF_TOKEN_PATH HF_HUB_OFFLINE TRANSFORMERS_OFFLINE HF_HUB_DISABLE_IMPLICIT_TOKEN";
    sandbox.env.extend(unset.split(' ').map(|name| (name, String::new())));
    (sandbox, hub)
}

/// Each file has one row, whose prompt is its path.
pub fn publish(sandbox: &Sandbox, name: &str, paths: &str) {
    for path in paths.split(' ') {
        let row = if path.ends_with(".csv") { format!("prompt\n{path}") } else { json!({"prompt": path}).to_string() };
        sandbox.write(&format!("hub/{name}/{path}"), row + "\n");
    }
}

pub fn files_read(sandbox: &Sandbox, name: &str) -> String {
    let rows = sandbox.shown(name);
    rows.iter().map(|row| row["prompt"][0]["content"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
}

fn paths(folder: &Path, start: &str) -> Vec<String> {
    let within = |entry: std::fs::DirEntry| {
        let path = format!("{start}{}", entry.file_name().display());
        if entry.path().is_dir() { paths(&entry.path(), &format!("{path}/")) } else { vec![path] }
    };
    folder.read_dir().into_iter().flatten().flatten().flat_map(within).collect()
}

fn answer(root: &Path, request: &Request) -> Option<Vec<u8>> {
    let mut parts = request.path.split('?').next()?.split_once("/team/")?.1.splitn(4, '/');
    let name = parts.next()?;
    let action = parts.next()?;
    let wanted = parts.next()?;
    let path = parts.next().unwrap_or_default();
    let with_commit = |revision: &'static str| {
        let folder = root.join(format!("{name}@{revision}").replace("@main", ""));
        let commit = rlhf_data::sha256(format!("{revision}{:?}", paths(&folder, "")))[..40].to_owned();
        (folder.exists() && [revision, &commit].contains(&wanted)).then_some((folder, commit))
    };
    let (folder, commit) = REVISIONS.into_iter().find_map(with_commit)?;
    if action == "tree" {
        let entry = |path: &String| json!({"type": "file", "path": path, "size": 1, "oid": commit});
        let entries: Vec<_> = paths(&folder, "").iter().filter(|file| file.starts_with(path)).map(entry).collect();
        return (!entries.is_empty()).then(|| reply(200, "", json!(entries).to_string().as_bytes()));
    }
    let bytes = std::fs::read(folder.join(path)).ok();
    let about = format!("x-repo-commit: {commit}\r\n");
    let Some(bytes) = bytes else { return Some(reply(404, &about, b"")) };
    let etag = rlhf_data::sha256(&bytes);
    let status = if request.headers.contains(&etag) { 304 } else { 200 };
    let whole = reply(status, &format!("{about}etag: \"{etag}\"\r\n"), &bytes);
    Some(whole[..whole.len() - if request.method == "HEAD" { bytes.len() } else { 0 }].into())
}
