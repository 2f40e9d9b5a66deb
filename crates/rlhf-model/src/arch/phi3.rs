//! Phi-3 and Phi-4: Llama with fused projections, and with RoPE that may cover only a part of each head.

use anyhow::Result;
use serde_json::{Value, json};

use crate::arch::builder::Builder;
use crate::arch::common::AttentionSpec;
use crate::arch::config::{Family, ModelConfig};
use crate::arch::rope;
use crate::layers::{Decoder, Layer};

pub const FAMILY: Family = Family::new("phi3", "Phi3", defaults, build);

fn defaults() -> Value {
    json!({"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5})
}

fn build(config: &ModelConfig, b: &mut Builder) -> Result<Decoder> {
    let rope = rope::read_partial(config.fields(), config.heads.size)?;
    let window = config.uniform_window(config.fields().size("sliding_window")?)?;
    let attention = AttentionSpec { window, is_fused: true, ..AttentionSpec::new(&rope) };
    let mlp = |b: &mut Builder| {
        Layer::Mlp(b.mlp_with_names("mlp", &["gate_up_proj", "down_proj"], config.intermediate, false))
    };
    b.decoder(|b, _| b.block(|b| attention.build(b), mlp))
}
