//! Turns the parts that a family names into layers, and lists the parameters that those need.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use rlhf_kernels::NormKind;

use crate::arch::config::Config;
use crate::layers::{Adapter, Block, Decoder, Embedding, Linear, Norm, RopeTable};
use crate::params::form::Form;
use crate::params::{Id, Init, Spec};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Head {
    /// Logits over the vocabulary.
    Language,
    /// One number for each token.
    Value,
    /// One number for a whole sequence, with no bias, as a reward model has.
    Score,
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

pub(crate) const LANGUAGE_HEAD: &str = "lm_head.weight";

pub(crate) struct Builder<'a> {
    pub config: &'a Config,
    /// Whether the blocks' matrices are stored as `[inputs, outputs]`.
    pub inputs_first: bool,
    /// What is added to a norm's weight to make its gain.
    pub norm_offset: f32,
    head: Head,
    training: &'a Training,
    /// The block being built, and how its modules' names begin.
    block: Option<(usize, String)>,
    specs: Vec<Spec>,
    /// The names of the products within the blocks that can have an adapter.
    linears: Vec<String>,
    ropes: Vec<RopeTable>,
    routers: usize,
}

impl<'a> Builder<'a> {
    pub fn new(config: &'a Config, head: Head, training: &'a Training) -> Self {
        let (inputs_first, norm_offset, block, specs, linears, ropes, routers) = Default::default();
        Self { config, inputs_first, norm_offset, head, training, block, specs, linears, ropes, routers }
    }

    /// Within `build`, which is given each one's index, names are relative to the block's.
    pub fn blocks(&mut self, module: &str, build: impl Fn(&mut Self, usize) -> Result<Block>) -> Result<Vec<Block>> {
        let layers = 0..self.config.layers;
        let block = |layer| {
            self.block = Some((layer, format!("{module}.{layer}.")));
            build(self, layer)
        };
        let blocks = layers.map(block).collect();
        self.block = None;
        blocks
    }

    /// Adds the head. A classifier's is named `module`.
    pub fn assemble(&mut self, embedding: Embedding, blocks: Vec<Block>, norm: Norm, module: &str) -> Decoder {
        let head = self.head(&embedding, module);
        Decoder { embedding, ropes: std::mem::take(&mut self.ropes), blocks, norm, scale: 1.0, head }
    }

    pub fn has_language_head(&self) -> bool {
        self.head == Head::Language
    }

    fn head(&mut self, embedding: &Embedding, module: &str) -> Linear {
        let linear = |weight, bias| Linear { weight, bias, inputs_first: false, adapter: None };
        let table = &mut self.specs[embedding.tokens.0];
        // Either half of a tied pair may be the one that was saved.
        table.alias = Some(LANGUAGE_HEAD);
        let shape = table.shape.clone();
        let outputs = match self.head {
            Head::Language => {
                return linear(if self.config.tied { embedding.tokens } else { self.weight("lm_head", &shape) }, None);
            }
            Head::Value | Head::Score => 1,
            Head::Labels(labels) => labels,
        };
        let trainable = *self.training != Training::Frozen;
        let init = if self.config.is_classifier() { Init::Stored } else { Init::Zeros };
        let module = if self.head == Head::Score { "score" } else { module };
        let weight = self.spec(&format!("{module}.weight"), &[outputs, shape[1]], init, trainable);
        // A sequence classifier, such as a reward model, has this name in every family, and no bias.
        self.specs[weight.0].alias = Some("score.weight");
        let has_bias = self.head != Head::Score;
        linear(
            weight,
            has_bias.then(|| self.spec(&format!("{module}.bias"), &[outputs], Init::StoredOrZeros, trainable)),
        )
    }

