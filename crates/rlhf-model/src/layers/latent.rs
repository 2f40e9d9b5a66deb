//! DeepSeek's latent attention, from `x [tokens, hidden]` to `[wanted, hidden]`.
//!
//! Each head's keys and values would be products of one short *latent* vector. Instead, the keys' matrix multiplies the
//! query, and the values' matrix the result. So all heads attend to one key, `[rotated part, latent]`, which is also
//! the value and is all that the cache holds. A pass does the same, so that it rounds as decoding does.

use anyhow::Result;
use candle_core::Tensor;
use rlhf_kernels::{Groups, Qkv, Stack, Weight, concatenate};

use crate::layers::attend::{Attend, AttendSaved};
use crate::layers::forward::Forward;
use crate::layers::layout::Backward;
use crate::layers::linear::Linear;
use crate::layers::norm::Norm;
use crate::params::Id;

#[derive(Clone, Copy)]
pub(crate) struct LatentSizes {
    pub heads: usize,
    pub latent: usize,
    /// The two parts of a query head, which are both even; and a value head.
    pub plain: usize,
    pub rotated: usize,
    pub value: usize,
    /// Whether the rotated part has each of its pairs side by side.
    pub is_interleaved: bool,
}

pub(crate) struct LatentAttention {
    pub sizes: LatentSizes,
    /// To a lower rank, before the queries.
    pub narrowing: Option<(Linear, Norm)>,
    pub query: Linear,
    /// To the latent and the key's rotated part.
    pub compress: Linear,
    pub latent_norm: Norm,
    /// `[heads × (plain + value), latent]`
    pub expand: Id,
    pub attend: Attend,
    pub output: Linear,
}

pub(crate) struct LatentSaved<Attended> {
    inner: Attended,
    /// Each before its norm.
    narrowed: Option<Tensor>,
    latent: Tensor,
    /// `[heads × tokens, plain]` and `[heads × wanted, latent]`
    plain: Tensor,
    attended: Tensor,
    /// `[wanted, heads × value]`
    values: Tensor,
}

impl LatentSizes {
    /// The last columns of `x [tokens, n, _]`, as views of each pair's first and second members.
    fn rotated_parts(self, x: &Tensor) -> Result<Vec<Tensor>> {
        let (tokens, n, width) = x.dims3()?;
        let half = self.rotated / 2;
        if !self.is_interleaved {
            return Ok(vec![x.narrow(2, width - self.rotated, self.rotated)?]);
        }
        let pairs = x.reshape((tokens, n, width / 2, 2))?.narrow(2, width / 2 - half, half)?;
        (0..2).map(|member| Ok(pairs.narrow(3, member, 1)?.squeeze(3)?)).collect()
    }

    /// The first columns of `d [tokens, n, _]`, in the order that they came in.
    fn rotated_backward(self, d: &Tensor) -> Result<Tensor> {
        let halves = d.narrow(2, 0, self.rotated)?.reshape((d.dim(0)?, d.dim(1)?, 2, ()))?;
        Ok(if self.is_interleaved { halves.t()? } else { halves }.flatten_from(2)?)
    }

    /// `[heads × tokens, _]` as a view of `[tokens, heads, _]`.
    fn by_token(self, x: &Tensor) -> Result<Tensor> {
        Ok(x.reshape((self.heads, (), x.dim(1)?))?.transpose(0, 1)?)
    }

    /// Some columns of each head of `x [tokens, heads × _]`, as a view of `[heads, tokens, _]`.
    fn by_head(self, x: &Tensor, first: usize, count: usize) -> Result<Tensor> {
        Ok(x.reshape((x.dim(0)?, self.heads, ()))?.narrow(2, first, count)?.transpose(0, 1)?)
    }

    /// Of the keys and of the values, each `[_, latent]` for a head.
    fn stacks(self, matrix: impl Into<Weight>) -> [Stack; 2] {
        let whole = Stack::new(matrix, self.heads);
        [0..self.plain, self.plain..self.plain + self.value].map(|rows| Stack { rows, ..whole.clone() })
    }
}

