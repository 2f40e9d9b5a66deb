//! Writes trajectories as Parquet: verl's columns, the responses, and metadata on how they were sampled.

use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use arrow_array::builder::{ListBuilder, StringBuilder, StructBuilder};
use arrow_array::types::{Float32Type, Int64Type};
use arrow_array::{ArrayRef, Float64Array, ListArray, RecordBatch, StringArray, StructArray};
use arrow_schema::{DataType, Field};
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;
use serde_json::Value;

use crate::Row;
use crate::record::{EARLIER_SEQUENCES, POLICY_TURNS, PROMPT_JSON, TRUTH_JSON};
pub use crate::row::origin::Provenance;

/// The key of the [`Provenance`] in the schema's metadata.
const METADATA_KEY: &str = "rlhf";
/// Version 3 added the policy's turns, without whose grammars and scores an older rlhf would train wrongly.
const VERSION: u64 = 3;

impl Provenance {
    /// Reads the provenance from a Parquet schema's metadata. Returns `None` for a file that rlhf did not write.
    pub(crate) fn read<'a>(metadata: impl IntoIterator<Item = (&'a String, &'a String)>) -> Result<Option<Self>> {
        let Some((_, json)) = metadata.into_iter().find(|(key, _)| *key == METADATA_KEY) else { return Ok(None) };
        let damaged = "its sampling metadata is damaged";
        let record: Value = serde_json::from_str(json).context(damaged)?;
        let version = &record["version"];
        ensure!(
            version.as_u64().is_some_and(|version| (1..=VERSION).contains(&version)),
            "its format version is {version}, and this rlhf reads up to {VERSION}; upgrade rlhf"
        );
        serde_json::from_value(record).context(damaged)
    }
}

/// Writes to a temporary file, and renames it into place only when it is complete.
pub struct TrajectoryWriter {
    writer: ArrowWriter<File>,
    partial: PartialFile,
    path: PathBuf,
}

/// A temporary file that is removed when this is dropped.
struct PartialFile(PathBuf);

impl Drop for PartialFile {
    fn drop(&mut self) {
        // A finished file has been renamed, so failing to remove it is expected.
        let _ = std::fs::remove_file(&self.0);
    }
}

impl TrajectoryWriter {
    pub fn create(path: &Path, provenance: &Provenance) -> Result<Self> {
        let create = || {
            let mut record = serde_json::to_value(provenance)?;
            record["version"] = VERSION.into();
            let metadata = HashMap::from([(METADATA_KEY.to_owned(), record.to_string())]);
            let schema = (*record_batch(&[])?.schema()).clone().with_metadata(metadata);
            if let Some(parent) = path.parent() {
                std::fs::create_dir_all(parent)?;
            }
            let partial = PartialFile(path.with_added_extension(format!("{}.partial", std::process::id())));
            let writer = ArrowWriter::try_new(File::create(&partial.0)?, Arc::new(schema), Some(writer_properties()))?;
            anyhow::Ok(Self { writer, partial, path: path.into() })
        };
        create().with_context(|| format!("cannot write {}", path.display()))
    }

    pub fn write(&mut self, rows: &[Row]) -> Result<()> {
        self.writer.write(&record_batch(rows)?).with_context(|| format!("cannot write {}", self.path.display()))
    }

    pub fn finish(self) -> Result<()> {
        let Self { writer, partial, path } = self;
        let finish = || {
            writer.into_inner()?.sync_all()?;
            anyhow::Ok(std::fs::rename(&partial.0, &path)?)
        };
        finish().with_context(|| format!("cannot write {}", path.display()))
    }
}

pub(crate) fn writer_properties() -> WriterProperties {
    WriterProperties::builder().set_compression(Compression::SNAPPY).set_max_row_group_row_count(Some(16_384)).build()
}

fn text_column(rows: &[Row], field: fn(&Row) -> Option<&str>) -> ArrayRef {
    Arc::new(rows.iter().map(field).collect::<StringArray>())
}

fn integer_list_column<T: Copy + Into<i64>>(rows: &[Row], field: fn(&Row) -> &Option<Vec<T>>) -> ArrayRef {
    let lists = rows.iter().map(|row| Some(field(row).as_ref()?.iter().map(|&value| Some(value.into()))));
    Arc::new(ListArray::from_iter_primitive::<Int64Type, _, _>(lists))
}

/// Builds the five columns of verl's schema.
pub(crate) fn verl_columns(rows: &[Row], extra_info: ArrayRef) -> Result<[(&'static str, ArrayRef); 5]> {
    let text_field = |name: &str| Arc::new(Field::new(name, DataType::Utf8, true));

    let mut prompts = ListBuilder::new(StructBuilder::from_fields(vec![text_field("role"), text_field("content")], 0));
    for row in rows {
        for message in &row.prompt {
            for (index, text) in [&message.role, &message.content].into_iter().enumerate() {
                let field = prompts.values().field_builder::<StringBuilder>(index);
                field.context("a message has two texts")?.append_value(text);
            }
            prompts.values().append(true);
        }
        prompts.append(!row.prompt.is_empty());
    }
    let reward_model = StructArray::from(vec![
        (text_field("style"), text_column(rows, |row| row.style.as_deref().or(Some("rule")))),
        (text_field("ground_truth"), text_column(rows, |row| row.ground_truth.as_deref())),
    ]);
    Ok([
        ("data_source", text_column(rows, |row| row.data_source.as_deref())),
        ("prompt", Arc::new(prompts.finish())),
        ("ability", text_column(rows, |row| row.ability.as_deref())),
        ("reward_model", Arc::new(reward_model)),
        ("extra_info", extra_info),
    ])
}

fn record_batch(rows: &[Row]) -> Result<RecordBatch> {
    let log_probs = rows.iter().map(|row| Some(row.rollout_log_probs.as_ref()?.iter().copied().map(Some)));
    let json_column = |field: fn(&Row) -> Option<Value>| {
        Arc::new(rows.iter().map(|row| Some(field(row)?.to_string())).collect::<StringArray>())
    };
    let stored: [(&str, ArrayRef); 12] = [
        ("uid", text_column(rows, |row| row.uid.as_deref())),
        ("response", text_column(rows, |row| row.response.as_deref())),
        ("reward", Arc::new(rows.iter().map(|row| row.reward).collect::<Float64Array>())),
        ("prompt_ids", integer_list_column(rows, |row| &row.prompt_ids)),
        ("response_ids", integer_list_column(rows, |row| &row.response_ids)),
        ("response_mask", integer_list_column(rows, |row| &row.response_mask)),
        ("rollout_log_probs", Arc::new(ListArray::from_iter_primitive::<Float32Type, _, _>(log_probs))),
        (TRUTH_JSON, text_column(rows, |row| row.truth_json.as_deref())),
        (PROMPT_JSON, json_column(|row| row.chat.clone().map(Value::Array))),
        ("tools", json_column(|row| row.tools.clone())),
        (EARLIER_SEQUENCES, json_column(Row::earlier_as_json)),
        (POLICY_TURNS, json_column(Row::turns_as_json)),
    ];
    let columns = verl_columns(rows, text_column(rows, |row| row.extra_info.as_deref()))?.into_iter().chain(stored);
    Ok(RecordBatch::try_from_iter_with_nullable(columns.map(|(name, array)| (name, array, true)))?)
}
