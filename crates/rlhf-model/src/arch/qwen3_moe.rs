//! Qwen3-MoE: Qwen3 with experts in every layer that the config does not mark as dense.

use anyhow::Result;
use serde_json::{Value, json};

use crate::arch::builder::Builder;
use crate::arch::common::{AttentionSpec, QK_NORMS};
use crate::arch::config::{Family, ModelConfig};
use crate::arch::experts::MoeSpec;
use crate::arch::{qwen2, rope};
use crate::layers::Decoder;

pub const FAMILY: Family = Family::new("qwen3_moe", "Qwen3Moe", defaults, build);

fn defaults() -> Value {
    json!({
        "max_position_embeddings": 32768, "sliding_window": 4096, "num_key_value_heads": 4, "num_experts_per_tok": 8,
    })
}

fn build(config: &ModelConfig, b: &mut Builder) -> Result<Decoder> {
    let fields = config.fields();
    let rope = rope::read(config.fields(), config.heads.size)?;
    let window = config.uniform_window(qwen2::window(fields)?)?;
    let attention = AttentionSpec { norms: QK_NORMS, window, ..AttentionSpec::read(config, &rope)? };
    let mut experts = MoeSpec::read(fields, ["num_experts", "num_local_experts"], "moe_intermediate_size")?;
    experts.routing.normalises = fields.is_on("norm_topk_prob")?;
    let is_sparse = sparse_layers(config)?;
    b.decoder(|b, layer| {
        b.block(|b| attention.build(b), |b| if is_sparse[layer] { experts.build(b).into() } else { b.dense_mlp(false) })
    })
}

/// Returns whether each layer has experts.
pub fn sparse_layers(config: &ModelConfig) -> Result<Vec<bool>> {
    let step = config.fields().size("decoder_sparse_step")?.unwrap_or(1);
    let dense = config.fields().counts("mlp_only_layers")?.unwrap_or_default();
    Ok((0..config.layers).map(|layer| (layer + 1).is_multiple_of(step) && !dense.contains(&layer)).collect())
}
