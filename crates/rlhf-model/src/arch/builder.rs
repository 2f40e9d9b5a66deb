//! Builds the layers that a model family asks for, and collects the specs of the parameters that they need.
//!
//! Layers are built for one rank, with Megatron's tensor parallelism. Inside a mixer or a feed-forward layer, a rank
//! computes a partial result and the gradients of its own partition. Between those layers, all ranks compute the same
//! values.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use rlhf_kernels::{Activation, Heads, NormKind};

use crate::layers::{Adapter, Decoder, DecoderBlock, Embedding, Linear, Norm, RopeTable};
use crate::names::{LANGUAGE_HEAD, bare};
use crate::params::form::StoredForm;
use crate::params::{AxisPartition, Init, ParamId, ParamSpec, ParamSplit};
use crate::ranks::ModelPartition;

/// The output layer of a model.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Head {
    /// Logits over the vocabulary.
    Language,
    /// One value for each token, as a critic has.
    Value,
    /// One score for a whole sequence, without a bias, as a reward model has.
    Score,
    /// This many logits for each token, as a classifier has.
    Labels(usize),
}

/// Which parameters are trained.
#[derive(Clone, Debug, PartialEq)]
pub enum Training {
    Frozen,
    Full,
    /// Only the LoRA adapters, and the head unless it is a language-model head.
    Lora(Lora),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Lora {
    pub rank: usize,
    pub alpha: f64,
    /// Suffixes of module names, as in peft. `all-linear` selects every linear layer inside the blocks.
    pub targets: Vec<String>,
    /// The seed for initializing the adapters.
    pub seed: u64,
}

/// The part of a model's config that the layers of every family are built from.
#[derive(Clone, Copy)]
pub(crate) struct LayerConfig {
    /// The module that contains the embedding and the blocks.
    pub module: &'static str,
    pub vocabulary: usize,
    pub context: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub layers: usize,
    /// This rank's attention heads.
    pub heads: Heads,
    /// The attention heads of the whole model.
    pub all_heads: Heads,
    pub partition: ModelPartition,
    pub activation: Activation,
    pub epsilon: f32,
    /// Whether the language-model head shares the embedding's weights.
    pub tied: bool,
    /// Whether the checkpoint is a classifier's, and so has weights for a classification head.
    pub is_classifier: bool,
}

pub(crate) struct Builder<'a> {
    pub config: LayerConfig,
    /// Whether the blocks' matrices are stored as `[inputs, outputs]`, as in GPT-2.
    pub inputs_first: bool,
    /// The constant that is added to a norm's weight to get its gain.
    pub norm_offset: f32,
    /// The intermediate size of each expert, if the model has experts.
    pub expert_width: Option<usize>,
    head: Head,
    training: &'a Training,
    /// The index of the block that is being built, and the prefix of its modules' names.
    block: Option<(usize, String)>,
    specs: Vec<ParamSpec>,
    /// The names of the linear layers that can have an adapter.
    linears: Vec<String>,
    ropes: Vec<RopeTable>,
    routers: usize,
}

impl<'a> Builder<'a> {
    pub fn new(config: LayerConfig, head: Head, training: &'a Training) -> Self {
        Self {
            config,
            inputs_first: false,
            norm_offset: 0.0,
            expert_width: None,
            head,
            training,
            block: None,
            specs: Vec::new(),
            linears: Vec::new(),
            ropes: Vec::new(),
            routers: 0,
        }
    }

    /// Calls `build` with the index of each block. Inside `build`, module names are relative to that block.
    pub fn blocks(
        &mut self,
        module: &str,
        build: impl Fn(&mut Self, usize) -> Result<DecoderBlock>,
    ) -> Result<Vec<DecoderBlock>> {
        let mut blocks = Vec::new();
        for layer in 0..self.config.layers {
            self.block = Some((layer, format!("{module}.{layer}.")));
            blocks.push(build(self, layer)?);
        }
        self.block = None;
        Ok(blocks)
    }

    /// A vocabulary-parallel embedding. `positions` names the table of learned position embeddings, if there is one.
    pub fn embedding(&mut self, module: &str, positions: Option<&str>) -> Embedding {
        let LayerConfig { vocabulary, context, hidden, .. } = self.config;
        let tokens = self.weight(module, &[vocabulary, hidden]);
        let parts = self.partition(vocabulary);
        let mut positions = positions.map(|module| self.weight(module, &[context, hidden]));
        // Every rank holds the position embeddings, but only the first adds them.
        if !self.is_leader() {
            positions = None;
        }
        Embedding { tokens: self.split(tokens, 0, &parts), first_token: parts.start(), positions, scale: 1.0 }
    }

