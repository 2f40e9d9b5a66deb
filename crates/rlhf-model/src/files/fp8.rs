//! FP8 checkpoints, with `quant_method` `fp8` or `compressed-tensors`. A weight is stored as e4m3 values, with one scale
//! for the whole tensor, for each output channel or for each block. Loading dequantizes it as transformers does: it
//! multiplies each value by its scale in float32, and rounds the product to the config's `dtype`.

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Device, Tensor, WithDType};
use float8::F8E4M3;
use half::{bf16, f16};
use rayon::prelude::*;
use serde_json::{Map, Value};

use crate::params::layout::ContiguousRange;

const CONFIG_KEY: &str = "quantization_config";
/// transformers' default for `weight_block_size`.
const DEFAULT_BLOCK: [usize; 2] = [128, 128];
/// The number of elements that a thread dequantizes at a time.
const CHUNK: usize = 1 << 16;

/// What a model's config says about its FP8 weights.
pub(crate) struct Fp8Config {
    /// The declared block sizes, `[rows, columns]`. Each group of a compressed-tensors config can have its own.
    blocks: Vec<[usize; 2]>,
    is_compressed_tensors: bool,
    /// The type that weights are dequantized to.
    dtype: DType,
}

/// The `quantization_config` of a model, which a multimodal one may keep in its `text_config`.
pub(crate) fn quantization_config(config: &Map<String, Value>) -> Option<&Value> {
    outer_or_text_field(config, CONFIG_KEY)
}

/// The config of the model once its weights are dequantized.
pub(crate) fn dequantized_config(config: &Map<String, Value>) -> Map<String, Value> {
    let mut config = config.clone();
    config.shift_remove(CONFIG_KEY);
    for part in config.values_mut().filter_map(Value::as_object_mut) {
        part.shift_remove(CONFIG_KEY);
    }
    config
}

fn outer_or_text_field<'a>(config: &'a Map<String, Value>, key: &str) -> Option<&'a Value> {
    let in_text = config.get("text_config").and_then(|text| text.get(key));
    [config.get(key), in_text].into_iter().flatten().find(|value| !value.is_null())
}

impl Fp8Config {
    /// Returns `None` unless the config names a method that can hold FP8 weights. Fails if it then describes others.
    pub fn read(config: &Map<String, Value>) -> Result<Option<Self>> {
        let Some(quantization) = quantization_config(config) else { return Ok(None) };
        let (blocks, is_compressed_tensors) = match quantization["quant_method"].as_str() {
            Some("fp8") => (fine_grained_blocks(quantization), false),
            Some("compressed-tensors") => (compressed_tensors_blocks(quantization), true),
            _ => return Ok(None),
        };
        let blocks =
            blocks.with_context(|| format!("`{CONFIG_KEY}` is not supported; use FP8 or unquantised weights"))?;
        let dtype = ["dtype", "torch_dtype"].iter().find_map(|key| outer_or_text_field(config, key));
        let dtype = match dtype.and_then(Value::as_str) {
            Some("bfloat16") => DType::BF16,
            Some("float16") => DType::F16,
            _ => DType::F32,
        };
        Ok(Some(Self { blocks, is_compressed_tensors, dtype }))
    }

