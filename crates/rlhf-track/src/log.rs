//! A file of JSON objects, one a line, each with the `step` that it belongs to.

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
    /// In bytes, if nothing else has changed it.
    length: u64,
}

impl StepLog {
    /// Opens it to go on at `first_step`. What it holds from that step on, and any half-written line, is dropped.
    pub fn open(path: &Path, first_step: usize) -> Result<Self> {
        let open = || {
            let file = File::options().create(true).read(true).append(true).open(path)?;
            let mut reader = BufReader::new(&file);
            let mut line = Vec::new();
            let mut kept = 0;
            while reader.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
                let step = serde_json::from_slice::<Value>(&line).ok().and_then(|record| record["step"].as_u64());
                if step.is_some_and(|step| step >= first_step as u64) {
                    break;
                }
                kept += std::mem::take(&mut line).len() as u64;
            }
            if kept < file.metadata()?.len() {
                keep_the_rest(&file, kept, path)?;
            }
            file.set_len(kept)?;
            anyhow::Ok(Self { file, path: path.into(), length: kept })
        };
        open().with_context(|| format!("cannot write {}", path.display()))
    }

    pub fn log(&mut self, step: usize, fields: Map<String, Value>) -> Result<()> {
        let record: Map<String, Value> = [("step".to_owned(), step.into())].into_iter().chain(fields).collect();
        // One write, so that a reader never meets half a line.
        let line = format!("{}\n", Value::Object(record));
        self.length += line.len() as u64;
        self.file.write_all(line.as_bytes()).with_context(|| format!("cannot write {}", self.path.display()))
    }

    /// Writes it again, from the file that is still open, if its path has been removed or leads to another.
    pub fn restore(&mut self) -> Result<()> {
        let name = self.path.display().to_string();
        let mut restore = || {
            let held = self.file.metadata()?;
            if held.len() < std::mem::replace(&mut self.length, held.len()) {
                console::warn(format!("{name} was cut short by something else, so it lacks earlier steps"));
            }
            if self.path.metadata().is_ok_and(|named| (named.dev(), named.ino()) == (held.dev(), held.ino())) {
                return Ok(());
            }
            console::warn(format!("{name} was removed or replaced during the run, and is written again"));
            self.path.parent().map(std::fs::create_dir_all).transpose()?;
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

    /// Every whole line of a log, which may still be growing. None if there is no such file.
    pub fn read(path: &Path) -> Result<impl Iterator<Item = Map<String, Value>> + use<>> {
        let file = path
            .exists()
            .then(|| File::open(path))
            .transpose()
            .with_context(|| format!("cannot read {}", path.display()))?;
        let lines = file.into_iter().flat_map(|file| BufReader::new(file).split(b'\n').map_while(Result::ok));
        Ok(lines.filter_map(|line| serde_json::from_slice(&line).ok()))
    }
}

/// Adds the lines of steps that will be taken again to a file beside the log, as `metrics.abandoned.jsonl`.
fn keep_the_rest(mut file: &File, start: u64, path: &Path) -> Result<()> {
    let mut abandoned = File::options().create(true).append(true).open(path.with_extension("abandoned.jsonl"))?;
    file.seek(SeekFrom::Start(start))?;
    for line in BufReader::new(file).split(b'\n') {
        abandoned.write_all(&[&line?[..], b"\n"].concat())?;
    }
    Ok(abandoned.sync_all()?)
}