    /// Completes the decoder by adding its head. A head that is not a language-model head is named `module`.
    pub fn assemble(&mut self, embedding: Embedding, blocks: Vec<DecoderBlock>, norm: Norm, module: &str) -> Decoder {
        let head = self.head(&embedding, module);
        let vocabulary = self.partition(self.config.vocabulary);
        let is_vocabulary_parallel = self.has_language_head() && vocabulary.ranks() > 1;
        let vocabulary = is_vocabulary_parallel.then_some(vocabulary);
        // Every rank computes the full gradient of these parameters, so theirs must not be summed.
        let norms = blocks.iter().flat_map(DecoderBlock::norms).chain([&norm]).map(|norm| (norm.weight, norm.bias));
        for (weight, bias) in norms.chain([(head.weight, head.bias)]) {
            for id in bias.into_iter().chain([weight]) {
                self.specs[id.0].split.has_full_gradient = true;
            }
        }
        Decoder { embedding, ropes: std::mem::take(&mut self.ropes), blocks, norm, scale: 1.0, head, vocabulary }
    }

    /// Divides an axis evenly among the tensor-parallel ranks.
    pub fn partition(&self, length: usize) -> AxisPartition {
        AxisPartition::even(length, self.config.partition.tensor)
    }

    /// Gives every tensor-parallel rank the whole of an axis.
    pub fn replicate(&self, length: usize) -> AxisPartition {
        AxisPartition::replicated(length, self.config.partition.tensor)
    }

    /// Whether this is the first tensor-parallel rank, which alone adds terms such as a row-parallel layer's bias.
    pub fn is_leader(&self) -> bool {
        self.config.partition.tensor.rank == 0
    }

    /// Declares a parameter's tensor-parallel partition. By default, every rank holds all of a parameter.
    pub fn split(&mut self, id: ParamId, axis: usize, parts: &AxisPartition) -> ParamId {
        let split = &mut self.specs[id.0].split;
        split.axis = axis;
        split.parts = parts.clone();
        id
    }

    /// Declares a parameter's expert-parallel partition. Call this before [`split`](Self::split).
    pub fn partition_experts(&mut self, ParamId(index): ParamId, experts: &AxisPartition) {
        let rows = experts.times(self.specs[index].shape[0] / experts.length);
        self.specs[index].split.parts = self.replicate(rows.local_length());
        self.specs[index].split.experts = (rows.ranks() > 1).then_some(rows);
    }

    pub fn has_language_head(&self) -> bool {
        self.head == Head::Language
    }

    fn head(&mut self, embedding: &Embedding, module: &str) -> Linear {
        let linear = |weight, bias| Linear { weight, bias, inputs_first: false, adapter: None, is_redundant: false };
        let table = &mut self.specs[embedding.tokens.0];
        // With tied weights, a checkpoint may store the embedding under the head's name.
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
        let init = if self.config.is_classifier { Init::Stored } else { Init::Zeros };
        let module = if self.head == Head::Score { "score" } else { module };
        let weight = self.spec(&format!("{module}.weight"), &[outputs, shape[1]], init, trainable);
        // In every family, the head of a sequence classifier such as a reward model has this name, and no bias.
        self.specs[weight.0].alias = Some("score.weight");
        if self.head == Head::Score {
            return linear(weight, None);
        }
        let bias = self.spec(&format!("{module}.bias"), &[outputs], Init::StoredOrZeros, trainable);
        linear(weight, Some(bias))
    }

    /// A column-parallel linear layer: each rank computes its part of the `outputs`.
    pub fn column_parallel(&mut self, module: &str, inputs: usize, outputs: &AxisPartition, bias: bool) -> Linear {
        let linear = self.replicated_linear(module, inputs, outputs.length, bias);
        self.split(linear.weight, usize::from(linear.inputs_first), outputs);
        if let Some(bias) = linear.bias {
            self.split(bias, 0, outputs);
        }
        if let Some(adapter) = linear.adapter {
            self.split(adapter.b, 0, outputs);
        }
        linear
    }

