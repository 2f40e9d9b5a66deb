//! One transformer block, forward and backward:
//!
//! ```text
//! middle = input  + output(attention(rotate(project(norm(input)))))
//! result = middle + down(activation(gate(norm(middle))) × up(norm(middle)))
//! ```

use anyhow::Result;
use candle_core::Tensor;
use rlhf_kernels::{Indices, Qkv, Rotation};

use crate::layers::linear::{Linear, Normalizer};
use crate::model::Model;
use crate::params::Id;
use crate::params::gradients::Gradients;
use crate::pass::slice::{Attention, Slice};

#[derive(Clone)]
pub(crate) struct Block {
    pub attention_norm: Normalizer,
    pub projection: Projection,
    /// For each query head and each key head.
    pub head_norms: Option<[Normalizer; 2]>,
    pub output: Linear,
    pub mlp_norm: Normalizer,
    pub gate: Linear,
    pub up: Option<Linear>,
    pub down: Linear,
}

/// To queries, keys and values.
#[derive(Clone)]
pub(crate) enum Projection {
    Separate([Linear; 3]),
    Fused(Linear),
}

impl Projection {
    pub fn linears(&self) -> &[Linear] {
        match self {
            Self::Separate(linears) => linears,
            Self::Fused(linear) => std::slice::from_ref(linear),
        }
    }
}

/// How a block's tokens are arranged.
#[derive(Clone, Copy)]
pub(crate) struct Layout<'a> {
    pub slice: &'a Slice,
    pub rotation: Option<&'a Rotation>,
    /// In the last block, the rows whose outputs are wanted. The others are needed only as keys and values.
    pub wanted: Option<&'a Indices>,
}

/// What the backward pass needs. Norms and activations are cheap, and are computed again instead.
pub(crate) struct Saved {
    pub input: Tensor,
    pub projected: Projected,
    attended: Attention,
    pub mlp: Mlp,
}

pub(crate) struct Projected {
    pub qkv: Qkv,
    /// The queries and keys before their head norms.
    raw: Option<[Tensor; 2]>,
}

pub(crate) struct Mlp {
    middle: Tensor,
    gate: Tensor,
    up: Option<Tensor>,
}

