//! The operations of one decoding step: each row's last token goes through the blocks and into the cache, and its next
//! token is drawn. They compute what a pass over a pack does.

use std::sync::Arc;

use anyhow::Result;
use candle_core::{DType, Shape, Tensor};
use rlhf_kernels::{Activation, CacheQkv, DeltaInput, Groups, Op, Qkv, Rotation, Routes, Stack};

use crate::layers::{Adapter, Attend, Embedding, Forward, HeldExperts, Linear, Norm, Projection, Router, Runtime};
use crate::model::Model;
use crate::pass::buffers::Buffers;
use crate::pass::head::logits_of_each;

/// Turns each part of the forward pass into operations.
pub struct DecodeStep<'a> {
    model: &'a Model,
    buffers: &'a mut Buffers,
    rows: usize,
    emit: &'a mut dyn FnMut(Op) -> Result<()>,
    layer: usize,
    rotations: Vec<Rotation>,
    /// The last block's, which the next norm adds to save a launch.
    residual: Option<Tensor>,
}

/// As [`Op::Dispatch`] leaves it.
pub struct Sorting {
    places: Tensor,
    starts: Option<Tensor>,
}

impl<'a> DecodeStep<'a> {
    /// `emit` runs or keeps each operation. Its weights are whole at that time.
    pub fn run(
        model: &'a Model,
        buffers: &'a mut Buffers,
        rows: usize,
        emit: &'a mut dyn FnMut(Op) -> Result<()>,
    ) -> Result<()> {
        buffers.begin(None);
        let logits = buffers.logits.narrow(0, 0, rows)?;
        let mut step = Self { model, buffers, rows, emit, layer: 0, rotations: Vec::new(), residual: None };
        let [_, features] = model.decoder.forward(&model.params, &mut step, drop)?;
        step.head_into(&features, &logits)?;
        (step.emit)(Op::Sample { logits })
    }

    /// As [`Model::apply_head`].
    fn head_into(&mut self, features: &Tensor, logits: &Tensor) -> Result<()> {
        let (Model { decoder, params, .. }, rows) = (self.model, self.rows);
        let Some(vocabulary) = &decoder.vocabulary else { return self.linear_into(&decoder.head, features, logits) };
        let (group, message) = (params.ranks.tensor, rows * vocabulary.length_on(0));
        let (own, all) = (self.buffer_in(message, DType::F32)?, self.buffer_in(group.size() * message, DType::F32)?);
        let filled = own.narrow(0, 0, rows * vocabulary.own_length())?.reshape((rows, ()))?;
        self.linear_into(&decoder.head, features, &filled)?;
        let parts = logits_of_each(vocabulary, &all, rows)?;
        self.together(move |_| group.all_gather_into(&all, &own))?;
        (self.emit)(Op::Concatenate { out: logits.unsqueeze(1)?, parts })
    }

    /// A collective that a graph can hold.
    fn together(&mut self, run: impl Fn(usize) -> Result<()> + Send + Sync + 'static) -> Result<()> {
        (self.emit)(Op::Collective { run: Arc::new(run), waits: false, flops: 0 })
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
        (self.emit)(op(out.clone())).map(|()| out)
    }