    pub fn linear(&mut self, module: &str, inputs: usize, outputs: usize, bias: bool) -> Linear {
        let (inputs_first, name) = (self.inputs_first, self.name(module));
        let weight = self.weight(module, &if inputs_first { [inputs, outputs] } else { [outputs, inputs] });
        let bias = bias.then(|| self.tensor(&format!("{module}.bias"), &[outputs]));
        let adapter = match self.training {
            Training::Lora(lora) if lora.targets.iter().any(|target| is_target(&name, target)) => Some(Adapter {
                a: self.spec(&format!("{module}.lora_A.weight"), &[lora.rank, inputs], Init::Uniform, true),
                b: self.spec(&format!("{module}.lora_B.weight"), &[outputs, lora.rank], Init::Zeros, true),
                scale: (lora.alpha / lora.rank as f64) as f32,
            }),
            _ => None,
        };
        self.linears.push(name);
        Linear { weight, bias, inputs_first, adapter }
    }

    /// A router's, which has no adapter and is never held in 8 bits.
    pub fn delicate_linear(&mut self, module: &str, outputs: usize, bias: bool) -> Linear {
        let weight = self.weight(module, &[outputs, self.config.hidden]);
        self.specs[weight.0].is_delicate = true;
        let bias = bias.then(|| self.tensor(&format!("{module}.bias"), &[outputs]));
        Linear { weight, bias, inputs_first: false, adapter: None }
    }

    pub fn norm(&mut self, module: &str, kind: NormKind, width: usize) -> Norm {
        let weight = self.weight(module, &[width]);
        let bias = (kind == NormKind::Layer).then(|| self.tensor(&format!("{module}.bias"), &[width]));
        Norm { kind, epsilon: self.config.epsilon, weight, bias, offset: self.norm_offset }
    }

    /// Gives its index among the model's.
    pub fn rope(&mut self, table: &RopeTable) -> usize {
        self.ropes.iter().position(|known| known == table).unwrap_or_else(|| {
            self.ropes.push(table.clone());
            self.ropes.len() - 1
        })
    }

    pub fn next_router(&mut self) -> usize {
        self.routers += 1;
        self.routers - 1
    }

    pub fn weight(&mut self, module: &str, shape: &[usize]) -> Id {
        self.tensor(&format!("{module}.weight"), shape)
    }

    pub fn tensor(&mut self, name: &str, shape: &[usize]) -> Id {
        self.spec(name, shape, Init::Stored, *self.training == Training::Full)
    }

    /// One that is stored in any of these forms.
    pub fn tensor_in(&mut self, name: &str, shape: &[usize], forms: Vec<Form>) -> Id {
        let id = self.spec(name, shape, Init::Stored, *self.training == Training::Full && forms != [Form::Buffer]);
        self.specs[id.0].forms = forms;
        id
    }

    /// In full.
    pub fn name(&self, relative: &str) -> String {
        format!("{}{relative}", self.block.as_ref().map_or("", |(_, prefix)| prefix))
    }

    fn spec(&mut self, name: &str, shape: &[usize], init: Init, trainable: bool) -> Id {
        let (name, shape, forms) = (self.name(name), shape.to_vec(), vec![Form::Plain]);
        let unit = self.block.as_ref().map_or(self.config.layers, |(layer, _)| *layer);
        self.specs.push(Spec {
            name,
            alias: None,
            shape,
            forms,
            init,
            trainable,
            unit,
            is_delicate: false,
            is_int8: false,
        });
        Id(self.specs.len() - 1)
    }

    pub fn finish(self) -> Result<Vec<Spec>> {
        let Training::Lora(lora) = self.training else { return Ok(self.specs) };
        let (mut seen, names) = (HashSet::new(), self.linears.iter().filter_map(|module| module.rsplit('.').next()));
        let known = names.filter(|name| seen.insert(*name)).collect::<Vec<_>>().join(", ");
        let note = if self.routers > 0 { ". Routers and their experts take no adapters" } else { "" };
        for target in &lora.targets {
            let matches = self.linears.iter().any(|module| is_target(module, target));
            ensure!(
                matches,
                "the LoRA target module `{target}` is not in this model; use all-linear, or {known}{note}"
            );
        }
        Ok(self.specs)
    }
}

fn is_target(module: &str, target: &str) -> bool {
    target == "all-linear" || module.strip_suffix(target).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}
