//! The paged KV cache. Pages have a fixed size, so sequences of any length come and go without moving any data.
//!
//! Pages are looked up by their contents in a prefix tree, where a page's parent holds the tokens before it. With
//! prefix caching, a page that no sequence uses stays in the tree until it is evicted, least recently used first.
//!
//! Every model has these pages, even if none of its layers stores anything in them. Layers with a
//! [sliding window](super::window) or a [recurrent state](super::states) have separate pools.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, Result};
use candle_core::{DType, Tensor};
use rlhf_kernels::{CacheKind, Heads, PAGE_SIZE, slot};

use crate::engine::size::CacheSize;
use crate::engine::states::StateSlots;
use crate::engine::window::WindowPages;
use crate::model::Model;
use crate::pass::cached::{CacheReads, TokenSlots};
use crate::prefix::{PageKey, PrefixKey};

/// The id of the prefix tree's root, which is the parent of every first page.
const ROOT: u64 = 0;

/// The address of a page in the prefix tree. In sorted order, siblings with a common prefix are neighbours.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct TreeKey {
    parent: u64,
    contents: PageKey,
}

#[derive(Clone, Copy)]
struct TreeNode {
    /// Ids are never reused, so the children of an evicted page become unreachable.
    id: u64,
    page: u32,
}

pub struct KvCache {
    /// The two tables of each cache, as its [`CacheKind`] describes them.
    pub layers: Vec<[Tensor; 2]>,
    pub window: Option<WindowPages>,
    pub states: Option<StateSlots>,
    pub prefix_caching: bool,
    pages: Vec<Page>,
    free: Vec<u32>,
    tree: BTreeMap<TreeKey, TreeNode>,
    /// The pages that are in the tree but not in use, by the time of their release.
    evictable: BTreeMap<u64, u32>,
    /// A counter that provides node ids and release times.
    clock: u64,
}

#[derive(Clone, Default)]
struct Page {
    ref_count: usize,
    /// The page's address, if it is in the tree.
    key: Option<TreeKey>,
    released_at: u64,
}

/// The cached pages that match the start of a sequence.
pub struct PrefixHit {
    /// The pages that match completely, which the sequence can share.
    pub full_pages: Vec<u32>,
    /// A page that matches the start of the remaining tokens, and the number of tokens that match.
    partial_page: Option<(u32, usize)>,
}

/// The pages that have been allocated for a prefill that has not run yet. They can be shared, but not read.
#[derive(Default)]
pub struct UnwrittenPages {
    pub pages: HashSet<u32>,
    /// The main pages whose sliding-window pages are unwritten.
    pub window_pages: HashSet<u32>,
}

impl KvCache {
    pub fn new(model: &Model, size: CacheSize, prefix_caching: bool) -> Result<Self> {
        let config = &model.config;
        let kernels = model.kernels();
        let paged_table = |heads: Heads| {
            let pages = if heads.window.is_some() { size.window_pages } else { size.pages };
            Tensor::zeros((pages * PAGE_SIZE, heads.key_width()), kernels.precision(), kernels.device())
        };
        let state_table = |width| Tensor::zeros((size.states, width), DType::F32, kernels.device());
        // A cache with only one table has it in both places.
        let twice = |table: Tensor| [table.clone(), table];
        let mut layers = Vec::new();
        for &cache in &config.caches {
            layers.push(match cache {
                CacheKind::Pages(heads) => [paged_table(heads)?, paged_table(heads)?],
                CacheKind::Keys(heads) => twice(paged_table(heads)?),
                CacheKind::State([width, 0]) => twice(state_table(width)?),
                CacheKind::State([first, second]) => [state_table(first)?, state_table(second)?],
            });
        }
        Ok(Self {
            layers,
            window: config.window().map(|window| WindowPages::new(window, size.window_pages, size.pages)),
            states: config.is_recurrent().then(|| StateSlots::new(size.states)),
            ..Self::without_layers(size.pages, prefix_caching)
        })
    }

    /// A cache that tracks pages, but has no tensors behind them.
    pub fn without_layers(pages: usize, prefix_caching: bool) -> Self {
        Self {
            layers: Vec::new(),
            window: None,
            states: None,
            prefix_caching,
            pages: vec![Page::default(); pages],
            free: (0..pages as u32).rev().collect(),
            tree: BTreeMap::new(),
            evictable: BTreeMap::new(),
            clock: ROOT,
        }
    }

    /// Whether a sequence can grow by this many pages.
    pub fn has_room(&self, pages: usize) -> bool {
        pages <= self.available() && self.window.as_ref().is_none_or(|window| pages <= window.available())
    }

    /// The total number of pages.
    pub fn size(&self) -> usize {
        self.pages.len()
    }

    /// The number of pages that are free or can be evicted.
    pub fn available(&self) -> usize {
        self.free.len() + self.evictable.len()
    }

    pub fn is_used(&self, page: u32) -> bool {
        self.pages[page as usize].ref_count > 0
    }