    /// Matches the weight `name` to its scales, of which only the shape and the type are needed.
    pub fn scaling(&self, name: &str, shape: &[usize], scale_shape: &[usize], scale_dtype: DType) -> Result<Scaling> {
        let mismatch = || {
            format!(
                "the FP8 tensor `{name}` of shape {shape:?} has scales of shape {scale_shape:?}, which fit neither \
                 the tensor, its rows nor the block size in config.json"
            )
        };
        let (experts, size) = match *shape {
            [rows, columns] => (1, [rows, columns]),
            [experts, rows, columns] => (experts, [rows, columns]),
            _ => bail!("the FP8 tensor `{name}` has shape {shape:?}; only matrices can be FP8"),
        };
        let (grids, grid) = match (shape.len(), scale_shape) {
            (_, []) => (1, [1, 1]),
            (2, &[rows]) => (1, [rows, 1]),
            (3, &[grids]) => (grids, [1, 1]),
            (2, &[rows, columns]) => (1, [rows, columns]),
            (3, &[grids, rows, columns]) => (grids, [rows, columns]),
            _ => bail!(mismatch()),
        };
        let is_empty = shape.contains(&0) || scale_shape.contains(&0);
        ensure!(!is_empty && (grids == 1 || grids == experts), mismatch());

        // A declared size comes first, because a grid with partial last blocks can also divide the matrix evenly.
        let declared =
            self.blocks.iter().copied().find(|block| [0, 1].map(|axis| size[axis].div_ceil(block[axis])) == grid);
        let is_even = size[0].is_multiple_of(grid[0]) && size[1].is_multiple_of(grid[1]);
        let even = is_even.then(|| [size[0] / grid[0], size[1] / grid[1]]);
        let block = declared.or(even).with_context(mismatch)?;

        // compressed-tensors multiplies in the scales' type. transformers dequantizes routed experts without it.
        let is_in_scale_dtype = self.is_compressed_tensors && !name.contains(".experts.");
        let product_dtype = if is_in_scale_dtype { scale_dtype } else { DType::F32 };
        Ok(Scaling { size, block, grid, grids, product_dtype, dtype: self.dtype })
    }
}

fn fine_grained_blocks(quantization: &Value) -> Result<Vec<[usize; 2]>> {
    require(quantization, "fmt", &["e4m3"])?;
    require(quantization, "expert_dtype", &["fp8"])?;
    Ok(vec![block_size(quantization, "weight_block_size")?.unwrap_or(DEFAULT_BLOCK)])
}

fn compressed_tensors_blocks(quantization: &Value) -> Result<Vec<[usize; 2]>> {
    const FORMATS: [&str; 2] = ["float-quantized", "naive-quantized"];
    require(quantization, "format", &FORMATS)?;
    require(&quantization["sparsity_config"], "format", &["dense"]).context("`sparsity_config`")?;
    let has_transforms = quantization["transform_config"].as_object().is_some_and(|config| !config.is_empty());
    ensure!(!has_transforms, "it has a `transform_config`, so its weights are rotated");
    let groups = quantization["config_groups"].as_object().context("it has no `config_groups`")?;
    let mut blocks = Vec::new();
    for (name, group) in groups {
        require(group, "format", &FORMATS)?;
        let weights = &group["weights"];
        if weights.is_null() {
            continue;
        }
        let kind = weights["type"].as_str().unwrap_or("int");
        let bits = weights["num_bits"].as_u64().unwrap_or(8);
        ensure!(kind == "float" && bits == 8, "the group `{name}` has {kind}{bits} weights");
        ensure!(weights["symmetric"] != false, "the group `{name}` is not `symmetric`");
        blocks.extend(block_size(weights, "block_structure")?);
    }
    Ok(blocks)
}

/// Rejects a field that is present with a value that is not `supported`.
fn require(object: &Value, key: &str, supported: &[&str]) -> Result<()> {
    let value = &object[key];
    ensure!(value.is_null() || supported.iter().any(|name| value == name), "its `{key}` is {value}");
    Ok(())
}

fn block_size(object: &Value, key: &str) -> Result<Option<[usize; 2]>> {
    let value = &object[key];
    match serde_json::from_value::<Option<[usize; 2]>>(value.clone()) {
        Ok(block) if block.is_none_or(|block| !block.contains(&0)) => Ok(block),
        _ => bail!("its `{key}` is {value}, not two positive integers"),
    }
}

/// The names that the scales of the weight `name` can have. `_scale_inv` is multiplied too, despite its name.
pub(crate) fn scale_names(name: &str) -> Vec<String> {
    let mut names = vec![format!("{name}_scale_inv"), format!("{name}_scale")];
    if let Some(module) = name.strip_suffix(".weight") {
        names.extend([format!("{module}.scale"), format!("{module}.qscale_weight")]);
    }
    names
}

