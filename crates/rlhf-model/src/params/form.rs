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
    /// No tensor, since the parameter is a constant.
    Unstored,
    /// The rows, cut into this many tensors as `torch.chunk` cuts them, such as one for each expert. A chunk's index
    /// replaces `#` in the pattern.
    Chunks {
        pattern: String,
        count: usize,
    },
    /// A LoRA matrix of experts that were separate modules, as in transformers 4. Each expert has a tensor for each
    /// pattern, and their rows are concatenated.
    SeparateAdapters {
        patterns: Vec<String>,
        experts: usize,
        /// The numbers of zero columns before and after the stored ones. Separate adapters of a gate and an up
        /// projection make a block-diagonal `B`.
        padding: [usize; 2],
    },
    Stacked(Stacked),
}

/// One tensor for all experts.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Stacked {
    pub name: String,
    pub experts: usize,
    pub part: StackedPart,
    pub axes: StackedAxes,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum StackedAxes {
    /// `[experts, outputs, inputs]`, or `[experts, outputs]` for a bias.
    OutputsFirst,
    /// `[experts, inputs, outputs]`
    InputsFirst,
    /// `[outputs, inputs × experts]`, as peft stores LoRA's `B` matrix.
    ExpertsLast,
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
            Self::Unstored => Vec::new(),
            Self::Chunks { pattern, count } => {
                let rows = shape[0].div_ceil(*count);
                let chunk = |index: usize| {
                    let chunk_shape = [&[rows.min(shape[0] - index * rows)], &shape[1..]].concat();
                    (pattern.replace('#', &index.to_string()), chunk_shape)
                };
                (0..shape[0].div_ceil(rows)).map(chunk).collect()
            }
            Self::SeparateAdapters { patterns, experts, padding } => {
                let each = vec![shape[0] / experts / patterns.len(), shape[1] - padding[0] - padding[1]];
                let names =
                    |expert: usize| patterns.iter().map(move |pattern| pattern.replace('#', &expert.to_string()));
                (0..*experts).flat_map(names).map(|name| (name, each.clone())).collect()
            }
            Self::Stacked(Stacked { name, experts, part, axes }) => {
                let outputs = shape[0] / experts * if *part == StackedPart::All { 1 } else { 2 };
                let stored_shape = match axes {
                    StackedAxes::OutputsFirst => [&[*experts, outputs], &shape[1..]].concat(),
                    StackedAxes::InputsFirst => vec![*experts, shape[1], outputs],
                    StackedAxes::ExpertsLast => vec![outputs, shape[1] * experts],
                };
                vec![(name.clone(), stored_shape)]
            }
        }
    }
}

impl Stacked {
    /// Extracts the parameter, which has this shape, from the stored tensor.
    pub fn take(&self, stored: &Tensor, shape: &[usize]) -> Result<Tensor> {
        let whole = match self.axes {
            StackedAxes::OutputsFirst => stored.clone(),
            StackedAxes::InputsFirst => stored.t()?,
            StackedAxes::ExpertsLast => stored.reshape((stored.dim(0)?, (), self.experts))?.permute((2, 0, 1))?,
        };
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
        let stored = match self.axes {
            StackedAxes::OutputsFirst => whole,
            StackedAxes::InputsFirst => whole.t()?,
            StackedAxes::ExpertsLast => whole.permute((1, 2, 0))?,
        };
        Ok(stored.contiguous()?)
    }
}
