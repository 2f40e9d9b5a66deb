//! Reads a folder's safetensors, single or sharded, a tensor at a time, so that no file is ever held whole.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Device, Tensor};
use rlhf_core::Sharded;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::Value;

use crate::arch::builder::LANGUAGE_HEAD;
use crate::files::mxfp4::{BLOCK, widen};
use crate::params::form::{Form, Part};
use crate::params::place::Run;
use crate::params::{Id, Params, Place};

pub(crate) struct TensorReader {
    /// Those not yet taken, by [`bare`] name.
    tensors: BTreeMap<String, Location>,
    /// Those that two parameters share, of which the first has been taken.
    halved: HashMap<String, Tensor>,
}

pub(crate) struct Location {
    pub name: String,
    file: PathBuf,
    data_start: u64,
    pub info: TensorInfo,
}

/// Without the modules that only wrap a decoder, which differ with the class that saved it.
pub(crate) fn bare(name: &str) -> &str {
    ["base_model.", "model.", "transformer.", "language_model."]
        .iter()
        .find_map(|start| name.strip_prefix(start))
        .map_or(name, bare)
}

impl TensorReader {
    pub fn open(folder: &Path) -> Result<Self> {
        Self::of_files(files(folder)?)
    }

    pub fn of_files(files: impl IntoIterator<Item = PathBuf>) -> Result<Self> {
        let mut tensors = BTreeMap::new();
        for file in files {
            let (metadata, data_start) = header(&file).with_context(|| format!("cannot read {}", file.display()))?;
            for (name, info) in metadata.tensors() {
                tensors.insert(
                    bare(&name).to_owned(),
                    Location { name: name.clone(), file: file.clone(), data_start, info: info.clone() },
                );
            }
        }
        Ok(Self { tensors, halved: HashMap::new() })
    }

    /// Those whose bare names begin in one of these ways, in order.
    pub fn set_aside(&mut self, starts: &[String]) -> Vec<Location> {
        let is_meant = |name: &String, _: &mut Location| starts.iter().any(|start| name.starts_with(start));
        self.tensors.extract_if(.., is_meant).map(|(_, location)| location).collect()
    }

    /// What this rank holds of a parameter, from the first of its forms that the checkpoint has.
    pub fn take_parameter(
        &mut self,
        name: &str,
        alias: Option<&str>,
        place: &Place,
        forms: &[Form],
    ) -> Result<Option<Tensor>> {
        let shape = &place.whole;
        if let [Form::Plain | Form::Buffer] = forms {
            return self.take_held(name, alias, place, Sharded::Parameters);
        }
        for form in forms {
            let tensors = form.tensors(name, shape);
            let found = match form {
                Form::Plain | Form::Buffer => self.take(name, alias, shape)?,
                Form::Stacked(stacked) => {
                    self.take_stacked(&tensors[0], stacked.part)?.map(|it| stacked.take(&it, shape)).transpose()?
                }
                Form::Each { .. } if !self.tensors.contains_key(bare(&tensors[0].0)) => None,
                Form::Each { .. } => {
                    let each = tensors.iter().map(|(name, shape)| self.take_required(name, shape));
                    Some(Tensor::cat(&each.collect::<Result<Vec<_>>>()?, 0)?)
                }
            };
            if let Some(whole) = found {
                return place.part(Sharded::Parameters, whole).map(Some);
            }
        }
        Ok(None)
    }

    fn take_stacked(&mut self, (name, shape): &(String, Vec<usize>), part: Part) -> Result<Option<Tensor>> {
        if let Some(tensor) = self.halved.remove(name) {
            return Ok(Some(tensor));
        }
        let tensor = self.take(name, None, shape)?.map_or_else(|| self.take_mxfp4(name, shape), |it| Ok(Some(it)))?;
        self.halved.extend(tensor.clone().filter(|_| part != Part::All).map(|tensor| (name.clone(), tensor)));
        Ok(tensor)
    }

