//! The operations of one decoding step: each row's last token goes through the blocks and into the cache, and its next
//! token is drawn. They compute what a pass over a pack does.

use std::sync::Arc;

use anyhow::Result;
use candle_core::{DType, Shape, Tensor};
use rlhf_kernels::{Activation, CacheQkv, DeltaInput, Groups, Op, Qkv, Rotation, Routes, Stack};

use crate::layers::{Adapter, Attend, Embedding, Forward, HeldExperts, Linear, Norm, Projection, Router, Runtime};
use crate::model::Model;
use crate::params::Parts;
use crate::pass::buffers::Buffers;
use crate::pass::head::logits_of_each;

/// Turns each part of the forward pass into operations.
pub struct DecodeStep<'a> {
    model: &'a Model,
    buffers: &'a mut Buffers,
    rows: usize,
    sink: &'a mut dyn FnMut(Op) -> Result<()>,
    /// Of the products so far.
    flops: u64,
    layer: usize,
    rotations: Vec<Rotation>,
    /// The last block's, which the next norm adds to save a launch.
    residual: Option<Tensor>,
}

/// As [`Op::Dispatch`] leaves it.
pub struct Sorting {
    places: Tensor,
    starts: Option<Tensor>,
    /// The routing weights of every rank's rows, if those were gathered.
    gathered_weights: Option<Tensor>,
}

impl<'a> DecodeStep<'a> {
    /// `sink` runs or keeps each operation, whose weights are whole at that time. Gives the products' operations.
    pub fn run(
        model: &'a Model,
        buffers: &'a mut Buffers,
        rows: usize,
        sink: &'a mut dyn FnMut(Op) -> Result<()>,
    ) -> Result<u64> {
        buffers.begin(None);
        let logits = buffers.logits.narrow(0, 0, rows)?;
        let mut step = Self { model, buffers, rows, sink, flops: 0, layer: 0, rotations: Vec::new(), residual: None };
        let [_, features] = model.decoder.forward(&model.params, &mut step, drop)?;
        step.head_into(&features, &logits)?;
        step.emit(Op::Sample { logits })?;
        Ok(step.flops)
    }

    fn emit(&mut self, op: Op) -> Result<()> {
        self.flops += op.flops();
        (self.sink)(op)
    }

    /// As [`Model::apply_head`].
    fn head_into(&mut self, features: &Tensor, logits: &Tensor) -> Result<()> {
        let Model { decoder, params, .. } = self.model;
        let rows = self.rows;
        let Some(vocabulary) = &decoder.vocabulary else { return self.linear_into(&decoder.head, features, logits) };
        let group = params.ranks.tensor;
        let message = rows * vocabulary.length_on(0);
        let own = self.buffer_in(message, DType::F32)?;
        let all = self.buffer_in(group.size() * message, DType::F32)?;
        let filled = own.narrow(0, 0, rows * vocabulary.own_length())?.reshape((rows, ()))?;
        self.linear_into(&decoder.head, features, &filled)?;
        let parts = logits_of_each(vocabulary, &all, rows)?;
        self.together(move || group.all_gather_into(&[[&own, &all]]))?;
        self.emit(Op::Concatenate { out: logits.unsqueeze(1)?, parts })
    }

    fn together(&mut self, run: impl Fn() -> Result<()> + Send + Sync + 'static) -> Result<()> {
        self.emit(Op::Collective(Arc::new(run)))
    }

    /// The rows and routes of every rank that holds some of the experts, end to end.
    fn gather_rows(&mut self, x: &Tensor, routes: &Routes) -> Result<(Tensor, Routes)> {
        let group = self.model.params.ranks.experts;
        let rows = group.size() * self.rows;
        let mut room_like = |own: &Tensor| self.buffer_in((rows, own.dim(1)?), own.dtype());
        let all = room_like(x)?;
        let all_routes = Routes { experts: room_like(&routes.experts)?, weights: room_like(&routes.weights)? };
        let messages = [[x, &all], [&routes.experts, &all_routes.experts], [&routes.weights, &all_routes.weights]]
            .map(|message| message.map(Tensor::clone));
        self.together(move || group.all_gather_into(&messages.each_ref().map(<[Tensor; 2]>::each_ref)))?;
        Ok((all, all_routes))
    }

