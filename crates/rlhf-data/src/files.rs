//! Reads data files into rows, and remembers where each came from.

use std::fmt;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use serde_json::{Map, Value};

use crate::{Columns, Provenance, Row, arithmetic, arrow};

/// A data file.
#[derive(Debug, Default)]
pub struct Source {
    pub name: String,
    /// How its responses were sampled, if `rlhf rollout` wrote it.
    pub provenance: Option<Provenance>,
    counts_lines: bool,
}

/// A row's place, as errors give it.
#[derive(Clone, Debug, Default)]
pub struct Origin {
    pub source: Arc<Source>,
    /// From 1.
    pub number: usize,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}, {} {}", self.source.name, if self.source.counts_lines { "line" } else { "row" }, self.number)
    }
}

/// The rows of a Parquet or JSON Lines file, or of a built-in task.
pub fn read_rows(name: &str, columns: &Columns) -> Result<Vec<Row>> {
    let source = Source { name: name.into(), ..Source::default() };
    if let Some(rows) = arithmetic::rows(name) {
        let source = Arc::new(source);
        return Ok(rows
            .into_iter()
            .zip(1..)
            .map(|(row, number)| Row { origin: Origin { source: source.clone(), number }, ..row })
            .collect());
    }

    let mut rows = Vec::new();
    let mut take = |origin: Origin, record: Map<String, Value>| {
        rows.push(Row::parse(record, origin.clone(), columns).with_context(|| origin.to_string())?);
        Ok(())
    };
    let path = Path::new(name);
    ensure!(!path.is_dir(), "{name} is a folder; list its data files, as in [a.parquet,b.parquet]");
    let mut file = BufReader::new(File::open(path).with_context(|| format!("cannot open the data file {name}"))?);
    let start = file.fill_buf().with_context(|| format!("cannot read {name}"))?;
    ensure!(!start.is_empty(), "{name} is empty (0 bytes)");
    ensure!(
        !start.starts_with(b"version https://git-lfs"),
        "{name} is a Git LFS pointer, not the data; run `git lfs pull`"
    );
    let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    if start.starts_with(b"PAR1") || extension == "parquet" {
        read_parquet(file.into_inner(), source, columns, &mut take)?;
    } else if ["jsonl", "json", "ndjson"].contains(&&*extension) || start.starts_with(b"{") {
        read_json_lines(file, source, &mut take)?;
    } else {
        bail!("{name} is neither Parquet nor JSON Lines; convert it to one of them");
    }
    ensure!(!rows.is_empty(), "{name} has no rows");
    Ok(rows)
}

type Take<'a> = &'a mut dyn FnMut(Origin, Map<String, Value>) -> Result<()>;

fn read_parquet(file: File, source: Source, columns: &Columns, take: Take) -> Result<()> {
    let name = source.name.clone();
    let damaged = || format!("{name} is truncated, damaged or not Parquet; write or copy it again");
    let builder = ParquetRecordBatchReaderBuilder::try_new(file).with_context(damaged)?;
    let provenance = Provenance::read(builder.schema().metadata()).with_context(|| name.clone())?;
    let mut origin = Origin { source: Arc::new(Source { provenance, ..source }), number: 0 };
    for batch in builder.build().with_context(damaged)? {
        let batch = batch.with_context(damaged)?;
        let mut records = vec![Map::new(); batch.num_rows()];
        for (field, array) in batch.schema().fields().iter().zip(batch.columns()) {
            // A column that is not read may be of any type. Its name is kept for error messages.
            let values =
                if columns.is_read(field.name()) { arrow::to_json(array) } else { Ok(vec![Value::Null; array.len()]) };
            let values = values.with_context(|| format!("{name}, column `{}`", field.name()))?;
            records.iter_mut().zip(values).for_each(|(record, value)| drop(record.insert(field.name().clone(), value)));
        }
        for record in records {
            origin.number += 1;
            take(origin.clone(), record)?;
        }
    }
    Ok(())
}

fn read_json_lines(file: impl BufRead, source: Source, take: Take) -> Result<()> {
    let source = Arc::new(Source { counts_lines: true, ..source });
    for (line, number) in file.split(b'\n').zip(1..) {
        let origin = Origin { source: source.clone(), number };
        let line = line.with_context(|| format!("cannot read {origin}"))?;
        let line = str::from_utf8(&line).map_err(|_| anyhow!("{origin} is not UTF-8; save the file as UTF-8"))?;
        let line = line.trim_start_matches('\u{feff}').trim();
        if line.is_empty() {
            continue;
        }
        match serde_json::from_str(line) {
            Ok(Value::Object(record)) => take(origin, record)?,
            Ok(_) => bail!("{origin} is not a JSON object; JSON Lines has one object on each line"),
            Err(error) => {
                let rest = line.get(error.column().saturating_sub(1)..).unwrap_or_default();
                ensure!(
                    !rest.starts_with("NaN") && !rest.starts_with("Infinity"),
                    "{origin} holds NaN or Infinity; numbers must be finite"
                );
                bail!(
                    "{origin} is not valid JSON at column {}; JSON Lines has one whole object on each line",
                    error.column()
                );
            }
        }
    }
    Ok(())
}
