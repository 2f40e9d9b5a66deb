//! Checks of copies to and from the host, and of the collectives.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use rlhf_dist::Group;
use rlhf_kernels::Kernels;

use super::report::Line;

/// To pinned memory and back. The host's copy is read, and then overwritten, as soon as that is allowed.
pub fn offloading(kernels: &dyn Kernels) -> Result<Line> {
    let want: Vec<f32> = (0..100_003).map(|at| at as f32).collect();
    let parked = kernels.park(&Tensor::new(&want[..], kernels.device())?)?;
    let left = parked.to_vec1::<f32>()?;
    let returned = kernels.fetch(&parked)?;
    kernels.assign(&parked, &parked.zeros_like()?)?;
    let is_right = left == want && returned.to_vec1::<f32>()? == want;
    Ok(Line::verdict("offloading", is_right, if is_right { "keeps every value" } else { "does not keep every value" }))
}

/// rlhf and candle reuse pageable memory as soon as the call that uploads it returns, which CUDA only says "might" be
/// safe. Each source here is overwritten at once, while the GPU is still busy with earlier work.
pub fn pageable_uploads(kernels: &dyn Kernels) -> Result<Line> {
    let busy = Tensor::zeros(1 << 22, DType::F32, kernels.device())?;
    let mut is_right = true;
    for count in [16, 1 << 14, 1 << 22] {
        let source = Tensor::ones(count, DType::F32, &Device::Cpu)?;
        (0..16).try_for_each(|_| busy.zeros_like().map(drop))?;
        let uploaded = [kernels.fetch(&source)?, source.to_device(kernels.device())?];
        source.zero_set()?;
        for copy in uploaded {
            is_right &= copy.to_vec1::<f32>()?.iter().all(|&value| value == 1.0);
        }
    }
    let how = if is_right { "are read before the call returns" } else { "are read late, so no result can be trusted" };
    Ok(Line::verdict("pageable_uploads", is_right, how))
}

/// Rank `r` sends `r + 2 b` as its block `b`.
pub fn collectives(kernels: &dyn Kernels, world: Group) -> Result<Vec<Line>> {
    let group = world.connect(kernels.device())?;
    let rank = group.rank();
    let ranks = group.size();
    let blocks =
        |value: &dyn Fn(usize) -> usize, count| (0..count * 1000).map(|at| value(at / 1000) as f32).collect::<Vec<_>>();
    let sent = Tensor::new(blocks(&|block| rank + 2 * block, ranks), kernels.device())?;
    let sum = |block: usize| (0..ranks).map(|rank| rank + 2 * block).sum();
    let over = if ranks == 1 { "through NCCL, on one rank".into() } else { format!("over {ranks} ranks") };
    let judge = |name: &str, got: Tensor, want: Vec<f32>| {
        let is_right = got.to_vec1::<f32>()? == want;
        anyhow::Ok(Line::verdict(name, is_right, format!("is {} {over}", if is_right { "right" } else { "wrong" })))
    };
    let mut lines = vec![
        judge("all_reduce", group.all_reduce(&sent)?.wait()?, blocks(&sum, ranks))?,
        judge("reduce_scatter", group.reduce_scatter(&sent)?.wait()?, blocks(&|_| sum(rank), 1))?,
        judge("all_gather", group.all_gather(&sent.narrow(0, 0, 1000)?)?.wait()?, blocks(&|from| from, ranks))?,
        judge("all_to_all", group.all_to_all(&sent)?.wait()?, blocks(&|from| from + 2 * rank, ranks))?,
    ];
    if ranks > 1 {
        // A rank sends its first blocks, one to each rank before it and none to the rest.
        let traded = group.trade_rows(&sent.reshape((ranks, ()))?, |from, to| usize::from(to < from))?.flatten_all()?;
        let later =
            blocks(&|at| if rank + 1 < ranks { rank + 1 + at + 2 * rank } else { 0 }, (ranks - rank - 1).max(1));
        lines.push(judge("uneven all_to_all", traded, later)?);
        let ones = (sent.ones_like()? * f64::from(rank < 2))?.to_dtype(DType::BF16)?;
        group.sum_in_place(&ones)?;
        lines.push(judge("bfloat16 sum", ones.to_dtype(DType::F32)?, blocks(&|_| 2, ranks))?);
    }
    Ok(lines)
}
