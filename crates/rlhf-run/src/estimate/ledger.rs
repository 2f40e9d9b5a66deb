//! Adds up what one rank computes and sends in a step, and the time that this takes at given rates.

use std::collections::BTreeMap;

use rlhf_model::{Collectives, GroupShape, Hardware};
use rlhf_track::statistics::GB;
use serde::Serialize;

use crate::layout::Layout;

/// The rates that one rank sustains.
#[derive(Clone, Copy, Serialize)]
pub struct Rates {
    /// GEMM throughput.
    pub tflops: f64,
    /// Its own memory's bandwidth, in GB/s.
    pub memory: f64,
    /// The bandwidth to other ranks on its node, in GB/s.
    pub link: f64,
    /// The bandwidth to other nodes, in GB/s.
    pub network: f64,
    /// The microseconds that a collective takes for each doubling of its ranks.
    pub latency: f64,
}

impl Rates {
    /// For an H100 SXM: half of its dense bfloat16 peak, three quarters of its memory bandwidth, two thirds of NVLink's
    /// in one direction, and four fifths of a 400 Gb/s adapter for each GPU.
    const GPU: Self = Self { tflops: 500.0, memory: 2500.0, link: 300.0, network: 40.0, latency: 5.0 };
    /// For a few cores with 10 Gb/s Ethernet.
    const CPU: Self = Self { tflops: 0.2, memory: 20.0, link: 5.0, network: 1.0, latency: 20.0 };

    pub fn typical(hardware: Hardware) -> Self {
        if hardware.is_gpu() { Self::GPU } else { Self::CPU }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum CollectiveKind {
    AllReduce,
    AllGather,
    ReduceScatter,
    AllToAll,
}

/// Some computation on one rank.
pub(super) struct Computation {
    pub flops: f64,
    /// The bytes of weights that its GEMMs read, which overlaps their arithmetic.
    pub weight_bytes: f64,
    /// The bytes of KV cache that its attention reads, which overlaps nothing.
    pub cache_bytes: f64,
}

/// Computation and communication are assumed not to overlap.
pub struct Ledger {
    layout: Layout,
    rates: Rates,
    /// The bytes that the rank sends, by purpose.
    pub sent: BTreeMap<&'static str, f64>,
    /// The part of those bytes that leaves its node.
    pub between_nodes: f64,
    /// The seconds of computation, by phase.
    pub computing: BTreeMap<&'static str, f64>,
    /// The seconds of communication.
    pub communicating: f64,
}

impl Ledger {
    pub(super) fn new(layout: Layout, rates: Rates) -> Self {
        Self {
            layout,
            rates,
            sent: BTreeMap::new(),
            between_nodes: 0.0,
            computing: BTreeMap::new(),
            communicating: 0.0,
        }
    }

    pub fn seconds(&self) -> f64 {
        self.computing.values().sum::<f64>() + self.communicating
    }

    pub(super) fn compute(&mut self, phase: &'static str, work: Computation) {
        let seconds_to_read = |bytes: f64| bytes / GB / self.rates.memory;
        let gemms = (work.flops / 1e12 / self.rates.tflops).max(seconds_to_read(work.weight_bytes));
        *self.computing.entry(phase).or_default() += gemms + seconds_to_read(work.cache_bytes);
    }

    pub(super) fn send(
        &mut self,
        purpose: &'static str,
        collective: CollectiveKind,
        group: GroupShape,
        messages: Collectives,
    ) {
        if group.size() == 1 || messages.bytes == 0.0 {
            return;
        }
        // Each of n ranks sends (n - 1) / n of the tensor. An all-reduce is a reduce-scatter and then an all-gather.
        let ranks = group.size() as f64;
        let rounds = if collective == CollectiveKind::AllReduce { 2.0 } else { 1.0 };
        let sent = messages.bytes * (ranks - 1.0) / ranks * rounds;

        // NCCL's ring leaves each node once. Without a ring, every rank sends to every other.
        let local_ranks = self.layout.ranks_on_one_node(group) as f64;
        let is_ring = collective != CollectiveKind::AllToAll && self.layout.is_gpu();
        let remote_fraction =
            if is_ring && local_ranks < ranks { 1.0 / local_ranks } else { (ranks - local_ranks) / (ranks - 1.0) };
        let remote = sent * remote_fraction;

        let transfer = ((sent - remote) / self.rates.link).max(remote / self.rates.network) / GB;
        let latency = messages.count * ranks.log2() * self.rates.latency / 1e6;
        self.communicating += transfer + latency;
        self.between_nodes += remote;
        *self.sent.entry(purpose).or_default() += sent;
    }
}
