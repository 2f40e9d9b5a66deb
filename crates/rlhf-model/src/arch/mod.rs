//! The supported model families. Each has a file that gives the defaults of its config, and builds its layers under the
//! module names that transformers uses.

pub mod builder;
mod common;
pub mod config;
mod deberta;
mod deepseek_v3;
mod distilbert;
pub mod encoder;
mod experts;
pub mod fields;
mod gemma3;
mod glm4;
mod glm4_moe;
mod gpt2;
mod gpt_oss;
mod granite;
mod lfm2;
mod llama;
mod mistral;
mod mixtral;
mod olmo2;
mod olmo3;
mod phi3;
mod qwen2;
mod qwen2_moe;
mod qwen3;
mod qwen3_5;
mod qwen3_moe;
mod qwen3_next;
mod rope;
mod smollm3;

use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Map, Value};

use crate::arch::config::{Family, ModelConfig};
use crate::arch::encoder::EncoderConfig;
use crate::arch::fields::Fields;

pub(crate) const DECODERS: &[&Family] = &[
    &llama::FAMILY,
    &qwen2::FAMILY,
    &qwen3::FAMILY,
    &gpt2::FAMILY,
    &deepseek_v3::FAMILY,
    &gemma3::WITH_VISION,
    &gemma3::FAMILY,
    &glm4::FAMILY,
    &glm4_moe::FAMILY,
    &glm4_moe::LITE,
    &gpt_oss::FAMILY,
    &granite::FAMILY,
    &granite::MOE,
    &lfm2::FAMILY,
    &mistral::MINISTRAL,
    &mistral::FAMILY,
    &mixtral::FAMILY,
    &olmo2::FAMILY,
    &olmo3::FAMILY,
    &phi3::FAMILY,
    &qwen2_moe::FAMILY,
    &qwen3_5::WITH_VISION,
    &qwen3_5::FAMILY,
    &qwen3_5::MOE_WITH_VISION,
    &qwen3_5::MOE,
    &qwen3_moe::FAMILY,
    &qwen3_next::FAMILY,
    &smollm3::FAMILY,
];
/// The encoder families, by `model_type`.
pub(crate) const ENCODERS: [(&str, ReadEncoder); 2] = [("distilbert", distilbert::read), ("deberta-v2", deberta::read)];
type ReadEncoder = fn(Fields) -> Result<EncoderConfig>;

impl ModelConfig {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        let read = || Self::parse(serde_json::from_slice(&std::fs::read(&path)?)?);
        read().with_context(|| format!("cannot use the model in {}", path.display()))
    }

    pub fn parse(json: Map<String, Value>) -> Result<Self> {
        let name = Fields(&json).text("model_type")?.context("it has no `model_type`")?;
        let family = DECODERS.iter().find(|family| family.model_type == name);
        family.with_context(|| unsupported(name, &[]))?.parse(Fields(&json))
    }
}

/// The error message for a `model_type` that is neither a decoder family nor one of `others`.
pub(crate) fn unsupported(name: &str, others: &[&str]) -> String {
    let known: Vec<&str> = DECODERS.iter().map(|family| family.model_type).chain(others.iter().copied()).collect();
    let all_but_last = known[..known.len() - 1].join(", ");
    let last = known[known.len() - 1];
    format!("the architecture `{name}` is not supported; `model_type` must be {all_but_last} or {last}")
}
