//! The decoder's forward pass over a packed batch, up to the head.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use candle_core::{DType, Tensor};
use rlhf_dist::ProcessGroup;
use rlhf_kernels::{
    Activation, BlockSelection, DeltaInput, ExpertGroups, Filter, Indices, MAX_NGRAM, MambaInput, NgramHash, Qkv,
    Rotation, Routes, Scan, Stack,
};

use crate::layers::{
    CoreAttention, CoreAttentionSaved, Embedding, Forward, IndexerOutput, Layer, Linear, LocalExperts, Norm,
    PackedDispatch, PackedSaved, Projection, Router, Runtime, Table, TokenLayout,
};
use crate::model::Model;
use crate::params::AxisPartition;
use crate::pass::cached::{CacheAccess, PrefillCache};
use crate::pass::pack::PackedBatch;
use crate::pass::routes::{RouteRecorder, RouteReplay};
use crate::pass::slice::PackSlice;

/// The implementation of [`Forward`] that runs each operation eagerly, for scoring, training and prefill.
pub(crate) struct PackedForward<'a> {
    model: &'a Model,
    pub slice: PackSlice,
    /// The rotation of each row, for each of the model's RoPE tables.
    rotations: Vec<Rotation>,
    /// The order in which recurrent layers visit the rows, if the model has any.
    scan: Option<Scan>,
    /// The KV cache, in a prefill. A prefill has no backward pass.
    cache: Option<PrefillCache<'a>>,
    /// Where a prefill records the experts that it chooses.
    recorder: Option<RouteRecorder<'a>>,
    /// The experts to use in place of the routers' own choices.
    replay: Option<RouteReplay>,
    /// The tokens before each row, if the model has n-gram embeddings.
    previous_tokens: Vec<[u32; MAX_NGRAM - 1]>,
    /// The keys and values that later layers attend to, by the index of their cache.
    shared_kv: HashMap<usize, [Tensor; 2]>,
    /// The index of the current block.
    layer: usize,
}

impl<'a> PackedForward<'a> {
    /// `group` is the sequence-parallel group, whose ranks divide the rows.
    pub fn new(model: &'a Model, pack: &PackedBatch, group: ProcessGroup) -> Result<Self> {
        let mut pass = Self::for_slice(model, PackSlice::new(&model.config.attention_heads(), pack, group))?;
        pass.scan = model.config.is_recurrent().then(|| Scan::new(pack.predecessors(), &[]));
        pass.previous_tokens = previous_tokens(model, pack);
        pass.replay = pack.replay.clone();
        Ok(pass)
    }

    /// A prefill, which reads and writes each layer's cache `tables`. It does not use sequence parallelism.
    pub fn prefill(
        model: &'a Model,
        mut pack: PackedBatch,
        tables: &'a [[Tensor; 2]],
        access: &CacheAccess,
        mut recorder: Option<RouteRecorder<'a>>,
    ) -> Result<Self> {
        let (cache, scan) = PrefillCache::new(model.kernels(), tables, &pack, access, model.config.is_recurrent())?;
        let mut previous_tokens = previous_tokens(model, &pack);
        if cache.has_cached_rows() {
            let fresh_rows = Vec::from_iter(cache.fresh_rows.iter().map(|&row| row as usize));
            previous_tokens = fresh_rows.iter().filter_map(|&row| previous_tokens.get(row).copied()).collect();
            pack.keep_rows(&fresh_rows);
            if let Some(recorder) = &mut recorder {
                recorder.keep_rows(&fresh_rows);
            }
        }
        let pass =
            Self::for_slice(model, PackSlice::new(&model.config.attention_heads(), &pack, ProcessGroup::default()))?;
        Ok(Self { scan, cache: Some(cache), recorder, previous_tokens, ..pass })
    }

    fn for_slice(model: &'a Model, slice: PackSlice) -> Result<Self> {
        let rotations = model.ropes.iter().map(|rope| model.kernels().rotation(rope, &slice.positions));
        let rotations = rotations.collect::<Result<_, _>>()?;
        Ok(Self {
            model,
            slice,
            rotations,
            scan: None,
            cache: None,
            recorder: None,
            replay: None,
            previous_tokens: Vec::new(),
            shared_kv: HashMap::new(),
            layer: 0,
        })
    }

