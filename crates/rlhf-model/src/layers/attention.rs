//! A causal self-attention layer, from `x [tokens, hidden]` to `[output rows, hidden]`: `output(attend(projection(x)) ×
//! sigmoid(gate))`. Most families have no gate.

use anyhow::Result;
use candle_core::Tensor;
use rlhf_kernels::{Activation, Qkv, concatenate};

use crate::layers::core_attention::{CoreAttention, CoreAttentionSaved};
use crate::layers::forward::{AttentionSavedBy, Forward};
use crate::layers::indexer::Indexer;
use crate::layers::layout::BackwardContext;
use crate::layers::linear::Linear;
use crate::layers::norm::Norm;
use crate::layers::projection::{Projection, into_array};

pub(crate) struct Attention {
    /// Projects to the queries, keys and values. With only two results, the keys before their norm are also the values.
    pub projection: Projection,
    /// Whether the query projection also gives an output gate. Each head's query is then followed by as many gate
    /// logits.
    pub is_gated: bool,
    /// If RoPE rotates adjacent pairs, as in GLM, this is the number of rotated elements in each head.
    pub interleaved_rotary_size: Option<usize>,
    /// The index of a RoPE with no rotation, which only scales each query by its position.
    pub query_temperature: Option<usize>,
    /// Normalises each value head.
    pub value_norm: Option<Norm>,
    /// Makes attention sparse.
    pub indexer: Option<Indexer>,
    pub attend: CoreAttention,
    pub output: Linear,
}

pub(crate) struct AttentionSaved<CoreSaved> {
    core: CoreSaved,
    /// `[tokens, query heads × size]`, as is the gate.
    attended: Tensor,
    gate: Option<Tensor>,
    /// The values before their norm, if they have one.
    value: Option<Tensor>,
}

impl Attention {
    /// Plain attention, with nothing between the projections and `attend`.
    pub fn new(projection: Projection, attend: CoreAttention, output: Linear) -> Self {
        Self {
            projection,
            is_gated: false,
            interleaved_rotary_size: None,
            query_temperature: None,
            value_norm: None,
            indexer: None,
            attend,
            output,
        }
    }

    /// Whether the projection's results may be column ranges of one matrix. Those cannot be reshaped into heads.
    pub fn accepts_views(&self) -> bool {
        !self.is_gated && self.interleaved_rotary_size.is_none()
    }

    /// Takes `x` by value, to free it before attention runs.
    pub fn forward<F: Forward>(
        &self,
        pass: &mut F,
        x: Tensor,
    ) -> Result<(Tensor, AttentionSaved<AttentionSavedBy<F>>)> {
        let heads = self.attend.heads;
        let mut projection = self.projection.clone();
        let mut biases = [None, None, None];
        let goes_straight_to_attend =
            self.accepts_views() && self.query_temperature.is_none() && self.value_norm.is_none();
        if !projection.is_fused() && goes_straight_to_attend {
            // A decode step adds these biases in the kernel that writes the KV cache. A layer with a LoRA adapter keeps
            // its bias, which must be added before the adapter's product.
            for (bias, linear) in biases.iter_mut().zip(&mut projection.linears) {
                if linear.adapter.is_none() {
                    *bias = linear.bias.take().map(|bias| pass.runtime().tensor(bias));
                }
            }
        }
        let mut results = pass.project(&projection, &x)?;
        if results.len() == 2 {
            results.push(results[1].clone());
        }
        let [mut query, mut key, mut value] = into_array(results)?;
        let indexer = match &self.indexer {
            Some(indexer) => indexer.forward(pass, &x)?,
            None => None,
        };
        drop(x);

        let mut unnormed_value = None;
        if let Some(norm) = &self.value_norm {
            let unnormed = pass.contiguous(&value)?;
            value = pass.norm(Some(norm), &unnormed, None)?;
            unnormed_value = Some(unnormed);
        }
        let mut gate = None;
        if self.is_gated {
            let halves = query.reshape(((), heads.query, 2 * heads.size))?;
            query = pass.flatten(halves.narrow(2, 0, heads.size)?)?;
            gate = Some(pass.flatten(halves.narrow(2, heads.size, heads.size)?)?);
        }
        if let Some(rotated) = self.interleaved_rotary_size {
            query = pass.concatenate(&split_pairs(&query, heads.size, rotated)?)?.flatten_from(1)?;
            key = pass.concatenate(&split_pairs(&key, heads.size, rotated)?)?.flatten_from(1)?;
        }
        if let Some(rope) = self.query_temperature {
            query = pass.flatten(query.unsqueeze(1)?)?;
            pass.rotate(&query, rope)?;
        }
        let (attended, core) = pass.attend(&self.attend, Qkv { query, key, value }, biases, indexer)?;
        let gated = match &gate {
            Some(gate) => pass.activate(Activation::Sigmoid, gate, Some(&attended))?,
            None => attended.clone(),
        };
        let y = pass.linear(&self.output, &pass.select_output_rows(&gated)?)?;
        Ok((y, AttentionSaved { core, attended, gate, value: unnormed_value }))
    }

