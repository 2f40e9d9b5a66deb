//! The parameters that a model asks for, and their starting values.

use std::sync::Arc;

use anyhow::{Result, bail};
use candle_core::{DType, Device, Tensor};
use rand::Rng;
use rlhf_core::Sharded;
use rlhf_kernels::{Kernels, quantize};

use crate::hardware::Hardware;
use crate::params::form::Form;
use crate::params::working::WorkingCopies;
use crate::params::{Hold, Parameter, Params, Place, Split};
use crate::ranks::Ranks;

/// A parameter that has no value yet.
pub(crate) struct Spec {
    pub name: String,
    /// Another name that it may be stored under.
    pub alias: Option<&'static str>,
    /// When it is whole.
    pub shape: Vec<usize>,
    pub split: Split,
    /// Those that it may be stored in. It is written in the first.
    pub forms: Vec<Form>,
    pub init: Init,
    pub trainable: bool,
    pub unit: usize,
    /// Whether rounding it would change more than itself, as a router's choice.
    pub is_delicate: bool,
    pub is_int8: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Init {
    Stored,
    /// Stored if the checkpoint has it, else zeros.
    StoredOrZeros,
    Zeros,
    /// Uniform within ±1/√inputs, as peft starts an adapter's first matrix.
    Uniform,
}

impl Params {
    /// The frozen tensors of `share` are used in place of a second copy. `stored` gives what this rank holds of a
    /// parameter.
    pub fn new(
        specs: Vec<Spec>,
        (kernels, ranks, offload): (Arc<dyn Kernels>, Ranks, bool),
        share: Option<&Self>,
        rng: &mut impl Rng,
        mut stored: impl FnMut(&Spec, &Place) -> Result<Option<Tensor>>,
    ) -> Result<Self> {
        let mut units = vec![Vec::new(); specs.iter().map(|spec| spec.unit + 1).max().unwrap_or(0)];
        let mut all = Vec::new();
        let mut places = Vec::new();
        let hardware = Hardware::of(&*kernels);
        for spec in specs {
            let place = Place::new(spec.shape.clone(), spec.split.clone(), &ranks);
            let mut frozen = share.iter().flat_map(|other| &other.all).filter(|other| !other.trainable);
            let value = match frozen.find(|other| !spec.trainable && other.name == spec.name) {
                Some(shared) => shared.value.clone(),
                None => {
                    let part = spec.value(&place, hardware, rng, &mut stored)?;
                    if offload { kernels.park(&part)? } else { kernels.fetch(&part)? }
                }
            };
            units[spec.unit].push(all.len());
            places.push(place);
            all.push(Parameter { name: spec.name, value, trainable: spec.trainable });
        }
        Ok(Self { offload, ..Self::of(all, places, units, kernels, ranks) })
    }

    fn of(
        all: Vec<Parameter>,
        places: Vec<Place>,
        units: Vec<Vec<usize>>,
        kernels: Arc<dyn Kernels>,
        ranks: Ranks,
    ) -> Self {
        let working = WorkingCopies::new(all.len(), units.len()).into();
        let hold = Hold::Nothing;
        let (joinable, [offload, is_replica]) = Default::default();
        Self { all, places, units, joinable, kernels, ranks, offload, hold, is_replica, working }
    }

    /// Other values for the same parameters, to sample with.
    pub fn replica(&self, all: Vec<Parameter>, places: Vec<Place>, kernels: Arc<dyn Kernels>, ranks: Ranks) -> Self {
        Self { hold: self.hold, is_replica: true, ..Self::of(all, places, self.units.clone(), kernels, ranks) }
    }
}

impl Spec {
    /// In this rank's slice.
    pub fn elements(&self) -> usize {
        self.split.shape(&self.shape).iter().product()
    }

    /// In a model of so many `layers`. The embedding and the head are few weights, and suffer most from rounding.
    pub fn suits_int8(&self, layers: usize) -> bool {
        !self.trainable && self.shape.len() == 2 && self.unit < layers && !self.is_delicate
    }

    /// What this rank holds of it.
    fn value(
        &self,
        place: &Place,
        hardware: Hardware,
        rng: &mut impl Rng,
        stored: impl FnOnce(&Self, &Place) -> Result<Option<Tensor>>,
    ) -> Result<Tensor> {
        let zeros = || Tensor::zeros(place.held_shape(Sharded::Parameters), DType::F32, &Device::Cpu);
        Ok(match self.init {
            Init::Zeros => zeros()?,
            Init::Uniform => place.part(Sharded::Parameters, uniform(&self.shape, rng)?)?,
            init => match stored(self, place)? {
                Some(tensor) if self.trainable || self.shape.len() != 2 => tensor.to_dtype(DType::F32)?,
                Some(matrix) if self.is_int8 => quantize(&matrix)?,
                Some(matrix) if hardware.reads_as_stored() => matrix,
                Some(matrix) => matrix.to_dtype(hardware.precision)?,
                None if init == Init::StoredOrZeros => zeros()?,
                None => bail!("the tensor `{}` is missing", self.forms[0].tensors(&self.name, &self.shape)[0].0),
            },
        })
    }
}

/// Within ±1/√n, where n is the last dimension.
pub(crate) fn uniform(shape: &[usize], rng: &mut impl Rng) -> Result<Tensor> {
    let bound = (shape[shape.len() - 1] as f32).powf(-0.5);
    let values: Vec<f32> = (0..shape.iter().product()).map(|_| rng.random_range(-bound..bound)).collect();
    Ok(Tensor::from_vec(values, shape, &Device::Cpu)?)
}
