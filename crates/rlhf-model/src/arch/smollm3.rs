//! SmolLM3: Llama, with no rotary embedding in some layers.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::arch::builder::Builder;
use crate::arch::config::{Config, Family};
use crate::arch::parts::AttentionParts;
use crate::arch::rope;
use crate::layers::Decoder;

pub const FAMILY: Family = Family::new(["smollm3", "SmolLM3"], defaults, build);

fn defaults() -> Value {
    json!({"max_position_embeddings": 32768, "num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": true})
}

fn build(config: &Config, b: &mut Builder) -> Result<Decoder> {
    let fields = config.fields();
    let rope = rope::read(config.fields(), config.heads.size)?;
    let interval = fields.size("no_rope_layer_interval")?.unwrap_or(4);
    let mlp_bias = fields.is_on("mlp_bias")?;
    // Despite its name, 0 marks a layer without.
    let marks =
        fields.counts("no_rope_layers")?.unwrap_or_else(|| (1..=config.layers).map(|nth| nth % interval).collect());
    ensure!(marks.len() >= config.layers, "`no_rope_layers` names fewer layers than the model has");
    let slides = fields.is_on("use_sliding_window")?;
    let windows = config.windows(fields.size("sliding_window")?, |layer| slides && marks[layer] == 0)?;
    b.decoder(|b, layer| {
        let mut attention = AttentionParts { window: windows[layer], ..AttentionParts::read(config, &rope)? };
        attention.rope.take_if(|_| marks[layer] == 0);
        b.block(|b| attention.build(b), |b| b.dense(mlp_bias))
    })
}
