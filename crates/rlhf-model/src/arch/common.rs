//! The layers that most families share, under Llama's module names.

use anyhow::{Context, Result, ensure};
use rlhf_kernels::{CacheKind, Heads, NormKind};

use crate::arch::builder::Builder;
use crate::arch::config::ModelConfig;
use crate::layers::{
    Attention, Convolution, CoreAttention, Decoder, DecoderBlock, Layer, Mlp, Norm, PostOp, Projection, RopeTable,
    Sublayer,
};
use crate::params::{AxisPartition, ParamId};

/// How a layer's attention differs from Llama's.
#[derive(Clone, Copy, Default)]
pub struct AttentionSpec<'a> {
    pub rope: Option<&'a RopeTable>,
    pub window: Option<usize>,
    pub qkv_bias: bool,
    pub output_bias: bool,
    /// The modules that normalize the queries and the keys.
    pub norms: Option<[&'a str; 2]>,
    /// Whether those norms cover all heads together, rather than each head separately.
    pub norms_span_heads: bool,
    /// Whether one matrix, `qkv_proj`, computes the queries, keys and values.
    pub is_fused: bool,
    /// Whether the query projection also computes a gate for the attention's output.
    pub is_gated: bool,
    pub has_sinks: bool,
    /// Whether RoPE rotates adjacent pairs, and not the two halves of the rotated elements.
    pub is_rope_interleaved: bool,
    /// The name of the output projection, if it is not `o_proj`.
    pub output: Option<&'a str>,
    /// The name of the layer's module, if it is not `self_attn`.
    pub module: Option<&'a str>,
    /// The layer's heads on all ranks together, if they are not the model's.
    pub heads: Option<Heads>,
    /// Whether the values are the keys before their norm, with no projection of their own.
    pub values_are_keys: bool,
}

pub const QK_NORMS: Option<[&str; 2]> = Some(["q_norm", "k_norm"]);

impl<'a> AttentionSpec<'a> {
    pub fn new(rope: &'a RopeTable) -> Self {
        Self { rope: Some(rope), ..Self::default() }
    }

    /// Llama's attention, with biases if the config sets `attention_bias`.
    pub fn read(config: &ModelConfig, rope: &'a RopeTable) -> Result<Self> {
        let bias = config.fields().is_on("attention_bias")?;
        Ok(Self { qkv_bias: bias, output_bias: bias, ..Self::new(rope) })
    }

    pub fn build(self, b: &mut Builder) -> Layer {
        Layer::Attention(self.build_attention(b).into())
    }

    /// Returns this rank's heads of the layer.
    pub fn local_heads(self, b: &Builder) -> Heads {
        let all = self.heads.unwrap_or(b.config.all_heads);
        let queries = b.partition(all.query);
        let window = self.window.filter(|&window| window < b.config.context);
        Heads { query: queries.local_length(), key: queries.kv_heads(all.key).local_length(), window, ..all }
    }

    pub fn build_attention(self, b: &mut Builder) -> Attention {
        let all_heads = self.heads.unwrap_or(b.config.all_heads);
        let heads = self.local_heads(b);
        let parent = self.module.unwrap_or("self_attn");
        let name = |module: &str| format!("{parent}.{module}");
        let query_heads = b.partition(all_heads.query);
        let query = query_heads.times(heads.size);
        let key = query_heads.kv_heads(all_heads.key).times(heads.size);
        let mut outputs = [query.times(if self.is_gated { 2 } else { 1 }), key.clone(), key.clone()];
        // A norm that spans the heads needs all of them, so every rank computes all heads and then keeps its own.
        let mut own = None;
        if self.norms_span_heads && query.ranks() > 1 {
            own = Some([query.clone(), key.clone()]);
            outputs[0] = b.replicate(query.length);
            outputs[1] = b.replicate(key.length);
        }
        let results = if self.values_are_keys { 2 } else { 3 };
        let modules = if self.is_fused { &["qkv_proj"][..] } else { &["q_proj", "k_proj", "v_proj"][..results] };
        let projection = b.projection(parent, modules, &outputs[..results], self.qkv_bias);
        let norm_widths = if self.norms_span_heads { [query.length, key.length] } else { [heads.size; 2] };
        let attend = CoreAttention {
            norms: self
                .norms
                .map(|modules| [0, 1].map(|index| b.norm(&name(modules[index]), NormKind::Rms, norm_widths[index]))),
            local_columns: own,
            rope: self.rope.map(|rope| b.rope(rope)),
            sinks: self.has_sinks.then(|| b.partitioned_tensor("self_attn.sinks", &query_heads, &[])),
            ..CoreAttention::new(heads, b.cache(CacheKind::Pages(heads)))
        };
        let output = b.row_parallel(&name(self.output.unwrap_or("o_proj")), &query, self.output_bias);
        let interleaved_rotary_size =
            self.rope.filter(|_| self.is_rope_interleaved).map(|rope| 2 * rope.frequencies.len());
        Attention { is_gated: self.is_gated, interleaved_rotary_size, ..Attention::new(projection, attend, output) }
    }
}

impl ModelConfig {
    /// The sliding window of each layer. `layer_types` says which layers slide. If the config lacks it, `slides` does.
    pub(super) fn windows(&self, window: Option<usize>, slides: impl Fn(usize) -> bool) -> Result<Vec<Option<usize>>> {
        let sliding = self
            .fields()
            .layers_of_type("sliding_attention", self.layers, |layer| window.is_some() && slides(layer))?;
        let missing = "`layer_types` holds \"sliding_attention\", and the config turns on no `sliding_window`";
        sliding.into_iter().map(|slides| slides.then(|| window.context(missing)).transpose()).collect()
    }

