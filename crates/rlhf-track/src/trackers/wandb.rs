//! Writes Weights & Biases' run file, which holds protobuf records in LevelDB's log format. The `wandb` command uploads
//! it.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use crc::{CRC_32_ISO_HDLC, Crc};
use prost::Message;
use serde_json::{Map, Value, json};

use super::{RunInfo, RunOutcome, Sink, find_entry, require_present, since_1970, upload};

const HEADER: &[u8] = b":W&B\xe1\xbe\x00";
const BLOCK_BYTES: usize = 32 << 10;
/// A chunk's header holds a checksum, a length and a type.
const CHUNK_HEADER_BYTES: usize = 7;

pub struct Wandb {
    file: BufWriter<File>,
    written: usize,
    path: PathBuf,
    folder: PathBuf,
    /// The latest value of each metric.
    summary: Map<String, Value>,
    /// The total seconds spent in steps.
    runtime: f64,
    is_syncing: bool,
}

impl Wandb {
    pub fn open(run: &RunInfo) -> Result<Self> {
        let parent = run.folder.join("wandb");
        let now = since_1970();
        let failure = || format!("cannot write in {}", parent.display());
        let name = run_folder_name(&parent).with_context(failure)?;
        let run_id = name.rsplit('-').next().unwrap_or_default().to_owned();
        let folder = parent.join(&name);
        std::fs::create_dir_all(folder.join("files")).with_context(failure)?;
        let path = folder.join(format!("run-{run_id}.wandb"));
        // `wandb sync` skips a run that has this marker, which would lose the steps after a resume.
        let _ = std::fs::remove_file(path.with_added_extension("synced"));
        let mut file = BufWriter::new(File::create(&path).with_context(failure)?);
        file.write_all(HEADER)?;
        let mut wandb =
            Self { file, written: HEADER.len(), path, folder, summary: Map::new(), runtime: 0.0, is_syncing: false };

        let variable = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
        let folder_name = run.folder.file_name().unwrap_or_default();
        // As in `wandb.init`, explicit settings override the environment.
        let run = RunRecord {
            run_id,
            entity: variable("WANDB_ENTITY").unwrap_or_default(),
            project: run.project.clone().or(variable("WANDB_PROJECT")).unwrap_or("rlhf".into()),
            config: Some(items(&run.settings)),
            display_name: run
                .name
                .clone()
                .or(variable("WANDB_NAME"))
                .unwrap_or_else(|| folder_name.to_string_lossy().into()),
            start_time: Some(Number { value: now.as_secs() as i64 }),
        };
        wandb.write(WandbRecord { run: Some(run), ..WandbRecord::default() })?;
        wandb.flush()?;
        wandb.is_syncing = upload::to_wandb(&wandb.folder);
        Ok(wandb)
    }

    /// Writes a record, split into chunks so that none crosses a block boundary.
    fn write(&mut self, record: WandbRecord) -> Result<()> {
        const CRC: Crc<u32> = Crc::<u32>::new(&CRC_32_ISO_HDLC);
        let data = record.encode_to_vec();
        let mut rest = &data[..];
        let mut is_first = true;
        while !rest.is_empty() {
            let room = BLOCK_BYTES - self.written % BLOCK_BYTES;
            let bytes = if room < CHUNK_HEADER_BYTES {
                vec![0; room]
            } else {
                let chunk;
                (chunk, rest) = rest.split_at(rest.len().min(room - CHUNK_HEADER_BYTES));
                // LevelDB calls these chunk types FULL, FIRST, MIDDLE and LAST.
                let kind: u8 = match (is_first, rest.is_empty()) {
                    (true, true) => 1,
                    (true, false) => 2,
                    (false, false) => 3,
                    (false, true) => 4,
                };
                is_first = false;
                let typed = [&[kind], chunk].concat();
                [&CRC.checksum(&typed).to_le_bytes()[..], &(chunk.len() as u16).to_le_bytes(), &typed].concat()
            };
            self.file.write_all(&bytes)?;
            self.written += bytes.len();
        }
        Ok(())
    }
}

