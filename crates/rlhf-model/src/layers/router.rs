//! An MoE router, which maps `x [tokens, hidden]` to each token's experts and routing weights.

use anyhow::Result;
use candle_core::Tensor;
use rlhf_kernels::{Routes, Routing};

use crate::layers::balance::add_balance_loss;
use crate::layers::forward::Forward;
use crate::layers::layout::BackwardContext;
use crate::layers::linear::Linear;
use crate::layers::norm::Norm;
use crate::layers::runtime::Runtime;
use crate::params::ParamId;

pub(crate) struct Router {
    pub linear: Linear,
    /// The routing rule, without its bias and its scales.
    pub routing: Routing,
    /// `[experts]`: the bias for selecting experts, which has no gradient.
    pub bias: Option<ParamId>,
    /// `[experts]`: a learned factor for each expert's routing weights.
    pub expert_scales: Option<ParamId>,
    /// Normalises the router's input, which is then divided by `√hidden`.
    pub norm: Option<Norm>,
    pub experts: usize,
    /// The index among the model's routers. A shared expert's gate selects nothing, and has no index.
    pub index: Option<usize>,
}

pub(super) struct RouterSaved {
    /// float32 `[tokens, experts]`
    pub logits: Tensor,
    pub routes: Routes,
}

impl Router {
    pub fn new(linear: Linear, routing: Routing, experts: usize, index: Option<usize>) -> Self {
        Self { linear, routing, bias: None, expert_scales: None, norm: None, experts, index }
    }

    /// Returns the routing rule with the current bias and scales.
    pub fn routing(&self, rt: Runtime) -> Routing {
        let bias = self.bias.map(|bias| rt.tensor(bias));
        let expert_scales = self.expert_scales.map(|scales| rt.tensor(scales));
        Routing { bias, expert_scales, ..self.routing.clone() }
    }

    pub(super) fn forward(&self, pass: &mut impl Forward, x: &Tensor) -> Result<RouterSaved> {
        let mut x = x.clone();
        if let Some(norm) = &self.norm {
            let normed = pass.norm(Some(norm), &x, None)?;
            x = pass.scale(&normed, normed_scale(&x)?)?;
        }
        let logits = pass.linear_in_float32(&self.linear, &x)?;
        let routes = pass.route(self, &logits)?;
        Ok(RouterSaved { logits, routes })
    }

    /// Adds the gradient of `x` to `d_x` and returns that. `d_weights` is the gradient of the routing weights.
    pub(super) fn backward(
        &self,
        back: BackwardContext,
        x: &Tensor,
        saved: &RouterSaved,
        d_weights: &Tensor,
        d_x: Tensor,
    ) -> Result<Tensor> {
        let BackwardContext { rt, grads, .. } = back;
        let RouterSaved { logits, routes } = saved;
        let d_weights = match self.expert_scales {
            Some(scales) => self.scales_backward(back, scales, saved, d_weights)?,
            None => d_weights.clone(),
        };
        let d_logits = rt.kernels.route_backward(&d_weights, logits, &self.routing, &routes.experts)?;
        if let Some(index) = self.index {
            add_balance_loss(back, index, self.routing.scoring, logits, routes, &d_logits)?;
        }
        let Some(norm) = &self.norm else { return self.linear.backward(rt, grads, x, &d_logits, Some(d_x)) };
        let input = rt.scale(&norm.forward(rt, x, None)?, normed_scale(x)?)?;
        let d_normed = rt.scale(&self.linear.backward(rt, grads, &input, &d_logits, None)?, normed_scale(x)?)?;
        norm.backward(rt, grads, x, &d_normed, Some(&d_x))?;
        Ok(d_normed)
    }

    /// Adds to the gradient of the experts' scales, and returns that of the routing weights before they are scaled.
    fn scales_backward(
        &self,
        back: BackwardContext,
        scales: ParamId,
        saved: &RouterSaved,
        d_weights: &Tensor,
    ) -> Result<Tensor> {
        let rt = back.rt;
        let experts = saved.routes.experts.flatten_all()?;
        if let Some(d_scales) = back.grads.get(scales) {
            let unscaled = rt.kernels.route(&saved.logits, &self.routing, Some(&saved.routes.experts))?.weights;
            let terms = (d_weights * unscaled)?.reshape(((), 1))?;
            let rows = experts.to_vec1::<u32>()?.into_iter().collect();
            rt.kernels.scatter_add(&d_scales.unsqueeze(1)?, &rows, &terms)?;
        }
        Ok((d_weights * rt.tensor(scales).index_select(&experts, 0)?.reshape(d_weights.shape())?)?)
    }
}

fn normed_scale(x: &Tensor) -> Result<f32> {
    Ok((x.dim(1)? as f32).powf(-0.5))
}
