//! The arguments and results of the mixture-of-experts (MoE) kernels.
//!
//! A *pair* is a token together with one of its top-k experts. Dispatch sorts the pairs by expert, so that each
//! expert's rows are contiguous. Those rows are one *group* of a grouped GEMM.

use std::ops::Range;

use candle_core::{Result, Tensor};

use crate::{Indices, Weight, require};

/// The largest number of experts that a router supports.
pub const MAX_EXPERTS: usize = 1024;
/// Marks a token that has no replayed route, so that the router chooses its experts.
pub const UNROUTED: u32 = u32::MAX;
/// In a decode step, the sorted position of a pair whose expert is on another rank.
pub const NOT_LOCAL: u32 = u32::MAX;

/// The function that turns a router's logits into scores.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scoring {
    Softmax,
    Sigmoid,
}

/// How a router selects and weights experts from its logits.
#[derive(Clone)]
pub struct Routing {
    /// The number of experts for each token.
    pub top_k: usize,
    pub scoring: Scoring,
    /// Whether the selected scores are divided by their sum.
    pub normalises: bool,
    /// Multiplies the routing weights.
    pub scale: f32,
    /// `[experts]`. It is added to the scores to select the experts, and does not affect their weights.
    pub bias: Option<Tensor>,
    /// `[experts]`. Each multiplies the routing weights of its expert. The backward kernel does not apply them.
    pub expert_scales: Option<Tensor>,
    /// DeepSeek's group-limited routing divides the experts into this many equal groups. 1 turns it off.
    pub expert_groups: usize,
    /// A token's experts come from this many groups: those whose two best scores have the largest sum.
    pub top_groups: usize,
}

impl Routing {
    /// Plain top-k routing, with softmax scores that are renormalised over the selected experts.
    pub fn top(top_k: usize) -> Self {
        Self {
            top_k,
            scoring: Scoring::Softmax,
            normalises: true,
            scale: 1.0,
            bias: None,
            expert_scales: None,
            expert_groups: 1,
            top_groups: 1,
        }
    }

    /// Whether the kernels support this routing among so many experts.
    pub fn is_valid_for(&self, experts: usize) -> bool {
        (1..=self.expert_groups).contains(&self.top_groups)
            && experts <= MAX_EXPERTS
            && experts.is_multiple_of(self.expert_groups)
            && (self.expert_groups == 1 || experts >= 2 * self.expert_groups)
            && (1..=experts / self.expert_groups * self.top_groups).contains(&self.top_k)
    }

    /// Checks the shapes, and returns the numbers of tokens and of experts.
    pub(crate) fn sizes(&self, logits: &Tensor, experts: Option<&Tensor>) -> Result<(usize, usize)> {
        let (tokens, count) = logits.dims2()?;
        require!(self.is_valid_for(count));
        require!(self.bias.iter().chain(&self.expert_scales).all(|x| x.dims() == [count]));
        require!(experts.is_none_or(|experts| experts.dims() == [tokens, self.top_k]));
        Ok((tokens, count))
    }
}

/// Added to a sum of scores before dividing by it, as in transformers.
pub(crate) const SCORE_SUM_EPSILON: f32 = 1e-20;

/// Each token's experts and routing weights.
#[derive(Clone)]
pub struct Routes {
    /// `[tokens, top_k]` in `U32`, the highest score first.
    pub experts: Tensor,
    /// `[tokens, top_k]` in float32.
    pub weights: Tensor,
}

/// The permutation that sorts pairs by expert.
pub struct ExpertGroups {
    /// `[groups + 1]`: the first sorted row of each group, and then the number of rows.
    pub starts: Vec<usize>,
    /// `[pairs]`: the sorted row of each pair.
    pub places: Indices,
    /// `[pairs]`: the token of each sorted row.
    pub tokens: Indices,
}

impl ExpertGroups {
    /// Sorts the pairs of `experts [tokens × top_k]` into `count` groups. The sort is stable.
    pub fn new(experts: &[u32], top_k: usize, count: usize) -> Self {
        let mut order = Vec::from_iter(0..experts.len());
        order.sort_by_key(|&pair| experts[pair]);
        let mut places = vec![0; order.len()];
        for (row, &pair) in order.iter().enumerate() {
            places[pair] = row;
        }
        let first_row = |expert: usize| order.partition_point(|&pair| (experts[pair] as usize) < expert);
        Self {
            starts: (0..=count).map(first_row).collect(),
            places: places.into_iter().collect(),
            tokens: order.into_iter().map(|pair| pair / top_k).collect(),
        }
    }

