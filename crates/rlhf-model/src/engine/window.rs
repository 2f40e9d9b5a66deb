//! The pool of pages for sliding-window layers.
//!
//! A window page belongs to a page of the [main cache](super::cache) and holds the same tokens. It is only needed while
//! some sequence's window overlaps it, so this pool can be much smaller than the main one. The methods here identify a
//! window page by its main page.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use rlhf_kernels::PAGE_SIZE;

pub struct WindowPages {
    /// The length of the window, in tokens.
    pub window: usize,
    /// The number of pages in this pool.
    pub size: usize,
    /// An entry for each main page.
    entries: Vec<WindowEntry>,
    free: Vec<u32>,
    /// With prefix caching, the main pages whose window pages are not in use, by the time of their release.
    evictable: BTreeMap<u64, u32>,
    clock: u64,
}

#[derive(Clone, Default)]
struct WindowEntry {
    window_page: Option<u32>,
    ref_count: usize,
    released_at: u64,
}

impl WindowPages {
    pub fn new(window: usize, size: usize, main_pages: usize) -> Self {
        let entries = vec![WindowEntry::default(); main_pages];
        let free = (0..size as u32).rev().collect();
        Self { window, size, entries, free, evictable: BTreeMap::new(), clock: 0 }
    }

    /// The index in a sequence's page table of the first page that the token at `position` attends to.
    pub fn first_visible_page(&self, position: usize) -> usize {
        (position + 1).saturating_sub(self.window) / PAGE_SIZE
    }

    /// The number of pages that are free or can be evicted.
    pub fn available(&self) -> usize {
        self.free.len() + self.evictable.len()
    }

    /// The window page of a main page, if it has one.
    pub fn get(&self, page: u32) -> Option<u32> {
        self.entries[page as usize].window_page
    }

    /// Adds a reference to the window page of `page`. If it had none, allocates one and returns it, still unwritten.
    pub fn acquire(&mut self, page: u32) -> Result<Option<u32>> {
        let mut allocated = None;
        if self.get(page).is_none() {
            if self.free.is_empty()
                && let Some(&oldest) = self.evictable.values().next()
            {
                self.evict(oldest);
            }
            allocated = Some(self.free.pop().context("the sliding window's cache is full")?);
            self.entries[page as usize].window_page = allocated;
        }
        let entry = &mut self.entries[page as usize];
        self.evictable.remove(&entry.released_at);
        entry.ref_count += 1;
        Ok(allocated)
    }

    /// Drops a reference to the window page of each of `pages`.
    pub fn release(&mut self, pages: &[u32], prefix_caching: bool) {
        for &page in pages {
            let entry = &mut self.entries[page as usize];
            entry.ref_count -= 1;
            if entry.ref_count > 0 {
                continue;
            }
            if prefix_caching {
                self.clock += 1;
                entry.released_at = self.clock;
                self.evictable.insert(self.clock, page);
            } else {
                self.evict(page);
            }
        }
    }

    /// Frees the window page of `page`, if it has one. It must not be in use.
    pub fn evict(&mut self, page: u32) {
        let entry = std::mem::take(&mut self.entries[page as usize]);
        self.evictable.remove(&entry.released_at);
        self.free.extend(entry.window_page);
    }
}
