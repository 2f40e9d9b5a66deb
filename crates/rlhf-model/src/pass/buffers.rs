//! The memory of a decoding step. It stays in place, so that a step allocates nothing and a recording of it lasts.
//!
//! Blocks take turns with two sets of buffers, since a block still reads the last one's result. Within a set, each
//! request gets a buffer of its own, which the first step to ask for it allocates.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use anyhow::Result;
use candle_core::{DType, Device, Shape, Tensor};

use crate::model::Model;

/// Elements for each row, and their type.
type Kind = (usize, DType);

pub struct Buffers {
    device: Device,
    most_rows: usize,
    /// Flat, with room for the most rows. A step of fewer uses the start of each.
    all: HashMap<(usize, Kind, usize), Tensor>,
    /// The set in use, and how many of each kind it has given out.
    set: usize,
    taken: HashMap<Kind, usize>,
    pub logits: Tensor,
    /// In `U32`, `[routers, most rows, chosen]`.
    pub routes: Option<Tensor>,
}

/// For what comes before the blocks, and lasts through all of them.
const LASTING: usize = 2;

impl Buffers {
    pub fn new(model: &Model, most_rows: usize) -> Result<Self> {
        let device = model.kernels().device().clone();
        let logits = Tensor::zeros((most_rows, model.config.vocabulary), DType::F32, &device)?;
        let shape = model.decoder.routers().next().map(|it| (model.config.routers, most_rows, it.routing.chosen));
        let routes = shape.map(|shape| Tensor::zeros(shape, DType::U32, &device)).transpose()?;
        Ok(Self { device, most_rows, all: HashMap::new(), set: LASTING, taken: HashMap::new(), logits, routes })
    }

    /// For a block, or for the start of a step.
    pub fn begin(&mut self, layer: Option<usize>) {
        self.set = layer.map_or(LASTING, |layer| layer % 2);
        self.taken.clear();
    }

    /// For a step of so many rows.
    pub fn take(&mut self, rows: usize, shape: Shape, dtype: DType) -> Result<Tensor> {
        let kind = (shape.elem_count() / rows, dtype);
        let count = self.taken.entry(kind).or_default();
        *count += 1;
        let buffer = match self.all.entry((self.set, kind, *count)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(Tensor::zeros(self.most_rows * kind.0, dtype, &self.device)?),
        };
        Ok(buffer.narrow(0, 0, shape.elem_count())?.reshape(shape)?)
    }
}
