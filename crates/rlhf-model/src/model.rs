//! A decoder with its weights, and how they are loaded.

use std::any::Any;
use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use candle_core::Tensor;
use rlhf_core::Sharded;
use rlhf_kernels::{Cpu, Kernels, Rope};
use serde_json::Value;

use crate::arch::builder::{Head, Training};
use crate::arch::config::Config;
use crate::files::reader::{Location, TensorReader};
use crate::layers::{Decoder, Flops, RopeTable, Runtime};
use crate::params::form::Form;
use crate::params::init::uniform;
use crate::params::{ExpertLoad, Gradients, Hold, Parameter, Params, Place, Placement, Spec};
use crate::pass::routes::RouteState;
use crate::random::stream;
use crate::ranks::Ranks;

pub struct Model {
    pub(crate) config: Config,
    pub(crate) head: Head,
    pub(crate) training: Training,
    pub(crate) recompute: bool,
    pub(crate) decoder: Decoder,
    pub(crate) params: Params,
    /// Those that each parameter may be stored in.
    pub(crate) forms: Vec<Vec<Form>>,
    /// The checkpoint's tensors that text never touches.
    pub(crate) carried: Vec<Location>,
    /// The decoder's, on the device.
    pub(crate) ropes: Vec<Rope>,
    pub(crate) routes: Mutex<RouteState>,
    /// The weight of each sequence's balancing loss, which backward passes add to any other.
    pub balancing: f64,
    /// What the engine leaves for the next one: its recorded steps, which last as long as the weights' addresses.
    pub(crate) recordings: Mutex<Option<Box<dyn Any + Send>>>,
    pub flops: Flops,
}

#[derive(Clone)]
pub struct Options<'a> {
    pub head: Head,
    pub training: Training,
    /// Keep only each block's input, and compute the block again in the backward pass.
    pub recompute: bool,
    /// Keep the weights in host memory, and copy them to the GPU for as long as the model is at work.
    pub offload: bool,
    pub hold: Hold,
    /// Hold the blocks' frozen matrices in 8 bits. It needs the CPU, and weights that are whole.
    pub int8: bool,
    pub kernels: Arc<dyn Kernels>,
    /// A model from the same folder, whose frozen tensors are used in place of a second copy.
    pub share: Option<&'a Model>,
    pub ranks: Ranks,
}

impl Options<'_> {
    pub fn new(head: Head, training: Training) -> Self {
        Self {
            head,
            training,
            recompute: false,
            offload: false,
            hold: Hold::Nothing,
            int8: false,
            kernels: Arc::new(Cpu),
            share: None,
            ranks: Ranks::default(),
        }
    }
}

impl Model {
    /// Loads a Hugging Face folder.
    pub fn load(folder: &Path, options: Options) -> Result<Self> {
        Self::load_with_progress(folder, options, |_, _| ())
    }

    /// `progress` is told how many stored tensors have been read, and how many there are.
    pub fn load_with_progress(folder: &Path, options: Options, progress: impl Fn(usize, usize)) -> Result<Self> {
        let config = Config::read(folder)?;
        let load = || {
            ensure!(
                !(config.is_classifier() && options.head == Head::Language),
                "it is a classifier, and has no language-model head; name a causal language model"
            );
            let mut weights = TensorReader::open(folder)?;
            let carried = weights.set_aside(&config.carried()?);
            let total = weights.left();
            let model = Self::build(config, &options, |spec, place| {
                progress(total - weights.left(), total);
                weights.take_parameter(&spec.name, spec.alias, place, &spec.forms)
            })?;
            let is_tied = model.config.tied && model.head == Head::Language;
            weights.check_all_used(
                &model.params,
                model.stored_names(),
                is_tied.then_some(model.decoder.embedding.tokens),
            )?;
            Ok(Self { carried, ..model })
        };
        load().with_context(|| format!("cannot load the model in {}", folder.display()))
    }

    /// Every name that a checkpoint may have for a parameter.
    fn stored_names(&self) -> impl Iterator<Item = String> {
        let parameters = self.params.all.iter().zip(&self.params.places).zip(&self.forms);
        let tensors = parameters
            .flat_map(|((it, place), forms)| forms.iter().flat_map(|form| form.tensors(&it.name, &place.whole)));
        tensors.map(|(name, _)| name)
    }

