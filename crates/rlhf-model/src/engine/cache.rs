//! The KV cache: fixed-size pages, so that sequences of any length come and go without moving anything.
//!
//! Pages are found again by their tokens. They form a tree, in which a page's parent holds the tokens before its own.
//! With a prefix cache, a page that nothing uses stays in the tree until its room is needed.
//!
//! Every model has these pages, even if no layer keeps anything in them. Layers with a [window](super::window) or a
//! [state](super::states) have room of their own.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use candle_core::{DType, Tensor};
use rlhf_kernels::{Cache, PAGE, slot};

use crate::engine::size::CacheSize;
use crate::engine::states::States;
use crate::engine::window::WindowPages;
use crate::model::Model;
use crate::pass::cached::Reads;

/// A page's parent node, and its tokens, padded with `NONE`. Those that start alike are neighbours in order.
type Key = (u64, [u32; PAGE]);
const NONE: u32 = u32::MAX;
const ROOT: u64 = 0;

pub struct KvCache {
    /// Each block's tables, as its [`Cache`] describes them.
    pub layers: Vec<[Tensor; 2]>,
    pub window: Option<WindowPages>,
    pub states: Option<States>,
    pages: Vec<Page>,
    free: Vec<u32>,
    /// Each key's node and page. No node's number is used again, so an evicted page's children cannot be reached.
    tree: BTreeMap<Key, (u64, u32)>,
    /// The unused pages of the tree, by when they were released.
    idle: BTreeMap<u64, u32>,
    clock: u64,
    pub keeps_prefixes: bool,
}

#[derive(Clone, Default)]
struct Page {
    users: usize,
    key: Option<Key>,
    released: u64,
}

/// What the cache has of a sequence's start.
pub struct Found {
    /// Those that it fills, and so can share.
    pub full: Vec<u32>,
    /// A page that starts as the rest does, and for how many tokens.
    pub partial: Option<(u32, usize)>,
}

fn key(parent: u64, tokens: &[u32]) -> Key {
    (parent, std::array::from_fn(|at| tokens.get(at).copied().unwrap_or(NONE)))
}

impl KvCache {
    pub fn new(model: &Model, size: CacheSize, keeps_prefixes: bool) -> Result<Self> {
        let config = &model.config;
        let kernels = model.kernels();
        let paged =
            |pages| Tensor::zeros((pages * PAGE, config.heads.key_width()), kernels.precision(), kernels.device());
        let state = |width| Tensor::zeros((size.states, width), DType::F32, kernels.device());
        let tables = |cache: &Cache| match *cache {
            Cache::Pages => Ok([paged(size.pages)?, paged(size.pages)?]),
            Cache::Window(_) => Ok([paged(size.window_pages)?, paged(size.window_pages)?]),
            Cache::Latent => paged(size.pages).map(|table| [table.clone(), table]),
            Cache::State([width, 0]) => state(width).map(|table| [table.clone(), table]),
            Cache::State([first, second]) => Ok([state(first)?, state(second)?]),
        };
        Ok(Self {
            layers: config.caches.iter().map(tables).collect::<Result<_, _>>()?,
            window: config.window().map(|window| WindowPages::new(window, size.window_pages, size.pages)),
            states: config.recurs().then(|| States::new(size.states)),
            pages: vec![Page::default(); size.pages],
            free: (0..size.pages as u32).rev().collect(),
            tree: BTreeMap::new(),
            idle: BTreeMap::new(),
            clock: ROOT,
            keeps_prefixes,
        })
    }

    /// Whether a sequence can have so many more pages.
    pub fn has_room(&self, pages: usize) -> bool {
        pages <= self.available() && self.window.as_ref().is_none_or(|window| pages <= window.available())
    }

    pub fn size(&self) -> usize {
        self.pages.len()
    }

    pub fn available(&self) -> usize {
        self.free.len() + self.idle.len()
    }

    pub fn is_used(&self, page: u32) -> bool {
        self.pages[page as usize].users > 0
    }

