//! Route replay for MoE models: the trainer uses the experts that the sampler chose.
//!
//! The sampler and the trainer may round differently, and under `rollout.lag` they also have different weights. A near
//! tie in a router can then go either way, which changes the token's probability by far more than the rounding does.
//!
//! An engine returns its routes with its other results. They reach the trainer with the batch, and are attached to each
//! packed batch of the policy. A token's routes are keyed by the hash of the prefix that ends with it, so one entry
//! serves every episode and every later turn that shares that prefix.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anyhow::Result;
use rlhf_dist::ProcessGroup;
use rlhf_kernels::UNROUTED;
use serde::{Deserialize, Serialize, Serializer};

use crate::prefix::PrefixHash;

/// The chosen experts of each token, `[routers, top_k]`, by the hash of its prefix. An entry may lack its last routers,
/// and has `u16::MAX` for any other choice that was not recorded.
pub type RouteTable = HashMap<u64, Vec<u16>>;

const NOT_RECORDED: u16 = u16::MAX;

/// The routes that an engine has recorded.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SampledRoutes {
    #[serde(rename = "known", serialize_with = "serialize_sorted")]
    table: RouteTable,
}

/// Sorts the entries, so that a checkpoint's bytes are deterministic.
fn serialize_sorted<S: Serializer>(table: &RouteTable, serializer: S) -> Result<S::Ok, S::Error> {
    BTreeMap::from_iter(table).serialize(serializer)
}

impl SampledRoutes {
    /// Combines the routes of every rank of `group`, all of which must call this together.
    pub fn all_gather(self, group: ProcessGroup) -> Result<Self> {
        let mut table = RouteTable::new();
        merge(&mut table, group.all_gather_items(Vec::from_iter(self.table))?);
        Ok(Self { table })
    }

    /// Converts the routes to the form that a batch carries.
    pub fn into_table(self) -> Arc<RouteTable> {
        Arc::new(self.table)
    }

    /// Records the `experts` that one router chose for the token at the end of `prefix`.
    pub(crate) fn record(&mut self, prefix: PrefixHash, router: usize, experts: &[u32]) {
        let entry = self.table.entry(prefix.0).or_default();
        let start = router * experts.len();
        entry.resize(entry.len().max(start + experts.len()), NOT_RECORDED);
        for (recorded, &expert) in entry[start..].iter_mut().zip(experts) {
            *recorded = expert as u16;
        }
    }
}

/// Adds the routes of one batch to those of another.
pub fn merge_routes(routes: &mut Arc<RouteTable>, more: Arc<RouteTable>) {
    merge(Arc::make_mut(routes), Arc::unwrap_or_clone(more));
}

/// Of two entries for one token, the longer is kept, because a prefill does not route prompt tokens in the last block.
fn merge(table: &mut RouteTable, entries: impl IntoIterator<Item = (u64, Vec<u16>)>) {
    for (prefix, experts) in entries {
        let entry = table.entry(prefix).or_default();
        if experts.len() > entry.len() {
            *entry = experts;
        }
    }
}

/// Records the routes of a prefill.
pub(crate) struct RouteRecorder<'a> {
    routes: &'a mut SampledRoutes,
    /// The prefix hash of each row.
    prefixes: Vec<PrefixHash>,
}

impl<'a> RouteRecorder<'a> {
    pub fn new(routes: &'a mut SampledRoutes, prefixes: Vec<PrefixHash>) -> Self {
        Self { routes, prefixes }
    }

    /// Renumbers the rows after the packed batch has dropped all but these.
    pub fn keep_rows(&mut self, kept: &[usize]) {
        self.prefixes = kept.iter().map(|&row| self.prefixes[row]).collect();
    }

    pub fn record(&mut self, row: usize, router: usize, experts: &[u32]) {
        self.routes.record(self.prefixes[row], router, experts);
    }
}

/// The routes to replay for a packed batch.
#[derive(Clone, Debug)]
pub(crate) struct RouteReplay {
    pub routes: Arc<RouteTable>,
    /// The prefix hash of each row.
    pub prefixes: Vec<PrefixHash>,
}

impl RouteReplay {
    /// The `top_k` experts that one router chose for a row. They are `UNROUTED`, which lets the router choose, if none
    /// were recorded or if the row is padding past the end of the batch.
    pub fn experts(&self, row: usize, router: usize, top_k: usize) -> impl Iterator<Item = u32> {
        let entry = self.prefixes.get(row).and_then(|prefix| self.routes.get(&prefix.0));
        let entry = entry.map_or(&[][..], Vec::as_slice);
        (router * top_k..(router + 1) * top_k).map(move |index| match entry.get(index) {
            None | Some(&NOT_RECORDED) => UNROUTED,
            Some(&expert) => expert.into(),
        })
    }
}
