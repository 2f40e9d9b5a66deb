//! Builds linear layers, the head among them, with their tensor-parallel partitions and their LoRA adapters.

use super::{Builder, Head, Training};
use crate::arch::lora::{Adaptable, AdaptedModule, AdapterSize, Coverage, Lora};
use crate::layers::{Adapter, Embedding, Linear};
use crate::names::LANGUAGE_HEAD;
use crate::params::form::StoredForm;
use crate::params::{AxisPartition, Init, ParamId};

impl<'a> Builder<'a> {
    pub(super) fn head(&mut self, embedding: &Embedding, module: &str) -> Linear {
        let linear = |weight, bias| Linear { weight, bias, inputs_first: false, adapter: None, is_redundant: false };
        let table = &mut self.declared.specs[embedding.table.weight.0];
        // With tied weights, a checkpoint may store the embedding under the head's name.
        table.alias = Some(LANGUAGE_HEAD);
        let shape = table.shape.clone();
        let vocabulary = table.split.parts.clone();
        let embedding_name = table.name.clone();
        let outputs = match self.head {
            Head::Language => {
                let adapter_size = self.adapter_size(vec!["lm_head".into()], Coverage::ByName, 1);
                // As in peft, LoRA on either of two tied modules leaves the other as it is.
                let is_saved = |name: &str| self.lora().is_some_and(|lora| lora.saves(name));
                if self.config.tied && adapter_size.is_none() && !is_saved(LANGUAGE_HEAD) && !is_saved(&embedding_name)
                {
                    return linear(embedding.table.weight, None);
                }
                let mut head = linear(self.weight("lm_head", &shape), None);
                head.adapter = adapter_size.map(|size| self.adapter("lm_head", &head, size, false));
                return self.split_outputs(head, &vocabulary);
            }
            Head::Value | Head::Score => 1,
            Head::Labels(labels) => labels,
        };
        let trainable = *self.training != Training::Frozen;
        let init = if self.config.is_classifier { Init::Stored } else { Init::Zeros };
        let module = if self.head == Head::Score { "score" } else { module };
        let weight = self.spec(&format!("{module}.weight"), &[outputs, shape[1]], init, trainable);
        // In every family, the head of a sequence classifier such as a reward model has this name, and no bias.
        self.declared.specs[weight.0].alias = Some("score.weight");
        if self.head == Head::Score {
            return linear(weight, None);
        }
        let bias = self.spec(&format!("{module}.bias"), &[outputs], Init::StoredOrZeros, trainable);
        linear(weight, Some(bias))
    }

    /// A column-parallel linear layer: each rank computes its part of the `outputs`.
    pub fn column_parallel(&mut self, module: &str, inputs: usize, outputs: &AxisPartition, bias: bool) -> Linear {
        let linear = self.replicated_linear(module, inputs, outputs.length, bias);
        self.split_outputs(linear, outputs)
    }

    pub fn split_outputs(&mut self, linear: Linear, outputs: &AxisPartition) -> Linear {
        self.split(linear.weight, usize::from(linear.inputs_first), outputs);
        if let Some(bias) = linear.bias {
            self.split(bias, 0, outputs);
        }
        if let Some(adapter) = linear.adapter {
            self.split(adapter.b, 0, outputs);
        }
        linear
    }

    /// A row-parallel linear layer back to the residual stream: each rank has its part of the `inputs`.
    pub fn row_parallel(&mut self, module: &str, inputs: &AxisPartition, bias: bool) -> Linear {
        let linear = self.replicated_linear(module, inputs.length, self.config.hidden, bias);
        self.split_inputs(linear, inputs)
    }

    /// Makes a linear layer row-parallel.
    pub fn split_inputs(&mut self, linear: Linear, inputs: &AxisPartition) -> Linear {
        self.split(linear.weight, usize::from(!linear.inputs_first), inputs);
        if let Some(adapter) = linear.adapter {
            self.split(adapter.a, 1, inputs);
        }
        let bias = if self.is_leader() { linear.bias } else { None };
        Linear { bias, is_redundant: inputs.is_redundant(), ..linear }
    }

