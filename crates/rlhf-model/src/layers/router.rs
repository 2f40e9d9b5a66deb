//! A router: from `x [tokens, hidden]` to each token's experts and their weights.

use anyhow::Result;
use candle_core::Tensor;
use rlhf_kernels::{Routes, Routing};

use crate::layers::balance::balance;
use crate::layers::layout::Backward;
use crate::layers::linear::Linear;
use crate::layers::runtime::Runtime;
use crate::params::Id;

pub(crate) struct Router {
    pub linear: Linear,
    /// Without its bias, which is `[experts]` and has no gradient.
    pub routing: Routing,
    pub bias: Option<Id>,
    pub experts: usize,
    /// Among the model's routers. A shared expert's gate chooses nothing, and is not one of them.
    pub index: Option<usize>,
}

impl Router {
    pub fn routing(&self, rt: Runtime) -> Routing {
        Routing { bias: self.bias.map(|bias| rt.tensor(bias)), ..self.routing.clone() }
    }

    /// From the gradient of the weights to that of `x`, which is added to `d_x`.
    pub fn backward(
        &self,
        back @ Backward { rt, sums, .. }: Backward,
        x: &Tensor,
        (logits, routes): &(Tensor, Routes),
        d_weights: &Tensor,
        d_x: Tensor,
    ) -> Result<Tensor> {
        let d_logits = rt.kernels.route_backward(d_weights, logits, &self.routing, &routes.experts)?;
        if let Some(index) = self.index {
            balance(back, (index, self.routing.scoring), logits, routes, &d_logits)?;
        }
        self.linear.backward(rt, sums, x, &d_logits, Some(d_x))
    }
}
