//! A layer with its norms and its residual connection: `result = input + after(layer(before(input)))`.
//!
//! With tensor parallelism, the layer's output and the gradient of its input are all-reduced.

use anyhow::{Context, Result};
use candle_core::Tensor;

use crate::layers::forward::{Forward, PackedSaved, SavedTypes};
use crate::layers::hyper_connection::{HyperConnection, HyperConnectionSaved};
use crate::layers::layer::{Layer, LayerContext, LayerSaved};
use crate::layers::layout::BackwardContext;
use crate::layers::linear::Linear;
use crate::layers::norm::Norm;
use crate::layers::runtime::Runtime;

pub(crate) struct Sublayer {
    pub before: Option<Norm>,
    /// With several residual streams, this makes the layer's input from them, and weights its output for each.
    pub hyper_connection: Option<HyperConnection>,
    pub layer: Layer,
    pub after: PostOp,
}

/// What is applied to a layer's output before it is added to the residual stream.
pub(crate) enum PostOp {
    Scale(f32),
    Norm(Norm),
}

/// The residual stream, `x + addend`. The next norm does that addition in place, which saves a kernel launch.
pub(crate) struct Residual {
    x: Tensor,
    addend: Option<Tensor>,
}

impl From<Tensor> for Residual {
    fn from(x: Tensor) -> Self {
        Self { x, addend: None }
    }
}

impl Residual {
    /// Returns the sum, and its norm. Without a `norm`, both are the sum.
    pub fn normalize(self, pass: &mut impl Forward, norm: Option<&Norm>) -> Result<[Tensor; 2]> {
        let normed = pass.norm(norm, &self.x, self.addend.as_ref())?;
        Ok([self.x, normed])
    }

    pub fn sum(self, pass: &mut impl Forward) -> Result<Tensor> {
        let [sum, _] = self.normalize(pass, None)?;
        Ok(sum)
    }
}

/// The activations that the backward pass needs. The norms are cheap, so their outputs are recomputed.
pub(crate) struct SublayerSaved<S: SavedTypes> {
    pub input: Tensor,
    hyper_connection: Option<HyperConnectionSaved>,
    layer: LayerSaved<S>,
    /// The layer's output, if a norm or a hyper-connection follows it.
    output: Option<Tensor>,
}

impl Sublayer {
    /// A layer with an optional norm before it, and nothing else.
    pub fn new(before: Option<Norm>, layer: Layer) -> Self {
        Self { before, hyper_connection: None, layer, after: PostOp::Scale(1.0) }
    }

    /// Whether the backward pass needs the layer's output.
    pub fn saves_output(&self) -> bool {
        matches!(self.after, PostOp::Norm(_)) || self.hyper_connection.is_some()
    }

    /// Returns `after(layer(before(input)))`, unless that is not needed.
    pub fn forward<F: Forward>(
        &self,
        pass: &mut F,
        input: Residual,
        context: LayerContext,
    ) -> Result<(Option<Tensor>, SublayerSaved<F::Saved>)> {
        let [input, mut x] = input.normalize(pass, self.before.as_ref())?;
        let mut hyper_connection = None;
        if let Some(connection) = &self.hyper_connection {
            let (mixed, saved) = connection.read(pass, &x)?;
            x = mixed;
            hyper_connection = Some(saved);
        }
        let needs_output = context.needs_output || self.saves_output();
        let (y, layer) = self.layer.forward(pass, x, LayerContext { needs_output, ..context })?;
        if let Some(y) = &y
            && self.layer.is_tensor_parallel()
        {
            pass.all_reduce(y)?;
        }
        let result = match (y.as_ref().filter(|_| context.needs_output), &self.after) {
            (None, _) => None,
            (Some(y), PostOp::Scale(factor)) => Some(pass.scale(y, *factor)?),
            (Some(y), PostOp::Norm(norm)) => Some(pass.norm(Some(norm), y, None)?),
        };
        Ok((result, SublayerSaved { input, hyper_connection, layer, output: y.filter(|_| self.saves_output()) }))
    }

    /// Adds the result of [`forward`](Self::forward) to the residual stream.
    pub fn add_residual<F: Forward>(
        &self,
        pass: &mut F,
        y: Tensor,
        saved: &SublayerSaved<F::Saved>,
    ) -> Result<Residual> {
        let of_output_rows =
            |x: &Tensor| if self.layer.is_mixer() { pass.select_output_rows(x) } else { Ok(x.clone()) };
        let input = of_output_rows(&saved.input)?;
        let Some(connection) = &saved.hyper_connection else { return Ok(Residual { x: y, addend: Some(input) }) };
        let weights = of_output_rows(&connection.write_weights)?;
        Ok(pass.broadcast_streams(&y, &weights, Some(&input))?.into())
    }

