//! Olmo 3. Most layers have a sliding window, each half of a block has a norm only after it, and the query and key
//! norms span all heads.

use anyhow::Result;
use serde_json::json;

use crate::arch::builder::Builder;
use crate::arch::common::{AttentionSpec, QK_NORMS};
use crate::arch::config::{Family, ModelConfig};
use crate::arch::rope;
use crate::layers::{Decoder, DecoderBlock};

pub const FAMILY: Family =
    Family::new("olmo3", "Olmo3", || json!({"rms_norm_eps": 1e-5, "sliding_window": 4096}), build);

fn build(config: &ModelConfig, b: &mut Builder) -> Result<Decoder> {
    let ropes = rope::read_sliding_and_full(config.fields(), config.heads.size, None)?;
    let windows = config.windows(Some(config.fields().required_size("sliding_window")?), |layer| layer % 4 != 3)?;
    b.decoder(|b, layer| {
        let window = windows[layer];
        let rope = ropes.for_layer(window);
        let attention =
            AttentionSpec { window, norms: QK_NORMS, norms_span_heads: true, ..AttentionSpec::read(config, rope)? };
        Ok(DecoderBlock {
            mixer: b.sublayer(None, |b| attention.build(b), Some("post_attention_layernorm")),
            feed_forward: b.sublayer(None, |b| b.dense_mlp(false), Some("post_feedforward_layernorm")),
        })
    })
}
