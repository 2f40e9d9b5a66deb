//! Qwen2: Llama, with biases on the queries, keys and values.

use anyhow::Result;

use crate::arch::config::{Config, Family};
use crate::arch::fields::Fields;
use crate::arch::llama;

pub const FAMILY: Family = Family { model_type: "qwen2", class: ["Qwen2", "ForCausalLM"], read, build: llama::build };

fn read(fields: Fields) -> Result<Config> {
    Ok(Config { qkv_bias: true, window: window(fields)?, ..llama::read_shared(fields, &FAMILY, 32768, None)? })
}

pub fn window(fields: Fields) -> Result<Option<usize>> {
    if fields.flag("use_sliding_window")? != Some(true) {
        return Ok(None);
    }
    if fields.0.contains_key("sliding_window") { fields.size("sliding_window") } else { Ok(Some(4096)) }
}
