//! Each operation of a decoding step from the kernels that a pass uses, which is the definition of what is right.

use candle_core::{Result, Tensor};

use super::{CacheQkv, DecodeBatch, DecodeRow, Op, PAGE, Token, slot};
use crate::{Draw, Indices, Kernels, Pages, Qkv, Rotation, SampledToken};

pub fn run<K: Kernels + ?Sized>(kernels: &K, op: &Op, batch: &DecodeBatch) -> Result<()> {
    let rows = &batch.rows;
    if rows.is_empty() {
        return Ok(());
    }
    let own = |x: &Tensor| x.narrow(0, 0, rows.len())?.contiguous();
    let set = |to: &Tensor, from: &Tensor| to.slice_set(&from.contiguous()?, 0, 0);
    let positions = || rows.iter().map(|row| row.position).collect::<Indices>();
    match op {
        Op::Embed { x, table, positions: learned } => {
            let embedded = kernels.gather(table, &tokens(batch)?)?;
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
            let slots = rows.iter().map(|row| slot(&row.pages, row.position)).collect();
            for (table, part) in batch.cache[*layer].iter().zip(&parts[1..]) {
                kernels.scatter(table, &slots, part)?;
            }
            set(query, &parts[0])
        }
        Op::AttendPaged { out, query, layer } => {
            let [key, value] = batch.cache[*layer].clone();
            let pages =
                Pages { size: PAGE, sequences: rows.iter().map(|row| (&row.pages[..], row.position + 1)).collect() };
            set(out, &kernels.attend_paged(&Qkv { query: own(query)?, key, value }, batch.heads, &pages)?.output)
        }
        Op::Activate { activation, out, x, up } => {
            set(out, &kernels.activate(*activation, &own(x)?, up.as_ref().map(own).transpose()?.as_ref())?)
        }
        Op::Sample { logits } => {
            let draws: Vec<Draw> =
                (0..).zip(rows).map(|(row, at)| Draw { row, uniform: at.uniform, sampling: at.sampling }).collect();
            let fields = kernels.sample(&own(logits)?, &draws)?.into_iter().flat_map(SampledToken::fields);
            set(&batch.sampled, &Tensor::from_iter(fields, kernels.device())?.reshape((rows.len(), ()))?)
        }
    }
}

fn tokens(batch: &DecodeBatch) -> Result<Indices> {
    let earlier: Vec<Vec<f32>> = batch.sampled.to_vec2()?;
    let token = |row: &DecodeRow| match row.token {
        Token::Known(token) => token,
        Token::Drawn(row) => SampledToken::from_fields(&earlier[row]).token,
    };
    Ok(batch.rows.iter().map(token).collect())
}
