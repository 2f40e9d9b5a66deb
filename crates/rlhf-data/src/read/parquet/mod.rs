//! Reads Parquet from any writer and with any codec. Only the columns that rlhf uses are decoded.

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

use super::{DataFile, OnRecord, Origin};
use crate::{ColumnOptions, Provenance, limits};

/// Batches are smaller than this if the rows are large.
const MAX_BATCH_ROWS: usize = 64;

pub(super) fn read(file: File, source: DataFile, columns: &ColumnOptions, on_record: OnRecord) -> Result<()> {
    let name = source.name.clone();
    let damaged = || damaged(&name);
    ensure!(
        !thrift::is_too_deep(&file).with_context(damaged)?,
        "{name}: a column is nested deeper than the limit of {}; remove it, or store it as text",
        limits::MAX_DEPTH
    );
    let builder =
        catch_panic(|| Ok(ParquetRecordBatchReaderBuilder::try_new(file.try_clone()?)?)).with_context(damaged)?;
    let provenance = Provenance::read(builder.schema().metadata()).with_context(|| name.clone())?;
    let mut origin = Origin::new(DataFile { provenance, is_padded: true, ..source });

    // Columns that are not decoded stay in each record as nulls, so that error messages can list them.
    let names = builder.schema().fields().iter().map(|field| field.name());
    let null_record: Map<String, Value> = names.clone().map(|name| (name.clone(), Value::Null)).collect();
    let all = Vec::from_iter(names.clone().map(String::as_str));
    let wanted =
        names.enumerate().filter(|(_, name)| columns.keeps_all || columns.is_read(name, &all)).map(|(index, _)| index);
    let projection = ProjectionMask::roots(builder.parquet_schema(), wanted.collect::<Vec<_>>());
    let largest = check_row_sizes(file, builder.metadata(), &projection, &origin)?;
    let builder =
        builder.with_projection(projection).with_batch_size((limits::MAX_ROW_BYTES / largest).min(MAX_BATCH_ROWS));
    let mut batches = catch_panic(|| Ok(builder.build()?)).with_context(damaged)?;

    while let Some(batch) = catch_panic(|| Ok(batches.next().transpose()?)).with_context(damaged)? {
        let mut records = vec![null_record.clone(); batch.num_rows()];
        for (field, array) in batch.schema().fields().iter().zip(batch.columns()) {
            let values =
                catch_panic(|| arrow::to_json(array)).with_context(|| format!("{name}, column `{}`", field.name()))?;
            for (record, value) in records.iter_mut().zip(values) {
                record[field.name()] = value;
            }
        }
        for record in records {
            origin.number += 1;
            on_record(origin.clone(), record)?;
        }
    }
    Ok(())
}

fn damaged(name: &str) -> String {
    format!("{name} is truncated, damaged or not Parquet; write or copy it again")
}

/// Checks the file and each row against their size limits before any row is decoded. Returns the size of the largest
/// row in bytes, which is at least 1.
fn check_row_sizes(file: File, metadata: &ParquetMetaData, wanted: &ProjectionMask, origin: &Origin) -> Result<usize> {
    let file = Arc::new(file);
    let name = &origin.source.name;
    let damaged = || damaged(name);
    let limit = limits::max_decompressed_bytes(file.metadata()?.len(), limits::MAX_PARQUET_RATIO);
    let too_large = || format!("{name}: {}", limits::expands_too_far(limit, limits::MAX_PARQUET_RATIO));
    let mut number = 0;
    let mut largest = 1;
    let mut decompressed = 0u64;
    let mut decoded = 0;
    for group in metadata.row_groups().iter().filter(|group| group.num_rows() > 0) {
        let rows = group.num_rows() as usize;
        let mut columns = Vec::new();
        for (_, chunk) in group.columns().iter().enumerate().filter(|(leaf, _)| wanted.leaf_included(*leaf)) {
            let bytes = catch_panic(|| thrift::page_bytes(&file, chunk)).with_context(damaged)?;
            decompressed = decompressed.saturating_add(bytes);
            ensure!(decompressed <= limit, too_large());
            ensure!(
                bytes / rows as u64 <= 2 * limits::MAX_ROW_BYTES as u64,
                "{}{}: {}",
                origin.at(number + 1),
                if rows > 1 { " or one soon after it" } else { "" },
                limits::row_too_large()
            );
            columns.push(catch_panic(|| sizes::ColumnMeasurer::new(&file, chunk, rows)).with_context(damaged)?);
        }
        if columns.is_empty() {
            continue;
        }
        for _ in 0..rows {
            let size =
                catch_panic(|| columns.iter_mut().map(sizes::ColumnMeasurer::next_row_bytes).sum::<Result<usize>>());
            let size = size.with_context(damaged)?;
            number += 1;
            largest = largest.max(size);
            decoded += size as u64;
            ensure!(size <= limits::MAX_ROW_BYTES, "{}: {}", origin.at(number), limits::row_too_large());
            ensure!(decoded <= limit, too_large());
        }
    }
    Ok(largest)
}

/// Runs `decode`, and turns a panic into an error without printing it. The parquet crate panics on some damaged files.
fn catch_panic<T>(decode: impl FnOnce() -> Result<T>) -> Result<T> {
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
    outcome.unwrap_or_else(|_| Err(anyhow!("its contents are inconsistent")))
}
