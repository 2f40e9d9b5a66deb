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

use crate::files::reader::Location;
use crate::params::Ranks;

/// Values to write, as one tensor or as several end to end. `part` gives what this rank holds of them.
pub(crate) struct TensorEntry<'a> {
    /// The name and shape of each.
    pub tensors: Vec<(String, Vec<usize>)>,
    pub dtype: DType,
    pub part: Box<dyn FnOnce() -> Result<Holding> + 'a>,
}

pub(crate) enum Holding {
    Whole(Tensor),
    Shard(Tensor),
}

impl TensorEntry<'_> {
    /// In float32. `held` is a shard if tensors that are `what` are sharded.
    pub fn new(name: String, shape: &[usize], held: &Tensor, what: Sharded, ranks: &Ranks) -> Self {
        let part = if ranks.divides(what) { Holding::Shard(held.clone()) } else { Holding::Whole(held.clone()) };
        Self { tensors: vec![(name, shape.into())], dtype: DType::F32, part: Box::new(|| Ok(part)) }
    }

    fn count(&self) -> usize {
        self.tensors.iter().map(|(_, shape)| shape.iter().product::<usize>()).sum()
    }
}

/// The `copied` tensors of other files follow the entries.
pub(crate) fn write_tensors(path: &Path, entries: Vec<TensorEntry>, copied: &[Location], ranks: &Ranks) -> Result<()> {
    let header = header(&entries, copied);
    let write = || {
        ranks.world.lead(|| Ok(File::create(path)?.write_all(&header)?))?;
        let (file, mut offset) = (File::options().write(true).open(path)?, header.len());
        for entry in entries {
            let (count, width) = (entry.count(), entry.dtype.size_in_bytes());
            // Ranks that hold the same values divide the writing of them.
            let (held, first, holders) = match (entry.part)()? {
                Holding::Whole(whole) => (whole.flatten_all()?, 0, ranks.world),
                Holding::Shard(shard) => (shard.clone(), ranks.shards.rank() * shard.elem_count(), ranks.replicas),
            };
            let real = held.elem_count().min(count.saturating_sub(first));
            let [start, end] = [0, 1].map(|next| real * (holders.rank() + next) / holders.size());
            if start < end {
                let values = held.narrow(0, start, end - start)?.to_dtype(entry.dtype)?;
                file.write_all_at(&values.data(), (offset + (first + start) * width) as u64)?;
            }
            offset += count * width;
        }
        for (at, tensor) in copied.iter().enumerate() {
            if at % ranks.world.size() == ranks.world.rank() {
                let bytes =
                    tensor.bytes().with_context(|| format!("cannot copy `{}` from the starting model", tensor.name))?;
                file.write_all_at(&bytes, offset as u64)?;
            }
            offset += length(tensor);
        }
        anyhow::Ok(file.sync_all()?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

fn length(Location { info, .. }: &Location) -> usize {
    info.data_offsets.1 - info.data_offsets.0
}

fn header(entries: &[TensorEntry], copied: &[Location]) -> Vec<u8> {
    let (mut table, mut offset) = (json!({"__metadata__": {"format": "pt"}}), 0);
    let mut add = |name: &str, dtype, shape: &[usize], bytes: usize| {
        table[name] = json!({"dtype": dtype, "shape": shape, "data_offsets": [offset, offset + bytes]});
        offset += bytes;
    };
    for TensorEntry { tensors, dtype, .. } in entries {
        for (name, shape) in tensors {
            add(
                name,
                json!(dtype.as_str().to_uppercase()),
                shape,
                shape.iter().product::<usize>() * dtype.size_in_bytes(),
            );
        }
    }
    copied.iter().for_each(|tensor| add(&tensor.name, json!(tensor.info.dtype), &tensor.info.shape, length(tensor)));
    let mut table = table.to_string().into_bytes();
    table.resize(table.len().next_multiple_of(8), b' ');
    [&(table.len() as u64).to_le_bytes()[..], &table].concat()
}
