//! OLMo 2. Each half of a block has a norm only after it, and the query and key norms span all heads.

use anyhow::Result;
use serde_json::json;

use crate::arch::builder::Builder;
use crate::arch::common::{AttentionSpec, QK_NORMS};
use crate::arch::config::{Family, ModelConfig};
use crate::arch::rope;
use crate::layers::{Decoder, DecoderBlock};

pub const FAMILY: Family = Family::new("olmo2", "Olmo2", || json!({"rms_norm_eps": 1e-5}), build);

fn build(config: &ModelConfig, b: &mut Builder) -> Result<Decoder> {
    let rope = rope::read(config.fields(), config.heads.size)?;
    let attention = AttentionSpec { window: config.uniform_window(None)?, ..AttentionSpec::read(config, &rope)? };
    b.decoder(|b, _| Ok(block(b, attention)))
}

pub fn block(b: &mut Builder, attention: AttentionSpec) -> DecoderBlock {
    let attention = AttentionSpec { norms: QK_NORMS, norms_span_heads: true, ..attention };
    DecoderBlock::new([
        b.sublayer(None, |b| attention.build(b), Some("post_attention_layernorm")),
        b.sublayer(None, |b| b.dense_mlp(false), Some("post_feedforward_layernorm")),
    ])
}
