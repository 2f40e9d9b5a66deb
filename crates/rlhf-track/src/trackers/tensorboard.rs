//! Writes TensorBoard's event file: TFRecords of `Event` messages, with metrics as scalars and samples as text.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use crc::{CRC_32_ISCSI, Crc};
use prost::Message;

use super::{RunInfo, RunOutcome, Service, Sink, find_entry, require_present, since_1970, upload};
use crate::{Sample, StepRecord};

const FILE_PREFIX: &str = "events.out.tfevents.";
/// TensorFlow's data type code for strings.
const DT_STRING: i32 = 7;

pub struct TensorBoard {
    file: BufWriter<File>,
    path: PathBuf,
    folder: PathBuf,
    /// The SwanLab project, if the file is to be converted for SwanLab.
    swanlab: Option<String>,
}

impl TensorBoard {
    pub fn open(run: &RunInfo) -> Result<Self> {
        let folder = run.folder.join("tensorboard");
        let path = folder.join(format!("{FILE_PREFIX}{}.rlhf.{}", since_1970().as_secs(), std::process::id()));
        let create = || {
            // TensorBoard tracks its read offset in each file, so a rewritten file needs a new name.
            while let Some(earlier) = find_entry(&folder, FILE_PREFIX)? {
                std::fs::remove_file(folder.join(earlier))?;
            }
            anyhow::Ok(File::create(&path)?)
        };
        let file = BufWriter::new(create().with_context(|| format!("cannot write in {}", folder.display()))?);
        let swanlab = run.services.contains(&Service::SwanLab).then(|| run.project.clone().unwrap_or("rlhf".into()));
        let mut board = Self { file, path, folder, swanlab };
        board.write(Event { file_version: Some("brain.Event:2".into()), ..Event::default() })?;
        Ok(board)
    }

    /// Writes one TFRecord: the length and the data, each followed by its masked CRC.
    fn write(&mut self, event: Event) -> Result<()> {
        const CRC: Crc<u32> = Crc::<u32>::new(&CRC_32_ISCSI);
        let data = Event { wall_time: since_1970().as_secs_f64(), ..event }.encode_to_vec();
        for part in [&(data.len() as u64).to_le_bytes()[..], &data] {
            self.file.write_all(part)?;
            self.file.write_all(&CRC.checksum(part).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes())?;
        }
        Ok(())
    }
}

impl Sink for TensorBoard {
    fn add(&mut self, record: &StepRecord) -> Result<()> {
        let scalar =
            |(tag, value): (&str, f64)| Value { tag: tag.into(), simple_value: Some(value as f32), ..Value::default() };
        let mut values: Vec<Value> = record.metrics.iter().map(scalar).collect();
        for (tag, is_validation) in [("train/generations", false), ("val/generations", true)] {
            let samples = record.samples.iter().filter(|sample| (sample.kind == "validation") == is_validation);
            let text: String = samples.map(as_markdown).collect();
            if text.is_empty() {
                continue;
            }
            values.push(Value {
                tag: tag.into(),
                simple_value: None,
                tensor: Some(Tensor { dtype: DT_STRING, string_val: vec![text] }),
                metadata: Some(Metadata { plugin_data: Some(PluginData { plugin_name: "text".into() }) }),
            });
        }
        self.write(Event { step: record.step as i64, summary: Some(EventSummary { values }), ..Event::default() })
    }

    fn flush(&mut self) -> Result<()> {
        self.file.flush()?;
        require_present(&self.path)
    }

    fn finish(&mut self, outcome: RunOutcome) -> Result<()> {
        self.flush()?;
        // Each conversion creates a new SwanLab run, so only a finished run is converted.
        if let (Some(project), RunOutcome::Finished) = (&self.swanlab, outcome) {
            upload::to_swanlab(&self.folder, project);
        }
        Ok(())
    }
}

/// Formats a sample with its texts as indented code blocks, which TensorBoard shows verbatim.
fn as_markdown(Sample { kind, prompt, response, score, .. }: &Sample) -> String {
    let [prompt, response] = [prompt, response].map(|text| text.replace('\r', "\n").replace('\n', "\n    "));
    format!("**{kind}**, score {score:.3}\n\n    {prompt}\n\nanswered\n\n    {response}\n\n")
}

#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(int64, tag = "2")]
    step: i64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<EventSummary>,
}

#[derive(Message)]
struct EventSummary {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Value>,
}

#[derive(Message)]
struct Value {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
    #[prost(message, optional, tag = "8")]
    tensor: Option<Tensor>,
    #[prost(message, optional, tag = "9")]
    metadata: Option<Metadata>,
}

#[derive(Message)]
struct Tensor {
    #[prost(int32, tag = "1")]
    dtype: i32,
    #[prost(string, repeated, tag = "8")]
    string_val: Vec<String>,
}

#[derive(Message)]
struct Metadata {
    #[prost(message, optional, tag = "1")]
    plugin_data: Option<PluginData>,
}

#[derive(Message)]
struct PluginData {
    #[prost(string, tag = "1")]
    plugin_name: String,
}
