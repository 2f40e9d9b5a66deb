//! A mixture of experts, from `x [tokens, hidden]` to the same shape: the weighted sum of each token's chosen MLPs,
//! plus one that all tokens share. Rows are sorted by expert, so each expert multiplies only its own.

use anyhow::{Context, Result};
use candle_core::{DType, Tensor};
use rlhf_kernels::{Activation, Groups, Routes, Stack};

use crate::layers::forward::Forward;
use crate::layers::layout::Backward;
use crate::layers::linear::Linear;
use crate::layers::mlp::{Mlp, MlpSaved};
use crate::layers::router::Router;
use crate::layers::runtime::Runtime;
use crate::layers::spread::{HeldExperts, Served};
use crate::params::{Id, Parts};

/// A linear layer for each expert.
pub(crate) struct Grouped {
    /// `[experts × outputs, inputs]` and `[experts × outputs]`
    pub weight: Id,
    pub bias: Option<Id>,
    /// On this rank.
    pub experts: usize,
}

impl Grouped {
    fn weights(&self, rt: Runtime) -> (Stack, Option<Tensor>) {
        (Stack::new(rt.tensor(self.weight), self.experts).t(), self.bias.map(|bias| rt.tensor(bias)))
    }

    fn forward<F: Forward>(&self, pass: &mut F, x: &Tensor, sorting: &F::Sorting) -> Result<Tensor> {
        let (weights, bias) = self.weights(pass.runtime());
        pass.matmul_groups(x, weights, bias, Some(sorting))
    }

    /// As [`Linear::backward`].
    fn backward(
        &self,
        Backward { rt, sums, .. }: Backward,
        x: &Tensor,
        d_y: &Tensor,
        d_x: Option<Tensor>,
        groups: &Groups,
    ) -> Result<Tensor> {
        if let Some(d_weight) = sums.get(self.weight) {
            rt.matmul_groups_backward(&Stack::new(d_weight, self.experts), d_y, x, &groups.starts)?;
        }
        if let Some(d_bias) = self.bias.and_then(|bias| sums.get(bias)) {
            rt.kernels.add_groups_backward(&d_bias, d_y, &groups.starts)?;
        }
        rt.matmul_groups(d_x, d_y, &Stack::new(rt.tensor(self.weight), self.experts), &groups.starts)
    }
}

pub(crate) struct Experts {
    pub router: Router,
    pub activation: Activation,
    /// Of each expert, within.
    pub width: usize,
    /// Which ranks hold which, if they are spread.
    pub spread: Option<Parts>,
    pub gate: Grouped,
    pub up: Grouped,
    pub down: Grouped,
    pub shared: Option<Mlp>,
    /// Weighs the shared MLP, as a router of one expert.
    pub shared_gate: Option<Router>,
}

/// How a pack's pairs are sorted, and what this rank's experts computed if they are spread.
pub(crate) struct Sorted {
    pub groups: Groups,
    pub served: Option<Served>,
}

pub(crate) struct ExpertsSaved<Sorting> {
    routed: (Tensor, Routes),
    sorting: Sorting,
    /// Each `[pairs, _]`: the gate and `up`, unless the experts are spread; and the results.
    inner: Option<[Tensor; 2]>,
    results: Tensor,
    shared: Option<MlpSaved>,
    /// The shared MLP's weight, and its result.
    weighed: Option<((Tensor, Routes), Tensor)>,
}

impl Experts {
    /// All of the forward pass that the backward one needs.
    pub fn expand<F: Forward>(&self, pass: &mut F, x: &Tensor) -> Result<ExpertsSaved<F::Sorting>> {
        let routed = pass.route(&self.router, x)?;
        let held = self.held(pass.runtime()).filter(|_| !pass.gathers_rows_for_experts());
        let ((results, sorting), inner) = if let Some(held) = held {
            (pass.consult(&self.router, held, x, &routed.1)?, None)
        } else {
            let (sorted, sorting) = pass.dispatch(&self.router, self.spread.as_ref(), x, &routed.1)?;
            let gate = self.gate.forward(pass, &sorted, &sorting)?;
            let up = self.up.forward(pass, &sorted, &sorting)?;
            drop(sorted);
            let activated = pass.activate(self.activation, &gate, Some(&up))?;
            ((self.down.forward(pass, &activated, &sorting)?, sorting), Some([gate, up]))
        };
        let shared = self.shared.as_ref().map(|mlp| mlp.expand(pass, x)).transpose()?;
        let mut weighed = None;
        if let (Some(mlp), Some(saved), Some(gate)) = (&self.shared, &shared, &self.shared_gate) {
            weighed = Some((pass.route(gate, x)?, mlp.contract(pass, saved)?));
        }
        Ok(ExpertsSaved { routed, sorting, inner, results, shared, weighed })
    }

