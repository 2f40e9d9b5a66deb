//! Gemma 4. Its layers with full attention have wider heads than those with a sliding window, values are normalised,
//! and scores are not scaled. The small models have per-layer embeddings, and late layers that reuse earlier keys and
//! values. The MoE model has experts beside each MLP.

use anyhow::{Context, Result, ensure};
use rlhf_kernels::{Heads, NormKind};
use serde_json::{Map, Value, json};

use crate::arch::builder::Builder;
use crate::arch::common::{AttentionSpec, QK_NORMS};
use crate::arch::config::{Family, Hyperparameters, ModelConfig};
use crate::arch::experts::{MoeSpec, PER_EXPERT, STACKED};
use crate::arch::fields::Fields;
use crate::arch::{gemma2, rope};
use crate::layers::{
    CoreAttention, Decoder, DecoderBlock, Embedding, Layer, Norm, PerLayerEmbeddings, PerLayerGate, RopeTable,
    SharedKvAttention, Sublayer,
};
use crate::params::form::StoredForm;

pub const FAMILY: Family = Family { read, ..Family::new("gemma4_text", "Gemma4", defaults, build) };
pub const WITH_TOWERS: Family =
    FAMILY.with_vision("gemma4", &["vision_tower.", "audio_tower.", "embed_vision.", "embed_audio."]);

fn defaults() -> Value {
    json!({
        "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512, "max_position_embeddings": 131_072,
        "sliding_window": 512, "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262_144,
        "tie_word_embeddings": true,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    })
}

fn read(fields: Fields) -> Result<Hyperparameters> {
    // With `vision`, only an image's tokens see later ones.
    fields.require_value("use_bidirectional_attention", "vision")?;
    gemma2::read_sizes(fields)
}

/// How one layer attends.
struct LayerAttention {
    window: Option<usize>,
    heads: Heads,
    rope: RopeTable,
    /// The earlier layer whose keys and values it reuses.
    source: Option<usize>,
}

fn read_layers(config: &ModelConfig) -> Result<Vec<LayerAttention>> {
    let fields = config.fields();
    let mut windows = config.windows(Some(fields.required_size("sliding_window")?), |layer| layer % 6 != 5)?;
    // transformers gives the last layer full attention, whatever the config says.
    windows[config.layers - 1] = None;
    let first_shared = config.layers.saturating_sub(fields.count("num_kv_shared_layers")?.unwrap_or(0));
    let mut layers: Vec<LayerAttention> = Vec::new();
    for (layer, &window) in windows.iter().enumerate() {
        let heads = read_heads(config, layer, window.is_none())?;
        let kind = if window.is_some() { "sliding_attention" } else { "full_attention" };
        let parameters = fields.object("rope_parameters")?.and_then(|all| all.get(kind));
        let parameters = parameters.with_context(|| format!("`rope_parameters` has no `{kind}`"))?;
        let rope_fields = fields.with([("rope_parameters", parameters.clone()), ("rope_scaling", Value::Null)]);
        let read_rope = if parameters["rope_type"] == "proportional" { rope::read_partial } else { rope::read };
        let mut source = None;
        if layer >= first_shared {
            let earlier =
                layers[..first_shared].iter().rposition(|earlier| earlier.window == window && earlier.heads == heads);
            source =
                Some(earlier.with_context(|| format!("`num_kv_shared_layers` leaves layer {layer} no keys to reuse"))?);
        }
        layers.push(LayerAttention { window, heads, rope: read_rope(Fields(&rope_fields), heads.size)?, source });
    }
    Ok(layers)
}

/// The published configs give the heads of all full-attention layers, and transformers saves those of each layer.
fn read_heads(config: &ModelConfig, layer: usize, is_full: bool) -> Result<Heads> {
    let fields = config.fields();
    let mut overrides = Map::new();
    if let Some(by_layer) = fields.object("per_layer_config")? {
        if let Some(key) = by_layer.0.keys().find(|key| key.parse() == Ok(layer)) {
            overrides.extend(by_layer.object(key)?.into_iter().flat_map(|own| own.0.clone()));
        }
    } else if is_full {
        overrides.insert("head_dim".into(), fields.required_size("global_head_dim")?.into());
        if fields.is_on("attention_k_eq_v")? {
            overrides.insert("num_key_value_heads".into(), fields.size("num_global_key_value_heads")?.into());
        }
    }
    overrides.retain(|_, value| !value.is_null());
    let are_heads = overrides.keys().all(|key| key == "head_dim" || key == "num_key_value_heads");
    ensure!(are_heads, "`per_layer_config` may only change `head_dim` and `num_key_value_heads`");
    let mut own = fields.0.clone();
    own.extend(overrides);
    Ok(Heads { scale: 1.0, ..gemma2::read_sizes(Fields(&own))?.heads })
}

