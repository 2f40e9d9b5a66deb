//! Causal self-attention, from `x [tokens, hidden]` to `[wanted, hidden]`: `output(attend(project(x)) × gate)`.

use anyhow::Result;
use candle_core::Tensor;
use rlhf_kernels::{Activation, Qkv, concatenate};

use crate::layers::attend::{Attend, AttendSaved};
use crate::layers::forward::Forward;
use crate::layers::layout::Backward;
use crate::layers::linear::Linear;
use crate::layers::projection::Projection;

pub(crate) struct Attention {
    /// To queries, keys and values.
    pub projection: Projection,
    /// Whether each query head is followed by as many logits, whose sigmoids multiply its result.
    pub is_gated: bool,
    pub attend: Attend,
    pub output: Linear,
}

pub(crate) struct AttentionSaved<Attended> {
    inner: Attended,
    /// Each `[tokens, query heads × size]`.
    attended: Tensor,
    gate: Option<Tensor>,
}

impl Attention {
    /// It takes `x`, to free that before attending.
    pub fn forward<F: Forward>(&self, pass: &mut F, x: Tensor) -> Result<(Tensor, AttentionSaved<F::Attended>)> {
        let mut projection = self.projection.clone();
        let mut biases = [None, None, None];
        let heads = self.attend.heads;
        if !projection.is_fused() && !self.is_gated {
            // Decoding adds a bias as it fills the cache, unless an adapter's product must come after that.
            for (bias, linear) in biases.iter_mut().zip(&mut projection.linears) {
                *bias = linear.bias.take_if(|_| linear.adapter.is_none()).map(|bias| pass.runtime().tensor(bias));
            }
        }
        let mut parts = pass.project(&projection, &x)?;
        let mut gate = None;
        drop(x);
        if self.is_gated {
            let halves = parts[0].reshape(((), heads.query, 2 * heads.size))?;
            parts[0] = pass.flatten(halves.narrow(2, 0, heads.size)?)?;
            gate = Some(pass.flatten(halves.narrow(2, heads.size, heads.size)?)?);
        }
        let qkv = Qkv { query: parts.remove(0), key: parts.remove(0), value: parts.remove(0) };
        let (attended, inner) = pass.attend(&self.attend, qkv, biases)?;
        let gated = gate
            .as_ref()
            .map_or(Ok(attended.clone()), |gate| pass.activate(Activation::Sigmoid, gate, Some(&attended)))?;
        Ok((pass.linear(&self.output, &pass.select(&gated)?)?, AttentionSaved { inner, attended, gate }))
    }

    /// From the gradient of the output to that of `x`, which is computed again once it is needed.
    pub fn backward(
        &self,
        back @ Backward { rt, sums, layout }: Backward,
        x: impl FnOnce() -> Result<Tensor>,
        AttentionSaved { inner, attended, gate }: AttentionSaved<AttendSaved>,
        d_y: &Tensor,
    ) -> Result<Tensor> {
        let gated = gate
            .as_ref()
            .map_or(Ok(attended.clone()), |gate| rt.kernels.activate(Activation::Sigmoid, gate, Some(&attended)))?;
        let d_gated = self.output.backward(rt, sums, &layout.select(rt, &gated)?, d_y, None)?;
        let d_gated = layout.select_backward(rt, d_gated, attended.dim(0)?)?;
        let Some(gate) = gate else {
            let Qkv { query, key, value } = self.attend.backward(back, &inner, &d_gated)?;
            return self.projection.backward(rt, sums, &x()?, &[query, key, value]);
        };
        // A copy, since attention's own backward pass reads its result.
        let d_attended = rt.kernels.convert(&attended, attended.dtype())?;
        rt.kernels.activate_backward(Activation::Sigmoid, &d_gated, &gate, Some(&d_attended))?;
        let Qkv { query, key, value } = self.attend.backward(back, &inner, &d_attended)?;
        let by_head = |d: &Tensor| d.reshape(((), self.attend.heads.query, self.attend.heads.size));
        let halves = concatenate(&[by_head(&query)?, by_head(&d_gated)?])?.flatten_from(1)?;
        self.projection.backward(rt, sums, &x()?, &[halves, key, value])
    }

    pub fn saved_width(&self) -> usize {
        let heads = self.attend.heads;
        2 * (heads.query_width() + heads.key_width()) + usize::from(self.is_gated) * 2 * heads.query_width()
    }
}
