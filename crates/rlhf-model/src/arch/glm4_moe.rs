//! GLM-4.5 to 4.7, which have DeepSeek-V3's experts. The large models have ordinary attention with partial RoPE, and
//! the lite one has DeepSeek-V3's latent attention too.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::arch::builder::Builder;
use crate::arch::common::{AttentionSpec, QK_NORMS};
use crate::arch::config::{Family, ModelConfig};
use crate::arch::{deepseek_v3, rope};
use crate::layers::Decoder;

pub const FAMILY: Family = Family::new("glm4_moe", "Glm4Moe", defaults, build);
pub const LITE: Family =
    Family { read: deepseek_v3::read, ..Family::new("glm4_moe_lite", "Glm4MoeLite", lite_defaults, build_lite) };

fn defaults() -> Value {
    json!({
        "max_position_embeddings": 131_072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5,
        "first_k_dense_replace": 1, "n_shared_experts": 1, "num_experts_per_tok": 8, "n_group": 1, "topk_group": 1,
        "norm_topk_prob": true, "routed_scaling_factor": 1.0, "num_nextn_predict_layers": 1,
    })
}

fn lite_defaults() -> Value {
    json!({
        "max_position_embeddings": 202_752, "rms_norm_eps": 1e-5, "q_lora_rank": 768, "rope_interleave": true,
        "n_shared_experts": 1, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1, "norm_topk_prob": true,
        "routed_scaling_factor": 1.8,
    })
}

fn build(config: &ModelConfig, b: &mut Builder) -> Result<Decoder> {
    let fields = config.fields();
    let rope = rope::read_partial(fields, config.heads.size)?;
    let attention = AttentionSpec {
        window: config.uniform_window(None)?,
        qkv_bias: fields.is_on("attention_bias")?,
        norms: if fields.is_on("use_qk_norm")? { QK_NORMS } else { None },
        ..AttentionSpec::new(&rope)
    };
    let sparse = deepseek_v3::read_experts(fields)?;
    let dense_layers = fields.count("first_k_dense_replace")?.unwrap_or(0);
    b.decoder(|b, layer| {
        b.block(|b| attention.build(b), |b| if layer < dense_layers { b.dense_mlp(false) } else { sparse(b) })
    })
}

/// As in transformers, `mlp_layer_types` says which layers are dense, and `first_k_dense_replace` is not read.
fn build_lite(config: &ModelConfig, b: &mut Builder) -> Result<Decoder> {
    let Some(kinds) = config.fields().typed("mlp_layer_types", "a list", Value::as_array)? else {
        return deepseek_v3::build_with(config, b, |layer| layer == 0);
    };
    ensure!(
        kinds.len() == config.layers && kinds.iter().all(|kind| kind == "dense" || kind == "sparse"),
        "`mlp_layer_types` must be dense or sparse for each of the {} layers",
        config.layers
    );
    deepseek_v3::build_with(config, b, |layer| kinds[layer] == "dense")
}