    fn buffer_in(&mut self, shape: impl Into<Shape>, dtype: DType) -> Result<Tensor> {
        self.buffers.take(self.rows, shape.into(), dtype)
    }

    fn buffer(&mut self, shape: impl Into<Shape>) -> Result<Tensor> {
        self.buffer_in(shape, self.model.kernels().precision())
    }

    /// Emits an operation whose result has this shape, and gives that.
    fn compute(&mut self, shape: impl Into<Shape>, op: impl FnOnce(Tensor) -> Op) -> Result<Tensor> {
        let out = self.buffer(shape)?;
        self.emit(op(out.clone())).map(|()| out)
    }

    /// As [`Linear::forward`].
    fn linear_into(&mut self, linear: &Linear, x: &Tensor, y: &Tensor) -> Result<()> {
        let rt = self.model.runtime();
        self.emit(Op::Matmul { c: y.clone(), a: x.clone(), b: linear.matrix(rt)?.t()? })?;
        if let Some(bias) = linear.bias {
            self.add(y, &rt.tensor(bias))?;
        }
        if let Some(Adapter { a, b, scale }) = linear.adapter {
            let down = rt.weight(a).t()?;
            let low_rank = self.compute((self.rows, down.columns()?), |c| Op::Matmul { c, a: x.clone(), b: down })?;
            self.emit(Op::MatmulAdd { c: y.clone(), scale, a: low_rank, b: rt.weight(b).t()? })?;
        }
        Ok(())
    }
}

