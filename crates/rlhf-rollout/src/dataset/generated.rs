//! Parses the rows of a generator, either all at the start or, if they have no end, as each step needs them.

use anyhow::{Result, ensure};
use rlhf_data::{ColumnOptions, GeneratedRowParser, Row, RowStore, Split};

use crate::row_generator::RowGenerator;

/// This many of the endless rows are checked at the start, and stand for all of them in the run's fingerprint.
const CHECKED_ROWS: usize = 64;
/// The generator is asked for this many rows at a time, which bounds the size of its reply.
const ROWS_PER_REQUEST: usize = 64;

pub struct GeneratedRows {
    generator: RowGenerator,
    split: Split,
    parser: GeneratedRowParser,
}

impl GeneratedRows {
    pub fn new(generator: RowGenerator, split: Split, columns: ColumnOptions) -> Self {
        Self { parser: GeneratedRowParser::new(&generator.name, columns), generator, split }
    }

    /// Stores all the rows. If they have no end, it stores only the first, and returns the generator too.
    pub fn into_store(self, max_samples: Option<usize>) -> Result<(RowStore, Option<Self>)> {
        let count = self.generator.count(self.split).or(max_samples);
        let indices = Vec::from_iter(0..count.unwrap_or(CHECKED_ROWS));
        let store = RowStore::collect([indices], |indices, on_row| {
            indices
                .chunks(ROWS_PER_REQUEST)
                .try_for_each(|chunk| self.rows(chunk)?.into_iter().try_for_each(&mut *on_row))
        })?;
        ensure!(store.count() > 0, "{} has no rows", self.generator.name);
        Ok((store, count.is_none().then_some(self)))
    }

    pub fn rows(&self, indices: &[usize]) -> Result<Vec<Row>> {
        let mut rows = Vec::with_capacity(indices.len());
        for chunk in indices.chunks(ROWS_PER_REQUEST) {
            for (&index, record) in chunk.iter().zip(self.generator.records(self.split, chunk)?) {
                rows.push(self.parser.parse(index, &record)?);
            }
        }
        Ok(rows)
    }
}
