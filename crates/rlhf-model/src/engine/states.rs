//! The slots of the recurrent layers' states: one for each running response. With a prefix cache, the others keep
//! *snapshots*. A state cannot be taken back, so a prompt can go on only from one that is at a start of its own.

use std::collections::VecDeque;

use anyhow::{Context, Result};

pub struct States {
    free: Vec<u32>,
    /// The tokens that each has seen, and its slot. The first was used longest ago.
    snapshots: VecDeque<(Vec<u32>, u32)>,
}

impl States {
    pub fn new(slots: usize) -> Self {
        Self { free: (0..slots as u32).rev().collect(), snapshots: VecDeque::new() }
    }

    pub fn available(&self) -> usize {
        self.free.len() + self.snapshots.len()
    }

    pub fn allocate(&mut self) -> Result<u32> {
        self.free.pop().or_else(|| Some(self.snapshots.pop_front()?.1)).context("the cache of states is full")
    }

    /// It becomes a snapshot if the tokens that it has `seen` are given.
    pub fn release(&mut self, slot: u32, seen: Option<Vec<u32>>) {
        match seen.filter(|seen| self.snapshots.iter().all(|(other, _)| other != seen)) {
            Some(seen) => self.snapshots.push_back((seen, slot)),
            None => self.free.push(slot),
        }
    }

    /// The length and slot of the longest snapshot that `tokens` start with.
    pub fn longest(&self, tokens: &[u32]) -> Option<(usize, u32)> {
        let matching = self.snapshots.iter().filter(|(seen, _)| tokens.starts_with(seen));
        matching.map(|(seen, slot)| (seen.len(), *slot)).max()
    }

    pub fn mark_used(&mut self, slot: u32) {
        let used = self.snapshots.iter().position(|(_, own)| *own == slot).and_then(|at| self.snapshots.remove(at));
        self.snapshots.extend(used);
    }
}
