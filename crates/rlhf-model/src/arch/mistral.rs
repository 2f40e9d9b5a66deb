//! Mistral: Llama, with a sliding window.

use anyhow::Result;
use serde_json::{Value, json};

use crate::arch::builder::Builder;
use crate::arch::common::AttentionSpec;
use crate::arch::config::{Family, ModelConfig};
use crate::arch::rope;
use crate::layers::Decoder;

pub const FAMILY: Family = Family::new("mistral", "Mistral", defaults, build);

/// The name under which transformers 5 saves a Mistral that has `layer_types`.
pub const MINISTRAL: Family = Family::new("ministral", "Ministral", defaults, build);

fn defaults() -> Value {
    json!({"max_position_embeddings": 131_072, "sliding_window": 4096, "num_key_value_heads": 8})
}

fn build(config: &ModelConfig, b: &mut Builder) -> Result<Decoder> {
    let rope = rope::read(config.fields(), config.heads.size)?;
    let windows = config.windows(config.fields().size("sliding_window")?, |_| true)?;
    let attention = |layer: usize| AttentionSpec { window: windows[layer], ..AttentionSpec::new(&rope) };
    b.decoder(|b, layer| b.block(|b| attention(layer).build(b), |b| b.dense_mlp(false)))
}
