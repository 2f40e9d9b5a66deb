//! Writes one safetensors file from all ranks at once, a tensor at a time. Each rank writes its own bytes of each
//! tensor, so the file is the same for any number of ranks, and none ever holds all of it.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};
use candle_core::{DType, Tensor};
use rlhf_core::Sharded;
use safetensors::View;
use serde_json::json;

use crate::params::Ranks;

/// A tensor to write. `part` gives what this rank holds of it.
pub(crate) struct TensorEntry<'a> {
    pub name: String,
    pub shape: &'a [usize],
    pub part: Box<dyn FnOnce() -> Result<Holding> + 'a>,
}

pub(crate) enum Holding {
    Whole(Tensor),
    Shard(Tensor),
}

impl<'a> TensorEntry<'a> {
    /// `held` is a shard if tensors that are `what` are sharded.
    pub fn new(name: String, shape: &'a [usize], held: &Tensor, what: Sharded, ranks: &Ranks) -> Self {
        let part = if ranks.divides(what) { Holding::Shard(held.clone()) } else { Holding::Whole(held.clone()) };
        Self { name, shape, part: Box::new(|| Ok(part)) }
    }

    fn count(&self) -> usize {
        self.shape.iter().product()
    }
}

pub(crate) fn write_tensors(path: &Path, entries: Vec<TensorEntry>, dtype: DType, ranks: &Ranks) -> Result<()> {
    let (header, width) = (header(&entries, dtype), dtype.size_in_bytes());
    let write = || {
        ranks.world.lead(|| Ok(File::create(path)?.write_all(&header)?))?;
        let (file, mut offset) = (File::options().write(true).open(path)?, header.len());
        for entry in entries {
            let count = entry.count();
            // Ranks that hold the same values divide the writing of them.
            let (held, first, holders) = match (entry.part)()? {
                Holding::Whole(whole) => (whole.flatten_all()?, 0, ranks.world),
                Holding::Shard(shard) => (shard.clone(), ranks.shards.rank() * shard.elem_count(), ranks.replicas),
            };
            let real = held.elem_count().min(count.saturating_sub(first));
            let [start, end] = [0, 1].map(|next| real * (holders.rank() + next) / holders.size());
            if start < end {
                let values = held.narrow(0, start, end - start)?.to_dtype(dtype)?;
                file.write_all_at(&values.data(), (offset + (first + start) * width) as u64)?;
            }
            offset += count * width;
        }
        anyhow::Ok(file.sync_all()?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

fn header(entries: &[TensorEntry], dtype: DType) -> Vec<u8> {
    let (mut table, mut offset) = (json!({"__metadata__": {"format": "pt"}}), 0);
    for entry in entries {
        let end = offset + entry.count() * dtype.size_in_bytes();
        table[&entry.name] =
            json!({"dtype": dtype.as_str().to_uppercase(), "shape": entry.shape, "data_offsets": [offset, end]});
        offset = end;
    }
    let mut table = table.to_string().into_bytes();
    table.resize(table.len().next_multiple_of(8), b' ');
    [&(table.len() as u64).to_le_bytes()[..], &table].concat()
}
