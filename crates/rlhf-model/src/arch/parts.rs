//! The parts that most families share, under Llama's names.

use anyhow::{Context, Result, ensure};
use rlhf_kernels::{Heads, NormKind};

use crate::arch::builder::Builder;
use crate::arch::config::Config;
use crate::layers::{
    After, Around, Attend, Attention, Block, Decoder, FeedForward, Mixer, Mlp, Norm, Projection, RopeTable,
};
use crate::params::{Id, Parts};

/// How a layer's attention departs from Llama's.
#[derive(Clone, Copy, Default)]
pub struct AttentionParts<'a> {
    pub rope: Option<&'a RopeTable>,
    pub window: Option<usize>,
    pub qkv_bias: bool,
    pub output_bias: bool,
    /// The modules that normalise the queries and the keys: each head, unless it is `across_heads`.
    pub norms: Option<[&'a str; 2]>,
    pub across_heads: bool,
    pub is_fused: bool,
    pub is_gated: bool,
    pub has_sinks: bool,
    /// If it is not `o_proj`.
    pub output: Option<&'a str>,
}

pub const HEAD_NORMS: Option<[&str; 2]> = Some(["q_norm", "k_norm"]);

impl<'a> AttentionParts<'a> {
    pub fn new(rope: &'a RopeTable) -> Self {
        Self { rope: Some(rope), ..Self::default() }
    }

    /// With the biases that `attention_bias` asks for.
    pub fn read(config: &Config, rope: &'a RopeTable) -> Result<Self> {
        let bias = config.fields().is_on("attention_bias")?;
        Ok(Self { qkv_bias: bias, output_bias: bias, ..Self::new(rope) })
    }

    pub fn build(self, b: &mut Builder) -> Mixer {
        let &Config { context, heads, all_heads, .. } = b.config;
        let name = |module: &str| format!("self_attn.{module}");
        let query_heads = b.even(all_heads.query);
        let query = query_heads.times(heads.size);
        let key = query_heads.keys(all_heads.key).times(heads.size);
        let mut outputs = [query.times(if self.is_gated { 2 } else { 1 }), key.clone(), key.clone()];
        // A norm across the heads needs them all, so every rank computes all and then keeps its own.
        let own = (self.across_heads && query.ranks() > 1).then(|| [query.clone(), key.clone()]);
        if own.is_some() {
            (outputs[0], outputs[1]) = (b.shared(query.length), b.shared(key.length));
        }
        let modules = if self.is_fused { &["qkv_proj"][..] } else { &["q_proj", "k_proj", "v_proj"] };
        let projection = b.projection("self_attn", modules, &outputs, self.qkv_bias);
        let normed = if self.across_heads { [query.length, key.length] } else { [heads.size; 2] };
        let attend = Attend {
            heads: Heads { window: self.window.filter(|&window| window < context), ..heads },
            norms: self.norms.map(|modules| [0, 1].map(|at| b.norm(&name(modules[at]), NormKind::Rms, normed[at]))),
            own,
            rope: self.rope.map(|rope| b.rope(rope)),
            sinks: self.has_sinks.then(|| b.rows("self_attn.sinks", &query_heads, &[])),
            is_latent: false,
        };
        let output = b.contracting(&name(self.output.unwrap_or("o_proj")), &query, self.output_bias);
        Mixer::Attention(Attention { projection, is_gated: self.is_gated, attend, output })
    }
}

impl Config {
    /// Each layer's, where some `slide` unless `layer_types` says which.
    pub(super) fn windows(&self, window: Option<usize>, slides: impl Fn(usize) -> bool) -> Result<Vec<Option<usize>>> {
        let sliding =
            self.fields().layers_with("sliding_attention", self.layers, |layer| window.is_some() && slides(layer))?;
        let missing = "`layer_types` holds \"sliding_attention\", and the config turns on no `sliding_window`";
        sliding.into_iter().map(|slides| slides.then(|| window.context(missing)).transpose()).collect()
    }

