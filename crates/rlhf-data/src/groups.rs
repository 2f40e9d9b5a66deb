//! Groups a batch's episodes by prompt. Groups are identified by a key, never by position in the batch.

use std::collections::HashMap;
use std::hash::Hash;

use crate::episode::Episode;

/// Maps keys to the ids 0, 1, 2, ... in order of first appearance. Equal keys get the same id.
pub fn dense_ids<K: Hash + Eq>(keys: impl IntoIterator<Item = K>) -> Vec<u32> {
    let mut ids = HashMap::new();
    let id = |key| {
        let next = ids.len() as u32;
        *ids.entry(key).or_insert(next)
    };
    keys.into_iter().map(id).collect()
}

/// Returns each episode's group as a dense id.
pub fn dense_group_ids(batch: &[Episode]) -> Vec<u32> {
    dense_ids(batch.iter().map(|episode| episode.group))
}

/// Splits `items` into groups, given each item's id from [`dense_ids`].
pub fn split_by_id<T>(ids: Vec<u32>, items: impl IntoIterator<Item = T>) -> Vec<Vec<T>> {
    let mut groups: Vec<Vec<T>> = Vec::new();
    for (id, item) in ids.into_iter().zip(items) {
        groups.resize_with(groups.len().max(id as usize + 1), Vec::new);
        groups[id as usize].push(item);
    }
    groups
}

/// Returns whether a group's values differ, so that it has nonzero advantages. As in verl, a group of one also passes.
pub fn has_signal(values: &[f64]) -> bool {
    values.len() == 1 || values.iter().any(|value| *value != values[0])
}