    /// Returns the starts of `groups` groups of equal size.
    pub fn equal(groups: usize, rows: usize) -> Vec<usize> {
        (0..=groups).map(|group| group * rows / groups).collect()
    }
}

/// The weights of a grouped GEMM: one matrix for each group, stacked along the rows.
#[derive(Clone)]
pub struct Stack {
    /// `[groups × rows of each group, columns]`
    pub matrix: Weight,
    pub groups: usize,
    /// The rows of each group that form its matrix. MLA uses a part of them; experts use all.
    pub rows: Range<usize>,
    /// Whether each group's matrix is transposed.
    pub is_transposed: bool,
}

/// One group's rows of the two activations of a grouped GEMM.
pub(crate) struct GroupRows {
    pub index: usize,
    pub input: Tensor,
    /// The result in the forward pass, and its gradient in the backward pass.
    pub output: Tensor,
}

impl Stack {
    /// Divides the rows of `matrix`, which must not be transposed, equally among the groups.
    pub fn new(matrix: impl Into<Weight>, groups: usize) -> Self {
        let matrix = matrix.into();
        Self { rows: 0..matrix.stored_dims()[0] / groups, matrix, groups, is_transposed: false }
    }

    /// Returns a view in which each group's matrix is transposed.
    pub fn t(&self) -> Self {
        Self { is_transposed: !self.is_transposed, ..self.clone() }
    }

    /// Returns the shape of one group's matrix.
    pub fn dims(&self) -> [usize; 2] {
        let rows = self.rows.len();
        let [_, columns] = self.matrix.stored_dims();
        if self.is_transposed { [columns, rows] } else { [rows, columns] }
    }

    pub(crate) fn rows_per_group(&self) -> usize {
        self.matrix.stored_dims()[0] / self.groups
    }

    pub(crate) fn first_row(&self, group: usize) -> usize {
        group * self.rows_per_group() + self.rows.start
    }

    /// Returns a view of one group's matrix.
    pub(crate) fn get(&self, group: usize) -> Result<Weight> {
        let matrix = self.matrix.narrow_rows(self.first_row(group), self.rows.len())?;
        if self.is_transposed { matrix.t() } else { Ok(matrix) }
    }

    /// Checks that `input × self` has the shape of `output`, and splits both into their non-empty groups.
    pub(crate) fn split_rows(&self, input: &Tensor, output: &Tensor, starts: &[usize]) -> Result<Vec<GroupRows>> {
        let [terms, columns] = self.dims();
        let rows = input.dim(0)?;
        require!(input.dims() == [rows, terms] && output.dims() == [rows, columns]);
        require!(self.rows.end <= self.rows_per_group() && starts.len() == self.groups + 1);
        check_starts(starts, rows)?;
        let mut groups = Vec::new();
        for (index, rows) in non_empty_groups(starts) {
            let input = input.narrow(0, rows.start, rows.len())?;
            let output = output.narrow(0, rows.start, rows.len())?;
            groups.push(GroupRows { index, input, output });
        }
        Ok(groups)
    }
}

/// Returns the index and the rows of each group that has any.
fn non_empty_groups(starts: &[usize]) -> impl Iterator<Item = (usize, Range<usize>)> {
    starts.windows(2).map(|ends| ends[0]..ends[1]).enumerate().filter(|(_, rows)| !rows.is_empty())
}

/// Checks that groups with these starts cover exactly `rows` rows.
pub(crate) fn check_starts(starts: &[usize], rows: usize) -> Result<()> {
    require!(starts.is_sorted() && starts.first() == Some(&0) && starts.last() == Some(&rows));
    Ok(())
}

/// Checks the shapes of [`Kernels::combine`](crate::Kernels::combine), and returns `[tokens, top_k, width]`.
pub(crate) fn combined_sizes(x: &Tensor, places: &Indices, weights: &Tensor) -> Result<[usize; 3]> {
    let (pairs, width) = x.dims2()?;
    let (tokens, top_k) = weights.dims2()?;
    require!(pairs == tokens * top_k && places.len() == pairs && places.are_below(pairs));
    Ok([tokens, top_k, width])
}

/// Returns each non-empty group's rows of `x`, with its `[width]` part of `biases`.
pub(crate) fn with_biases(x: &Tensor, biases: &Tensor, starts: &[usize]) -> Result<Vec<(Tensor, Tensor)>> {
    let width = x.dim(1)?;
    let mut groups = Vec::new();
    for (index, rows) in non_empty_groups(starts) {
        groups.push((x.narrow(0, rows.start, rows.len())?, biases.narrow(0, index * width, width)?));
    }
    Ok(groups)
}
