//! The memory that a model will take, from its config alone.

use anyhow::Result;

use crate::decoder::{Decoder, Slot};
use crate::passes::MOST_LOGITS;
use crate::{Config, Head, Options, Training};

const FLOAT: u64 = 4;

/// Of some weights. The gradients of the trainable ones take as much again, and their moments twice that.
#[derive(Clone, Copy, Debug)]
pub struct Bytes {
    pub trainable: u64,
    pub frozen: u64,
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
}

impl Footprint {
    pub fn of(config: &Config, options: &Options) -> Result<Self> {
        let (_, slots) = Decoder::plan(config, options.head, &options.training)?;
        let bytes = |unit: Option<usize>| {
            let elements = |slot: &Slot| slot.shape.iter().product::<usize>() as u64;
            let within = || slots.iter().filter(|slot| unit.is_none_or(|unit| slot.unit == unit));
            let count =
                |trainable: bool| within().filter(|slot| slot.trainable == trainable).map(elements).sum::<u64>();
            Bytes {
                trainable: count(true) * FLOAT,
                frozen: count(false) * if config.stored_in_half { 2 } else { FLOAT },
            }
        };
        let Config { hidden, intermediate, layers, heads, .. } = *config;
        let attention = 2 * (heads.query_width() + heads.key_width());
        let block = attention + 2 * (hidden + intermediate);
        let kept = layers * if options.recompute { hidden } else { block };
        Ok(Self {
            all: bytes(None),
            block: bytes(Some(0)),
            outer: bytes(Some(layers)),
            cached_token: cached_token(config) as u64,
            attention_token: (layers * attention) as u64 * FLOAT,
            // The block in progress needs about three times its own share.
            activations: (kept + 3 * block) as u64 * FLOAT,
            logits: if options.head == Head::Language { config.vocabulary as u64 * FLOAT } else { 0 },
        })
    }

    /// The count of a model's parameters, without an untied language-model head.
    pub fn parameters(config: &Config) -> Result<u64> {
        Ok(Self::of(config, &Options::new(Head::Value, Training::Full))?.all.trainable / FLOAT)
    }

    /// The working memory of a forward and backward pass over this many tokens.
    pub fn pass(&self, tokens: usize) -> u64 {
        self.activations * tokens as u64 + (self.logits * tokens as u64).min(MOST_LOGITS as u64 * FLOAT)
    }
}

pub(crate) fn cached_token(config: &Config) -> usize {
    config.layers * 2 * config.heads.key_width() * FLOAT as usize
}
