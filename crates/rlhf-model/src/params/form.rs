//! How a checkpoint stores a parameter. All of a layer's experts have one for each of their matrices,
//! `[experts × outputs, inputs]`, and one for each bias; every family stores those in a way of its own.

use anyhow::Result;
use candle_core::Tensor;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Form {
    /// One tensor, of the parameter's name and shape.
    Plain,
    /// The same for what is not learned, which is always stored in float32.
    Buffer,
    /// A tensor for each expert, whose number takes the place of `#`.
    Each {
        pattern: String,
        experts: usize,
    },
    Stacked(Stacked),
}

/// One tensor for all experts, `[experts, outputs, inputs]` or `[experts, outputs]`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Stacked {
    pub name: String,
    pub experts: usize,
    pub part: Part,
    /// Whether the last two axes are swapped.
    pub inputs_first: bool,
}

/// Which of a stored tensor's outputs are a parameter's, where two share it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Part {
    All,
    Half(usize),
    EverySecond(usize),
}

impl Form {
    /// The stored tensors whose elements, end to end, are those of a parameter of this name and shape. A stacked one
    /// must be [rearranged](Stacked::take) first.
    pub fn tensors(&self, name: &str, shape: &[usize]) -> Vec<(String, Vec<usize>)> {
        match self {
            Self::Plain | Self::Buffer => vec![(name.into(), shape.into())],
            Self::Each { pattern, experts } => {
                let own = [&[shape[0] / experts], &shape[1..]].concat();
                (0..*experts).map(|expert| (pattern.replace('#', &expert.to_string()), own.clone())).collect()
            }
            Self::Stacked(Stacked { name, experts, part, inputs_first }) => {
                let outputs = shape[0] / experts * if *part == Part::All { 1 } else { 2 };
                let mut own = [&[*experts, outputs], &shape[1..]].concat();
                if *inputs_first {
                    own[1..].reverse();
                }
                vec![(name.clone(), own)]
            }
        }
    }
}

impl Stacked {
    /// The parameter of this shape, from the stored tensor.
    pub fn take(&self, stored: &Tensor, shape: &[usize]) -> Result<Tensor> {
        let whole = if self.inputs_first { stored.t()? } else { stored.clone() };
        let outputs = shape[0] / self.experts;
        let own = match self.part {
            Part::All => whole,
            Part::Half(half) => whole.narrow(1, half * outputs, outputs)?,
            Part::EverySecond(first) => whole.reshape((self.experts, outputs, 2, ()))?.narrow(2, first, 1)?,
        };
        Ok(own.force_contiguous()?.reshape(shape)?)
    }

    /// The stored tensor, from the parameters that share it, in order.
    pub fn join(&self, parts: &[Tensor]) -> Result<Tensor> {
        let by_output = |part: &Tensor| part.reshape((self.experts, part.dim(0)? / self.experts, ()));
        let parts = parts.iter().map(by_output).collect::<Result<Vec<_>, _>>()?;
        let whole = Tensor::cat(&parts, if let Part::EverySecond(_) = self.part { 2 } else { 1 })?;
        let whole = whole.reshape((self.experts, (), parts[0].dim(2)?))?;
        Ok(if self.inputs_first { whole.t()? } else { whole }.contiguous()?)
    }
}