    /// `None` unless they are spread.
    fn held(&self, rt: Runtime) -> Option<HeldExperts> {
        let experts = self.spread.clone()?;
        let layers = [&self.gate, &self.up, &self.down];
        let group = rt.params.ranks.experts;
        let activation = self.activation;
        Some(HeldExperts { group, experts, activation, layers: layers.map(|layer| layer.weights(rt)) })
    }

    /// From the gradient of some rows' results to that of those rows, which are `input`.
    fn backward_within(
        &self,
        back @ Backward { rt, .. }: Backward,
        input: impl FnOnce() -> Result<Tensor>,
        [gate, up]: [Tensor; 2],
        d_results: Tensor,
        groups: &Groups,
    ) -> Result<Tensor> {
        let activated = rt.kernels.activate(self.activation, &gate, Some(&up))?;
        let d_gate = self.down.backward(back, &activated, &d_results, None, groups)?;
        rt.kernels.activate_backward(self.activation, &d_gate, &gate, Some(&up))?;
        drop((d_results, activated, gate));
        let input = input()?;
        let d_up = up;
        let d_input = self.gate.backward(back, &input, &d_gate, None, groups)?;
        self.up.backward(back, &input, &d_up, Some(d_input), groups)
    }

    pub fn contract<F: Forward>(&self, pass: &mut F, saved: &ExpertsSaved<F::Sorting>) -> Result<Tensor> {
        let y = pass.combine(&saved.results, &saved.routed.1.weights, Some(&saved.sorting))?;
        let shared = match (&saved.weighed, self.shared.as_ref().zip(saved.shared.as_ref())) {
            (Some(((_, routes), result)), _) => pass.combine(result, &routes.weights, None)?,
            (None, Some((mlp, saved))) => mlp.contract(pass, saved)?,
            (None, None) => return Ok(y),
        };
        pass.add(&y, &shared).map(|()| y)
    }

    /// From the gradient of the output to that of `x`, which is computed again once it is needed.
    pub fn backward(
        &self,
        back @ Backward { rt, .. }: Backward,
        x: impl FnOnce() -> Result<Tensor>,
        ExpertsSaved { routed, sorting, inner, results, shared, weighed }: ExpertsSaved<Sorted>,
        d_y: &Tensor,
    ) -> Result<Tensor> {
        let Sorted { groups: sorting, served } = sorting;
        let x = x()?;
        let d_weights = rt.kernels.combine_backward(d_y, &results, &sorting.places, &routed.1.weights)?;
        let d_sorted = if let Some(Served { trade, input, gate, up }) = served {
            let d_results = trade.send(rt.kernels, &results)?;
            trade.bring_back(
                rt.kernels,
                &self.backward_within(back, || Ok(input), [gate, up], d_results, &trade.arrived)?,
            )?
        } else {
            let inner = inner.context("the experts' activations were not kept")?;
            self.backward_within(back, || Ok(rt.kernels.gather(&x, &sorting.tokens)?), inner, results, &sorting)?
        };
        let d_x = rt.kernels.combine(
            &d_sorted,
            &sorting.places,
            &Tensor::ones(d_weights.shape(), DType::F32, x.device())?,
        )?;
        let mut d_x = self.router.backward(back, &x, &routed, &d_weights, d_x)?;
        let mut d_shared = d_y.clone();

        if let (Some(gate), Some((routed, result))) = (&self.shared_gate, weighed) {
            let d_weights = rt.kernels.combine_backward(d_y, &result, &(0..x.dim(0)?).collect(), &routed.1.weights)?;
            (d_x, d_shared) = (gate.backward(back, &x, &routed, &d_weights, d_x)?, result);
        }
        if let (Some(mlp), Some(saved)) = (&self.shared, shared) {
            rt.kernels.add(&d_x, &mlp.backward(back, || Ok(x), saved, &d_shared)?)?;
        }
        Ok(d_x)
    }

    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        let routers = [&self.router].into_iter().chain(&self.shared_gate).map(|router| &router.linear);
        routers.chain(self.shared.iter().flat_map(Mlp::linears))
    }

    pub fn saved_width(&self, hidden: usize) -> usize {
        let shared = self.shared.as_ref().map_or(0, |mlp| mlp.saved_width() + hidden);
        let rows = if self.spread.is_some() { 2 } else { 1 };
        self.router.routing.chosen * (2 * self.width + rows * hidden) + 2 * self.router.experts + shared
    }
}
