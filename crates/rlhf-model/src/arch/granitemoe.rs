//! Granite MoE: Llama with experts, and with a multiplier on the embedding, the scores, each residual and the logits.

use anyhow::Result;
use rlhf_kernels::Heads;
use serde_json::json;

use crate::arch::builder::Builder;
use crate::arch::config::{Config, Family, Sizes};
use crate::arch::experts::{ExpertParts, Storage};
use crate::arch::fields::Fields;
use crate::arch::parts::AttentionParts;
use crate::arch::rope;
use crate::layers::{After, Decoder};

pub const FAMILY: Family =
    Family { read, ..Family::new(["granitemoe", "GraniteMoe"], || json!({"num_experts_per_tok": 2}), build) };

fn read(fields: Fields) -> Result<Sizes> {
    let sizes = Sizes::read(fields)?;
    Ok(Sizes { heads: Heads { scale: multiplier(fields, "attention_multiplier")?, ..sizes.heads }, ..sizes })
}

fn multiplier(fields: Fields, key: &str) -> Result<f32> {
    Ok(fields.number(key)?.unwrap_or(1.0) as f32)
}

fn build(config: &Config, b: &mut Builder) -> Result<Decoder> {
    let fields = config.fields();
    let rope = rope::read(config.fields(), config.heads.size)?;
    let attention = AttentionParts { window: config.one_window(None)?, ..AttentionParts::read(config, &rope)? };
    let experts = ExpertParts {
        module: "block_sparse_moe",
        router: "router.layer",
        storages: &[Storage::Stacked(["input_linear.weight", "output_linear.weight"])],
        ..ExpertParts::read(fields, ["num_local_experts"; 2], "intermediate_size")?
    };
    let residual = multiplier(fields, "residual_multiplier")?;
    let mut decoder = b.decoder(|b, _| {
        let mut block = b.block(|b| attention.build(b), |b| experts.build(b).into())?;
        (block.mixer.after, block.feed_forward.after) = (After::Scale(residual), After::Scale(residual));
        Ok(block)
    })?;
    decoder.embedding.scale = multiplier(fields, "embedding_multiplier")?;
    if b.has_language_head() {
        decoder.scale = multiplier(fields, "logits_scaling")?.recip();
    }
    Ok(decoder)
}
