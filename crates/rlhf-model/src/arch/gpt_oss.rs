//! gpt-oss: sinks, a window on every second layer, and experts with biases and a clamp.

use anyhow::{Result, ensure};
use rlhf_kernels::Activation;
use serde_json::{Value, json};

use crate::arch::builder::Builder;
use crate::arch::config::{Config, Family, Sizes};
use crate::arch::experts::{ExpertParts, Storage};
use crate::arch::fields::Fields;
use crate::arch::parts::AttentionParts;
use crate::arch::rope;
use crate::layers::Decoder;

pub const FAMILY: Family = Family { read, ..Family::new(["gpt_oss", "GptOss"], defaults, build) };

/// transformers has it built in, whatever the config says.
const LIMIT: f32 = 7.0;

fn defaults() -> Value {
    json!({
        "max_position_embeddings": 131_072, "head_dim": 64, "num_key_value_heads": 8, "sliding_window": 128,
        "rms_norm_eps": 1e-5, "rope_theta": 150_000, "attention_bias": true, "num_experts_per_tok": 4,
    })
}

fn read(fields: Fields) -> Result<Sizes> {
    fields.only("swiglu_limit", LIMIT)?;
    fields.only("hidden_act", "silu")?;
    fields.aliased_size(["num_experts_per_tok", "experts_per_token"])?;
    ensure!(
        fields.get("rope_scaling").or(fields.get("rope_parameters")).is_some(),
        "it has no `rope_parameters`, and transformers would make some up; give them"
    );
    Ok(Sizes { activation: Activation::Clamped(LIMIT), ..Sizes::read(fields)? })
}

fn build(config: &Config, b: &mut Builder) -> Result<Decoder> {
    let fields = config.fields();
    let rope = rope::read(config.fields(), config.heads.size)?;
    let windows = config.windows(Some(fields.required_size("sliding_window")?), |layer| layer.is_multiple_of(2))?;
    let experts = ExpertParts {
        router: "router",
        storages: &[Storage::Interleaved],
        ..ExpertParts::read(fields, ["num_local_experts", "num_experts"], "intermediate_size")?
    };
    b.decoder(|b, layer| {
        let attention =
            AttentionParts { window: windows[layer], has_sinks: true, ..AttentionParts::read(config, &rope)? };
        b.block(|b| attention.build(b), |b| experts.build(b).into())
    })
}
