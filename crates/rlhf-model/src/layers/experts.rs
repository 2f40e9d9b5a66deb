//! A mixture-of-experts (MoE) layer, from `x [tokens, hidden]` to the same shape. The output is the weighted sum of
//! each token's top-k experts, plus an optional shared expert. Rows are sorted by expert, so each expert multiplies
//! only its own.

use anyhow::{Context, Result};
use candle_core::{DType, Tensor};
use rlhf_kernels::{ExpertGroups, Indices};

use crate::layers::expert_mlp::{ExpertMlp, ExpertMlpSaved};
use crate::layers::expert_parallel::{ExpertParallelSaved, LocalExperts};
use crate::layers::forward::{DispatchOf, Forward};
use crate::layers::grouped_linear::PassOps;
use crate::layers::layout::BackwardContext;
use crate::layers::linear::Linear;
use crate::layers::mlp::{Mlp, MlpSaved};
use crate::layers::norm::Norm;
use crate::layers::router::{Router, RouterSaved};
use crate::params::AxisPartition;

pub(crate) struct Experts {
    pub router: Router,
    /// The intermediate size of one expert.
    pub width: usize,
    /// With expert parallelism, which experts each rank holds.
    pub expert_partition: Option<AxisPartition>,
    /// Normalises the input of the routed experts, if the router has its own norm.
    pub norm: Option<Norm>,
    pub latent: Option<LatentProjections>,
    pub mlp: ExpertMlp,
    /// The shared expert, which every token goes through.
    pub shared: Option<Mlp>,
    /// Weights the shared expert's output. It is a router with one expert.
    pub shared_gate: Option<Router>,
}

/// The projections into and out of a narrower space that the routed experts work in.
pub(crate) struct LatentProjections {
    pub down: Linear,
    pub up: Linear,
    pub width: usize,
}

/// How the pairs of a packed batch were dispatched.
pub(crate) struct PackedDispatch {
    pub groups: ExpertGroups,
    /// With expert parallelism, what this rank's experts computed for all ranks.
    pub expert_parallel: Option<ExpertParallelSaved>,
}

/// The activations that the output and the backward pass need.
pub(crate) struct ExpertsSaved<Dispatch> {
    routed: RoutedSaved<Dispatch>,
    /// The experts' input, if it is a latent projection.
    latent: Option<Tensor>,
    shared: Option<MlpSaved>,
    gated_shared: Option<GatedSharedExpert>,
}

struct RoutedSaved<Dispatch> {
    router: RouterSaved,
    dispatch: Dispatch,
    /// `None` after an all-to-all, in which case `dispatch` has these activations.
    mlp: Option<ExpertMlpSaved>,
    /// The experts' outputs, `[pairs, _]`, sorted by expert.
    outputs: Tensor,
}

/// The weight of a gated shared expert, and its output before it is weighted.
struct GatedSharedExpert {
    gate: RouterSaved,
    output: Tensor,
}

impl Experts {
    /// Runs the part of the forward pass that the backward pass needs: everything but the final weighted sum.
    pub fn start_forward<F: Forward>(&self, pass: &mut F, x: &Tensor) -> Result<ExpertsSaved<DispatchOf<F>>> {
        let router = self.router.forward(pass, x)?;
        let normed = pass.norm(self.norm.as_ref(), x, None)?;
        let latent = self.latent.as_ref().map(|latent| pass.linear(&latent.down, &normed)).transpose()?;
        let routed = self.run_experts(pass, latent.as_ref().unwrap_or(&normed), router)?;

        let mut shared = None;
        let mut gated_shared = None;
        if let Some(shared_mlp) = &self.shared {
            let saved = shared_mlp.start_forward(pass, x)?;
            if let Some(gate) = &self.shared_gate {
                let gate = gate.forward(pass, x)?;
                let output = shared_mlp.finish_forward(pass, &saved)?;
                gated_shared = Some(GatedSharedExpert { gate, output });
            }
            shared = Some(saved);
        }
        Ok(ExpertsSaved { routed, latent, shared, gated_shared })
    }

    fn run_experts<F: Forward>(
        &self,
        pass: &mut F,
        x: &Tensor,
        router: RouterSaved,
    ) -> Result<RoutedSaved<DispatchOf<F>>> {
        let mlp = self.mlp.weights(pass.runtime());
        match &self.expert_partition {
            Some(experts) if !pass.gathers_rows_for_experts() => {
                let local = LocalExperts { group: pass.runtime().params.ranks.experts, experts: experts.clone(), mlp };
                let (outputs, dispatch) = pass.expert_parallel_forward(&self.router, local, x, &router.routes)?;
                Ok(RoutedSaved { router, dispatch, mlp: None, outputs })
            }
            partition => {
                let (sorted, dispatch) = pass.dispatch(&self.router, partition.as_ref(), x, &router.routes)?;
                let (outputs, saved) = mlp.forward(&mut PassOps { pass, dispatch: Some(&dispatch) }, sorted)?;
                Ok(RoutedSaved { router, dispatch, mlp: Some(saved), outputs })
            }
        }
    }

