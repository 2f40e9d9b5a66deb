//! Checks the manual against the product: its commands run, its links resolve, and its tables match the binary's.
//!
//! The tests run the commands in `sh` blocks. A command that cannot run here belongs in a `bash` or `text` block.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::json;

use crate::common::{
    OPEN_MPI_CONTAINER_ENV, Output, Sandbox, number, path_with_rlhf, python_tool, repository, succeed,
};

const TUTORIAL: &str = "docs/tutorial.md";
/// The Hub model that the tutorial trains. Its test substitutes a tiny one.
const TUTORIAL_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// Settings that shrink any run to one step of a tiny model.
const TINY: &str = "model.path=models/qwen3 data.batch_size=4 actor.mini_batch_size=4 data.max_prompt_length=256 \
    data.max_response_length=4 trainer.steps=1 data.val_max_samples=2";

/// Only commands that start like this are run. The others install or benchmark rlhf, or are example scripts.
const RUNNABLE_PREFIXES: [&str; 4] = ["rlhf ", "mpirun -n", "cd ", "cargo build"];

fn pages() -> Vec<PathBuf> {
    let mut pages = vec![repository("README.md"), repository("CONTRIBUTING.md")];
    for entry in repository("docs").read_dir().unwrap() {
        let path = entry.unwrap().path();
        if path.extension().is_some_and(|extension| extension == "md") {
            pages.push(path);
        }
    }
    pages
}

fn read_page(name: impl AsRef<Path>) -> String {
    std::fs::read_to_string(repository("").join(name)).unwrap()
}

/// Returns the contents of a page's fenced code blocks in one language.
fn code_blocks<'a>(page: &'a str, language: &str) -> Vec<&'a str> {
    let fence = format!("```{language}\n");
    let after_fences = page.split(fence.as_str()).skip(1);
    after_fences.map(|rest| rest.split("```").next().unwrap()).collect()
}

/// Returns the commands in a page's `sh` blocks, with continued lines joined and trailing comments removed.
fn commands(page: &str) -> Vec<String> {
    let mut commands = Vec::new();
    for block in code_blocks(page, "sh") {
        for line in block.replace("\\\n", "").lines() {
            let command = line.split(" #").next().unwrap().trim();
            if !command.is_empty() {
                commands.push(command.to_owned());
            }
        }
    }
    commands
}

/// Returns `train` for `rlhf train …` or `mpirun … rlhf train …`, and `None` for a command that does not run rlhf.
fn subcommand(command: &str) -> Option<&str> {
    let (launcher, arguments) = command.split_once("rlhf ")?;
    if !launcher.is_empty() && !launcher.starts_with("mpirun") {
        return None;
    }
    arguments.split(' ').next()
}

/// Adds settings that make a command use a tiny model, and data that needs no download.
fn scaled_down(command: &str) -> String {
    if !matches!(subcommand(command), Some("train" | "rollout" | "ablate")) {
        return command.to_owned();
    }
    let inputs = if command.contains("examples/gsm8k") {
        "data.train_files=train.parquet data.val_files=test.parquet"
    } else if command.contains("sentiment") {
        "reward.model.path=classifiers/distilbert"
    } else if command.contains("data.train_files") || command.contains(".yaml") {
        ""
    } else {
        // The demo's data applies only when no model is named, and `TINY` names one.
        "data.train_files=builtin:arithmetic/train data.val_files=builtin:arithmetic/test"
    };
    format!("{command} {TINY} {inputs}")
}

/// Runs a shell script in the sandbox, with the binary under test first on the `PATH`.
fn run_script(sandbox: &Sandbox, script: &str) -> Output {
    let mut shell = Command::new("bash");
    shell.args(["-exc", script]);
    shell.current_dir(sandbox.path(""));
    shell.envs(sandbox.env.clone());
    shell.envs(OPEN_MPI_CONTAINER_ENV);
    shell.env("PATH", path_with_rlhf());
    shell.env("RLHF_PYTHON", python_tool("python"));
    // The plugin guide expects its library under `target/` in the plugin's own folder.
    shell.env_remove("CARGO_TARGET_DIR");
    succeed(&mut shell)
}

/// Creates a sandbox with the examples and the data files that the manual's commands name.
fn sandbox_with_inputs() -> Sandbox {
    let sandbox = Sandbox::new();
    std::os::unix::fs::symlink(repository("examples"), sandbox.path("examples")).unwrap();
    let rows = std::fs::read(sandbox.path("inputs/clean.parquet")).unwrap();
    sandbox.write("train.parquet", &rows);
    sandbox.write("test.parquet", &rows);
    sandbox.write_rows("prompts.jsonl", (0..40).map(|index| json!({"prompt": format!("Review number {index}")})));
    sandbox
}

