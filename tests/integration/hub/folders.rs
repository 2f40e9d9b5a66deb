//! A mock of the Hugging Face Hub that serves a sandbox's folders. `hub/NAME` is the repository `team/NAME`, and
//! `hub/NAME@v1` is its revision `v1`.

use std::path::Path;

use serde_json::json;

use crate::common::Sandbox;
use crate::mock_server::{HttpRequest, MockServer, http_response};

const REVISIONS: [&str; 3] = ["main", "v1", "refs%2Fpr%2F7"];

/// Starts the mock hub, and returns it with a sandbox that uses it. If `fault` returns a response for a request, that
/// is sent instead of the usual one.
pub fn start_mock_hub(
    fault: impl Fn(&HttpRequest) -> Option<Vec<u8>> + Send + Sync + 'static,
) -> (Sandbox, MockServer) {
    let mut sandbox = Sandbox::new();
    let root = sandbox.path("hub");
    let hub = MockServer::start(move |request, _| {
        fault(request).or_else(|| mock_hub_response(&root, request)).unwrap_or_else(|| http_response(404, "", b""))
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

/// Adds files to a repository of the mock hub. `paths` is separated by spaces. Each file has one row, whose prompt is
/// its path.
pub fn publish(sandbox: &Sandbox, name: &str, paths: &str) {
    for path in paths.split(' ') {
        let row = if path.ends_with(".csv") { format!("prompt\n{path}") } else { json!({"prompt": path}).to_string() };
        sandbox.write(&format!("hub/{name}/{path}"), row + "\n");
    }
}

/// Returns the paths of the published files that rlhf reads for a dataset's name, separated by spaces.
pub fn files_read(sandbox: &Sandbox, name: &str) -> String {
    let rows = sandbox.data_show_json(name);
    rows.iter().map(|row| row["prompt"][0]["content"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
}

fn list_files(folder: &Path, prefix: &str) -> Vec<String> {
    let mut files = Vec::new();
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        let path = format!("{prefix}{}", entry.file_name().display());
        if entry.path().is_dir() {
            files.extend(list_files(&entry.path(), &format!("{path}/")));
        } else {
            files.push(path);
        }
    }
    files
}

fn mock_hub_response(root: &Path, request: &HttpRequest) -> Option<Vec<u8>> {
    let mut parts = request.path.split('?').next()?.split_once("/team/")?.1.splitn(4, '/');
    let name = parts.next()?;
    let action = parts.next()?;
    let wanted = parts.next()?;
    let path = parts.next().unwrap_or_default();
    let with_commit = |revision: &'static str| {
        let folder = root.join(format!("{name}@{revision}").replace("@main", ""));
        let commit = rlhf_data::sha256(format!("{revision}{:?}", list_files(&folder, "")))[..40].to_owned();
        (folder.exists() && [revision, &commit].contains(&wanted)).then_some((folder, commit))
    };
    let (folder, commit) = REVISIONS.into_iter().find_map(with_commit)?;
    if action == "tree" {
        let entry = |path: &String| json!({"type": "file", "path": path, "size": 1, "oid": commit});
        let entries: Vec<_> = list_files(&folder, "").iter().filter(|file| file.starts_with(path)).map(entry).collect();
        return (!entries.is_empty()).then(|| http_response(200, "", json!(entries).to_string().as_bytes()));
    }
    let bytes = std::fs::read(folder.join(path)).ok();
    let commit_header = format!("x-repo-commit: {commit}\r\n");
    let Some(bytes) = bytes else { return Some(http_response(404, &commit_header, b"")) };
    let etag = rlhf_data::sha256(&bytes);
    let status = if request.headers.contains(&etag) { 304 } else { 200 };
    let mut response = http_response(status, &format!("{commit_header}etag: \"{etag}\"\r\n"), &bytes);
    if request.method == "HEAD" {
        response.truncate(response.len() - bytes.len());
    }
    Some(response)
}
