//! `rlhf report`: plots one or more runs on one page.

use std::path::{Path, PathBuf};

use anyhow::Result;
use rlhf_run::folder;
use rlhf_track::{console, report};

pub fn report(runs: &[PathBuf], out: &Path) -> Result<()> {
    folder::require_room_for_report(runs, out)?;
    let title = match runs {
        [run] => run.display().to_string(),
        _ => format!("{} runs", runs.len()),
    };
    let groups: Vec<_> = runs
        .iter()
        .map(|run| report::RunGroup { label: run.display().to_string(), folders: vec![run.clone()] })
        .collect();
    report::write(&title, &groups, out)?;
    console::result(format!("The report is in {}", out.display()));
    Ok(())
}