    /// One of `[experts, inputs, outputs]`. Its blocks run along the inputs.
    fn take_mxfp4(&mut self, name: &str, shape: &[usize]) -> Result<Option<Tensor>> {
        let [blocks, scales] = ["blocks", "scales"].map(|end| self.tensors.remove(&format!("{}_{end}", bare(name))));
        let (Some(blocks), Some(scales), &[experts, inputs, outputs]) = (blocks, scales, shape) else {
            return Ok(None);
        };
        let wanted = [experts, outputs, inputs / BLOCK, BLOCK / 2];
        for (Location { name, info, .. }, wanted) in [(&blocks, &wanted[..]), (&scales, &wanted[..3])] {
            ensure!(
                info.dtype == Dtype::U8 && info.shape == wanted && inputs.is_multiple_of(BLOCK),
                "the tensor `{name}` is {:?} of shape {:?}, where config.json calls for U8 of {wanted:?}",
                info.dtype,
                info.shape
            );
        }
        Ok(Some(widen(&blocks.bytes()?, &scales.bytes()?)?.reshape((experts, outputs, inputs))?.t()?))
    }

    fn take_required(&mut self, name: &str, shape: &[usize]) -> Result<Tensor> {
        self.take(name, None, shape)?.with_context(|| format!("the tensor `{name}` is missing"))
    }

    /// A tensor that has none of the parameters' `names` means that the config describes another model. `tied` is
    /// the embedding, if that is also the head.
    pub fn check_all_used(
        mut self,
        params: &Params,
        names: impl Iterator<Item = String>,
        tied: Option<Id>,
    ) -> Result<()> {
        if let Some(Id(at)) = tied
            && let Some(head) = self.take_held(LANGUAGE_HEAD, None, &params.places[at], Sharded::Parameters)?
        {
            let embedding = &params.all[at].value;
            let head = head.to_dtype(embedding.dtype())?;
            ensure!(
                head.to_device(embedding.device())?.eq(embedding)?.min_all()?.to_scalar::<u8>()? == 1,
                "`{LANGUAGE_HEAD}` differs from the embedding that it is tied to; set `tie_word_embeddings` to false \
                 in config.json"
            );
        }
        // What another model shares was not read.
        let known: BTreeSet<String> = names.map(|name| bare(&name).into()).collect();
        let buffers = [".inv_freq", ".attn.bias", ".attn.masked_bias"];
        let is_stray = |name: &&String| {
            let unpacked = ["_blocks", "_scales"].iter().find_map(|end| name.strip_suffix(end)).unwrap_or(name);
            *name != LANGUAGE_HEAD && !known.contains(unpacked) && !buffers.iter().any(|end| name.ends_with(end))
        };
        match self.tensors.keys().find(is_stray) {
            Some(name) => bail!("the tensor `{name}` has no place in the model that config.json describes"),
            None => Ok(()),
        }
    }

    pub fn take(&mut self, name: &str, alias: Option<&str>, shape: &[usize]) -> Result<Option<Tensor>> {
        self.take_with(name, alias, shape, Location::read)
    }

    /// It reads no more than this rank holds of a tensor that is `what`, so hundreds of ranks can load at once.
    fn take_held(&mut self, name: &str, alias: Option<&str>, place: &Place, what: Sharded) -> Result<Option<Tensor>> {
        let runs = place.held_runs(what);
        let shape = place.held_shape(what);
        self.take_with(name, alias, &place.whole, |location| location.read_runs(&runs, &shape))
    }

    fn take_with(
        &mut self,
        name: &str,
        alias: Option<&str>,
        shape: &[usize],
        read: impl FnOnce(&Location) -> Result<Tensor>,
    ) -> Result<Option<Tensor>> {
        let location = self.tensors.remove(bare(name)).or_else(|| self.tensors.remove(alias?));
        let Some(location) = location else { return Ok(None) };
        let found = &location.info.shape;
        ensure!(found == shape, "the tensor `{name}` has shape {found:?}, where config.json calls for {shape:?}");
        read(&location).map(Some).with_context(|| format!("cannot read `{name}` from {}", location.file.display()))
    }

    /// The count of those not yet taken.
    pub fn left(&self) -> usize {
        self.tensors.len()
    }

