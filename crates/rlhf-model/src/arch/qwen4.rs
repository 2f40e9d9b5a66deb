//! Qwen4, dense or MoE. It has Qwen3.5's layers, with four residual streams and an indexer that makes attention sparse.
//! The MoE models may also have n-gram embeddings.

use anyhow::{Result, bail, ensure};
use rlhf_kernels::{Activation, BlockSparsity, CacheKind, Heads, NormKind};
use serde_json::{Value, json};

use crate::arch::builder::Builder;
use crate::arch::config::{Family, ModelConfig};
use crate::arch::experts::{MoeSpec, PER_EXPERT, STACKED};
use crate::arch::fields::Fields;
use crate::arch::lora::Coverage;
use crate::arch::ngrams::NgramSpec;
use crate::arch::qwen3_5::{self, DeltaNetSpec};
use crate::arch::rope;
use crate::layers::{
    Attention, Decoder, DecoderBlock, DeltaProjections, HyperConnection, Indexer, Layer, Projection, RopeTable,
    StreamMixer, Sublayer,
};

pub const FAMILY: Family = Family { carried: &["mtp."], ..Family::new("qwen4_text", "Qwen4", defaults, build) };
pub const MOE: Family = Family {
    read: qwen3_5::read_moe,
    carried: &["mtp."],
    ..Family::new("qwen4_moe_text", "Qwen4Moe", moe_defaults, build_moe)
};
/// The name under which the MoE architecture was previewed.
pub const EXPERIMENTAL: Family = Family { model_type: "qwen4_exp_text", class_prefix: "Qwen4Exp", ..MOE };

pub const WITH_VISION: Family = FAMILY.with_vision("qwen4", &["visual.", "mtp."]);
pub const MOE_WITH_VISION: Family = MOE.with_vision("qwen4_moe", &["visual.", "mtp."]);
pub const EXPERIMENTAL_WITH_VISION: Family = EXPERIMENTAL.with_vision("qwen4_exp", &["visual.", "mtp."]);

fn defaults() -> Value {
    json!({
        "max_position_embeddings": 32768, "head_dim": 256, "num_key_value_heads": 2, "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
        "linear_num_key_heads": 16, "linear_num_value_heads": 32, "hc_count": 4, "hc_lowrank": 320,
        "indexer_n_heads": 16, "indexer_head_dim": 256, "indexer_budget": 2048, "indexer_compress_ratio": 4,
        "num_experts_per_tok": 10, "norm_topk_prob": true, "ple_conv_kernel_size": 4, "ngram_size": 3,
        "heads_per_ngram": 8, "ngram_vocab_size_base": 20_000_000, "make_ngram_vocab_size_divisible_by": 128,
        "seed": 1234, "split_ngram_parts": 512,
    })
}

fn moe_defaults() -> Value {
    let mut defaults = defaults();
    defaults["indexer_n_heads"] = 4.into();
    defaults
}

fn build(config: &ModelConfig, b: &mut Builder) -> Result<Decoder> {
    build_with(config, b, None, |b| b.dense_mlp(false))
}

fn build_moe(config: &ModelConfig, b: &mut Builder) -> Result<Decoder> {
    let fields = config.fields();
    let mut experts = MoeSpec::read(fields, ["num_experts"; 2], "moe_intermediate_size")?;
    experts.storages = &[STACKED, PER_EXPERT];
    experts.routing.normalises = fields.is_on("norm_topk_prob")?;
    build_with(config, b, NgramSpec::read(config)?, |b| experts.build_with_gated_shared(b, config.intermediate).into())
}

