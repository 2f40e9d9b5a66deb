//! Builds the operations of one decode step. Each sequence's last token goes through the blocks and into the KV cache,
//! and its next token is sampled. The operations compute the same as a forward pass over a packed batch.

use std::sync::Arc;

use anyhow::Result;
use candle_core::{DType, Shape, Tensor};
use rlhf_kernels::{
    Activation, BlockSelection, CacheQkv, DeltaInput, ExpertGroups, Filter, Indices, MambaInput, NgramHash,
    NormWeights, Op, Qkv, Rotation, Routes, Stack,
};

use crate::layers::{
    Adapter, CoreAttention, Embedding, Forward, IndexerOutput, Linear, LocalExperts, Norm, Projection, Router, Runtime,
    SavedTypes, Table,
};
use crate::model::Model;
use crate::params::AxisPartition;
use crate::pass::buffers::DecodeBuffers;
use crate::pass::head::logits_by_rank;

/// The [`Forward`] that emits an [`Op`] for each part of the forward pass.
pub struct DecodeStep<'a> {
    model: &'a Model,
    buffers: &'a mut DecodeBuffers,
    rows: usize,
    sink: &'a mut dyn FnMut(Op) -> Result<()>,
    /// The FLOPs of the GEMMs that have been emitted.
    flops: u64,
    /// The rotation of each row, for each of the model's RoPE tables.
    rotations: Vec<Rotation>,
}

/// A decode step has no backward pass.
pub enum DecodeSaved {}

impl SavedTypes for DecodeSaved {
    type Attention = ();
    type Dispatch = DecodeDispatch;
}

/// The results of [`Op::Dispatch`].
pub struct DecodeDispatch {
    places: Tensor,
    starts: Option<Tensor>,
    /// The routing weights of every rank's rows, if the rows were all-gathered.
    gathered_weights: Option<Tensor>,
}

impl<'a> DecodeStep<'a> {
    /// Emits the operations of a step with `rows` rows, and returns their FLOPs. `sink` runs or stores each operation,
    /// and is called while that operation's weights are unsharded.
    pub fn run(
        model: &'a Model,
        buffers: &'a mut DecodeBuffers,
        rows: usize,
        sink: &'a mut dyn FnMut(Op) -> Result<()>,
    ) -> Result<u64> {
        buffers.begin(None);
        let logits = buffers.logits.narrow(0, 0, rows)?;
        let mut step = Self { model, buffers, rows, sink, flops: 0, rotations: Vec::new() };
        step.compute_rotations()?;
        let (features, _) = model.decoder.forward(&model.params, &mut step, drop)?;
        step.head_into(&features, &logits)?;
        if let Some(cap) = model.decoder.logit_cap {
            step.emit(Op::Activate {
                activation: Activation::SoftCap(cap),
                out: logits.clone(),
                x: logits.clone(),
                up: None,
            })?;
        }
        step.emit(Op::Sample { logits })?;
        Ok(step.flops)
    }

    fn emit(&mut self, op: Op) -> Result<()> {
        self.flops += op.flops();
        (self.sink)(op)
    }

    fn compute_rotations(&mut self) -> Result<()> {
        for rope in self.model.ropes.iter().cloned() {
            let shape = (self.rows, rope.frequencies.elem_count());
            let cos = self.buffer_in(shape, DType::F32)?;
            let sin = self.buffer_in(shape, DType::F32)?;
            let rotation = Rotation { cos, sin, head_size: rope.head_size };
            self.rotations.push(rotation.clone());
            self.emit(Op::Rotation { rotation, rope })?;
        }
        Ok(())
    }

    /// Emits the head, and gathers its logits if it is tensor-parallel.
    fn head_into(&mut self, features: &Tensor, logits: &Tensor) -> Result<()> {
        let Model { decoder, params, .. } = self.model;
        let rows = self.rows;
        let Some(vocabulary) = &decoder.vocabulary else { return self.linear_into(&decoder.head, features, logits) };
        let group = params.ranks.tensor;
        // The first rank has the largest part of the vocabulary, and the others' messages are padded to its length.
        let message_length = rows * vocabulary.length_on(0);
        let message = self.buffer_in(message_length, DType::F32)?;
        let gathered = self.buffer_in(group.size() * message_length, DType::F32)?;
        let local_logits = message.narrow(0, 0, rows * vocabulary.local_length())?.reshape((rows, ()))?;
        self.linear_into(&decoder.head, features, &local_logits)?;
        let parts = logits_by_rank(vocabulary, &gathered, rows)?;
        self.emit_collective(move || group.all_gather_into(&[[&message, &gathered]]))?;
        self.emit(Op::Concatenate { out: logits.unsqueeze(1)?, parts })
    }

