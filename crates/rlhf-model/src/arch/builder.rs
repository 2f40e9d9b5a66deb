//! The decoder's structure, laid out from a config with no weights. The model families differ only here.

use anyhow::{Result, ensure};
use rlhf_kernels::NormKind;

use crate::arch::config::{Config, Family};
use crate::layers::attention::{Attention, Projection};
use crate::layers::block::{Block, FeedForward, Mixer};
use crate::layers::decoder::Decoder;
use crate::layers::embedding::Embedding;
use crate::layers::linear::{Adapter, Linear};
use crate::layers::mlp::Mlp;
use crate::layers::norm::Normalizer;
use crate::params::Id;
use crate::params::init::{Init, Spec};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Head {
    /// Logits over the vocabulary.
    Language,
    /// One number for each token.
    Value,
    /// So many for each token, as a classifier has.
    Labels(usize),
}

/// Which parameters learn.
#[derive(Clone, Debug, PartialEq)]
pub enum Training {
    Frozen,
    Full,
    /// Adapters, and a value head.
    Lora(Lora),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Lora {
    pub rank: usize,
    pub alpha: f64,
    /// Ends of module names, as in peft; `all-linear` is every product within the blocks.
    pub targets: Vec<String>,
    /// For the adapters' starting values.
    pub seed: u64,
}

impl Decoder {
    pub fn plan(config: &Config, head: Head, training: &Training) -> Result<(Self, Vec<Spec>)> {
        let mut plan = Planner { config, training, unit: config.layers, specs: Vec::new(), modules: Vec::new() };
        let is_gpt2 = config.family == Family::Gpt2;
        let (table, hidden) = (if is_gpt2 { "transformer.wte" } else { "model.embed_tokens" }, config.hidden);
        let embedding = plan.stored(table, "weight", &[config.vocabulary, hidden]);
        let positions = is_gpt2.then(|| plan.stored("transformer.wpe", "weight", &[config.context, hidden]));
        let block = |layer| {
            plan.unit = layer;
            if is_gpt2 { plan.gpt2_block(layer) } else { plan.llama_block(layer) }
        };
        let blocks = (0..config.layers).map(block).collect();
        plan.unit = config.layers;
        let norm = plan.norm(if is_gpt2 { "transformer.ln_f" } else { "model.norm" }, hidden);
        let (weight, bias) = match head {
            Head::Language if config.tied => (embedding, None),
            Head::Language => (plan.stored("lm_head", "weight", &[config.vocabulary, hidden]), None),
            Head::Value => plan.classifier_head(1),
            Head::Labels(labels) => plan.classifier_head(labels),
        };
        plan.check_targets()?;
        let head = Linear { weight, bias, inputs_first: false, adapter: None };
        Ok((Self { embedding: Embedding { tokens: embedding, positions }, blocks, norm, head }, plan.specs))
    }
}

struct Planner<'a> {
    config: &'a Config,
    training: &'a Training,
    unit: usize,
    specs: Vec<Spec>,
    /// The names of the products within the blocks.
    modules: Vec<String>,
}

