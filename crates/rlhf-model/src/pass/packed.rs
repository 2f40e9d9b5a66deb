//! The decoder's forward pass over a pack, as far as the head.

use anyhow::Result;
use candle_core::{DType, Tensor};
use rlhf_dist::Group;
use rlhf_kernels::{Activation, DeltaInput, Groups, Indices, Qkv, Rotation, Routes, Scan, Stack};

use crate::layers::{
    Attend, AttendSaved, Embedding, Forward, HeldExperts, Layout, Linear, Norm, Projection, Router, Runtime, Sorted,
};
use crate::model::Model;
use crate::params::Parts;
use crate::pass::cached::{Cached, Traffic};
use crate::pass::pack::Pack;
use crate::pass::routes::Prefix;
use crate::pass::slice::Slice;

/// Computes each part of the forward pass at once.
pub(crate) struct Packed<'a> {
    model: &'a Model,
    pub slice: Slice,
    rotations: Vec<Rotation>,
    scan: Option<Scan>,
    /// In a prompt pass, which cannot go backwards.
    cached: Option<Cached<'a>>,
    /// For each row that is computed, if the pass is to keep the routes or to take those that were kept.
    prefixes: Vec<Prefix>,
    layer: usize,
}

impl<'a> Packed<'a> {
    /// The ranks of `group` divide the tokens.
    pub fn new(model: &'a Model, pack: &Pack, group: Group) -> Result<Self> {
        let mut pass = Self::of_slice(model, Slice::new(model.config.heads, pack, group))?;
        pass.scan = model.config.recurs().then(|| Scan::new(pack.predecessors(), &[]));
        if model.replayed_tokens() > 0 {
            let all = Prefix::of_rows(&pack.tokens, &pack.predecessors());
            pass.prefixes = pass.slice.rows.clone().map_while(|row| all.get(row).copied()).collect();
        }
        Ok(pass)
    }

    /// A prompt pass, on this rank alone, with each layer's `tables`.
    pub fn with_cache(model: &'a Model, mut pack: Pack, tables: &'a [[Tensor; 2]], traffic: &Traffic) -> Result<Self> {
        let (cached, scan) = Cached::new(model.kernels(), tables, &pack, traffic, model.config.recurs())?;
        let fresh = Vec::from_iter(cached.fresh.iter().map(|&row| row as usize));
        let mut prefixes = Vec::new();
        if model.routes().recording.is_some() {
            let all = Prefix::of_rows(&pack.tokens, &pack.predecessors());
            prefixes.extend(fresh.iter().map(|&row| all[row]));
        }
        if cached.has_past() {
            pack.keep_rows(&fresh);
        }
        let pass = Self::of_slice(model, Slice::new(model.config.heads, &pack, Group::default()))?;
        Ok(Self { scan, cached: Some(cached), prefixes, ..pass })
    }

    fn of_slice(model: &'a Model, slice: Slice) -> Result<Self> {
        let rotations = model.ropes.iter().map(|rope| model.kernels().rotation(rope, &slice.positions));
        let rotations = rotations.collect::<Result<_, _>>()?;
        Ok(Self { model, slice, rotations, scan: None, cached: None, prefixes: Vec::new(), layer: 0 })
    }

    /// The head's input, `[outputs, hidden]`.
    pub fn infer(&mut self) -> Result<Tensor> {
        self.model.params.announce_pass()?;
        self.model.decoder.forward(&self.model.params, self, drop).map(|[_, features]| features)
    }

    /// Of the block that was last entered.
    pub fn layout(&self) -> Layout<'_> {
        let Slice { ulysses, predictors, counted, .. } = &self.slice;
        let wanted = (self.layer + 1 == self.model.config.layers).then_some(predictors);
        Layout { ulysses, rotations: &self.rotations, scan: self.scan.as_ref(), outputs: counted, wanted }
    }

    /// Runs a recurrent kernel, with states of this width from one of the layer's two tables.
    fn recur(
        &self,
        table: usize,
        width: usize,
        kernel: impl FnOnce(&Tensor, &Scan) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let scan = self.layout().scan()?;
        let states = self.model.kernels().zeros(&(scan.states(), width).into(), DType::F32)?;
        match &self.cached {
            Some(cached) => cached.scan((self.layer, table), &states, || kernel(&states, scan)),
            None => kernel(&states, scan),
        }
    }

    /// The host sorts, and so waits for a GPU. In return, each expert's product has its own size.
    fn sort(&self, router: &Router, routes: &Routes) -> Result<Groups> {
        let experts = routes.experts.flatten_all()?.to_vec1::<u32>()?;
        let chosen = router.routing.chosen;
        if let Some(index) = router.index.filter(|_| self.cached.is_some())
            && let Some(routes) = &mut self.model.routes().recording
        {
            let prefixes = self.wanted_prefixes().into_iter().flatten();
            prefixes.zip(experts.chunks(chosen)).for_each(|(prefix, experts)| routes.keep(*prefix, index, experts));
        }
        Ok(Groups::new(&experts, chosen, router.experts))
    }

    /// Of the block's wanted rows. One that only pads a slice has none.
    fn wanted_prefixes(&self) -> Vec<Option<&Prefix>> {
        match self.layout().wanted {
            Some(rows) => rows.iter().map(|&row| self.prefixes.get(row as usize)).collect(),
            None => (0..self.slice.tokens.len()).map(|row| self.prefixes.get(row)).collect(),
        }
    }
}

