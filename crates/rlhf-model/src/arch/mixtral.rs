//! Mixtral: Mistral, with experts.

use anyhow::Result;
use serde_json::{Value, json};

use crate::arch::builder::Builder;
use crate::arch::common::AttentionSpec;
use crate::arch::config::{Family, ModelConfig};
use crate::arch::experts::{ExpertStorage, MoeSpec};
use crate::arch::rope;
use crate::layers::Decoder;

pub const FAMILY: Family = Family::new("mixtral", "Mixtral", defaults, build);

fn defaults() -> Value {
    json!({
        "max_position_embeddings": 131_072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
        "num_experts_per_tok": 2,
    })
}

fn build(config: &ModelConfig, b: &mut Builder) -> Result<Decoder> {
    let fields = config.fields();
    let rope = rope::read(config.fields(), config.heads.size)?;
    let attention =
        AttentionSpec { window: config.uniform_window(fields.size("sliding_window")?)?, ..AttentionSpec::new(&rope) };
    let experts = MoeSpec {
        module: "block_sparse_moe",
        peft_names: Some(["mlp", "gate"]),
        storages: &[ExpertStorage::PerExpert(["w1", "w3", "w2"])],
        ..MoeSpec::read(fields, ["num_local_experts", "num_experts"], "intermediate_size")?
    };
    b.decoder(|b, _| b.block(|b| attention.build(b), |b| experts.build(b).into()))
}
