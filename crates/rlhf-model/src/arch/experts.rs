//! Builds a mixture-of-experts (MoE) layer, and describes how each family stores its experts.

use anyhow::{Result, ensure};
use rlhf_kernels::{MAX_EXPERTS, Routing, Scoring};

use self::ExpertProjection::{Down, Gate, Up};
use crate::arch::builder::Builder;
use crate::arch::fields::Fields;
use crate::arch::lora::{AdaptedModule, Coverage};
use crate::layers::{ExpertMlp, Experts, GroupedAdapter, GroupedLinear, GroupedMatrix, Router};
use crate::names::EXPERT_ADAPTERS;
use crate::params::form::{Stacked, StackedAxes, StackedPart, StoredForm};
use crate::params::{AxisPartition, Init, ParamId};
use crate::ranks::ModelPartition;

/// How a checkpoint stores the gate, up and down projections of a layer's experts. Names are relative to the layer's
/// module.
#[derive(Clone, Copy)]
pub enum ExpertStorage {
    /// Separate linear layers with these names, under `experts.N`.
    PerExpert([&'static str; 3]),
    /// Two tensors of `[experts, outputs, inputs]`. The first has the gate's outputs followed by the up projection's.
    Stacked([&'static str; 2]),
    /// The same, for experts that have no gate.
    StackedUngated,
    /// Two tensors of `[experts, inputs, outputs]`, with biases. The outputs of the gate and the up projection
    /// alternate.
    Interleaved,
}

/// The layout in which most families were published.
pub const PER_EXPERT: ExpertStorage = ExpertStorage::PerExpert(["gate_proj", "up_proj", "down_proj"]);
/// The layout that transformers 5 uses.
pub const STACKED: ExpertStorage = ExpertStorage::Stacked(["experts.gate_up_proj", "experts.down_proj"]);

pub struct MoeSpec {
    /// The layer's module, which is empty if the router and the experts are directly in the block.
    pub module: &'static str,
    pub router: &'static str,
    /// The names of those two in transformers 5, which adapters use, if a checkpoint has others.
    pub peft_names: Option<[&'static str; 2]>,
    /// The layouts that can be loaded. An export uses the first.
    pub storages: &'static [ExpertStorage],
    pub count: usize,
    /// The intermediate size of each expert.
    pub width: usize,
    /// The width of an expert's input and output, if that is not the hidden size.
    pub latent_width: Option<usize>,
    pub is_gated: bool,
    pub routing: Routing,
    /// Whether the router has DeepSeek's `e_score_correction_bias`.
    pub has_routing_bias: bool,
}

/// This rank's experts of a layer, and its part of each one's intermediate size.
struct ExpertPartition {
    experts: AxisPartition,
    intermediate: AxisPartition,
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
        Ok(Self {
            module: "mlp",
            router: "gate",
            peft_names: None,
            storages: &[PER_EXPERT, STACKED],
            count,
            width: fields.required_size(width_key)?,
            latent_width: None,
            is_gated: true,
            routing: Routing::top(top_k),
            has_routing_bias: false,
        })
    }

    pub fn build(&self, b: &mut Builder) -> Experts {
        let [peft_module, peft_router] = self.peft_names.unwrap_or([self.module, self.router]);
        let router_name = child(self.module, self.router);
        let linear = b.router_linear(&router_name, &child(peft_module, peft_router), self.count, self.has_bias());
        let mut router = Router::new(linear, self.routing.clone(), self.count, Some(b.next_router()));
        // If a model has fewer experts than expert-parallel ranks, as a small teacher may, every rank keeps them all.
        let mut expert_rank = b.config.partition.experts;
        if expert_rank.ranks > self.count {
            expert_rank = ModelPartition::WHOLE.experts;
        }
        let partition = ExpertPartition {
            experts: AxisPartition::even(self.count, expert_rank),
            intermediate: b.partition(self.width),
        };
        b.expert_width = Some(self.width);

        let input_roles = if self.is_gated { &[Gate, Up][..] } else { &[Up] };
        let mut inputs = Vec::from_iter(input_roles.iter().map(|&role| self.projection(b, role, &partition)));
        let mut down = self.projection(b, Down, &partition);
        self.adapt(b, peft_module, input_roles, &mut inputs, &partition);
        self.adapt(b, peft_module, &[Down], std::slice::from_mut(&mut down), &partition);
        if self.has_routing_bias {
            let name = format!("{router_name}.e_score_correction_bias");
            router.bias = Some(b.tensor_with_forms(&name, &[self.count], vec![StoredForm::Buffer]));
        }
        Experts {
            router,
            width: partition.intermediate.local_length(),
            expert_partition: (partition.experts.ranks() > 1).then_some(partition.experts),
            norm: None,
            latent: None,
            mlp: ExpertMlp { activation: b.config.activation, inputs, down },
            shared: None,
            shared_gate: None,
        }
    }

    /// Builds the layer with Qwen's shared expert, whose output is scaled by a sigmoid gate.
    pub fn build_with_gated_shared(&self, b: &mut Builder, shared_width: usize) -> Experts {
        let layer = self.build(b);
        let shared = b.mlp("mlp.shared_expert", shared_width, false);
        let linear = b.router_linear("mlp.shared_expert_gate", "mlp.shared_expert_gate", 1, false);
        let routing = Routing { scoring: Scoring::Sigmoid, normalises: false, ..Routing::top(1) };
        Experts { shared: Some(shared), shared_gate: Some(Router::new(linear, routing, 1, None)), ..layer }
    }

    fn has_bias(&self) -> bool {
        matches!(self.storages[0], ExpertStorage::Interleaved)
    }

    /// Returns the `[outputs, inputs]` of one expert's projection.
    fn shape(&self, b: &Builder, role: ExpertProjection) -> [usize; 2] {
        let row_width = self.latent_width.unwrap_or(b.config.hidden);
        if role == Down { [row_width, self.width] } else { [self.width, row_width] }
    }

    /// One projection of all the experts, stacked into a single parameter.
    fn projection(&self, b: &mut Builder, role: ExpertProjection, partition: &ExpertPartition) -> GroupedLinear {
        let [outputs, inputs] = self.shape(b, role);
        let forms = |b: &Builder, is_bias| {
            let module = |name: &str| b.full_name(&child(self.module, name));
            self.storages.iter().map(|storage| storage.form(&module, role, self.count, is_bias)).collect()
        };
        let name = child(self.module, &format!("experts.{}", role.name()));
        let rows = self.count * outputs;
        let weight = b.tensor_with_forms(&format!("{name}.weight"), &[rows, inputs], forms(b, false));
        let mut bias = self.has_bias().then(|| b.tensor_with_forms(&format!("{name}.bias"), &[rows], forms(b, true)));
        partition.split_inputs_or_outputs(b, weight, role);
        if let Some(id) = bias {
            partition.split_outputs(b, id, role);
        }
        if role == Down && !b.is_leader() {
            bias = None;
        }
        GroupedLinear { weight: GroupedMatrix::new(weight, partition.experts.local_length()), bias, adapter: None }
    }

    /// Gives the `linears` of one of transformers' stacked parameters an adapter, if LoRA selects it. As in peft, each
    /// expert has its own `A` and `B`, and a gate shares its `A` with the up projection.
    fn adapt(
        &self,
        b: &mut Builder,
        module: &str,
        roles: &[ExpertProjection],
        linears: &mut [GroupedLinear],
        partition: &ExpertPartition,
    ) {
        let first_role = roles[0];
        let name = child(module, EXPERT_ADAPTERS[usize::from(first_role == Down)]);
        let named = |projection: &str| child(module, &format!("experts.{projection}"));
        let mut names = vec![name.clone()];
        for &role in roles {
            names.push(named(role.name()));
            if let ExpertStorage::PerExpert(stored) = self.storages[0] {
                names.push(named(stored[role as usize]));
            }
        }
        let Some(size) = b.adapter_size(names, Coverage::WithExperts, roles.len()) else { return };

        let [outputs, inputs] = self.shape(b, first_role);
        let experts = self.count;
        let separate = |b: &Builder, role: ExpertProjection, matrix: &str| {
            b.full_name(&named(&format!("#.{}.lora_{matrix}.weight", role.name())))
        };
        let patterns = roles.iter().map(|&role| separate(b, role, "A")).collect();
        let forms = vec![StoredForm::Plain, StoredForm::SeparateAdapters { patterns, experts, padding: [0, 0] }];
        let a = b.adapter_matrix(
            &format!("{name}.lora_A.weight"),
            [experts * size.rank, inputs],
            Init::Uniform,
            Some(forms),
        );
        b.partition_experts(a, &partition.experts);
        if first_role == Down {
            b.split(a, 1, &partition.intermediate);
        }

        let mut weights_and_b = Vec::new();
        for (index, (&role, linear)) in roles.iter().zip(linears).enumerate() {
            let part = if roles.len() == 1 { StackedPart::All } else { self.storages[0].part(role) };
            let stacked_name = b.full_name(&format!("{name}.lora_B.weight"));
            let own_rank = size.rank / roles.len();
            let padding = [index * own_rank, size.rank - (index + 1) * own_rank];
            let forms = vec![
                StoredForm::Stacked(Stacked { name: stacked_name, experts, part, axes: StackedAxes::ExpertsLast }),
                StoredForm::SeparateAdapters { patterns: vec![separate(b, role, "B")], experts, padding },
            ];
            let own_name = named(&format!("{}.lora_B.weight", role.name()));
            let matrix_b = b.adapter_matrix(&own_name, [experts * outputs, size.rank], Init::Zeros, Some(forms));
            partition.split_outputs(b, matrix_b, role);
            let [first, second] = [a, matrix_b].map(|id| GroupedMatrix::new(id, linear.weight.groups));
            linear.adapter = Some(GroupedAdapter { first, second, scale: size.scale() });
            weights_and_b.push([linear.weight.id, matrix_b]);
        }
        let parameter = Some(b.full_name(&if first_role == Up { named("up_proj") } else { name.clone() }));
        let name = b.full_name(&name);
        b.add_adapted(AdaptedModule { name, parameter, size, experts, inputs_first: false, a, weights_and_b });
    }
}

impl ExpertPartition {
    /// Partitions a parameter that has a row for each output of each expert.
    fn split_outputs(&self, b: &mut Builder, id: ParamId, role: ExpertProjection) {
        b.partition_experts(id, &self.experts);
        if role != Down {
            b.split(id, 0, &AxisPartition::chain(&vec![self.intermediate.clone(); self.experts.local_length()]));
        }
    }

    /// Partitions a weight along whichever of its axes is the intermediate one.
    fn split_inputs_or_outputs(&self, b: &mut Builder, weight: ParamId, role: ExpertProjection) {
        self.split_outputs(b, weight, role);
        if role == Down {
            b.split(weight, 1, &self.intermediate);
        }
    }
}

/// Returns the name of a module inside `parent`, which may be empty.
fn child(parent: &str, name: &str) -> String {
    if parent.is_empty() { name.into() } else { format!("{parent}.{name}") }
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
            Gate => "gate_proj",
            Up => "up_proj",
            Down => "down_proj",
        }
    }
}

impl ExpertStorage {
    /// Which outputs of a stacked tensor belong to a projection.
    fn part(self, role: ExpertProjection) -> StackedPart {
        match self {
            _ if role == Down => StackedPart::All,
            Self::StackedUngated => StackedPart::All,
            Self::Interleaved => StackedPart::EverySecond(role as usize),
            Self::PerExpert(_) | Self::Stacked(_) => StackedPart::Half(role as usize),
        }
    }

    /// Where a checkpoint with this layout stores the weight or the bias of one projection. `full_name` completes a
    /// name that is relative to the layer's module.
    fn form(
        self,
        full_name: &dyn Fn(&str) -> String,
        role: ExpertProjection,
        experts: usize,
        is_bias: bool,
    ) -> StoredForm {
        let names = match self {
            Self::PerExpert(names) => {
                let pattern = full_name(&format!("experts.#.{}.weight", names[role as usize]));
                return StoredForm::Chunks { pattern, count: experts };
            }
            Self::Stacked(names) => names,
            Self::StackedUngated => ["experts.up_proj", "experts.down_proj"],
            Self::Interleaved => ["experts.gate_up_proj", "experts.down_proj"],
        };
        let suffix = if is_bias { "_bias" } else { "" };
        let name = full_name(&format!("{}{suffix}", names[usize::from(role == Down)]));
        let is_inputs_first = matches!(self, Self::Interleaved) && !is_bias;
        let axes = if is_inputs_first { StackedAxes::InputsFirst } else { StackedAxes::OutputsFirst };
        StoredForm::Stacked(Stacked { name, experts, part: self.part(role), axes })
    }
}
