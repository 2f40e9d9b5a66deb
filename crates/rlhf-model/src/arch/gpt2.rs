//! GPT-2: learned positions, layer norms, no gate, and matrices that are stored inputs first.

use anyhow::{Result, ensure};
use rlhf_kernels::{Heads, NormKind};

use crate::arch::builder::Builder;
use crate::arch::config::{Config, Family};
use crate::arch::fields::Fields;
use crate::layers::{Attention, Block, Decoder, Embedding, FeedForward, Mixer, Mlp, Projection};

pub const FAMILY: Family = Family { model_type: "gpt2", class: ["GPT2", "LMHeadModel"], read, build };

fn read(given: Fields) -> Result<Config> {
    let fields = Fields(&given.with_aliases(&["n_embd", "n_head", "n_layer", "n_positions"]));
    fields.require("add_cross_attention", false)?;
    fields.require("scale_attn_by_inverse_layer_idx", false)?;
    fields.require("scale_attn_weights", true)?;
    let (hidden, query) = (fields.required_size("n_embd")?, fields.required_size("n_head")?);
    let heads = Heads::new(query, query, hidden / query);
    ensure!(heads.size > 0, "the head size {} must be even", heads.size);
    Ok(Config {
        family: &FAMILY,
        hidden,
        heads,
        epsilon: fields.number("layer_norm_epsilon")?.unwrap_or(1e-5) as f32,
        activation: fields.activation("activation_function", "gelu_new")?,
        context: fields.size("n_positions")?.unwrap_or(1024),
        layers: fields.required_size("n_layer")?,
        vocabulary: fields.required_size("vocab_size")?,
        intermediate: fields.size("n_inner")?.unwrap_or(4 * hidden),
        rope: None,
        tied: fields.flag("tie_word_embeddings")?.unwrap_or(true),
        window: None,
        qkv_bias: true,
        output_bias: true,
        mlp_bias: true,
        stored_in_half: fields.is_stored_in_half()?,
        json: given.0.clone(),
    })
}

fn build(config: &Config, b: &mut Builder) -> Decoder {
    let Config { vocabulary, context, hidden, intermediate, epsilon, tied, .. } = *config;
    let norm = |b: &mut Builder, module: &str| b.norm(module, NormKind::Layer, hidden, epsilon);
    b.inputs_first = true;
    let tokens = b.weight("transformer.wte", &[vocabulary, hidden]);
    let embedding = Embedding { tokens, positions: Some(b.weight("transformer.wpe", &[context, hidden])) };
    let blocks = b.blocks("transformer.h", |b| Block {
        mixer_norm: norm(b, "ln_1"),
        mixer: Mixer::Attention(Attention {
            projection: Projection::Fused(b.linear("attn.c_attn", hidden, 3 * hidden, true)),
            head_norms: None,
            output: b.linear("attn.c_proj", hidden, hidden, true),
        }),
        feed_forward_norm: norm(b, "ln_2"),
        feed_forward: FeedForward::Dense(Mlp {
            activation: config.activation,
            gate: b.linear("mlp.c_fc", hidden, intermediate, true),
            up: None,
            down: b.linear("mlp.c_proj", intermediate, hidden, true),
        }),
    });
    Decoder { blocks, norm: norm(b, "transformer.ln_f"), head: b.head(&embedding, tied, "classifier"), embedding }
}