    /// For a family that gives all layers the same.
    pub(super) fn one_window(&self, window: Option<usize>) -> Result<Option<usize>> {
        let matters = |window: Option<usize>| window.filter(|&window| window < self.context);
        let agrees = self.windows(window, |_| true)?.into_iter().all(|own| matters(own) == matters(window));
        ensure!(agrees, "`layer_types` is not supported in this family, whose layers all have the `sliding_window`");
        Ok(window)
    }
}

impl Builder<'_> {
    /// Of a whole row.
    pub fn rms(&mut self, module: &str) -> Norm {
        self.norm(module, NormKind::Rms, self.config.hidden)
    }

    /// A tensor whose first axis is divided, and whose others have this shape.
    pub fn rows(&mut self, name: &str, rows: &Parts, shape: &[usize]) -> Id {
        let id = self.tensor(name, &[&[rows.length], shape].concat());
        self.split(id, 0, rows)
    }

    /// From the residual stream: one module, or one for each of the results.
    pub fn projection(&mut self, parent: &str, modules: &[&str], results: &[Parts], bias: bool) -> Projection {
        let outputs = if modules.len() < results.len() { &[Parts::chain(results)] } else { results };
        let linear =
            |(module, outputs)| self.expanding(&format!("{parent}.{module}"), self.config.hidden, outputs, bias);
        let linears = modules.iter().zip(outputs).map(linear).collect();
        Projection { linears, widths: results.iter().map(Parts::own_length).collect() }
    }

    /// `modules` are the gate and `up`, or one for both; and then `down`.
    pub fn mlp_of(&mut self, parent: &str, modules: &[&str], width: usize, bias: bool) -> Mlp {
        let expanding = &modules[..modules.len() - 1];
        let down = modules[modules.len() - 1];
        let projection = self.projection(parent, expanding, &[self.even(width), self.even(width)], bias);
        let down = self.contracting(&format!("{parent}.{down}"), &self.even(width), bias);
        Mlp { activation: self.config.activation, projection, down }
    }

    pub fn mlp(&mut self, parent: &str, width: usize, bias: bool) -> Mlp {
        self.mlp_of(parent, &["gate_proj", "up_proj", "down_proj"], width, bias)
    }

    pub fn dense(&mut self, bias: bool) -> FeedForward {
        FeedForward::Dense(self.mlp("mlp", self.config.intermediate, bias))
    }

    /// With the norms that are named, before it and after it.
    pub fn around<Layer>(
        &mut self,
        before: Option<&str>,
        layer: impl FnOnce(&mut Self) -> Layer,
        after: Option<&str>,
    ) -> Around<Layer> {
        let before = before.map(|module| self.rms(module));
        let layer = layer(self);
        Around { before, layer, after: after.map_or(After::Scale(1.0), |module| After::Norm(self.rms(module))) }
    }

    /// With a norm before each half.
    pub fn block(
        &mut self,
        mixer: impl FnOnce(&mut Self) -> Mixer,
        feed_forward: impl FnOnce(&mut Self) -> FeedForward,
    ) -> Result<Block> {
        let mixer = self.around(Some("input_layernorm"), mixer, None);
        Ok(Block { mixer, feed_forward: self.around(Some("post_attention_layernorm"), feed_forward, None) })
    }

    /// `norm` names the last one.
    pub fn decoder_with(&mut self, norm: &str, block: impl Fn(&mut Self, usize) -> Result<Block>) -> Result<Decoder> {
        let family = self.config.family;
        let embedding = self.embedding(&format!("{}.embed_tokens", family.module), None);
        let blocks = self.blocks(&format!("{}.layers", family.module), block)?;
        let norm = self.rms(&format!("{}.{norm}", family.module));
        Ok(self.assemble(embedding, blocks, norm, "score"))
    }

    pub fn decoder(&mut self, block: impl Fn(&mut Self, usize) -> Result<Block>) -> Result<Decoder> {
        self.decoder_with("norm", block)
    }
}
