//! Writes one safetensors file from all ranks concurrently, one tensor at a time. Each rank writes its own bytes of
//! each tensor, so the file is the same for any number of ranks, and no rank ever holds all of it.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};
use candle_core::{DType, Tensor};
use rlhf_core::Sharded;
use rlhf_dist::ProcessGroup;
use safetensors::View;
use serde_json::json;

use crate::files::reader::StoredTensor;
use crate::params::ParamLayout;
use crate::params::layout::ContiguousRange;

/// The most elements that are converted and written at a time, so that a large embedding is never copied whole.
const WRITE_ELEMENTS: usize = 1 << 20;

/// The values of one parameter, which are written as one tensor or as several consecutive ones.
pub(crate) struct TensorEntry<'a> {
    /// The name and the shape of each stored tensor.
    pub tensors: Vec<(String, Vec<usize>)>,
    pub dtype: DType,
    /// Produces this rank's values. It is called only when the entry is written, which limits the memory in use.
    pub part: Box<dyn FnOnce() -> Result<Holding<'a>> + 'a>,
}

/// The values of an entry that this rank has.
pub(crate) enum Holding<'a> {
    Whole(Tensor),
    /// This rank's partition or shard of a tensor of the given kind.
    Part(&'a Tensor, &'a ParamLayout, Sharded),
}

impl<'a> TensorEntry<'a> {
    /// A float32 entry. `held` is this rank's part of a tensor of this `kind`.
    pub fn new(name: String, place: &'a ParamLayout, held: &'a Tensor, kind: Sharded) -> Self {
        let part = Box::new(move || Ok(Holding::Part(held, place, kind)));
        Self { tensors: vec![(name, place.full_shape.clone())], dtype: DType::F32, part }
    }

    fn element_count(&self) -> usize {
        self.tensors.iter().map(|(_, shape)| shape.iter().product::<usize>()).sum()
    }

    /// Writes this rank's share of the entry, which starts at `offset` in the file.
    fn write(self, file: &File, offset: usize, world: ProcessGroup) -> Result<()> {
        let count = self.element_count();
        let runs;
        // The groups of ranks that hold the same values.
        let mut replica_groups = Vec::new();
        let local = match (self.part)()? {
            Holding::Whole(whole) => {
                runs = vec![ContiguousRange { held: 0..count, start_in_whole: 0 }];
                replica_groups.push(world);
                whole
            }
            Holding::Part(local, place, kind) => {
                runs = place.owned_ranges(kind);
                if !place.sharding.is_sharded(kind) {
                    replica_groups.push(place.sharding.shards);
                }
                replica_groups.push(place.sharding.replicas);
                local.clone()
            }
        };
        // Ranks that hold the same values each write a share of them.
        let mut share = 0..local.elem_count();
        for group in replica_groups {
            let boundary = |rank: usize| share.start + share.len() * rank / group.size();
            share = boundary(group.rank())..boundary(group.rank() + 1);
        }
        if share.is_empty() || runs.is_empty() {
            return Ok(());
        }

        let width = self.dtype.size_in_bytes();
        let values = local.flatten_all()?;
        for ContiguousRange { held, start_in_whole } in runs {
            let end = held.end.min(share.end);
            for start in (held.start.max(share.start)..end).step_by(WRITE_ELEMENTS) {
                let chunk = values.narrow(0, start, WRITE_ELEMENTS.min(end - start))?.to_dtype(self.dtype)?;
                let position = offset + (start_in_whole + start - held.start) * width;
                file.write_all_at(&chunk.data(), position as u64)?;
            }
        }
        Ok(())
    }
}

/// Writes `entries`, followed by the `copied` tensors of other files, which are dequantized if they are FP8. Every
/// rank of `world` calls this together.
pub(crate) fn write_tensors(
    path: &Path,
    entries: Vec<TensorEntry>,
    copied: &[StoredTensor],
    metadata: &[(&str, &str)],
    world: ProcessGroup,
) -> Result<()> {
    let header = header(&entries, copied, metadata);
    let write = || {
        world.broadcast_from_leader(|| Ok(File::create(path)?.write_all(&header)?))?;
        let file = File::options().write(true).open(path)?;
        let mut offset = header.len();
        for entry in entries {
            let entry_bytes = entry.element_count() * entry.dtype.size_in_bytes();
            entry.write(&file, offset, world)?;
            offset += entry_bytes;
        }
        for (index, tensor) in copied.iter().enumerate() {
            if index % world.size() == world.rank() {
                let bytes =
                    tensor.bytes().with_context(|| format!("cannot copy `{}` from the starting model", tensor.name))?;
                file.write_all_at(&bytes, offset as u64)?;
            }
            offset += tensor.byte_len();
        }
        anyhow::Ok(file.sync_all()?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

fn header(entries: &[TensorEntry], copied: &[StoredTensor], metadata: &[(&str, &str)]) -> Vec<u8> {
    let mut table = json!({"__metadata__": {"format": "pt"}});
    for &(key, value) in metadata {
        table["__metadata__"][key] = value.into();
    }
    let mut offset = 0;
    let mut add = |name: &str, dtype, shape: &[usize], bytes: usize| {
        table[name] = json!({"dtype": dtype, "shape": shape, "data_offsets": [offset, offset + bytes]});
        offset += bytes;
    };
    for TensorEntry { tensors, dtype, .. } in entries {
        for (name, shape) in tensors {
            let bytes = shape.iter().product::<usize>() * dtype.size_in_bytes();
            add(name, json!(dtype.as_str().to_uppercase()), shape, bytes);
        }
    }
    for tensor in copied {
        add(&tensor.name, json!(tensor.dtype()), &tensor.info.shape, tensor.byte_len());
    }
    let mut table = table.to_string().into_bytes();
    table.resize(table.len().next_multiple_of(8), b' ');
    [&(table.len() as u64).to_le_bytes()[..], &table].concat()
}
