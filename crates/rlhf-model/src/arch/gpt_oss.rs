//! gpt-oss. It has attention sinks, a sliding window in every second layer, and experts with biases and a clamped
//! SwiGLU.

use anyhow::{Result, ensure};
use rlhf_kernels::Activation;
use serde_json::{Value, json};

use crate::arch::builder::Builder;
use crate::arch::common::AttentionSpec;
use crate::arch::config::{Family, Hyperparameters, ModelConfig};
use crate::arch::experts::{ExpertStorage, MoeSpec};
use crate::arch::fields::Fields;
use crate::arch::rope;
use crate::layers::Decoder;

pub const FAMILY: Family = Family { read, ..Family::new("gpt_oss", "GptOss", defaults, build) };

/// transformers uses this limit whatever the config says.
const SWIGLU_LIMIT: f32 = 7.0;

fn defaults() -> Value {
    json!({
        "max_position_embeddings": 131_072, "head_dim": 64, "num_key_value_heads": 8, "sliding_window": 128,
        "rms_norm_eps": 1e-5, "rope_theta": 150_000, "attention_bias": true, "num_experts_per_tok": 4,
    })
}

fn read(fields: Fields) -> Result<Hyperparameters> {
    fields.require_value("swiglu_limit", SWIGLU_LIMIT)?;
    fields.require_value("hidden_act", "silu")?;
    fields.aliased_size("num_experts_per_tok", "experts_per_token")?;
    ensure!(
        fields.get("rope_scaling").or(fields.get("rope_parameters")).is_some(),
        "it has no `rope_parameters`, and transformers would make some up; give them"
    );
    Ok(Hyperparameters { activation: Activation::Clamped(SWIGLU_LIMIT), ..Hyperparameters::read(fields)? })
}

fn build(config: &ModelConfig, b: &mut Builder) -> Result<Decoder> {
    let fields = config.fields();
    let rope = rope::read(config.fields(), config.heads.size)?;
    let windows = config.windows(Some(fields.required_size("sliding_window")?), |layer| layer.is_multiple_of(2))?;
    let experts = MoeSpec {
        router: "router",
        storages: &[ExpertStorage::Interleaved],
        ..MoeSpec::read(fields, ["num_local_experts", "num_experts"], "intermediate_size")?
    };
    b.decoder(|b, layer| {
        let attention =
            AttentionSpec { window: windows[layer], has_sinks: true, ..AttentionSpec::read(config, &rope)? };
        b.block(|b| attention.build(b), |b| experts.build(b).into())
    })
}
