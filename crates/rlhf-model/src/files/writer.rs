//! Writes one safetensors file from all ranks at once, a tensor at a time. Each rank writes its own bytes of each
//! tensor, so the file is the same for any number of ranks, and none ever holds all of it.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};
use candle_core::{DType, Tensor};
use rlhf_core::Sharded;
use rlhf_dist::Group;
use safetensors::View;
use serde_json::json;

use crate::files::reader::Location;
use crate::params::Place;
use crate::params::place::Run;

/// Values to write, as one tensor or as several end to end. `part` gives what this rank holds of them.
pub(crate) struct TensorEntry<'a> {
    /// The name and shape of each.
    pub tensors: Vec<(String, Vec<usize>)>,
    pub dtype: DType,
    pub part: Box<dyn FnOnce() -> Result<Holding<'a>> + 'a>,
}

pub(crate) enum Holding<'a> {
    Whole(Tensor),
    /// Of a tensor of that kind.
    Part(&'a Tensor, &'a Place, Sharded),
}

impl<'a> TensorEntry<'a> {
    /// In float32. `held` is this rank's part of a tensor that is `what`.
    pub fn new(name: String, place: &'a Place, held: &'a Tensor, what: Sharded) -> Self {
        let part = Box::new(move || Ok(Holding::Part(held, place, what)));
        Self { tensors: vec![(name, place.whole.clone())], dtype: DType::F32, part }
    }

    fn count(&self) -> usize {
        self.tensors.iter().map(|(_, shape)| shape.iter().product::<usize>()).sum()
    }
}

/// The `copied` tensors of other files follow the entries.
pub(crate) fn write_tensors(path: &Path, entries: Vec<TensorEntry>, copied: &[Location], world: Group) -> Result<()> {
    let header = header(&entries, copied);
    let write = || {
        world.lead(|| Ok(File::create(path)?.write_all(&header)?))?;
        let file = File::options().write(true).open(path)?;
        let mut offset = header.len();
        for entry in entries {
            let count = entry.count();
            let width = entry.dtype.size_in_bytes();
            let (held, runs, holders) = match (entry.part)()? {
                Holding::Whole(whole) => (whole, vec![Run { held: 0..count, start_in_whole: 0 }], Vec::from([world])),
                Holding::Part(held, place, what) => {
                    let shards = Some(place.sharding.shards).filter(|_| !place.sharding.divides(what));
                    (
                        held.clone(),
                        place.owned_runs(what),
                        shards.into_iter().chain([place.sharding.replicas]).collect(),
                    )
                }
            };
            // Ranks that hold the same values divide the writing of them.
            let [start, end] = holders.iter().fold([0, held.elem_count()], |[start, end], group| {
                [0, 1].map(|next| start + (end - start) * (group.rank() + next) / group.size())
            });
            if start < end && !runs.is_empty() {
                let values = held.flatten_all()?.narrow(0, start, end - start)?.to_dtype(entry.dtype)?;
                let bytes = values.data();
                for Run { held, start_in_whole } in
                    runs.iter().filter(|run| run.held.start < end && start < run.held.end)
                {
                    let own = held.start.max(start)..held.end.min(end);
                    let place = offset + (start_in_whole + own.start - held.start) * width;
                    file.write_all_at(&bytes[(own.start - start) * width..(own.end - start) * width], place as u64)?;
                }
            }
            offset += count * width;
        }
        for (at, tensor) in copied.iter().enumerate() {
            if at % world.size() == world.rank() {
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
    let mut table = json!({"__metadata__": {"format": "pt"}});
    let mut offset = 0;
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
