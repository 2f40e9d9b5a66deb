//! Granite, dense or MoE: Llama with constant multipliers on the embedding, the attention scores, each residual branch
//! and the logits.

use anyhow::Result;
use rlhf_kernels::Heads;
use serde_json::json;

use crate::arch::builder::Builder;
use crate::arch::common::AttentionSpec;
use crate::arch::config::{Family, Hyperparameters, ModelConfig};
use crate::arch::experts::{ExpertStorage, MoeSpec};
use crate::arch::fields::Fields;
use crate::arch::rope;
use crate::layers::{Decoder, Layer, PostOp};

pub const FAMILY: Family = Family { read, ..Family::new("granite", "Granite", || json!({}), build) };
pub const MOE: Family =
    Family { read, ..Family::new("granitemoe", "GraniteMoe", || json!({"num_experts_per_tok": 2}), build_moe) };

fn read(fields: Fields) -> Result<Hyperparameters> {
    let sizes = Hyperparameters::read(fields)?;
    Ok(Hyperparameters { heads: Heads { scale: multiplier(fields, "attention_multiplier")?, ..sizes.heads }, ..sizes })
}

fn multiplier(fields: Fields, key: &str) -> Result<f32> {
    Ok(fields.number(key)?.unwrap_or(1.0) as f32)
}

fn build(config: &ModelConfig, b: &mut Builder) -> Result<Decoder> {
    let bias = config.fields().is_on("mlp_bias")?;
    build_with(config, b, |b| b.dense_mlp(bias))
}

fn build_moe(config: &ModelConfig, b: &mut Builder) -> Result<Decoder> {
    let experts = MoeSpec {
        module: "block_sparse_moe",
        router: "router.layer",
        peft_names: Some(["block_sparse_moe", "router"]),
        storages: &[ExpertStorage::Stacked(["input_linear.weight", "output_linear.weight"])],
        ..MoeSpec::read(config.fields(), ["num_local_experts"; 2], "intermediate_size")?
    };
    build_with(config, b, |b| experts.build(b).into())
}

fn build_with(config: &ModelConfig, b: &mut Builder, feed_forward: impl Fn(&mut Builder) -> Layer) -> Result<Decoder> {
    let fields = config.fields();
    let rope = rope::read(fields, config.heads.size)?;
    let attention = AttentionSpec { window: config.uniform_window(None)?, ..AttentionSpec::read(config, &rope)? };
    let residual = multiplier(fields, "residual_multiplier")?;
    let mut decoder = b.decoder(|b, _| {
        let mut block = b.block(|b| attention.build(b), &feed_forward)?;
        for sublayer in &mut block.sublayers {
            sublayer.after = PostOp::Scale(residual);
        }
        Ok(block)
    })?;
    decoder.embedding.scale = multiplier(fields, "embedding_multiplier")?;
    if b.has_language_head() {
        decoder.scale = multiplier(fields, "logits_scaling")?.recip();
    }
    Ok(decoder)
}