    /// A row-parallel linear layer back to the residual stream: each rank has its part of the `inputs`.
    pub fn row_parallel(&mut self, module: &str, inputs: &AxisPartition, bias: bool) -> Linear {
        let linear = self.replicated_linear(module, inputs.length, self.config.hidden, bias);
        self.split(linear.weight, usize::from(!linear.inputs_first), inputs);
        if let Some(adapter) = linear.adapter {
            self.split(adapter.a, 1, inputs);
        }
        let bias = if self.is_leader() { linear.bias } else { None };
        Linear { bias, is_redundant: inputs.is_redundant(), ..linear }
    }

    /// A linear layer that every rank holds whole.
    pub fn replicated_linear(&mut self, module: &str, inputs: usize, outputs: usize, bias: bool) -> Linear {
        let inputs_first = self.inputs_first;
        let name = self.full_name(module);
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
        Linear { weight, bias, inputs_first, adapter, is_redundant: false }
    }

    /// A router's linear layer. It takes no adapter, and is never quantized.
    pub fn router_linear(&mut self, module: &str, outputs: usize, bias: bool) -> Linear {
        let weight = self.weight(module, &[outputs, self.config.hidden]);
        self.specs[weight.0].is_precision_sensitive = true;
        let bias = bias.then(|| self.tensor(&format!("{module}.bias"), &[outputs]));
        Linear { weight, bias, inputs_first: false, adapter: None, is_redundant: false }
    }

    pub fn norm(&mut self, module: &str, kind: NormKind, width: usize) -> Norm {
        let weight = self.weight(module, &[width]);
        let bias = (kind == NormKind::Layer).then(|| self.tensor(&format!("{module}.bias"), &[width]));
        Norm { kind, epsilon: self.config.epsilon, weight, bias, offset: self.norm_offset }
    }

    /// Registers a RoPE table, and returns its index among the model's distinct tables.
    pub fn rope(&mut self, table: &RopeTable) -> usize {
        if let Some(index) = self.ropes.iter().position(|known| known == table) {
            return index;
        }
        self.ropes.push(table.clone());
        self.ropes.len() - 1
    }

    /// Returns the index of a new router among the model's routers.
    pub fn next_router(&mut self) -> usize {
        self.routers += 1;
        self.routers - 1
    }

    pub fn weight(&mut self, module: &str, shape: &[usize]) -> ParamId {
        self.tensor(&format!("{module}.weight"), shape)
    }

    pub fn tensor(&mut self, name: &str, shape: &[usize]) -> ParamId {
        self.spec(name, shape, Init::Stored, *self.training == Training::Full)
    }

    /// A parameter that a checkpoint may store in any of these forms.
    pub fn tensor_with_forms(&mut self, name: &str, shape: &[usize], forms: Vec<StoredForm>) -> ParamId {
        let id =
            self.spec(name, shape, Init::Stored, *self.training == Training::Full && forms != [StoredForm::Buffer]);
        self.specs[id.0].forms = forms;
        id
    }

    /// Prefixes a name with that of the current block.
    pub fn full_name(&self, relative: &str) -> String {
        format!("{}{relative}", self.block.as_ref().map_or("", |(_, prefix)| prefix))
    }

    fn spec(&mut self, name: &str, shape: &[usize], init: Init, trainable: bool) -> ParamId {
        let name = self.full_name(name);
        let shape = shape.to_vec();
        let forms = vec![StoredForm::Plain];
        let unit = self.block.as_ref().map_or(self.config.layers, |(layer, _)| *layer);
        let split = ParamSplit { experts: None, axis: 0, parts: self.replicate(shape[0]), has_full_gradient: false };
        self.specs.push(ParamSpec {
            name,
            alias: None,
            shape,
            split,
            forms,
            init,
            trainable,
            unit,
            is_precision_sensitive: false,
            quantization: None,
        });
        ParamId(self.specs.len() - 1)
    }

    /// Checks the tensor-parallel size and the LoRA targets against the model, and returns the parameters' specs.
    pub fn finish(self) -> Result<Vec<ParamSpec>> {
        let ranks = self.config.partition.tensor.ranks;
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
    // The prefix of an adapter's module names depends on the model class that peft trained it with.
    target == "all-linear"
        || bare(module) == bare(target)
        || module.strip_suffix(target).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}
