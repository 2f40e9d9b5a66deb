//! Qwen2: Llama, with biases on the queries, keys and values.

use anyhow::Result;
use serde_json::{Value, json};

use crate::arch::builder::Builder;
use crate::arch::common::AttentionSpec;
use crate::arch::config::{Family, ModelConfig};
use crate::arch::fields::Fields;
use crate::arch::rope;
use crate::layers::Decoder;

pub const FAMILY: Family = Family::new("qwen2", "Qwen2", defaults, build);

fn defaults() -> Value {
    json!({"max_position_embeddings": 32768, "sliding_window": 4096})
}

fn build(config: &ModelConfig, b: &mut Builder) -> Result<Decoder> {
    let rope = rope::read(config.fields(), config.heads.size)?;
    build_with(config, b, AttentionSpec { qkv_bias: true, ..AttentionSpec::new(&rope) })
}

/// Builds a decoder in which the layers from `max_window_layers` on have the sliding window.
pub fn build_with(config: &ModelConfig, b: &mut Builder, attention: AttentionSpec) -> Result<Decoder> {
    let first = config.fields().typed("max_window_layers", "a whole number", Value::as_i64)?.unwrap_or(28);
    let windows = config.windows(window(config.fields())?, |layer| layer as i64 >= first)?;
    b.decoder(|b, layer| {
        b.block(|b| AttentionSpec { window: windows[layer], ..attention }.build(b), |b| b.dense_mlp(false))
    })
}

pub fn window(fields: Fields) -> Result<Option<usize>> {
    if fields.is_on("use_sliding_window")? { fields.size("sliding_window") } else { Ok(None) }
}
