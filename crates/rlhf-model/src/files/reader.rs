//! Reads the safetensors of a model's folder, single or sharded. It reads one tensor at a time, so no file is ever in
//! memory whole.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use bytemuck::Pod;
use candle_core::{DType, Device, Tensor, WithDType};
use half::{bf16, f16};
use rayon::prelude::*;
use rlhf_core::Sharded;
use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, View};
use serde_json::Value;

use crate::arch::read_config;
use crate::files::fp8::{self, Fp8Config, Scaling};
use crate::files::mxfp4::{BLOCK, dequantize};
use crate::names::{LANGUAGE_HEAD, adapter_key, bare};
use crate::params::form::{StackedPart, StoredForm};
use crate::params::layout::ContiguousRange;
use crate::params::{ParamId, ParamLayout, ParamStore};

/// A tensor is read in chunks of this size, on all threads.
const READ_BYTES: usize = 1 << 20;

pub(crate) struct TensorReader {
    /// The tensors that have not been taken yet. A model's are under their [`bare`] names.
    tensors: BTreeMap<String, StoredTensor>,
    /// Fused tensors that hold two parameters, of which only the first has been taken.
    fused: HashMap<String, Tensor>,
    /// Turns a name into its key in `tensors`.
    key: fn(&str) -> String,
}

/// Where a tensor is stored.
#[derive(Clone)]
pub(crate) struct StoredTensor {
    pub name: String,
    file: PathBuf,
    data_start: u64,
    pub info: TensorInfo,
    /// An FP8 weight's scales, which are applied whenever it is read.
    fp8: Option<(Box<StoredTensor>, Scaling)>,
}

impl TensorReader {
    pub fn open(folder: &Path) -> Result<Self> {
        let mut reader = Self::of_files(files(folder)?)?;
        if reader.tensors.values().any(|tensor| tensor.info.dtype == Dtype::F8_E4M3) {
            let config = read_config(folder)?;
            if let Some(config) = Fp8Config::read(&config)? {
                reader.attach_scales(&config)?;
            }
        }
        Ok(reader)
    }

    /// Moves each FP8 weight's scales into it, so that the checkpoint has the tensors of an unquantized one.
    fn attach_scales(&mut self, config: &Fp8Config) -> Result<()> {
        self.tensors.retain(|name, _| !fp8::is_activation_scale(name));
        let weights: Vec<_> = self.tensors.extract_if(.., |_, tensor| tensor.info.dtype == Dtype::F8_E4M3).collect();
        for (name, mut weight) in weights {
            let scales = fp8::scale_names(&name).iter().find_map(|name| self.tensors.remove(name));
            let scales = scales.with_context(|| {
                format!("the FP8 tensor `{0}` has no scales, such as `{0}_scale_inv` or `{0}_scale`", weight.name)
            })?;
            let scale_dtype = DType::try_from(scales.info.dtype).unwrap_or(DType::F32);
            let scaling = config.scaling(&weight.name, &weight.info.shape, &scales.info.shape, scale_dtype)?;
            weight.fp8 = Some((Box::new(scales), scaling));
            self.tensors.insert(name, weight);
        }
        Ok(())
    }

    pub fn of_files(files: impl IntoIterator<Item = PathBuf>) -> Result<Self> {
        let mut tensors = BTreeMap::new();
        for file in files {
            let (metadata, data_start) = header(&file).with_context(|| format!("cannot read {}", file.display()))?;
            for (name, info) in metadata.tensors() {
                tensors.insert(
                    bare(&name).to_owned(),
                    StoredTensor { name: name.clone(), file: file.clone(), data_start, info: info.clone(), fp8: None },
                );
            }
        }
        Ok(Self { tensors, fused: HashMap::new(), key: |name| bare(name).into() })
    }

    /// Opens an adapter's file. `rename` turns the name of each of its tensors into an [`adapter_key`].
    pub fn of_adapter(file: PathBuf, rename: impl Fn(&str) -> String) -> Result<Self> {
        let tensors = Self::of_files([file])?.tensors.into_values().map(|tensor| (rename(&tensor.name), tensor));
        Ok(Self { tensors: tensors.collect(), fused: HashMap::new(), key: adapter_key })
    }

