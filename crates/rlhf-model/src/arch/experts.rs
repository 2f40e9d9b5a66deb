//! A mixture of experts, as the families name and store it.

use anyhow::{Result, ensure};
use rlhf_kernels::{MOST_EXPERTS, Routing};

use crate::arch::builder::Builder;
use crate::arch::fields::Fields;
use crate::layers::{Experts, Grouped, Router};
use crate::params::Parts;
use crate::params::form::{Form, Part, Stacked};
use crate::ranks::Division;

/// How a checkpoint has the gate, `up` and `down` of a layer's experts. Names are relative to the layer's module.
#[derive(Clone, Copy)]
pub enum Storage {
    /// As linear layers of these names, under `experts.N`.
    Each([&'static str; 3]),
    /// As two tensors, `[experts, outputs, inputs]`. The first has the gate's outputs, and then those of `up`.
    Stacked([&'static str; 2]),
    /// As `[experts, inputs, outputs]`, with the gate's and `up`'s in turn, and with biases.
    Interleaved,
}

/// As most families were published, and as transformers 5 holds them.
pub const EACH: Storage = Storage::Each(["gate_proj", "up_proj", "down_proj"]);
pub const STACKED: Storage = Storage::Stacked(["experts.gate_up_proj", "experts.down_proj"]);

pub struct ExpertParts {
    pub module: &'static str,
    pub router: &'static str,
    /// Those that are read. The first is written.
    pub storages: &'static [Storage],
    pub count: usize,
    pub width: usize,
    pub routing: Routing,
}

impl ExpertParts {
    /// With the commonest names and routing. `width` is the field that has each expert's.
    pub fn read(fields: Fields, count: [&str; 2], width: &str) -> Result<Self> {
        fields.only("router_jitter_noise", 0.0)?;
        let count = fields.aliased_size(count)?;
        let chosen = fields.required_size("num_experts_per_tok")?;
        ensure!(count <= MOST_EXPERTS, "it has {count} experts in a layer, and at most {MOST_EXPERTS} are supported");
        ensure!(chosen <= count, "`num_experts_per_tok` is more than its {count} experts");
        let width = fields.required_size(width)?;
        let routing = Routing::top(chosen);
        Ok(Self { module: "mlp", router: "gate", storages: &[EACH, STACKED], count, width, routing })
    }

    pub fn build(&self, b: &mut Builder) -> Experts {
        let &Self { module, count: experts, width, .. } = self;
        let hidden = b.config.hidden;
        let has_bias = matches!(self.storages[0], Storage::Interleaved);
        let linear = b.delicate_linear(&format!("{module}.{}", self.router), experts, has_bias);
        let router =
            Router { linear, routing: self.routing.clone(), bias: None, experts, index: Some(b.next_router()) };
        // A model with fewer experts than the ranks that would spread them, such as a small teacher, keeps them all.
        let share = Some(b.config.division.experts).filter(|it| it.ranks <= experts);
        let held = Parts::even(experts, share.unwrap_or(Division::WHOLE.experts));
        let inner = b.even(width);
        b.expert_width = Some(width);
        let inner_of_each = Parts::chain(&vec![inner.clone(); held.own_length()]);
        let roles = [(0, "gate", width, hidden), (1, "up", width, hidden), (2, "down", hidden, width)];
        let [gate, up, down] = roles.map(|(role, name, outputs, inputs)| {
            let forms = |b: &Builder, end: &str| {
                self.storages.iter().map(|it| it.form(&b.name(module), role, experts, end)).collect()
            };
            let name = format!("{module}.experts.{name}_proj");
            let weight = b.tensor_in(&format!("{name}.weight"), &[experts * outputs, inputs], forms(b, ""));
            let bias = has_bias.then(|| b.tensor_in(&format!("{name}.bias"), &[experts * outputs], forms(b, "_bias")));
            bias.into_iter().chain([weight]).for_each(|id| b.spread(id, &held));
            if role == 2 {
                let weight = b.split(weight, 1, &inner);
                return Grouped { weight, bias: bias.filter(|_| b.is_leader()), experts: held.own_length() };
            }
            bias.into_iter().chain([weight]).for_each(|id| _ = b.split(id, 0, &inner_of_each));
            Grouped { weight, bias, experts: held.own_length() }
        });
        let activation = b.config.activation;
        let width = inner.own_length();
        let spread = Some(held).filter(|it| it.ranks() > 1);
        Experts { router, activation, width, spread, gate, up, down, shared: None, shared_gate: None }
    }
}

impl Storage {
    /// `role` is 0 for the gate, 1 for `up` and 2 for `down`. A bias's name has an `end`.
    fn form(self, module: &str, role: usize, experts: usize, end: &str) -> Form {
        let (names, part, inputs_first) = match self {
            Self::Each(names) => {
                return Form::Each { pattern: format!("{module}.experts.#.{}.weight", names[role]), experts };
            }
            Self::Stacked(names) => (names, Part::Half(role), false),
            Self::Interleaved => {
                (["experts.gate_up_proj", "experts.down_proj"], Part::EverySecond(role), end.is_empty())
            }
        };
        let name = format!("{module}.{}{end}", names[role / 2]);
        Form::Stacked(Stacked { name, experts, part: if role < 2 { part } else { Part::All }, inputs_first })
    }
}
