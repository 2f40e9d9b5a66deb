//! Phi-3 and Phi-4: Llama, with fused projections, and perhaps rope on a part of each head.

use anyhow::Result;
use serde_json::{Value, json};

use crate::arch::builder::Builder;
use crate::arch::config::{Config, Family};
use crate::arch::parts::AttentionParts;
use crate::arch::rope;
use crate::layers::{Decoder, FeedForward};

pub const FAMILY: Family = Family::new(["phi3", "Phi3"], defaults, build);

fn defaults() -> Value {
    json!({"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5})
}

fn build(config: &Config, b: &mut Builder) -> Result<Decoder> {
    let rope = rope::read_partial(config.fields(), config.heads.size)?;
    let window = config.one_window(config.fields().size("sliding_window")?)?;
    let attention = AttentionParts { window, is_fused: true, ..AttentionParts::new(&rope) };
    let mlp = |b: &mut Builder| {
        FeedForward::Dense(b.mlp_of("mlp", &["gate_up_proj", "down_proj"], config.intermediate, false))
    };
    b.decoder(|b, _| b.block(|b| attention.build(b), mlp))
}
