//! Runs each operation of a decode step with the kernels that a packed batch uses. This defines the correct result, and
//! is also what the CPU runs.

use candle_core::{Error, Result, Tensor};

use super::{CacheKind, CacheQkv, DecodeBatch, DecodeRow, InputToken, Op, PAGE_SIZE, concatenate, slot};
use crate::{
    BlockSelection, DeltaInput, ExpertGroups, IndexerInput, Indices, Kernels, MambaInput, NOT_LOCAL, PageTables, Qkv,
    Rotation, SampleRequest, SampledToken, Scan, to_host,
};

pub fn run<K: Kernels + ?Sized>(kernels: &K, op: &Op, batch: &DecodeBatch) -> Result<()> {
    // A rank with no rows of its own still runs its experts on the other ranks' rows.
    let may_serve_others = matches!(
        op,
        Op::Collective(_)
            | Op::Dispatch { .. }
            | Op::MatmulGroups { .. }
            | Op::Add { .. }
            | Op::Activate { .. }
            | Op::Combine { .. }
    );
    if batch.rows.is_empty() && !may_serve_others {
        return Ok(());
    }
    match op {
        Op::Embed { x, table, first, positions: position_table } => {
            let embedded = embedding_lookup(kernels, table, *first, &tokens(batch)?)?;
            if let Some(position_table) = position_table {
                kernels.add(&embedded, &kernels.gather(position_table, &positions(batch))?)?;
            }
            write(x, &embedded)
        }
        Op::EmbedNgrams { out, table, first, hash } => {
            let mut entries = Vec::new();
            for (row, &token) in batch.rows.iter().zip(tokens(batch)?.iter()) {
                entries.extend(hash.rows(token, row.previous, row.position));
            }
            let embedded = embedding_lookup(kernels, table, *first, &entries.into_iter().collect())?;
            write(out, &embedded.reshape((batch.rows.len(), ()))?)
        }
        Op::Rotate { x, rotation } => kernels.rotate(x, rotation, false),
        Op::Rotation { rotation, rope } => {
            let computed = kernels.rotation(rope, &positions(batch))?;
            write(&rotation.cos, &computed.cos)?;
            write(&rotation.sin, &computed.sin)
        }
        Op::Norm { out, x, residual, norm } => write(out, &kernels.norm(x, residual.as_ref(), norm)?),
        Op::Matmul { c, a, b } => write(c, &kernels.matmul(a, b, c.dtype())?),
        Op::MatmulAdd { c, scale, a, b } => kernels.matmul_add(c, *scale, a, b),
        Op::Add { x, bias } => kernels.add(x, bias),
        Op::CacheQkv(op) => cache_qkv(kernels, op, batch),
        Op::AttendPaged { out, query, cache, sinks } => {
            let input = cached_qkv(query, *cache, batch)?;
            let mut attended = kernels.attend_paged(&input, batch.heads_of(*cache)?, &page_tables(*cache, batch))?;
            if let Some(sinks) = sinks {
                attended = kernels.sink(attended, sinks)?;
            }
            write(out, &attended.output)
        }
        Op::SelectBlocks { selection, input, cache } => {
            let [keys, _] = &batch.tables[*cache];
            kernels.scatter(keys, &slots(*cache, batch), &unpadded(&input.key, batch)?)?;
            let input = IndexerInput { query: unpadded(&input.query, batch)?, key: keys.clone(), ..*input };
            write(&selection.blocks, &kernels.select_blocks_paged(&input, &page_tables(*cache, batch))?.blocks)
        }
        Op::AttendSparse { out, query, selection, cache } => {
            let input = cached_qkv(query, *cache, batch)?;
            let selection = BlockSelection { blocks: unpadded(&selection.blocks, batch)?, ..*selection };
            let pages = page_tables(*cache, batch);
            write(out, &kernels.attend_sparse_paged(&input, batch.heads_of(*cache)?, &selection, &pages)?.output)
        }
        Op::Convolve { out, x, filter, cache } => {
            let [states, _] = &batch.tables[*cache];
            write(out, &kernels.convolve(&unpadded(x, batch)?, filter, states, &scan(batch))?)
        }
        Op::DeltaRule { out, input, cache } => {
            let [_, states] = &batch.tables[*cache];
            let qkv = unpadded(&input.qkv, batch)?;
            let interval = unpadded(&input.interval, batch)?;
            let strength = unpadded(&input.strength, batch)?;
            let input = DeltaInput { qkv, interval, strength, ..input.clone() };
            write(out, &kernels.delta_rule(&input, states, &scan(batch))?)
        }
        Op::SelectiveScan { out, input, cache } => {
            let [_, states] = &batch.tables[*cache];
            let xbc = unpadded(&input.xbc, batch)?;
            let interval = unpadded(&input.interval, batch)?;
            let input = MambaInput { xbc, interval, ..input.clone() };
            write(out, &kernels.selective_scan(&input, states, &scan(batch))?)
        }
        Op::GatedMean { out, gate, x, streams } => write(out, &kernels.gated_mean(gate, x, *streams)?),
        Op::BroadcastStreams { out, x, weights, residual } => {
            write(out, &kernels.broadcast_streams(x, weights, residual.as_ref())?)
        }
        Op::DotStreams { out, x, y } => write(out, &kernels.dot_streams(x, y)?),
        Op::Concatenate { out, parts } => write(out, &concatenate(parts)?.to_dtype(out.dtype())?),
        Op::Route { routes, logits, routing } => {
            let computed = kernels.route(logits, routing, None)?;
            write(&routes.experts, &computed.experts)?;
            write(&routes.weights, &computed.weights)
        }
        Op::Dispatch { out, places, starts, x, experts, first_expert } => {
            let local_experts = starts.elem_count() - 1;
            let groups = sort_pairs(experts, *first_expert, local_experts)?;
            let local_rows = groups.starts[local_experts];
            let place = |&row: &u32| if (row as usize) < local_rows { row } else { NOT_LOCAL };
            write(places, &Tensor::from_iter(groups.places.iter().map(place), kernels.device())?)?;
            write(starts, Indices::from_iter(groups.starts).tensor(kernels.device())?)?;
            write(out, &kernels.gather(x, &groups.tokens)?)
        }
        Op::MatmulGroups { c, a, b, bias, starts } => {
            let starts = match starts {
                Some(starts) => read_indices(starts)?.into_iter().map(|start| start as usize).collect(),
                None => ExpertGroups::equal(b.groups, a.dim(0)?),
            };
            let rows = starts.last().copied().unwrap_or(0);
            if rows == 0 {
                return Ok(());
            }
            let product = kernels.matmul_groups(None, &a.narrow(0, 0, rows)?, b, &starts)?;
            if let Some(bias) = bias {
                kernels.add_groups(&product, bias, &starts)?;
            }
            write(c, &product)
        }
        Op::Combine { out, x, places, weights } => {
            write(out, &combine(kernels, &x.to_dtype(out.dtype())?, places.as_ref(), weights)?)
        }
        Op::Activate { activation, out, x, up } => {
            let up = up.as_ref().map(Tensor::contiguous).transpose()?;
            write(out, &kernels.activate(*activation, &x.contiguous()?, up.as_ref())?)
        }
        Op::Sample { logits } => sample(kernels, logits, batch),
        Op::Collective(run) => run().map_err(|error| Error::msg(format!("{error:#}"))),
    }
}