/// Whether a tensor only serves to quantize activations or the KV cache, which stay unquantized here.
pub(crate) fn is_activation_scale(name: &str) -> bool {
    let ends = ["activation_scale", ".input_scale", ".output_scale", ".qscale_act"];
    let attention_ends = [".q_scale", ".k_scale", ".v_scale", ".kv_scale"];
    ends.iter().chain(&attention_ends).any(|end| name.ends_with(end))
}

/// The value of a ue8m0 scale, whose byte is an exponent plus 127.
pub(crate) fn ue8m0(byte: u8) -> f32 {
    2f64.powi(i32::from(byte) - 127) as f32
}

/// Which scale each element of one FP8 weight has. The weight is a matrix, or one matrix for each expert.
#[derive(Clone)]
pub(crate) struct Scaling {
    /// A matrix's `[rows, columns]`.
    size: [usize; 2],
    /// The rows and columns that share a scale. The last blocks can be smaller.
    block: [usize; 2],
    /// The rows and columns of a matrix's scales.
    grid: [usize; 2],
    /// The number of such grids: one for each expert, or one for all.
    grids: usize,
    /// The type that a product is rounded to before it becomes `dtype`.
    product_dtype: DType,
    pub dtype: DType,
}

impl Scaling {
    /// Dequantizes a rank's part of the weight. `codes` holds these `runs` of its elements, and `scales` is whole.
    pub fn dequantize(&self, codes: &[u8], runs: &[ContiguousRange], scales: &[f32]) -> Result<Tensor> {
        match self.dtype {
            DType::BF16 => self.dequantize_as(codes, runs, scales, bf16::from_f32),
            DType::F16 => self.dequantize_as(codes, runs, scales, f16::from_f32),
            _ => self.dequantize_as(codes, runs, scales, |value| value),
        }
    }

    fn dequantize_as<T: WithDType>(
        &self,
        codes: &[u8],
        runs: &[ContiguousRange],
        scales: &[f32],
        round: impl Fn(f32) -> T + Sync,
    ) -> Result<Tensor> {
        let table: [f32; 256] = std::array::from_fn(|code| F8E4M3::from_bits(code as u8).to_f32());
        let mut values = vec![T::zero(); codes.len()];
        for ContiguousRange { held, start_in_whole } in runs {
            let chunks = values[held.clone()].par_chunks_mut(CHUNK).zip(codes[held.clone()].par_chunks(CHUNK));
            chunks.enumerate().for_each(|(index, (values, codes))| {
                let mut start = 0;
                while start < codes.len() {
                    let (scale, length) = self.scale_at(start_in_whole + index * CHUNK + start);
                    let end = codes.len().min(start + length);
                    for (value, &code) in values[start..end].iter_mut().zip(&codes[start..end]) {
                        *value = round(self.product(table[usize::from(code)], scales[scale]));
                    }
                    start = end;
                }
            });
        }
        Ok(Tensor::from_vec(values, codes.len(), &Device::Cpu)?)
    }

    /// Returns the index of an element's scale, and the number of elements from it to the end of its block's row.
    fn scale_at(&self, element: usize) -> (usize, usize) {
        let [rows, columns] = self.size;
        let column = element % columns;
        let row = element / columns % rows;
        let grid = element / columns / rows % self.grids;
        let index = (grid * self.grid[0] + row / self.block[0]) * self.grid[1] + column / self.block[1];
        let length = (self.block[1] - column % self.block[1]).min(columns - column);
        (index, length)
    }

    fn product(&self, value: f32, scale: f32) -> f32 {
        match self.product_dtype {
            DType::BF16 => bf16::from_f32(value * scale).to_f32(),
            DType::F16 => f16::from_f32(value * scale).to_f32(),
            _ => value * scale,
        }
    }
}