impl Planner<'_> {
    fn llama_block(&mut self, layer: usize) -> Block {
        let Config { hidden, intermediate, heads, qkv_bias, output_bias, mlp_bias, family, .. } = *self.config;
        let name = |module: &str| format!("model.layers.{layer}.{module}");
        let widths = [("q", heads.query_width()), ("k", heads.key_width()), ("v", heads.key_width())];
        Block {
            mixer_norm: self.norm(&name("input_layernorm"), hidden),
            mixer: Mixer::Attention(Attention {
                projection: Projection::Separate(widths.map(|(part, width)| {
                    self.linear(name(&format!("self_attn.{part}_proj")), hidden, width, qkv_bias)
                })),
                head_norms: (family == Family::Qwen3).then(|| {
                    ["self_attn.q_norm", "self_attn.k_norm"].map(|module| self.norm(&name(module), heads.size))
                }),
                output: self.linear(name("self_attn.o_proj"), heads.query_width(), hidden, output_bias),
            }),
            feed_forward_norm: self.norm(&name("post_attention_layernorm"), hidden),
            feed_forward: FeedForward::Dense(Mlp {
                activation: self.config.activation,
                gate: self.linear(name("mlp.gate_proj"), hidden, intermediate, mlp_bias),
                up: Some(self.linear(name("mlp.up_proj"), hidden, intermediate, mlp_bias)),
                down: self.linear(name("mlp.down_proj"), intermediate, hidden, mlp_bias),
            }),
        }
    }

    fn gpt2_block(&mut self, layer: usize) -> Block {
        let Config { hidden, intermediate, .. } = *self.config;
        let name = |module: &str| format!("transformer.h.{layer}.{module}");
        Block {
            mixer_norm: self.norm(&name("ln_1"), hidden),
            mixer: Mixer::Attention(Attention {
                projection: Projection::Fused(self.linear(name("attn.c_attn"), hidden, 3 * hidden, true)),
                head_norms: None,
                output: self.linear(name("attn.c_proj"), hidden, hidden, true),
            }),
            feed_forward_norm: self.norm(&name("ln_2"), hidden),
            feed_forward: FeedForward::Dense(Mlp {
                activation: self.config.activation,
                gate: self.linear(name("mlp.c_fc"), hidden, intermediate, true),
                up: None,
                down: self.linear(name("mlp.c_proj"), intermediate, hidden, true),
            }),
        }
    }

    fn classifier_head(&mut self, outputs: usize) -> (Id, Option<Id>) {
        let module = if self.config.family == Family::Gpt2 { "classifier" } else { "score" };
        let trainable = *self.training != Training::Frozen;
        let init = if self.config.is_classifier { Init::Stored } else { Init::Zeros };
        let weight = self.spec(format!("{module}.weight"), &[outputs, self.config.hidden], init, trainable);
        // A sequence classifier, such as a reward model, has no bias.
        (weight, Some(self.spec(format!("{module}.bias"), &[outputs], Init::StoredOrZeros, trainable)))
    }

    fn linear(&mut self, module: String, inputs: usize, outputs: usize, bias: bool) -> Linear {
        let inputs_first = self.config.family == Family::Gpt2;
        let weight = self.stored(&module, "weight", &if inputs_first { [inputs, outputs] } else { [outputs, inputs] });
        let bias = bias.then(|| self.stored(&module, "bias", &[outputs]));
        let adapter = match self.training {
            Training::Lora(lora) if lora.targets.iter().any(|target| is_target(&module, target)) => Some(Adapter {
                a: self.spec(format!("{module}.lora_A.weight"), &[lora.rank, inputs], Init::Uniform, true),
                b: self.spec(format!("{module}.lora_B.weight"), &[outputs, lora.rank], Init::Zeros, true),
                scale: (lora.alpha / lora.rank as f64) as f32,
            }),
            _ => None,
        };
        self.modules.push(module);
        Linear { weight, bias, inputs_first, adapter }
    }

    fn norm(&mut self, module: &str, width: usize) -> Normalizer {
        let kind = if self.config.family == Family::Gpt2 { NormKind::Layer } else { NormKind::Rms };
        let weight = self.stored(module, "weight", &[width]);
        let bias = (kind == NormKind::Layer).then(|| self.stored(module, "bias", &[width]));
        Normalizer { kind, epsilon: self.config.epsilon, weight, bias }
    }

    fn stored(&mut self, module: &str, tensor: &str, shape: &[usize]) -> Id {
        self.spec(format!("{module}.{tensor}"), shape, Init::Stored, *self.training == Training::Full)
    }

    fn spec(&mut self, name: String, shape: &[usize], init: Init, trainable: bool) -> Id {
        self.specs.push(Spec { name, shape: shape.to_vec(), init, trainable, unit: self.unit });
        Id(self.specs.len() - 1)
    }

    fn check_targets(&self) -> Result<()> {
        let Training::Lora(lora) = self.training else { return Ok(()) };
        let first_block = &self.modules[..self.modules.len() / self.config.layers];
        let known: Vec<&str> = first_block.iter().filter_map(|module| module.rsplit('.').next()).collect();
        for target in &lora.targets {
            let matches = self.modules.iter().any(|module| is_target(module, target));
            ensure!(
                matches,
                "the LoRA target module `{target}` is not in this model; use all-linear, or {}",
                known.join(", ")
            );
        }
        Ok(())
    }
}

fn is_target(module: &str, target: &str) -> bool {
    target == "all-linear" || module.strip_suffix(target).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}