impl Forward for DecodeStep<'_> {
    type Attended = ();
    type Sorting = Sorting;

    fn runtime(&self) -> Runtime<'_> {
        self.model.runtime()
    }

    fn embed(&mut self, embedding: &Embedding) -> Result<Tensor> {
        let Model { config, params, ropes, .. } = self.model;
        let (table, positions) =
            (params.tensor(embedding.tokens), embedding.positions.map(|table| params.tensor(table)));
        let x =
            self.compute((self.rows, config.hidden), |x| Op::Embed { x, table, first: embedding.first, positions })?;
        for rope in ropes.iter().cloned() {
            let [cos, sin] = [(); 2].map(|()| self.buffer_in((self.rows, rope.frequencies.elem_count()), DType::F32));
            let rotation = Rotation { cos: cos?, sin: sin?, head_size: rope.head_size };
            self.rotations.push(rotation.clone());
            self.emit(Op::Rotation { rotation, rope })?;
        }
        Ok(x)
    }

    fn enter(&mut self, layer: usize) {
        self.layer = layer;
        self.buffers.begin(Some(layer));
    }

    fn select(&self, x: &Tensor) -> Result<Tensor> {
        Ok(x.clone())
    }

    fn norm(&mut self, norm: Option<&Norm>, x: &Tensor, residual: Option<&Tensor>) -> Result<Tensor> {
        let residual = residual.cloned().or_else(|| self.residual.take());
        match norm.map(|norm| norm.weights(self.runtime())) {
            Some(norm) => self.compute(x.shape(), |out| Op::Norm { out, x: x.clone(), residual, norm }),
            None => residual.map_or(Ok(()), |residual| self.add(x, &residual)).map(|()| x.clone()),
        }
    }

    fn add(&mut self, x: &Tensor, y: &Tensor) -> Result<()> {
        self.emit(Op::Add { x: x.clone(), bias: y.clone() })
    }

    fn add_residual(&mut self, _: &Tensor, residual: &Tensor) -> Result<()> {
        self.residual = Some(residual.clone());
        Ok(())
    }

    fn linear(&mut self, linear: &Linear, x: &Tensor) -> Result<Tensor> {
        let (outputs, _) = linear.matrix(self.runtime())?.dims2()?;
        let y = self.buffer((self.rows, outputs))?;
        self.linear_into(linear, x, &y)?;
        self.scale(&y, linear.factor())
    }

    fn sum_shares(&mut self, x: &Tensor) -> Result<()> {
        let group = self.model.params.ranks.tensor;
        let x = x.clone();
        if group.size() > 1 { self.together(move || group.sum_in_place(&x)) } else { Ok(()) }
    }

    /// Uses one fused GEMM if the weights are adjacent in memory.
    fn project(&mut self, projection: &Projection, x: &Tensor) -> Result<Vec<Tensor>> {
        let first = &projection.linears[0];
        let fused = if projection.is_fused() {
            self.linear(first, x)?
        } else if let Some(weight) = self.model.params.fused_weight(first.weight) {
            let b = weight.t()?;
            self.compute((self.rows, b.columns()?), |c| Op::Matmul { c, a: x.clone(), b })?
        } else {
            return projection.linears.iter().map(|linear| self.linear(linear, x)).collect();
        };
        projection.columns(&fused)
    }

    fn activate(&mut self, activation: Activation, x: &Tensor, up: Option<&Tensor>) -> Result<Tensor> {
        self.compute(x.shape(), |out| Op::Activate { activation, out, x: x.clone(), up: up.cloned() })
    }

    fn concatenate(&mut self, parts: &[Tensor]) -> Result<Tensor> {
        let (outer, middle, _) = parts[0].dims3()?;
        let width = parts.iter().map(|part| part.dims()[2]).sum::<usize>();
        self.compute((outer, middle, width), |out| Op::Concatenate { out, parts: parts.into() })
    }

    fn attend(&mut self, attend: &Attend, mut projected: Qkv, mut biases: [Option<Tensor>; 3]) -> Result<(Tensor, ())> {
        let rt = self.model.runtime();
        let layer = self.layer;
        let shape = (self.rows, attend.heads.query_width());
        let mut head_norms = attend.norms.as_ref().map(|norms| norms.each_ref().map(|norm| norm.weights(rt)));
        // The cache's kernel normalises only a head at a time.
        let across_heads =
            head_norms.take_if(|norms| norms[0].weight.elem_count() != attend.heads.size || attend.own.is_some());
        let parts = [&mut projected.query, &mut projected.key].into_iter().zip(&mut biases);
        for ((part, bias), norm) in parts.zip(across_heads.into_iter().flatten()) {
            let x = self.flatten(part.unsqueeze(1)?)?;
            bias.take().map_or(Ok(()), |bias| self.add(&x, &bias))?;
            *part = self.compute(part.shape(), |out| Op::Norm { out, x, residual: None, norm })?;
        }
        for (part, own) in [&mut projected.query, &mut projected.key].into_iter().zip(attend.own.iter().flatten()) {
            let columns = own.own().iter().map(|columns| part.narrow(1, columns.start, columns.len())?.unsqueeze(1));
            *part = self.concatenate(&columns.collect::<Result<Vec<_>, _>>()?)?.squeeze(1)?;
        }
        let rotation = attend.rope.map(|rope| self.rotations[rope].clone());
        let write = |query| Op::CacheQkv(CacheQkv { query, layer, projected, biases, head_norms, rotation }.into());
        let query = self.compute(shape, write)?;
        let sinks = attend.sinks.map(|sinks| rt.tensor(sinks));
        Ok((self.compute(shape, |out| Op::AttendPaged { out, query, layer, sinks })?, ()))
    }

    fn convolve(&mut self, x: &Tensor, weight: &Tensor) -> Result<Tensor> {
        let layer = self.layer;
        self.compute(x.shape(), |out| Op::Convolve { out, x: x.clone(), weight: weight.clone(), layer })
    }

    fn delta_rule(&mut self, input: &DeltaInput) -> Result<Tensor> {
        let layer = self.layer;
        self.compute((self.rows, input.heads.value_width()), |out| Op::DeltaRule { out, input: input.clone(), layer })
    }

    fn route(&mut self, router: &Router, x: &Tensor) -> Result<(Tensor, Routes)> {
        let logits = self.buffer_in((self.rows, router.experts), DType::F32)?;
        let shape = (self.rows, router.routing.chosen);
        self.linear_into(&router.linear, x, &logits)?;
        let experts = match router.index.zip(self.buffers.routes.as_ref()) {
            Some((index, all)) => all.get(index)?.narrow(0, 0, self.rows)?,
            None => self.buffer_in(shape, DType::U32)?,
        };
        let routes = Routes { experts, weights: self.buffer_in(shape, DType::F32)? };
        let routing = router.routing(self.runtime());
        self.emit(Op::Route { routes: routes.clone(), logits: logits.clone(), routing }).map(|()| (logits, routes))
    }

    fn gathers_rows_for_experts(&self) -> bool {
        self.model.params.gathers_rows_for_experts()
    }

    fn dispatch(
        &mut self,
        router: &Router,
        spread: Option<&Parts>,
        x: &Tensor,
        routes: &Routes,
    ) -> Result<(Tensor, Sorting)> {
        let (x, routes) = if spread.is_some() { self.gather_rows(x, routes)? } else { (x.clone(), routes.clone()) };
        let first_expert = spread.map_or(0, Parts::start);
        let local_experts = spread.map_or(router.experts, Parts::own_length);
        let places = self.buffer_in(routes.experts.elem_count(), DType::U32)?;
        let starts = self.buffer_in((self.rows, local_experts + 1), DType::U32)?.get(0)?;
        let gathered_weights = spread.map(|_| routes.weights);
        let sorting = Sorting { places: places.clone(), starts: Some(starts.clone()), gathered_weights };
        let shape = (places.elem_count(), x.dim(1)?);
        let experts = routes.experts;
        Ok((self.compute(shape, |out| Op::Dispatch { out, places, starts, x, experts, first_expert })?, sorting))
    }

    /// On the CPU, where it costs nothing for the host to read the routes.
    fn consult(&mut self, _: &Router, held: HeldExperts, x: &Tensor, routes: &Routes) -> Result<(Tensor, Sorting)> {
        let kernels = self.model.params.kernels.clone();
        let x = x.clone();
        let chosen = routes.experts.clone();
        let pairs = chosen.elem_count();
        let out = self.buffer((pairs, x.dim(1)?))?;
        let places = self.buffer_in(pairs, DType::U32)?;
        let result = (out.clone(), Sorting { places: places.clone(), starts: None, gathered_weights: None });
        self.flops += held.flops(pairs);
        self.together(move || {
            let sorted = Groups::new(&chosen.flatten_all()?.to_vec1()?, chosen.dim(1)?, held.experts.length);
            out.slice_set(&held.consult(&*kernels, &x, &sorted)?.0, 0, 0)?;
            Ok(places.slice_set(sorted.places.tensor(kernels.device())?, 0, 0)?)
        })?;
        Ok(result)
    }

    fn matmul_groups(
        &mut self,
        a: &Tensor,
        b: Stack,
        bias: Option<Tensor>,
        sorting: Option<&Sorting>,
    ) -> Result<Tensor> {
        let c = self.buffer((a.dim(0)?, b.dims()[1]))?;
        let starts = sorting.and_then(|sorting| sorting.starts.clone());
        let op = Op::MatmulGroups { c: c.clone(), a: a.clone(), b, bias, starts };
        // There is room for every rank's pairs, and this rank multiplies only its share of them.
        let is_gathered = sorting.is_some_and(|sorting| sorting.gathered_weights.is_some());
        self.flops += op.flops() / if is_gathered { self.model.params.ranks.experts.size() as u64 } else { 1 };
        (self.sink)(op).map(|()| c)
    }

    fn combine(&mut self, x: &Tensor, weights: &Tensor, sorting: Option<&Sorting>) -> Result<Tensor> {
        let places = sorting.map(|sorting| sorting.places.clone());
        let gathered_weights = sorting.and_then(|sorting| sorting.gathered_weights.as_ref());
        let weights = gathered_weights.unwrap_or(weights).clone();
        let width = x.dim(1)?;
        if gathered_weights.is_none() {
            return self.compute((self.rows, width), |out| Op::Combine { out, x: x.clone(), places, weights });
        }
        // The ranks' sums stay in float32, so that the total is rounded once, as in the trainer.
        let sums = self.buffer_in((weights.dim(0)?, width), DType::F32)?;
        self.emit(Op::Combine { out: sums.clone(), x: x.clone(), places, weights })?;
        let total = self.buffer_in((self.rows, 1, width), DType::F32)?;
        let parts = vec![total.clone()];
        let group = self.model.params.ranks.experts;
        self.together(move || group.reduce_scatter_into(&sums, &total))?;
        Ok(self.compute((self.rows, 1, width), |out| Op::Concatenate { out, parts })?.squeeze(1)?)
    }
}
