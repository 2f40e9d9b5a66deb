//! Qwen3: Llama, with a norm of each query head and each key head.

use anyhow::Result;

use crate::arch::builder::Builder;
use crate::arch::config::{Config, Family};
use crate::arch::fields::Fields;
use crate::arch::{llama, qwen2};
use crate::layers::Decoder;

pub const FAMILY: Family = Family { model_type: "qwen3", class: ["Qwen3", "ForCausalLM"], read, build };

fn read(fields: Fields) -> Result<Config> {
    let (bias, window) = (fields.flag("attention_bias")? == Some(true), qwen2::window(fields)?);
    Ok(Config { qkv_bias: bias, output_bias: bias, window, ..llama::read_shared(fields, &FAMILY, 32768, Some(128))? })
}

fn build(config: &Config, builder: &mut Builder) -> Decoder {
    llama::build_with(config, builder, Some(["self_attn.q_norm", "self_attn.k_norm"]))
}
