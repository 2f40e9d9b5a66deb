//! Expert parallelism. Each rank holds a contiguous range of a layer's experts. One all-to-all dispatches each token to
//! the ranks of its experts, and a second one combines by sending the outputs back.
//!
//! The message sizes follow the routes, so no token is padded or dropped, but the host must know the routes.

use anyhow::Result;
use candle_core::Tensor;
use rlhf_dist::ProcessGroup;
use rlhf_kernels::{Activation, ExpertGroups, Kernels, Stack};

use crate::layers::expert_mlp::{ExpertMlp, ExpertMlpSaved};
use crate::layers::grouped_linear::{GroupedOps, GroupedWeights};
use crate::params::AxisPartition;

/// The sizes and the row order of one layer's all-to-alls, for one micro-batch.
pub(crate) struct AllToAll {
    group: ProcessGroup,
    /// `[source rank, destination rank]`: the number of rows that dispatch sends.
    row_counts: Vec<usize>,
    /// The received rows, sorted by this rank's experts. If there are none, one row of zeros takes their place, since
    /// no kernel accepts an empty tensor.
    pub received: ExpertGroups,
}

impl AllToAll {
    /// Exchanges the counts of rows. This is a collective: each rank of `group` calls it with its own `sorted` pairs.
    pub fn new(group: ProcessGroup, experts: &AxisPartition, sorted: &ExpertGroups) -> Result<Self> {
        let local_counts = sorted.starts.windows(2).map(|ends| ends[1] - ends[0]).collect();
        let all_counts = group.all_gather_counts(local_counts)?; // [ranks, experts]
        let experts_on = |rank: usize| experts.start_on(rank)..experts.start_on(rank + 1);
        let mut row_counts = Vec::new();
        let mut received_experts = Vec::<u32>::new();
        for source_counts in all_counts.chunks(experts.length) {
            for destination in 0..group.size() {
                row_counts.push(source_counts[experts_on(destination)].iter().sum());
            }
            for (expert, &count) in (0..).zip(&source_counts[experts_on(group.rank())]) {
                received_experts.extend(std::iter::repeat_n(expert, count));
            }
        }
        if received_experts.is_empty() {
            received_experts.push(0);
        }
        Ok(Self { group, row_counts, received: ExpertGroups::new(&received_experts, 1, experts.local_length()) })
    }

    fn row_count(&self, source: usize, destination: usize) -> usize {
        self.row_counts[source * self.group.size() + destination]
    }

    /// Sends this rank's rows, sorted by expert, to the experts' ranks. Returns every rank's rows for this rank's
    /// experts, also sorted by expert.
    pub fn dispatch(&self, kernels: &dyn Kernels, x: &Tensor) -> Result<Tensor> {
        let by_rank = self.group.all_to_all_rows(x, |from, to| self.row_count(from, to))?;
        Ok(kernels.gather(&by_rank, &self.received.tokens)?)
    }

    /// Sends rows back to the ranks that they came from. Dispatch and combine are each other's backward pass.
    pub fn combine(&self, kernels: &dyn Kernels, x: &Tensor) -> Result<Tensor> {
        let by_rank = kernels.gather(x, &self.received.places)?;
        self.group.all_to_all_rows(&by_rank, |from, to| self.row_count(to, from))
    }
}

/// This rank's experts of an expert-parallel layer.
pub(crate) struct LocalExperts {
    pub group: ProcessGroup,
    /// Which experts each rank holds.
    pub experts: AxisPartition,
    pub mlp: ExpertMlp<GroupedWeights>,
}

/// What the backward pass needs of the rows that this rank's experts computed.
pub(crate) struct ExpertParallelSaved {
    pub all_to_all: AllToAll,
    /// `[received rows, hidden]`
    pub input: Tensor,
    pub mlp: ExpertMlpSaved,
}

impl LocalExperts {
    /// Returns the experts' outputs for the pairs of `x [tokens, hidden]`, in their `sorted` order.
    pub fn expert_parallel_forward(
        &self,
        kernels: &dyn Kernels,
        x: &Tensor,
        sorted: &ExpertGroups,
    ) -> Result<(Tensor, ExpertParallelSaved)> {
        let all_to_all = AllToAll::new(self.group, &self.experts, sorted)?;
        let input = all_to_all.dispatch(kernels, &kernels.gather(x, &sorted.tokens)?)?;
        let mut ops = KernelOps { kernels, starts: &all_to_all.received.starts };
        let (outputs, mlp) = self.mlp.forward(&mut ops, input.clone())?;
        let outputs = all_to_all.combine(kernels, &outputs)?;
        Ok((outputs, ExpertParallelSaved { all_to_all, input, mlp }))
    }

    /// Returns the FLOPs of the experts' GEMMs on this many rows.
    pub fn flops(&self, rows: usize) -> u64 {
        self.mlp.flops(rows)
    }
}

/// Calls the kernels directly. The number of received rows varies, so a decode step has no fixed buffers for them.
struct KernelOps<'a> {
    kernels: &'a dyn Kernels,
    starts: &'a [usize],
}

impl GroupedOps for KernelOps<'_> {
    fn matmul(&mut self, x: &Tensor, matrices: &Stack, bias: Option<&Tensor>) -> Result<Tensor> {
        let y = self.kernels.matmul_groups(None, x, matrices, self.starts)?;
        if let Some(bias) = bias {
            self.kernels.add_groups(&y, bias, self.starts)?;
        }
        Ok(y)
    }

    fn activate(&mut self, activation: Activation, x: &Tensor, up: Option<&Tensor>) -> Result<Tensor> {
        Ok(self.kernels.activate(activation, x, up)?)
    }

    fn add(&mut self, x: &Tensor, y: &Tensor) -> Result<()> {
        Ok(self.kernels.add(x, y)?)
    }
}
