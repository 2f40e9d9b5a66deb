//! Streams the rows of data files, and records where each row came from.

mod delimited;
pub(crate) mod json;
mod parquet;
mod text;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

use self::text::TextFile;
pub use self::text::read_text;
use crate::columns::RowContents;
use crate::hub::names::extension;
use crate::locate::{LocatedFile, locate};
use crate::record::Record;
pub use crate::row::origin::{DataFile, Origin};
use crate::{ColumnOptions, Row, RowKind, Split, builtin};

/// A callback that receives each record of a file, with its origin.
type OnRecord<'a> = &'a mut dyn FnMut(Origin, Map<String, Value>) -> Result<()>;

/// Calls `on_row` for each row of a file, folder, glob, hub dataset or built-in task.
pub fn for_each_row(
    name: &str,
    split: Split,
    columns: &ColumnOptions,
    on_row: &mut dyn FnMut(Row) -> Result<()>,
) -> Result<()> {
    for_each_record(name, split, columns, &mut |_, row| on_row(row))
}

/// Calls `on_row` for each row of the training split, and returns the columns that no row uses.
pub fn scan_training_rows(
    name: &str,
    columns: &ColumnOptions,
    on_row: &mut dyn FnMut(Row) -> Result<()>,
) -> Result<Vec<String>> {
    let mut is_used: BTreeMap<String, bool> = BTreeMap::new();
    for_each_record(name, Split::Train, columns, &mut |record, row| {
        let contents = RowContents {
            has_tools: row.tool_schemas().is_some(),
            has_response: row.has_response(),
            has_transcripts: !row.transcripts.is_empty(),
        };
        for (column, used) in columns.column_usage(record, contents)? {
            *is_used.entry(column.into()).or_default() |= used;
        }
        on_row(row)
    })?;
    is_used.retain(|column, is_used| !*is_used && !column.is_empty());
    Ok(is_used.into_keys().collect())
}

fn for_each_record(
    name: &str,
    split: Split,
    columns: &ColumnOptions,
    on_row: &mut dyn FnMut(Record, Row) -> Result<()>,
) -> Result<()> {
    if name.starts_with(builtin::PREFIX) {
        ensure!(columns.shape.is_none_or(|shape| shape == RowKind::Prompts), "{name}: {}", RowKind::Prompts.advice());
        let rows = builtin::rows(name).with_context(|| format!("there is no {name}, only {}", builtin::TASKS))?;
        let origin = Origin::new(DataFile { name: name.into(), form: "built in".into(), ..DataFile::default() });
        for (row, number) in rows.into_iter().zip(1..) {
            on_row(Record(&Map::new()), Row { origin: origin.at(number), ..row })?;
        }
        return Ok(());
    }
    let mut count = 0;
    for file in locate(name, Some(split))? {
        read_file(&file, columns, &mut |origin, record| {
            count += 1;
            let row = Row::parse(&record, origin.clone(), columns).with_context(|| origin.to_string())?;
            on_row(Record(&record), row)
        })?;
    }
    // An empty shard is normal, so only the total is checked.
    ensure!(count > 0, "{name} is empty: it has no rows");
    Ok(())
}

/// Parses rows that a program has made, and that are not in any file.
pub struct GeneratedRowParser {
    origin: Origin,
    columns: ColumnOptions,
}

impl GeneratedRowParser {
    pub fn new(name: &str, columns: ColumnOptions) -> Self {
        Self {
            origin: Origin::new(DataFile { name: name.into(), form: "generated".into(), ..DataFile::default() }),
            columns,
        }
    }

    /// Errors name the row by `index` itself, which is what the program was called with.
    pub fn parse(&self, index: usize, record: &Map<String, Value>) -> Result<Row> {
        let origin = self.origin.at(index);
        Row::parse(record, origin.clone(), &self.columns).with_context(|| origin.to_string())
    }
}

/// Reads all the training rows of a small dataset into memory.
pub fn read_rows(name: &str, columns: &ColumnOptions) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for_each_row(name, Split::Train, columns, &mut |row| {
        rows.push(row);
        Ok(())
    })?;
    Ok(rows)
}

/// The first bytes of formats that cannot be read, each with a description and advice.
const UNSUPPORTED_FORMATS: [(&[u8], &str); 8] = [
    (b"version https://git-lfs", "a Git LFS pointer, not the data; run `git lfs pull`"),
    (b"PK\x03\x04", "a zip archive or a workbook; unpack it, or save the sheet as CSV UTF-8"),
    (b"\xd0\xcf\x11\xe0", "a workbook; save the sheet as CSV UTF-8"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd; decompress it, or use gzip"),
    (b"\xfd7zXZ", "compressed with xz; decompress it, or use gzip"),
    (b"BZh91AY", "compressed with bzip2; decompress it, or use gzip"),
    (b"ARROW1", "an Arrow file; save it as Parquet"),
    (b"\xff\xff\xff\xff", "an Arrow stream; save it as Parquet, as with datasets' to_parquet"),
];

/// Reads one file. Its format is detected from its first bytes, or from its extension if those are ambiguous.
fn read_file(LocatedFile { name, path }: &LocatedFile, columns: &ColumnOptions, on_record: OnRecord) -> Result<()> {
    let file = File::open(path).with_context(|| format!("cannot open the data file {name}"))?;
    let mut file = BufReader::new(file);
    let start = file.fill_buf().with_context(|| format!("cannot read {name}"))?;
    ensure!(!start.is_empty(), "{name} is empty (0 bytes)");
    for (signature, what) in UNSUPPORTED_FORMATS {
        ensure!(!start.starts_with(signature), "{name} is {what}");
    }
    let source = |form: &str| DataFile { name: name.clone(), form: form.into(), ..DataFile::default() };
    if start.starts_with(b"PAR1") {
        return parquet::read(file.into_inner(), source("Parquet"), columns, on_record);
    }

    let mut text = TextFile::open(file).with_context(|| format!("cannot read {name}"))?;
    let extension = extension(name);
    if text.start.starts_with(b"PAR1") {
        let mut whole = tempfile::tempfile().context("cannot make a temporary file")?;
        std::io::copy(&mut text.reader, &mut whole).with_context(|| format!("cannot read {name}"))?;
        return parquet::read(whole, source("gzipped Parquet"), columns, on_record);
    }
    let is_table = ["csv", "tsv"].contains(&&*extension);
    match text.start.trim_ascii_start() {
        _ if ["parquet", "pq"].contains(&&*extension) && !text.start.starts_with(b"{") => {
            bail!("{name} is truncated, damaged or not Parquet; write or copy it again")
        }
        _ if text.start.contains(&0) => {
            bail!("{name} holds NUL bytes, so it is binary, or UTF-16 with no byte order mark; save it as UTF-8")
        }
        [b'{', b'"', ..] => json::read(text, source(""), on_record),
        [b'{' | b'[', ..] if !is_table => json::read(text, source(""), on_record),
        _ if extension.contains("json") => json::read(text, source(""), on_record),
        _ => delimited::read(text, source(""), columns, on_record),
    }
}
