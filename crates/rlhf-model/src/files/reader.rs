//! Reads a folder's safetensors, single or sharded, a tensor at a time, so that no file is ever held whole.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Device, Tensor};
use rlhf_core::Sharded;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::Value;

use crate::arch::builder::LANGUAGE_HEAD;
use crate::params::{Id, Params, Ranks};

pub(crate) struct TensorReader {
    /// Those not yet taken, by [`bare`] name.
    tensors: BTreeMap<String, Location>,
}

struct Location {
    file: PathBuf,
    data_start: u64,
    info: TensorInfo,
}

/// A checkpoint saved from the model without its head lacks this prefix.
fn bare(name: &str) -> &str {
    name.strip_prefix("model.").or(name.strip_prefix("transformer.")).unwrap_or(name)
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
                tensors.insert(bare(&name).to_owned(), Location { file: file.clone(), data_start, info: info.clone() });
            }
        }
        Ok(Self { tensors })
    }

    /// A tensor with no place among `params` means that the config describes another model. `tied` is the embedding, if
    /// that is also the head.
    pub fn check_all_used(mut self, params: &Params, tied: Option<Id>) -> Result<()> {
        if let Some(Id(at)) = tied
            && let Some(head) = self.take(LANGUAGE_HEAD, None, &params.shapes[at])?
        {
            let embedding = &params.all[at].value;
            let head = params.ranks.part(Sharded::Parameters, head.to_dtype(embedding.dtype())?)?;
            ensure!(
                head.to_device(embedding.device())?.eq(embedding)?.min_all()?.to_scalar::<u8>()? == 1,
                "`{LANGUAGE_HEAD}` differs from the embedding that it is tied to; set `tie_word_embeddings` to false \
                 in config.json"
            );
        }
        let known: BTreeSet<&str> = params.all.iter().map(|parameter| bare(&parameter.name)).collect();
        let buffers = [".inv_freq", ".attn.bias", ".attn.masked_bias"];
        let is_stray = |name: &&String| {
            *name != LANGUAGE_HEAD && !known.contains(name.as_str()) && !buffers.iter().any(|end| name.ends_with(end))
        };
        match self.tensors.keys().find(is_stray) {
            Some(name) => bail!("the tensor `{name}` has no place in the model that config.json describes"),
            None => Ok(()),
        }
    }

    pub fn take(&mut self, name: &str, alias: Option<&str>, shape: &[usize]) -> Result<Option<Tensor>> {
        let location = self.tensors.remove(bare(name)).or_else(|| self.tensors.remove(alias?));
        let Some(location) = location else { return Ok(None) };
        let found = &location.info.shape;
        ensure!(found == shape, "the tensor `{name}` has shape {found:?}, where config.json calls for {shape:?}");
        location.read().map(Some).with_context(|| format!("cannot read `{name}` from {}", location.file.display()))
    }

    /// The count of those not yet taken.
    pub fn left(&self) -> usize {
        self.tensors.len()
    }

    /// What this rank holds of a float32 tensor that must be there, and that is `what`. It is on the host.
    pub fn take_part(&mut self, name: &str, shape: &[usize], what: Sharded, ranks: &Ranks) -> Result<Tensor> {
        let tensor = self.take(name, None, shape)?.with_context(|| format!("the tensor `{name}` is missing"))?;
        ranks.part(what, tensor.to_dtype(DType::F32)?)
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
        let dtype = match self.info.dtype {
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            other => bail!("its type {other:?} is not supported; use float32, float16 or bfloat16 weights"),
        };
        let (start, end) = self.info.data_offsets;
        let (mut file, mut bytes) = (File::open(&self.file)?, vec![0; end - start]);
        file.seek(SeekFrom::Start(self.data_start + start as u64))?;
        file.read_exact(&mut bytes)?;
        Ok(Tensor::from_raw_buffer(&bytes, dtype, &self.info.shape, &Device::Cpu)?)
    }
}

fn files(folder: &Path) -> Result<Vec<PathBuf>> {
    let (single, index) = (folder.join("model.safetensors"), folder.join("model.safetensors.index.json"));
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
    let (mut file, mut prefix) = (File::open(path)?, [0; 8]);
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
