//! Llama, whose fields and names most other families share.

use anyhow::Result;
use serde_json::json;

use crate::arch::builder::Builder;
use crate::arch::common::AttentionSpec;
use crate::arch::config::{Family, ModelConfig};
use crate::arch::rope;
use crate::layers::Decoder;

pub const FAMILY: Family = Family::new("llama", "Llama", || json!({}), build);

fn build(config: &ModelConfig, b: &mut Builder) -> Result<Decoder> {
    let rope = rope::read(config.fields(), config.heads.size)?;
    let mlp_bias = config.fields().is_on("mlp_bias")?;
    let attention = AttentionSpec { window: config.uniform_window(None)?, ..AttentionSpec::read(config, &rope)? };
    b.decoder(|b, _| b.block(|b| attention.build(b), |b| b.dense_mlp(mlp_bias)))
}