fn cache_qkv<K: Kernels + ?Sized>(kernels: &K, op: &CacheQkv, batch: &DecodeBatch) -> Result<()> {
    let mut query = unpadded(&op.projected.query, batch)?;
    let mut key = unpadded(&op.projected.key, batch)?;
    let value = unpadded(&op.projected.value, batch)?;
    for (x, bias) in [&query, &key, &value].into_iter().zip(&op.biases) {
        if let Some(bias) = bias {
            kernels.add(x, bias)?;
        }
    }
    if let Some([query_norm, key_norm]) = &op.head_norms {
        query = kernels.norm(&query, None, query_norm)?;
        key = kernels.norm(&key, None, key_norm)?;
    }
    if let Some(Rotation { cos, sin, head_size }) = &op.rotation {
        let rotation = Rotation { cos: unpadded(cos, batch)?, sin: unpadded(sin, batch)?, head_size: *head_size };
        kernels.rotate(&query, &rotation, false)?;
        kernels.rotate(&key, &rotation, false)?;
    }

    let [key_cache, value_cache] = &batch.tables[op.cache];
    let slots = slots(op.cache, batch);
    kernels.scatter(key_cache, &slots, &key)?;
    if let CacheKind::Pages(_) = batch.kinds[op.cache] {
        kernels.scatter(value_cache, &slots, &value)?;
    }
    write(&op.query, &query)
}

/// Returns the batch's queries, with the keys and values of one layer's KV cache.
fn cached_qkv(query: &Tensor, cache: usize, batch: &DecodeBatch) -> Result<Qkv> {
    let [key, value] = batch.tables[cache].clone();
    Ok(Qkv { query: unpadded(query, batch)?, key, value })
}

