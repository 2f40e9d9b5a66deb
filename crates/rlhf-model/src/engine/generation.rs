//! The state of one unfinished response, and how it acquires and releases its part of the KV cache.

use std::sync::Arc;

use anyhow::Result;
use rand::Rng;
use rand_chacha::ChaCha8Rng;
use rlhf_kernels::{PAGE_SIZE, SampleRequest, TokenMask, slot};

use crate::engine::cache::{KvCache, UnwrittenPages};
use crate::engine::penalties::Penalties;
use crate::engine::request::{DecodingParams, ResponseId};
use crate::pass::cached::{CacheAccess, CacheWrite};
use crate::prefix::{PrefixHash, PrefixKey, PrefixKeyBuf};

/// A response that is being generated.
pub struct Generation {
    pub prompt: Arc<[u32]>,
    /// The response's tokens so far.
    pub tokens: Vec<u32>,
    /// The hash of the prompt and the response so far, for route replay.
    pub prefix_hash: PrefixHash,
    pub prompt_hash: PrefixHash,
    pub decoding: DecodingParams,
    pub penalties: Option<Arc<Penalties>>,
    /// The tokens that the next one is sampled from, if the response is constrained.
    pub mask: Option<TokenMask>,
    /// The response's random stream, which [`uniform`](Self::uniform) reads.
    pub rng: ChaCha8Rng,
    /// The number of prompt tokens that were found in the prefix cache.
    pub cached_tokens: usize,
    pub allocation: Allocation,
}

/// The part of the cache that a running response holds. It is empty while the response waits.
#[derive(Default)]
pub struct Allocation {
    /// The response's page table.
    pub pages: Vec<u32>,
    /// The index in `pages` of the first page that the sliding window still covers.
    first_window_page: usize,
    /// The slot of the response's recurrent state.
    pub state_slot: u32,
    /// The number of tokens that the state will have consumed once every launched step has run.
    state_len: usize,
}

/// The work of one prefill step.
#[derive(Default)]
pub struct Prefill {
    /// The sequences to run through the model. The new responses of one request share an entry.
    pub inputs: Vec<PrefixKeyBuf>,
    pub access: CacheAccess,
    /// The responses that get their first token from this step. Preempted responses are not among them.
    pub new_ids: Vec<ResponseId>,
    /// How to sample the first token of each of `new_ids`.
    pub draws: Vec<SampleRequest>,
    unwritten: UnwrittenPages,
}

impl Prefill {
    /// With prefix caching, saves the recurrent state before each input's last token, as far as slots are available.
    /// A later request with the same prompt or a longer one can continue from there.
    pub fn take_snapshots(&mut self, cache: &mut KvCache) -> Result<()> {
        if !cache.prefix_caching {
            return Ok(());
        }
        let Some(states) = &mut cache.states else { return Ok(()) };
        // All slots are allocated before any becomes a snapshot, so that one new snapshot cannot evict another.
        let max_snapshots = states.available();
        let mut snapshots = Vec::new();
        for (sequence, (input, reads)) in self.inputs.iter().zip(&self.access.reads).enumerate() {
            let has_snapshot = reads.slots.len() + 1 >= input.tokens().len();
            if !has_snapshot && snapshots.len() < max_snapshots {
                snapshots.push((sequence, states.allocate()?));
            }
        }
        for (sequence, slot) in snapshots {
            let input = self.inputs[sequence].as_key();
            let length = input.token_count() - 1;
            self.access.states.push(CacheWrite { sequence, position: length - 1, slots: vec![slot] });
            states.release(slot, Some(input.truncated(length).to_buf()));
        }
        Ok(())
    }
}

impl Generation {
    /// Whether the response's logits are changed before its next token is sampled, which a decode step cannot do.
    pub fn changes_logits(&self) -> bool {
        self.penalties.is_some() || self.mask.is_some()
    }

    /// The random number that samples the response's token `index`. A rejected draft may have used it before.
    pub fn uniform(&mut self, index: usize) -> f64 {
        // Each number takes two of the stream's 32-bit words. Seeking recomputes a block, so it is avoided.
        let word = 2 * index as u128;
        if self.rng.get_word_pos() != word {
            self.rng.set_word_pos(word);
        }
        self.rng.random()
    }

    /// The most draft tokens that the next decode step can verify. They stay within the page of the last token, so a
    /// draft never allocates, and never causes a preemption.
    pub fn draft_room(&self) -> usize {
        let position = self.prompt.len() + self.tokens.len() - 1;
        let before_limit = self.decoding.max_new_tokens - self.tokens.len() - 1;
        before_limit.min(PAGE_SIZE - 1 - position % PAGE_SIZE)
    }

