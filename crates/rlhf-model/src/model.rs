//! A decoder with its weights, and the code that loads it.

use std::any::Any;
use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use candle_core::Tensor;
use rlhf_core::Sharded;
use rlhf_kernels::{Cpu, Kernels, Quantization, Rope};
use serde_json::Value;

use crate::arch::builder::{Declarations, Head, Training};
use crate::arch::config::ModelConfig;
use crate::arch::lora::AdaptedModule;
use crate::engine::ResponseHistory;
use crate::files::reader::{StoredTensor, TensorReader};
use crate::layers::{Decoder, Flops, RopeTable, Runtime};
use crate::names::bare;
use crate::params::form::StoredForm;
use crate::params::init::uniform;
use crate::params::{ExpertLoad, Gradients, Hold, ParamLayout, ParamPlacement, ParamSpec, ParamStore, Parameter};
use crate::random::stream;
use crate::ranks::Ranks;

pub struct Model {
    pub(crate) config: ModelConfig,
    pub(crate) head: Head,
    pub(crate) training: Training,
    /// Whether to use activation checkpointing.
    pub(crate) recompute: bool,
    pub(crate) decoder: Decoder,
    pub(crate) params: ParamStore,
    /// For each parameter, the forms in which a checkpoint may store it.
    pub(crate) forms: Vec<Vec<StoredForm>>,
    /// The modules that have LoRA adapters.
    pub(crate) adapted: Vec<AdaptedModule>,
    /// The checkpoint's tensors that text never uses. An export copies them unchanged.
    pub(crate) carried: Vec<StoredTensor>,
    /// The decoder's RoPE tables, on the device.
    pub(crate) ropes: Vec<Rope>,
    /// The weight of each sequence's MoE load-balancing loss. Backward passes add that loss to the caller's.
    pub router_loss_weight: f64,
    /// The last engine's decode runner with its captured graphs, which the next engine reuses. The graphs stay valid
    /// for as long as the weights keep their addresses.
    pub(crate) cached_runner: Mutex<Option<Box<dyn Any + Send>>>,
    /// The responses that earlier engines sampled, from which speculative decoding drafts.
    pub(crate) response_history: Mutex<ResponseHistory>,
    pub flops: Flops,
}

#[derive(Clone)]
pub struct ModelOptions<'a> {
    pub head: Head,
    pub training: Training,
    /// Activation checkpointing: save only each block's input, and recompute the block in the backward pass.
    pub recompute: bool,
    /// Keep the weights in host memory, and copy them to the GPU only while the model is in use.
    pub offload: bool,
    pub hold: Hold,
    /// The format of the blocks' frozen matrices. Quantized weights cannot be sharded, and are never offloaded.
    pub quantization: Option<Quantization>,
    pub kernels: Arc<dyn Kernels>,
    /// A model that was loaded from the same folder. Its frozen tensors are shared rather than loaded again.
    pub share: Option<&'a Model>,
    pub ranks: Ranks,
}

impl ModelOptions<'_> {
    pub fn new(head: Head, training: Training) -> Self {
        Self {
            head,
            training,
            recompute: false,
            offload: false,
            hold: Hold::Nothing,
            quantization: None,
            kernels: Arc::new(Cpu),
            share: None,
            ranks: Ranks::default(),
        }
    }
}

impl Model {
    /// Loads a Hugging Face folder.
    pub fn load(folder: &Path, options: ModelOptions) -> Result<Self> {
        Self::load_with_progress(folder, options, |_, _| ())
    }

    /// `progress` receives the number of tensors that have been read, and their total.
    pub fn load_with_progress(folder: &Path, options: ModelOptions, progress: impl Fn(usize, usize)) -> Result<Self> {
        let config = ModelConfig::read(folder)?;
        let load = || {
            ensure!(
                !(config.is_classifier() && options.head == Head::Language),
                "it is a classifier, and has no language-model head; name a causal language model"
            );
            let mut weights = TensorReader::open(folder)?;
            let carried = weights.mark_unused(&config.unused_prefixes()?);
            let (decoder, declared) = config.declare(options.head, &options.training)?;
            check_derived_buffers(&carried, &declared.derived_buffers)?;
            if config.tied && options.head == Head::Language && !decoder.is_tied() {
                weights.untie(&declared.specs[decoder.embedding.table.weight.0].name);
            }
            let total = weights.remaining();
            let model = Self::build(config, &options, |spec, place| {
                progress(total - weights.remaining(), total);
                weights.take_parameter(&spec.name, spec.alias, place, &spec.forms)
            })?;
            weights.check_all_used(
                &model.params,
                model.stored_names(),
                model.decoder.is_tied().then_some(model.decoder.embedding.table.weight),
            )?;
            Ok(Self { carried, ..model })
        };
        load().with_context(|| format!("cannot load the model in {}", folder.display()))
    }

    /// Every name under which a checkpoint may store a parameter.
    fn stored_names(&self) -> impl Iterator<Item = String> {
        let mut names = Vec::new();
        for ((parameter, place), forms) in self.params.all.iter().zip(&self.params.places).zip(&self.forms) {
            for form in forms {
                names.extend(form.tensors(&parameter.name, &place.full_shape).into_iter().map(|(name, _)| name));
            }
        }
        names.into_iter()
    }

    /// A model with random weights, for tests and benchmarks.
    pub fn random(config: ModelConfig, options: ModelOptions, seed: u64) -> Result<Self> {
        let mut rng = stream([seed, 0, 0, 0]);
        Self::build(config, &options, |spec, place| {
            let mean = if spec.shape.len() == 1 && spec.name.ends_with("weight") { 1.0 } else { 0.0 };
            place.local_part(Sharded::Parameters, (uniform(&spec.shape, &mut rng)? + mean)?).map(Some)
        })
    }

