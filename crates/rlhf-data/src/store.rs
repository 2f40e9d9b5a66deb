//! Keeps a dataset in memory as compressed blocks of rows. A step decompresses only the blocks that it reads.

use std::io::{Read, Write};
use std::sync::Arc;

use anyhow::{Context, Result};
use flate2::bufread::DeflateDecoder;
use flate2::write::DeflateEncoder;
use sha2::{Digest, Sha256};

use crate::hash::hex;
use crate::{ColumnOptions, DataFile, Origin, Row, Split, for_each_row};

/// The uncompressed size at which a block is closed. It is large enough to compress well, and small enough to
/// decompress for a single row.
const BLOCK_BYTES: usize = 1 << 15;

#[derive(Default)]
pub struct RowStore {
    blocks: Vec<CompressedRows>,
    sources: Vec<Arc<DataFile>>,
    len: usize,
    /// For each name that was read, the number of rows up to and including its own.
    pub ends: Vec<usize>,
    /// Whether any row has a response, or is a demonstration or a pair.
    pub has_responses: bool,
    /// A hash of the parsed rows, which does not depend on the files' names or formats.
    pub fingerprint: String,
    /// A hash of the rows' tools, which `fingerprint` leaves out. Runs store both.
    pub tools_fingerprint: String,
}

struct CompressedRows {
    first_row: usize,
    /// Deflated JSON Lines, with one `[index in sources, number in that file, row]` array for each row.
    bytes: Box<[u8]>,
}

/// Compresses rows into blocks as they are read.
struct BlockWriter {
    encoder: DeflateEncoder<Vec<u8>>,
    /// The uncompressed lines of the current block.
    lines: Vec<u8>,
    first_row: usize,
}

impl BlockWriter {
    /// Compresses the current block, and starts a new one at row `next_row`.
    fn close_block(&mut self, next_row: usize) -> Result<CompressedRows> {
        self.encoder.write_all(&self.lines)?;
        self.lines.clear();
        let block = CompressedRows { first_row: self.first_row, bytes: self.encoder.reset(Vec::new())?[..].into() };
        self.first_row = next_row;
        Ok(block)
    }
}

impl RowStore {
    /// Reads every row of the named files, folders or datasets.
    pub fn read(names: &[String], split: Split, columns: &ColumnOptions) -> Result<Self> {
        Self::collect(names, |name, on_row| for_each_row(name, split, columns, on_row))
    }

    /// Stores the rows that `read` passes to its callback for each of `inputs`.
    pub fn collect<T>(
        inputs: impl IntoIterator<Item = T>,
        mut read: impl FnMut(T, &mut dyn FnMut(Row) -> Result<()>) -> Result<()>,
    ) -> Result<Self> {
        let mut store = Self::default();
        let mut hash = Sha256::new();
        let mut tools_hash = Sha256::new();
        let encoder = DeflateEncoder::new(Vec::new(), flate2::Compression::new(2));
        let mut writer = BlockWriter { encoder, lines: Vec::new(), first_row: 0 };
        for input in inputs {
            read(input, &mut |row| {
                if !store.sources.last().is_some_and(|last| Arc::ptr_eq(last, &row.origin.source)) {
                    store.sources.push(row.origin.source.clone());
                }
                write!(writer.lines, "[{},{},", store.sources.len() - 1, row.origin.number)?;
                serde_json::to_writer(&mut writer.lines, &row)?;
                writer.lines.extend(b"]\n");
                hash_row(&row, &mut hash)?;
                if let Some(tools) = &row.tools {
                    tools_hash.update(format!("{} {tools}", store.len));
                }
                store.len += 1;
                store.has_responses |= row.has_response() || !row.transcripts.is_empty();
                if writer.lines.len() >= BLOCK_BYTES {
                    store.blocks.push(writer.close_block(store.len)?);
                }
                Ok(())
            })?;
            store.ends.push(store.len);
        }
        store.blocks.push(writer.close_block(store.len)?);
        Ok(Self { fingerprint: hex(&hash.finalize()), tools_fingerprint: hex(&tools_hash.finalize()), ..store })
    }

    pub fn count(&self) -> usize {
        self.len
    }

    /// Returns the files that contributed rows, in order.
    pub fn sources(&self) -> &[Arc<DataFile>] {
        &self.sources
    }

    /// Returns the rows at `indices`. Consecutive indices in the same block share one decompression.
    pub fn rows(&self, indices: impl IntoIterator<Item = usize>) -> impl Iterator<Item = Result<Row>> {
        let mut cached_block = None;
        let mut lines = Vec::new();
        indices.into_iter().map(move |index| {
            let block_index = self.blocks.partition_point(|block| block.first_row <= index) - 1;
            let block = &self.blocks[block_index];
            if cached_block != Some(block_index) {
                let mut text = String::new();
                DeflateDecoder::new(&block.bytes[..]).read_to_string(&mut text)?;
                lines = text.lines().map(str::to_owned).collect();
                cached_block = Some(block_index);
            }
            let line = lines.get(index - block.first_row).context("there is no such row")?;
            let (source, number, row): (usize, usize, Row) = serde_json::from_str(line)?;
            Ok(Row { origin: Origin { source: self.sources[source].clone(), number }, ..row })
        })
    }
}

/// Adds a row to the dataset's fingerprint. Runs store the fingerprint, so the hashed bytes must never change.
fn hash_row(row: &Row, hash: &mut Sha256) -> Result<()> {
    let prompt =
        (&row.data_source, &row.prompt, &row.templated_prompt, &row.prompt_ids, &row.ground_truth, &row.extra_info);
    let response = (&row.uid, &row.response, &row.response_ids, &row.response_mask, &row.rollout_log_probs, row.reward);
    hash.update(serde_json::to_vec(&(prompt, response))?);
    if !row.transcripts.is_empty() {
        hash.update(serde_json::to_vec(&(&row.transcripts, row.margin))?);
    }
    if let Some(args) = &row.template_args {
        hash.update(serde_json::to_vec(args)?);
    }
    for more in row.earlier_as_json().iter().chain(&row.turns_as_json()).chain(&row.columns) {
        hash.update(more.to_string());
    }
    Ok(())
}
