//! Olmo 3: mostly sliding layers, a norm after each half of a block and none before, and norms across all heads.

use anyhow::Result;
use serde_json::json;

use crate::arch::builder::Builder;
use crate::arch::config::{Config, Family};
use crate::arch::parts::{AttentionParts, HEAD_NORMS};
use crate::arch::rope;
use crate::layers::{Block, Decoder};

pub const FAMILY: Family =
    Family::new(["olmo3", "Olmo3"], || json!({"rms_norm_eps": 1e-5, "sliding_window": 4096}), build);

fn build(config: &Config, b: &mut Builder) -> Result<Decoder> {
    let ropes = rope::read_by_kind(config.fields(), config.heads.size, None)?;
    let windows = config.windows(Some(config.fields().required_size("sliding_window")?), |layer| layer % 4 != 3)?;
    b.decoder(|b, layer| {
        let window = windows[layer];
        let rope = &ropes[usize::from(windows[layer].is_none())];
        let attention =
            AttentionParts { window, norms: HEAD_NORMS, across_heads: true, ..AttentionParts::read(config, rope)? };
        Ok(Block {
            mixer: b.around(None, |b| attention.build(b), Some("post_attention_layernorm")),
            feed_forward: b.around(None, |b| b.dense(false), Some("post_feedforward_layernorm")),
        })
    })
}
