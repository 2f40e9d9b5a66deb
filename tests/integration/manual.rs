//! The manual is true: its commands run, its links lead somewhere, and its tables are the code's.

use std::path::PathBuf;
use std::process::Command;

use serde_json::json;

use crate::common::{Sandbox, repository, succeed};

const TINY: &str = "model.path=models/qwen3 data.batch_size=4 actor.mini_batch_size=4 data.max_prompt_length=256 \
    data.max_response_length=4 trainer.steps=1 data.val_max_samples=2";

fn pages() -> Vec<PathBuf> {
    let docs = repository("docs").read_dir().unwrap().map(|entry| entry.unwrap().path());
    docs.filter(|path| path.extension().unwrap() == "md")
        .chain(["README.md", "CONTRIBUTING.md"].map(repository))
        .collect()
}

/// The lines of a page's `sh` blocks, without comments.
fn commands(page: &str) -> Vec<String> {
    let blocks = page.split("```sh\n").skip(1).map(|block| block.split("```").next().unwrap().replace("\\\n", ""));
    let lines = blocks.flat_map(|block| {
        block.lines().map(|line| line.split(" #").next().unwrap().trim().to_owned()).collect::<Vec<_>>()
    });
    lines.filter(|line| !line.is_empty()).collect()
}

/// The same command, on a tiny model.
fn scaled_down(line: &str) -> String {
    let command = line.split_once("rlhf ").filter(|(before, _)| before.is_empty() || before.starts_with("mpirun"));
    match command.and_then(|(_, arguments)| arguments.split(' ').next()) {
        Some("eval") => line.into(),
        Some("train" | "rollout" | "ablate") if line.contains("examples/gsm8k") => {
            format!("{line} {TINY} data.train_files=train.parquet data.val_files=test.parquet")
        }
        Some("train" | "rollout" | "ablate") if line.contains("sentiment") => {
            format!("{line} {TINY} reward.model.path=classifiers/distilbert")
        }
        Some("train" | "rollout" | "ablate") if line.contains("data.train_files") || line.contains(".yaml") => {
            format!("{line} {TINY}")
        }
        Some("train" | "rollout" | "ablate") => {
            format!("{line} {TINY} data.train_files=builtin:arithmetic/train data.val_files=builtin:arithmetic/test")
        }
        _ => line.into(),
    }
}

/// Those that build or measure rlhf itself are CI's, or the benchmarks'.
#[test]
#[ignore = "needs MPI and Python"]
fn the_commands_run_at_a_tiny_size() {
    let binaries = PathBuf::from(env!("CARGO_BIN_EXE_rlhf")).with_file_name("");
    let mut count = 0;
    for page in pages() {
        let sandbox = Sandbox::new();
        let text = std::fs::read_to_string(&page).unwrap();
        std::os::unix::fs::symlink(repository("examples"), sandbox.path("examples")).unwrap();
        ["train.parquet", "test.parquet"]
            .iter()
            .for_each(|name| sandbox.write(name, std::fs::read(sandbox.path("inputs/clean.parquet")).unwrap()));
        sandbox.write_rows("prompts.jsonl", (0..40).map(|at| json!({"prompt": format!("Review number {at}")})));
        let is_run =
            |line: &String| ["rlhf ", "mpirun -n", "cd ", "cargo build"].iter().any(|start| line.starts_with(start));
        let lines: Vec<String> =
            commands(&text).iter().filter(|line| is_run(line)).map(|line| scaled_down(line)).collect();
        // A page may change its folder, so the models are named from the root.
        let script = lines.join("\n").replace("=models/", &format!("={}/", sandbox.path("models").display()));
        let mut shell = Command::new("bash");
        shell
            .current_dir(sandbox.path(""))
            .args(["-exc", &script])
            .envs(sandbox.env.clone())
            .env("RLHF_PYTHON", crate::common::tool("python"))
            .env_remove("CARGO_TARGET_DIR");
        succeed(
            shell
                .env("PATH", format!("{}:{}", binaries.display(), std::env::var("PATH").unwrap()))
                .envs(crate::common::OPEN_MPI_LEAVE),
        );
        count += lines.len();
    }
    assert!(count > 20, "{count}");
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    for page in pages() {
        let text = std::fs::read_to_string(&page).unwrap();
        for link in
            text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap()).filter(|link| !link.contains("://"))
        {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let slug = |line: &str| {
                line.trim_start_matches(['#', ' ']).to_lowercase().replace(['\'', '`', ','], "").replace(' ', "-")
            };
            let has_heading = || {
                std::fs::read_to_string(&target)
                    .unwrap()
                    .lines()
                    .any(|line| line.starts_with('#') && slug(line) == anchor)
            };
            assert!(target.exists() && (anchor.is_empty() || has_heading()), "{}: {link}", page.display());
        }
    }
}

#[test]
fn its_tables_are_what_the_commands_print() {
    let sandbox = Sandbox::new();
    let page = |name: &str| std::fs::read_to_string(repository(name)).unwrap();
    for (name, command) in [("docs/settings.md", "settings"), ("docs/from-verl.md", "settings --verl")] {
        assert!(page(name).ends_with(&sandbox.run(command).stdout), "end {name} with what `rlhf {command}` prints");
    }
    std::os::unix::fs::symlink(repository("examples"), sandbox.path("examples")).unwrap();
    let distributed = page("docs/distributed.md");
    let algorithms = page("docs/algorithms.md");
    for command in commands(&distributed).iter().filter_map(|line| line.strip_prefix("rlhf plan ")) {
        assert!(
            distributed.contains(&sandbox.run(&format!("plan {command}")).stdout),
            "docs/distributed.md lacks the output of {command}"
        );
    }
    for plugin in rlhf_host::Registry::search(&[]).unwrap().plugins() {
        assert!(
            [&algorithms, &distributed].iter().any(|page| page.contains(&format!("`{}`", plugin.name))),
            "no page has {}",
            plugin.name
        );
    }
}
