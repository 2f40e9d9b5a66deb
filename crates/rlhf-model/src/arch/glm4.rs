//! GLM-4. Each half of a block has a norm before and after it, and RoPE rotates adjacent pairs in a part of each head.

use anyhow::Result;
use serde_json::{Value, json};

use crate::arch::builder::Builder;
use crate::arch::common::AttentionSpec;
use crate::arch::config::{Family, ModelConfig};
use crate::arch::rope;
use crate::layers::{Decoder, DecoderBlock, Layer};

pub const FAMILY: Family = Family::new("glm4", "Glm4", defaults, build);

fn defaults() -> Value {
    json!({
        "max_position_embeddings": 131_072, "num_key_value_heads": 2, "head_dim": 128, "rms_norm_eps": 1.5625e-7,
        "partial_rotary_factor": 0.5, "attention_bias": true,
    })
}

fn build(config: &ModelConfig, b: &mut Builder) -> Result<Decoder> {
    let rope = rope::read_partial(config.fields(), config.heads.size)?;
    let attention = AttentionSpec {
        window: config.uniform_window(None)?,
        qkv_bias: config.fields().is_on("attention_bias")?,
        is_rope_interleaved: true,
        ..AttentionSpec::new(&rope)
    };
    let mlp = |b: &mut Builder| {
        Layer::Mlp(b.mlp_with_names("mlp", &["gate_up_proj", "down_proj"], config.intermediate, false))
    };
    b.decoder(|b, _| {
        Ok(DecoderBlock::new([
            b.sublayer(Some("input_layernorm"), |b| attention.build(b), Some("post_self_attn_layernorm")),
            b.sublayer(Some("post_attention_layernorm"), mlp, Some("post_mlp_layernorm")),
        ]))
    })
}