    fn emit_collective(&mut self, run: impl Fn() -> Result<()> + Send + Sync + 'static) -> Result<()> {
        self.emit(Op::Collective(Arc::new(run)))
    }

    /// All-gathers the rows and their routes over the expert-parallel group.
    fn all_gather_rows(&mut self, x: &Tensor, routes: &Routes) -> Result<(Tensor, Routes)> {
        let group = self.model.params.ranks.experts;
        let rows = group.size() * self.rows;
        let mut buffer_like = |local: &Tensor| self.buffer_in((rows, local.dim(1)?), local.dtype());
        let all = buffer_like(x)?;
        let all_routes = Routes { experts: buffer_like(&routes.experts)?, weights: buffer_like(&routes.weights)? };
        let messages = [[x, &all], [&routes.experts, &all_routes.experts], [&routes.weights, &all_routes.weights]]
            .map(|message| message.map(Tensor::clone));
        self.emit_collective(move || group.all_gather_into(&messages.each_ref().map(<[Tensor; 2]>::each_ref)))?;
        Ok((all, all_routes))
    }

    fn buffer_in(&mut self, shape: impl Into<Shape>, dtype: DType) -> Result<Tensor> {
        self.buffers.take(self.rows, shape.into(), dtype)
    }

    fn buffer(&mut self, shape: impl Into<Shape>) -> Result<Tensor> {
        self.buffer_in(shape, self.model.kernels().precision())
    }

    /// Takes a buffer of this shape, emits the operation that fills it, and returns the buffer.
    fn compute(&mut self, shape: impl Into<Shape>, op: impl FnOnce(Tensor) -> Op) -> Result<Tensor> {
        let out = self.buffer(shape)?;
        self.emit(op(out.clone()))?;
        Ok(out)
    }

    /// Adds `bias` to `x`, which may be a column range, and normalises each whole row.
    fn norm_across_heads(&mut self, x: &Tensor, bias: Option<Tensor>, norm: NormWeights) -> Result<Tensor> {
        let shape = x.shape();
        let x = self.flatten(x.unsqueeze(1)?)?;
        if let Some(bias) = bias {
            self.add(&x, &bias)?;
        }
        self.compute(shape, |out| Op::Norm { out, x, residual: None, norm })
    }

    /// Copies this rank's columns of `x` into a contiguous tensor.
    fn local_columns(&mut self, x: &Tensor, partition: &AxisPartition) -> Result<Tensor> {
        let mut views = Vec::new();
        for columns in partition.local_ranges() {
            views.push(x.narrow(1, columns.start, columns.len())?.unsqueeze(1)?);
        }
        Ok(self.concatenate(&views)?.squeeze(1)?)
    }

    /// Emits the decode counterpart of [`Linear::forward`], which writes to `y`.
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
    type Saved = DecodeSaved;

