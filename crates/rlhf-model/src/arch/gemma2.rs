//! Gemma 2. Every second layer has a sliding window, attention's scores and the logits are soft-capped, each layer has
//! a norm before and after it, and a norm's gain is `1 + weight`.

use anyhow::Result;
use rlhf_kernels::Heads;
use serde_json::{Value, json};

use crate::arch::builder::Builder;
use crate::arch::common::AttentionSpec;
use crate::arch::config::{Family, Hyperparameters, ModelConfig};
use crate::arch::fields::Fields;
use crate::arch::rope;
use crate::layers::{Decoder, DecoderBlock, Layer};

pub const FAMILY: Family = Family { read, ..Family::new("gemma2", "Gemma2", defaults, build) };

fn defaults() -> Value {
    json!({
        "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256, "max_position_embeddings": 8192,
        "sliding_window": 4096, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0,
        "tie_word_embeddings": true,
    })
}

/// Reads the fields that every Gemma has.
pub fn read_sizes(fields: Fields) -> Result<Hyperparameters> {
    let sizes = Hyperparameters::read(Fields(&fields.with([("hidden_act", Value::Null)])))?;
    Ok(Hyperparameters { activation: fields.activation("hidden_activation", "gelu_pytorch_tanh")?, ..sizes })
}

pub fn read(fields: Fields) -> Result<Hyperparameters> {
    fields.require_flag("use_bidirectional_attention", false)?;
    let sizes = read_sizes(fields)?;
    let scale = fields.required_number("query_pre_attn_scalar")?.powf(-0.5) as f32;
    let soft_cap = fields.number("attn_logit_softcapping")?.map(|cap| cap as f32);
    Ok(Hyperparameters { heads: Heads { scale, soft_cap, ..sizes.heads }, ..sizes })
}

fn build(config: &ModelConfig, b: &mut Builder) -> Result<Decoder> {
    let fields = config.fields();
    let rope = rope::read(fields, config.heads.size)?;
    let windows = config.windows(fields.size("sliding_window")?, |layer| layer.is_multiple_of(2))?;
    b.norm_offset = 1.0;
    decoder(config, b, |b, layer| {
        let attention = AttentionSpec { window: windows[layer], ..AttentionSpec::read(config, &rope)? };
        Ok(block(b, |b| attention.build(b)))
    })
}

/// A block with Gemma's four norms.
pub fn block(b: &mut Builder, attention: impl FnOnce(&mut Builder) -> Layer) -> DecoderBlock {
    DecoderBlock::new([
        b.sublayer(Some("input_layernorm"), attention, Some("post_attention_layernorm")),
        b.sublayer(Some("pre_feedforward_layernorm"), |b| b.dense_mlp(false), Some("post_feedforward_layernorm")),
    ])
}

/// A decoder with Gemma's scaled embedding, and its soft-capped logits if the config has them.
pub fn decoder<'a>(
    config: &ModelConfig,
    b: &mut Builder<'a>,
    block: impl Fn(&mut Builder<'a>, usize) -> Result<DecoderBlock>,
) -> Result<Decoder> {
    let mut decoder = b.decoder(block)?;
    decoder.embedding.scale = (config.hidden as f32).sqrt();
    if b.has_language_head() {
        decoder.logit_cap = config.fields().number("final_logit_softcapping")?.map(|cap| cap as f32);
    }
    Ok(decoder)
}
