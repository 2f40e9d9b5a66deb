//! An MoE router, which maps `x [tokens, hidden]` to each token's experts and routing weights.

use anyhow::Result;
use candle_core::Tensor;
use rlhf_kernels::{Routes, Routing};

use crate::layers::balance::add_balance_loss;
use crate::layers::layout::BackwardContext;
use crate::layers::linear::Linear;
use crate::layers::runtime::Runtime;
use crate::params::ParamId;

pub(crate) struct Router {
    pub linear: Linear,
    /// The routing rule, without its bias.
    pub routing: Routing,
    /// `[experts]`: the bias for selecting experts, which has no gradient.
    pub bias: Option<ParamId>,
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
    /// Returns the routing rule with the current bias.
    pub fn routing(&self, rt: Runtime) -> Routing {
        Routing { bias: self.bias.map(|bias| rt.tensor(bias)), ..self.routing.clone() }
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
        let RouterSaved { logits, routes } = saved;
        let d_logits = back.rt.kernels.route_backward(d_weights, logits, &self.routing, &routes.experts)?;
        if let Some(index) = self.index {
            add_balance_loss(back, index, self.routing.scoring, logits, routes, &d_logits)?;
        }
        self.linear.backward(back.rt, back.grads, x, &d_logits, Some(d_x))
    }
}
