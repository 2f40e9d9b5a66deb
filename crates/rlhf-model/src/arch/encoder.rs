//! What the encoder families share. They serve as sequence classifiers, through candle-transformers, in float32.

use std::collections::HashMap;

use anyhow::{Result, bail};
use candle_core::{Device, Tensor};
use serde_json::{Value, json};

use crate::arch::fields::Fields;

pub(crate) struct EncoderConfig {
    pub context: usize,
    /// Of the embedding and the blocks' matrices.
    pub parameters: u64,
    pub load: Box<LoadEncoder>,
}

/// From the stored tensors, and the count of labels.
type LoadEncoder = dyn Fn(HashMap<String, Tensor>, usize, &Device) -> Result<Box<Classify>> + Send + Sync;
/// From ids and segments, each `[sequences, length]`, to `[sequences, labels]`.
pub(crate) type Classify = dyn Fn(&Tensor, Tensor) -> candle_core::Result<Tensor> + Send + Sync;

/// A config as candle takes it, with transformers' defaults; the context; and the count of parameters. `keys` are the
/// family's for the hidden and the intermediate size, and for the counts of layers and heads.
pub fn read_shared(fields: Fields, keys: [&str; 4]) -> Result<(Value, usize, u64)> {
    fields.refuse_other_weights(false)?;
    fields.require("is_causal", false)?;
    let size = |key| fields.required_size(key).map(|size| size as u64);
    let [hidden, intermediate, layers, heads] = [size(keys[0])?, size(keys[1])?, size(keys[2])?, size(keys[3])?];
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
    Ok((config, context, blocks.saturating_add(vocabulary * hidden)))
}

/// As candle names it.
pub fn activation(fields: Fields, key: &str) -> Result<Value> {
    match fields.text(key)?.unwrap_or("gelu") {
        name @ ("gelu" | "relu") => Ok(name.into()),
        "gelu_new" | "gelu_pytorch_tanh" => Ok("geluapproximate".into()),
        other => bail!("`{key}` is `{other}`, which is not supported; gelu, gelu_new and relu are"),
    }
}
