//! A model's tensors, under transformers' names and in its layouts. Layers refer to them by index.

use anyhow::Result;
use candle_core::Tensor;

/// An index into a model's parameters. A tied weight is one index used twice.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Id(pub usize);

#[derive(Clone, Debug)]
pub struct Parameter {
    pub name: String,
    /// float32, unless it is a frozen matrix, which stays as it was stored.
    pub value: Tensor,
    pub trainable: bool,
}

/// A float32 sum for each trainable parameter, to which backward passes add in place.
pub struct Gradients(Vec<Option<Tensor>>);

impl Gradients {
    pub fn zeros(parameters: &[Parameter]) -> Result<Self> {
        let zeros = |parameter: &Parameter| parameter.trainable.then(|| parameter.value.zeros_like()).transpose();
        Ok(Self(parameters.iter().map(zeros).collect::<Result<_, _>>()?))
    }

    /// Each trainable parameter with its gradient.
    pub fn of<'a>(&'a self, parameters: &'a [Parameter]) -> impl Iterator<Item = (&'a Parameter, &'a Tensor)> {
        parameters.iter().zip(&self.0).filter_map(|(parameter, gradient)| Some((parameter, gradient.as_ref()?)))
    }

    pub(crate) fn get(&self, id: Id) -> Option<&Tensor> {
        self.0[id.0].as_ref()
    }
}