    /// The key of the prompt and the response so far.
    fn key(&self) -> PrefixKey<'_> {
        PrefixKey::new(&self.prompt, &self.tokens)
    }

    /// The tokens that are in the cache while the response runs: all except the one that was sampled last.
    fn cached_key(&self) -> PrefixKey<'_> {
        self.key().truncated(self.prompt.len() + self.tokens.len().saturating_sub(1))
    }

    /// Allocates the response's part of the cache, and adds the work of filling it to `prefill`.
    ///
    /// A prefill reads each layer's cache before it writes to it, so it can still read pages that a response admitted
    /// later in the same prefill evicts.
    pub fn allocate(&mut self, cache: &mut KvCache, prefill: &mut Prefill) -> Result<()> {
        let input = self.cached_key().to_buf();
        let key = input.as_key();
        let length = key.token_count();
        let hit = cache.find(key);
        let reads = cache.readable(key, &hit, &prefill.unwritten);
        if self.tokens.is_empty() {
            self.cached_tokens = reads.slots.len();
        }
        if let Some(states) = &mut cache.states
            && let Some(slot) = reads.state
        {
            states.mark_used(slot);
        }
        if prefill.inputs.last() != Some(&input) {
            prefill.inputs.push(input.clone());
            prefill.access.reads.push(reads);
        }
        let sequence = prefill.inputs.len() - 1;

        let page_count = self.decoding.cached_pages(length, 1);
        let shared_len = hit.full_pages.len() * PAGE_SIZE;
        cache.share(&hit.full_pages);
        let new_pages = cache.allocate(page_count - hit.full_pages.len())?;
        prefill.unwritten.pages.extend(&new_pages);
        let pages = [hit.full_pages, new_pages].concat();
        cache.register(&pages[..length / PAGE_SIZE], key);
        let slots = (shared_len..length.min(page_count * PAGE_SIZE)).map(|position| slot(&pages, position)).collect();
        prefill.access.pages.push(CacheWrite { sequence, position: shared_len, slots });

        let mut allocation = Allocation { pages, state_len: length, ..Allocation::default() };
        if let Some(window) = &mut cache.window {
            allocation.first_window_page = window.first_visible_page(length).min(page_count);
            for (index, &page) in allocation.pages.iter().enumerate().skip(allocation.first_window_page) {
                let Some(window_page) = window.acquire(page)? else { continue };
                let position = index * PAGE_SIZE;
                let slots = (0..PAGE_SIZE.min(length - position)).map(|offset| slot(&[window_page], offset)).collect();
                prefill.access.window_pages.push(CacheWrite { sequence, position, slots });
                prefill.unwritten.window_pages.insert(page);
            }
        }
        if let Some(states) = &mut cache.states {
            allocation.state_slot = states.allocate()?;
            let slots = vec![allocation.state_slot];
            prefill.access.states.push(CacheWrite { sequence, position: length - 1, slots });
        }
        self.allocation = allocation;
        Ok(())
    }

    /// Releases the sliding-window pages that the token at `position` no longer attends to.
    pub fn slide_window(&mut self, cache: &mut KvCache, position: usize) {
        let Some(window) = &mut cache.window else { return };
        let Allocation { pages, first_window_page, .. } = &mut self.allocation;
        let first_visible = window.first_visible_page(position).min(pages.len());
        window.release(&pages[*first_window_page..first_visible], cache.prefix_caching);
        *first_window_page = first_visible;
    }

    /// Allocates a page for the token at `position` if it needs one. Returns the page table for the sliding-window
    /// layers, which is empty if the model has none.
    pub fn grow(&mut self, cache: &mut KvCache, position: usize) -> Result<Vec<u32>> {
        let new_pages = cache.allocate(position / PAGE_SIZE + 1 - self.allocation.pages.len())?;
        self.allocation.pages.extend(&new_pages);
        self.allocation.state_len = position + 1;
        let Some(window) = &mut cache.window else { return Ok(Vec::new()) };
        for &page in &new_pages {
            window.acquire(page)?;
        }
        Ok(self.allocation.pages.iter().map(|&page| window.get(page).unwrap_or(0)).collect())
    }

    /// Releases the response's part of the cache. With prefix caching, its contents stay available for reuse.
    pub fn release(&mut self, cache: &mut KvCache) {
        let Allocation { pages, first_window_page, state_slot, state_len } = std::mem::take(&mut self.allocation);
        let mut snapshot = None;
        if cache.prefix_caching {
            // A decode step that is still in flight advances a recurrent state by one more token.
            let key = if cache.states.is_some() { self.key().truncated(state_len) } else { self.cached_key() };
            cache.register(&pages, key);
            if key.token_count() == state_len {
                snapshot = Some(key);
            }
        }
        if let Some(states) = &mut cache.states {
            states.release(state_slot, snapshot.map(PrefixKey::to_buf));
        }
        if let Some(window) = &mut cache.window {
            window.release(&pages[first_window_page..], cache.prefix_caching);
        }
        cache.release(&pages);
    }
}
