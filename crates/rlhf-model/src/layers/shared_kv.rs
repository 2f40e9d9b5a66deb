//! Attention to the keys and values of an earlier layer, from `x [tokens, hidden]` to `[output rows, hidden]`. The
//! layer projects only queries, and has no KV cache of its own.

use anyhow::Result;
use candle_core::Tensor;

use crate::layers::core_attention::{CoreAttention, CoreAttentionSaved};
use crate::layers::forward::{AttentionSavedBy, Forward};
use crate::layers::layout::BackwardContext;
use crate::layers::linear::Linear;
use crate::layers::norm::Norm;

pub(crate) struct SharedKvAttention {
    pub query: Linear,
    pub query_norm: Norm,
    /// It has the earlier layer's heads, RoPE and cache, and no norms.
    pub attend: CoreAttention,
    pub output: Linear,
}

pub(crate) struct SharedKvSaved<CoreSaved> {
    core: CoreSaved,
    /// The queries before their norm.
    query: Tensor,
    attended: Tensor,
}

impl SharedKvAttention {
    pub fn forward<F: Forward>(&self, pass: &mut F, x: Tensor) -> Result<(Tensor, SharedKvSaved<AttentionSavedBy<F>>)> {
        let query = pass.linear(&self.query, &x)?;
        drop(x);
        let normed = pass.norm(Some(&self.query_norm), &query, None)?;
        if let Some(rope) = self.attend.rope {
            pass.rotate(&normed, rope)?;
        }
        let (attended, core) = pass.attend_to_shared(&self.attend, normed)?;
        let y = pass.linear(&self.output, &pass.select_output_rows(&attended)?)?;
        Ok((y, SharedKvSaved { core, query, attended }))
    }

    /// Returns the gradient of the input, which `x` recomputes.
    pub fn backward(
        &self,
        back: BackwardContext,
        x: impl FnOnce() -> Result<Tensor>,
        saved: SharedKvSaved<CoreAttentionSaved>,
        d_y: &Tensor,
    ) -> Result<Tensor> {
        let BackwardContext { rt, grads, layout, .. } = back;
        let SharedKvSaved { core, query, attended } = saved;
        let d_attended = self.output.backward(rt, grads, &layout.select_output_rows(rt, &attended)?, d_y, None)?;
        let d_attended = layout.select_backward(rt, d_attended, attended.dim(0)?)?;
        let d_query = self.attend.backward_to_shared(back, &core, &d_attended)?;
        self.query_norm.backward(rt, grads, &query, &d_query, None)?;
        self.query.backward(rt, grads, &x()?, &d_query, None)
    }
}
