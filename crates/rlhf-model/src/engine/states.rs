//! The pool of states for recurrent layers.
//!
//! Each running response has one slot. With prefix caching, the other slots keep *snapshots* of earlier states. A state
//! cannot be rewound, so a prompt can only continue from a snapshot of one of its own prefixes.

use std::collections::VecDeque;

use anyhow::{Context, Result};

use crate::prefix::PrefixKeyBuf;

pub struct StateSlots {
    free: Vec<u32>,
    /// The least recently used snapshot comes first.
    snapshots: VecDeque<StateSnapshot>,
}

struct StateSnapshot {
    /// The prefix that the state has consumed.
    prefix: PrefixKeyBuf,
    slot: u32,
}

impl StateSlots {
    pub fn new(slots: usize) -> Self {
        Self { free: (0..slots as u32).rev().collect(), snapshots: VecDeque::new() }
    }

    /// The number of slots that are free or can be evicted.
    pub fn available(&self) -> usize {
        self.free.len() + self.snapshots.len()
    }

    /// Allocates a free slot, or else evicts the least recently used snapshot.
    pub fn allocate(&mut self) -> Result<u32> {
        match self.free.pop() {
            Some(slot) => Ok(slot),
            None => Ok(self.snapshots.pop_front().context("the cache of states is full")?.slot),
        }
    }

    /// Releases a slot. If the `prefix` that its state has consumed is given and has no snapshot yet, the slot becomes
    /// that snapshot.
    pub fn release(&mut self, slot: u32, prefix: Option<PrefixKeyBuf>) {
        match prefix {
            Some(prefix) if self.snapshots.iter().all(|snapshot| snapshot.prefix != prefix) => {
                self.snapshots.push_back(StateSnapshot { prefix, slot });
            }
            _ => self.free.push(slot),
        }
    }

    /// The length and the slot of the longest snapshot that is a prefix of `key`.
    pub fn longest_snapshot(&self, key: &PrefixKeyBuf) -> Option<(usize, u32)> {
        let matching = self.snapshots.iter().filter(|snapshot| key.starts_with(&snapshot.prefix));
        matching.map(|snapshot| (snapshot.prefix.tokens().len(), snapshot.slot)).max()
    }

    /// Makes the snapshot in `slot` the last to be evicted.
    pub fn mark_used(&mut self, slot: u32) {
        if let Some(index) = self.snapshots.iter().position(|snapshot| snapshot.slot == slot)
            && let Some(snapshot) = self.snapshots.remove(index)
        {
            self.snapshots.push_back(snapshot);
        }
    }
}