    /// Lets a checkpoint with tied weights load into a model that has a separate `embedding` and head.
    pub fn untie(&mut self, embedding: &str) {
        let names = [bare(embedding), LANGUAGE_HEAD];
        if let Some(tensor) = names.iter().find_map(|&name| self.tensors.get(name)).cloned() {
            self.tensors.extend(names.map(|name| (name.into(), tensor.clone())));
        }
    }

    /// Removes the tensors whose bare names have one of these prefixes, and returns them in order of name.
    pub fn mark_unused(&mut self, prefixes: &[String]) -> Vec<StoredTensor> {
        let matches = |name: &String, _: &mut StoredTensor| prefixes.iter().any(|start| name.starts_with(start));
        self.tensors.extract_if(.., matches).map(|(_, location)| location).collect()
    }

    /// Reads this rank's part of a parameter, from the first of its forms that the checkpoint has.
    pub fn take_parameter(
        &mut self,
        name: &str,
        alias: Option<&str>,
        place: &ParamLayout,
        forms: &[StoredForm],
    ) -> Result<Option<Tensor>> {
        let shape = &place.full_shape;
        if let [StoredForm::Plain | StoredForm::Buffer] = forms {
            return self.take_local(name, alias, place, Sharded::Parameters);
        }
        for form in forms {
            let tensors = form.tensors(name, shape);
            let found = match form {
                StoredForm::Plain | StoredForm::Buffer => self.take(name, alias, shape)?,
                StoredForm::Stacked(stacked) => {
                    let (stored_name, stored_shape) = &tensors[0];
                    let stored = self.take_stacked(stored_name, stored_shape, stacked.part)?;
                    stored.map(|stored| stacked.take(&stored, shape)).transpose()?
                }
                StoredForm::Unstored => None,
                StoredForm::Chunks { .. } => self.take_concatenated(&tensors)?,
                StoredForm::SeparateAdapters { padding: [before, after], .. } => {
                    self.take_concatenated(&tensors)?.map(|rows| rows.pad_with_zeros(1, *before, *after)).transpose()?
                }
            };
            if let Some(whole) = found {
                return place.local_part(Sharded::Parameters, whole).map(Some);
            }
        }
        Ok(None)
    }

    /// Concatenates the rows of these tensors, unless the first is missing.
    fn take_concatenated(&mut self, tensors: &[(String, Vec<usize>)]) -> Result<Option<Tensor>> {
        if !self.tensors.contains_key(&(self.key)(&tensors[0].0)) {
            return Ok(None);
        }
        let each = tensors.iter().map(|(name, shape)| self.take_required(name, shape));
        Ok(Some(Tensor::cat(&each.collect::<Result<Vec<_>>>()?, 0)?))
    }

    fn take_stacked(&mut self, name: &str, shape: &[usize], part: StackedPart) -> Result<Option<Tensor>> {
        if let Some(tensor) = self.fused.remove(name) {
            return Ok(Some(tensor));
        }
        let tensor = match self.take(name, None, shape)? {
            Some(tensor) => Some(tensor),
            None => self.take_mxfp4(name, shape)?,
        };
        if let Some(tensor) = &tensor
            && part != StackedPart::All
        {
            self.fused.insert(name.into(), tensor.clone());
        }
        Ok(tensor)
    }

    /// Reads an MXFP4 tensor as `[experts, inputs, outputs]`. Its blocks run along the inputs.
    fn take_mxfp4(&mut self, name: &str, shape: &[usize]) -> Result<Option<Tensor>> {
        let [blocks, scales] = ["blocks", "scales"].map(|end| self.tensors.remove(&format!("{}_{end}", bare(name))));
        let (Some(blocks), Some(scales), &[experts, inputs, outputs]) = (blocks, scales, shape) else {
            return Ok(None);
        };
        let wanted = [experts, outputs, inputs / BLOCK, BLOCK / 2];
        for (StoredTensor { name, info, .. }, wanted) in [(&blocks, &wanted[..]), (&scales, &wanted[..3])] {
            ensure!(
                info.dtype == Dtype::U8 && info.shape == wanted && inputs.is_multiple_of(BLOCK),
                "the tensor `{name}` is {:?} of shape {:?}, where config.json calls for U8 of {wanted:?}",
                info.dtype,
                info.shape
            );
        }
        Ok(Some(dequantize(&blocks.bytes()?, &scales.bytes()?)?.reshape((experts, outputs, inputs))?.t()?))
    }