    /// Returns `window` for a family whose layers all have the same one, after checking that `layer_types` agrees.
    pub(super) fn uniform_window(&self, window: Option<usize>) -> Result<Option<usize>> {
        let effective = |window: Option<usize>| window.filter(|&window| window < self.context);
        let agrees = self.windows(window, |_| true)?.into_iter().all(|own| effective(own) == effective(window));
        ensure!(agrees, "`layer_types` is not supported in this family, whose layers all have the `sliding_window`");
        Ok(window)
    }
}

impl Builder<'_> {
    /// An RMSNorm over the hidden dimension.
    pub fn rms_norm(&mut self, module: &str) -> Norm {
        self.norm(module, NormKind::Rms, self.config.hidden)
    }

    /// An RMSNorm of each of several residual streams, with separate weights for each.
    pub fn stream_norm(&mut self, module: &str, streams: usize) -> Norm {
        Norm { groups: streams, ..self.norm(module, NormKind::Rms, streams * self.config.hidden) }
    }

    /// A parameter whose first axis is partitioned as `rows`, and whose other axes have this `shape`.
    pub fn partitioned_tensor(&mut self, name: &str, rows: &AxisPartition, shape: &[usize]) -> ParamId {
        let id = self.tensor(name, &[&[rows.length], shape].concat());
        self.split(id, 0, rows)
    }

    /// A column-parallel projection from the residual stream to results of these `widths`. `modules` names either one
    /// fused layer, or one layer for each result.
    pub fn projection(&mut self, parent: &str, modules: &[&str], widths: &[AxisPartition], bias: bool) -> Projection {
        let outputs = if modules.len() < widths.len() { &[AxisPartition::chain(widths)] } else { widths };
        let linear =
            |(module, outputs)| self.column_parallel(&format!("{parent}.{module}"), self.config.hidden, outputs, bias);
        let linears = modules.iter().zip(outputs).map(linear).collect();
        Projection { linears, widths: widths.iter().map(AxisPartition::local_length).collect() }
    }

    /// A gated MLP. `modules` names the gate and up projections, or one fused layer for both, and then the down
    /// projection.
    pub fn mlp_with_names(&mut self, parent: &str, modules: &[&str], width: usize, bias: bool) -> Mlp {
        let up_modules = &modules[..modules.len() - 1];
        let down = modules[modules.len() - 1];
        let projection = self.projection(parent, up_modules, &[self.partition(width), self.partition(width)], bias);
        let down = self.row_parallel(&format!("{parent}.{down}"), &self.partition(width), bias);
        Mlp { activation: self.config.activation, projection, down }
    }

    pub fn mlp(&mut self, parent: &str, width: usize, bias: bool) -> Mlp {
        self.mlp_with_names(parent, &["gate_proj", "up_proj", "down_proj"], width, bias)
    }

    /// An MLP with no gate. `modules` names its two layers.
    pub fn ungated_mlp(&mut self, parent: &str, [up, down]: [&str; 2], width: usize, bias: bool) -> Mlp {
        let projection = self.projection(parent, &[up], &[self.partition(width)], bias);
        let down = self.row_parallel(&format!("{parent}.{down}"), &self.partition(width), bias);
        Mlp { activation: self.config.activation, projection, down }
    }

    /// A causal convolution with `weight [channels, 1, taps]`, and its cache. A recurrence that follows it keeps
    /// `state_width` floats in the same cache.
    pub fn convolution(
        &mut self,
        weight: ParamId,
        [channels, taps, dilation]: [usize; 3],
        state_width: usize,
    ) -> Convolution {
        let cache = self.cache(CacheKind::State([(taps - 1) * dilation * channels, state_width]));
        Convolution { weight, bias: None, channels, dilation, cache }
    }

    /// Llama's feed-forward layer.
    pub fn dense_mlp(&mut self, bias: bool) -> Layer {
        Layer::Mlp(self.mlp("mlp", self.config.intermediate, bias))
    }

    /// A layer with an optional norm `before` it and `after` it.
    pub fn sublayer(
        &mut self,
        before: Option<&str>,
        layer: impl FnOnce(&mut Self) -> Layer,
        after: Option<&str>,
    ) -> Sublayer {
        let before = before.map(|module| self.rms_norm(module));
        let layer = layer(self);
        let after = match after {
            Some(module) => PostOp::Norm(self.rms_norm(module)),
            None => PostOp::Scale(1.0),
        };
        Sublayer { after, ..Sublayer::new(before, layer) }
    }

    /// Llama's pre-norm block.
    pub fn block(
        &mut self,
        mixer: impl FnOnce(&mut Self) -> Layer,
        feed_forward: impl FnOnce(&mut Self) -> Layer,
    ) -> Result<DecoderBlock> {
        let mixer = self.sublayer(Some("input_layernorm"), mixer, None);
        Ok(DecoderBlock::new([mixer, self.sublayer(Some("post_attention_layernorm"), feed_forward, None)]))
    }

    /// A whole decoder whose final norm is named `norm`. `block` builds the block with each index.
    pub fn decoder_with_norm(
        &mut self,
        norm: &str,
        block: impl Fn(&mut Self, usize) -> Result<DecoderBlock>,
    ) -> Result<Decoder> {
        let module = self.config.module;
        let embedding = self.embedding(&format!("{module}.embed_tokens"), None);
        let blocks = self.blocks(&format!("{module}.layers"), block)?;
        let norm = self.rms_norm(&format!("{module}.{norm}"));
        Ok(self.assemble(embedding, blocks, norm, "score"))
    }

    pub fn decoder(&mut self, block: impl Fn(&mut Self, usize) -> Result<DecoderBlock>) -> Result<Decoder> {
        self.decoder_with_norm("norm", block)
    }
}
