//! Parquet, from any writer and with any codec. Only the columns that have a meaning here are decoded.

mod arrow;
mod sizes;
mod thrift;

use std::cell::Cell;
use std::fs::File;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Once};

use anyhow::{Context, Result, anyhow, ensure};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::file::metadata::ParquetMetaData;
use serde_json::{Map, Value};

use super::{DataFile, Origin, Take};
use crate::{Columns, Provenance, limits};

/// Fewer if they are large.
const BATCH_ROWS: usize = 64;

pub(super) fn read(file: File, source: DataFile, columns: &Columns, take: Take) -> Result<()> {
    let name = source.name.clone();
    let damaged = || damaged(&name);
    ensure!(
        !thrift::is_too_deep(&file).with_context(damaged)?,
        "{name}: a column is nested deeper than the limit of {}; remove it, or store it as text",
        limits::DEPTH
    );
    let builder =
        contained(|| Ok(ParquetRecordBatchReaderBuilder::try_new(file.try_clone()?)?)).with_context(damaged)?;
    let provenance = Provenance::read(builder.schema().metadata()).with_context(|| name.clone())?;
    let mut origin = Origin::of(DataFile { provenance, is_padded: true, ..source });

    // The names of the columns that are not read are kept for messages.
    let names = builder.schema().fields().iter().map(|field| field.name());
    let blank: Map<String, Value> = names.clone().map(|name| (name.clone(), Value::Null)).collect();
    let all = Vec::from_iter(names.clone().map(String::as_str));
    let wanted =
        names.enumerate().filter(|(_, name)| columns.keeps_all || columns.is_read(name, &all)).map(|(index, _)| index);
    let projection = ProjectionMask::roots(builder.parquet_schema(), wanted.collect::<Vec<_>>());
    let largest = largest_row(file, builder.metadata(), &projection, &origin)?;
    let builder = builder.with_projection(projection).with_batch_size((limits::ROW_BYTES / largest).min(BATCH_ROWS));
    let mut batches = contained(|| Ok(builder.build()?)).with_context(damaged)?;

    while let Some(batch) = contained(|| Ok(batches.next().transpose()?)).with_context(damaged)? {
        let mut records = vec![blank.clone(); batch.num_rows()];
        for (field, array) in batch.schema().fields().iter().zip(batch.columns()) {
            let values =
                contained(|| arrow::to_json(array)).with_context(|| format!("{name}, column `{}`", field.name()))?;
            records.iter_mut().zip(values).for_each(|(record, value)| record[field.name()] = value);
        }
        for record in records {
            origin.number += 1;
            take(origin.clone(), record)?;
        }
    }
    Ok(())
}

fn damaged(name: &str) -> String {
    format!("{name} is truncated, damaged or not Parquet; write or copy it again")
}

/// In bytes, and at least 1. Refuses a file or a row that is past its limit, before any is built.
fn largest_row(file: File, metadata: &ParquetMetaData, wanted: &ProjectionMask, origin: &Origin) -> Result<usize> {
    let file = Arc::new(file);
    let name = &origin.source.name;
    let damaged = || damaged(name);
    let limit = limits::expanded(file.metadata()?.len(), limits::PARQUET_RATIO);
    let too_large = || format!("{name}: {}", limits::expands_too_far(limit, limits::PARQUET_RATIO));
    let mut number = 0;
    let mut largest = 1;
    let mut decompressed = 0u64;
    let mut decoded = 0;
    for group in metadata.row_groups().iter().filter(|group| group.num_rows() > 0) {
        let rows = group.num_rows() as usize;
        let mut columns = Vec::new();
        for (_, chunk) in group.columns().iter().enumerate().filter(|(leaf, _)| wanted.leaf_included(*leaf)) {
            let bytes = contained(|| thrift::page_bytes(&file, chunk)).with_context(damaged)?;
            decompressed = decompressed.saturating_add(bytes);
            ensure!(decompressed <= limit, too_large());
            ensure!(
                bytes / rows as u64 <= 2 * limits::ROW_BYTES as u64,
                "{}{}: {}",
                origin.at(number + 1),
                if rows > 1 { " or one soon after it" } else { "" },
                limits::row_too_large()
            );
            columns.push(contained(|| sizes::Column::new(&file, chunk, rows)).with_context(damaged)?);
        }
        for _ in 0..if columns.is_empty() { 0 } else { rows } {
            let size = contained(|| columns.iter_mut().map(sizes::Column::next_row).sum::<Result<usize>>());
            let size = size.with_context(damaged)?;
            (number, largest, decoded) = (number + 1, largest.max(size), decoded + size as u64);
            ensure!(size <= limits::ROW_BYTES, "{}: {}", origin.at(number), limits::row_too_large());
            ensure!(decoded <= limit, too_large());
        }
    }
    Ok(largest)
}

/// The parquet crate panics on some damaged files. That is an error in the file, and is not printed as a crash.
fn contained<T>(decode: impl FnOnce() -> Result<T>) -> Result<T> {
    thread_local!(static IS_DECODING: Cell<bool> = const { Cell::new(false) });
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if !IS_DECODING.get() {
                report(panic);
            }
        }));
    });
    IS_DECODING.set(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(decode));
    IS_DECODING.set(false);
    outcome.unwrap_or_else(|_| Err(anyhow!("its contents contradict each other")))
}
