//! A decoder with its weights, and how they are loaded.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Device, Tensor};
use rand::Rng;
use rlhf_core::Sharded;
use rlhf_kernels::{Cpu, Kernels};

use crate::arch::builder::{Decoder, Head, Slot, Source, Training};
use crate::arch::config::Config;
use crate::files::reader::Weights;
use crate::hardware::Hardware;
use crate::layers::flops::Flops;
use crate::params::Parameter;
use crate::params::shard::Ranks;
use crate::params::working::Working;
use crate::random::stream;

pub struct Model {
    pub(crate) config: Config,
    pub(crate) head: Head,
    pub(crate) training: Training,
    pub(crate) recompute: bool,
    pub(crate) offload: bool,
    pub(crate) kernels: Arc<dyn Kernels>,
    pub(crate) decoder: Decoder,
    pub(crate) parameters: Vec<Parameter>,
    /// Of each parameter when it is whole.
    pub(crate) shapes: Vec<Vec<usize>>,
    /// The parameters of each block, and last the rest.
    pub(crate) units: Vec<Vec<usize>>,
    pub(crate) ranks: Ranks,
    pub(crate) working: Working,
    /// Of the rotary embedding, `[head size / 2]`.
    pub(crate) frequencies: Option<Tensor>,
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
                !(config.is_classifier && options.head == Head::Language),
                "it is a classifier, and has no language-model head; name a causal language model"
            );
            let mut weights = Weights::open(folder)?;
            let total = weights.left();
            let model = Self::build(config, &options, |slot| {
                progress(total - weights.left(), total);
                weights.take(&slot.name, &slot.shape)
            })?;
            weights.check_all_used(&model)?;
            Ok(model)
        };
        load().with_context(|| format!("cannot load the model in {}", folder.display()))
    }

    /// A model with random weights, for tests and benchmarks.
    pub fn random(config: Config, options: Options, seed: u64) -> Result<Self> {
        let mut rng = stream([seed, 0, 0, 0]);
        Self::build(config, &options, |slot| {
            let around = if slot.shape.len() == 1 && slot.name.ends_with("weight") { 1.0 } else { 0.0 };
            Ok(Some((uniform(&slot.shape, &mut rng)? + around)?))
        })
    }

    fn build(
        config: Config,
        options: &Options,
        mut stored: impl FnMut(&Slot) -> Result<Option<Tensor>>,
    ) -> Result<Self> {
        let (decoder, slots) = Decoder::plan(&config, options.head, &options.training)?;
        let seed = if let Training::Lora(lora) = &options.training { lora.seed } else { 0 };
        let (mut parameters, mut rng) =
            (Vec::new(), stream([seed, u64::from(options.head != Head::Language), u64::MAX, u64::MAX]));
        let (mut shapes, mut units) = (Vec::new(), vec![Vec::new(); config.layers + 1]);
        let hardware = Hardware::of(&*options.kernels);
        for slot in slots {
            let frozen = options.share.iter().flat_map(|other| &other.parameters).filter(|other| !other.trainable);
            let shared = frozen.filter(|_| !slot.trainable).find(|other| other.name == slot.name);
            let zeros = || Tensor::zeros(&slot.shape[..], DType::F32, &Device::Cpu);
            let value = match (shared, slot.source) {
                (Some(shared), _) => shared.value.clone(),
                (None, Source::Zeros) => zeros()?,
                (None, Source::Uniform) => uniform(&slot.shape, &mut rng)?,
                (None, source) => match stored(&slot)? {
                    Some(matrix) if !slot.trainable && matrix.rank() == 2 => {
                        if hardware.reads_as_stored() {
                            matrix
                        } else {
                            matrix.to_dtype(hardware.precision)?
                        }
                    }
                    Some(tensor) => tensor.to_dtype(DType::F32)?,
                    None if source == Source::StoredOrZeros => zeros()?,
                    None => bail!("the tensor `{}` is missing", slot.name),
                },
            };
            let value = match (shared, options.offload) {
                (Some(_), _) => value,
                (None, true) => options.kernels.park(&options.ranks.part(Sharded::Parameters, value)?)?,
                (None, false) => options.kernels.fetch(&options.ranks.part(Sharded::Parameters, value)?)?,
            };
            units[slot.unit].push(parameters.len());
            shapes.push(slot.shape);
            parameters.push(Parameter { name: slot.name, value, trainable: slot.trainable });
        }
        let Options { head, training, recompute, offload, kernels, ranks, .. } = options.clone();
        let (working, flops) = (Working::new(parameters.len(), units.len()), Flops::default());
        let frequencies = config.rope.as_ref().map(|rope| Tensor::new(&rope[..], kernels.device())).transpose()?;
        let mut model = Self {
            config,
            head,
            training,
            recompute,
            offload,
            kernels,
            decoder,
            parameters,
            shapes,
            units,
            ranks,
            working,
            frequencies,
            flops,
        };
        if options.share.is_none() {
            model.join_frozen()?;
        }
        Ok(model)
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    pub fn kernels(&self) -> &dyn Kernels {
        &*self.kernels
    }

    pub fn parameters(&self) -> &[Parameter] {
        &self.parameters
    }

    pub(crate) fn matmul(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        self.matmul_in(a, b, self.kernels.precision())
    }

    pub(crate) fn matmul_in(&self, a: &Tensor, b: &Tensor, dtype: DType) -> Result<Tensor> {
        self.count_product(a, b)?;
        Ok(self.kernels.matmul(a, b, dtype)?)
    }

    pub(crate) fn matmul_add(&self, c: &Tensor, scale: f32, a: &Tensor, b: &Tensor) -> Result<()> {
        self.count_product(a, b)?;
        Ok(self.kernels.matmul_add(c, scale, a, b)?)
    }

    fn count_product(&self, a: &Tensor, b: &Tensor) -> Result<()> {
        self.flops.add_linear(2 * a.elem_count() as u64 * b.dim(1)? as u64);
        Ok(())
    }
}

/// Within ±1/√n, where n is the last dimension.
fn uniform(shape: &[usize], rng: &mut impl Rng) -> Result<Tensor> {
    let bound = (shape[shape.len() - 1] as f32).powf(-0.5);
    let values: Vec<f32> = (0..shape.iter().product()).map(|_| rng.random_range(-bound..bound)).collect();
    Ok(Tensor::from_vec(values, shape, &Device::Cpu)?)
}
