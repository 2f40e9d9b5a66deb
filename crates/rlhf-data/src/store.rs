//! Rows kept compressed, so that a data set takes less memory than its text. A step unpacks only its own.

use std::io::{Read, Write};
use std::sync::Arc;

use anyhow::{Context, Result};
use flate2::bufread::DeflateDecoder;
use flate2::write::DeflateEncoder;
use sha2::{Digest, Sha256};

use crate::{Columns, DataFile, Origin, Row, Split, for_each_row, hex};

/// A block closes at this size: enough to compress well, and little to unpack for one row.
const BLOCK_BYTES: usize = 1 << 15;

#[derive(Default)]
pub struct RowStore {
    blocks: Vec<Block>,
    sources: Vec<Arc<DataFile>>,
    len: usize,
    /// For each name that was read, the count of the rows up to its end.
    pub ends: Vec<usize>,
    /// Whether any row has a response, or is a demonstration or a pair.
    pub has_responses: bool,
    /// Of the rows as they were understood, so it does not depend on the files' names or formats.
    pub fingerprint: String,
    /// Of their tools, which that leaves out. Runs store it too.
    pub tools_fingerprint: String,
}

struct Block {
    first_row: usize,
    /// A line for each row: the JSON of its source's index and its number there, and then that of the row.
    bytes: Box<[u8]>,
}

impl RowStore {
    pub fn read(names: &[String], split: Split, columns: &Columns) -> Result<Self> {
        let mut store = Self::default();
        let mut open = Vec::new();
        let mut first_row = 0;
        let mut hash = Sha256::new();
        let mut tools_hash = Sha256::new();
        let mut encoder = DeflateEncoder::new(Vec::new(), flate2::Compression::new(2));
        let mut close = |store: &mut Self, open: &mut Vec<u8>| {
            encoder.write_all(open)?;
            open.clear();
            let bytes = encoder.reset(Vec::new())?[..].into();
            store.blocks.push(Block { first_row: std::mem::replace(&mut first_row, store.len), bytes });
            anyhow::Ok(())
        };
        for name in names {
            for_each_row(name, split, columns, &mut |row| {
                if !store.sources.last().is_some_and(|last| Arc::ptr_eq(last, &row.origin.source)) {
                    store.sources.push(row.origin.source.clone());
                }
                write!(open, "[{},{},", store.sources.len() - 1, row.origin.number)?;
                serde_json::to_writer(&mut open, &row)?;
                open.extend(b"]\n");
                fingerprint(&row, &mut hash)?;
                row.tools.iter().for_each(|tools| tools_hash.update(format!("{} {tools}", store.len)));
                (store.len, store.has_responses) =
                    (store.len + 1, store.has_responses || row.has_response() || !row.transcripts.is_empty());
                if open.len() >= BLOCK_BYTES { close(&mut store, &mut open) } else { Ok(()) }
            })?;
            store.ends.push(store.len);
        }
        close(&mut store, &mut open)?;
        Ok(Self { fingerprint: hex(&hash.finalize()), tools_fingerprint: hex(&tools_hash.finalize()), ..store })
    }

    pub fn count(&self) -> usize {
        self.len
    }

    /// The files that have rows, in order.
    pub fn sources(&self) -> &[Arc<DataFile>] {
        &self.sources
    }

    /// The rows with these indices. Neighbours are cheaper together.
    pub fn rows(&self, indices: impl IntoIterator<Item = usize>) -> impl Iterator<Item = Result<Row>> {
        let mut unpacked = usize::MAX;
        let mut lines = Vec::new();
        indices.into_iter().map(move |index| {
            let number = self.blocks.partition_point(|block| block.first_row <= index) - 1;
            let block = &self.blocks[number];
            if unpacked != number {
                let mut text = String::new();
                DeflateDecoder::new(&block.bytes[..]).read_to_string(&mut text)?;
                (unpacked, lines) = (number, text.lines().map(str::to_owned).collect());
            }
            let line = lines.get(index - block.first_row).context("there is no such row")?;
            let (source, number, row): (usize, usize, Row) = serde_json::from_str(line)?;
            Ok(Row { origin: Origin { source: self.sources[source].clone(), number }, ..row })
        })
    }
}

/// Runs store the result, so what goes into it must stay the same in every release.
fn fingerprint(row: &Row, hash: &mut Sha256) -> Result<()> {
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
    for more in row.earlier_as_json().iter().chain(&row.columns) {
        hash.update(more.to_string());
    }
    Ok(())
}