    fn build(
        config: ModelConfig,
        options: &ModelOptions,
        stored: impl FnMut(&ParamSpec, &ParamLayout) -> Result<Option<Tensor>>,
    ) -> Result<Self> {
        let ModelOptions { head, training, recompute, offload, hold, quantization, kernels, share, ranks } =
            options.clone();
        let config = config.partitioned(ranks.partition())?;
        let (decoder, Declarations { mut specs, adapted, .. }) = config.declare(head, &training)?;
        for spec in &mut specs {
            spec.quantization = quantization.filter(|_| spec.can_be_quantized(config.layers));
        }
        let forms = specs.iter().map(|spec| spec.forms.clone()).collect();
        let seed = if let Training::Lora(lora) = &training { lora.seed } else { 0 };
        let rng = &mut stream([seed, u64::from(head != Head::Language), u64::MAX, u64::MAX]);
        let placement = ParamPlacement { kernels, ranks, offload };
        let mut params = ParamStore::new(specs, placement, share.map(|other| &other.params), rng, stored)?;
        params.hold = hold;
        if head == Head::Language && quantization.is_none() {
            params.fusable = decoder.blocks.iter().map(|block| block.fusable_weights().collect()).collect();
        }
        if share.is_none() {
            params.fuse_frozen()?;
        }
        Ok(Self { recompute, forms, adapted, ..Self::of(config, head, training, decoder, params)? })
    }

    pub(crate) fn of(
        config: ModelConfig,
        head: Head,
        training: Training,
        decoder: Decoder,
        params: ParamStore,
    ) -> Result<Self> {
        let rope = |table: &RopeTable| {
            let RopeTable { factor, head_size, delay, temperature, .. } = *table;
            let frequencies = Tensor::new(&table.frequencies[..], params.kernels.device())?;
            Ok(Rope { frequencies, factor, head_size, delay, temperature })
        };
        let ropes = decoder.ropes.iter().map(rope).collect::<Result<_>>()?;
        Ok(Self {
            config,
            head,
            training,
            recompute: false,
            decoder,
            params,
            forms: Vec::new(),
            adapted: Vec::new(),
            carried: Vec::new(),
            ropes,
            router_loss_weight: 0.0,
            cached_runner: Mutex::default(),
            response_history: Mutex::default(),
            flops: Flops::default(),
        })
    }

    pub fn config(&self) -> &ModelConfig {
        &self.config
    }

    /// Sets a field of the `config.json` that will be exported. A token id is also set in `text_config`, if there is
    /// one.
    pub fn set_config_field(&mut self, name: &str, value: Value) {
        if name.ends_with("_token_id")
            && let Some(Value::Object(text_config)) = self.config.json.get_mut("text_config")
        {
            text_config.insert(name.into(), value.clone());
        }
        self.config.json.insert(name.into(), value);
    }

    pub fn kernels(&self) -> &dyn Kernels {
        &*self.params.kernels
    }

    pub fn ranks(&self) -> &Ranks {
        &self.params.ranks
    }

    pub fn parameters(&self) -> &[Parameter] {
        &self.params.all
    }

    /// Runs `work`, which may make any number of forward passes but must not change the weights. Every rank calls this
    /// together. A rank that finishes early keeps serving its shards and experts to the others.
    pub fn in_lockstep<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.params.in_lockstep(work, &|sums| self.idle_pass(sums))
    }

    /// Like [`in_lockstep`](Self::in_lockstep), but for an engine: the weights of all blocks stay gathered throughout,
    /// unless the plan forbids that.
    pub fn with_weights_held<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let holds = self.params.ranks.plan.gather_for_sampling || !self.params.is_sharded(Sharded::Parameters);
        let _held = self.params.hold_blocks(holds)?;
        self.in_lockstep(work)
    }

    /// Gradient accumulation. Calls `pass` with each index below `passes` to run one micro-batch's backward pass, and
    /// returns the gradients summed over the micro-batches of all ranks.
    pub fn accumulate(
        &self,
        passes: usize,
        mut pass: impl FnMut(usize, &Gradients) -> Result<()>,
    ) -> Result<Gradients> {
        let pass = |at, sums: &Gradients| {
            sums.balance.borrow_mut().weight = (self.router_loss_weight / self.config.routers.max(1) as f64) as f32;
            pass(at, sums)
        };
        self.params.accumulate(passes, pass, &|sums| self.idle_pass(sums))
    }

    /// The experts' load in the micro-batches that produced `gradients`, if the model has experts. Every rank calls
    /// this together.
    pub fn expert_load(&self, gradients: &Gradients) -> Result<Option<ExpertLoad>> {
        if self.config.routers > 0 { gradients.balance.borrow().total(self.params.ranks.world) } else { Ok(None) }
    }

    pub(crate) fn runtime(&self) -> Runtime<'_> {
        Runtime { params: &self.params, kernels: self.kernels(), flops: &self.flops }
    }
}

/// Fails if one of the `stored` tensors differs from the int64 values that the config gives it.
fn check_derived_buffers(stored: &[StoredTensor], derived: &[(String, Vec<u64>)]) -> Result<()> {
    for (name, values) in derived {
        if let Some(tensor) = stored.iter().find(|tensor| bare(&tensor.name) == bare(name)) {
            let is_equal = tensor.bytes()?.into_iter().eq(values.iter().flat_map(|value| value.to_le_bytes()));
            ensure!(is_equal, "the tensor `{name}` is not the {values:?} that config.json calls for");
        }
    }
    Ok(())
}
