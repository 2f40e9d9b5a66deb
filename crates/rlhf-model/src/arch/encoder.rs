//! The code that the encoder families share. Encoders serve only as sequence classifiers, and run in float32 on
//! candle-transformers.

use std::collections::HashMap;

use anyhow::{Result, bail};
use candle_core::{Device, Tensor};
use serde_json::{Value, json};

use crate::arch::fields::Fields;

pub(crate) struct EncoderConfig {
    pub context: usize,
    /// The number of parameters in the embedding and in the blocks' matrices.
    pub parameters: u64,
    pub load: Box<LoadEncoder>,
}

/// Builds a classifier from the checkpoint's tensors and the number of labels.
type LoadEncoder = dyn Fn(HashMap<String, Tensor>, usize, &Device) -> Result<Box<Classify>> + Send + Sync;
/// Maps token ids and segment ids, each `[sequences, length]`, to logits, `[sequences, labels]`.
pub(crate) type Classify = dyn Fn(&Tensor, Tensor) -> candle_core::Result<Tensor> + Send + Sync;

/// A family's names for the fields that hold its sizes.
pub struct SizeKeys {
    pub hidden: &'static str,
    pub intermediate: &'static str,
    pub layers: &'static str,
    pub heads: &'static str,
}

/// The part of an encoder's config that all families share.
pub struct SharedConfig {
    /// The config in candle's format, with transformers' defaults.
    pub json: Value,
    pub context: usize,
    pub parameters: u64,
}

pub fn read_shared(fields: Fields, keys: SizeKeys) -> Result<SharedConfig> {
    fields.reject_unsupported_weights(false)?;
    fields.require_flag("is_causal", false)?;
    let size = |key| fields.required_size(key).map(|size| size as u64);
    let hidden = size(keys.hidden)?;
    let intermediate = size(keys.intermediate)?;
    let layers = size(keys.layers)?;
    let heads = size(keys.heads)?;
    let vocabulary = size("vocab_size")?;
    let context = fields.size("max_position_embeddings")?.unwrap_or(512);
    let config = json!({
        "vocab_size": vocabulary, "hidden_size": hidden, "intermediate_size": intermediate,
        "num_hidden_layers": layers, "num_attention_heads": heads, "max_position_embeddings": context,
        "initializer_range": 0.02, "pad_token_id": 0,
        "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "pooler_dropout": 0.0,
        "relative_attention": false, "max_relative_positions": -1, "position_biased_input": true,
        "pos_att_type": [], "pooler_hidden_size": hidden,
    });
    let blocks = layers.saturating_mul(hidden * (4 * hidden + 2 * intermediate));
    Ok(SharedConfig { json: config, context, parameters: blocks.saturating_add(vocabulary * hidden) })
}

/// Reads an activation function, and returns candle's name for it.
pub fn activation(fields: Fields, key: &str) -> Result<Value> {
    match fields.text(key)?.unwrap_or("gelu") {
        name @ ("gelu" | "relu") => Ok(name.into()),
        "gelu_new" | "gelu_pytorch_tanh" => Ok("geluapproximate".into()),
        other => bail!("`{key}` is `{other}`, which is not supported; gelu, gelu_new and relu are"),
    }
}
