//! Qwen3-Next: the layers of Qwen3.5-MoE, except that Gated DeltaNet's projections are fused and grouped by key head.

use anyhow::Result;
use serde_json::Value;

use crate::arch::builder::Builder;
use crate::arch::config::{Family, ModelConfig};
use crate::arch::experts::MoeSpec;
use crate::arch::{qwen3_5, qwen3_moe};
use crate::layers::{Decoder, DeltaProjections};

pub const FAMILY: Family = Family { carried: &["mtp."], ..Family::new("qwen3_next", "Qwen3Next", defaults, build) };

fn defaults() -> Value {
    let mut defaults = qwen3_5::defaults();
    defaults["num_key_value_heads"] = 2.into();
    defaults["num_experts_per_tok"] = 10.into();
    defaults["norm_topk_prob"] = true.into();
    defaults
}

fn build(config: &ModelConfig, b: &mut Builder) -> Result<Decoder> {
    let fields = config.fields();
    let mut experts = MoeSpec::read(fields, ["num_experts"; 2], "moe_intermediate_size")?;
    experts.routing.normalises = fields.is_on("norm_topk_prob")?;
    let shared_width = fields.required_size("shared_expert_intermediate_size")?;
    let is_sparse = qwen3_moe::sparse_layers(config)?;
    qwen3_5::build_with(config, b, DeltaProjections::GroupedByKeyHead, |b, layer| {
        if is_sparse[layer] { experts.build_with_gated_shared(b, shared_width).into() } else { b.dense_mlp(false) }
    })
}
