//! Each operation of a decoding step from the kernels that a pass uses, which is the definition of what is right.

use candle_core::{Error, Result, Tensor};

use super::{Cache, CacheQkv, DecodeBatch, DecodeRow, Op, PAGE, Token, concatenate, slot};
use crate::{
    DeltaInput, Draw, Groups, Indices, Kernels, NOT_LOCAL, Pages, Qkv, Rotation, Routes, SampledToken, Scan, to_host,
};

pub fn run<K: Kernels + ?Sized>(kernels: &K, op: &Op, batch: &DecodeBatch) -> Result<()> {
    let rows = &batch.rows;
    // A rank with no rows of its own still serves the other ranks' rows with its experts.
    let may_serve_others = matches!(
        op,
        Op::Collective(_) | Op::Dispatch { .. } | Op::MatmulGroups { .. } | Op::Activate { .. } | Op::Combine { .. }
    );
    if rows.is_empty() && !may_serve_others {
        return Ok(());
    }
    let own = |x: &Tensor| x.narrow(0, 0, rows.len())?.contiguous();
    let set = |to: &Tensor, from: &Tensor| to.slice_set(&from.contiguous()?, 0, 0);
    let positions = || rows.iter().map(|row| row.position).collect::<Indices>();
    let scan = || Scan::steps(&rows.iter().map(|row| row.state as usize).collect::<Vec<_>>());
    match op {
        Op::Embed { x, table, first, positions: learned } => {
            let embedded = gather_within(kernels, table, *first, &tokens(batch)?)?;
            if let Some(learned) = learned {
                kernels.add(&embedded, &kernels.gather(learned, &positions())?)?;
            }
            set(x, &embedded)
        }
        Op::Rotation { rotation, rope } => {
            let Rotation { cos, sin, .. } = kernels.rotation(rope, &positions())?;
            set(&rotation.cos, &cos).and_then(|()| set(&rotation.sin, &sin))
        }
        Op::Norm { out, x, residual, norm } => set(out, &kernels.norm(x, residual.as_ref(), norm)?),
        Op::Matmul { c, a, b } => set(c, &kernels.matmul(a, b, c.dtype())?),
        Op::MatmulAdd { c, scale, a, b } => kernels.matmul_add(c, *scale, a, b),
        Op::Add { x, bias } => kernels.add(x, bias),
        Op::CacheQkv(op) => {
            let CacheQkv { query, layer, projected, biases, head_norms, rotation } = &**op;
            let mut parts = [own(&projected.query)?, own(&projected.key)?, own(&projected.value)?];
            for (part, bias) in parts.iter().zip(biases) {
                bias.as_ref().map_or(Ok(()), |bias| kernels.add(part, bias))?;
            }
            for (part, norm) in parts.iter_mut().zip(head_norms.iter().flatten()) {
                *part = kernels.norm(part, None, norm)?;
            }
            if let Some(Rotation { cos, sin, head_size }) = rotation {
                let rotation = Rotation { cos: own(cos)?, sin: own(sin)?, head_size: *head_size };
                parts[..2].iter().try_for_each(|part| kernels.rotate(part, &rotation, false))?;
            }
            let kind = batch.layers[*layer];
            let slots = rows.iter().map(|row| slot(row.pages_in(kind), row.position)).collect();
            for (table, part) in
                batch.cache[*layer].iter().zip(&parts[1..]).take(if kind == Cache::Latent { 1 } else { 2 })
            {
                kernels.scatter(table, &slots, part)?;
            }
            set(query, &parts[0])
        }
        Op::AttendPaged { out, query, layer, sinks } => {
            let [key, value] = batch.cache[*layer].clone();
            let kind = batch.layers[*layer];
            let pages = Pages {
                size: PAGE,
                sequences: rows.iter().map(|row| (row.pages_in(kind), row.position + 1)).collect(),
            };
            let attended =
                kernels.attend_paged(&Qkv { query: own(query)?, key, value }, batch.heads_of(*layer), &pages)?;
            set(
                out,
                &match sinks {
                    Some(sinks) => kernels.sink(attended, sinks)?.output,
                    None => attended.output,
                },
            )
        }
        Op::Convolve { out, x, weight, layer } => {
            set(out, &kernels.convolve(&own(x)?, weight, &batch.cache[*layer][0], &scan())?)
        }
        Op::DeltaRule { out, input, layer } => {
            let qkv = own(&input.qkv)?;
            let interval = own(&input.interval)?;
            let strength = own(&input.strength)?;
            let input = DeltaInput { qkv, interval, strength, ..input.clone() };
            set(out, &kernels.delta_rule(&input, &batch.cache[*layer][1], &scan())?)
        }
        Op::Concatenate { out, parts } => set(out, &concatenate(parts)?.to_dtype(out.dtype())?),
        Op::Route { routes, logits, routing } => {
            let Routes { experts, weights } = kernels.route(logits, routing, None)?;
            set(&routes.experts, &experts).and_then(|()| set(&routes.weights, &weights))
        }
        Op::Dispatch { out, places, starts, x, experts, first_expert } => {
            // Other ranks' experts form one more group, which comes last.
            let local = starts.elem_count() - 1;
            let group_of = |expert: u32| expert.wrapping_sub(*first_expert as u32).min(local as u32);
            let chosen = Vec::from_iter(indices(experts)?.into_iter().map(group_of));
            let groups = Groups::new(&chosen, experts.dim(1)?, local);
            let place = |&row: &u32| if (row as usize) < groups.starts[local] { row } else { NOT_LOCAL };
            set(places, &Tensor::from_iter(groups.places.iter().map(place), kernels.device())?)?;
            set(starts, Indices::from_iter(groups.starts).tensor(kernels.device())?)?;
            set(out, &kernels.gather(x, &groups.tokens)?)
        }
        Op::MatmulGroups { c, a, b, bias, starts } => {
            let starts = match starts {
                Some(starts) => indices(starts)?.into_iter().map(|start| start as usize).collect(),
                None => Groups::equal(b.groups, a.dim(0)?),
            };
            let Some(&rows @ 1..) = starts.last() else { return Ok(()) };
            let product = kernels.matmul_groups(None, &a.narrow(0, 0, rows)?, b, &starts)?;
            bias.as_ref().map_or(Ok(()), |bias| kernels.add_groups(&product, bias, &starts))?;
            set(c, &product)
        }
        Op::Combine { out, x, places, weights } => {
            let x = &x.to_dtype(out.dtype())?;
            let pairs = x.dim(0)? as u32;
            let places = places.as_ref().map_or(Ok((0..pairs).collect()), indices)?;
            if !places.contains(&NOT_LOCAL) {
                return set(out, &kernels.combine(x, &places.into_iter().collect(), weights)?);
            }
            // Some pair is not local, so the last row is spare. With zeros there, it stands in for all of them.
            x.narrow(0, pairs as usize - 1, 1)?.zero_set()?;
            set(out, &kernels.combine(x, &places.into_iter().map(|place| place.min(pairs - 1)).collect(), weights)?)
        }
        Op::Activate { activation, out, x, up } => {
            let up = up.as_ref().map(Tensor::contiguous).transpose()?;
            set(out, &kernels.activate(*activation, &x.contiguous()?, up.as_ref())?)
        }
        Op::Sample { logits } => {
            let draws: Vec<Draw> =
                (0..).zip(rows).map(|(row, at)| Draw { row, uniform: at.uniform, sampling: at.sampling }).collect();
            let fields = kernels.sample(&own(logits)?, &draws)?.into_iter().flat_map(SampledToken::fields);
            set(&batch.sampled, &Tensor::from_iter(fields, kernels.device())?.reshape((rows.len(), ()))?)
        }
        Op::Collective(run) => run().map_err(|error| Error::msg(format!("{error:#}"))),
    }
}

/// The `tokens`' rows of a `table` that starts at the token `first`, and zeros for those that it lacks.
pub fn gather_within<K: Kernels + ?Sized>(
    kernels: &K,
    table: &Tensor,
    first: usize,
    tokens: &Indices,
) -> Result<Tensor> {
    let (height, width) = table.dims2()?;
    if first == 0 && tokens.are_below(height) {
        return kernels.gather(table, tokens);
    }
    let [places, rows] = tokens.within(first..first + height);
    let x = kernels.zeros(&(tokens.len(), width).into(), kernels.precision())?;
    if !rows.is_empty() {
        kernels.scatter(&x, &places, &kernels.gather(table, &rows)?)?;
    }
    Ok(x)
}

fn indices(x: &Tensor) -> Result<Vec<u32>> {
    to_host(x)?.flatten_all()?.to_vec1()
}

fn tokens(batch: &DecodeBatch) -> Result<Indices> {
    let earlier: Vec<Vec<f32>> = batch.sampled.to_vec2()?;
    let token = |row: &DecodeRow| match row.token {
        Token::Known(token) => token,
        Token::Drawn(row) => SampledToken::from_fields(&earlier[row]).token,
    };
    Ok(batch.rows.iter().map(token).collect())
}