    /// Finishes the forward pass, and returns the layer's output.
    pub fn finish_forward<F: Forward>(&self, pass: &mut F, saved: &ExpertsSaved<DispatchOf<F>>) -> Result<Tensor> {
        let RoutedSaved { router, dispatch, outputs, .. } = &saved.routed;
        let mut y = pass.combine(outputs, &router.routes.weights, Some(dispatch))?;
        if let Some(latent) = &self.latent {
            y = pass.linear(&latent.up, &y)?;
        }
        let shared_output = if let Some(GatedSharedExpert { gate, output }) = &saved.gated_shared {
            pass.combine(output, &gate.routes.weights, None)?
        } else if let (Some(mlp), Some(saved)) = (&self.shared, &saved.shared) {
            mlp.finish_forward(pass, saved)?
        } else {
            return Ok(y);
        };
        pass.add(&y, &shared_output)?;
        Ok(y)
    }

    /// Returns the gradient of the input, which `x` recomputes.
    pub fn backward(
        &self,
        back: BackwardContext,
        x: impl FnOnce() -> Result<Tensor>,
        saved: ExpertsSaved<PackedDispatch>,
        d_y: &Tensor,
    ) -> Result<Tensor> {
        let kernels = back.rt.kernels;
        let ExpertsSaved { routed, latent, shared, gated_shared } = saved;
        let x = x()?;
        let mut d_x = self.routed_backward(back, &x, latent, routed, d_y)?;
        let mut d_shared = d_y.clone();
        if let (Some(shared_gate), Some(GatedSharedExpert { gate, output })) = (&self.shared_gate, gated_shared) {
            let in_order = Indices::from_iter(0..x.dim(0)?);
            let d_weights = kernels.combine_backward(d_y, &output, &in_order, &gate.routes.weights)?;
            d_x = shared_gate.backward(back, &x, &gate, &d_weights, d_x)?;
            d_shared = output;
        }
        if let (Some(mlp), Some(saved)) = (&self.shared, shared) {
            kernels.add(&d_x, &mlp.backward(back, || Ok(x), saved, &d_shared)?)?;
        }
        Ok(d_x)
    }

    /// Returns the gradient of `x` through the routed experts and the router.
    fn routed_backward(
        &self,
        back: BackwardContext,
        x: &Tensor,
        latent: Option<Tensor>,
        saved: RoutedSaved<PackedDispatch>,
        d_y: &Tensor,
    ) -> Result<Tensor> {
        let BackwardContext { rt, grads, .. } = back;
        let kernels = rt.kernels;
        let RoutedSaved { router, dispatch, mlp, outputs } = saved;
        let groups = dispatch.groups;
        let weights = &router.routes.weights;
        let normed = match &self.norm {
            Some(norm) => norm.forward(rt, x, None)?,
            None => x.clone(),
        };
        let mut d_combined = d_y.clone();
        if let Some(projections) = &self.latent {
            let combined = kernels.combine(&outputs, &groups.places, weights)?;
            d_combined = projections.up.backward(rt, grads, &combined, d_y, None)?;
        }

        // This overwrites `outputs` with its gradient.
        let d_weights = kernels.combine_backward(&d_combined, &outputs, &groups.places, weights)?;
        let d_outputs = outputs;
        let d_sorted = if let Some(ExpertParallelSaved { all_to_all, input, mlp }) = dispatch.expert_parallel {
            let d_received = all_to_all.dispatch(kernels, &d_outputs)?;
            let d_input = self.mlp.backward(back, || Ok(input), mlp, d_received, &all_to_all.received.starts)?;
            all_to_all.combine(kernels, &d_input)?
        } else {
            let mlp = mlp.context("the experts' activations were not saved")?;
            let sorted_input = || Ok(kernels.gather(latent.as_ref().unwrap_or(&normed), &groups.tokens)?);
            self.mlp.backward(back, sorted_input, mlp, d_outputs, &groups.starts)?
        };
        // Dispatch copied each token for each of its experts, so a token's gradient is the sum over its pairs.
        let ones = Tensor::ones(d_weights.shape(), DType::F32, x.device())?;
        let mut d_x = kernels.combine(&d_sorted, &groups.places, &ones)?;

        if let Some(projections) = &self.latent {
            d_x = projections.down.backward(rt, grads, &normed, &d_x, None)?;
        }
        if let Some(norm) = &self.norm {
            norm.backward(rt, grads, x, &d_x, None)?;
        }
        self.router.backward(back, x, &router, &d_weights, d_x)
    }

    /// Returns the linear layers that every token goes through.
    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        let routers = [&self.router].into_iter().chain(&self.shared_gate).map(|router| &router.linear);
        let latent = self.latent.iter().flat_map(|latent| [&latent.down, &latent.up]);
        routers.chain(latent).chain(self.shared.iter().flat_map(Mlp::linears))
    }

    /// Returns the width of an expert's input and output.
    pub fn row_width(&self, hidden: usize) -> usize {
        self.latent.as_ref().map_or(hidden, |latent| latent.width)
    }

    /// Returns the number of this rank's weights in one expert.
    pub fn expert_weights(&self, hidden: usize) -> usize {
        self.mlp.linears().count() * self.width * self.row_width(hidden)
    }

    pub fn saved_width(&self, hidden: usize) -> usize {
        let shared = self.shared.as_ref().map_or(0, |mlp| mlp.saved_width() + hidden);
        // Expert parallelism saves each pair's input as well as its output.
        let rows_per_pair = if self.expert_partition.is_some() { 2 } else { 1 };
        let pair_width = self.mlp.inputs.len() * self.width + rows_per_pair * self.row_width(hidden);
        self.router.routing.top_k * pair_width + 2 * self.router.experts + shared
    }
}