impl LatentAttention {
    pub fn forward<F: Forward>(&self, pass: &mut F, x: Tensor) -> Result<(Tensor, LatentSaved<F::Attended>)> {
        let sizes = self.sizes;
        let tokens = x.dim(0)?;
        let [of_keys, of_values] = sizes.stacks(pass.runtime().weight(self.expand));
        let mut narrowed = None;
        let mut source = x.clone();
        if let Some((linear, norm)) = &self.narrowing {
            let raw = narrowed.insert(pass.linear(linear, &x)?);
            source = pass.norm(Some(norm), raw, None)?;
        }
        let query = pass.linear(&self.query, &source)?;
        let plain = pass.concatenate(&[sizes.by_head(&query, 0, sizes.plain)?])?.flatten_to(1)?;
        let mut parts = sizes.rotated_parts(&query.reshape((tokens, sizes.heads, ()))?)?;
        parts.push(sizes.by_token(&pass.matmul_groups(&plain, of_keys, None, None)?)?);
        let query = pass.concatenate(&parts)?.flatten_from(1)?;

        let compressed = pass.linear(&self.compress, &x)?.reshape((tokens, 1, ()))?;
        let latent = pass.flatten(compressed.narrow(2, 0, sizes.latent)?)?;
        let mut parts = sizes.rotated_parts(&compressed)?;
        parts.push(pass.norm(Some(&self.latent_norm), &latent, None)?.unsqueeze(1)?);
        let key = pass.concatenate(&parts)?.flatten_from(1)?;

        let (attended, inner) =
            pass.attend(&self.attend, Qkv { query, value: key.clone(), key }, [None, None, None])?;
        let attended = sizes.by_head(&pass.select(&attended)?, sizes.rotated, sizes.latent)?;
        let attended = pass.concatenate(&[attended])?.flatten_to(1)?;
        let values = sizes.by_token(&pass.matmul_groups(&attended, of_values.t(), None, None)?)?;
        let values = pass.flatten(values)?;
        Ok((pass.linear(&self.output, &values)?, LatentSaved { inner, narrowed, latent, plain, attended, values }))
    }

    /// From the gradient of the output to that of `x`, which is computed again once it is needed.
    pub fn backward(
        &self,
        back @ Backward { rt, sums, layout }: Backward,
        x: impl FnOnce() -> Result<Tensor>,
        LatentSaved { inner, narrowed, latent, plain, attended, values }: LatentSaved<AttendSaved>,
        d_y: &Tensor,
    ) -> Result<Tensor> {
        let sizes = self.sizes;
        let tokens = latent.dim(0)?;
        let [of_keys, of_values] = sizes.stacks(rt.weight(self.expand));
        let d_stacks = sums.get(self.expand).map(|it| sizes.stacks(it));
        let starts = |x: &Tensor| Groups::equal(sizes.heads, x.dims()[0]);
        let by_head =
            |x: &Tensor, first, count| anyhow::Ok(sizes.by_head(x, first, count)?.contiguous()?.flatten_to(1)?);

        let d_values = by_head(&self.output.backward(rt, sums, &values, d_y, None)?, 0, sizes.value)?;
        let d_attended = sizes.by_token(&rt.matmul_groups(None, &d_values, &of_values, &starts(&d_values))?)?;
        let d_attended = d_attended.contiguous()?.pad_with_zeros(2, sizes.rotated, 0)?.flatten_from(1)?;
        let d = self.attend.backward(back, &inner, &layout.select_backward(rt, d_attended, tokens)?)?;
        let d_absorbed = by_head(&d.query, sizes.rotated, sizes.latent)?;
        if let Some([d_keys, d_of_values]) = &d_stacks {
            rt.matmul_groups_backward(d_of_values, &d_values, &attended, &starts(&attended))?;
            rt.matmul_groups_backward(d_keys, &plain, &d_absorbed, &starts(&plain))?;
        }
        let d_plain = sizes.by_token(&rt.matmul_groups(None, &d_absorbed, &of_keys.t(), &starts(&plain))?)?;
        let d_rotated = sizes.rotated_backward(&d.query.reshape((tokens, sizes.heads, ()))?)?;
        let d_query = concatenate(&[d_plain, d_rotated])?.flatten_from(1)?;

        let d_latent = d.key.narrow(1, sizes.rotated, sizes.latent)?.force_contiguous()?;
        self.latent_norm.backward(rt, sums, &latent, &d_latent, None)?;
        let d_compressed = concatenate(&[d_latent.unsqueeze(1)?, sizes.rotated_backward(&d.key.unsqueeze(1)?)?])?;
        let x = x()?;
        let d_x = Some(self.compress.backward(rt, sums, &x, &d_compressed.flatten_from(1)?, None)?);
        let (Some((linear, norm)), Some(narrowed)) = (&self.narrowing, &narrowed) else {
            return self.query.backward(rt, sums, &x, &d_query, d_x);
        };
        let d_narrowed = self.query.backward(rt, sums, &norm.forward(rt, narrowed, None)?, &d_query, None)?;
        norm.backward(rt, sums, narrowed, &d_narrowed, None)?;
        linear.backward(rt, sums, &x, &d_narrowed, d_x)
    }

    pub fn saved_width(&self) -> usize {
        let LatentSizes { heads, latent, plain, rotated, value, .. } = self.sizes;
        heads * (3 * latent + 2 * rotated + plain + value) + 5 * latent
    }
}
