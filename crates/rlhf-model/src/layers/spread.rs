//! Expert parallelism. Each rank holds a run of a layer's experts. A token's rows go to the ranks of the experts that
//! it chose, and their results come back. The messages are as long as the routes make them, so nothing is padded or
//! dropped, and the host must know the routes.

use anyhow::Result;
use candle_core::Tensor;
use rlhf_dist::Group;
use rlhf_kernels::{Activation, Groups, Kernels, Stack};

use crate::params::Parts;

/// One layer's rows on their way, in one pass.
pub(crate) struct Trade {
    group: Group,
    /// `[from, to]`
    rows: Vec<usize>,
    /// The rows that arrive, by this rank's experts. If none does, one of zeros stands in, since no kernel takes an
    /// empty tensor.
    pub arrived: Groups,
}

impl Trade {
    /// Every rank of the group calls it at once, with its own `sorted` pairs.
    pub fn new(group: Group, experts: &Parts, sorted: &Groups) -> Result<Self> {
        // [ranks, experts]
        let counts = group.counts(sorted.starts.windows(2).map(|ends| ends[1] - ends[0]).collect())?;
        let held_by = |rank: usize| experts.start_on(rank)..experts.start_on(rank + 1);
        let of_ranks = || counts.chunks(experts.length);
        let rows = of_ranks().flat_map(|from| (0..group.size()).map(|to| from[held_by(to)].iter().sum())).collect();
        let own = of_ranks().flat_map(|from| (0..).zip(&from[held_by(group.rank())]));
        let mut chosen: Vec<u32> = own.flat_map(|(expert, &count)| std::iter::repeat_n(expert, count)).collect();
        chosen.resize(chosen.len().max(1), 0);
        Ok(Self { group, rows, arrived: Groups::new(&chosen, 1, experts.own_length()) })
    }

    /// From this rank's rows, sorted by expert, to all ranks' rows for its experts, sorted likewise.
    pub fn send(&self, kernels: &dyn Kernels, x: &Tensor) -> Result<Tensor> {
        let arrived = self.group.trade_rows(x, |from, to| self.rows[from * self.group.size() + to])?;
        Ok(kernels.gather(&arrived, &self.arrived.tokens)?)
    }

    /// The way back. Each way is the other's backward pass.
    pub fn bring_back(&self, kernels: &dyn Kernels, x: &Tensor) -> Result<Tensor> {
        let by_rank = kernels.gather(x, &self.arrived.places)?;
        self.group.trade_rows(&by_rank, |to, from| self.rows[from * self.group.size() + to])
    }
}

/// A rank's experts, with their weights as they are now, so that a decoding step can keep them.
pub(crate) struct HeldExperts {
    pub group: Group,
    pub experts: Parts,
    pub activation: Activation,
    /// Of the gate, `up` and `down`, each with its bias.
    pub layers: [(Stack, Option<Tensor>); 3],
}

/// Each `[rows that arrived, _]`.
pub(crate) struct Served {
    pub trade: Trade,
    pub input: Tensor,
    pub gate: Tensor,
    pub up: Tensor,
}

impl HeldExperts {
    /// The results for the pairs of `x [tokens, hidden]`, in their `sorted` order.
    pub fn consult(&self, kernels: &dyn Kernels, x: &Tensor, sorted: &Groups) -> Result<(Tensor, Served)> {
        let trade = Trade::new(self.group, &self.experts, sorted)?;
        let input = trade.send(kernels, &kernels.gather(x, &sorted.tokens)?)?;
        let starts = &trade.arrived.starts;
        let apply = |x: &Tensor, (weights, bias): &(Stack, Option<Tensor>)| {
            let y = kernels.matmul_groups(None, x, weights, starts)?;
            bias.iter().try_for_each(|bias| kernels.add_groups(&y, bias, starts)).map(|()| y)
        };
        let gate = apply(&input, &self.layers[0])?;
        let up = apply(&input, &self.layers[1])?;
        let results = apply(&kernels.activate(self.activation, &gate, Some(&up))?, &self.layers[2])?;
        Ok((trade.bring_back(kernels, &results)?, Served { trade, input, gate, up }))
    }

    /// Those of the products for so many rows.
    pub fn flops(&self, rows: usize) -> u64 {
        self.layers.iter().map(|(weights, _)| 2 * (rows * weights.dims()[0] * weights.dims()[1]) as u64).sum()
    }
}
