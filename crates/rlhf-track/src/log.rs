//! A file of JSON objects, one a line, each with the `step` that it belongs to.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::{Map, Value};

pub struct StepLog {
    file: File,
    path: PathBuf,
}

impl StepLog {
    /// Opens it to go on at `first_step`. What it holds from that step on, and any half-written line, is dropped.
    pub fn open(path: &Path, first_step: usize) -> Result<Self> {
        let open = || {
            let file = File::options().create(true).read(true).append(true).open(path)?;
            let (mut reader, mut line, mut kept) = (BufReader::new(&file), Vec::new(), 0);
            while reader.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
                let step = serde_json::from_slice::<Value>(&line).ok().and_then(|record| record["step"].as_u64());
                if step.is_some_and(|step| step >= first_step as u64) {
                    break;
                }
                kept += std::mem::take(&mut line).len() as u64;
            }
            file.set_len(kept)?;
            anyhow::Ok(Self { file, path: path.into() })
        };
        open().with_context(|| format!("cannot write {}", path.display()))
    }

    pub fn log(&mut self, step: usize, fields: Map<String, Value>) -> Result<()> {
        let record: Map<String, Value> = [("step".to_owned(), step.into())].into_iter().chain(fields).collect();
        // One write, so that a reader never meets half a line.
        let line = format!("{}\n", Value::Object(record));
        self.file.write_all(line.as_bytes()).with_context(|| format!("cannot write {}", self.path.display()))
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
