//! DeepSeek's multi-head latent attention (MLA), from `x [tokens, hidden]` to `[output rows, hidden]`.
//!
//! Each head's keys and values are projections of one short *latent* vector. This is the absorbed form: the key
//! projection is applied to the query, and the value projection to attention's result. All heads then attend to one
//! key, `[rotated part, latent]`, which is also the value and is all that the KV cache stores. Training uses the same
//! form, so that it rounds as decoding does.

use std::ops::Range;

use anyhow::Result;
use candle_core::Tensor;
use rlhf_kernels::{ExpertGroups, Qkv, concatenate};

use crate::layers::core_attention::{CoreAttention, CoreAttentionSaved};
use crate::layers::forward::{AttentionSavedBy, Forward};
use crate::layers::grouped_linear::{GroupedAdapter, GroupedLinear, GroupedMatrix};
use crate::layers::layout::BackwardContext;
use crate::layers::linear::{Adapter, Linear};
use crate::layers::norm::Norm;

#[derive(Clone, Copy)]
pub(crate) struct LatentSizes {
    pub heads: usize,
    /// The length of the latent vector: `kv_lora_rank`.
    pub latent: usize,
    /// The part of a query head that RoPE leaves alone: `qk_nope_head_dim`. It must be even.
    pub plain: usize,
    /// The part that RoPE rotates: `qk_rope_head_dim`. It must be even.
    pub rotated: usize,
    /// The size of a value head: `v_head_dim`.
    pub value: usize,
    /// Whether the two elements of each rotated pair are adjacent.
    pub is_interleaved: bool,
}

pub(crate) struct LatentAttention {
    pub sizes: LatentSizes,
    /// The low-rank projection and the norm before `query`, if the model has them.
    pub query_down: Option<(Linear, Norm)>,
    pub query: Linear,
    /// Projects to the latent vector and the key's rotated part.
    pub kv_down: Linear,
    pub latent_norm: Norm,
    /// Each head's key projection, transposed: from a query's plain part to the latent space.
    pub key_up: GroupedLinear,
    /// Each head's value projection. It shares a parameter with `key_up`.
    pub value_up: GroupedLinear,
    pub attend: CoreAttention,
    pub output: Linear,
}

pub(crate) struct LatentSaved<CoreSaved> {
    core: CoreSaved,
    /// The low-rank query before its norm.
    low_rank_query: Option<Tensor>,
    /// The latent vector before its norm.
    latent: Tensor,
    /// The queries' unrotated part, `[heads × tokens, plain]`.
    plain: Tensor,
    /// `[heads × output rows, latent]`
    attended: Tensor,
    /// `[output rows, heads × value]`
    values: Tensor,
}

impl LatentSizes {
    /// Divides `kv_b_proj`, of `[heads × (plain + value), latent]`, into [`key_up`](LatentAttention::key_up) and
    /// [`value_up`](LatentAttention::value_up).
    pub fn split_by_head(self, linear: &Linear) -> [GroupedLinear; 2] {
        let part = |rows: Range<usize>, rows_are_outputs: bool| {
            let by_head = |id| GroupedMatrix { id, groups: self.heads, rows: Some(rows.clone()), rows_are_outputs };
            let adapter = linear.adapter.map(|Adapter { a, b, scale }| {
                let shared = GroupedMatrix { rows_are_outputs, ..GroupedMatrix::new(a, 1) };
                let [first, second] = if rows_are_outputs { [shared, by_head(b)] } else { [by_head(b), shared] };
                GroupedAdapter { first, second, scale }
            });
            GroupedLinear { weight: by_head(linear.weight), bias: None, adapter }
        };
        [part(0..self.plain, false), part(self.plain..self.plain + self.value, true)]
    }

    /// Returns views of the rotated part, which is the last columns of `x [tokens, n, _]`. Concatenated, they have each
    /// pair's first element in the first half, as the RoPE kernel expects.
    fn rotated_parts(self, x: &Tensor) -> Result<Vec<Tensor>> {
        let (tokens, n, width) = x.dims3()?;
        let half = self.rotated / 2;
        if !self.is_interleaved {
            return Ok(vec![x.narrow(2, width - self.rotated, self.rotated)?]);
        }
        let pairs = x.reshape((tokens, n, width / 2, 2))?.narrow(2, width / 2 - half, half)?;
        (0..2).map(|member| Ok(pairs.narrow(3, member, 1)?.squeeze(3)?)).collect()
    }

    /// Returns the gradient of the rotated part, which is the first columns of `d [tokens, n, _]`, in its original
    /// order.
    fn rotated_backward(self, d: &Tensor) -> Result<Tensor> {
        let halves = d.narrow(2, 0, self.rotated)?.reshape((d.dim(0)?, d.dim(1)?, 2, ()))?;
        Ok(if self.is_interleaved { halves.t()? } else { halves }.flatten_from(2)?)
    }

    /// Returns a view of `x [heads × tokens, _]` as `[tokens, heads, _]`.
    fn by_token(self, x: &Tensor) -> Result<Tensor> {
        Ok(x.reshape((self.heads, (), x.dim(1)?))?.transpose(0, 1)?)
    }

    /// Returns `count` columns of each head of `x [tokens, heads × _]`, as a view of `[heads, tokens, count]`.
    fn by_head(self, x: &Tensor, first: usize, count: usize) -> Result<Tensor> {
        Ok(x.reshape((x.dim(0)?, self.heads, ()))?.narrow(2, first, count)?.transpose(0, 1)?)
    }
}