    fn take_required(&mut self, name: &str, shape: &[usize]) -> Result<Tensor> {
        self.take(name, None, shape)?.with_context(|| format!("the tensor `{name}` is missing"))
    }

    /// Fails if the checkpoint has a tensor that is not among the parameters' `names`, because the config then
    /// describes another model. `tied` is the embedding, if it is also the head.
    pub fn check_all_used(
        mut self,
        params: &ParamStore,
        names: impl Iterator<Item = String>,
        tied: Option<ParamId>,
    ) -> Result<()> {
        if let Some(ParamId(at)) = tied
            && let Some(head) = self.take_local(LANGUAGE_HEAD, None, &params.places[at], Sharded::Parameters)?
        {
            let embedding = &params.all[at].value;
            let head = head.to_dtype(embedding.dtype())?;
            ensure!(
                head.to_device(embedding.device())?.eq(embedding)?.min_all()?.to_scalar::<u8>()? == 1,
                "`{LANGUAGE_HEAD}` differs from the embedding that it is tied to; set `tie_word_embeddings` to false \
                 in config.json"
            );
        }
        // Tensors that are shared with another loaded model were never taken, but they are still expected.
        let known: BTreeSet<String> = names.map(|name| bare(&name).into()).collect();
        let buffers = [".inv_freq", ".attn.bias", ".attn.masked_bias"];
        let is_unexpected = |name: &&String| {
            let unpacked = ["_blocks", "_scales"].iter().find_map(|end| name.strip_suffix(end)).unwrap_or(name);
            *name != LANGUAGE_HEAD && !known.contains(unpacked) && !buffers.iter().any(|end| name.ends_with(end))
        };
        match self.tensors.keys().find(is_unexpected) {
            Some(name) => bail!("the tensor `{name}` has no place in the model that config.json describes"),
            None => Ok(()),
        }
    }

    pub fn take(&mut self, name: &str, alias: Option<&str>, shape: &[usize]) -> Result<Option<Tensor>> {
        self.take_with(name, alias, shape, StoredTensor::read)
    }

    /// Reads only this rank's part of a tensor of this `kind`, so that hundreds of ranks can load concurrently.
    fn take_local(
        &mut self,
        name: &str,
        alias: Option<&str>,
        place: &ParamLayout,
        kind: Sharded,
    ) -> Result<Option<Tensor>> {
        let runs = place.held_ranges(kind);
        let shape = place.local_shape(kind);
        self.take_with(name, alias, &place.full_shape, |location| location.read_runs(&runs, &shape))
    }

    fn take_with(
        &mut self,
        name: &str,
        alias: Option<&str>,
        shape: &[usize],
        read: impl FnOnce(&StoredTensor) -> Result<Tensor>,
    ) -> Result<Option<Tensor>> {
        let location = self.tensors.remove(&(self.key)(name)).or_else(|| self.tensors.remove(alias?));
        let Some(location) = location else { return Ok(None) };
        let found = &location.info.shape;
        ensure!(found == shape, "the tensor `{name}` has shape {found:?}, where config.json calls for {shape:?}");
        read(&location).map(Some).with_context(|| format!("cannot read `{name}` from {}", location.file.display()))
    }

    /// The number of tensors that have not been taken yet.
    pub fn remaining(&self) -> usize {
        self.tensors.len()
    }

    /// Reads this rank's part of a required tensor of this `kind`, as float32 on the host.
    pub fn take_float32(&mut self, name: &str, place: &ParamLayout, kind: Sharded) -> Result<Tensor> {
        let tensor =
            self.take_local(name, None, place, kind)?.with_context(|| format!("the tensor `{name}` is missing"))?;
        Ok(tensor.to_dtype(DType::F32)?)
    }

    /// Reads every tensor except the `position_ids` buffers, which are not weights.
    pub fn take_all(self) -> Result<HashMap<String, Tensor>> {
        let read = |(name, location): (String, StoredTensor)| {
            let tensor =
                location.read().with_context(|| format!("cannot read `{name}` from {}", location.file.display()))?;
            Ok((name, tensor))
        };
        self.tensors.into_iter().filter(|(name, _)| !name.ends_with("position_ids")).map(read).collect()
    }
}

