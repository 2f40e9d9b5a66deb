//! The arguments and results of the kernels for a mixture of experts.
//!
//! A *pair* is a token and one of its chosen experts. Pairs are sorted by expert, so that each expert's rows lie
//! together, as a *group*.

use std::ops::Range;

use candle_core::{Result, Tensor};

use crate::{Indices, require};

/// The most that a router may choose among.
pub const MOST_EXPERTS: usize = 1024;
/// In place of a token's given experts: the router is to choose.
pub const UNROUTED: u32 = u32::MAX;
/// In decoding, the place of a pair whose expert is on another rank.
pub const NOT_LOCAL: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scoring {
    Softmax,
    Sigmoid,
}

/// How a router's logits choose experts and weigh them.
#[derive(Clone)]
pub struct Routing {
    pub chosen: usize,
    pub scoring: Scoring,
    /// Whether the chosen scores are divided by their sum.
    pub normalises: bool,
    pub scale: f32,
    /// `[experts]`, added to the scores only to choose.
    pub bias: Option<Tensor>,
    /// The experts form so many equal sets. Only those of the `open_sets` with the best two scores can be chosen.
    pub sets: usize,
    pub open_sets: usize,
}

impl Routing {
    /// The best of all, by a softmax over them.
    pub fn top(chosen: usize) -> Self {
        Self { chosen, scoring: Scoring::Softmax, normalises: true, scale: 1.0, bias: None, sets: 1, open_sets: 1 }
    }

    pub fn suits(&self, experts: usize) -> bool {
        (1..=self.sets).contains(&self.open_sets)
            && experts <= MOST_EXPERTS
            && experts.is_multiple_of(self.sets)
            && (self.sets == 1 || experts >= 2 * self.sets)
            && (1..=experts / self.sets * self.open_sets).contains(&self.chosen)
    }

    /// Checks the shapes, and gives the counts of tokens and of experts.
    pub(crate) fn sizes(&self, logits: &Tensor, experts: Option<&Tensor>) -> Result<(usize, usize)> {
        let (tokens, count) = logits.dims2()?;
        require!(self.suits(count) && self.bias.as_ref().is_none_or(|bias| bias.dims() == [count]));
        require!(experts.is_none_or(|experts| experts.dims() == [tokens, self.chosen]));
        Ok((tokens, count))
    }
}

/// Keeps a sum of scores from being 0, as in transformers.
pub(crate) const LEAST_SUM: f32 = 1e-20;

/// Each `[tokens, chosen]`.
#[derive(Clone)]
pub struct Routes {
    /// In `U32`, the best first.
    pub experts: Tensor,
    /// In float32.
    pub weights: Tensor,
}

/// Pairs in their sorted order.
pub struct Groups {
    /// `[groups + 1]`: the first row of each.
    pub starts: Vec<usize>,
    /// `[pairs]`: the row of each pair, and the token of each row.
    pub places: Indices,
    pub tokens: Indices,
}

impl Groups {
    /// From `[tokens × chosen]` experts, each below `count`.
    pub fn new(experts: &[u32], chosen: usize, count: usize) -> Self {
        let mut order = Vec::from_iter(0..experts.len());
        order.sort_by_key(|&pair| experts[pair]);
        let mut places = vec![0; order.len()];
        order.iter().enumerate().for_each(|(row, &pair)| places[pair] = row);
        Self {
            starts: (0..=count)
                .map(|expert| order.partition_point(|&pair| (experts[pair] as usize) < expert))
                .collect(),
            places: places.into_iter().collect(),
            tokens: order.into_iter().map(|pair| pair / chosen).collect(),
        }
    }

    /// The starts of so many groups, which share the rows equally.
    pub fn equal(groups: usize, rows: usize) -> Vec<usize> {
        (0..=groups).map(|group| group * rows / groups).collect()
    }
}

/// A matrix for each group, from the rows of one.
#[derive(Clone)]
pub struct Stack {
    /// `[groups × rows of each, columns]`
    pub matrix: Tensor,
    pub groups: usize,
    /// Those of each group's rows that are meant.
    pub rows: Range<usize>,
    pub is_transposed: bool,
}

impl Stack {
    pub fn new(matrix: Tensor, groups: usize) -> Self {
        Self { rows: 0..matrix.dims()[0] / groups, matrix, groups, is_transposed: false }
    }

    pub fn t(&self) -> Self {
        Self { is_transposed: !self.is_transposed, ..self.clone() }
    }

    /// Of each group's matrix.
    pub fn dims(&self) -> [usize; 2] {
        let [rows, columns] = [self.rows.len(), self.matrix.dims()[1]];
        if self.is_transposed { [columns, rows] } else { [rows, columns] }
    }

    pub(crate) fn first_row(&self, group: usize) -> usize {
        group * (self.matrix.dims()[0] / self.groups) + self.rows.start
    }

    pub(crate) fn get(&self, group: usize) -> Result<Tensor> {
        let own = self.matrix.narrow(0, self.first_row(group), self.rows.len())?;
        if self.is_transposed { own.t() } else { Ok(own) }
    }

    /// Checks that `a × self` has the shape of `c`, and gives each group that has rows, with its part of both.
    pub(crate) fn parts(&self, a: &Tensor, c: &Tensor, starts: &[usize]) -> Result<Vec<(usize, [Tensor; 2])>> {
        let [terms, columns] = self.dims();
        let rows = a.dim(0)?;
        require!(a.dims() == [rows, terms] && c.dims() == [rows, columns]);
        require!(self.rows.end <= self.matrix.dim(0)? / self.groups && starts.len() == self.groups + 1);
        check_starts(starts, rows)?;
        let part = |group: usize| {
            let [a, c] = [a, c].map(|x| x.narrow(0, starts[group], starts[group + 1] - starts[group]));
            Ok((group, [a?, c?]))
        };
        (0..self.groups).filter(|&group| starts[group] < starts[group + 1]).map(part).collect()
    }
}

/// Checks that groups with these starts divide so many rows among them.
pub(crate) fn check_starts(starts: &[usize], rows: usize) -> Result<()> {
    require!(starts.is_sorted() && starts.first() == Some(&0) && starts.last() == Some(&rows));
    Ok(())
}

/// Checks the shapes of [`Kernels::combine`](crate::Kernels::combine), and gives `[tokens, chosen, width]`.
pub(crate) fn combined_sizes(x: &Tensor, places: &Indices, weights: &Tensor) -> Result<[usize; 3]> {
    let (pairs, width) = x.dims2()?;
    let (tokens, chosen) = weights.dims2()?;
    require!(pairs == tokens * chosen && places.len() == pairs && places.are_below(pairs));
    Ok([tokens, chosen, width])
}

/// Each group of `x` that has rows, with its part of `biases`.
pub(crate) fn with_biases(x: &Tensor, biases: &Tensor, starts: &[usize]) -> Result<Vec<[Tensor; 2]>> {
    let width = x.dim(1)?;
    let groups = starts.windows(2).enumerate().filter(|(_, ends)| ends[0] < ends[1]);
    groups
        .map(|(at, ends)| Ok([x.narrow(0, ends[0], ends[1] - ends[0])?, biases.narrow(0, at * width, width)?]))
        .collect()
}