    /// What this rank holds of a float32 tensor that must be there, and that is `what`. It is on the host.
    pub fn take_part(&mut self, name: &str, place: &Place, what: Sharded) -> Result<Tensor> {
        Ok(self
            .take_held(name, None, place, what)?
            .with_context(|| format!("the tensor `{name}` is missing"))?
            .to_dtype(DType::F32)?)
    }

    /// All but the buffers of positions, which are not weights.
    pub fn take_all(self) -> Result<HashMap<String, Tensor>> {
        let read = |(name, location): (String, Location)| {
            let tensor =
                location.read().with_context(|| format!("cannot read `{name}` from {}", location.file.display()))?;
            Ok((name, tensor))
        };
        self.tensors.into_iter().filter(|(name, _)| !name.ends_with("position_ids")).map(read).collect()
    }
}

impl Location {
    fn read(&self) -> Result<Tensor> {
        self.read_runs(&[Run { held: 0..self.info.shape.iter().product(), start_in_whole: 0 }], &self.info.shape)
    }

    /// Into a tensor of this shape, with zeros where no run goes.
    fn read_runs(&self, runs: &[Run], shape: &[usize]) -> Result<Tensor> {
        let dtype = match self.info.dtype {
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            other => bail!("its type {other:?} is not supported; use float32, float16 or bfloat16 weights"),
        };
        let file = File::open(&self.file)?;
        let width = dtype.size_in_bytes();
        let start = self.info.data_offsets.0;
        let mut bytes = vec![0; shape.iter().product::<usize>() * width];
        for Run { held, start_in_whole } in runs {
            let offset = self.data_start + (start + start_in_whole * width) as u64;
            file.read_exact_at(&mut bytes[held.start * width..held.end * width], offset)?;
        }
        Ok(Tensor::from_raw_buffer(&bytes, dtype, shape, &Device::Cpu)?)
    }

    pub fn bytes(&self) -> Result<Vec<u8>> {
        let (start, end) = self.info.data_offsets;
        let mut file = File::open(&self.file)?;
        let mut bytes = vec![0; end - start];
        file.seek(SeekFrom::Start(self.data_start + start as u64))?;
        file.read_exact(&mut bytes)?;
        Ok(bytes)
    }
}

fn files(folder: &Path) -> Result<Vec<PathBuf>> {
    let single = folder.join("model.safetensors");
    let index = folder.join("model.safetensors.index.json");
    if single.exists() {
        return Ok(vec![single]);
    }
    ensure!(
        index.exists(),
        "it has neither model.safetensors nor model.safetensors.index.json; pickle weights (.bin) are not read, so \
         save the model again with transformers' save_pretrained"
    );
    let read = || -> Result<Vec<PathBuf>> {
        let index: Value = serde_json::from_slice(&std::fs::read(&index)?)?;
        let names =
            index["weight_map"].as_object().context("it has no `weight_map`")?.values().filter_map(Value::as_str);
        Ok(names.collect::<BTreeSet<_>>().into_iter().map(|name| folder.join(name)).collect())
    };
    read().with_context(|| format!("cannot read {}", index.display()))
}

/// A file's table of tensors, and where their data starts.
fn header(path: &Path) -> Result<(Metadata, u64)> {
    const CUT_SHORT: &str = "it is cut short, or is not a safetensors file; download or copy it again";
    let mut file = File::open(path)?;
    let mut prefix = [0; 8];
    let size = file.metadata()?.len();
    file.read_exact(&mut prefix).context(CUT_SHORT)?;
    ensure!(&prefix != b"version ", "it is a Git LFS pointer, not the weights; run `git lfs pull`");
    let length = u64::from_le_bytes(prefix);
    ensure!(length <= (size - 8).min(100 << 20), CUT_SHORT);
    let mut json = vec![0; length as usize];
    file.read_exact(&mut json)?;
    let metadata: Metadata = serde_json::from_slice(&json).context("its header is damaged")?;
    ensure!(metadata.data_len() as u64 <= size - 8 - length, CUT_SHORT);
    Ok((metadata, 8 + length))
}