impl StoredTensor {
    fn read(&self) -> Result<Tensor> {
        self.read_runs(
            &[ContiguousRange { held: 0..self.info.shape.iter().product(), start_in_whole: 0 }],
            &self.info.shape,
        )
    }

    /// Reads these runs of elements into a tensor of this shape. Elements outside the runs are zero.
    fn read_runs(&self, runs: &[ContiguousRange], shape: &[usize]) -> Result<Tensor> {
        if let Some((scales, scaling)) = &self.fp8 {
            let codes = self.read_elements(runs, shape)?;
            let scales = scales.read_scales().with_context(|| format!("cannot read its scales `{}`", scales.name))?;
            return Ok(scaling.dequantize(&codes, runs, &scales)?.reshape(shape)?);
        }
        match self.info.dtype {
            Dtype::F32 => self.read_runs_as::<f32>(runs, shape),
            Dtype::F16 => self.read_runs_as::<f16>(runs, shape),
            Dtype::BF16 => self.read_runs_as::<bf16>(runs, shape),
            Dtype::F8_E4M3 => {
                bail!("it is FP8, but config.json has no `quantization_config` that describes its scales")
            }
            other => bail!("its type {other:?} is not supported; use float32, float16 or bfloat16 weights"),
        }
    }

    fn read_runs_as<T: WithDType + Pod>(&self, runs: &[ContiguousRange], shape: &[usize]) -> Result<Tensor> {
        Ok(Tensor::from_vec(self.read_elements::<T>(runs, shape)?, shape, &Device::Cpu)?)
    }

    fn read_scales(&self) -> Result<Vec<f32>> {
        match self.info.dtype {
            Dtype::F8_E8M0 | Dtype::U8 => Ok(self.bytes()?.into_iter().map(fp8::ue8m0).collect()),
            _ => Ok(self.read()?.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?),
        }
    }

    fn read_elements<T: Pod + Send>(&self, runs: &[ContiguousRange], shape: &[usize]) -> Result<Vec<T>> {
        let file = File::open(&self.file)?;
        let mut values = vec![T::zeroed(); shape.iter().product()];
        for ContiguousRange { held, start_in_whole } in runs {
            let start = self.data_start + (self.info.data_offsets.0 + start_in_whole * size_of::<T>()) as u64;
            let chunks = bytemuck::cast_slice_mut(&mut values[held.clone()]).par_chunks_mut(READ_BYTES).enumerate();
            chunks.try_for_each(|(index, bytes)| file.read_exact_at(bytes, start + (index * READ_BYTES) as u64))?;
        }
        Ok(values)
    }

    /// The type of the elements in [`bytes`](Self::bytes).
    pub fn dtype(&self) -> Dtype {
        self.fp8.as_ref().map_or(self.info.dtype, |(_, scaling)| scaling.dtype.into())
    }

    pub fn byte_len(&self) -> usize {
        self.info.shape.iter().product::<usize>() * self.dtype().bitsize() / 8
    }

    /// The bytes as they are stored, or those of the dequantized values if the tensor is FP8.
    pub fn bytes(&self) -> Result<Vec<u8>> {
        if self.fp8.is_some() {
            return Ok(self.read()?.data().into_owned());
        }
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

/// Returns a file's table of tensors, and the offset at which their data starts.
fn header(path: &Path) -> Result<(Metadata, u64)> {
    const TRUNCATED: &str = "it is cut short, or is not a safetensors file; download or copy it again";
    let mut file = File::open(path)?;
    let mut prefix = [0; 8];
    let size = file.metadata()?.len();
    file.read_exact(&mut prefix).context(TRUNCATED)?;
    ensure!(&prefix != b"version ", "it is a Git LFS pointer, not the weights; run `git lfs pull`");
    let length = u64::from_le_bytes(prefix);
    ensure!(length <= (size - 8).min(100 << 20), TRUNCATED);
    let mut json = vec![0; length as usize];
    file.read_exact(&mut json)?;
    let metadata: Metadata = serde_json::from_slice(&json).context("its header is damaged")?;
    ensure!(metadata.data_len() as u64 <= size - 8 - length, TRUNCATED);
    Ok((metadata, 8 + length))
}
