//! `report.html`: one file with no script and nothing to fetch. All text reaches it through the template's escaping.

mod chart;
mod page;
mod run;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use self::run::Run;
use crate::sink::{Outcome, Sink};
use crate::{METRICS, Record};

pub const FILE: &str = "report.html";

/// Runs that are drawn as one: their mean, with a band from the lowest to the highest.
pub struct Group {
    pub label: String,
    pub folders: Vec<PathBuf>,
}

/// Overlays the groups.
pub fn write(title: &str, groups: &[Group], out: &Path) -> Result<()> {
    let read = |folder: &PathBuf| {
        ensure!(folder.join(METRICS).is_file(), "{} has no {METRICS}, so it is not a run's folder", folder.display());
        let mut run = Run::new(folder);
        Record::read(folder)?.for_each(|record| run.add(&record));
        ensure!(!run.series.is_empty(), "{} holds no step that can be read", folder.join(METRICS).display());
        Ok(run)
    };
    let runs =
        groups.iter().map(|group| group.folders.iter().map(read).collect()).collect::<Result<Vec<Vec<Run>>>>()?;
    let labelled: Vec<(&str, &[Run])> =
        groups.iter().zip(&runs).map(|(group, runs)| (&*group.label, &runs[..])).collect();
    save(out, &page::render(title, "", &labelled)?)
}

fn save(path: &Path, html: &str) -> Result<()> {
    let partial = path.with_added_extension("partial");
    let write = || {
        path.parent().map(std::fs::create_dir_all).transpose()?;
        std::fs::write(&partial, html).and_then(|()| std::fs::rename(&partial, path))
    };
    write()
        .inspect_err(|_| drop(std::fs::remove_file(&partial)))
        .with_context(|| format!("cannot write {}", path.display()))
}

/// A running run's own report.
pub(crate) struct LiveReport {
    run: Run,
    folder: PathBuf,
    is_stale: bool,
    next_write: Instant,
}

impl LiveReport {
    pub fn new(folder: &Path) -> Self {
        Self { run: Run::new(folder), folder: folder.into(), is_stale: true, next_write: Instant::now() }
    }

    fn write(&mut self, state: &str) -> Result<()> {
        let started = Instant::now();
        let name = self.folder.file_name().unwrap_or_default().to_string_lossy();
        save(&self.folder.join(FILE), &page::render(&name, state, &[(&name, std::slice::from_ref(&self.run))])?)?;
        // However long the run, writing takes no more than a hundredth of one core.
        (self.is_stale, self.next_write) =
            (false, Instant::now() + (100 * started.elapsed()).max(Duration::from_secs(1)));
        Ok(())
    }
}

impl Sink for LiveReport {
    fn add(&mut self, record: &Record) -> Result<()> {
        self.run.add(record);
        self.is_stale = true;
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        if self.is_stale && Instant::now() >= self.next_write { self.write("running") } else { Ok(()) }
    }

    fn finish(&mut self, outcome: Outcome) -> Result<()> {
        self.write(match outcome {
            Outcome::Finished => "finished",
            Outcome::Stopped => "stopped",
            Outcome::Failed => "failed",
        })
    }
}