    /// Runs the forward pass without saving activations, and returns the head's input, `[outputs, hidden]`.
    pub fn infer(&mut self) -> Result<Tensor> {
        self.model.params.announce_pass()?;
        let (features, _) = self.model.decoder.forward(&self.model.params, self, drop)?;
        Ok(features)
    }

    /// The layout of the rows in the current block. The last block finishes only the rows that predict an output.
    pub fn layout(&self) -> TokenLayout<'_> {
        let PackSlice { ulysses, predictors, balanced_outputs, .. } = &self.slice;
        let wanted = (self.layer + 1 == self.model.config.layers).then_some(predictors);
        TokenLayout {
            ulysses,
            rotations: &self.rotations,
            scan: self.scan.as_ref(),
            outputs: balanced_outputs,
            output_rows: wanted,
        }
    }

    /// Runs a recurrent kernel whose states have this `width`. In a prefill, they are loaded from and stored to the
    /// table of one `cache` with the index `table`.
    fn run_recurrent(
        &self,
        cache: usize,
        table: usize,
        width: usize,
        kernel: impl FnOnce(&Tensor, &Scan) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let scan = self.layout().scan()?;
        let states = self.model.kernels().zeros(&(scan.states(), width).into(), DType::F32)?;
        match &self.cache {
            Some(prefill) => prefill.with_states(cache, table, &states, || kernel(&states, scan)),
            None => kernel(&states, scan),
        }
    }

    /// Selects the blocks of keys that each row attends to. In a prefill, that covers the cached rows too.
    fn select_blocks(&self, IndexerOutput { mut input, cache }: IndexerOutput) -> Result<BlockSelection> {
        if let Some(prefill) = &self.cache {
            let fresh = Qkv { query: input.query, key: input.key.clone(), value: input.key };
            let all = prefill.update(cache, self.model.config.caches[cache], fresh)?;
            input.query = all.query;
            input.key = all.key;
        }
        Ok(self.model.kernels().select_blocks(&input, &self.slice.ulysses.segments)?)
    }

    /// Drops the rows of attention's output that a prefill read from the cache.
    fn without_cached_rows(&self, output: Tensor) -> Result<Tensor> {
        match &self.cache {
            Some(cache) if cache.has_cached_rows() => Ok(self.model.kernels().gather(&output, &cache.fresh_rows)?),
            _ => Ok(output),
        }
    }

    /// Groups the rows by expert, and records the routes if that is wanted. The host sorts, so it waits for a GPU, but
    /// in return each expert's GEMM has its exact size.
    fn group_by_expert(&mut self, router: &Router, routes: &Routes) -> Result<ExpertGroups> {
        let experts = routes.experts.flatten_all()?.to_vec1::<u32>()?;
        let top_k = router.routing.top_k;
        if let Some(index) = router.index
            && let Some(mut recorder) = self.recorder.take()
        {
            for (row, experts) in self.routed_rows().into_iter().zip(experts.chunks(top_k)) {
                recorder.record(row, index, experts);
            }
            self.recorder = Some(recorder);
        }
        Ok(ExpertGroups::new(&experts, top_k, router.experts))
    }

    /// The rows of the packed batch that reach the current block's router on this rank.
    fn routed_rows(&self) -> Vec<usize> {
        match self.layout().output_rows {
            Some(rows) => rows.iter().map(|&row| self.slice.rows.start + row as usize).collect(),
            None => self.slice.rows.clone().collect(),
        }
    }
}

fn previous_tokens(model: &Model, pack: &PackedBatch) -> Vec<[u32; MAX_NGRAM - 1]> {
    let has_ngrams = model.decoder.layers().any(|layer| matches!(layer, Layer::Ngrams(_)));
    if has_ngrams { pack.previous_tokens() } else { Vec::new() }
}

