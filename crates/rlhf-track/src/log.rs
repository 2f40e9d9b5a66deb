//! An append-only JSON Lines log in which each line has a `step` field.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek, SeekFrom, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::{Map, Value};

use crate::console;

pub struct StepLog {
    file: File,
    path: PathBuf,
    /// The expected file size in bytes, used to detect truncation by another process.
    length: u64,
}

impl StepLog {
    /// Opens a log to continue at `first_step`. Lines from that step on, and any incomplete last line, are moved to
    /// `NAME.abandoned.jsonl`.
    pub fn open(path: &Path, first_step: usize) -> Result<Self> {
        let open = || {
            let file = File::options().create(true).read(true).append(true).open(path)?;
            let length = bytes_before_step(&file, first_step)?;
            if length < file.metadata()?.len() {
                save_abandoned_lines(&file, length, path)?;
            }
            file.set_len(length)?;
            anyhow::Ok(Self { file, path: path.into(), length })
        };
        open().with_context(|| format!("cannot write {}", path.display()))
    }

    pub fn log(&mut self, step: usize, fields: Map<String, Value>) -> Result<()> {
        let record: Map<String, Value> = [("step".to_owned(), step.into())].into_iter().chain(fields).collect();
        // The line is written with one call, so that a reader never sees half of it.
        let line = format!("{}\n", Value::Object(record));
        self.length += line.len() as u64;
        self.file.write_all(line.as_bytes()).with_context(|| format!("cannot write {}", self.path.display()))
    }

    /// Rewrites the log from the open file handle if its path was removed or now names another file.
    pub fn restore(&mut self) -> Result<()> {
        let name = self.path.display().to_string();
        let mut restore = || {
            let opened = self.file.metadata()?;
            if opened.len() < self.length {
                console::warn(format!("{name} was cut short by something else, so it lacks earlier steps"));
            }
            self.length = opened.len();
            if self.path.metadata().is_ok_and(|on_disk| (on_disk.dev(), on_disk.ino()) == (opened.dev(), opened.ino()))
            {
                return Ok(());
            }
            console::warn(format!("{name} was removed or replaced during the run, and is written again"));
            if let Some(parent) = self.path.parent() {
                std::fs::create_dir_all(parent)?;
            }
            self.file.rewind()?;
            io::copy(&mut self.file, &mut File::create(&self.path)?)?;
            self.file = File::options().read(true).append(true).open(&self.path)?;
            io::Result::Ok(())
        };
        restore().with_context(|| format!("cannot write {name}"))
    }

    pub fn sync(&self) -> Result<()> {
        self.file.sync_all().with_context(|| format!("cannot write {}", self.path.display()))
    }

    /// Reads every complete line of a log, which may still be growing. A missing file has no lines.
    pub fn read(path: &Path) -> Result<impl Iterator<Item = Map<String, Value>> + use<>> {
        let mut file = None;
        if path.exists() {
            file = Some(File::open(path).with_context(|| format!("cannot read {}", path.display()))?);
        }
        let lines = file.into_iter().flat_map(|file| BufReader::new(file).split(b'\n').map_while(Result::ok));
        Ok(lines.filter_map(|line| serde_json::from_slice(&line).ok()))
    }
}

/// Returns the size of the complete lines that precede the first line of `first_step` or of a later step.
fn bytes_before_step(file: &File, first_step: usize) -> Result<u64> {
    let mut reader = BufReader::new(file);
    let mut line = Vec::new();
    let mut length = 0;
    while reader.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
        let step = serde_json::from_slice::<Value>(&line).ok().and_then(|record| record["step"].as_u64());
        if step.is_some_and(|step| step >= first_step as u64) {
            break;
        }
        length += line.len() as u64;
        line.clear();
    }
    Ok(length)
}

/// Appends the lines from byte `start` on to a file beside the log, such as `metrics.abandoned.jsonl`.
fn save_abandoned_lines(mut file: &File, start: u64, path: &Path) -> Result<()> {
    let mut abandoned = File::options().create(true).append(true).open(path.with_extension("abandoned.jsonl"))?;
    file.seek(SeekFrom::Start(start))?;
    for line in BufReader::new(file).split(b'\n') {
        abandoned.write_all(&[&line?[..], b"\n"].concat())?;
    }
    Ok(abandoned.sync_all()?)
}