fn page_tables(cache: usize, batch: &DecodeBatch) -> PageTables<'_> {
    let sequences = batch.rows.iter().map(|row| (row.pages_in(batch.kinds[cache]), row.position + 1)).collect();
    PageTables { size: PAGE_SIZE, sequences }
}

/// Returns the slot of each row's own token in a paged cache.
fn slots(cache: usize, batch: &DecodeBatch) -> Indices {
    batch.rows.iter().map(|row| slot(row.pages_in(batch.kinds[cache]), row.position)).collect()
}

/// Sorts the pairs by this rank's experts. The pairs of all other experts come after the last group.
fn sort_pairs(experts: &Tensor, first_expert: usize, local_experts: usize) -> Result<ExpertGroups> {
    let group_of = |expert: u32| expert.wrapping_sub(first_expert as u32).min(local_experts as u32);
    let groups = Vec::from_iter(read_indices(experts)?.into_iter().map(group_of));
    Ok(ExpertGroups::new(&groups, experts.dim(1)?, local_experts))
}

fn combine<K: Kernels + ?Sized>(kernels: &K, x: &Tensor, places: Option<&Tensor>, weights: &Tensor) -> Result<Tensor> {
    let pairs = x.dim(0)? as u32;
    let mut places = match places {
        Some(places) => read_indices(places)?,
        None => (0..pairs).collect(),
    };
    if places.contains(&NOT_LOCAL) {
        // At least one pair is on another rank, so the last row is unused. It is zeroed, and all such pairs read it.
        x.narrow(0, pairs as usize - 1, 1)?.zero_set()?;
        for place in &mut places {
            *place = (*place).min(pairs - 1);
        }
    }
    kernels.combine(x, &places.into_iter().collect(), weights)
}

fn sample<K: Kernels + ?Sized>(kernels: &K, logits: &Tensor, batch: &DecodeBatch) -> Result<()> {
    let request =
        |(index, row): (usize, &DecodeRow)| SampleRequest { row: index, uniform: row.uniform, sampling: row.sampling };
    let requests: Vec<SampleRequest> = batch.rows.iter().enumerate().map(request).collect();
    let tokens = kernels.sample(&unpadded(logits, batch)?, &requests)?;
    let fields = Tensor::from_iter(tokens.into_iter().flat_map(SampledToken::fields), kernels.device())?;
    write(&batch.sampled, &fields.reshape((batch.rows.len(), ()))?)
}

/// Looks up `tokens` in a tensor-parallel embedding `table`, which starts at token `first`. Tokens outside it give
/// zeros.
pub fn embedding_lookup<K: Kernels + ?Sized>(
    kernels: &K,
    table: &Tensor,
    first: usize,
    tokens: &Indices,
) -> Result<Tensor> {
    let (height, width) = table.dims2()?;
    if first == 0 && tokens.are_below(height) {
        return kernels.gather(table, tokens);
    }
    let [local_tokens, rows] = tokens.within(first..first + height);
    let x = kernels.zeros(&(tokens.len(), width).into(), kernels.precision())?;
    if !rows.is_empty() {
        kernels.scatter(&x, &local_tokens, &kernels.gather(table, &rows)?)?;
    }
    Ok(x)
}

/// Returns the batch's rows of `x`, without the padding.
fn unpadded(x: &Tensor, batch: &DecodeBatch) -> Result<Tensor> {
    x.narrow(0, 0, batch.rows.len())?.contiguous()
}

/// Copies `result` into the first rows of `buffer`.
fn write(buffer: &Tensor, result: &Tensor) -> Result<()> {
    buffer.slice_set(&result.contiguous()?, 0, 0)
}

fn read_indices(x: &Tensor) -> Result<Vec<u32>> {
    to_host(x)?.flatten_all()?.to_vec1()
}

fn positions(batch: &DecodeBatch) -> Indices {
    batch.rows.iter().map(|row| row.position).collect()
}

fn scan(batch: &DecodeBatch) -> Scan {
    let states: Vec<usize> = batch.rows.iter().map(|row| row.state as usize).collect();
    Scan::steps(&states)
}

fn tokens(batch: &DecodeBatch) -> Result<Indices> {
    let previous_step: Vec<Vec<f32>> = batch.sampled.to_vec2()?;
    let token = |row: &DecodeRow| match row.token {
        InputToken::Known(token) => token,
        InputToken::Sampled(row) => SampledToken::from_fields(&previous_step[row]).token,
    };
    Ok(batch.rows.iter().map(token).collect())
}
