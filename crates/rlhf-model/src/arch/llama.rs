//! Llama, whose fields and names many other families share.

use anyhow::{Result, ensure};
use rlhf_kernels::{Heads, NormKind};

use crate::arch::builder::Builder;
use crate::arch::config::{Config, Family};
use crate::arch::fields::Fields;
use crate::arch::rope;
use crate::layers::{Attention, Block, Decoder, Embedding, FeedForward, Mixer, Mlp, Projection};

pub const FAMILY: Family = Family { model_type: "llama", class: ["Llama", "ForCausalLM"], read, build };

fn read(fields: Fields) -> Result<Config> {
    let (bias, mlp_bias) = (fields.flag("attention_bias")? == Some(true), fields.flag("mlp_bias")? == Some(true));
    Ok(Config { qkv_bias: bias, output_bias: bias, mlp_bias, ..read_shared(fields, &FAMILY, 2048, None)? })
}

/// With no biases. `context` and `head_size` are the family's defaults.
pub fn read_shared(
    fields: Fields,
    family: &'static Family,
    context: usize,
    head_size: Option<usize>,
) -> Result<Config> {
    let (hidden, query) = (fields.required_size("hidden_size")?, fields.required_size("num_attention_heads")?);
    let size = fields.size("head_dim")?.or(head_size).unwrap_or(hidden / query);
    let heads = Heads::new(query, fields.size("num_key_value_heads")?.unwrap_or(query), size);
    ensure!(query.is_multiple_of(heads.key), "`num_key_value_heads` does not divide `num_attention_heads`");
    ensure!(size > 0 && size.is_multiple_of(2), "the head size {size} must be even");
    let context = fields.size("max_position_embeddings")?.unwrap_or(context);
    Ok(Config {
        family,
        hidden,
        heads,
        context,
        epsilon: fields.number("rms_norm_eps")?.unwrap_or(1e-6) as f32,
        activation: fields.activation("hidden_act", "silu")?,
        layers: fields.required_size("num_hidden_layers")?,
        vocabulary: fields.required_size("vocab_size")?,
        intermediate: fields.required_size("intermediate_size")?,
        rope: Some(rope::frequencies(fields, size, context)?),
        tied: fields.flag("tie_word_embeddings")?.unwrap_or(false),
        window: None,
        qkv_bias: false,
        output_bias: false,
        mlp_bias: false,
        stored_in_half: fields.is_stored_in_half()?,
        json: fields.0.clone(),
    })
}

pub fn build(config: &Config, builder: &mut Builder) -> Decoder {
    build_with(config, builder, None)
}

/// `head_norms` names the norms of each query head and each key head, in a family that has them.
pub fn build_with(config: &Config, b: &mut Builder, head_norms: Option<[&str; 2]>) -> Decoder {
    let Config { vocabulary, hidden, intermediate, heads, epsilon, qkv_bias, output_bias, mlp_bias, .. } = *config;
    let norm = |b: &mut Builder, module: &str, width| b.norm(module, NormKind::Rms, width, epsilon);
    let embedding = Embedding { tokens: b.weight("model.embed_tokens", &[vocabulary, hidden]), positions: None };
    let [query, key, value] = heads.widths();
    let projections = [("self_attn.q_proj", query), ("self_attn.k_proj", key), ("self_attn.v_proj", value)];
    let blocks = b.blocks("model.layers", |b| Block {
        mixer_norm: norm(b, "input_layernorm", hidden),
        mixer: Mixer::Attention(Attention {
            projection: Projection::Separate(projections.map(|(name, width)| b.linear(name, hidden, width, qkv_bias))),
            head_norms: head_norms.map(|names| names.map(|name| norm(b, name, heads.size))),
            output: b.linear("self_attn.o_proj", query, hidden, output_bias),
        }),
        feed_forward_norm: norm(b, "post_attention_layernorm", hidden),
        feed_forward: FeedForward::Dense(Mlp {
            activation: config.activation,
            gate: b.linear("mlp.gate_proj", hidden, intermediate, mlp_bias),
            up: Some(b.linear("mlp.up_proj", hidden, intermediate, mlp_bias)),
            down: b.linear("mlp.down_proj", intermediate, hidden, mlp_bias),
        }),
    });
    Decoder { blocks, norm: norm(b, "model.norm", hidden), head: b.head(&embedding, config.tied, "score"), embedding }
}
