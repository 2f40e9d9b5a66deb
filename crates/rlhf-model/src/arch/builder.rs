//! Turns the parts that a family names into layers, and lists the parameters that those need.
//!
//! Layers are built for one rank. Within a mixer or a feed-forward layer, a rank computes its share of the result, and
//! of the gradient of whatever it holds. Between them, all compute the same.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use rlhf_kernels::NormKind;

use crate::arch::config::Config;
use crate::files::reader::bare;
use crate::layers::{Adapter, Block, Decoder, Embedding, Linear, Norm, RopeTable};
use crate::params::form::Form;
use crate::params::{Id, Init, Parts, Spec, Split};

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
    /// The width of each expert, if there are any.
    pub expert_width: Option<usize>,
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
        let (inputs_first, norm_offset, expert_width, block, specs, linears, ropes, routers) = Default::default();
        Self { config, inputs_first, norm_offset, expert_width, head, training, block, specs, linears, ropes, routers }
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

    /// `positions` names the table of those, where they are learned.
    pub fn embedding(&mut self, module: &str, positions: Option<&str>) -> Embedding {
        let Config { vocabulary, context, hidden, .. } = *self.config;
        let tokens = self.weight(module, &[vocabulary, hidden]);
        let parts = self.even(vocabulary);
        let positions = positions.map(|module| self.weight(module, &[context, hidden])).filter(|_| self.is_leader());
        Embedding { tokens: self.split(tokens, 0, &parts), first: parts.start(), positions, scale: 1.0 }
    }

    /// Adds the head. A classifier's is named `module`.
    pub fn assemble(&mut self, embedding: Embedding, blocks: Vec<Block>, norm: Norm, module: &str) -> Decoder {
        let head = self.head(&embedding, module);
        let vocabulary = self.even(self.config.vocabulary);
        let vocabulary = Some(vocabulary).filter(|it| self.has_language_head() && it.ranks() > 1);
        let norms = blocks.iter().flat_map(Block::norms).chain([&norm]).map(|norm| (norm.weight, norm.bias));
        for (weight, bias) in norms.chain([(head.weight, head.bias)]) {
            bias.into_iter().chain([weight]).for_each(|id| self.specs[id.0].split.is_repeated = true);
        }
        Decoder { embedding, ropes: std::mem::take(&mut self.ropes), blocks, norm, scale: 1.0, head, vocabulary }
    }

    /// Among the ranks that split each matrix.
    pub fn even(&self, length: usize) -> Parts {
        Parts::even(length, self.config.division.tensor)
    }

    pub fn shared(&self, length: usize) -> Parts {
        Parts::shared(length, self.config.division.tensor)
    }

    /// Of those ranks, the one that adds what must be added once.
    pub fn is_leader(&self) -> bool {
        self.config.division.tensor.rank == 0
    }

    /// Declares how those ranks divide a parameter. Otherwise each holds all of it.
    pub fn split(&mut self, id: Id, axis: usize, parts: &Parts) -> Id {
        (self.specs[id.0].split.axis, self.specs[id.0].split.parts) = (axis, parts.clone());
        id
    }

    /// Declares that a rank holds only some `experts` of a parameter. It comes before [`split`](Self::split).
    pub fn spread(&mut self, Id(at): Id, experts: &Parts) {
        let rows = experts.times(self.specs[at].shape[0] / experts.length);
        self.specs[at].split.parts = self.shared(rows.own_length());
        self.specs[at].split.experts = Some(rows).filter(|rows| rows.ranks() > 1);
    }

    pub fn has_language_head(&self) -> bool {
        self.head == Head::Language
    }

    fn head(&mut self, embedding: &Embedding, module: &str) -> Linear {
        let linear = |weight, bias| Linear { weight, bias, inputs_first: false, adapter: None, is_spare: false };
        let table = &mut self.specs[embedding.tokens.0];
        // Either half of a tied pair may be the one that was saved.
        table.alias = Some(LANGUAGE_HEAD);
        let shape = table.shape.clone();
        let vocabulary = table.split.parts.clone();
        let outputs = match self.head {
            Head::Language if self.config.tied => return linear(embedding.tokens, None),
            Head::Language => {
                let weight = self.weight("lm_head", &shape);
                return linear(self.split(weight, 0, &vocabulary), None);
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

    /// One of which each rank computes some `outputs`.
    pub fn expanding(&mut self, module: &str, inputs: usize, outputs: &Parts, bias: bool) -> Linear {
        let linear = self.linear(module, inputs, outputs.length, bias);
        self.split(linear.weight, usize::from(linear.inputs_first), outputs);
        linear.bias.into_iter().chain(linear.adapter.map(|it| it.b)).for_each(|id| _ = self.split(id, 0, outputs));
        linear
    }

    /// One back to the residual stream, of which each rank has some `inputs`.
    pub fn contracting(&mut self, module: &str, inputs: &Parts, bias: bool) -> Linear {
        let linear = self.linear(module, inputs.length, self.config.hidden, bias);
        self.split(linear.weight, usize::from(!linear.inputs_first), inputs);
        linear.adapter.into_iter().for_each(|it| _ = self.split(it.a, 1, inputs));
        Linear { bias: linear.bias.filter(|_| self.is_leader()), is_spare: inputs.is_spare(), ..linear }
    }

    /// One that each rank holds whole.
    pub fn linear(&mut self, module: &str, inputs: usize, outputs: usize, bias: bool) -> Linear {
        let inputs_first = self.inputs_first;
        let name = self.name(module);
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
        Linear { weight, bias, inputs_first, adapter, is_spare: false }
    }

    /// A router's, which has no adapter and is never held in 8 bits.
    pub fn delicate_linear(&mut self, module: &str, outputs: usize, bias: bool) -> Linear {
        let weight = self.weight(module, &[outputs, self.config.hidden]);
        self.specs[weight.0].is_delicate = true;
        let bias = bias.then(|| self.tensor(&format!("{module}.bias"), &[outputs]));
        Linear { weight, bias, inputs_first: false, adapter: None, is_spare: false }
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
        let name = self.name(name);
        let shape = shape.to_vec();
        let forms = vec![Form::Plain];
        let unit = self.block.as_ref().map_or(self.config.layers, |(layer, _)| *layer);
        let split = Split { experts: None, axis: 0, parts: self.shared(shape[0]), is_repeated: false };
        self.specs.push(Spec {
            name,
            alias: None,
            shape,
            split,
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
        let ranks = self.config.division.tensor.ranks;
        for (what, size) in [("vocabulary", Some(self.config.vocabulary)), ("experts' width", self.expert_width)] {
            let size = size.unwrap_or(ranks);
            ensure!(size >= ranks, "the model's {what} of {size} is too small to split over {ranks} ranks");
        }
        let Training::Lora(lora) = self.training else { return Ok(self.specs) };
        let mut seen = HashSet::new();
        let names = self.linears.iter().filter_map(|module| module.rsplit('.').next());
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
    // An adapter's names depend on the class that peft trained it in.
    target == "all-linear"
        || bare(module) == bare(target)
        || module.strip_suffix(target).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}