impl Forward for PackedForward<'_> {
    type Saved = PackedSaved;

    fn runtime(&self) -> Runtime<'_> {
        self.model.runtime()
    }

    fn embed(&mut self, embedding: &Embedding) -> Result<Tensor> {
        let rt = self.runtime();
        let x = embedding.table.lookup(rt, &self.slice.tokens)?;
        if let Some(table) = embedding.positions {
            rt.kernels.add(&x, &rt.kernels.gather(&rt.tensor(table), &self.slice.positions)?)?;
        }
        Ok(x)
    }

    fn embed_ngrams(&mut self, table: &Table, hash: &Arc<NgramHash>) -> Result<(Tensor, Indices)> {
        let PackSlice { tokens, positions, .. } = &self.slice;
        let rows_of = |row: usize| hash.rows(tokens[row], self.previous_tokens[row], positions[row] as usize);
        let entries = Indices::from_iter((0..tokens.len()).flat_map(rows_of));
        Ok((table.lookup(self.runtime(), &entries)?.reshape((tokens.len(), ()))?, entries))
    }

    fn longest_context(&self) -> Option<usize> {
        let last_position = self.slice.positions.iter().max().filter(|_| self.cache.is_none())?;
        Some(*last_position as usize + 1)
    }

    fn enter_block(&mut self, layer: usize) {
        self.layer = layer;
    }

    fn select_output_rows(&self, x: &Tensor) -> Result<Tensor> {
        self.layout().select_output_rows(self.runtime(), x)
    }

    fn norm(&mut self, norm: Option<&Norm>, x: &Tensor, residual: Option<&Tensor>) -> Result<Tensor> {
        match norm {
            Some(norm) => norm.forward(self.runtime(), x, residual),
            None => {
                if let Some(residual) = residual {
                    self.add(x, residual)?;
                }
                Ok(x.clone())
            }
        }
    }

    fn add(&mut self, x: &Tensor, y: &Tensor) -> Result<()> {
        Ok(self.model.kernels().add(x, y)?)
    }

    fn all_reduce(&mut self, x: &Tensor) -> Result<()> {
        self.runtime().all_reduce(x)
    }

    fn linear(&mut self, linear: &Linear, x: &Tensor) -> Result<Tensor> {
        linear.forward(self.runtime(), x)
    }

    fn linear_in_float32(&mut self, linear: &Linear, x: &Tensor) -> Result<Tensor> {
        linear.forward_in(self.runtime(), x, DType::F32)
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

    fn rotate(&mut self, x: &Tensor, rope: usize) -> Result<()> {
        Ok(self.model.kernels().rotate(x, &self.rotations[rope], false)?)
    }

    fn attend(
        &mut self,
        attend: &CoreAttention,
        qkv: Qkv,
        biases: [Option<Tensor>; 3],
        indexer: Option<IndexerOutput>,
    ) -> Result<(Tensor, CoreAttentionSaved)> {
        for (x, bias) in [&qkv.query, &qkv.key, &qkv.value].into_iter().zip(biases) {
            if let Some(bias) = bias {
                self.add(x, &bias)?;
            }
        }
        let selection = indexer.map(|indexer| self.select_blocks(indexer)).transpose()?;
        let mut shared = None;
        let exchange = |mut qkv: Qkv| {
            if let Some(prefill) = &self.cache {
                qkv = prefill.update(attend.cache, self.model.config.caches[attend.cache], qkv)?;
            }
            shared = attend.shares_kv.then(|| (attend.cache, [qkv.key.clone(), qkv.value.clone()]));
            Ok(qkv)
        };
        let (output, saved) = attend.forward(self.runtime(), qkv, self.layout(), selection, exchange)?;
        self.shared_kv.extend(shared);
        Ok((self.without_cached_rows(output)?, saved))
    }

    fn attend_to_shared(&mut self, attend: &CoreAttention, mut query: Tensor) -> Result<(Tensor, CoreAttentionSaved)> {
        let [key, value] =
            self.shared_kv.get(&attend.cache).context("no layer has shared its keys and values")?.clone();
        if let Some(prefill) = &self.cache {
            query = prefill.expand(query)?;
        }
        let (output, saved) = attend.forward_to_shared(self.runtime(), &Qkv { query, key, value }, self.layout())?;
        Ok((self.without_cached_rows(output)?, saved))
    }

    fn convolve(&mut self, x: &Tensor, filter: &Filter, cache: usize) -> Result<Tensor> {
        let width = x.dim(1)? * (filter.weight.dim(2)? - 1) * filter.dilation;
        self.run_recurrent(cache, 0, width, |states, scan| {
            Ok(self.model.kernels().convolve(x, filter, states, scan)?)
        })
    }

    fn delta_rule(&mut self, input: &DeltaInput, cache: usize) -> Result<Tensor> {
        self.run_recurrent(cache, 1, input.heads.state_width(), |states, scan| {
            Ok(self.model.kernels().delta_rule(input, states, scan)?)
        })
    }

    fn selective_scan(&mut self, input: &MambaInput, cache: usize) -> Result<Tensor> {
        self.run_recurrent(cache, 1, input.heads.state_width(), |states, scan| {
            Ok(self.model.kernels().selective_scan(input, states, scan)?)
        })
    }

    fn gated_mean(&mut self, gate: &Tensor, x: &Tensor, streams: usize) -> Result<Tensor> {
        Ok(self.model.kernels().gated_mean(gate, x, streams)?)
    }

    fn broadcast_streams(&mut self, x: &Tensor, weights: &Tensor, residual: Option<&Tensor>) -> Result<Tensor> {
        Ok(self.model.kernels().broadcast_streams(x, weights, residual)?)
    }

    fn dot_streams(&mut self, x: &Tensor, y: &Tensor) -> Result<Tensor> {
        Ok(self.model.kernels().dot_streams(x, y)?)
    }

    fn route(&mut self, router: &Router, logits: &Tensor) -> Result<Routes> {
        let rt = self.runtime();
        let top_k = router.routing.top_k;
        let mut replayed = None;
        if let Some(index) = router.index
            && let Some(replay) = &self.replay
        {
            let experts = self.routed_rows().into_iter().flat_map(|row| replay.experts(row, index, top_k));
            replayed = Some(Tensor::from_iter(experts, logits.device())?.reshape(((), top_k))?);
        }
        Ok(rt.kernels.route(logits, &router.routing(rt), replayed.as_ref())?)
    }

    fn dispatch(
        &mut self,
        router: &Router,
        _: Option<&AxisPartition>,
        x: &Tensor,
        routes: &Routes,
    ) -> Result<(Tensor, PackedDispatch)> {
        let groups = self.group_by_expert(router, routes)?;
        Ok((self.model.kernels().gather(x, &groups.tokens)?, PackedDispatch { groups, expert_parallel: None }))
    }

    fn expert_parallel_forward(
        &mut self,
        router: &Router,
        held: LocalExperts,
        x: &Tensor,
        routes: &Routes,
    ) -> Result<(Tensor, PackedDispatch)> {
        let groups = self.group_by_expert(router, routes)?;
        let rt = self.runtime();
        let (results, served) = held.expert_parallel_forward(rt.kernels, x, &groups)?;
        rt.flops.add_linear(held.flops(served.input.dim(0)?));
        Ok((results, PackedDispatch { groups, expert_parallel: Some(served) }))
    }

    fn matmul_groups(
        &mut self,
        a: &Tensor,
        b: Stack,
        bias: Option<Tensor>,
        dispatch: Option<&PackedDispatch>,
    ) -> Result<Tensor> {
        let starts = match dispatch {
            Some(sorted) => sorted.groups.starts.clone(),
            None => ExpertGroups::equal(b.groups, a.dims()[0]),
        };
        let c = self.runtime().matmul_groups(None, a, &b, &starts)?;
        if let Some(bias) = bias {
            self.model.kernels().add_groups(&c, &bias, &starts)?;
        }
        Ok(c)
    }

    fn combine(&mut self, x: &Tensor, weights: &Tensor, dispatch: Option<&PackedDispatch>) -> Result<Tensor> {
        let places = match dispatch {
            Some(sorted) => &sorted.groups.places,
            None => &Indices::from_iter(0..x.dim(0)?),
        };
        Ok(self.model.kernels().combine(x, places, weights)?)
    }
}
