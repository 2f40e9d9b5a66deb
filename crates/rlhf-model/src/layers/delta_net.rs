//! Gated DeltaNet, from `x [tokens, hidden]` to `[output rows, hidden]`:
//!
//! ```text
//! qkv, gate, strength, interval = projection(x)
//! y = output(activation(gate) × norm(delta_rule(silu(convolve(qkv)), interval, strength)))
//! ```

use anyhow::Result;
use candle_core::Tensor;
use rlhf_kernels::Activation::Silu;
use rlhf_kernels::{Activation, DeltaHeads, DeltaInput, DeltaParameterGradients, concatenate};

use crate::layers::convolution::Convolution;
use crate::layers::forward::Forward;
use crate::layers::layout::BackwardContext;
use crate::layers::linear::Linear;
use crate::layers::norm::Norm;
use crate::layers::projection::{Projection, into_array};
use crate::layers::runtime::Runtime;
use crate::params::ParamId;

/// How the results of the input projection are laid out.
#[derive(Clone, Copy)]
pub(crate) enum DeltaProjections {
    /// There are four: the queries, keys and values together; the gate; the strength; and the interval.
    Separate,
    /// There are two, each in groups of one key head and its value heads. A group of the first has the query, key,
    /// values and gate, and a group of the second has the strengths and intervals.
    GroupedByKeyHead,
}

pub(crate) struct DeltaNet {
    pub heads: DeltaHeads,
    pub projection: Projection,
    pub projections: DeltaProjections,
    /// Its cache also holds the delta rule's states.
    pub convolution: Convolution,
    /// `[value heads]`, as is `interval_bias`.
    pub log_rate: ParamId,
    pub interval_bias: ParamId,
    /// Normalises each value head.
    pub norm: Norm,
    pub gate_activation: Activation,
    pub output: Linear,
}

/// The activations that the backward pass needs, each `[tokens, _]`.
pub(crate) struct DeltaNetSaved {
    /// The queries, keys and values before the convolution.
    qkv: Tensor,
    gate: Tensor,
    strength: Tensor,
    interval: Tensor,
    convolved: Tensor,
    delta_output: Tensor,
}

impl DeltaNet {
    fn delta_input(&self, rt: Runtime, qkv: Tensor, strength: &Tensor, interval: &Tensor) -> DeltaInput {
        DeltaInput {
            heads: self.heads,
            qkv,
            interval: interval.clone(),
            strength: strength.clone(),
            log_rate: rt.tensor(self.log_rate),
            interval_bias: rt.tensor(self.interval_bias),
        }
    }

    /// Returns the queries, keys and values together; the gate; the strength; and the interval.
    fn project(&self, pass: &mut impl Forward, x: &Tensor) -> Result<[Tensor; 4]> {
        let results = pass.project(&self.projection, x)?;
        if let DeltaProjections::Separate = self.projections {
            return into_array(results);
        }
        let DeltaHeads { key: groups, value, key_size, value_size } = self.heads;
        let group_size = value / groups;
        let values_size = group_size * value_size;
        let mut take = |result: usize, start: usize, width: usize| {
            pass.flatten(results[result].reshape((x.dim(0)?, groups, ()))?.narrow(2, start, width)?)
        };
        let qkv = [take(0, 0, key_size)?, take(0, key_size, key_size)?, take(0, 2 * key_size, values_size)?];
        let gate = take(0, 2 * key_size + values_size, values_size)?;
        let strength = take(1, 0, group_size)?;
        let interval = take(1, group_size, group_size)?;
        let qkv = qkv.iter().map(|part| part.unsqueeze(1)).collect::<Result<Vec<_>, _>>()?;
        Ok([pass.concatenate(&qkv)?.flatten_from(1)?, gate, strength, interval])
    }