#[test]
#[ignore = "needs MPI and Python"]
fn the_commands_run_at_a_tiny_size() {
    let mut command_count = 0;
    for page in pages() {
        // The tutorial's commands need the files that it has the reader write, so it has its own test.
        if page.ends_with(TUTORIAL) {
            continue;
        }
        let mut script = String::new();
        for command in commands(&read_page(&page)) {
            if RUNNABLE_PREFIXES.iter().any(|prefix| command.starts_with(prefix)) {
                script += &scaled_down(&command);
                script += "\n";
                command_count += 1;
            }
        }
        let sandbox = sandbox_with_inputs();
        // A page may change directory, so the models get absolute paths.
        let models = format!("={}/", sandbox.path("models").display());
        run_script(&sandbox, &script.replace("=models/", &models));
    }
    assert!(command_count > 20, "only {command_count} commands were found");
}

/// Follows the tutorial as a reader would. Only the model is replaced.
#[test]
#[ignore = "needs Python"]
fn the_tutorial_runs_on_a_tiny_model() {
    let sandbox = Sandbox::new();
    let tutorial = read_page(TUTORIAL).replace(TUTORIAL_MODEL, "models/qwen3");

    // A block that the reader saves as a file has the file's name as a comment on its first line.
    for language in ["python", "yaml"] {
        for block in code_blocks(&tutorial, language) {
            let first_line = block.lines().next().unwrap();
            if let Some(file_name) = first_line.strip_prefix("# ") {
                sandbox.write(file_name, block);
            }
        }
    }
    let output = run_script(&sandbox, &commands(&tutorial).join("\n"));

    let steps = sandbox.metrics("runs/cities");
    let last_step = steps.last().unwrap();
    for metric in ["val-core/test/acc/mean@1", "val-aux/test/score/mean@1"] {
        assert!(tutorial.contains(metric), "the tutorial no longer shows {metric}");
        assert!(number(last_step, metric).is_finite());
        assert!(output.stdout.contains(metric), "`rlhf eval` did not print {metric}");
    }
    assert!(sandbox.path("runs/cities/model/model.safetensors").exists());
    assert!(sandbox.path("runs/cities/report.html").exists());
}

/// Returns the anchor that GitHub gives a heading, for the punctuation that the manual's linked headings use.
fn anchor_of(heading: &str) -> String {
    let title = heading.trim_start_matches(['#', ' ']).to_lowercase();
    title.replace(['\'', '`', ',', ':'], "").replace(' ', "-")
}

fn has_anchor(page: &Path, anchor: &str) -> bool {
    read_page(page).lines().any(|line| line.starts_with('#') && anchor_of(line) == anchor)
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    for page in pages() {
        for after_label in read_page(&page).split("](").skip(1) {
            let link = after_label.split(')').next().unwrap();
            if link.contains("://") {
                continue;
            }
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            assert!(target.exists(), "{}: {link} names no file", page.display());
            if !anchor.is_empty() {
                assert!(has_anchor(&target, anchor), "{}: {link} names no heading", page.display());
            }
        }
    }
}

#[test]
fn the_index_lists_every_page() {
    let index = read_page("docs/README.md");
    for page in pages() {
        let name = page.file_name().unwrap().to_str().unwrap();
        if page.starts_with(repository("docs")) && name != "README.md" {
            assert!(index.contains(&format!("]({name})")), "docs/README.md does not link to {name}");
        }
    }
}

#[test]
fn the_settings_tables_match_what_the_binary_prints() {
    let sandbox = Sandbox::new();
    for (page, command) in [("docs/settings.md", "settings"), ("docs/from-verl.md", "settings --verl")] {
        let table = sandbox.run(command).stdout;
        assert!(read_page(page).ends_with(&table), "end {page} with what `rlhf {command}` prints");
    }
}

#[test]
fn the_example_plan_matches_what_the_binary_prints() {
    let sandbox = sandbox_with_inputs();
    let page = read_page("docs/distributed.md");
    for command in commands(&page) {
        if let Some(arguments) = command.strip_prefix("rlhf plan ") {
            let plan = sandbox.run(&format!("plan {arguments}")).stdout;
            assert!(page.contains(&plan), "docs/distributed.md lacks the output of `{command}`:\n{plan}");
        }
    }
}

#[test]
fn every_built_in_plugin_is_documented() {
    let text = ["algorithms", "curricula", "distributed"].map(|page| read_page(format!("docs/{page}.md"))).concat();
    for plugin in rlhf_host::Registry::search(&[]).unwrap().plugins() {
        assert!(text.contains(&format!("`{}`", plugin.name)), "no page mentions the plugin {}", plugin.name);
    }
}
