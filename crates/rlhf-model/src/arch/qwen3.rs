//! Qwen3: Llama with QK-norm, which normalizes each query head and each key head.

use anyhow::Result;
use serde_json::{Value, json};

use crate::arch::builder::Builder;
use crate::arch::common::{AttentionSpec, QK_NORMS};
use crate::arch::config::{Family, ModelConfig};
use crate::arch::{qwen2, rope};
use crate::layers::Decoder;

pub const FAMILY: Family = Family::new("qwen3", "Qwen3", defaults, build);

fn defaults() -> Value {
    json!({"max_position_embeddings": 32768, "sliding_window": 4096, "head_dim": 128})
}

fn build(config: &ModelConfig, b: &mut Builder) -> Result<Decoder> {
    let rope = rope::read(config.fields(), config.heads.size)?;
    qwen2::build_with(config, b, AttentionSpec { norms: QK_NORMS, ..AttentionSpec::read(config, &rope)? })
}