    /// Converts the gradients of what [`project`](Self::project) returns to those of the projection's results.
    fn project_backward(&self, d: [Tensor; 4]) -> Result<Vec<Tensor>> {
        if let DeltaProjections::Separate = self.projections {
            return Ok(d.into());
        }
        let [qkv, gate, strength, interval] = d;
        let keys_width = self.heads.key * self.heads.key_size;
        let query = qkv.narrow(1, 0, keys_width)?;
        let key = qkv.narrow(1, keys_width, keys_width)?;
        let value = qkv.narrow(1, 2 * keys_width, self.heads.value_width())?;
        let grouped = |parts: &[Tensor]| {
            let by_group = parts.iter().map(|part| part.reshape((part.dim(0)?, self.heads.key, ())));
            concatenate(&by_group.collect::<Result<Vec<_>, _>>()?)?.flatten_from(1)
        };
        Ok(vec![grouped(&[query, key, value, gate])?, grouped(&[strength, interval])?])
    }

    pub fn forward(&self, pass: &mut impl Forward, x: Tensor) -> Result<(Tensor, DeltaNetSaved)> {
        let [qkv, gate, strength, interval] = self.project(pass, &x)?;
        let convolved = self.convolution.forward(pass, &qkv)?;
        let activated = pass.activate(Silu, &convolved, None)?;
        let delta_output = pass
            .delta_rule(&self.delta_input(pass.runtime(), activated, &strength, &interval), self.convolution.cache)?;
        let normed = pass.norm(Some(&self.norm), &delta_output, None)?;
        let gated = pass.activate(self.gate_activation, &gate, Some(&normed))?;
        let y = pass.linear(&self.output, &pass.select_output_rows(&gated)?)?;
        Ok((y, DeltaNetSaved { qkv, gate, strength, interval, convolved, delta_output }))
    }

    /// Returns the gradient of the input. `x` recomputes the input, and is called as late as possible to save memory.
    pub fn backward(
        &self,
        back: BackwardContext,
        x: impl FnOnce() -> Result<Tensor>,
        saved: DeltaNetSaved,
        d_y: &Tensor,
    ) -> Result<Tensor> {
        let BackwardContext { rt, layout, .. } = back;
        let DeltaNetSaved { qkv, gate, strength, interval, convolved, delta_output } = saved;
        let normed = self.norm.forward(rt, &delta_output, None)?;
        let gated = layout.select_output_rows(rt, &rt.kernels.activate(self.gate_activation, &gate, Some(&normed))?)?;
        let d_gated = self.output.backward(rt, back.grads, &gated, d_y, None)?;
        let d_gate = layout.select_backward(rt, d_gated, gate.dim(0)?)?;
        // This overwrites `normed` with its gradient.
        rt.kernels.activate_backward(self.gate_activation, &d_gate, &gate, Some(&normed))?;
        let d_delta_output = normed;
        self.norm.backward(rt, back.grads, &delta_output, &d_delta_output, None)?;

        let activated = rt.kernels.activate(Silu, &convolved, None)?;
        let input = self.delta_input(rt, activated, &strength, &interval);
        let d_log_rate = back.grads.get(self.log_rate);
        let d_interval_bias = back.grads.get(self.interval_bias);
        let gradients =
            DeltaParameterGradients { log_rate: d_log_rate.as_ref(), interval_bias: d_interval_bias.as_ref() };
        let d_input = rt.kernels.delta_rule_backward(&d_delta_output, &input, layout.scan()?, gradients)?;
        let d_convolved = d_input.qkv;
        rt.kernels.activate_backward(Silu, &d_convolved, &convolved, None)?;
        let d_qkv = self.convolution.backward(back, &qkv, &d_convolved)?;
        let d_results = self.project_backward([d_qkv, d_gate, d_input.strength, d_input.interval])?;
        self.projection.backward(rt, back.grads, &x()?, &d_results)
    }

    pub fn saved_width(&self) -> usize {
        2 * (self.heads.width() + self.heads.value_width())
    }
}
