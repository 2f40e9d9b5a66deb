//! A mixture-of-experts (MoE) layer, from `x [tokens, hidden]` to the same shape. The output is the weighted sum of
//! each token's top-k experts, plus an optional shared expert. Rows are sorted by expert, so each expert multiplies
//! only its own.

use anyhow::{Context, Result};
use candle_core::{DType, Tensor};
use rlhf_kernels::{Activation, ExpertGroups, Indices, Stack};

use crate::layers::expert_mlp::{ExpertMlp, ExpertMlpSaved, ExpertOps, GroupedWeights};
use crate::layers::expert_parallel::{ExpertParallelSaved, LocalExperts};
use crate::layers::forward::Forward;
use crate::layers::layout::BackwardContext;
use crate::layers::linear::Linear;
use crate::layers::mlp::{Mlp, MlpSaved};
use crate::layers::router::{Router, RouterSaved};
use crate::layers::runtime::Runtime;
use crate::params::{AxisPartition, ParamId};

/// One linear layer for each expert, stacked into one parameter.
pub(crate) struct GroupedLinear {
    /// `[experts × outputs, inputs]`
    pub weight: ParamId,
    /// `[experts × outputs]`
    pub bias: Option<ParamId>,
    /// The number of experts on this rank.
    pub experts: usize,
}

impl GroupedLinear {
    fn weights(&self, rt: Runtime) -> GroupedWeights {
        GroupedWeights {
            matrices: Stack::new(rt.weight(self.weight), self.experts).t(),
            bias: self.bias.map(|bias| rt.tensor(bias)),
        }
    }

    /// Works as [`Linear::backward`] does, on rows that are sorted into `groups`.
    fn backward(
        &self,
        back: BackwardContext,
        x: &Tensor,
        d_y: &Tensor,
        d_x: Option<Tensor>,
        groups: &ExpertGroups,
    ) -> Result<Tensor> {
        let rt = back.rt;
        if let Some(d_weight) = back.grads.get(self.weight) {
            rt.matmul_groups_backward(&Stack::new(d_weight, self.experts), d_y, x, &groups.starts)?;
        }
        if let Some(d_bias) = self.bias.and_then(|bias| back.grads.get(bias)) {
            rt.kernels.add_groups_backward(&d_bias, d_y, &groups.starts)?;
        }
        rt.matmul_groups(d_x, d_y, &Stack::new(rt.weight(self.weight), self.experts), &groups.starts)
    }
}

pub(crate) struct Experts {
    pub router: Router,
    pub activation: Activation,
    /// The intermediate size of one expert.
    pub width: usize,
    /// With expert parallelism, which experts each rank holds.
    pub expert_partition: Option<AxisPartition>,
    pub gate: GroupedLinear,
    pub up: GroupedLinear,
    pub down: GroupedLinear,
    /// The shared expert, which every token goes through.
    pub shared: Option<Mlp>,
    /// Weights the shared expert's output. It is a router with one expert.
    pub shared_gate: Option<Router>,
}

/// How the pairs of a packed batch were dispatched.
pub(crate) struct PackedDispatch {
    pub groups: ExpertGroups,
    /// With expert parallelism, what this rank's experts computed for all ranks.
    pub expert_parallel: Option<ExpertParallelSaved>,
}

/// The activations that the output and the backward pass need.
pub(crate) struct ExpertsSaved<Dispatch> {
    router: RouterSaved,
    dispatch: Dispatch,
    /// `None` after an all-to-all, in which case `dispatch` has these activations.
    mlp: Option<ExpertMlpSaved>,
    /// The experts' outputs, `[pairs, hidden]`, sorted by expert.
    outputs: Tensor,
    shared: Option<MlpSaved>,
    gated_shared: Option<GatedSharedExpert>,
}

/// The weight of a gated shared expert, and its output before it is weighted.
struct GatedSharedExpert {
    gate: RouterSaved,
    output: Tensor,
}

/// Runs the experts' MLP as part of a forward pass.
struct PassOps<'a, F: Forward> {
    pass: &'a mut F,
    dispatch: &'a F::Dispatch,
}

impl<F: Forward> ExpertOps for PassOps<'_, F> {
    fn linear(&mut self, weights: &GroupedWeights, x: &Tensor) -> Result<Tensor> {
        self.pass.matmul_groups(x, weights.matrices.clone(), weights.bias.clone(), Some(self.dispatch))
    }

    fn activate(&mut self, activation: Activation, gate: &Tensor, up: &Tensor) -> Result<Tensor> {
        self.pass.activate(activation, gate, Some(up))
    }
}