impl LatentAttention {
    pub fn forward<F: Forward>(&self, pass: &mut F, x: Tensor) -> Result<(Tensor, LatentSaved<AttentionSavedBy<F>>)> {
        let sizes = self.sizes;
        let tokens = x.dim(0)?;

        // Each head's query is `[rotated part, plain part × key projection]`.
        let mut low_rank_query = None;
        let mut query_input = x.clone();
        if let Some((linear, norm)) = &self.query_down {
            let low_rank = pass.linear(linear, &x)?;
            query_input = pass.norm(Some(norm), &low_rank, None)?;
            low_rank_query = Some(low_rank);
        }
        let query = pass.linear(&self.query, &query_input)?;
        let plain = pass.concatenate(&[sizes.by_head(&query, 0, sizes.plain)?])?.flatten_to(1)?;
        let mut parts = sizes.rotated_parts(&query.reshape((tokens, sizes.heads, ()))?)?;
        parts.push(sizes.by_token(&self.key_up.forward(pass, &plain)?)?);
        let query = pass.concatenate(&parts)?.flatten_from(1)?;

        // The one key, which is also the value, is `[rotated part, norm(latent)]`.
        let compressed = pass.linear(&self.kv_down, &x)?.reshape((tokens, 1, ()))?;
        let latent = pass.flatten(compressed.narrow(2, 0, sizes.latent)?)?;
        let mut parts = sizes.rotated_parts(&compressed)?;
        parts.push(pass.norm(Some(&self.latent_norm), &latent, None)?.unsqueeze(1)?);
        let key = pass.concatenate(&parts)?.flatten_from(1)?;

        // The latent part of each head's result goes through that head's value projection.
        let qkv = Qkv { query, value: key.clone(), key };
        let (attended, core) = pass.attend(&self.attend, qkv, [None, None, None], None)?;
        let attended = sizes.by_head(&pass.select_output_rows(&attended)?, sizes.rotated, sizes.latent)?;
        let attended = pass.concatenate(&[attended])?.flatten_to(1)?;
        let values = sizes.by_token(&self.value_up.forward(pass, &attended)?)?;
        let values = pass.flatten(values)?;
        let y = pass.linear(&self.output, &values)?;
        Ok((y, LatentSaved { core, low_rank_query, latent, plain, attended, values }))
    }

    /// Returns the gradient of the input. `x` recomputes the input, and is called as late as possible to save memory.
    pub fn backward(
        &self,
        back: BackwardContext,
        x: impl FnOnce() -> Result<Tensor>,
        saved: LatentSaved<CoreAttentionSaved>,
        d_y: &Tensor,
    ) -> Result<Tensor> {
        let BackwardContext { rt, layout, .. } = back;
        let grads = back.grads;
        let LatentSaved { core, low_rank_query, latent, plain, attended, values } = saved;
        let sizes = self.sizes;
        let tokens = latent.dim(0)?;
        let starts = |x: &Tensor| ExpertGroups::equal(sizes.heads, x.dims()[0]);
        let by_head =
            |x: &Tensor, first, count| anyhow::Ok(sizes.by_head(x, first, count)?.contiguous()?.flatten_to(1)?);

        // Back through the output layer, the value projections and attention.
        let d_values = by_head(&self.output.backward(rt, grads, &values, d_y, None)?, 0, sizes.value)?;
        let d_attended =
            sizes.by_token(&self.value_up.backward(back, &attended, &d_values, None, &starts(&attended))?)?;
        let d_attended = d_attended.contiguous()?.pad_with_zeros(2, sizes.rotated, 0)?.flatten_from(1)?;
        let d = self.attend.backward(back, &core, &layout.select_backward(rt, d_attended, tokens)?)?;

        // Back through the key projections, which were applied to the queries.
        let d_absorbed = by_head(&d.query, sizes.rotated, sizes.latent)?;
        let d_plain = sizes.by_token(&self.key_up.backward(back, &plain, &d_absorbed, None, &starts(&plain))?)?;
        let d_rotated = sizes.rotated_backward(&d.query.reshape((tokens, sizes.heads, ()))?)?;
        let d_query = concatenate(&[d_plain, d_rotated])?.flatten_from(1)?;

        // Back through the projections of the input.
        let d_latent = d.key.narrow(1, sizes.rotated, sizes.latent)?.force_contiguous()?;
        self.latent_norm.backward(rt, grads, &latent, &d_latent, None)?;
        let d_compressed = concatenate(&[d_latent.unsqueeze(1)?, sizes.rotated_backward(&d.key.unsqueeze(1)?)?])?;
        let x = x()?;
        let d_x = self.kv_down.backward(rt, grads, &x, &d_compressed.flatten_from(1)?, None)?;
        let (Some((linear, norm)), Some(low_rank)) = (&self.query_down, &low_rank_query) else {
            return self.query.backward(rt, grads, &x, &d_query, Some(d_x));
        };
        let d_low_rank = self.query.backward(rt, grads, &norm.forward(rt, low_rank, None)?, &d_query, None)?;
        norm.backward(rt, grads, low_rank, &d_low_rank, None)?;
        linear.backward(rt, grads, &x, &d_low_rank, Some(d_x))
    }

    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        self.query_down.iter().map(|(linear, _)| linear).chain([&self.query, &self.kv_down, &self.output])
    }

    pub fn saved_width(&self) -> usize {
        let LatentSizes { heads, latent, plain, rotated, value, .. } = self.sizes;
        heads * (3 * latent + 2 * rotated + plain + value) + 5 * latent
    }
}
