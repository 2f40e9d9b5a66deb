//! Qwen2-MoE: Qwen2 with routed experts and one gated shared expert, in every layer that the config does not mark as
//! dense.

use anyhow::Result;
use serde_json::{Value, json};

use crate::arch::builder::Builder;
use crate::arch::common::AttentionSpec;
use crate::arch::config::{Family, ModelConfig};
use crate::arch::experts::MoeSpec;
use crate::arch::{qwen2, qwen3_moe, rope};
use crate::layers::Decoder;

pub const FAMILY: Family = Family::new("qwen2_moe", "Qwen2Moe", defaults, build);

fn defaults() -> Value {
    json!({
        "max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28, "num_key_value_heads": 16,
        "num_experts_per_tok": 4, "qkv_bias": true,
    })
}

fn build(config: &ModelConfig, b: &mut Builder) -> Result<Decoder> {
    let fields = config.fields();
    let rope = rope::read(fields, config.heads.size)?;
    let attention = AttentionSpec { qkv_bias: fields.is_on("qkv_bias")?, ..AttentionSpec::new(&rope) };
    // Unlike in Qwen2, it is every second layer below `max_window_layers` that slides.
    let window_layers = fields.count("max_window_layers")?.unwrap_or(0);
    let windows = config.windows(qwen2::window(fields)?, |layer| layer.is_multiple_of(2) && layer < window_layers)?;
    let mut experts = MoeSpec::read(fields, ["num_experts"; 2], "moe_intermediate_size")?;
    experts.routing.normalises = fields.is_on("norm_topk_prob")?;
    let shared_width = fields.required_size("shared_expert_intermediate_size")?;
    let is_sparse = qwen3_moe::sparse_layers(config)?;
    b.decoder(|b, layer| {
        b.block(
            |b| AttentionSpec { window: windows[layer], ..attention }.build(b),
            |b| {
                if is_sparse[layer] {
                    experts.build_with_gated_shared(b, shared_width).into()
                } else {
                    b.dense_mlp(false)
                }
            },
        )
    })
}
