//! SmolLM3: Llama, with no rotary embedding in some layers.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::arch::builder::Builder;
use crate::arch::common::AttentionSpec;
use crate::arch::config::{Family, ModelConfig};
use crate::arch::rope;
use crate::layers::Decoder;

pub const FAMILY: Family = Family::new("smollm3", "SmolLM3", defaults, build);

fn defaults() -> Value {
    json!({"max_position_embeddings": 32768, "num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": true})
}

fn build(config: &ModelConfig, b: &mut Builder) -> Result<Decoder> {
    let fields = config.fields();
    let rope = rope::read(config.fields(), config.heads.size)?;
    let interval = fields.size("no_rope_layer_interval")?.unwrap_or(4);
    let mlp_bias = fields.is_on("mlp_bias")?;
    // Despite the field's name, a nonzero entry means that the layer uses RoPE.
    let uses_rope =
        fields.counts("no_rope_layers")?.unwrap_or_else(|| (1..=config.layers).map(|nth| nth % interval).collect());
    ensure!(uses_rope.len() >= config.layers, "`no_rope_layers` names fewer layers than the model has");
    let slides = fields.is_on("use_sliding_window")?;
    let windows = config.windows(fields.size("sliding_window")?, |layer| slides && uses_rope[layer] == 0)?;
    b.decoder(|b, layer| {
        let mut attention = AttentionSpec { window: windows[layer], ..AttentionSpec::read(config, &rope)? };
        if uses_rope[layer] == 0 {
            attention.rope = None;
        }
        b.block(|b| attention.build(b), |b| b.dense_mlp(mlp_bias))
    })
}
