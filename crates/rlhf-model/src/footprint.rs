//! The memory that a model will take, from its config alone.

use anyhow::Result;
use rlhf_kernels::BACKWARD_SCRATCH_ROWS;
use rlhf_kernels::check::ModelShape;

use crate::arch::builder::{Head, Training};
use crate::arch::config::Config;
use crate::hardware::Hardware;
use crate::model::Options;
use crate::params::Spec;
use crate::pass::decode::Buffers;
use crate::pass::outputs::KEPT_CHUNKS;
use crate::pass::pack::OUTPUTS_PER_ROW;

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
    /// For each sequence of a decoding step.
    pub decoding_row: u64,
    /// For each token: of a pass with a backward pass, and of one without.
    activations: u64,
    forward: u64,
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
        let (_, specs) = config.plan(options.head, &options.training)?;
        let bytes = |unit: Option<usize>| {
            let elements = |spec: &Spec| spec.shape.iter().product::<usize>() as u64;
            let within = || specs.iter().filter(|spec| unit.is_none_or(|unit| spec.unit == unit));
            let count =
                |trainable: bool| within().filter(|spec| spec.trainable == trainable).map(elements).sum::<u64>();
            let small: u64 = within().filter(|spec| options.int8 && spec.suits_int8(config.layers)).map(elements).sum();
            let usual = if config.stored_in_half && hardware.reads_as_stored() { 2 } else { width };
            let frozen = small + (count(false) - small) * usual;
            Bytes { trainable: count(true) * FLOAT, frozen, working: count(true) * width + frozen }
        };
        let Config { hidden, intermediate, layers, heads, .. } = *config;
        let attention = 2 * (heads.query_width() + heads.key_width());
        let block = attention + 2 * (hidden + intermediate);
        let scratch = if hardware.is_gpu() { 2 * BACKWARD_SCRATCH_ROWS * heads.key_width() } else { 0 };
        let kept = layers * if options.recompute { hidden } else { block };
        Ok(Self {
            all: bytes(None),
            block: bytes(Some(0)),
            outer: bytes(Some(layers)),
            cached_token: (layers * 2 * heads.key_width()) as u64 * width,
            attention_token: (layers * attention) as u64 * width,
            // The block in progress needs about three times its share, and the last may have more outputs than rows.
            activations: (kept + (2 + OUTPUTS_PER_ROW) * block) as u64 * width + scratch as u64 * FLOAT,
            forward: 2 * block as u64 * width,
            decoding_row: Buffers::bytes_per_row(config, width as usize) as u64,
            logits: if options.head == Head::Language { config.vocabulary as u64 * FLOAT } else { 0 },
            most_logits: ((KEPT_CHUNKS + 1) * hardware.logit_chunk()) as u64 * FLOAT,
        })
    }

    /// The count of a model's parameters, without an untied language-model head.
    pub fn parameters(config: &Config) -> Result<u64> {
        Ok(Self::of(config, &Options::new(Head::Value, Training::Full))?.all.trainable / FLOAT)
    }

    /// The count of the weights that each token is multiplied by: the blocks' and the head's.
    pub fn multiplied(config: &Config) -> Result<u64> {
        let block = Self::of(config, &Options::new(Head::Value, Training::Full))?.block.trainable / FLOAT;
        Ok(config.layers as u64 * block + (config.vocabulary * config.hidden) as u64)
    }

    /// The working memory of a forward and backward pass over this many tokens.
    pub fn pass(&self, tokens: usize) -> u64 {
        self.activations * tokens as u64 + (self.logits * tokens as u64).min(self.most_logits)
    }

    /// That of the sampler's pass over this many tokens, for a step of so many sequences.
    pub fn prompt_pass(&self, tokens: usize, sequences: usize) -> u64 {
        self.forward * tokens as u64 + self.logits * sequences.min(tokens) as u64
    }
}

impl Config {
    pub fn shape(&self) -> ModelShape {
        let Self { hidden, intermediate, vocabulary, heads, .. } = *self;
        ModelShape { hidden, intermediate, vocabulary, heads }
    }
}
