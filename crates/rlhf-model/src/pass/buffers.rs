//! The buffers of a decode step. Their addresses never change, so a step allocates nothing and a captured CUDA graph
//! stays valid.
//!
//! Blocks alternate between two sets of buffers, since a block still reads the result of the one before it. Within a
//! set, each request gets its own buffer, which is allocated by the first step that asks for it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use anyhow::Result;
use candle_core::{DType, Device, Shape, Tensor};

use crate::model::Model;

/// Buffers of the same kind are interchangeable.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct BufferKind {
    elements_per_row: usize,
    dtype: DType,
}

/// Identifies the `index`th buffer of one kind in one set.
#[derive(PartialEq, Eq, Hash)]
struct BufferKey {
    set: usize,
    kind: BufferKind,
    index: usize,
}

pub struct DecodeBuffers {
    device: Device,
    max_rows: usize,
    /// Each buffer is flat, with room for `max_rows` rows. A smaller step uses the start of it.
    all: HashMap<BufferKey, Tensor>,
    /// The set that is in use.
    set: usize,
    /// How many buffers of each kind the current block has taken.
    taken: HashMap<BufferKind, usize>,
    /// float32 `[max rows, vocabulary]`
    pub logits: Tensor,
    /// The experts that each router selected, `[routers, max rows, top_k]` in `U32`.
    pub routes: Option<Tensor>,
}

/// A third set, for results that are computed before the blocks and read by all of them.
const PERSISTENT_SET: usize = 2;

impl DecodeBuffers {
    pub fn new(model: &Model, max_rows: usize) -> Result<Self> {
        let device = model.kernels().device().clone();
        let logits = Tensor::zeros((max_rows, model.config.vocabulary), DType::F32, &device)?;
        let routes = match model.decoder.routers().next() {
            Some(router) => {
                Some(Tensor::zeros((model.config.routers, max_rows, router.routing.top_k), DType::U32, &device)?)
            }
            None => None,
        };
        Ok(Self { device, max_rows, all: HashMap::new(), set: PERSISTENT_SET, taken: HashMap::new(), logits, routes })
    }

    /// Switches to the set for a block, or with `None` to the set for the start of a step.
    pub fn begin(&mut self, layer: Option<usize>) {
        self.set = layer.map_or(PERSISTENT_SET, |layer| layer % 2);
        self.taken.clear();
    }

    /// Returns a buffer of this shape, for a step with `rows` rows.
    pub fn take(&mut self, rows: usize, shape: Shape, dtype: DType) -> Result<Tensor> {
        let kind = BufferKind { elements_per_row: shape.elem_count() / rows, dtype };
        let taken = self.taken.entry(kind).or_default();
        let key = BufferKey { set: self.set, kind, index: *taken };
        *taken += 1;
        let buffer = match self.all.entry(key) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                entry.insert(Tensor::zeros(self.max_rows * kind.elements_per_row, dtype, &self.device)?)
            }
        };
        Ok(buffer.narrow(0, 0, shape.elem_count())?.reshape(shape)?)
    }
}