    fn runtime(&self) -> Runtime<'_> {
        self.model.runtime()
    }

    fn embed(&mut self, embedding: &Embedding) -> Result<Tensor> {
        let params = &self.model.params;
        let table = params.tensor(embedding.table.weight);
        let first = embedding.table.first_row;
        let positions = embedding.positions.map(|table| params.tensor(table));
        self.compute((self.rows, table.dim(1)?), |x| Op::Embed { x, table, first, positions })
    }

    fn embed_ngrams(&mut self, table: &Table, hash: &Arc<NgramHash>) -> Result<(Tensor, Indices)> {
        let first = table.first_row;
        let table = self.model.params.tensor(table.weight);
        let shape = (self.rows, hash.heads() * table.dim(1)?);
        let embedded = self.compute(shape, |out| Op::EmbedNgrams { out, table, first, hash: hash.clone() })?;
        Ok((embedded, Indices::default()))
    }

    fn enter_block(&mut self, layer: usize) {
        self.buffers.begin(Some(layer));
    }

    fn select_output_rows(&self, x: &Tensor) -> Result<Tensor> {
        Ok(x.clone())
    }

    fn norm(&mut self, norm: Option<&Norm>, x: &Tensor, residual: Option<&Tensor>) -> Result<Tensor> {
        let residual = residual.cloned();
        if let Some(norm) = norm {
            let norm = norm.weights(self.runtime());
            return self.compute(x.shape(), |out| Op::Norm { out, x: x.clone(), residual, norm });
        }
        if let Some(residual) = residual {
            self.add(x, &residual)?;
        }
        Ok(x.clone())
    }

    fn add(&mut self, x: &Tensor, y: &Tensor) -> Result<()> {
        self.emit(Op::Add { x: x.clone(), bias: y.clone() })
    }

    fn linear(&mut self, linear: &Linear, x: &Tensor) -> Result<Tensor> {
        let (outputs, _) = linear.matrix(self.runtime())?.dims2()?;
        let y = self.buffer((self.rows, outputs))?;
        self.linear_into(linear, x, &y)?;
        self.scale(&y, linear.factor())
    }

    fn linear_in_float32(&mut self, linear: &Linear, x: &Tensor) -> Result<Tensor> {
        let (outputs, _) = linear.matrix(self.runtime())?.dims2()?;
        let y = self.buffer_in((self.rows, outputs), DType::F32)?;
        self.linear_into(linear, x, &y)?;
        Ok(y)
    }

    fn all_reduce(&mut self, x: &Tensor) -> Result<()> {
        let group = self.model.params.ranks.tensor;
        let x = x.clone();
        if group.size() > 1 { self.emit_collective(move || group.all_reduce_in_place(&x)) } else { Ok(()) }
    }

    /// Uses one fused GEMM if the weights are adjacent in memory, and there are no biases to add.
    fn project(&mut self, projection: &Projection, x: &Tensor) -> Result<Vec<Tensor>> {
        let first = &projection.linears[0];
        let fused = if projection.is_fused() {
            self.linear(first, x)?
        } else if let Some(weight) = self.model.params.fused_weight(first.weight)
            && projection.linears.iter().all(|linear| linear.bias.is_none())
        {
            let b = weight.t()?;
            self.compute((self.rows, b.columns()?), |c| Op::Matmul { c, a: x.clone(), b })?
        } else {
            return projection.linears.iter().map(|linear| self.linear(linear, x)).collect();
        };
        projection.columns(&fused)
    }

    fn activate(&mut self, activation: Activation, x: &Tensor, up: Option<&Tensor>) -> Result<Tensor> {
        let out = self.buffer_in(x.shape(), x.dtype())?;
        self.emit(Op::Activate { activation, out: out.clone(), x: x.clone(), up: up.cloned() })?;
        Ok(out)
    }

    fn concatenate(&mut self, parts: &[Tensor]) -> Result<Tensor> {
        let (outer, middle, _) = parts[0].dims3()?;
        let width = parts.iter().map(|part| part.dims()[2]).sum::<usize>();
        self.compute((outer, middle, width), |out| Op::Concatenate { out, parts: parts.into() })
    }

    fn rotate(&mut self, x: &Tensor, rope: usize) -> Result<()> {
        self.emit(Op::Rotate { x: x.clone(), rotation: self.rotations[rope].clone() })
    }

    fn attend(
        &mut self,
        attend: &CoreAttention,
        mut projected: Qkv,
        mut biases: [Option<Tensor>; 3],
        indexer: Option<IndexerOutput>,
    ) -> Result<(Tensor, ())> {
        let rt = self.model.runtime();
        let cache = attend.cache;
        let mut head_norms = attend.norms.as_ref().map(|norms| norms.each_ref().map(|norm| norm.weights(rt)));
        // The fused kernel normalises one head at a time, so a norm across all heads needs its own operation.
        let spans_heads = |norms: &mut [NormWeights; 2]| {
            norms[0].weight.elem_count() != attend.heads.size || attend.local_columns.is_some()
        };
        if let Some([query_norm, key_norm]) = head_norms.take_if(spans_heads) {
            projected.query = self.norm_across_heads(&projected.query, biases[0].take(), query_norm)?;
            projected.key = self.norm_across_heads(&projected.key, biases[1].take(), key_norm)?;
        }
        if let Some([queries, keys]) = &attend.local_columns {
            projected.query = self.local_columns(&projected.query, queries)?;
            projected.key = self.local_columns(&projected.key, keys)?;
        }

        let shape = (self.rows, attend.heads.query_width());
        let rotation = attend.rope.map(|rope| self.rotations[rope].clone());
        let cache_qkv = |query| Op::CacheQkv(CacheQkv { query, cache, projected, biases, head_norms, rotation }.into());
        let query = self.compute(shape, cache_qkv)?;
        let Some(IndexerOutput { input, cache: indexer_cache }) = indexer else {
            return self.attend_to_shared(attend, query);
        };
        let blocks = self.buffer_in((self.rows, input.sparsity.blocks), DType::U32)?;
        let selection = BlockSelection { sparsity: input.sparsity, blocks };
        self.emit(Op::SelectBlocks { selection: selection.clone(), input, cache: indexer_cache })?;
        Ok((self.compute(shape, |out| Op::AttendSparse { out, query, selection, cache })?, ()))
    }

    fn attend_to_shared(&mut self, attend: &CoreAttention, query: Tensor) -> Result<(Tensor, ())> {
        let sinks = attend.sinks.map(|sinks| self.runtime().tensor(sinks));
        let shape = query.shape().clone();
        Ok((self.compute(shape, |out| Op::AttendPaged { out, query, cache: attend.cache, sinks })?, ()))
    }

    fn convolve(&mut self, x: &Tensor, filter: &Filter, cache: usize) -> Result<Tensor> {
        self.compute(x.shape(), |out| Op::Convolve { out, x: x.clone(), filter: filter.clone(), cache })
    }

    fn delta_rule(&mut self, input: &DeltaInput, cache: usize) -> Result<Tensor> {
        self.compute((self.rows, input.heads.value_width()), |out| Op::DeltaRule { out, input: input.clone(), cache })
    }

    fn selective_scan(&mut self, input: &MambaInput, cache: usize) -> Result<Tensor> {
        let shape = (self.rows, input.heads.inner_width());
        self.compute(shape, |out| Op::SelectiveScan { out, input: input.clone(), cache })
    }

    fn gated_mean(&mut self, gate: &Tensor, x: &Tensor, streams: usize) -> Result<Tensor> {
        let shape = (self.rows, x.dim(1)? / streams);
        self.compute(shape, |out| Op::GatedMean { out, gate: gate.clone(), x: x.clone(), streams })
    }

    fn broadcast_streams(&mut self, x: &Tensor, weights: &Tensor, residual: Option<&Tensor>) -> Result<Tensor> {
        let shape = (self.rows, weights.dim(1)? * x.dim(1)?);
        let residual = residual.cloned();
        self.compute(shape, |out| Op::BroadcastStreams { out, x: x.clone(), weights: weights.clone(), residual })
    }

    fn dot_streams(&mut self, x: &Tensor, y: &Tensor) -> Result<Tensor> {
        let out = self.buffer_in((x.dim(0)?, x.dim(1)? / y.dim(1)?), DType::F32)?;
        self.emit(Op::DotStreams { out: out.clone(), x: x.clone(), y: y.clone() })?;
        Ok(out)
    }

    fn route(&mut self, router: &Router, logits: &Tensor) -> Result<Routes> {
        let shape = (self.rows, router.routing.top_k);
        // The routes of every router go to one tensor, which the host reads for route replay.
        let experts = match router.index.zip(self.buffers.routes.as_ref()) {
            Some((index, all_routes)) => all_routes.get(index)?.narrow(0, 0, self.rows)?,
            None => self.buffer_in(shape, DType::U32)?,
        };
        let routes = Routes { experts, weights: self.buffer_in(shape, DType::F32)? };
        let routing = router.routing(self.runtime());
        self.emit(Op::Route { routes: routes.clone(), logits: logits.clone(), routing })?;
        Ok(routes)
    }

    fn gathers_rows_for_experts(&self) -> bool {
        self.model.params.gathers_rows_for_experts()
    }

    fn dispatch(
        &mut self,
        router: &Router,
        partition: Option<&AxisPartition>,
        x: &Tensor,
        routes: &Routes,
    ) -> Result<(Tensor, DecodeDispatch)> {
        let (x, routes) =
            if partition.is_some() { self.all_gather_rows(x, routes)? } else { (x.clone(), routes.clone()) };
        let Routes { experts, weights } = routes;
        let first_expert = partition.map_or(0, AxisPartition::start);
        let local_experts = partition.map_or(router.experts, AxisPartition::local_length);
        let places = self.buffer_in(experts.elem_count(), DType::U32)?;
        // A buffer's size must be a multiple of the rows, so this takes more than it uses.
        let starts = self.buffer_in((self.rows, local_experts + 1), DType::U32)?.get(0)?;
        let gathered_weights = partition.is_some().then_some(weights);
        let dispatch = DecodeDispatch { places: places.clone(), starts: Some(starts.clone()), gathered_weights };
        let shape = (places.elem_count(), x.dim(1)?);
        let sorted = self.compute(shape, |out| Op::Dispatch { out, places, starts, x, experts, first_expert })?;
        Ok((sorted, dispatch))
    }

    /// Only the CPU takes this path, since there the host can read the routes at no cost.
    fn expert_parallel_forward(
        &mut self,
        _: &Router,
        local_experts: LocalExperts,
        x: &Tensor,
        routes: &Routes,
    ) -> Result<(Tensor, DecodeDispatch)> {
        let kernels = self.model.params.kernels.clone();
        let x = x.clone();
        let chosen = routes.experts.clone();
        let pairs = chosen.elem_count();
        let out = self.buffer((pairs, x.dim(1)?))?;
        let places = self.buffer_in(pairs, DType::U32)?;
        let result = (out.clone(), DecodeDispatch { places: places.clone(), starts: None, gathered_weights: None });
        self.flops += local_experts.flops(pairs);
        self.emit_collective(move || {
            let sorted =
                ExpertGroups::new(&chosen.flatten_all()?.to_vec1()?, chosen.dim(1)?, local_experts.experts.length);
            let (outputs, _) = local_experts.expert_parallel_forward(&*kernels, &x, &sorted)?;
            out.slice_set(&outputs, 0, 0)?;
            Ok(places.slice_set(sorted.places.tensor(kernels.device())?, 0, 0)?)
        })?;
        Ok(result)
    }

    fn matmul_groups(
        &mut self,
        a: &Tensor,
        b: Stack,
        bias: Option<Tensor>,
        dispatch: Option<&DecodeDispatch>,
    ) -> Result<Tensor> {
        let c = self.buffer((a.dim(0)?, b.dims()[1]))?;
        let starts = dispatch.and_then(|dispatch| dispatch.starts.clone());
        let op = Op::MatmulGroups { c: c.clone(), a: a.clone(), b, bias, starts };
        // After an all-gather the buffer has room for every rank's pairs, but this rank multiplies only its part of
        // them.
        let is_gathered = dispatch.is_some_and(|dispatch| dispatch.gathered_weights.is_some());
        let ranks = if is_gathered { self.model.params.ranks.experts.size() } else { 1 };
        self.flops += op.flops() / ranks as u64;
        (self.sink)(op)?;
        Ok(c)
    }

    fn combine(&mut self, x: &Tensor, weights: &Tensor, dispatch: Option<&DecodeDispatch>) -> Result<Tensor> {
        let places = dispatch.map(|dispatch| dispatch.places.clone());
        let gathered_weights = dispatch.and_then(|dispatch| dispatch.gathered_weights.as_ref());
        let weights = gathered_weights.unwrap_or(weights).clone();
        let width = x.dim(1)?;
        if gathered_weights.is_none() {
            return self.compute((self.rows, width), |out| Op::Combine { out, x: x.clone(), places, weights });
        }
        // The ranks' partial sums stay in float32, so that the total is rounded once, as in the trainer.
        let sums = self.buffer_in((weights.dim(0)?, width), DType::F32)?;
        self.emit(Op::Combine { out: sums.clone(), x: x.clone(), places, weights })?;
        let total = self.buffer_in((self.rows, 1, width), DType::F32)?;
        let parts = vec![total.clone()];
        let group = self.model.params.ranks.experts;
        self.emit_collective(move || group.reduce_scatter_into(&sums, &total))?;
        Ok(self.compute((self.rows, 1, width), |out| Op::Concatenate { out, parts })?.squeeze(1)?)
    }
}