    pub fn find(&self, tokens: &[u32]) -> Found {
        let mut parent = ROOT;
        let mut full = Vec::new();
        for tokens in tokens.chunks(PAGE) {
            let wanted = key(parent, tokens);
            if let Some(&(node, page)) = self.tree.get(&wanted).filter(|_| tokens.len() == PAGE) {
                parent = node;
                full.push(page);
                continue;
            }
            let neighbours = self.tree.range(..wanted).next_back().into_iter().chain(self.tree.range(wanted..).next());
            let siblings = neighbours.filter(|((of, _), _)| *of == parent);
            let shared = |own: &[u32]| own.iter().zip(tokens).take_while(|(a, b)| a == b).count();
            let partial = siblings.map(|((_, own), &(_, page))| (page, shared(own))).max_by_key(|(_, count)| *count);
            return Found { full, partial };
        }
        Found { full, partial: None }
    }

    /// What a pass can read of `tokens`, from what was `found` of them. It always computes the last. `is_written` says
    /// whether a page, and the one beside it, hold their tokens yet.
    pub fn readable(&self, tokens: &[u32], found: &Found, is_written: impl Fn(u32) -> [bool; 2]) -> Reads {
        let pages = found.full.iter().map(|&page| (page, PAGE)).chain(found.partial);
        let of_page = |(page, count): (u32, usize)| {
            let beside = self.window.as_ref().and_then(|window| window.get(page)).filter(|_| is_written(page)[1]);
            (0..count).map(move |at| (slot(&[page], at), beside.map(|own| slot(&[own], at))))
        };
        let pages = pages.take_while(|(page, _)| self.keeps_prefixes && is_written(*page)[0]);
        let mut reads = Reads { slots: pages.flat_map(of_page).take(tokens.len() - 1).collect(), state: None };
        if let Some(window) = &self.window {
            let gap = |slots: &[(u32, Option<u32>)]| {
                let first = window.first_seen(slots.len()) * PAGE;
                slots[first.min(slots.len())..].iter().position(|slot| slot.1.is_none()).map(|at| first + at)
            };
            while let Some(gap) = gap(&reads.slots) {
                reads.slots.truncate(gap);
            }
        }
        if let Some(states) = &self.states {
            let (length, slot) = states.longest(&tokens[..reads.slots.len()]).unzip();
            reads.slots.truncate(length.unwrap_or(0));
            reads.state = slot;
        }
        reads
    }

    /// Lets [`find`](Self::find) give these pages for the tokens that they hold, where it has no others for them.
    pub fn remember(&mut self, pages: &[u32], tokens: &[u32]) {
        let mut parent = ROOT;
        for (&page, tokens) in pages.iter().zip(tokens.chunks(PAGE)) {
            let key = key(parent, tokens);
            if !self.tree.contains_key(&key) {
                self.forget(page);
                self.clock += 1;
                self.tree.insert(key, (self.clock, page));
                self.pages[page as usize].key = Some(key);
            }
            parent = self.tree[&key].0;
        }
    }

    fn forget(&mut self, page: u32) {
        self.pages[page as usize].key.take().and_then(|key| self.tree.remove(&key));
    }

    /// Adds a user to pages that were found.
    pub fn share(&mut self, pages: &[u32]) {
        for &page in pages {
            self.idle.remove(&self.pages[page as usize].released);
            self.pages[page as usize].users += 1;
        }
    }

    pub fn allocate(&mut self, count: usize) -> Result<Vec<u32>> {
        let take = |_| {
            let page = self.free.pop().or_else(|| Some(self.idle.pop_first()?.1)).context("the KV cache is full")?;
            self.forget(page);
            self.window.iter_mut().for_each(|window| window.forget(page));
            self.pages[page as usize].users = 1;
            Ok(page)
        };
        (0..count).map(take).collect()
    }

    /// A sequence's last pages are the first to be evicted.
    pub fn release(&mut self, pages: &[u32]) {
        for &page in pages.iter().rev() {
            let Page { users, key, released } = &mut self.pages[page as usize];
            *users -= 1;
            if *users == 0 && key.is_some() && self.keeps_prefixes {
                self.clock += 1;
                *released = self.clock;
                self.idle.insert(self.clock, page);
            } else if *users == 0 {
                self.forget(page);
                self.free.push(page);
            }
        }
    }
}