    /// Looks up the longest cached prefix of a sequence.
    pub fn find(&self, key: PrefixKey) -> PrefixHit {
        let mut parent = ROOT;
        let mut full_pages = Vec::new();
        for contents in key.pages() {
            let wanted = TreeKey { parent, contents };
            match self.tree.get(&wanted) {
                Some(node) if contents.is_full() => {
                    parent = node.id;
                    full_pages.push(node.page);
                }
                _ => return PrefixHit { full_pages, partial_page: self.closest_sibling(wanted) },
            }
        }
        PrefixHit { full_pages, partial_page: None }
    }

    /// Among the pages with the same parent, the one with the longest prefix in common, and the length of that prefix.
    fn closest_sibling(&self, wanted: TreeKey) -> Option<(u32, usize)> {
        let before = self.tree.range(..wanted).next_back();
        let after = self.tree.range(wanted..).next();
        let siblings = before.into_iter().chain(after).filter(|(key, _)| key.parent == wanted.parent);
        let matches = siblings.map(|(key, node)| (node.page, key.contents.common_prefix_len(&wanted.contents)));
        matches.max_by_key(|&(_, length)| length)
    }

    /// The part of a sequence that a prefill can read from the cache, given its `hit`. This never includes the last
    /// token, whose logits are needed. Without prefix caching it is empty.
    pub fn readable(&self, key: PrefixKey, hit: &PrefixHit, unwritten: &UnwrittenPages) -> CacheReads {
        if !self.prefix_caching {
            return CacheReads::default();
        }
        let mut slots = Vec::new();
        let full_pages = hit.full_pages.iter().map(|&page| (page, PAGE_SIZE));
        for (page, length) in full_pages.chain(hit.partial_page) {
            if unwritten.pages.contains(&page) {
                break;
            }
            let window_page = match &self.window {
                Some(window) if !unwritten.window_pages.contains(&page) => window.get(page),
                _ => None,
            };
            slots.extend((0..length).map(|offset| TokenSlots {
                main: slot(&[page], offset),
                window: window_page.map(|page| slot(&[page], offset)),
            }));
        }
        slots.truncate(key.token_count() - 1);

        // The first computed token needs the whole of its sliding window to be cached.
        if let Some(window) = &self.window {
            loop {
                let first_visible = (window.first_visible_page(slots.len()) * PAGE_SIZE).min(slots.len());
                let Some(gap) = slots[first_visible..].iter().position(|slot| slot.window.is_none()) else { break };
                slots.truncate(first_visible + gap);
            }
        }
        // Recurrent layers can only continue from a snapshot.
        let mut state = None;
        if let Some(states) = &self.states {
            let (length, slot) = states.longest_snapshot(&key.truncated(slots.len()).to_buf()).unzip();
            slots.truncate(length.unwrap_or(0));
            state = slot;
        }
        CacheReads { slots, state }
    }

    /// Enters `pages`, which hold the start of `key`, into the prefix tree. Pages that are already there for the same
    /// contents take precedence.
    pub fn register(&mut self, pages: &[u32], key: PrefixKey) {
        let mut parent = ROOT;
        for (&page, contents) in pages.iter().zip(key.pages()) {
            let key = TreeKey { parent, contents };
            if !self.tree.contains_key(&key) {
                self.unregister(page);
                self.clock += 1;
                self.tree.insert(key, TreeNode { id: self.clock, page });
                self.pages[page as usize].key = Some(key);
            }
            parent = self.tree[&key].id;
        }
    }

    fn unregister(&mut self, page: u32) {
        if let Some(key) = self.pages[page as usize].key.take() {
            self.tree.remove(&key);
        }
    }

    /// Adds a reference to each of the pages of a prefix hit.
    pub fn share(&mut self, pages: &[u32]) {
        for &page in pages {
            let entry = &mut self.pages[page as usize];
            self.evictable.remove(&entry.released_at);
            entry.ref_count += 1;
        }
    }

    /// Allocates free pages, and evicts cached ones when none is free.
    pub fn allocate(&mut self, count: usize) -> Result<Vec<u32>> {
        let mut pages = Vec::with_capacity(count);
        for _ in 0..count {
            let page = match self.free.pop() {
                Some(page) => page,
                None => self.evictable.pop_first().context("the KV cache is full")?.1,
            };
            self.unregister(page);
            if let Some(window) = &mut self.window {
                window.evict(page);
            }
            self.pages[page as usize].ref_count = 1;
            pages.push(page);
        }
        Ok(pages)
    }

    /// Drops a reference to each of a sequence's pages. Its last pages will be the first to be evicted.
    pub fn release(&mut self, pages: &[u32]) {
        for &page in pages.iter().rev() {
            let entry = &mut self.pages[page as usize];
            entry.ref_count -= 1;
            if entry.ref_count > 0 {
                continue;
            }
            if self.prefix_caching && entry.key.is_some() {
                self.clock += 1;
                entry.released_at = self.clock;
                self.evictable.insert(self.clock, page);
            } else {
                self.unregister(page);
                self.free.push(page);
            }
        }
    }
}