    /// Returns the gradient of the input. `x` recomputes the input, and is called as late as possible to save memory.
    pub fn backward(
        &self,
        back: BackwardContext,
        x: impl FnOnce() -> Result<Tensor>,
        saved: AttentionSaved<CoreAttentionSaved>,
        d_y: &Tensor,
    ) -> Result<Tensor> {
        let BackwardContext { rt, layout, .. } = back;
        let AttentionSaved { core, attended, gate, value } = saved;
        let gated = match &gate {
            Some(gate) => rt.kernels.activate(Activation::Sigmoid, gate, Some(&attended))?,
            None => attended.clone(),
        };
        let d_gated = self.output.backward(rt, back.grads, &layout.select_output_rows(rt, &gated)?, d_y, None)?;
        let d_gated = layout.select_backward(rt, d_gated, attended.dim(0)?)?;
        let Some(gate) = gate else {
            let d_results = self.attend_backward(back, &core, value, &d_gated)?;
            return self.projection.backward(rt, back.grads, &x()?, &d_results);
        };

        // The next kernel overwrites its input with a gradient. It gets a copy, since attention's backward pass reads
        // the original.
        let d_attended = rt.copy(&attended)?;
        rt.kernels.activate_backward(Activation::Sigmoid, &d_gated, &gate, Some(&d_attended))?;
        let d_gate = d_gated;
        let mut d_results = self.attend_backward(back, &core, value, &d_attended)?;
        let by_head = |d: &Tensor| d.reshape(((), self.attend.heads.query, self.attend.heads.size));
        d_results[0] = concatenate(&[by_head(&d_results[0])?, by_head(&d_gate)?])?.flatten_from(1)?;
        self.projection.backward(rt, back.grads, &x()?, &d_results)
    }

    /// Returns the gradients of the projection's results, without any gate. `value` is the values before their norm.
    fn attend_backward(
        &self,
        back: BackwardContext,
        core: &CoreAttentionSaved,
        value: Option<Tensor>,
        d_attended: &Tensor,
    ) -> Result<Vec<Tensor>> {
        let rt = back.rt;
        let mut d = self.attend.backward(back, core, d_attended)?;
        if let Some(rope) = self.query_temperature {
            rt.kernels.rotate(&d.query, &back.layout.rotations[rope], true)?;
        }
        if let Some(rotated) = self.interleaved_rotary_size {
            d.query = join_pairs(&d.query, self.attend.heads.size, rotated)?;
            d.key = join_pairs(&d.key, self.attend.heads.size, rotated)?;
        }
        if let Some((norm, value)) = self.value_norm.as_ref().zip(value) {
            norm.backward(rt, back.grads, &value, &d.value, None)?;
        }
        if self.projection.widths.len() == 2 {
            rt.kernels.add(&d.key, &d.value)?;
            return Ok(vec![d.query, d.key]);
        }
        Ok(vec![d.query, d.key, d.value])
    }

    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        let indexer = self.indexer.iter().flat_map(|indexer| &indexer.projection.linears);
        self.projection.linears.iter().chain([&self.output]).chain(indexer)
    }

    pub fn saved_width(&self) -> usize {
        let heads = self.attend.heads;
        let gate = usize::from(self.is_gated) * 2 * heads.query_width();
        // The index of a selected block takes as much memory as two bfloat16 activations.
        let selection = self.indexer.as_ref().map_or(0, |indexer| 2 * indexer.sparsity.blocks);
        2 * (heads.query_width() + heads.key_width()) + gate + selection
    }
}

/// Returns views of each head of `x [tokens, heads × size]`: the first elements of its rotated pairs, the second
/// elements, and the rest. The kernels rotate the halves that these form. Reordering queries and keys alike changes no
/// score.
fn split_pairs(x: &Tensor, size: usize, rotated: usize) -> Result<Vec<Tensor>> {
    let tokens = x.dim(0)?;
    let pairs = x.reshape((tokens, (), size / 2, 2))?.narrow(2, 0, rotated / 2)?;
    let mut parts = vec![pairs.narrow(3, 0, 1)?.squeeze(3)?, pairs.narrow(3, 1, 1)?.squeeze(3)?];
    if rotated < size {
        parts.push(x.reshape((tokens, (), size))?.narrow(2, rotated, size - rotated)?);
    }
    Ok(parts)
}

/// The inverse of [`split_pairs`].
fn join_pairs(x: &Tensor, size: usize, rotated: usize) -> Result<Tensor> {
    let by_head = x.reshape((x.dim(0)?, (), size))?;
    let halves = by_head.narrow(2, 0, rotated)?.reshape((x.dim(0)?, (), 2, rotated / 2))?;
    let mut parts = vec![halves.t()?.flatten_from(2)?];
    if rotated < size {
        parts.push(by_head.narrow(2, rotated, size - rotated)?);
    }
    Ok(concatenate(&parts)?.flatten_from(1)?)
}