fn build_with(
    config: &ModelConfig,
    b: &mut Builder,
    ngrams: Option<NgramSpec>,
    feed_forward: impl Fn(&mut Builder) -> Layer,
) -> Result<Decoder> {
    let fields = config.fields();
    let rope = rope::read_partial(fields, config.heads.size)?;
    let attention = qwen3_5::gated_attention(config, &rope)?;
    let indexer = IndexerSpec::read(fields, &rope)?;
    let mut delta_net = DeltaNetSpec::read(fields, DeltaProjections::Separate)?;
    delta_net.gate_activation = match fields.text("output_gate_type")? {
        None | Some("silu") => Activation::Silu,
        Some("sigmoid") => Activation::Sigmoid,
        Some(other) => bail!("`output_gate_type` is `{other}`, which is not supported; silu and sigmoid are"),
    };
    let layer_types = fields.with_layer_type_renamed("indexed_attention", "full_attention");
    let is_recurrent = qwen3_5::recurrent_layers(Fields(&layer_types), config.layers)?;
    let streams = Streams { count: fields.required_size("hc_count")?, rank: fields.required_size("hc_lowrank")? };
    ensure!((2..=64).contains(&streams.count), "`hc_count` must be from 2 to 64");

    b.norm_offset = 1.0;
    let module = b.config.module;
    let embedding = b.embedding(&format!("{module}.embed_tokens"), None);
    let blocks = b.blocks(&format!("{module}.layers"), |b, layer| {
        let mut sublayers = Vec::new();
        if let Some(ngrams) = &ngrams {
            sublayers.extend(ngrams.build(b, layer, streams.count)?);
        }
        let mixer = if is_recurrent[layer] {
            delta_net.build(b)
        } else {
            let dense = attention.build_attention(b);
            Layer::Attention(Box::new(Attention { indexer: Some(indexer.build(b)), ..dense }))
        };
        sublayers.push(streams.connect(b, "attn_hyper_connection", mixer));
        let feed_forward = feed_forward(b);
        sublayers.push(streams.connect(b, "mlp_hyper_connection", feed_forward));
        Ok(DecoderBlock::new(sublayers))
    })?;
    let mixer_module = format!("{module}.hyper_connection_mixer");
    let norm = b.stream_norm(&format!("{mixer_module}.hc_norm"), streams.count);
    let stream_mixer = Some(streams.mixer(b, &mixer_module));
    Ok(Decoder { stream_mixer, ..b.assemble(embedding, blocks, norm, "score") })
}

/// The number of residual streams, and the rank of the gate that mixes them.
struct Streams {
    count: usize,
    rank: usize,
}

impl Streams {
    fn mixer(&self, b: &mut Builder, module: &str) -> StreamMixer {
        let width = self.count * b.config.hidden;
        b.replicated(|b| StreamMixer {
            streams: self.count,
            down: b.replicated_linear(&format!("{module}.input_mix_weight_down"), width, self.rank, false),
            up: b.replicated_linear(&format!("{module}.input_mix_weight_up"), self.rank, width, false),
        })
    }

    /// Connects a layer to the streams.
    fn connect(&self, b: &mut Builder, module: &str, layer: Layer) -> Sublayer {
        let width = self.count * b.config.hidden;
        let norm = b.stream_norm(&format!("{module}.hc_norm"), self.count);
        let mixer = self.mixer(b, module);
        let write =
            b.replicated(|b| b.replicated_linear(&format!("{module}.block_inject_weight"), width, self.count, false));
        Sublayer { hyper_connection: Some(HyperConnection { mixer, write }), ..Sublayer::new(Some(norm), layer) }
    }
}

struct IndexerSpec {
    heads: Heads,
    sparsity: BlockSparsity,
    rope: RopeTable,
}

impl IndexerSpec {
    fn read(fields: Fields, rope: &RopeTable) -> Result<Self> {
        fields.require_value("indexer_kv_heads", 1)?;
        let heads = Heads::new(fields.required_size("indexer_n_heads")?, 1, fields.required_size("indexer_head_dim")?);
        ensure!(2 * rope.frequencies.len() <= heads.size, "`indexer_head_dim` is less than the rotated part of a head");
        let block_size = fields.kernel_size("indexer_compress_ratio")?;
        let budget = fields.required_size("indexer_budget")?;
        ensure!(budget.is_multiple_of(block_size), "`indexer_compress_ratio` does not divide `indexer_budget`");
        let sparsity = BlockSparsity { block_size, blocks: budget / block_size };
        Ok(Self { heads, sparsity, rope: RopeTable { head_size: heads.size, ..rope.clone() } })
    }

    /// Every tensor-parallel rank has the whole indexer, so that all select the same keys.
    fn build(&self, b: &mut Builder) -> Indexer {
        let Self { heads, sparsity, .. } = *self;
        let block_size = sparsity.block_size;
        let name = |module: &str| format!("self_attn.indexer.{module}");
        let widths = vec![heads.query_width(), heads.size];
        let shape = [widths.iter().sum(), b.config.hidden];
        b.untrained(|b| {
            let mean = b.constant(&name("pooling"), &[heads.size, 1, block_size], (block_size as f32).recip());
            Indexer {
                sparsity,
                projection: Projection {
                    linears: vec![b.linear(&name("index_qk_proj"), shape, false, Coverage::ByName)],
                    widths,
                },
                pooling: b.convolution(mean, [heads.size, block_size, 1], 0),
                query_norm: b.norm(&name("q_layernorm"), NormKind::Rms, heads.size),
                key_norm: b.norm(&name("k_layernorm"), NormKind::Rms, heads.size),
                query_rope: b.rope(&self.rope),
                key_rope: b.rope(&RopeTable { delay: block_size - 1, ..self.rope.clone() }),
                cache: b.cache(CacheKind::Keys(heads)),
            }
        })
    }
}
