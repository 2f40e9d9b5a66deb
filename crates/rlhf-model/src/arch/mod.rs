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
mod gemma2;
mod gemma3;
mod gemma4;
mod glm4;
mod glm4_moe;
mod gpt2;
mod gpt_oss;
mod granite;
mod lfm2;
mod llama;
pub mod lora;
mod mistral;
mod mixtral;
mod nemotron_h;
mod ngrams;
mod olmo2;
mod olmo3;
mod phi3;
mod qwen2;
mod qwen2_moe;
mod qwen3;
mod qwen3_5;
mod qwen3_moe;
mod qwen3_next;
mod qwen4;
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
    &gemma2::FAMILY,
    &gemma3::WITH_VISION,
    &gemma3::FAMILY,
    &gemma4::WITH_TOWERS,
    &gemma4::FAMILY,
    &glm4::FAMILY,
    &glm4_moe::FAMILY,
    &glm4_moe::LITE,
    &gpt_oss::FAMILY,
    &granite::FAMILY,
    &granite::MOE,
    &lfm2::FAMILY,
    &mistral::MINISTRAL,
    &mistral::MINISTRAL3,
    &mistral::FAMILY,
    &mistral::MINISTRAL3_WITH_VISION,
    &mistral::WITH_VISION,
    &mixtral::FAMILY,
    &nemotron_h::FAMILY,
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
    &qwen4::WITH_VISION,
    &qwen4::FAMILY,
    &qwen4::EXPERIMENTAL_WITH_VISION,
    &qwen4::EXPERIMENTAL,
    &qwen4::MOE_WITH_VISION,
    &qwen4::MOE,
    &smollm3::FAMILY,
];
/// The encoder families, by `model_type`.
pub(crate) const ENCODERS: [(&str, ReadEncoder); 2] = [("distilbert", distilbert::read), ("deberta-v2", deberta::read)];
type ReadEncoder = fn(Fields) -> Result<EncoderConfig>;

impl ModelConfig {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        let read = || Self::parse(read_config(folder)?);
        read().with_context(|| format!("cannot use the model in {}", path.display()))
    }

    pub fn parse(json: Map<String, Value>) -> Result<Self> {
        let name = Fields(&json).text("model_type")?.context("it has no `model_type`")?;
        let named = || DECODERS.iter().filter(|family| family.model_type == name);
        named().next().with_context(|| unsupported(name, &[]))?;
        // transformers gives a `mistral3` without a text model's type Mistral's.
        let text_type = json.get("text_config").and_then(|text| text["model_type"].as_str()).unwrap_or("mistral");
        let family = named().find(|family| family.text_model_type.is_none_or(|own| own == text_type));
        family
            .with_context(|| format!("a `{name}` whose text model is `{text_type}` is not supported"))?
            .parse(Fields(&json))
    }
}

/// Reads a folder's `config.json`. Python writes `Infinity` into some, which JSON5 allows. It is read as `null`.
pub(crate) fn read_config(folder: &Path) -> Result<Map<String, Value>> {
    Ok(json5::from_str(&std::fs::read_to_string(folder.join("config.json"))?)?)
}

/// The error message for a `model_type` that is neither a decoder family nor one of `others`.
pub(crate) fn unsupported(name: &str, others: &[&str]) -> String {
    let mut known: Vec<&str> = DECODERS.iter().map(|family| family.model_type).chain(others.iter().copied()).collect();
    known.dedup();
    let all_but_last = known[..known.len() - 1].join(", ");
    let last = known[known.len() - 1];
    format!("the architecture `{name}` is not supported; `model_type` must be {all_but_last} or {last}")
}