    /// Returns the gradient of the input, from `d`, the gradient of the residual stream after the sublayer.
    pub fn backward_with_residual(
        &self,
        back: BackwardContext,
        saved: SublayerSaved<PackedSaved>,
        d: &Tensor,
    ) -> Result<Tensor> {
        let d_residual = self.to_input_rows(back, d.clone(), saved.input.dim(0)?)?;
        self.backward(back, saved, d, Some(d_residual))
    }

    /// Returns the gradient of the input through the layer, plus `d_residual`. It leaves `d` unchanged.
    pub fn backward(
        &self,
        back: BackwardContext,
        saved: SublayerSaved<PackedSaved>,
        d: &Tensor,
        d_residual: Option<Tensor>,
    ) -> Result<Tensor> {
        let rt = back.rt;
        let SublayerSaved { input, hyper_connection, layer, output } = saved;
        let output = || output.as_ref().context("a layer's output was not saved");
        let d_normed = if let Some((connection, saved)) = self.hyper_connection.as_ref().zip(hyper_connection) {
            let mut weights = saved.write_weights.clone();
            if self.layer.is_mixer() {
                weights = back.layout.select_output_rows(rt, &weights)?;
            }
            let d_y = rt.sum_streams(d, &weights)?;
            let d_weights = self.to_input_rows(back, rt.kernels.dot_streams(d, output()?)?, input.dim(0)?)?;
            let normed = self.normed(rt, &input)?;
            let d_mixed = self.layer_backward(back, &|| connection.mix_again(rt, &normed, &saved), layer, &d_y)?;
            connection.backward(back, &normed, saved, &d_mixed, &d_weights)?
        } else {
            let d_y = match &self.after {
                PostOp::Scale(factor) => rt.scale(d, *factor)?,
                PostOp::Norm(norm) => {
                    let d_y = rt.copy(d)?;
                    norm.backward(rt, back.grads, output()?, &d_y, None)?;
                    d_y
                }
            };
            self.layer_backward(back, &|| self.normed(rt, &input), layer, &d_y)?
        };
        match (&self.before, d_residual) {
            (Some(norm), d_residual) => norm.backward(rt, back.grads, &input, &d_normed, d_residual.as_ref())?,
            (None, Some(d_residual)) => rt.kernels.add(&d_normed, &d_residual)?,
            (None, None) => {}
        }
        Ok(d_normed)
    }

    fn layer_backward(
        &self,
        back: BackwardContext,
        x: &dyn Fn() -> Result<Tensor>,
        saved: LayerSaved<PackedSaved>,
        d_y: &Tensor,
    ) -> Result<Tensor> {
        let d_x = self.layer.backward(back, x, saved, d_y)?;
        if self.layer.is_tensor_parallel() {
            back.rt.all_reduce(&d_x)?;
        }
        Ok(d_x)
    }

    /// Recomputes the norm before the layer.
    fn normed(&self, rt: Runtime, input: &Tensor) -> Result<Tensor> {
        match &self.before {
            Some(norm) => norm.forward(rt, input, None),
            None => Ok(input.clone()),
        }
    }

    /// Expands a gradient with the rows of the layer's output to the `rows` of its input.
    fn to_input_rows(&self, back: BackwardContext, d: Tensor, rows: usize) -> Result<Tensor> {
        if self.layer.is_mixer() { back.layout.select_backward(back.rt, d, rows) } else { Ok(d) }
    }

    /// Returns this sublayer, followed by any that are nested in it.
    pub fn with_branches(&self) -> impl Iterator<Item = &Self> {
        let branches = if let Layer::Parallel(branches) = &self.layer { &branches[..] } else { &[] };
        [self].into_iter().chain(branches)
    }

    /// Returns the norms before and after the layer, and not those inside it.
    pub fn norms(&self) -> impl Iterator<Item = &Norm> {
        let after = if let PostOp::Norm(norm) = &self.after { Some(norm) } else { None };
        self.before.iter().chain(after)
    }

    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        self.hyper_connection.iter().flat_map(HyperConnection::linears).chain(self.layer.linears())
    }

    /// Estimates the number of activations that are saved for each token.
    pub fn saved_width(&self, hidden: usize) -> usize {
        let residual = self.hyper_connection.as_ref().map_or(hidden, |connection| connection.saved_width(hidden));
        residual + self.layer.saved_width(hidden) + usize::from(self.saves_output()) * hidden
    }
}
