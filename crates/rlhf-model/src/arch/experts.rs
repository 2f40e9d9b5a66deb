//! Builds a mixture-of-experts (MoE) layer, and describes how each family stores its experts.

use anyhow::{Result, ensure};
use rlhf_kernels::{MAX_EXPERTS, Routing, Scoring};

use crate::arch::builder::Builder;
use crate::arch::fields::Fields;
use crate::layers::{Experts, GroupedLinear, Router};
use crate::params::AxisPartition;
use crate::params::form::{Stacked, StackedPart, StoredForm};
use crate::ranks::ModelPartition;

/// How a checkpoint stores the gate, up and down projections of a layer's experts. Names are relative to the layer's
/// module.
#[derive(Clone, Copy)]
pub enum ExpertStorage {
    /// Separate linear layers with these names, under `experts.N`.
    PerExpert([&'static str; 3]),
    /// Two tensors of `[experts, outputs, inputs]`. The first has the gate's outputs followed by the up projection's.
    Stacked([&'static str; 2]),
    /// Two tensors of `[experts, inputs, outputs]`, with biases. The outputs of the gate and the up projection
    /// alternate.
    Interleaved,
}

/// The layout in which most families were published.
pub const PER_EXPERT: ExpertStorage = ExpertStorage::PerExpert(["gate_proj", "up_proj", "down_proj"]);
/// The layout that transformers 5 uses.
pub const STACKED: ExpertStorage = ExpertStorage::Stacked(["experts.gate_up_proj", "experts.down_proj"]);

pub struct MoeSpec {
    pub module: &'static str,
    pub router: &'static str,
    /// The layouts that can be loaded. An export uses the first.
    pub storages: &'static [ExpertStorage],
    pub count: usize,
    /// The intermediate size of each expert.
    pub width: usize,
    pub routing: Routing,
}

impl MoeSpec {
    /// Reads a spec with the most common names and routing. `count_keys` are the two names of the field with the number
    /// of experts, and `width_key` names the field with their intermediate size.
    pub fn read(fields: Fields, count_keys: [&str; 2], width_key: &str) -> Result<Self> {
        fields.require_value("router_jitter_noise", 0.0)?;
        let count = fields.aliased_size(count_keys[0], count_keys[1])?;
        let top_k = fields.required_size("num_experts_per_tok")?;
        ensure!(count <= MAX_EXPERTS, "it has {count} experts in a layer, and at most {MAX_EXPERTS} are supported");
        ensure!(top_k <= count, "`num_experts_per_tok` is more than its {count} experts");
        let width = fields.required_size(width_key)?;
        let routing = Routing::top(top_k);
        Ok(Self { module: "mlp", router: "gate", storages: &[PER_EXPERT, STACKED], count, width, routing })
    }

    pub fn build(&self, b: &mut Builder) -> Experts {
        let experts = self.count;
        let linear = b.router_linear(&format!("{}.{}", self.module, self.router), experts, self.has_bias());
        let router =
            Router { linear, routing: self.routing.clone(), bias: None, experts, index: Some(b.next_router()) };
        // If a model has fewer experts than expert-parallel ranks, as a small teacher may, every rank keeps them all.
        let mut expert_rank = b.config.partition.experts;
        if expert_rank.ranks > experts {
            expert_rank = ModelPartition::WHOLE.experts;
        }
        let local_experts = AxisPartition::even(experts, expert_rank);
        let intermediate = b.partition(self.width);
        b.expert_width = Some(self.width);
        let gate = self.projection(b, ExpertProjection::Gate, &local_experts, &intermediate);
        let up = self.projection(b, ExpertProjection::Up, &local_experts, &intermediate);
        let down = self.projection(b, ExpertProjection::Down, &local_experts, &intermediate);
        Experts {
            router,
            activation: b.config.activation,
            width: intermediate.local_length(),
            expert_partition: (local_experts.ranks() > 1).then_some(local_experts),
            gate,
            up,
            down,
            shared: None,
            shared_gate: None,
        }
    }

    /// Builds the layer with Qwen's shared expert, whose output is scaled by a sigmoid gate.
    pub fn build_with_gated_shared(&self, b: &mut Builder, shared_width: usize) -> Experts {
        let layer = self.build(b);
        let shared = b.mlp("mlp.shared_expert", shared_width, false);
        let linear = b.router_linear("mlp.shared_expert_gate", 1, false);
        let routing = Routing { scoring: Scoring::Sigmoid, normalises: false, ..Routing::top(1) };
        let gate = Router { linear, routing, bias: None, experts: 1, index: None };
        Experts { shared: Some(shared), shared_gate: Some(gate), ..layer }
    }

    fn has_bias(&self) -> bool {
        matches!(self.storages[0], ExpertStorage::Interleaved)
    }

    /// One projection of all the experts, stacked into a single parameter.
    fn projection(
        &self,
        b: &mut Builder,
        role: ExpertProjection,
        local_experts: &AxisPartition,
        intermediate: &AxisPartition,
    ) -> GroupedLinear {
        let hidden = b.config.hidden;
        let (outputs, inputs) =
            if role == ExpertProjection::Down { (hidden, self.width) } else { (self.width, hidden) };
        let module = b.full_name(self.module);
        let forms =
            |is_bias| self.storages.iter().map(|storage| storage.form(&module, role, self.count, is_bias)).collect();
        let name = format!("{}.experts.{}", self.module, role.name());
        let rows = self.count * outputs;
        let weight = b.tensor_with_forms(&format!("{name}.weight"), &[rows, inputs], forms(false));
        let bias = self.has_bias().then(|| b.tensor_with_forms(&format!("{name}.bias"), &[rows], forms(true)));
        let parameters = bias.into_iter().chain([weight]);
        for id in parameters.clone() {
            b.partition_experts(id, local_experts);
        }

        let experts = local_experts.local_length();
        if role == ExpertProjection::Down {
            b.split(weight, 1, intermediate);
            let bias = if b.is_leader() { bias } else { None };
            return GroupedLinear { weight, bias, experts };
        }
        let rows_of_all_experts = AxisPartition::chain(&vec![intermediate.clone(); experts]);
        for id in parameters {
            b.split(id, 0, &rows_of_all_experts);
        }
        GroupedLinear { weight, bias, experts }
    }
}

/// One of an expert's three projections.
#[derive(Clone, Copy, PartialEq)]
enum ExpertProjection {
    Gate,
    Up,
    Down,
}

impl ExpertProjection {
    fn name(self) -> &'static str {
        match self {
            Self::Gate => "gate_proj",
            Self::Up => "up_proj",
            Self::Down => "down_proj",
        }
    }
}

impl ExpertStorage {
    /// Where a checkpoint with this layout stores the weight or the bias of one projection.
    fn form(self, module: &str, role: ExpertProjection, experts: usize, is_bias: bool) -> StoredForm {
        let index = role as usize;
        let (names, part) = match self {
            Self::PerExpert(names) => {
                return StoredForm::PerExpert {
                    pattern: format!("{module}.experts.#.{}.weight", names[index]),
                    experts,
                };
            }
            Self::Stacked(names) => (names, StackedPart::Half(index)),
            Self::Interleaved => (["experts.gate_up_proj", "experts.down_proj"], StackedPart::EverySecond(index)),
        };
        let [gate_up_name, down_name] = names;
        let (name, part) =
            if role == ExpertProjection::Down { (down_name, StackedPart::All) } else { (gate_up_name, part) };
        let suffix = if is_bias { "_bias" } else { "" };
        let inputs_first = matches!(self, Self::Interleaved) && !is_bias;
        StoredForm::Stacked(Stacked { name: format!("{module}.{name}{suffix}"), experts, part, inputs_first })
    }
}
