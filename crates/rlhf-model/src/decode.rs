//! One decoding step: each sequence's last token goes through the blocks, and its keys and values into the cache.
//!
//! Where the kernels can, a step is recorded and replayed. Its sequences are then padded to one of a few counts, and
//! each count keeps its inputs in place.

use std::collections::HashMap;

use anyhow::Result;
use candle_core::Tensor;
use rlhf_kernels::gpu::Recording;
use rlhf_kernels::{Indices, Pages};

use crate::Model;
use crate::cache::{Cache, PAGE, slot};

#[derive(Clone, Copy)]
pub struct Last<'a> {
    pub token: u32,
    pub position: usize,
    pub pages: &'a [u32],
}

#[derive(Default)]
struct Inputs {
    tokens: Indices,
    positions: Indices,
    slots: Indices,
    pages: Pages,
}

impl Inputs {
    fn refill(&mut self, rows: &[Last], most_pages: usize) -> Result<()> {
        self.tokens.refill(rows.iter().map(|row| row.token).collect())?;
        self.positions.refill(rows.iter().map(|row| row.position).collect())?;
        self.slots.refill(rows.iter().map(|row| slot(row.pages, row.position)).collect())?;
        let sequences: Vec<_> = rows.iter().map(|row| (row.pages, row.position + 1)).collect();
        Ok(self.pages.refill(Pages::new(PAGE, most_pages, &sequences))?)
    }

    fn features(&self, model: &Model, cache: &Cache) -> Result<Tensor> {
        let (mut x, rotation) = model.embed(&self.tokens, &self.positions)?;
        model.walk(None, |layer| {
            let block = &model.decoder.blocks[layer];
            let qkv = block.project(model, &x, rotation.as_ref())?.qkv;
            cache.write(layer, &self.slots, &qkv.key, &qkv.value)?;
            let attended =
                model.kernels.attend_paged(&cache.with_query(layer, qkv.query), model.config.heads, &self.pages)?;
            x = block.contract(model, &block.expand(model, &x, &attended)?)?;
            Ok(())
        })?;
        model.decoder.norm.forward(model, &x)
    }
}

struct Recorded {
    recording: Box<dyn Recording>,
    inputs: Inputs,
    flops: u64,
}

pub struct Decoding {
    /// Of any sequence.
    most_pages: usize,
    /// The page that padding writes to, if steps may be recorded.
    spare_page: Option<[u32; 1]>,
    /// By their count of sequences.
    recorded: HashMap<usize, Recorded>,
}

impl Decoding {
    pub fn new(most_pages: usize, spare_page: Option<u32>) -> Self {
        Self { most_pages, spare_page: spare_page.map(|page| [page]), recorded: HashMap::new() }
    }

    /// The head's input, `[sequences, hidden]`.
    pub fn step(&mut self, model: &Model, cache: &Cache, sequences: &[Last]) -> Result<Tensor> {
        let (Some(pages), Some(recording)) = (&self.spare_page, model.kernels.recording(model.config.heads)) else {
            let mut inputs = Inputs::default();
            inputs.refill(sequences, self.most_pages)?;
            return inputs.features(model, cache);
        };
        // Below a hundred rows or so, a step takes as long as reading the weights, so padding is free.
        let count = sequences.len().next_power_of_two().max(8).min(sequences.len().next_multiple_of(128));
        let mut padded = sequences.to_vec();
        padded.resize(count, Last { token: 0, position: 0, pages });

        let Recorded { recording, inputs, flops } =
            self.recorded.entry(count).or_insert(Recorded { recording, inputs: Inputs::default(), flops: 0 });
        inputs.refill(&padded, self.most_pages)?;
        let before = model.flops.linear();
        let features = recording.run(&mut || inputs.features(model, cache))?;
        match model.flops.linear() - before {
            0 => model.flops.add_linear(*flops),
            counted => *flops = counted,
        }
        Ok(features.narrow(0, 0, sequences.len())?)
    }
}
