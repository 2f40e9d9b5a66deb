//! How a checkpoint stores a parameter. In memory, a layer's experts share one parameter for each matrix, `[experts ×
//! outputs, inputs]`, and one for each bias. Each family stores those in its own way.

use anyhow::Result;
use candle_core::Tensor;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum StoredForm {
    /// One tensor, with the parameter's name and shape.
    Plain,
    /// One tensor that is not learned, and is always stored in float32.
    Buffer,
    /// One tensor for each expert. The expert's index replaces `#` in the pattern.
    PerExpert {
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
    pub part: StackedPart,
    /// Whether the last two axes are swapped.
    pub inputs_first: bool,
}

/// Which outputs of a stored tensor belong to a parameter. Some families fuse `gate` and `up` into one tensor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum StackedPart {
    All,
    /// The first half (0) or the second (1).
    Half(usize),
    /// The even outputs (0) or the odd ones (1).
    EverySecond(usize),
}

impl StoredForm {
    /// Returns the names and shapes of the stored tensors for a parameter with this name and shape. Their elements,
    /// concatenated, are the parameter's, except that a stacked tensor must be [rearranged](Stacked::take) first.
    pub fn tensors(&self, name: &str, shape: &[usize]) -> Vec<(String, Vec<usize>)> {
        match self {
            Self::Plain | Self::Buffer => vec![(name.into(), shape.into())],
            Self::PerExpert { pattern, experts } => {
                let expert_shape = [&[shape[0] / experts], &shape[1..]].concat();
                (0..*experts).map(|expert| (pattern.replace('#', &expert.to_string()), expert_shape.clone())).collect()
            }
            Self::Stacked(Stacked { name, experts, part, inputs_first }) => {
                let outputs = shape[0] / experts * if *part == StackedPart::All { 1 } else { 2 };
                let mut stored_shape = [&[*experts, outputs], &shape[1..]].concat();
                if *inputs_first {
                    stored_shape[1..].reverse();
                }
                vec![(name.clone(), stored_shape)]
            }
        }
    }
}

impl Stacked {
    /// Extracts the parameter, which has this shape, from the stored tensor.
    pub fn take(&self, stored: &Tensor, shape: &[usize]) -> Result<Tensor> {
        let whole = if self.inputs_first { stored.t()? } else { stored.clone() };
        let outputs = shape[0] / self.experts;
        let parameter = match self.part {
            StackedPart::All => whole,
            StackedPart::Half(half) => whole.narrow(1, half * outputs, outputs)?,
            StackedPart::EverySecond(first) => whole.reshape((self.experts, outputs, 2, ()))?.narrow(2, first, 1)?,
        };
        Ok(parameter.force_contiguous()?.reshape(shape)?)
    }

    /// Builds the stored tensor from the parameters that share it, in order.
    pub fn join(&self, parts: &[Tensor]) -> Result<Tensor> {
        let by_output = |part: &Tensor| part.reshape((self.experts, part.dim(0)? / self.experts, ()));
        let parts = parts.iter().map(by_output).collect::<Result<Vec<_>, _>>()?;
        let axis = if let StackedPart::EverySecond(_) = self.part { 2 } else { 1 };
        let whole = Tensor::cat(&parts, axis)?;
        let whole = whole.reshape((self.experts, (), parts[0].dim(2)?))?;
        Ok(if self.inputs_first { whole.t()? } else { whole }.contiguous()?)
    }
}
