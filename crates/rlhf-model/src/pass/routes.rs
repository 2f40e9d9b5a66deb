//! The experts that the sampler chose, for the trainer to take the same. Where the two round differently, a near tie
//! can go either way, and the token's probability then differs by far more than the rounding.
//!
//! A token's routes are found by a hash of all the tokens up to it. So they need not travel with an episode, and serve
//! shared prefixes and later turns alike.

use std::collections::HashMap;
use std::sync::{MutexGuard, PoisonError};

use anyhow::Result;
use rlhf_kernels::{Before, UNROUTED};

use crate::model::Model;

/// Stands for a sequence's start.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub(crate) struct Prefix(u64);

impl Prefix {
    /// By SplitMix64's finaliser.
    pub fn then(self, token: u32) -> Self {
        let mix = |x: u64, (shift, factor): (u32, u64)| (x ^ (x >> shift)).wrapping_mul(factor);
        let start = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15_u64.wrapping_mul(u64::from(token) + 1));
        Self([(30, 0xbf58_476d_1ce4_e5b9), (27, 0x94d0_49bb_1331_11eb), (31, 1)].into_iter().fold(start, mix))
    }

    /// Up to each row.
    pub fn of_rows(tokens: &[u32], before: &[Before]) -> Vec<Self> {
        let mut prefixes = Vec::<Self>::with_capacity(tokens.len());
        for (&token, before) in tokens.iter().zip(before) {
            prefixes.push(if let Before::Row(row) = before { prefixes[*row] } else { Self::default() }.then(token));
        }
        prefixes
    }
}

#[derive(Default)]
pub(crate) struct SampledRoutes {
    pub is_recording: bool,
    /// Each `[routers, chosen]`, as far as it is known. `u16::MAX` stands where it is not.
    known: HashMap<Prefix, Vec<u16>>,
}

impl SampledRoutes {
    pub fn is_empty(&self) -> bool {
        self.known.is_empty()
    }

    pub fn keep(&mut self, prefix: Prefix, router: usize, experts: &[u32]) {
        let (own, end) = (self.known.entry(prefix).or_default(), (router + 1) * experts.len());
        own.resize(own.len().max(end), u16::MAX);
        own[end - experts.len()..].iter_mut().zip(experts).for_each(|(kept, &expert)| *kept = expert as u16);
    }

    pub fn get(&self, prefix: Option<&Prefix>, router: usize, chosen: usize) -> impl Iterator<Item = u32> {
        let own = prefix.and_then(|prefix| self.known.get(prefix));
        let expert = move |at: usize| own?.get(at).filter(|&&expert| expert != u16::MAX).map(|&expert| expert.into());
        (router * chosen..(router + 1) * chosen).map(move |at| expert(at).unwrap_or(UNROUTED))
    }
}

impl Model {
    pub(crate) fn sampled_routes(&self) -> MutexGuard<'_, SampledRoutes> {
        self.routes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Until [`forget_routes`](Self::forget_routes), passes take the experts that were chosen while `sampling`, on any
    /// rank. Every rank calls it at once.
    pub fn keep_routes<T>(&self, sampling: impl FnOnce() -> Result<T>) -> Result<T> {
        *self.sampled_routes() = SampledRoutes { is_recording: self.config.routers > 0, known: HashMap::new() };
        let (result, world) = (sampling(), self.params.ranks.column);
        let (was_recording, result) = (std::mem::take(&mut self.sampled_routes().is_recording), result?);
        if was_recording && world.size() > 1 {
            let (mut routes, mut all) = (self.sampled_routes(), HashMap::<Prefix, Vec<u16>>::new());
            for (prefix, experts) in world.pool(Vec::from_iter(routes.known.drain()))? {
                // A prompt's token lacks the last block's.
                let own = all.entry(prefix).or_default();
                if experts.len() > own.len() {
                    *own = experts;
                }
            }
            routes.known = all;
        }
        Ok(result)
    }

    pub fn forget_routes(&self) {
        *self.sampled_routes() = SampledRoutes::default();
    }
}
