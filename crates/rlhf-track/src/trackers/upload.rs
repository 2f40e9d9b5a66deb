//! Starts the vendors' own commands to upload a run. They run in the background and may outlive rlhf.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::Result;

use crate::console;

/// Starts a live sync if the `wandb` command is installed and the user is logged in. Returns whether it started.
pub fn to_wandb(folder: &Path) -> bool {
    let is_offline = std::env::var("WANDB_MODE").is_ok_and(|mode| ["offline", "dryrun"].contains(&&*mode));
    let netrc = std::env::var_os("NETRC").map(Into::into).or(std::env::home_dir().map(|home| home.join(".netrc")));
    let has_logged_in =
        || netrc.and_then(|path| std::fs::read_to_string(path).ok()).is_some_and(|text| text.contains("wandb"));
    let can_sync = !is_offline && (is_set("WANDB_API_KEY") || has_logged_in());
    let mut sync = Command::new("wandb");
    // The run file already has the resolved project and name, which these variables would override.
    sync.args(["beta", "sync", "--live"]).arg(folder).env_remove("WANDB_PROJECT").env_remove("WANDB_NAME");
    let is_syncing = can_sync && launch(&mut sync, folder).is_ok();
    say_how_to_sync(folder, is_syncing);
    is_syncing
}

pub fn say_how_to_sync(folder: &Path, is_syncing: bool) {
    let state = if is_syncing { "being synced. If that fails, upload" } else { "offline. Upload" };
    console::note(format!("W&B: the run is {state} it with: wandb sync {}", folder.display()));
}

pub fn to_swanlab(folder: &Path, project: &str) {
    let mut convert = Command::new("swanlab");
    convert.args(["convert", "-t", "tensorboard", "--project", project, "--tb-log-dir"]).arg(folder);
    if is_set("SWANLAB_API_KEY") && launch(&mut convert, folder).is_ok() {
        console::note(format!(
            "SwanLab: the run is being converted; see {}",
            folder.with_added_extension("log").display()
        ));
    } else {
        let words: Vec<_> = convert.get_args().map(|word| word.to_string_lossy()).collect();
        console::note(format!("SwanLab: to upload the run: swanlab {}", words.join(" ")));
    }
}

fn is_set(variable: &str) -> bool {
    std::env::var_os(variable).is_some_and(|value| !value.is_empty())
}

/// Spawns `command` with its output in `FOLDER.log`. It gets its own process group, so that it can finish uploading
/// after a Ctrl-C.
fn launch(command: &mut Command, folder: &Path) -> Result<()> {
    let path = folder.with_added_extension("log");
    let log = File::create(&path)?;
    let spawned = command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).process_group(0).spawn();
    let mut child = spawned.inspect_err(|_| drop(std::fs::remove_file(&path)))?;
    let program = command.get_program().display().to_string();
    std::thread::spawn(move || {
        if child.wait().is_ok_and(|status| !status.success()) {
            console::warn(format!("{program} failed, and training continues without it; see {}", path.display()));
        }
    });
    Ok(())
}
