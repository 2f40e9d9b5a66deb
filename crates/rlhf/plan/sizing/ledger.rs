//! Adds up what one rank computes and sends in a step, and the time that this takes at stated rates.

use std::collections::BTreeMap;

use rlhf_model::{Cost, Hardware, Messages};
use rlhf_track::statistics::GB;
use serde::Serialize;

use super::layout::{Group, Layout};

/// What one rank sustains.
#[derive(Clone, Copy, Serialize)]
pub struct Rates {
    /// In products.
    pub tflops: f64,
    /// In GB/s: from its own memory, to the other ranks of its node, and to other nodes.
    pub memory: f64,
    pub link: f64,
    pub network: f64,
    /// In microseconds, that a collective takes for each doubling of its ranks.
    pub latency: f64,
}

impl Rates {
    /// Half of an H100 SXM's dense bfloat16 peak, three quarters of its memory's, two thirds of NVLink's in one
    /// direction, and four fifths of a 400 Gb/s adapter for each GPU.
    const GPU: Self = Self { tflops: 500.0, memory: 2500.0, link: 300.0, network: 40.0, latency: 5.0 };
    /// A few cores, and 10 Gb/s Ethernet.
    const CPU: Self = Self { tflops: 0.2, memory: 20.0, link: 5.0, network: 1.0, latency: 20.0 };

    pub fn usual(hardware: Hardware) -> Self {
        if hardware.is_gpu() { Self::GPU } else { Self::CPU }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Collective {
    /// An all-reduce.
    Sum,
    /// An all-gather, or a reduce-scatter.
    Gather,
    /// An all-to-all.
    Trade,
}

pub struct Ledger {
    layout: Layout,
    rates: Rates,
    /// In bytes: by purpose, and those of all that leave the node.
    pub sent: BTreeMap<&'static str, f64>,
    pub between_nodes: f64,
    /// In seconds: computation by phase, and all communication. None is taken to overlap another.
    pub computing: BTreeMap<&'static str, f64>,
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

    /// Products that take as long as their operations or as reading so many bytes of `weights`, and then some `cache`.
    pub(super) fn compute(&mut self, phase: &'static str, flops: f64, [weights, cache]: [f64; 2]) {
        let reading = |bytes: f64| bytes / GB / self.rates.memory;
        *self.computing.entry(phase).or_default() +=
            (flops / 1e12 / self.rates.tflops).max(reading(weights)) + reading(cache);
    }

    /// What some passes send, so many `times`.
    pub(super) fn send_within_passes(&mut self, cost: Cost, times: f64, divides_tokens: bool) {
        let layout = self.layout;
        let repeated = |it: Messages| Messages { count: times * it.count, bytes: times * it.bytes };
        self.send("tensor", Collective::Sum, layout.tensor(), repeated(cost.summed));
        self.send("tensor", Collective::Gather, layout.tensor(), repeated(cost.gathered));
        self.send("experts", Collective::Trade, layout.experts(), repeated(cost.routed));
        if divides_tokens {
            self.send("attention", Collective::Trade, layout.sequence(), repeated(cost.traded));
        }
    }

    /// Among n ranks, each sends (n - 1) / n of a tensor, and twice that to add it up.
    pub(super) fn send(&mut self, purpose: &'static str, collective: Collective, group: Group, messages: Messages) {
        if group.size == 1 || messages.bytes == 0.0 {
            return;
        }
        let ranks = group.size as f64;
        let here = self.layout.on_a_node(group) as f64;
        let sent = messages.bytes * (ranks - 1.0) / ranks * if collective == Collective::Sum { 2.0 } else { 1.0 };
        // A ring leaves each node once. Otherwise every rank sends to every other.
        let is_ring = collective != Collective::Trade && self.layout.machines.hardware.is_gpu();
        let leaving = sent * if is_ring && here < ranks { 1.0 / here } else { (ranks - here) / (ranks - 1.0) };
        let Rates { link, network, latency, .. } = self.rates;
        self.communicating +=
            ((sent - leaving) / link).max(leaving / network) / GB + messages.count * ranks.log2() * latency / 1e6;
        self.between_nodes += leaving;
        *self.sent.entry(purpose).or_default() += sent;
    }
}
