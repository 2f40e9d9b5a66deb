//! Mistral: Llama, with a sliding window. Ministral 3 also scales each query by its position.

use anyhow::Result;
use serde_json::{Value, json};

use crate::arch::builder::Builder;
use crate::arch::common::AttentionSpec;
use crate::arch::config::{Family, ModelConfig};
use crate::arch::rope;
use crate::layers::{Decoder, Layer};

pub const FAMILY: Family = Family::new("mistral", "Mistral", defaults, build);

/// The name under which transformers 5 saves a Mistral that has `layer_types`.
pub const MINISTRAL: Family = Family::new("ministral", "Ministral", defaults, build);

pub const MINISTRAL3: Family = Family::new("ministral3", "Ministral3", ministral3_defaults, build_ministral3);

/// Mistral Small 3.1 and later have either text model beside a Pixtral tower.
pub const WITH_VISION: Family = with_pixtral(FAMILY);
pub const MINISTRAL3_WITH_VISION: Family = with_pixtral(MINISTRAL3);

const fn with_pixtral(text: Family) -> Family {
    Family {
        text_model_type: Some(text.model_type),
        class_prefix: "Mistral3",
        renames: &[["model.language_model.", "language_model.model."], ["lm_head.", "language_model.lm_head."]],
        ..text.with_vision("mistral3", &["vision_tower.", "multi_modal_projector."])
    }
}

fn defaults() -> Value {
    json!({"max_position_embeddings": 131_072, "sliding_window": 4096, "num_key_value_heads": 8})
}

fn build(config: &ModelConfig, b: &mut Builder) -> Result<Decoder> {
    let rope = rope::read(config.fields(), config.heads.size)?;
    let windows = config.windows(config.fields().size("sliding_window")?, |_| true)?;
    let attention = |layer: usize| AttentionSpec { window: windows[layer], ..AttentionSpec::new(&rope) };
    b.decoder(|b, layer| b.block(|b| attention(layer).build(b), |b| b.dense_mlp(false)))
}

fn ministral3_defaults() -> Value {
    json!({"max_position_embeddings": 262_144, "num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5})
}

fn build_ministral3(config: &ModelConfig, b: &mut Builder) -> Result<Decoder> {
    let fields = config.fields();
    let rope = rope::read(fields, config.heads.size)?;
    let temperature = rope::query_temperature(fields, config.heads.size)?;
    let spec =
        AttentionSpec { window: config.uniform_window(fields.size("sliding_window")?)?, ..AttentionSpec::new(&rope) };
    let attention = |b: &mut Builder| {
        let mut attention = spec.build_attention(b);
        attention.query_temperature = temperature.as_ref().map(|table| b.rope(table));
        Layer::Attention(attention.into())
    };
    b.decoder(|b, _| b.block(attention, |b| b.dense_mlp(false)))
}