    /// As [`Linear::forward`].
    fn linear_into(&mut self, linear: &Linear, x: &Tensor, y: &Tensor) -> Result<()> {
        let rt = self.model.runtime();
        (self.emit)(Op::Matmul { c: y.clone(), a: x.clone(), b: linear.matrix(rt)?.t()? })?;
        if let Some(bias) = linear.bias {
            self.add(y, &rt.tensor(bias))?;
        }
        if let Some(Adapter { a, b, scale }) = linear.adapter {
            let first = rt.tensor(a).t()?;
            let low = self.compute((self.rows, first.dim(1)?), |c| Op::Matmul { c, a: x.clone(), b: first })?;
            (self.emit)(Op::MatmulAdd { c: y.clone(), scale, a: low, b: rt.tensor(b).t()? })?;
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
            (self.emit)(Op::Rotation { rotation, rope })?;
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
        (self.emit)(Op::Add { x: x.clone(), bias: y.clone() })
    }

    fn add_residual(&mut self, _: &Tensor, residual: &Tensor) -> Result<()> {
        self.residual = Some(residual.clone());
        Ok(())
    }

    fn linear(&mut self, linear: &Linear, x: &Tensor) -> Result<Tensor> {
        let y = self.buffer((self.rows, linear.matrix(self.runtime())?.dim(0)?))?;
        self.linear_into(linear, x, &y)?;
        self.scale(&y, linear.factor())
    }

    fn sum_shares(&mut self, x: &Tensor) -> Result<()> {
        let (group, x) = (self.model.params.ranks.tensor, x.clone());
        if group.size() > 1 { self.together(move |_| group.sum_in_place(&x)) } else { Ok(()) }
    }

    /// From one product, if the weights lie together.
    fn project(&mut self, projection: &Projection, x: &Tensor) -> Result<Vec<Tensor>> {
        let whole = match self.model.params.joint(projection.linears[0].weight).map(|joint| joint.t()).transpose()? {
            _ if projection.is_fused() => self.linear(&projection.linears[0], x)?,
            Some(b) => self.compute((self.rows, b.dim(1)?), |c| Op::Matmul { c, a: x.clone(), b })?,
            None => return projection.linears.iter().map(|linear| self.linear(linear, x)).collect(),
        };
        projection.columns(&whole)
    }

    fn activate(&mut self, activation: Activation, x: &Tensor, up: Option<&Tensor>) -> Result<Tensor> {
        self.compute(x.shape(), |out| Op::Activate { activation, out, x: x.clone(), up: up.cloned() })
    }

    fn concatenate(&mut self, parts: &[Tensor]) -> Result<Tensor> {
        let ((outer, middle, _), width) = (parts[0].dims3()?, parts.iter().map(|part| part.dims()[2]).sum::<usize>());
        self.compute((outer, middle, width), |out| Op::Concatenate { out, parts: parts.into() })
    }

    fn attend(&mut self, attend: &Attend, mut projected: Qkv, mut biases: [Option<Tensor>; 3]) -> Result<(Tensor, ())> {
        let (rt, layer, shape) = (self.model.runtime(), self.layer, (self.rows, attend.heads.query_width()));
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
        let (query, sinks) = (self.compute(shape, write)?, attend.sinks.map(|sinks| rt.tensor(sinks)));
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
        let (logits, shape) =
            (self.buffer_in((self.rows, router.experts), DType::F32)?, (self.rows, router.routing.chosen));
        self.linear_into(&router.linear, x, &logits)?;
        let experts = match router.index.zip(self.buffers.routes.as_ref()) {
            Some((index, all)) => all.get(index)?.narrow(0, 0, self.rows)?,
            None => self.buffer_in(shape, DType::U32)?,
        };
        let (routes, routing) =
            (Routes { experts, weights: self.buffer_in(shape, DType::F32)? }, router.routing(self.runtime()));
        (self.emit)(Op::Route { routes: routes.clone(), logits: logits.clone(), routing }).map(|()| (logits, routes))
    }

    fn dispatch(&mut self, router: &Router, x: &Tensor, Routes { experts, .. }: &Routes) -> Result<(Tensor, Sorting)> {
        let (places, experts) = (self.buffer_in(experts.elem_count(), DType::U32)?, experts.clone());
        let starts = self.buffer_in((self.rows, router.experts + 1), DType::U32)?.get(0)?;
        let (shape, sorting) =
            ((places.elem_count(), x.dim(1)?), Sorting { places: places.clone(), starts: Some(starts.clone()) });
        Ok((self.compute(shape, |out| Op::Dispatch { out, places, starts, x: x.clone(), experts })?, sorting))
    }

    fn consult(&mut self, _: &Router, held: HeldExperts, x: &Tensor, routes: &Routes) -> Result<(Tensor, Sorting)> {
        let kernels = self.model.params.kernels.clone();
        let (x, chosen, pairs) = (x.clone(), routes.experts.clone(), routes.experts.elem_count());
        let (out, places) = (self.buffer((pairs, x.dim(1)?))?, self.buffer_in(pairs, DType::U32)?);
        let (flops, result) = (held.flops(pairs), (out.clone(), Sorting { places: places.clone(), starts: None }));
        // Rows that only pad the step stay here.
        let run = move |rows: usize| {
            let ids = chosen.narrow(0, 0, rows)?.flatten_all()?.to_vec1()?;
            let sorted = Groups::new(&ids, chosen.dim(1)?, held.experts.length);
            out.slice_set(&held.consult(&*kernels, &x, &sorted)?.0, 0, 0)?;
            let padded = sorted.places.iter().copied().chain(std::iter::repeat(0)).take(pairs);
            Ok(places.slice_set(&Tensor::from_iter(padded, kernels.device())?, 0, 0)?)
        };
        (self.emit)(Op::Collective { run: Arc::new(run), waits: true, flops }).map(|()| result)
    }

    fn matmul_groups(
        &mut self,
        a: &Tensor,
        b: Stack,
        bias: Option<Tensor>,
        sorting: Option<&Sorting>,
    ) -> Result<Tensor> {
        let starts = sorting.and_then(|sorting| sorting.starts.clone());
        self.compute((a.dim(0)?, b.dims()[1]), |c| Op::MatmulGroups { c, a: a.clone(), b, bias, starts })
    }

    fn combine(&mut self, x: &Tensor, weights: &Tensor, sorting: Option<&Sorting>) -> Result<Tensor> {
        let (places, weights) = (sorting.map(|sorting| sorting.places.clone()), weights.clone());
        self.compute((self.rows, x.dim(1)?), |out| Op::Combine { out, x: x.clone(), places, weights })
    }
}