impl Experts {
    /// Runs the part of the forward pass that the backward pass needs: everything but the final weighted sum.
    pub fn start_forward<F: Forward>(&self, pass: &mut F, x: &Tensor) -> Result<ExpertsSaved<F::Dispatch>> {
        let router = route(pass, &self.router, x)?;
        let mlp = self.mlp(pass.runtime());
        let mut mlp_saved = None;
        let (outputs, dispatch) = match &self.expert_partition {
            Some(experts) if !pass.gathers_rows_for_experts() => {
                let local = LocalExperts { group: pass.runtime().params.ranks.experts, experts: experts.clone(), mlp };
                pass.expert_parallel_forward(&self.router, local, x, &router.routes)?
            }
            partition => {
                let (sorted, dispatch) = pass.dispatch(&self.router, partition.as_ref(), x, &router.routes)?;
                let (outputs, saved) = mlp.forward(&mut PassOps { pass, dispatch: &dispatch }, sorted)?;
                mlp_saved = Some(saved);
                (outputs, dispatch)
            }
        };

        let mut shared = None;
        let mut gated_shared = None;
        if let Some(shared_mlp) = &self.shared {
            let saved = shared_mlp.start_forward(pass, x)?;
            if let Some(gate) = &self.shared_gate {
                let gate = route(pass, gate, x)?;
                let output = shared_mlp.finish_forward(pass, &saved)?;
                gated_shared = Some(GatedSharedExpert { gate, output });
            }
            shared = Some(saved);
        }
        Ok(ExpertsSaved { router, dispatch, mlp: mlp_saved, outputs, shared, gated_shared })
    }

    fn mlp(&self, rt: Runtime) -> ExpertMlp {
        ExpertMlp {
            activation: self.activation,
            gate: self.gate.weights(rt),
            up: self.up.weights(rt),
            down: self.down.weights(rt),
        }
    }

    /// Finishes the forward pass, and returns the layer's output.
    pub fn finish_forward<F: Forward>(&self, pass: &mut F, saved: &ExpertsSaved<F::Dispatch>) -> Result<Tensor> {
        let y = pass.combine(&saved.outputs, &saved.router.routes.weights, Some(&saved.dispatch))?;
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
        let ExpertsSaved { router, dispatch, mlp, outputs, shared, gated_shared } = saved;
        let groups = dispatch.groups;
        let x = x()?;

        // This overwrites `outputs` with its gradient.
        let d_weights = kernels.combine_backward(d_y, &outputs, &groups.places, &router.routes.weights)?;
        let d_outputs = outputs;
        let d_sorted = if let Some(ExpertParallelSaved { all_to_all, input, mlp }) = dispatch.expert_parallel {
            let d_received = all_to_all.dispatch(kernels, &d_outputs)?;
            let d_input = self.mlp_backward(back, || Ok(input), mlp, d_received, &all_to_all.received)?;
            all_to_all.combine(kernels, &d_input)?
        } else {
            let mlp = mlp.context("the experts' activations were not saved")?;
            let sorted_input = || Ok(kernels.gather(&x, &groups.tokens)?);
            self.mlp_backward(back, sorted_input, mlp, d_outputs, &groups)?
        };
        // Dispatch copied each token for each of its experts, so a token's gradient is the sum over its pairs.
        let ones = Tensor::ones(d_weights.shape(), DType::F32, x.device())?;
        let d_x = kernels.combine(&d_sorted, &groups.places, &ones)?;
        let mut d_x = self.router.backward(back, &x, &router, &d_weights, d_x)?;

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

    /// Runs the backward pass of [`ExpertMlp::forward`], and returns the gradient of the sorted rows that `input`
    /// gives.
    fn mlp_backward(
        &self,
        back: BackwardContext,
        input: impl FnOnce() -> Result<Tensor>,
        saved: ExpertMlpSaved,
        d_outputs: Tensor,
        groups: &ExpertGroups,
    ) -> Result<Tensor> {
        let kernels = back.rt.kernels;
        let ExpertMlpSaved { gate, up } = saved;
        let activated = kernels.activate(self.activation, &gate, Some(&up))?;
        let d_gate = self.down.backward(back, &activated, &d_outputs, None, groups)?;
        // This overwrites `up` with its gradient.
        kernels.activate_backward(self.activation, &d_gate, &gate, Some(&up))?;
        let d_up = up;
        drop((d_outputs, activated, gate));
        let input = input()?;
        let d_input = self.gate.backward(back, &input, &d_gate, None, groups)?;
        self.up.backward(back, &input, &d_up, Some(d_input), groups)
    }

    /// Returns the linear layers of the routers and of the shared expert.
    pub fn linears(&self) -> impl Iterator<Item = &Linear> {
        let routers = [&self.router].into_iter().chain(&self.shared_gate).map(|router| &router.linear);
        routers.chain(self.shared.iter().flat_map(Mlp::linears))
    }

    pub fn saved_width(&self, hidden: usize) -> usize {
        let shared = self.shared.as_ref().map_or(0, |mlp| mlp.saved_width() + hidden);
        // Expert parallelism saves each pair's input as well as its output.
        let rows_per_pair = if self.expert_partition.is_some() { 2 } else { 1 };
        self.router.routing.top_k * (2 * self.width + rows_per_pair * hidden) + 2 * self.router.experts + shared
    }
}

fn route(pass: &mut impl Forward, router: &Router, x: &Tensor) -> Result<RouterSaved> {
    let (logits, routes) = pass.route(router, x)?;
    Ok(RouterSaved { logits, routes })
}
