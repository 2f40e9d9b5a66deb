//! The pages of the layers with a sliding window. Each stands beside a page of the [cache](super::cache), with the same
//! tokens, for as long as some sequence's window touches it.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use rlhf_kernels::PAGE;

pub struct WindowPages {
    pub window: usize,
    pub size: usize,
    /// For each page of the cache.
    beside: Vec<Beside>,
    free: Vec<u32>,
    /// With a prefix cache: the pages of the cache whose own nothing uses, by when those were released.
    idle: BTreeMap<u64, u32>,
    clock: u64,
}

#[derive(Clone, Default)]
struct Beside {
    own: Option<u32>,
    users: usize,
    released: u64,
}

impl WindowPages {
    /// So many, beside a cache of so many `pages`.
    pub fn new(window: usize, size: usize, pages: usize) -> Self {
        let beside = vec![Beside::default(); pages];
        let free = (0..size as u32).rev().collect();
        Self { window, size, beside, free, idle: BTreeMap::new(), clock: 0 }
    }

    /// Among a sequence's pages, the first that the token at this position sees.
    pub fn first_seen(&self, position: usize) -> usize {
        (position + 1).saturating_sub(self.window) / PAGE
    }

    pub fn available(&self) -> usize {
        self.free.len() + self.idle.len()
    }

    pub fn get(&self, page: u32) -> Option<u32> {
        self.beside[page as usize].own
    }

    /// Adds a user to the one beside `page`. If there was none, gives the new one, which holds nothing yet.
    pub fn hold(&mut self, page: u32) -> Result<Option<u32>> {
        let mut new = None;
        if self.get(page).is_none() {
            let oldest = self.idle.values().next().copied().filter(|_| self.free.is_empty());
            oldest.into_iter().for_each(|page| self.forget(page));
            new = Some(self.free.pop().context("the sliding window's cache is full")?);
        }
        let Beside { own, users, released } = &mut self.beside[page as usize];
        self.idle.remove(released);
        (*own, *users) = (own.or(new), *users + 1);
        Ok(new)
    }

    pub fn release(&mut self, pages: &[u32], keeps_prefixes: bool) {
        for &page in pages {
            let Beside { users, released, .. } = &mut self.beside[page as usize];
            *users -= 1;
            if *users == 0 && keeps_prefixes {
                self.clock += 1;
                *released = self.clock;
                self.idle.insert(self.clock, page);
            } else if *users == 0 {
                self.forget(page);
            }
        }
    }

    /// Frees the one beside `page`, which has no user.
    pub fn forget(&mut self, page: u32) {
        let Beside { own, released, .. } = std::mem::take(&mut self.beside[page as usize]);
        self.idle.remove(&released);
        self.free.extend(own);
    }
}
