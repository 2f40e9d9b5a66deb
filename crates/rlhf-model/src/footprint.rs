//! The memory that a model will take, from its config alone.

use anyhow::Result;

use crate::decoder::{Decoder, Slot};
use crate::passes::KEPT_CHUNKS;
use crate::{Config, Hardware, Head, Options, Training};

const FLOAT: u64 = 4;

/// Of some weights. The gradients of the trainable ones take as much again, and their moments twice that.
#[derive(Clone, Copy, Debug)]
pub struct Bytes {
    pub trainable: u64,
    pub frozen: u64,
    /// All of them as a pass reads them, in the precision.
    pub working: u64,
}

impl Bytes {
    pub fn total(self) -> u64 {
        self.trainable + self.frozen
    }
}

/// In bytes.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    pub all: Bytes,
    /// One block.
    pub block: Bytes,
    /// What lies outside the blocks.
    pub outer: Bytes,
    /// For each token in the KV cache.
    pub cached_token: u64,
    /// For each token of a pass: what attention reads and writes, over all blocks.
    pub attention_token: u64,
    activations: u64,
    logits: u64,
    most_logits: u64,
}

impl Footprint {
    /// In float32 on the CPU.
    pub fn of(config: &Config, options: &Options) -> Result<Self> {
        Self::on(Hardware::CPU, config, options)
    }

    pub fn on(hardware: Hardware, config: &Config, options: &Options) -> Result<Self> {
        let width = hardware.precision.size_in_bytes() as u64;
        let (_, slots) = Decoder::plan(config, options.head, &options.training)?;
        let bytes = |unit: Option<usize>| {
            let elements = |slot: &Slot| slot.shape.iter().product::<usize>() as u64;
            let within = || slots.iter().filter(|slot| unit.is_none_or(|unit| slot.unit == unit));
            let count =
                |trainable: bool| within().filter(|slot| slot.trainable == trainable).map(elements).sum::<u64>();
            let frozen = count(false) * if config.stored_in_half && hardware.reads_as_stored() { 2 } else { width };
            Bytes { trainable: count(true) * FLOAT, frozen, working: count(true) * width + frozen }
        };
        let Config { hidden, intermediate, layers, heads, .. } = *config;
        let attention = 2 * (heads.query_width() + heads.key_width());
        let block = attention + 2 * (hidden + intermediate);
        let kept = layers * if options.recompute { hidden } else { block };
        Ok(Self {
            all: bytes(None),
            block: bytes(Some(0)),
            outer: bytes(Some(layers)),
            cached_token: (layers * 2 * heads.key_width()) as u64 * width,
            attention_token: (layers * attention) as u64 * width,
            // The block in progress needs about three times its own share.
            activations: (kept + 3 * block) as u64 * width,
            logits: if options.head == Head::Language { config.vocabulary as u64 * FLOAT } else { 0 },
            most_logits: ((KEPT_CHUNKS + 1) * hardware.logit_chunk()) as u64 * FLOAT,
        })
    }

    /// The count of a model's parameters, without an untied language-model head.
    pub fn parameters(config: &Config) -> Result<u64> {
        Ok(Self::of(config, &Options::new(Head::Value, Training::Full))?.all.trainable / FLOAT)
    }

    /// The working memory of a forward and backward pass over this many tokens.
    pub fn pass(&self, tokens: usize) -> u64 {
        self.activations * tokens as u64 + (self.logits * tokens as u64).min(self.most_logits)
    }
}
