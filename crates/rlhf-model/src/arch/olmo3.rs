//! Olmo 3: OLMo 2, with a sliding window on most layers.

use anyhow::Result;
use serde_json::json;

use crate::arch::builder::Builder;
use crate::arch::common::AttentionSpec;
use crate::arch::config::{Family, ModelConfig};
use crate::arch::{olmo2, rope};
use crate::layers::Decoder;

pub const FAMILY: Family =
    Family::new("olmo3", "Olmo3", || json!({"rms_norm_eps": 1e-5, "sliding_window": 4096}), build);

fn build(config: &ModelConfig, b: &mut Builder) -> Result<Decoder> {
    let ropes = rope::read_sliding_and_full(config.fields(), config.heads.size, None)?;
    let windows = config.windows(Some(config.fields().required_size("sliding_window")?), |layer| layer % 4 != 3)?;
    b.decoder(|b, layer| {
        let window = windows[layer];
        let rope = ropes.for_layer(window);
        Ok(olmo2::block(b, AttentionSpec { window, ..AttentionSpec::read(config, rope)? }))
    })
}
