//! The parameters that an architecture declares, and their initial values.

use std::sync::Arc;

use anyhow::{Result, bail};
use candle_core::{DType, Device, Tensor};
use rand::Rng;
use rlhf_core::Sharded;
use rlhf_kernels::{Cpu, Kernels, Quantization, Weight};

use crate::hardware::Hardware;
use crate::params::form::StoredForm;
use crate::params::working::WorkingCopies;
use crate::params::{Hold, ParamLayout, ParamSplit, ParamStore, Parameter};
use crate::ranks::Ranks;

/// The declaration of a parameter, before it has a value.
pub(crate) struct ParamSpec {
    pub name: String,
    /// Another name that a checkpoint may store it under.
    pub alias: Option<&'static str>,
    /// The full shape, before it is divided among ranks.
    pub shape: Vec<usize>,
    pub split: ParamSplit,
    /// The forms that a checkpoint may store it in. Export writes the first.
    pub forms: Vec<StoredForm>,
    pub init: Init,
    pub trainable: bool,
    /// The block that it belongs to, or the number of blocks if it is outside them.
    pub unit: usize,
    /// Whether it must not be quantized: it is a table, or rounding would change a discrete choice, as in a router.
    pub stays_dense: bool,
    pub quantization: Option<Quantization>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Init {
    /// Read from the checkpoint, which must have it.
    Stored,
    /// Read from the checkpoint if that has it, and zeros otherwise.
    StoredOrZeros,
    Zeros,
    Constant(f32),
    /// Uniform within ±1/√inputs, as peft initialises LoRA's `A` matrix.
    Uniform,
}

/// Where a model's parameters are stored.
pub(crate) struct ParamPlacement {
    pub kernels: Arc<dyn Kernels>,
    pub ranks: Ranks,
    /// Whether the weights are kept in host memory while the model is not in use.
    pub offload: bool,
}

impl ParamStore {
    /// Loads or initialises each parameter. `stored` reads this rank's part of one from the checkpoint. A frozen
    /// parameter that `share` also has is shared with it, and not loaded again.
    pub fn new(
        specs: Vec<ParamSpec>,
        placement: ParamPlacement,
        share: Option<&Self>,
        rng: &mut impl Rng,
        mut stored: impl FnMut(&ParamSpec, &ParamLayout) -> Result<Option<Tensor>>,
    ) -> Result<Self> {
        let ParamPlacement { kernels, ranks, offload } = &placement;
        let hardware = Hardware::of(&**kernels);
        let unit_count = specs.iter().map(|spec| spec.unit + 1).max().unwrap_or(0);
        let mut units = vec![Vec::new(); unit_count];
        let mut all = Vec::new();
        let mut places = Vec::new();
        let mut quantized = Vec::new();
        for spec in specs {
            let place = ParamLayout::new(spec.shape.clone(), spec.split.clone(), ranks);
            let weight = match share.and_then(|other| other.shareable(&spec)) {
                Some(shared) => shared,
                None => match spec.initial_value(&place, hardware, rng, &mut stored)? {
                    Weight::Dense(tensor) if *offload => kernels.offload(&tensor)?.into(),
                    Weight::Dense(tensor) => kernels.fetch(&tensor)?.into(),
                    quantized @ Weight::Quantized(_) => quantized.to_device(kernels.device())?,
                },
            };
            units[spec.unit].push(all.len());
            places.push(place);
            all.push(Parameter { name: spec.name, value: weight.storage().clone(), trainable: spec.trainable });
            quantized.push(if let Weight::Dense(_) = weight { None } else { Some(weight) });
        }
        Ok(Self::from_parts(all, places, quantized, units, placement))
    }

    /// Returns this model's parameter of the same name as `spec`, if both are frozen.
    fn shareable(&self, spec: &ParamSpec) -> Option<Weight> {
        if spec.trainable {
            return None;
        }
        let index = self.all.iter().position(|parameter| !parameter.trainable && parameter.name == spec.name)?;
        Some(self.quantized[index].clone().unwrap_or_else(|| self.all[index].value.clone().into()))
    }

