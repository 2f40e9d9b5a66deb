//! Parquet, from any writer and with any codec. Only the columns that have a meaning here are decoded.

use std::cell::Cell;
use std::fs::File;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use anyhow::{Context, Result, anyhow, ensure};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use serde_json::{Map, Value};

use super::{Origin, Source, Take, arrow};
use crate::{Columns, Provenance, limits};

/// Few, since a dictionary can make each far larger than its share of the file.
const BATCH_ROWS: usize = 64;

pub(super) fn read(file: File, source: Source, columns: &Columns, take: Take) -> Result<()> {
    let name = source.name.clone();
    let damaged = || format!("{name} is truncated, damaged or not Parquet; write or copy it again");
    let limit = limits::expanded(file.metadata()?.len(), limits::PARQUET_RATIO);
    let too_large = || format!("{name}: {}", limits::expands_too_far(limit, limits::PARQUET_RATIO));

    let builder = contained(|| Ok(ParquetRecordBatchReaderBuilder::try_new(file)?)).with_context(damaged)?;
    let chunks = builder.metadata().row_groups().iter().flat_map(|group| group.columns());
    let declared = chunks.map(|chunk| chunk.uncompressed_size().unsigned_abs()).fold(0, u64::saturating_add);
    ensure!(declared <= limit, too_large());
    let provenance = Provenance::read(builder.schema().metadata()).with_context(|| name.clone())?;
    let mut origin = Origin::of(Source { provenance, is_padded: true, ..source });

    // The names of the columns that are not read are kept for messages.
    let names = builder.schema().fields().iter().map(|field| field.name());
    let blank: Map<String, Value> = names.clone().map(|name| (name.clone(), Value::Null)).collect();
    let wanted = names.enumerate().filter(|(_, name)| columns.is_read(name)).map(|(index, _)| index);
    let projection = ProjectionMask::roots(builder.parquet_schema(), wanted.collect::<Vec<_>>());
    let build = || Ok(builder.with_projection(projection).with_batch_size(BATCH_ROWS).build()?);
    let (mut batches, mut expanded) = (contained(build).with_context(damaged)?, 0);

    while let Some(batch) = contained(|| Ok(batches.next().transpose()?)).with_context(damaged)? {
        let mut records = vec![blank.clone(); batch.num_rows()];
        for (field, array) in batch.schema().fields().iter().zip(batch.columns()) {
            let values =
                contained(|| arrow::to_json(array)).with_context(|| format!("{name}, column `{}`", field.name()))?;
            records.iter_mut().zip(values).for_each(|(record, value)| record[field.name()] = value);
        }
        for record in records {
            origin.number += 1;
            let size: usize = record.values().map(size).sum();
            expanded += size as u64;
            ensure!(size <= limits::ROW_BYTES, "{origin}: {}", limits::row_too_large());
            ensure!(expanded <= limit, too_large());
            take(origin.clone(), record)?;
        }
    }
    Ok(())
}

/// About what a value would take as text.
fn size(value: &Value) -> usize {
    match value {
        Value::String(text) => text.len() + 2,
        Value::Array(items) => items.iter().map(size).sum(),
        Value::Object(fields) => fields.iter().map(|(name, value)| name.len() + size(value)).sum(),
        _ => 8,
    }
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
