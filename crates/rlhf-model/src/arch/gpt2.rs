//! GPT-2. It has learned position embeddings, LayerNorm, an MLP without a gate, and matrices that are stored as
//! `[inputs, outputs]`.

use anyhow::{Result, ensure};
use rlhf_kernels::{CacheKind, Heads, NormKind};
use serde_json::json;

use crate::arch::builder::Builder;
use crate::arch::config::{Family, Hyperparameters, ModelConfig};
use crate::arch::fields::Fields;
use crate::layers::{Attention, CoreAttention, Decoder, DecoderBlock, Layer, Sublayer};

pub const FAMILY: Family = Family {
    language_class_suffix: "LMHeadModel",
    read,
    ..Family::new("gpt2", "GPT2", || json!({"tie_word_embeddings": true}), build)
};

fn read(given: Fields) -> Result<Hyperparameters> {
    let fields = Fields(&given.with_aliases(&["n_embd", "n_head", "n_layer", "n_positions"]));
    fields.require_flag("add_cross_attention", false)?;
    fields.require_flag("scale_attn_by_inverse_layer_idx", false)?;
    fields.require_flag("scale_attn_weights", true)?;
    let hidden = fields.required_size("n_embd")?;
    let query = fields.required_size("n_head")?;
    let heads = Heads::new(query, query, hidden / query);
    ensure!(heads.size > 0, "the head size {} must be even", heads.size);
    Ok(Hyperparameters {
        hidden,
        heads,
        epsilon: fields.number("layer_norm_epsilon")?.unwrap_or(1e-5) as f32,
        activation: fields.activation("activation_function", "gelu_new")?,
        context: fields.size("n_positions")?.unwrap_or(1024),
        layers: fields.required_size("n_layer")?,
        vocabulary: fields.required_size("vocab_size")?,
        intermediate: fields.size("n_inner")?.unwrap_or(4 * hidden),
    })
}

fn build(config: &ModelConfig, b: &mut Builder) -> Result<Decoder> {
    let ModelConfig { hidden, intermediate, heads, all_heads, .. } = *config;
    let norm = |b: &mut Builder, module: &str| b.norm(module, NormKind::Layer, hidden);
    config.uniform_window(None)?;
    b.inputs_first = true;
    let embedding = b.embedding("transformer.wte", Some("transformer.wpe"));
    ensure!(all_heads.query_width() == hidden, "`n_head` does not divide `n_embd`");
    let head_columns = b.partition(all_heads.query).times(heads.size);
    let blocks = b.blocks("transformer.h", |b, _| {
        let attention_norm = norm(b, "ln_1");
        let projection = b.projection("attn", &["c_attn"], &vec![head_columns.clone(); 3], true);
        let attend = CoreAttention::new(heads, b.cache(CacheKind::Pages(heads)));
        let attention = Attention::new(projection, attend, b.row_parallel("attn.c_proj", &head_columns, true));
        let mixer = Sublayer::new(Some(attention_norm), Layer::Attention(attention.into()));
        let mlp_norm = norm(b, "ln_2");
        let mlp = b.ungated_mlp("mlp", ["c_fc", "c_proj"], intermediate, true);
        let feed_forward = Sublayer::new(Some(mlp_norm), Layer::Mlp(mlp));
        Ok(DecoderBlock::new([mixer, feed_forward]))
    })?;
    let norm = norm(b, "transformer.ln_f");
    Ok(b.assemble(embedding, blocks, norm, "classifier"))
}
