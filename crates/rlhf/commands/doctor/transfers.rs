//! Checks the copies between host and device, and the collectives.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use rlhf_dist::ProcessGroup;
use rlhf_kernels::Kernels;

use super::protocol::OutputLine;

/// Copies a tensor to pinned host memory and back. The host copy is read and then overwritten as early as the API
/// allows, to expose missing synchronization.
pub fn offloading(kernels: &dyn Kernels) -> Result<OutputLine> {
    let want: Vec<f32> = (0..100_003).map(|at| at as f32).collect();
    let offloaded = kernels.offload(&Tensor::new(&want[..], kernels.device())?)?;
    let on_host = offloaded.to_vec1::<f32>()?;
    let returned = kernels.fetch(&offloaded)?;
    kernels.assign(&offloaded, &offloaded.zeros_like()?)?;
    let is_right = on_host == want && returned.to_vec1::<f32>()? == want;
    Ok(OutputLine::verdict(
        "offloading",
        is_right,
        if is_right { "keeps every value" } else { "does not keep every value" },
    ))
}

/// Checks that an upload has read its pageable source by the time the call returns. rlhf and candle rely on this, but
/// CUDA only says that it "might" be so. Each source is overwritten immediately, while the GPU is still busy with
/// earlier work.
pub fn pageable_uploads(kernels: &dyn Kernels) -> Result<OutputLine> {
    let busy = Tensor::zeros(1 << 22, DType::F32, kernels.device())?;
    let mut is_right = true;
    for count in [16, 1 << 14, 1 << 22] {
        let source = Tensor::ones(count, DType::F32, &Device::Cpu)?;
        for _ in 0..16 {
            busy.zeros_like()?;
        }
        let uploaded = [kernels.fetch(&source)?, source.to_device(kernels.device())?];
        source.zero_set()?;
        for copy in uploaded {
            is_right &= copy.to_vec1::<f32>()?.iter().all(|&value| value == 1.0);
        }
    }
    let how = if is_right { "are read before the call returns" } else { "are read late, so no result can be trusted" };
    Ok(OutputLine::verdict("pageable_uploads", is_right, how))
}

/// Checks each collective. Every rank's input has one block of 1000 values for each rank, and block `b` of rank `r` is
/// filled with `r + 2 b`.
pub fn collectives(kernels: &dyn Kernels, world: ProcessGroup) -> Result<Vec<OutputLine>> {
    let group = world.connect_nccl(kernels.device())?;
    let rank = group.rank();
    let ranks = group.size();
    let blocks =
        |value: &dyn Fn(usize) -> usize, count| (0..count * 1000).map(|at| value(at / 1000) as f32).collect::<Vec<_>>();
    let sent = Tensor::new(blocks(&|block| rank + 2 * block, ranks), kernels.device())?;
    let sum = |block: usize| (0..ranks).map(|rank| rank + 2 * block).sum();
    let over = if ranks == 1 { "through NCCL, on one rank".into() } else { format!("over {ranks} ranks") };
    let verdict = |name: &str, got: Tensor, want: Vec<f32>| {
        let is_right = got.to_vec1::<f32>()? == want;
        anyhow::Ok(OutputLine::verdict(
            name,
            is_right,
            format!("is {} {over}", if is_right { "right" } else { "wrong" }),
        ))
    };
    let mut lines = vec![
        verdict("all_reduce", group.all_reduce(&sent)?.wait()?, blocks(&sum, ranks))?,
        verdict("reduce_scatter", group.reduce_scatter(&sent)?.wait()?, blocks(&|_| sum(rank), 1))?,
        verdict("all_gather", group.all_gather(&sent.narrow(0, 0, 1000)?)?.wait()?, blocks(&|from| from, ranks))?,
        verdict("all_to_all", group.all_to_all(&sent)?.wait()?, blocks(&|from| from + 2 * rank, ranks))?,
    ];
    if ranks > 1 {
        // Each rank sends one block to every lower rank, and none to the others.
        let received =
            group.all_to_all_rows(&sent.reshape((ranks, ()))?, |from, to| usize::from(to < from))?.flatten_all()?;
        let expected =
            blocks(&|at| if rank + 1 < ranks { rank + 1 + at + 2 * rank } else { 0 }, (ranks - rank - 1).max(1));
        lines.push(verdict("uneven all_to_all", received, expected)?);
        let ones = (sent.ones_like()? * f64::from(rank < 2))?.to_dtype(DType::BF16)?;
        group.all_reduce_in_place(&ones)?;
        lines.push(verdict("bfloat16 sum", ones.to_dtype(DType::F32)?, blocks(&|_| 2, ranks))?);
    }
    Ok(lines)
}
