//! Times the kernels that only some model families use. Sizes that the model does not have are given typical values.

use anyhow::Result;
use candle_core::{DType, Tensor};

use super::{SEQUENCE, Timer};
use crate::check::ModelShape;
use crate::{
    AttentionOutput, CacheKind, DecodeBatch, DecodeRow, DeltaHeads, DeltaInput, DeltaParameterGradients, ExpertGroups,
    Filter, InputToken, Kernels, MambaHeads, MambaInput, MambaParameterGradients, Op, Predecessor, Routing, Sampling,
    Scan, Stack,
};

const EXPERTS: usize = 32;
const TOP_K: usize = 4;
const TAPS: usize = 4;

impl Timer<'_> {
    pub(super) fn sinks(&mut self) -> Result<()> {
        let heads = self.model.heads;
        let output = self.activations(heads.query_width())?;
        let sinks = self.inputs.floats(&[heads.query], 1.0)?;
        let log_sum_exp = self.inputs.floats(&[heads.query, self.tokens], 9.0)?.t()?;
        let d_sinks = sinks.copy()?;
        let attended = || AttentionOutput { output: output.clone(), log_sum_exp: log_sum_exp.clone() };
        self.measure("sink_backward", "", 0, &[&output; 2], |k| {
            k.sink_backward(&output, &attended(), &sinks, &d_sinks)
        })?;
        self.measure("sink", "", 0, &[&output; 2], |k| k.sink(attended(), &sinks))
    }

    pub(super) fn experts(&mut self) -> Result<()> {
        let ModelShape { hidden, intermediate, .. } = self.model;
        let tokens = self.tokens;
        let logits = self.inputs.floats(&[tokens, EXPERTS], 1.0)?;
        let routing = Routing::top(TOP_K);
        let routes = self.inputs.reference.route(&logits, &routing, None)?;
        self.measure("route", "", 0, &[&logits], |k| k.route(&logits, &routing, None))?;
        self.measure("route_backward", "", 0, &[&logits; 2], |k| {
            k.route_backward(&routes.weights, &logits, &routing, &routes.experts)
        })?;

        let ExpertGroups { starts, places, .. } =
            ExpertGroups::new(&routes.experts.flatten_all()?.to_vec1()?, TOP_K, EXPERTS);
        let width = intermediate.div_ceil(TOP_K);
        let x = self.activations(hidden)?;
        let pairs = self.inputs.activations(&[places.len(), hidden], 1.0)?;
        let d = self.inputs.activations(&[places.len(), width], 1.0)?;
        let matrix = self.inputs.floats(&[EXPERTS * width, hidden], 1.0)?;
        let weights = Stack::new(matrix.to_dtype(x.dtype())?, EXPERTS).t();
        let d_weights = Stack::new(matrix.clone(), EXPERTS);
        let flops = 2 * pairs.elem_count() * width;
        self.measure("matmul_groups", "", flops, &[&pairs, weights.matrix.storage(), &d], |k| {
            k.matmul_groups(None, &pairs, &weights, &starts)
        })?;
        let moved = [&pairs, &d, &matrix, &matrix];
        self.measure("matmul_groups_backward", "", flops, &moved, |k| {
            k.matmul_groups_backward(&d_weights, &d, &pairs, &starts)
        })?;
        let biases = self.inputs.floats(&[EXPERTS * width], 1.0)?;
        self.measure("add_groups", "", 0, &[&d; 2], |k| k.add_groups(&d, &biases, &starts))?;
        self.measure("add_groups_backward", "", 0, &[&d], |k| k.add_groups_backward(&biases, &d, &starts))?;
        self.measure("combine", "", 0, &[&pairs, &x], |k| k.combine(&pairs, &places, &routes.weights))?;
        self.measure("combine_backward", "", 0, &[&pairs, &pairs, &x], |k| {
            k.combine_backward(&x, &pairs, &places, &routes.weights)
        })?;

        let mut batch = DecodeBatch::new(self.kernels, &[CacheKind::State([1, 0])], [1, 1], None)?;
        let table = Tensor::zeros((1, 1), DType::F32, x.device())?;
        let row = DecodeRow {
            token: InputToken::Known(0),
            previous: Default::default(),
            position: 0,
            pages: Vec::new(),
            window_pages: Vec::new(),
            state: 0,
            uniform: 0.0,
            sampling: Sampling::GREEDY,
        };
        batch.fill(self.kernels, &[[table.clone(), table]], vec![row])?;
        let dispatch = Op::Dispatch {
            out: pairs.clone(),
            places: Tensor::zeros(places.len(), DType::U32, x.device())?,
            starts: Tensor::zeros(EXPERTS + 1, DType::U32, x.device())?,
            x: x.clone(),
            experts: routes.experts,
            first_expert: 0,
        };
        self.measure("dispatch", "", 0, &[&pairs, &x], |k| k.decode(&dispatch, &batch))?;
        let concatenate = Op::Concatenate { out: pairs.reshape((tokens, 1, ()))?, parts: vec![x.unsqueeze(1)?; TOP_K] };
        self.measure("concatenate", "", 0, &[&pairs; 2], |k| k.decode(&concatenate, &batch))
    }

    pub(super) fn recurrences(&mut self) -> Result<()> {
        let size = self.model.hidden.min(DeltaHeads::MAX_SIZE);
        let heads = DeltaHeads {
            key: self.model.hidden / size,
            value: self.model.hidden / size,
            key_size: size,
            value_size: size,
        };
        let before =
            |row: usize| if row.is_multiple_of(SEQUENCE) { Predecessor::Nothing } else { Predecessor::Row(row - 1) };
        let scan = Scan::new((0..self.tokens).map(before).collect(), &[]);
        let x = self.activations(heads.width())?;
        let weight = self.inputs.floats(&[heads.width(), 1, TAPS], 1.0)?;
        let states = self.inputs.floats(&[scan.states(), (TAPS - 1) * heads.width()], 1.0)?;
        let d_weight = weight.copy()?;
        let filter = Filter { weight, dilation: 1 };
        self.measure("convolve", "", 0, &[&x; 2], |k| k.convolve(&x, &filter, &states, &scan))?;
        self.measure("convolve_backward", "", 0, &[&x; 3], |k| {
            k.convolve_backward(&x, &x, &filter, &scan, Some(&d_weight))
        })?;

        let gates = self.activations(heads.value)?;
        let rates = self.inputs.floats(&[heads.value], 1.0)?;
        let input = DeltaInput {
            heads,
            qkv: x.clone(),
            interval: gates.clone(),
            strength: gates,
            log_rate: rates.clone(),
            interval_bias: rates,
        };
        let states = self.inputs.floats(&[scan.states(), heads.state_width()], 1.0)?;
        let d = self.activations(heads.value_width())?;
        let flops = 6 * self.tokens * heads.state_width();
        self.measure("delta_rule", "", flops, &[&x, &d], |k| k.delta_rule(&input, &states, &scan))?;
        self.measure("delta_rule_backward", "", 2 * flops, &[&x, &x, &d], |k| {
            k.delta_rule_backward(&d, &input, &scan, DeltaParameterGradients::default())
        })?;
        self.selective_scan(&scan)
    }

    fn selective_scan(&mut self, scan: &Scan) -> Result<()> {
        let hidden = self.model.hidden;
        let size = hidden.min(64);
        let heads_per_group = (2 * hidden / size).min(16);
        let groups = 2 * hidden / size / heads_per_group;
        let heads = MambaHeads { heads: groups * heads_per_group, size, groups, state_size: hidden.min(128) };
        let xbc = self.activations(heads.width())?;
        let parameters = self.inputs.floats(&[heads.heads], 1.0)?;
        let input = MambaInput {
            heads,
            xbc: xbc.clone(),
            interval: self.activations(heads.heads)?,
            log_rate: parameters.clone(),
            interval_bias: parameters.clone(),
            skip: parameters,
            interval_limits: [0.0, f32::INFINITY],
        };
        let states = self.inputs.floats(&[scan.states(), heads.state_width()], 1.0)?;
        let d = self.activations(heads.inner_width())?;
        let flops = 4 * self.tokens * heads.state_width();
        self.measure("selective_scan", "", flops, &[&xbc, &d], |k| k.selective_scan(&input, &states, scan))?;
        self.measure("selective_scan_backward", "", 2 * flops, &[&xbc, &xbc, &d], |k| {
            k.selective_scan_backward(&d, &input, scan, MambaParameterGradients::default())
        })
    }
}
