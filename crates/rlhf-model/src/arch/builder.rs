//! Turns the parts that a family names into layers, and lists the parameters that those need.

use anyhow::{Result, ensure};
use rlhf_kernels::NormKind;

use crate::layers::{Adapter, Block, Embedding, Linear, Norm};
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
    /// Whether the blocks' matrices are stored as `[inputs, outputs]`.
    pub inputs_first: bool,
    head: Head,
    training: &'a Training,
    layers: usize,
    is_classifier: bool,
    /// The block being built, and how its modules' names begin.
    block: Option<(usize, String)>,
    specs: Vec<Spec>,
    /// The names of the products within the blocks.
    linears: Vec<String>,
}

impl<'a> Builder<'a> {
    pub fn new(head: Head, training: &'a Training, layers: usize, is_classifier: bool) -> Self {
        let (inputs_first, block, specs, linears) = Default::default();
        Self { inputs_first, head, training, layers, is_classifier, block, specs, linears }
    }

    /// Within `build`, names are relative to the block's.
    pub fn blocks(&mut self, module: &str, build: impl Fn(&mut Self) -> Block) -> Vec<Block> {
        let layers = 0..self.layers;
        let block = |layer| {
            self.block = Some((layer, format!("{module}.{layer}.")));
            build(self)
        };
        let blocks = layers.map(block).collect();
        self.block = None;
        blocks
    }

    /// A classifier's is named `module`.
    pub fn head(&mut self, embedding: &Embedding, tied: bool, module: &str) -> Linear {
        let linear = |weight, bias| Linear { weight, bias, inputs_first: false, adapter: None };
        let table = &mut self.specs[embedding.tokens.0];
        // Either half of a tied pair may be the one that was saved.
        table.alias = Some(LANGUAGE_HEAD);
        let shape = table.shape.clone();
        let outputs = match self.head {
            Head::Language => {
                return linear(if tied { embedding.tokens } else { self.weight("lm_head", &shape) }, None);
            }
            Head::Value | Head::Score => 1,
            Head::Labels(labels) => labels,
        };
        let trainable = *self.training != Training::Frozen;
        let init = if self.is_classifier { Init::Stored } else { Init::Zeros };
        let module = if self.head == Head::Score { "score" } else { module };
        let weight = self.spec(module, "weight", &[outputs, shape[1]], init, trainable);
        // A sequence classifier, such as a reward model, has this name in every family, and no bias.
        self.specs[weight.0].alias = Some("score.weight");
        let has_bias = self.head != Head::Score;
        linear(weight, has_bias.then(|| self.spec(module, "bias", &[outputs], Init::StoredOrZeros, trainable)))
    }

    pub fn linear(&mut self, module: &str, inputs: usize, outputs: usize, bias: bool) -> Linear {
        let (inputs_first, name) = (self.inputs_first, self.name(module));
        let weight = self.weight(module, &if inputs_first { [inputs, outputs] } else { [outputs, inputs] });
        let bias = bias.then(|| self.bias(module, outputs));
        let adapter = match self.training {
            Training::Lora(lora) if lora.targets.iter().any(|target| is_target(&name, target)) => Some(Adapter {
                a: self.spec(module, "lora_A.weight", &[lora.rank, inputs], Init::Uniform, true),
                b: self.spec(module, "lora_B.weight", &[outputs, lora.rank], Init::Zeros, true),
                scale: (lora.alpha / lora.rank as f64) as f32,
            }),
            _ => None,
        };
        self.linears.push(name);
        Linear { weight, bias, inputs_first, adapter }
    }

    pub fn norm(&mut self, module: &str, kind: NormKind, width: usize, epsilon: f32) -> Norm {
        let weight = self.weight(module, &[width]);
        Norm { kind, epsilon, weight, bias: (kind == NormKind::Layer).then(|| self.bias(module, width)) }
    }

    pub fn weight(&mut self, module: &str, shape: &[usize]) -> Id {
        self.spec(module, "weight", shape, Init::Stored, *self.training == Training::Full)
    }

    fn bias(&mut self, module: &str, width: usize) -> Id {
        self.spec(module, "bias", &[width], Init::Stored, *self.training == Training::Full)
    }

    fn name(&self, module: &str) -> String {
        format!("{}{module}", self.block.as_ref().map_or("", |(_, prefix)| prefix))
    }

    fn spec(&mut self, module: &str, tensor: &str, shape: &[usize], init: Init, trainable: bool) -> Id {
        let name = format!("{}.{tensor}", self.name(module));
        let unit = self.block.as_ref().map_or(self.layers, |(layer, _)| *layer);
        self.specs.push(Spec { name, alias: None, shape: shape.to_vec(), init, trainable, unit, is_int8: false });
        Id(self.specs.len() - 1)
    }

    pub fn finish(self) -> Result<Vec<Spec>> {
        let Training::Lora(lora) = self.training else { return Ok(self.specs) };
        let first_block = &self.linears[..self.linears.len() / self.layers];
        let known = first_block.iter().filter_map(|module| module.rsplit('.').next()).collect::<Vec<_>>().join(", ");
        for target in &lora.targets {
            let matches = self.linears.iter().any(|module| is_target(module, target));
            ensure!(matches, "the LoRA target module `{target}` is not in this model; use all-linear, or {known}");
        }
        Ok(self.specs)
    }
}

fn is_target(module: &str, target: &str) -> bool {
    target == "all-linear" || module.strip_suffix(target).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}
