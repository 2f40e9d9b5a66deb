//! A response in the making, and what it holds of the cache.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::Result;
use rand_chacha::ChaCha8Rng;
use rlhf_kernels::{Draw, PAGE, slot};

use crate::engine::cache::KvCache;
use crate::engine::penalties::Penalties;
use crate::engine::request::{Decoding, ResponseId};
use crate::pass::cached::{Traffic, Write};
use crate::pass::routes::Prefix;

pub struct Generation {
    pub prompt: Arc<[u32]>,
    pub tokens: Vec<u32>,
    /// Stands for both.
    pub prefix: Prefix,
    pub decoding: Decoding,
    pub penalties: Option<Arc<Penalties>>,
    pub rng: ChaCha8Rng,
    /// Of the prompt, those that the prefix cache had.
    pub cached_tokens: usize,
    pub held: Held,
}

/// While it runs.
#[derive(Default)]
pub struct Held {
    pub pages: Vec<u32>,
    /// How many of those its window has left behind.
    behind: usize,
    pub state: u32,
    /// The tokens that the state has seen, once the steps that were launched have run.
    seen: usize,
}

/// The work of a prompt pass.
#[derive(Default)]
pub struct Prefill {
    /// The tokens to read, for each response but those of a group that are new, which have the same.
    pub inputs: Vec<Vec<u32>>,
    pub traffic: Traffic,
    pub draws: Vec<(ResponseId, Draw)>,
    /// The pages that only this pass will fill, and those beside which it will fill one.
    unwritten: [HashSet<u32>; 2],
}

impl Prefill {
    /// Has it keep the state before each input's last token, from which the same prompt or a longer one can go on.
    pub fn take_snapshots(&mut self, cache: &mut KvCache) -> Result<()> {
        let Some(states) = cache.states.as_mut().filter(|_| cache.keeps_prefixes) else { return Ok(()) };
        let inputs = self.inputs.iter().zip(&self.traffic.reads).enumerate();
        let unknown = inputs.filter(|(_, (input, reads))| reads.slots.len() + 1 < input.len()).take(states.available());
        let taken = unknown.map(|(at, (input, _))| Ok((at, input, states.allocate()?))).collect::<Result<Vec<_>>>()?;
        for (sequence, input, slot) in taken {
            self.traffic.states.push(Write { sequence, position: input.len() - 2, slots: vec![slot] });
            states.release(slot, Some(input[..input.len() - 1].into()));
        }
        Ok(())
    }
}

impl Generation {
    /// So many of its tokens, with the prompt's.
    fn start(&self, count: usize) -> Vec<u32> {
        self.prompt.iter().chain(&self.tokens).copied().take(count).collect()
    }

    /// What the cache holds of it while it runs: all but the token that was drawn last.
    fn input(&self) -> Vec<u32> {
        self.start(self.prompt.len() + self.tokens.len().saturating_sub(1))
    }

    /// Takes its room, and has the `pass` fill that. What is evicted later in the pass can still be read in it.
    pub fn enter(&mut self, cache: &mut KvCache, pass: &mut Prefill) -> Result<()> {
        let input = self.input();
        let found = cache.find(&input);
        let count = self.decoding.cached_pages(input.len(), 1);
        let reads = cache.readable(&input, &found, |page| pass.unwritten.each_ref().map(|it| !it.contains(&page)));
        if self.tokens.is_empty() {
            self.cached_tokens = reads.slots.len();
        }
        cache.states.iter_mut().zip(reads.state).for_each(|(states, slot)| states.mark_used(slot));
        if pass.inputs.last() != Some(&input) {
            pass.inputs.push(input.clone());
            pass.traffic.reads.push(reads);
        }

        cache.share(&found.full);
        let own = cache.allocate(count - found.full.len())?;
        let position = found.full.len() * PAGE;
        pass.unwritten[0].extend(&own);
        let pages = [found.full, own].concat();
        let sequence = pass.inputs.len() - 1;
        cache.remember(&pages[..input.len() / PAGE], &input);
        let slots = (position..input.len().min(count * PAGE)).map(|at| slot(&pages, at)).collect();
        pass.traffic.pages.push(Write { sequence, position, slots });
        self.held = Held { pages, seen: input.len(), ..Held::default() };

        if let Some(window) = &mut cache.window {
            self.held.behind = window.first_seen(input.len()).min(count);
            for (at, &page) in self.held.pages.iter().enumerate().skip(self.held.behind) {
                let Some(new) = window.hold(page)? else { continue };
                let slots = (0..PAGE.min(input.len() - at * PAGE)).map(|at| slot(&[new], at)).collect();
                pass.traffic.window_pages.push(Write { sequence, position: at * PAGE, slots });
                pass.unwritten[1].insert(page);
            }
        }
        if let Some(states) = &mut cache.states {
            self.held.state = states.allocate()?;
            pass.traffic.states.push(Write { sequence, position: input.len() - 1, slots: vec![self.held.state] });
        }
        Ok(())
    }

    /// Frees the window's pages that the token at this position no longer sees.
    pub fn slide(&mut self, cache: &mut KvCache, position: usize) {
        let Some(window) = &mut cache.window else { return };
        let behind = window.first_seen(position).min(self.held.pages.len());
        window.release(&self.held.pages[self.held.behind..behind], cache.keeps_prefixes);
        self.held.behind = behind;
    }

    /// Takes room for the token at this position, and gives the window's pages.
    pub fn grow(&mut self, cache: &mut KvCache, position: usize) -> Result<Vec<u32>> {
        let new = cache.allocate(position / PAGE + 1 - self.held.pages.len())?;
        self.held.pages.extend(&new);
        self.held.seen = position + 1;
        let Some(window) = &mut cache.window else { return Ok(Vec::new()) };
        new.iter().try_for_each(|&page| window.hold(page).map(drop))?;
        Ok(self.held.pages.iter().map(|&page| window.get(page).unwrap_or(0)).collect())
    }

    pub fn leave(&mut self, cache: &mut KvCache) {
        let Held { pages, behind, state, seen } = std::mem::take(&mut self.held);
        // A step that was launched ahead has taken a state one token further.
        let kept = cache.keeps_prefixes.then(|| if cache.states.is_some() { self.start(seen) } else { self.input() });
        kept.iter().for_each(|kept| cache.remember(&pages, kept));
        cache
            .states
            .iter_mut()
            .zip([kept.filter(|kept| kept.len() == seen)])
            .for_each(|(it, kept)| it.release(state, kept));
        cache.window.iter_mut().for_each(|window| window.release(&pages[behind..], cache.keeps_prefixes));
        cache.release(&pages);
    }
}
