//! The experts that the sampler chose, for the trainer to take the same. Where the two round differently, a near tie
//! can go either way, and the token's probability then differs by far more than the rounding. Under `rollout.lag`
//! the two have different weights as well.
//!
//! A token's routes are found by a hash of all the tokens up to it. So they need not travel with an episode, and serve
//! shared prefixes and later turns alike.

use std::collections::{BTreeMap, HashMap};
use std::sync::{MutexGuard, PoisonError};

use anyhow::Result;
use rlhf_kernels::{Before, UNROUTED};
use serde::{Deserialize, Serialize, Serializer};

use crate::model::Model;

/// Stands for a sequence's start.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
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

/// The experts that were chosen for each token of a batch.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SampledRoutes {
    /// Each `[routers, chosen]`, as far as it is known. `u16::MAX` stands where it is not.
    #[serde(serialize_with = "in_order")]
    known: HashMap<Prefix, Vec<u16>>,
}

/// So that a checkpoint's bytes are deterministic.
fn in_order<S: Serializer>(known: &HashMap<Prefix, Vec<u16>>, serializer: S) -> Result<S::Ok, S::Error> {
    BTreeMap::from_iter(known).serialize(serializer)
}

#[derive(Default)]
pub(crate) struct RouteState {
    /// While the model samples, if they are wanted.
    pub recording: Option<SampledRoutes>,
    pub replayed: SampledRoutes,
}

impl SampledRoutes {
    /// A prompt's token lacks the last block's routes, so of two entries for one token the longer is kept.
    fn merge(&mut self, entries: impl IntoIterator<Item = (Prefix, Vec<u16>)>) {
        for (prefix, experts) in entries {
            let own = self.known.entry(prefix).or_default();
            if experts.len() > own.len() {
                *own = experts;
            }
        }
    }

    pub(crate) fn keep(&mut self, prefix: Prefix, router: usize, experts: &[u32]) {
        let own = self.known.entry(prefix).or_default();
        let end = (router + 1) * experts.len();
        own.resize(own.len().max(end), u16::MAX);
        own[end - experts.len()..].iter_mut().zip(experts).for_each(|(kept, &expert)| *kept = expert as u16);
    }

    pub(crate) fn get(&self, prefix: Option<&Prefix>, router: usize, chosen: usize) -> impl Iterator<Item = u32> {
        let own = prefix.and_then(|prefix| self.known.get(prefix));
        let expert = move |at: usize| own?.get(at).filter(|&&expert| expert != u16::MAX).map(|&expert| expert.into());
        (router * chosen..(router + 1) * chosen).map(move |at| expert(at).unwrap_or(UNROUTED))
    }
}

impl Model {
    pub(crate) fn routes(&self) -> MutexGuard<'_, RouteState> {
        self.routes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Also gives the experts that were chosen while `sampling`, on any rank. Every rank calls it together.
    pub fn record_routes<T>(&self, sampling: impl FnOnce() -> Result<T>) -> Result<(T, SampledRoutes)> {
        self.routes().recording = (self.config.routers > 0).then(SampledRoutes::default);
        let result = sampling();
        let own = self.routes().recording.take();
        let result = result?;
        let mut all = SampledRoutes::default();
        if let Some(own) = own {
            all.merge(self.params.ranks.column.pool(Vec::from_iter(own.known))?);
        }
        Ok((result, all))
    }

    /// Until [`forget_routes`](Self::forget_routes), passes take these experts. They may be a replica's.
    pub fn replay_routes(&self, routes: SampledRoutes) {
        self.routes().replayed.merge(routes.known);
    }

    /// How many distinct tokens have routes to replay.
    pub fn replayed_tokens(&self) -> usize {
        self.routes().replayed.known.len()
    }

    pub fn forget_routes(&self) {
        self.routes().replayed = SampledRoutes::default();
    }
}
