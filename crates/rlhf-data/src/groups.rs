//! Groups: the responses to one prompt, found by identity and never by position.

use std::collections::HashMap;
use std::hash::Hash;

use crate::episode::Episode;

/// A number for each key. Equal keys get the same, and they count up in the order that the keys first appear.
pub fn numbered<K: Hash + Eq>(keys: impl IntoIterator<Item = K>) -> Vec<u32> {
    let mut numbers = HashMap::new();
    let number = |key| {
        let next = numbers.len() as u32;
        *numbers.entry(key).or_insert(next)
    };
    keys.into_iter().map(number).collect()
}

pub fn group_numbers(batch: &[Episode]) -> Vec<u32> {
    numbered(batch.iter().map(|episode| episode.group))
}

/// Sorts `items`, of which each has a number from [`numbered`], into their groups.
pub fn grouped<T>(numbers: Vec<u32>, items: impl IntoIterator<Item = T>) -> Vec<Vec<T>> {
    let mut groups: Vec<Vec<T>> = Vec::new();
    for (number, item) in numbers.into_iter().zip(items) {
        groups.resize_with(groups.len().max(number as usize + 1), Vec::new);
        groups[number as usize].push(item);
    }
    groups
}

/// Whether a group's values differ. As in verl, a group of one counts too.
pub fn has_signal(values: &[f64]) -> bool {
    values.len() == 1 || values.iter().any(|value| *value != values[0])
}