    /// A model with random weights, for tests and benchmarks.
    pub fn random(config: Config, options: Options, seed: u64) -> Result<Self> {
        let mut rng = stream([seed, 0, 0, 0]);
        Self::build(config, &options, |spec, place| {
            let around = if spec.shape.len() == 1 && spec.name.ends_with("weight") { 1.0 } else { 0.0 };
            place.part(Sharded::Parameters, (uniform(&spec.shape, &mut rng)? + around)?).map(Some)
        })
    }

    fn build(
        config: Config,
        options: &Options,
        stored: impl FnMut(&Spec, &Place) -> Result<Option<Tensor>>,
    ) -> Result<Self> {
        let Options { head, training, recompute, offload, hold, int8, kernels, share, ranks } = options.clone();
        let config = config.divided(ranks.division())?;
        let (decoder, mut specs) = config.plan(head, &training)?;
        specs.iter_mut().for_each(|spec| spec.is_int8 = int8 && spec.suits_int8(config.layers));
        let forms = specs.iter().map(|spec| spec.forms.clone()).collect();
        let seed = if let Training::Lora(lora) = &training { lora.seed } else { 0 };
        let rng = &mut stream([seed, u64::from(head != Head::Language), u64::MAX, u64::MAX]);
        let placement = Placement { kernels, ranks, offload };
        let mut params = Params::new(specs, placement, share.map(|other| &other.params), rng, stored)?;
        params.hold = hold;
        if head == Head::Language && !int8 {
            params.joinable = decoder.blocks.iter().map(|block| block.joinable().collect()).collect();
        }
        if share.is_none() {
            params.join_frozen()?;
        }
        Ok(Self { recompute, forms, ..Self::of(config, head, training, decoder, params)? })
    }

    pub(crate) fn of(config: Config, head: Head, training: Training, decoder: Decoder, params: Params) -> Result<Self> {
        let rope = |RopeTable { frequencies, factor }: &RopeTable| {
            let frequencies = Tensor::new(&frequencies[..], params.kernels.device())?;
            Ok(Rope { frequencies, factor: *factor, head_size: config.heads.size })
        };
        let ropes = decoder.ropes.iter().map(rope).collect::<Result<_>>()?;
        let (recompute, forms, carried, routes, balancing, recordings, flops) = Default::default();
        Ok(Self {
            config,
            head,
            training,
            recompute,
            decoder,
            params,
            forms,
            carried,
            ropes,
            routes,
            balancing,
            recordings,
            flops,
        })
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Of the `config.json` that is exported.
    pub fn set_field(&mut self, name: &str, value: Value) {
        let text = self.config.json.get_mut("text_config").filter(|_| name.ends_with("_token_id"));
        text.and_then(Value::as_object_mut).map(|text| text.insert(name.into(), value.clone()));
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

    /// Every rank calls this at once, each with however many passes of its own in `work`, which changes no weight.
    pub fn together<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.params.together(work, &|sums| self.idle_pass(sums))
    }

    /// As [`together`](Self::together), for an engine: the blocks stay ready throughout, unless the plan forbids that.
    pub fn with_weights_held<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let holds = self.params.ranks.plan.gather_for_sampling || !self.params.divides(Sharded::Parameters);
        self.params.hold_blocks(holds).and_then(|_held| self.together(work))
    }

    /// The sum of the gradients of every rank's passes. `pass` is given each number below `passes`, and runs one
    /// backward pass.
    pub fn accumulate(
        &self,
        passes: usize,
        mut pass: impl FnMut(usize, &Gradients) -> Result<()>,
    ) -> Result<Gradients> {
        let pass = |at, sums: &Gradients| {
            sums.balance.borrow_mut().weight = (self.balancing / self.config.routers.max(1) as f64) as f32;
            pass(at, sums)
        };
        self.params.accumulate(passes, pass, &|sums| self.idle_pass(sums))
    }

    /// Of the passes that gave these gradients, if the model has experts. Every rank calls it at once.
    pub fn expert_load(&self, gradients: &Gradients) -> Result<Option<ExpertLoad>> {
        if self.config.routers > 0 { gradients.balance.borrow().total(self.params.ranks.world) } else { Ok(None) }
    }

    pub(crate) fn runtime(&self) -> Runtime<'_> {
        Runtime { params: &self.params, kernels: self.kernels(), flops: &self.flops }
    }
}
