//! LFM2. Most layers use a gated short convolution, and the others use attention.

use anyhow::Result;
use serde_json::{Value, json};

use crate::arch::builder::Builder;
use crate::arch::common::AttentionSpec;
use crate::arch::config::{Family, Hyperparameters, ModelConfig};
use crate::arch::fields::Fields;
use crate::arch::rope;
use crate::layers::{Convolution, Decoder, DecoderBlock, Layer, ShortConvolution};

pub const FAMILY: Family = Family { read, ..Family::new("lfm2", "Lfm2", defaults, build) };

fn defaults() -> Value {
    json!({
        "max_position_embeddings": 128_000, "num_key_value_heads": 8, "norm_eps": 1e-5, "rope_theta": 1e6,
        "tie_word_embeddings": true, "conv_L_cache": 3,
        "block_auto_adjust_ff_dim": true, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256,
    })
}

fn read(fields: Fields) -> Result<Hyperparameters> {
    fields.require_flag("block_use_swiglu", true)?;
    fields.require_flag("use_pos_enc", true)?;
    fields.require_value("hidden_act", "silu")?;
    let mut width = match fields.size("block_ff_dim")? {
        Some(width) => width,
        None => fields.required_size("intermediate_size")?,
    };
    if fields.is_on("block_auto_adjust_ff_dim")? {
        width = 2 * width / 3;
        if let Some(multiplier) = fields.number("block_ffn_dim_multiplier")? {
            let scaled = (multiplier * width as f64).min(f64::from(u32::MAX)) as usize;
            width = scaled.next_multiple_of(fields.required_size("block_multiple_of")?);
        }
    }
    let epsilon = fields.required_number("norm_eps")?;
    Hyperparameters::read(Fields(&fields.with([("intermediate_size", width.into()), ("rms_norm_eps", epsilon.into())])))
}

fn build(config: &ModelConfig, b: &mut Builder) -> Result<Decoder> {
    let fields = config.fields();
    let rope = rope::read(config.fields(), config.heads.size)?;
    let channels = b.partition(config.hidden);
    let taps = fields.kernel_size("conv_L_cache")?;
    let bias = fields.is_on("conv_bias")?;
    let attention_layers = fields.counts("full_attn_idxs")?;
    let is_convolution = fields.layers_of_type("conv", config.layers, |layer| {
        attention_layers.as_ref().is_some_and(|layers| !layers.contains(&layer))
    })?;
    let attention = AttentionSpec {
        norms: Some(["q_layernorm", "k_layernorm"]),
        output: Some("out_proj"),
        ..AttentionSpec::new(&rope)
    };
    let convolution = |b: &mut Builder| {
        let weight = b.partitioned_tensor("conv.conv.weight", &channels, &[1, taps]);
        let conv_bias = bias.then(|| b.partitioned_tensor("conv.conv.bias", &channels, &[]));
        Layer::Convolution(ShortConvolution {
            projection: b.projection("conv", &["in_proj"], &vec![channels.clone(); 3], bias),
            convolution: Convolution {
                bias: conv_bias,
                ..b.convolution(weight, [channels.local_length(), taps, 1], 0)
            },
            output: b.row_parallel("conv.out_proj", &channels, bias),
        })
    };
    let mlp =
        |b: &mut Builder| Layer::Mlp(b.mlp_with_names("feed_forward", &["w1", "w3", "w2"], config.intermediate, false));
    b.decoder_with_norm("embedding_norm", |b, layer| {
        let mixer = b.sublayer(
            Some("operator_norm"),
            |b| if is_convolution[layer] { convolution(b) } else { attention.build(b) },
            None,
        );
        Ok(DecoderBlock::new([mixer, b.sublayer(Some("ffn_norm"), mlp, None)]))
    })
}
