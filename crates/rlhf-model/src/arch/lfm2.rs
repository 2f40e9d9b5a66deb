//! LFM2: gated short convolutions, with attention in some layers.

use anyhow::Result;
use serde_json::{Value, json};

use crate::arch::builder::Builder;
use crate::arch::config::{Config, Family, Sizes};
use crate::arch::fields::Fields;
use crate::arch::parts::AttentionParts;
use crate::arch::rope;
use crate::layers::{Block, Convolution, Decoder, FeedForward, Mixer, ShortConvolution};

pub const FAMILY: Family = Family { read, ..Family::new(["lfm2", "Lfm2"], defaults, build) };

fn defaults() -> Value {
    json!({
        "max_position_embeddings": 128_000, "num_key_value_heads": 8, "norm_eps": 1e-5, "rope_theta": 1e6,
        "tie_word_embeddings": true, "conv_L_cache": 3,
        "block_auto_adjust_ff_dim": true, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256,
    })
}

fn read(fields: Fields) -> Result<Sizes> {
    fields.require("block_use_swiglu", true)?;
    fields.require("use_pos_enc", true)?;
    fields.only("hidden_act", "silu")?;
    let mut width = fields.size("block_ff_dim")?.map_or_else(|| fields.required_size("intermediate_size"), Ok)?;
    if fields.is_on("block_auto_adjust_ff_dim")? {
        width = 2 * width / 3;
        if let Some(multiplier) = fields.number("block_ffn_dim_multiplier")? {
            let scaled = (multiplier * width as f64).min(f64::from(u32::MAX)) as usize;
            width = scaled.next_multiple_of(fields.required_size("block_multiple_of")?);
        }
    }
    Sizes::read(Fields(
        &fields
            .with([("intermediate_size", width.into()), ("rms_norm_eps", fields.required_number("norm_eps")?.into())]),
    ))
}

fn build(config: &Config, b: &mut Builder) -> Result<Decoder> {
    let fields = config.fields();
    let rope = rope::read(config.fields(), config.heads.size)?;
    let channels = b.even(config.hidden);
    let taps = fields.taps("conv_L_cache")?;
    let bias = fields.is_on("conv_bias")?;
    let attending = fields.counts("full_attn_idxs")?;
    let convolves =
        fields.layers_with("conv", config.layers, |layer| attending.as_ref().is_some_and(|it| !it.contains(&layer)))?;
    let attention = AttentionParts {
        norms: Some(["q_layernorm", "k_layernorm"]),
        output: Some("out_proj"),
        ..AttentionParts::new(&rope)
    };
    let convolution = |b: &mut Builder| {
        let weight = b.rows("conv.conv.weight", &channels, &[1, taps]);
        let own_bias = bias.then(|| b.rows("conv.conv.bias", &channels, &[]));
        Mixer::Convolution(ShortConvolution {
            projection: b.projection("conv", &["in_proj"], &vec![channels.clone(); 3], bias),
            convolution: Convolution { weight, bias: own_bias, channels: channels.own_length(), taps },
            output: b.contracting("conv.out_proj", &channels, bias),
        })
    };
    let mlp =
        |b: &mut Builder| FeedForward::Dense(b.mlp_of("feed_forward", &["w1", "w3", "w2"], config.intermediate, false));
    b.decoder_with("embedding_norm", |b, layer| {
        let mixer = b.around(
            Some("operator_norm"),
            |b| if convolves[layer] { convolution(b) } else { attention.build(b) },
            None,
        );
        Ok(Block { mixer, feed_forward: b.around(Some("ffn_norm"), mlp, None) })
    })
}
