//! Gemma 3. Most layers have a sliding window, each half of a block has a norm before and after it, and a norm's gain
//! is `1 + weight`.

use anyhow::Result;
use serde_json::{Value, json};

use crate::arch::builder::Builder;
use crate::arch::common::{AttentionSpec, QK_NORMS};
use crate::arch::config::{Family, Hyperparameters, ModelConfig};
use crate::arch::fields::Fields;
use crate::arch::{gemma2, rope};
use crate::layers::Decoder;

pub const FAMILY: Family = Family { read, ..Family::new("gemma3_text", "Gemma3", defaults, build) };

pub const WITH_VISION: Family = Family {
    renames: &[["model.language_model.", "language_model.model."], ["lm_head.", "language_model.lm_head."]],
    ..FAMILY.with_vision("gemma3", &["vision_tower.", "multi_modal_projector."])
};

/// The published configs omit even the model's sizes.
fn defaults() -> Value {
    json!({
        "vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256,
        "max_position_embeddings": 131_072, "sliding_window": 4096, "sliding_window_pattern": 6,
        "rope_theta": 1e6, "rope_local_base_freq": 1e4, "tie_word_embeddings": true,
    })
}

fn read(fields: Fields) -> Result<Hyperparameters> {
    fields.require_value("attn_logit_softcapping", Value::Null)?;
    fields.require_value("final_logit_softcapping", Value::Null)?;
    gemma2::read(fields)
}

fn build(config: &ModelConfig, b: &mut Builder) -> Result<Decoder> {
    let fields = config.fields();
    let pattern = config.fields().required_size("sliding_window_pattern")?;
    let ropes = rope::read_sliding_and_full(fields, config.heads.size, fields.number("rope_local_base_freq")?)?;
    let windows =
        config.windows(Some(fields.required_size("sliding_window")?), |layer| !(layer + 1).is_multiple_of(pattern))?;
    b.norm_offset = 1.0;
    gemma2::decoder(config, b, |b, layer| {
        let window = windows[layer];
        let rope = ropes.for_layer(window);
        let attention = AttentionSpec { window, norms: QK_NORMS, ..AttentionSpec::read(config, rope)? };
        Ok(gemma2::block(b, |b| attention.build(b)))
    })
}