fn build(config: &ModelConfig, b: &mut Builder) -> Result<Decoder> {
    let fields = config.fields();
    let layers = read_layers(config)?;
    let per_layer_width = fields.count("hidden_size_per_layer_input")?.unwrap_or(0);
    let experts = fields.is_on("enable_moe_block")?.then(|| read_experts(fields)).transpose()?;
    let doubles_shared_mlps = fields.is_on("use_double_wide_mlp")?;
    let mut decoder = gemma2::decoder(config, b, |b, layer| {
        let mixer = attention(config, b, &layers, layer)?;
        let mixer = b.sublayer(Some("input_layernorm"), |_| mixer, Some("post_attention_layernorm"));
        let is_doubled = doubles_shared_mlps && layers[layer].source.is_some();
        let mlp =
            |b: &mut Builder| Layer::Mlp(b.mlp("mlp", config.intermediate * if is_doubled { 2 } else { 1 }, false));
        let feed_forward = match &experts {
            None => b.sublayer(Some("pre_feedforward_layernorm"), mlp, Some("post_feedforward_layernorm")),
            Some(experts) => {
                let branches = vec![
                    b.sublayer(Some("pre_feedforward_layernorm"), mlp, Some("post_feedforward_layernorm_1")),
                    b.sublayer(None, |b| build_experts(b, experts), Some("post_feedforward_layernorm_2")),
                ];
                b.sublayer(None, |_| Layer::Parallel(branches), Some("post_feedforward_layernorm"))
            }
        };
        let mut sublayers = vec![mixer, feed_forward];
        if per_layer_width > 0 {
            sublayers.push(per_layer_gate(b, layer, per_layer_width));
        }
        let scale = Some(b.tensor_with_forms("layer_scalar", &[1], vec![StoredForm::Buffer]));
        Ok(DecoderBlock { sublayers, scale })
    })?;
    if per_layer_width > 0 {
        fields.require_value("vocab_size_per_layer_input", config.vocabulary)?;
        decoder.per_layer = Some(per_layer_embeddings(b, per_layer_width));
    }
    Ok(decoder)
}

fn attention(config: &ModelConfig, b: &mut Builder, layers: &[LayerAttention], layer: usize) -> Result<Layer> {
    let LayerAttention { window, heads, ref rope, source } = layers[layer];
    let spec = AttentionSpec {
        window,
        heads: Some(heads),
        norms: QK_NORMS,
        values_are_keys: window.is_none() && config.fields().is_on("attention_k_eq_v")?,
        ..AttentionSpec::read(config, rope)?
    };
    let Some(source) = source else {
        let mut attention = spec.build_attention(b);
        attention.value_norm = Some(Norm::rms(b.constant("self_attn.v_norm", &[heads.size], 1.0), config.epsilon));
        attention.attend.shares_kv = layers.iter().any(|later| later.source == Some(layer));
        return Ok(Layer::Attention(attention.into()));
    };
    for module in ["k_proj", "v_proj", "k_norm"] {
        b.mark_unused(&format!("self_attn.{module}."));
    }
    let columns = b.partition(heads.query).times(heads.size);
    // Each layer up to the source has one cache, so the source's has its index.
    let attend = CoreAttention::new(spec.local_heads(b), source);
    Ok(Layer::SharedKv(Box::new(SharedKvAttention {
        query: b.column_parallel("self_attn.q_proj", config.hidden, &columns, spec.qkv_bias),
        query_norm: b.norm("self_attn.q_norm", NormKind::Rms, heads.size),
        attend: CoreAttention { rope: Some(b.rope(rope)), ..attend },
        output: b.row_parallel("self_attn.o_proj", &columns, spec.output_bias),
    })))
}

fn read_experts(fields: Fields) -> Result<MoeSpec> {
    let renamed = fields.with([("num_experts_per_tok", fields.required_size("top_k_experts")?.into())]);
    let experts = MoeSpec::read(Fields(&renamed), ["num_experts"; 2], "moe_intermediate_size")?;
    Ok(MoeSpec { module: "", router: "router.proj", storages: &[STACKED, PER_EXPERT], ..experts })
}

fn build_experts(b: &mut Builder, spec: &MoeSpec) -> Layer {
    let mut layer = spec.build(b);
    layer.norm = Some(b.rms_norm("pre_feedforward_layernorm_2"));
    layer.router.norm = Some(Norm::rms(b.tensor("router.scale", &[b.config.hidden]), b.config.epsilon));
    layer.router.expert_scales = Some(b.tensor("router.per_expert_scale", &[spec.count]));
    layer.into()
}

fn per_layer_gate(b: &mut Builder, layer: usize, width: usize) -> Sublayer {
    let hidden = b.config.hidden;
    let gate = b.replicated(|b| PerLayerGate {
        columns: layer * width..(layer + 1) * width,
        activation: b.config.activation,
        gate: b.replicated_linear("per_layer_input_gate", hidden, width, false),
        output: b.replicated_linear("per_layer_projection", width, hidden, false),
    });
    b.sublayer(None, |_| Layer::PerLayerGate(gate), Some("post_per_layer_input_norm"))
}

/// `layer_width` is the width of one block's embedding.
fn per_layer_embeddings(b: &mut Builder, layer_width: usize) -> PerLayerEmbeddings {
    let config = b.config;
    let name = |module: &str| format!("{}.{module}", config.module);
    let width = config.layers * layer_width;
    let table = b.weight(&name("embed_tokens_per_layer"), &[config.vocabulary, width]);
    let embedding = Embedding { table: b.table(table), positions: None, scale: (layer_width as f32).sqrt() };
    b.replicated(|b| PerLayerEmbeddings {
        embedding,
        projection: b.replicated_linear(&name("per_layer_model_projection"), config.hidden, width, false),
        norm: b.norm(&name("per_layer_projection_norm"), NormKind::Rms, layer_width),
        width,
    })
}
