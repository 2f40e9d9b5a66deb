//! Builds the layers that a model family asks for, and collects the specs of the parameters that they need.
//!
//! Layers are built for one rank, with Megatron's tensor parallelism. Inside a mixer or a feed-forward layer, a rank
//! computes a partial result and the gradients of its own partition. Between those layers, all ranks compute the same
//! values.

mod linear;

use anyhow::{Result, ensure};
use rlhf_kernels::{Activation, CacheKind, Heads, NormKind};

use crate::arch::lora::{Adaptable, AdaptedModule, Lora};
use crate::layers::{Decoder, DecoderBlock, Embedding, Norm, RopeTable, Sublayer, Table};
use crate::names::bare;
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
    /// Only the LoRA adapters, the modules to save, and the head unless it is a language-model head.
    Lora(Lora),
}

/// Everything that a model's layers have declared.
#[derive(Default)]
pub(crate) struct Declarations {
    pub specs: Vec<ParamSpec>,
    /// The caches that decoding needs. Layers refer to them by index.
    pub caches: Vec<CacheKind>,
    pub adapted: Vec<AdaptedModule>,
    /// The prefixes of the bare names of tensors that a checkpoint may have, and that no layer reads.
    pub unused: Vec<String>,
    /// The names and the values of int64 tensors that follow from the config. A checkpoint must agree with them.
    pub derived_buffers: Vec<(String, Vec<u64>)>,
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
    declared: Declarations,
    adaptable: Vec<Adaptable>,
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
            declared: Declarations::default(),
            adaptable: Vec::new(),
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
        let mut positions = positions.map(|module| self.weight(module, &[context, hidden]));
        // Every rank holds the position embeddings, but only the first adds them.
        if !self.is_leader() {
            positions = None;
        }
        Embedding { table: self.table(tokens), positions, scale: 1.0 }
    }

    /// Makes a parameter an embedding table, whose rows are divided among the tensor-parallel ranks.
    pub fn table(&mut self, weight: ParamId) -> Table {
        let spec = &mut self.declared.specs[weight.0];
        spec.stays_dense = true;
        let rows = AxisPartition::even(spec.shape[0], self.config.partition.tensor);
        Table { weight: self.split(weight, 0, &rows), first_row: rows.start() }
    }

    /// Completes the decoder by adding its head. A head that is not a language-model head is named `module`.
    pub fn assemble(&mut self, embedding: Embedding, blocks: Vec<DecoderBlock>, norm: Norm, module: &str) -> Decoder {
        let head = self.head(&embedding, module);
        let vocabulary = self.partition(self.config.vocabulary);
        let is_vocabulary_parallel = self.has_language_head() && vocabulary.ranks() > 1;
        let vocabulary = is_vocabulary_parallel.then_some(vocabulary);
        // Every rank computes the full gradient of these parameters, so theirs must not be summed.
        let norms = blocks.iter().flat_map(DecoderBlock::all_sublayers).flat_map(Sublayer::norms).chain([&norm]);
        let norms = norms.map(|norm| (norm.weight, norm.bias));
        for (weight, bias) in norms.chain([(head.weight, head.bias)]) {
            for id in bias.into_iter().chain([weight]) {
                self.declared.specs[id.0].split.has_full_gradient = true;
            }
        }
        Decoder {
            embedding,
            ropes: std::mem::take(&mut self.ropes),
            blocks,
            norm,
            scale: 1.0,
            head,
            vocabulary,
            per_layer: None,
            stream_mixer: None,
            logit_cap: None,
        }
    }

    /// Builds layers that every tensor-parallel rank computes whole, along with the whole of their gradients.
    pub fn replicated<T>(&mut self, build: impl FnOnce(&mut Self) -> T) -> T {
        self.with_specs(build, |spec| spec.split.has_full_gradient = true)
    }

    /// Builds layers that make a discrete choice and get no gradient. Their weights are neither trained nor quantized.
    pub fn untrained<T>(&mut self, build: impl FnOnce(&mut Self) -> T) -> T {
        self.with_specs(build, |spec| {
            spec.trainable &= spec.init != Init::Stored;
            spec.stays_dense = true;
        })
    }

    /// Calls `build`, and then `change` with the spec of each parameter that it declared.
    fn with_specs<T>(&mut self, build: impl FnOnce(&mut Self) -> T, change: impl FnMut(&mut ParamSpec)) -> T {
        let first = self.declared.specs.len();
        let built = build(self);
        self.declared.specs[first..].iter_mut().for_each(change);
        built
    }

    /// Declares a cache for decoding, and returns its index.
    pub fn cache(&mut self, kind: CacheKind) -> usize {
        self.declared.caches.push(kind);
        self.declared.caches.len() - 1
    }

    /// Declares that no layer reads the tensors of this module or name. An export copies them unchanged.
    pub fn mark_unused(&mut self, name: &str) {
        self.declared.unused.push(bare(&self.full_name(name)).into());
    }

    /// Declares an int64 tensor whose values follow from the config.
    pub fn derived_buffer(&mut self, name: &str, values: Vec<u64>) {
        self.mark_unused(name);
        self.declared.derived_buffers.push((self.full_name(name), values));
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
        let split = &mut self.declared.specs[id.0].split;
        split.axis = axis;
        split.parts = parts.clone();
        id
    }

    /// Declares a parameter's expert-parallel partition. Call this before [`split`](Self::split).
    pub fn partition_experts(&mut self, ParamId(index): ParamId, experts: &AxisPartition) {
        let rows = experts.times(self.declared.specs[index].shape[0] / experts.length);
        self.declared.specs[index].split.parts = self.replicate(rows.local_length());
        self.declared.specs[index].split.experts = (rows.ranks() > 1).then_some(rows);
    }

    pub fn has_language_head(&self) -> bool {
        self.head == Head::Language
    }

    pub fn norm(&mut self, module: &str, kind: NormKind, width: usize) -> Norm {
        let weight = self.weight(module, &[width]);
        let bias = (kind == NormKind::Layer).then(|| self.tensor(&format!("{module}.bias"), &[width]));
        Norm { kind, epsilon: self.config.epsilon, weight, bias, offset: self.norm_offset, groups: 1 }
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
        self.tensor_with_forms(name, shape, vec![StoredForm::Plain])
    }

    /// A parameter that is filled with `value`, and is in no checkpoint.
    pub fn constant(&mut self, name: &str, shape: &[usize], value: f32) -> ParamId {
        let id = self.spec(name, shape, Init::Constant(value), false);
        self.declared.specs[id.0].forms = vec![StoredForm::Unstored];
        id
    }

    /// A parameter that a checkpoint may store in any of these forms.
    pub fn tensor_with_forms(&mut self, name: &str, shape: &[usize], forms: Vec<StoredForm>) -> ParamId {
        let is_trained = match self.training {
            Training::Frozen => false,
            Training::Full => forms != [StoredForm::Buffer],
            Training::Lora(lora) => lora.saves(&self.full_name(name)),
        };
        let id = self.spec(name, shape, Init::Stored, is_trained);
        self.declared.specs[id.0].forms = forms;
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
        self.declared.specs.push(ParamSpec {
            name,
            alias: None,
            shape,
            split,
            forms,
            init,
            trainable,
            unit,
            stays_dense: false,
            quantization: None,
        });
        ParamId(self.declared.specs.len() - 1)
    }

    /// Checks the tensor-parallel size and the LoRA settings against the model, and returns the declarations.
    pub fn finish(self) -> Result<Declarations> {
        let ranks = self.config.partition.tensor.ranks;
        for (what, size) in [("vocabulary", Some(self.config.vocabulary)), ("experts' width", self.expert_width)] {
            let size = size.unwrap_or(ranks);
            ensure!(size >= ranks, "the model's {what} of {size} is too small to split over {ranks} ranks");
        }
        let Some(lora) = self.lora() else { return Ok(self.declared) };
        let stored = Vec::from_iter(self.declared.specs.iter().filter(|spec| spec.init == Init::Stored));
        let names = Vec::from_iter(stored.iter().map(|spec| spec.name.as_str()));
        lora.check_names(&self.adaptable, &names, self.has_language_head())?;
        for spec in stored.into_iter().filter(|spec| lora.saves(&spec.name)) {
            ensure!(
                spec.trainable && spec.forms == [StoredForm::Plain],
                "a module to save contains `{}`, which cannot be trained whole beside an adapter; name smaller modules",
                spec.name
            );
        }
        Ok(self.declared)
    }
}