impl Block {
    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        self.projection.linears().iter().chain([&self.output, &self.gate]).chain(&self.up).chain([&self.down])
    }

    /// The weights of layers with one input, which decoding can multiply as one matrix. It adds only attention's biases
    /// afterwards.
    pub fn joinable(&self) -> impl Iterator<Item = Vec<Id>> {
        let mlp = [&self.gate].into_iter().chain(&self.up).filter(|linear| linear.bias.is_none()).collect();
        let is_plain = |linear: &&Linear| linear.adapter.is_none() && !linear.inputs_first;
        let groups: [Vec<&Linear>; 2] = [self.projection.linears().iter().collect(), mlp];
        let joinable = groups.into_iter().filter(move |group| group.len() > 1 && group.iter().all(is_plain));
        joinable.map(|group| group.iter().map(|linear| linear.weight).collect())
    }

    /// All of the forward pass but its last product, [`contract`](Self::contract), which recomputation can skip.
    pub fn forward(&self, model: &Model, input: Tensor, layout: Layout) -> Result<Saved> {
        let projected = self.project(model, &input, layout.rotation)?;
        let attended = layout.slice.attend(model, &projected.qkv)?;
        let mlp = self.expand(model, &select(model, &input, layout)?, &select(model, &attended.output, layout)?)?;
        Ok(Saved { input, projected, attended, mlp })
    }

    pub fn project(&self, model: &Model, input: &Tensor, rotation: Option<&Rotation>) -> Result<Projected> {
        let x = self.attention_norm.forward(model, input)?;
        let [mut query, mut key, value] = match &self.projection {
            Projection::Separate([query, key, value]) => {
                [query.forward(model, &x)?, key.forward(model, &x)?, value.forward(model, &x)?]
            }
            Projection::Fused(linear) => {
                let thirds = linear.forward(model, &x)?.chunk(3, 1)?;
                [thirds[0].contiguous()?, thirds[1].contiguous()?, thirds[2].contiguous()?]
            }
        };
        let mut raw = None;
        if let Some([query_norm, key_norm]) = &self.head_norms {
            raw = Some([query.clone(), key.clone()]);
            (query, key) = (query_norm.forward(model, &query)?, key_norm.forward(model, &key)?);
        }
        if let Some(rotation) = rotation {
            model.kernels().rotate(&query, rotation, false)?;
            model.kernels().rotate(&key, rotation, false)?;
        }
        Ok(Projected { qkv: Qkv { query, key, value }, raw })
    }

    pub fn expand(&self, model: &Model, input: &Tensor, attended: &Tensor) -> Result<Mlp> {
        let middle = self.output.forward(model, attended)?;
        let x = self.mlp_norm.add_and_forward(model, &middle, Some(input))?;
        let up = self.up.as_ref().map(|up| up.forward(model, &x)).transpose()?;
        Ok(Mlp { middle, gate: self.gate.forward(model, &x)?, up })
    }

    pub fn contract(&self, model: &Model, mlp: &Mlp) -> Result<Tensor> {
        let result = self.down.forward(model, &activate(model, mlp)?)?;
        model.kernels().add(&result, &mlp.middle)?;
        Ok(result)
    }

    /// From the gradient of the block's result to that of its input.
    pub fn backward(
        &self,
        model: &Model,
        sums: &Gradients,
        saved: Saved,
        d_result: &Tensor,
        layout: Layout,
    ) -> Result<Tensor> {
        let Saved { input, projected, attended, mlp } = saved;
        let d_middle = self.mlp_backward(model, sums, mlp, d_result)?;

        let d_attended =
            self.output.backward(model, sums, &select(model, &attended.output, layout)?, &d_middle, None)?;
        let d_attended = unselect(model, d_attended, input.dim(0)?, layout)?;
        let d_qkv = layout.slice.attend_backward(model, &attended, &d_attended)?;
        let d_input = self.project_backward(model, sums, &input, &projected, d_qkv, layout.rotation)?;
        let d_residual = unselect(model, d_middle, input.dim(0)?, layout)?;
        self.attention_norm.backward(model, sums, &input, &d_input, Some(&d_residual))?;
        Ok(d_input)
    }

    fn mlp_backward(&self, model: &Model, sums: &Gradients, mlp: Mlp, d_result: &Tensor) -> Result<Tensor> {
        let d_gate = self.down.backward(model, sums, &activate(model, &mlp)?, d_result, None)?;
        model.kernels().activate_backward(model.config.activation, &d_gate, &mlp.gate, mlp.up.as_ref())?;
        let x = self.mlp_norm.forward(model, &mlp.middle)?;
        let mut d_x = self.gate.backward(model, sums, &x, &d_gate, None)?;
        if let (Some(up), Some(d_up)) = (&self.up, &mlp.up) {
            d_x = up.backward(model, sums, &x, d_up, Some(d_x))?;
        }
        self.mlp_norm.backward(model, sums, &mlp.middle, &d_x, Some(d_result))?;
        Ok(d_x)
    }

    /// As far back as the output of the norm.
    fn project_backward(
        &self,
        model: &Model,
        sums: &Gradients,
        input: &Tensor,
        projected: &Projected,
        d: Qkv,
        rotation: Option<&Rotation>,
    ) -> Result<Tensor> {
        if let Some(rotation) = rotation {
            model.kernels().rotate(&d.query, rotation, true)?;
            model.kernels().rotate(&d.key, rotation, true)?;
        }
        if let (Some([query_norm, key_norm]), Some([query, key])) = (&self.head_norms, &projected.raw) {
            query_norm.backward(model, sums, query, &d.query, None)?;
            key_norm.backward(model, sums, key, &d.key, None)?;
        }
        let x = self.attention_norm.forward(model, input)?;
        match &self.projection {
            Projection::Separate([query, key, value]) => {
                let d_x = query.backward(model, sums, &x, &d.query, None)?;
                let d_x = key.backward(model, sums, &x, &d.key, Some(d_x))?;
                value.backward(model, sums, &x, &d.value, Some(d_x))
            }
            Projection::Fused(linear) => {
                linear.backward(model, sums, &x, &Tensor::cat(&[d.query, d.key, d.value], 1)?, None)
            }
        }
    }
}

fn activate(model: &Model, mlp: &Mlp) -> Result<Tensor> {
    Ok(model.kernels().activate(model.config.activation, &mlp.gate, mlp.up.as_ref())?)
}

fn select(model: &Model, x: &Tensor, layout: Layout) -> Result<Tensor> {
    Ok(layout.wanted.map_or_else(|| Ok(x.clone()), |rows| model.kernels().gather(x, rows))?)
}

/// The backward pass of [`select`].
fn unselect(model: &Model, d: Tensor, tokens: usize, layout: Layout) -> Result<Tensor> {
    let Some(rows) = layout.wanted else { return Ok(d) };
    let spread = Tensor::zeros((tokens, d.dim(1)?), d.dtype(), d.device())?;
    model.kernels().scatter_add(&spread, rows, &d)?;
    Ok(spread)
}