    fn from_parts(
        all: Vec<Parameter>,
        places: Vec<ParamLayout>,
        quantized: Vec<Option<Weight>>,
        units: Vec<Vec<usize>>,
        placement: ParamPlacement,
    ) -> Self {
        Self {
            working: WorkingCopies::new(all.len(), units.len()).into(),
            all,
            places,
            quantized,
            units,
            fusable: Vec::new(),
            kernels: placement.kernels,
            ranks: placement.ranks,
            offload: placement.offload,
            hold: Hold::Nothing,
            is_replica: false,
        }
    }

    /// Returns the parameters of a replica that samples with the values in `all`. On the CPU it shares the quantized
    /// weights, which are frozen. On a GPU it has its own stream, and so its own copy.
    pub fn replica(
        &self,
        mut all: Vec<Parameter>,
        places: Vec<ParamLayout>,
        kernels: Arc<dyn Kernels>,
        ranks: Ranks,
    ) -> Result<Self> {
        let mut quantized = self.quantized.clone();
        for (weight, parameter) in quantized.iter_mut().zip(&mut all) {
            if let Some(weight) = weight {
                *weight = weight.to_device(&Device::Cpu)?.to_device(kernels.device())?;
                parameter.value = weight.storage().clone();
            }
        }
        let placement = ParamPlacement { kernels, ranks, offload: false };
        let replica = Self::from_parts(all, places, quantized, self.units.clone(), placement);
        Ok(Self { hold: self.hold, is_replica: true, ..replica })
    }
}

impl ParamSpec {
    /// Returns the number of elements in this rank's partition.
    pub fn elements(&self) -> usize {
        self.split.shape(&self.shape).iter().product()
    }

    /// Whether it may be quantized, in a model with `layers` blocks. The embedding and the head are excluded,
    /// because they are a small part of the weights and suffer most from rounding.
    pub fn can_be_quantized(&self, layers: usize) -> bool {
        !self.trainable && self.shape.len() == 2 && self.unit < layers && !self.stays_dense
    }

    /// Returns this rank's part of the initial value, on the host.
    fn initial_value(
        &self,
        place: &ParamLayout,
        hardware: Hardware,
        rng: &mut impl Rng,
        stored: impl FnOnce(&Self, &ParamLayout) -> Result<Option<Tensor>>,
    ) -> Result<Weight> {
        let zeros = || Tensor::zeros(place.local_shape(Sharded::Parameters), DType::F32, &Device::Cpu);
        let dense = match self.init {
            Init::Zeros => zeros()?,
            Init::Constant(value) => (zeros()? + f64::from(value))?,
            Init::Uniform => place.local_part(Sharded::Parameters, uniform(&self.shape, rng)?)?,
            Init::Stored | Init::StoredOrZeros => match stored(self, place)? {
                Some(tensor) if tensor.dtype() == DType::F32 && self.trainable => tensor,
                Some(tensor) if self.trainable || self.shape.len() != 2 => Cpu.convert(&tensor, DType::F32)?,
                Some(matrix) if let Some(format) = self.quantization => return Ok(format.quantize(&matrix)?),
                Some(matrix) if hardware.reads_as_stored() => matrix,
                Some(matrix) => matrix.to_dtype(hardware.precision)?,
                None if self.init == Init::StoredOrZeros => zeros()?,
                None => {
                    let (name, _) = &self.forms[0].tensors(&self.name, &self.shape)[0];
                    bail!("the tensor `{name}` is missing")
                }
            },
        };
        Ok(Weight::Dense(dense))
    }
}

/// Returns values that are uniform within ±1/√n, where n is the last dimension.
pub(crate) fn uniform(shape: &[usize], rng: &mut impl Rng) -> Result<Tensor> {
    let bound = (shape[shape.len() - 1] as f32).powf(-0.5);
    let values: Vec<f32> = (0..shape.iter().product()).map(|_| rng.random_range(-bound..bound)).collect();
    Ok(Tensor::from_vec(values, shape, &Device::Cpu)?)
}