    /// A linear layer that every rank holds whole.
    pub fn replicated_linear(&mut self, module: &str, inputs: usize, outputs: usize, bias: bool) -> Linear {
        self.linear(module, [outputs, inputs], bias, Coverage::AnyTarget)
    }

    /// A linear layer of `[outputs, inputs]`, with an adapter if a LoRA target selects it.
    pub fn linear(&mut self, module: &str, shape: [usize; 2], bias: bool, coverage: Coverage) -> Linear {
        let mut linear = self.linear_without_adapter(module, shape, bias);
        let size = self.adapter_size(vec![module.into()], coverage, 1);
        linear.adapter = size.map(|size| self.adapter(module, &linear, size, false));
        linear
    }

    fn linear_without_adapter(&mut self, module: &str, [outputs, inputs]: [usize; 2], bias: bool) -> Linear {
        let inputs_first = self.inputs_first;
        let weight = self.weight(module, &if inputs_first { [inputs, outputs] } else { [outputs, inputs] });
        let bias = bias.then(|| self.tensor(&format!("{module}.bias"), &[outputs]));
        Linear { weight, bias, inputs_first, adapter: None, is_redundant: false }
    }

    /// A router's linear layer, which is never quantized. `peft_module` is its name in transformers 5.
    pub fn router_linear(&mut self, module: &str, peft_module: &str, outputs: usize, bias: bool) -> Linear {
        let mut linear = self.linear_without_adapter(module, [outputs, self.config.hidden], bias);
        self.declared.specs[linear.weight.0].stays_dense = true;
        let size = self.adapter_size(vec![peft_module.into(), module.into()], Coverage::WithExperts, 1);
        linear.adapter = size.map(|size| self.adapter(peft_module, &linear, size, true));
        linear
    }

    pub(super) fn lora(&self) -> Option<&'a Lora> {
        if let Training::Lora(lora) = self.training { Some(lora) } else { None }
    }

    /// Declares a module that can have an adapter, and returns the size of its adapter if it has one.
    pub fn adapter_size(&mut self, names: Vec<String>, coverage: Coverage, projections: usize) -> Option<AdapterSize> {
        let names = names.iter().map(|name| self.full_name(name)).collect();
        let module = Adaptable { names, coverage, projections };
        let size = self.lora()?.size_for(&module);
        self.adaptable.push(module);
        size
    }

    /// An adapter for `linear`. `is_parameter` says that peft must target its weight, and not its module.
    fn adapter(&mut self, module: &str, linear: &Linear, size: AdapterSize, is_parameter: bool) -> Adapter {
        let Linear { weight, inputs_first, .. } = *linear;
        let shape = &self.declared.specs[weight.0].shape;
        let inputs = shape[usize::from(!inputs_first)];
        let outputs = shape[usize::from(inputs_first)];
        let a = self.adapter_matrix(&format!("{module}.lora_A.weight"), [size.rank, inputs], Init::Uniform, None);
        let b = self.adapter_matrix(&format!("{module}.lora_B.weight"), [outputs, size.rank], Init::Zeros, None);
        let name = self.full_name(module);
        let parameter = is_parameter.then(|| format!("{name}.weight"));
        let weights_and_b = vec![[weight, b]];
        self.add_adapted(AdaptedModule { name, parameter, size, experts: 1, inputs_first, a, weights_and_b });
        Adapter { a, b, scale: size.scale() }
    }

    /// One of an adapter's two matrices. `forms` says how it is stored, if not as it is.
    pub fn adapter_matrix(
        &mut self,
        name: &str,
        shape: [usize; 2],
        init: Init,
        forms: Option<Vec<StoredForm>>,
    ) -> ParamId {
        let id = self.spec(name, &shape, init, true);
        if let Some(forms) = forms {
            self.declared.specs[id.0].forms = forms;
        }
        id
    }

    pub fn add_adapted(&mut self, module: AdaptedModule) {
        self.declared.adapted.push(module);
    }
}