impl Sink for Wandb {
    fn add(&mut self, record: &crate::StepRecord) -> Result<()> {
        self.runtime += record.metrics.get("timing_s/step").unwrap_or(0.0);
        let mut row = record.metrics.to_json();
        let own = [
            ("_step", json!(record.step)),
            ("_runtime", json!(self.runtime)),
            ("_timestamp", json!(since_1970().as_secs_f64())),
        ];
        row.extend(own.map(|(key, value)| (key.to_owned(), value)));
        let history = Items { step: Some(Number { value: record.step as i64 }), ..items(&row) };
        self.summary.extend(row);
        self.write(WandbRecord { history: Some(history), ..WandbRecord::default() })
    }

    fn flush(&mut self) -> Result<()> {
        self.file.flush()?;
        require_present(&self.path)
    }

    fn finish(&mut self, outcome: RunOutcome) -> Result<()> {
        self.write(WandbRecord { summary: Some(items(&self.summary)), ..WandbRecord::default() })?;
        let code = match outcome {
            RunOutcome::Finished => 0,
            RunOutcome::Failed => 1,
            // W&B's own client uses this exit code for an interrupt.
            RunOutcome::Stopped => 255,
        };
        self.write(WandbRecord { exit: Some(Exit { code, runtime: self.runtime as i32 }), ..WandbRecord::default() })?;
        self.flush()?;
        upload::say_how_to_sync(&self.folder, self.is_syncing);
        Ok(())
    }
}

fn items(fields: &Map<String, Value>) -> Items {
    let item = |(key, value): (&String, &Value)| Item { key: key.clone(), value_json: value.to_string() };
    Items { items: fields.iter().map(item).collect(), step: None }
}

/// Returns the name of the run's existing folder under `parent`, or a new name that ends in a random run id.
fn run_folder_name(parent: &Path) -> Result<String> {
    if let Some(name) = find_entry(parent, "offline-run-")? {
        return Ok(name);
    }
    let date = chrono::Local::now().format("%Y%m%d_%H%M%S");
    let id = RandomState::new().hash_one(since_1970()) as u32;
    Ok(format!("offline-run-{date}-{id:08x}"))
}

/// A top-level record of the run file. Exactly one field is set.
#[derive(Message)]
struct WandbRecord {
    #[prost(message, optional, tag = "2")]
    history: Option<Items>,
    #[prost(message, optional, tag = "3")]
    summary: Option<Items>,
    #[prost(message, optional, tag = "17")]
    run: Option<RunRecord>,
    #[prost(message, optional, tag = "18")]
    exit: Option<Exit>,
}

#[derive(Message)]
struct RunRecord {
    #[prost(string, tag = "1")]
    run_id: String,
    #[prost(string, tag = "2")]
    entity: String,
    #[prost(string, tag = "3")]
    project: String,
    #[prost(message, optional, tag = "4")]
    config: Option<Items>,
    #[prost(string, tag = "8")]
    display_name: String,
    #[prost(message, optional, tag = "17")]
    start_time: Option<Number>,
}

/// A config, a summary or a history row. Only a history row has a step.
#[derive(Message)]
struct Items {
    #[prost(message, repeated, tag = "1")]
    items: Vec<Item>,
    #[prost(message, optional, tag = "2")]
    step: Option<Number>,
}

#[derive(Message)]
struct Item {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(string, tag = "16")]
    value_json: String,
}

/// A wrapper for a step number or a timestamp in seconds.
#[derive(Message)]
struct Number {
    #[prost(int64, tag = "1")]
    value: i64,
}

#[derive(Message)]
struct Exit {
    #[prost(int32, tag = "1")]
    code: i32,
    #[prost(int32, tag = "2")]
    runtime: i32,
}