impl Forward for Packed<'_> {
    type Attended = AttendSaved;
    type Sorting = Sorted;

    fn runtime(&self) -> Runtime<'_> {
        self.model.runtime()
    }

    fn embed(&mut self, embedding: &Embedding) -> Result<Tensor> {
        embedding.forward(self.runtime(), &self.slice.tokens, &self.slice.positions)
    }

    fn enter(&mut self, layer: usize) {
        self.layer = layer;
    }

    fn select(&self, x: &Tensor) -> Result<Tensor> {
        self.layout().select(self.runtime(), x)
    }

    fn norm(&mut self, norm: Option<&Norm>, x: &Tensor, residual: Option<&Tensor>) -> Result<Tensor> {
        match norm {
            Some(norm) => norm.forward(self.runtime(), x, residual),
            None => residual.map_or(Ok(()), |residual| self.add(x, residual)).map(|()| x.clone()),
        }
    }

    fn add(&mut self, x: &Tensor, y: &Tensor) -> Result<()> {
        Ok(self.model.kernels().add(x, y)?)
    }

    fn sum_shares(&mut self, x: &Tensor) -> Result<()> {
        self.runtime().sum_shares(x)
    }

    fn linear(&mut self, linear: &Linear, x: &Tensor) -> Result<Tensor> {
        linear.forward(self.runtime(), x)
    }

    fn project(&mut self, projection: &Projection, x: &Tensor) -> Result<Vec<Tensor>> {
        projection.forward(self.runtime(), x)
    }

    fn activate(&mut self, activation: Activation, x: &Tensor, up: Option<&Tensor>) -> Result<Tensor> {
        Ok(self.model.kernels().activate(activation, x, up)?)
    }

    fn concatenate(&mut self, parts: &[Tensor]) -> Result<Tensor> {
        Ok(rlhf_kernels::concatenate(parts)?)
    }

    fn attend(&mut self, attend: &Attend, qkv: Qkv, biases: [Option<Tensor>; 3]) -> Result<(Tensor, AttendSaved)> {
        for (x, bias) in [&qkv.query, &qkv.key, &qkv.value].into_iter().zip(biases) {
            bias.map_or(Ok(()), |bias| self.add(x, &bias))?;
        }
        let Some(cached) = &self.cached else { return attend.forward(self.runtime(), qkv, self.layout(), Ok) };
        let exchange = |qkv| cached.exchange(self.layer, attend.cache(), qkv);
        let (all, saved) = attend.forward(self.runtime(), qkv, self.layout(), exchange)?;
        Ok((if cached.has_past() { self.model.kernels().gather(&all, &cached.fresh)? } else { all }, saved))
    }

    fn convolve(&mut self, x: &Tensor, weight: &Tensor) -> Result<Tensor> {
        let width = x.dim(1)? * (weight.dim(2)? - 1);
        self.recur(0, width, |states, scan| Ok(self.model.kernels().convolve(x, weight, states, scan)?))
    }

    fn delta_rule(&mut self, input: &DeltaInput) -> Result<Tensor> {
        self.recur(1, input.heads.state_width(), |states, scan| {
            Ok(self.model.kernels().delta_rule(input, states, scan)?)
        })
    }

    fn route(&mut self, router: &Router, x: &Tensor) -> Result<(Tensor, Routes)> {
        let rt = self.runtime();
        let chosen = router.routing.chosen;
        let mut given = None;
        if let Some(index) = router.index.filter(|_| self.cached.is_none() && !self.prefixes.is_empty()) {
            let routes = &self.model.routes().replayed;
            let experts = self.wanted_prefixes().into_iter().flat_map(|prefix| routes.get(prefix, index, chosen));
            given = Some(Tensor::from_iter(experts, x.device())?.reshape(((), chosen))?);
        }
        let logits = router.linear.forward_in(rt, x, DType::F32)?;
        let routes = rt.kernels.route(&logits, &router.routing(rt), given.as_ref())?;
        Ok((logits, routes))
    }

    fn dispatch(
        &mut self,
        router: &Router,
        _: Option<&Parts>,
        x: &Tensor,
        routes: &Routes,
    ) -> Result<(Tensor, Sorted)> {
        let groups = self.sort(router, routes)?;
        Ok((self.model.kernels().gather(x, &groups.tokens)?, Sorted { groups, served: None }))
    }

    fn consult(&mut self, router: &Router, held: HeldExperts, x: &Tensor, routes: &Routes) -> Result<(Tensor, Sorted)> {
        let rt = self.runtime();
        let groups = self.sort(router, routes)?;
        let (results, served) = held.consult(rt.kernels, x, &groups)?;
        rt.flops.add_linear(held.flops(served.input.dim(0)?));
        Ok((results, Sorted { groups, served: Some(served) }))
    }

    fn matmul_groups(
        &mut self,
        a: &Tensor,
        b: Stack,
        bias: Option<Tensor>,
        sorting: Option<&Sorted>,
    ) -> Result<Tensor> {
        let starts = sorting.map_or_else(|| Groups::equal(b.groups, a.dims()[0]), |it| it.groups.starts.clone());
        let c = self.runtime().matmul_groups(None, a, &b, &starts)?;
        Ok(bias.map_or(Ok(()), |bias| self.model.kernels().add_groups(&c, &bias, &starts)).map(|()| c)?)
    }

    fn combine(&mut self, x: &Tensor, weights: &Tensor, sorting: Option<&Sorted>) -> Result<Tensor> {
        let unsorted = Indices::from_iter(0..if sorting.is_some() { 0 } else { x.dim(0)? });
        Ok(self.model.kernels().combine(x, sorting.map_or(&unsorted, |it| &it.groups.places), weights)?)
    }
}
