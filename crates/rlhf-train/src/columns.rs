//! Containers for per-token values: [`Column`] for a whole batch, and [`FlatBatch`] for a selection of its episodes.

use std::ops::{Index, IndexMut, Range};
use std::sync::Arc;

use rlhf_data::Episode;

/// A value for each token of a batch, in one flat array as plugins expect. Indexing it gives one episode's values. The
/// array is empty until the values have been computed.
#[derive(Clone)]
pub struct Column<T> {
    /// Where each episode starts in `all`, `[episodes + 1]`.
    offsets: Arc<[usize]>,
    pub all: Vec<T>,
}

impl<T> Column<T> {
    /// Another column for the same episodes.
    pub fn with_values<U>(&self, all: Vec<U>) -> Column<U> {
        Column { offsets: self.offsets.clone(), all }
    }

    pub fn offsets(&self) -> &[usize] {
        &self.offsets
    }

    pub fn episodes(&self) -> impl Iterator<Item = &[T]> + Clone {
        (0..self.offsets.len() - 1).map(|index| &self[index])
    }

    fn span(&self, index: usize) -> Range<usize> {
        if self.all.is_empty() { 0..0 } else { self.offsets[index]..self.offsets[index + 1] }
    }
}

impl Column<bool> {
    pub fn masks(episodes: &[Episode]) -> Self {
        let mut offsets = vec![0];
        let mut all = Vec::with_capacity(episodes.iter().map(|episode| episode.mask.len()).sum());
        for episode in episodes {
            all.extend(&episode.mask);
            offsets.push(all.len());
        }
        Self { offsets: offsets.into(), all }
    }
}

impl<T> Index<usize> for Column<T> {
    type Output = [T];

    fn index(&self, index: usize) -> &[T] {
        &self.all[self.span(index)]
    }
}

impl<T> IndexMut<usize> for Column<T> {
    fn index_mut(&mut self, index: usize) -> &mut [T] {
        let span = self.span(index);
        &mut self.all[span]
    }
}

/// The layout of some episodes whose tokens are concatenated into `[tokens]` arrays, as plugins and models expect.
pub struct FlatBatch {
    /// The indices of the episodes in the batch.
    pub members: Vec<usize>,
    /// Where each member's tokens start, `[members + 1]`.
    pub offsets: Vec<usize>,
    /// The loss mask, `[tokens]`.
    pub mask: Vec<bool>,
}

impl FlatBatch {
    pub fn new(masks: &Column<bool>, members: &[usize]) -> Self {
        Self::from_fn(members, |index| &masks[index])
    }

    pub fn from_fn<M: AsRef<[bool]>>(members: &[usize], mask_of: impl Fn(usize) -> M) -> Self {
        let mut offsets = vec![0];
        let mut mask = Vec::new();
        for &member in members {
            mask.extend(mask_of(member).as_ref());
            offsets.push(mask.len());
        }
        Self { members: members.into(), offsets, mask }
    }

    /// Concatenates the members' values into a `[tokens]` array.
    pub fn gather<'a>(&self, values_of: impl Fn(usize) -> &'a [f32]) -> Vec<f32> {
        Vec::from_iter(self.members.iter().copied().map(values_of)).concat()
    }

    /// Splits a `[tokens]` array into a slice for each member.
    pub fn split<'a, T>(&self, flat: &'a [T]) -> impl Iterator<Item = &'a [T]> {
        self.offsets.windows(2).map(|span| &flat[span[0]..span[1]])
    }
}
