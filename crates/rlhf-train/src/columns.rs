//! Arrays with a value for each token: of a whole batch, and of some of its episodes.

use std::ops::{Index, IndexMut, Range};
use std::sync::Arc;

use rlhf_data::Episode;

/// A value for each token of a batch, in one array, as plugins take it. It is empty until it is computed.
#[derive(Clone)]
pub struct Column<T> {
    /// `[episodes + 1]`
    offsets: Arc<[usize]>,
    pub all: Vec<T>,
}

impl<T> Column<T> {
    /// Of the same episodes.
    pub fn with<U>(&self, all: Vec<U>) -> Column<U> {
        Column { offsets: self.offsets.clone(), all }
    }

    pub fn offsets(&self) -> &[usize] {
        &self.offsets
    }

    pub fn each(&self) -> impl Iterator<Item = &[T]> + Clone {
        (0..self.offsets.len() - 1).map(|at| &self[at])
    }

    fn span(&self, at: usize) -> Range<usize> {
        if self.all.is_empty() { 0..0 } else { self.offsets[at]..self.offsets[at + 1] }
    }
}

impl Column<bool> {
    pub fn masks(episodes: &[Episode]) -> Self {
        let mut offsets = vec![0];
        episodes.iter().for_each(|episode| offsets.push(offsets[offsets.len() - 1] + episode.mask.len()));
        let offsets = offsets.into();
        Self { offsets, all: Vec::from_iter(episodes.iter().map(|episode| &episode.mask[..])).concat() }
    }
}

impl<T> Index<usize> for Column<T> {
    type Output = [T];

    fn index(&self, at: usize) -> &[T] {
        &self.all[self.span(at)]
    }
}

impl<T> IndexMut<usize> for Column<T> {
    fn index_mut(&mut self, at: usize) -> &mut [T] {
        let span = self.span(at);
        &mut self.all[span]
    }
}

/// Some episodes as plugins and passes take them: `[tokens]` arrays, with the episodes end to end.
pub struct Flat {
    pub members: Vec<usize>,
    /// `[members + 1]`
    pub offsets: Vec<usize>,
    /// `[tokens]`
    pub mask: Vec<bool>,
}

impl Flat {
    pub fn of(masks: &Column<bool>, members: &[usize]) -> Self {
        Self::with(members, |at| &masks[at])
    }

    pub fn with<M: AsRef<[bool]>>(members: &[usize], mask_of: impl Fn(usize) -> M) -> Self {
        let mut offsets = vec![0];
        let mut mask = Vec::new();
        for &member in members {
            mask.extend(mask_of(member).as_ref());
            offsets.push(mask.len());
        }
        Self { members: members.into(), offsets, mask }
    }

    /// From each member's values.
    pub fn gather<'a>(&self, of: impl Fn(usize) -> &'a [f32]) -> Vec<f32> {
        Vec::from_iter(self.members.iter().copied().map(of)).concat()
    }

    /// A `[tokens]` array as a slice for each member.
    pub fn split<'a, T>(&self, flat: &'a [T]) -> impl Iterator<Item = &'a [T]> {
        self.offsets.windows(2).map(|span| &flat[span[0]..span[1]])
    }
}
