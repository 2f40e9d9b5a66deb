//! Writes `report.html`, a self-contained page with no scripts and no external resources. The template escapes all
//! text.

mod chart;
mod page;
mod run;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use self::page::LabelledRuns;
use self::run::RunSummary;
use crate::sink::{RunOutcome, Sink};
use crate::{METRICS, StepRecord};

pub const FILE: &str = "report.html";

/// Runs that are plotted as one curve: their mean, with a band from the minimum to the maximum.
pub struct RunGroup {
    pub label: String,
    pub folders: Vec<PathBuf>,
}

/// Writes a report to `out` that overlays the groups' curves.
pub fn write(title: &str, groups: &[RunGroup], out: &Path) -> Result<()> {
    let mut summaries: Vec<Vec<RunSummary>> = Vec::new();
    for group in groups {
        summaries.push(group.folders.iter().map(|folder| read_run(folder)).collect::<Result<_>>()?);
    }
    let labelled: Vec<LabelledRuns> =
        groups.iter().zip(&summaries).map(|(group, runs)| LabelledRuns { label: &group.label, runs }).collect();
    save(out, &page::render(title, "", &labelled)?)
}

fn read_run(folder: &Path) -> Result<RunSummary> {
    ensure!(folder.join(METRICS).is_file(), "{} has no {METRICS}, so it is not a run's folder", folder.display());
    let mut run = RunSummary::new(folder);
    for record in StepRecord::read(folder)? {
        run.add(&record);
    }
    ensure!(!run.series.is_empty(), "{} holds no step that can be read", folder.join(METRICS).display());
    Ok(run)
}

/// Writes the page atomically, through a temporary file.
fn save(path: &Path, html: &str) -> Result<()> {
    let partial = path.with_added_extension("partial");
    let write = || {
        if let Some(parent) = path.parent() {
            std::fs::create_dir_all(parent)?;
        }
        std::fs::write(&partial, html).and_then(|()| std::fs::rename(&partial, path))
    };
    write()
        .inspect_err(|_| drop(std::fs::remove_file(&partial)))
        .with_context(|| format!("cannot write {}", path.display()))
}

/// Keeps the report of a run in progress up to date.
pub(crate) struct LiveReport {
    run: RunSummary,
    folder: PathBuf,
    is_stale: bool,
    next_write: Instant,
}

impl LiveReport {
    pub fn new(folder: &Path) -> Self {
        Self { run: RunSummary::new(folder), folder: folder.into(), is_stale: true, next_write: Instant::now() }
    }

    fn write(&mut self, state: &str) -> Result<()> {
        let started = Instant::now();
        let name = self.folder.file_name().unwrap_or_default().to_string_lossy();
        let group = LabelledRuns { label: &name, runs: std::slice::from_ref(&self.run) };
        save(&self.folder.join(FILE), &page::render(&name, state, &[group])?)?;
        self.is_stale = false;
        // Waiting 100 times as long as the write took keeps the report under 1% of a core, however long the run.
        self.next_write = Instant::now() + (100 * started.elapsed()).max(Duration::from_secs(1));
        Ok(())
    }
}

impl Sink for LiveReport {
    fn add(&mut self, record: &StepRecord) -> Result<()> {
        self.run.add(record);
        self.is_stale = true;
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        if self.is_stale && Instant::now() >= self.next_write { self.write("running") } else { Ok(()) }
    }

    fn finish(&mut self, outcome: RunOutcome) -> Result<()> {
        self.write(match outcome {
            RunOutcome::Finished => "finished",
            RunOutcome::Stopped => "stopped",
            RunOutcome::Failed => "failed",
        })
    }
}
