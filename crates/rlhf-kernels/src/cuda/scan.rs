//! A [`Scan`] encoded as index lists for the GPU. They are built once, and shared by all the layers.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use candle_core::{Error, Result};

use crate::layout::{cached, running_totals};
use crate::{Indices, Predecessor, Scan};

/// This and `NOTHING` must match the constants in `convolution.cuh`.
const STATE: usize = 1 << 31;
const NOTHING: usize = u32::MAX as usize;

pub struct ScanLists {
    /// `[tokens]`: the row or the state that precedes each token.
    pub before: Indices,
    /// `[tokens]`: the state that is saved after each token, or `NOTHING`.
    pub after: Indices,
    /// `[runs, 6]`: the fields of `ScanRun` in `scan.cuh`.
    pub runs: Indices,
    /// The children of every run, concatenated.
    pub children: Indices,
    /// For each level of the tree, `[branches, 2]`: the range of each branch's runs.
    pub levels: Vec<Indices>,
    /// The readers for each number of taps and dilation, since one model can have convolutions of several shapes.
    readers: Mutex<HashMap<[usize; 2], Arc<ConvolutionReaders>>>,
}

/// For each input row of a convolution, the output rows that read it.
pub struct ConvolutionReaders {
    /// `[tokens + 1]`: where each input row's readers start.
    pub starts: Indices,
    /// `[readers, 2]`: an output row, and the tap through which it reads.
    pub rows_and_taps: Indices,
}

impl ScanLists {
    pub fn of(scan: &Scan) -> Result<&Self> {
        let lists = cached(&scan.uploaded, || Ok(Box::new(Self::new(scan))))?;
        lists.downcast_ref().ok_or_else(|| Error::msg("the scan belongs to another device"))
    }

    fn new(scan: &Scan) -> Self {
        let word = |before: &Predecessor| match *before {
            Predecessor::Nothing => NOTHING,
            Predecessor::Row(row) => row,
            Predecessor::State(state) => STATE | state,
        };
        let mut after = vec![NOTHING; scan.tokens()];
        let mut runs = Vec::new();
        // The first entry is a filler, because a tensor cannot be empty.
        let mut children = vec![0];
        for run in &scan.chunks {
            let from = run.from.unwrap_or(NOTHING);
            let to = run.to.unwrap_or(NOTHING);
            after[run.rows.end - 1] = to;
            runs.extend([run.rows.start, run.rows.end, from, to, children.len(), children.len() + run.children.len()]);
            children.extend(&run.children);
        }
        let levels = scan.levels.iter().map(|level| level.iter().flat_map(|runs| [runs.start, runs.end]).collect());
        Self {
            before: scan.before.iter().map(word).collect(),
            after: Indices::from_iter(after),
            runs: Indices::from_iter(runs),
            children: Indices::from_iter(children),
            levels: levels.collect(),
            readers: Mutex::default(),
        }
    }

    /// Returns the encoded [`Scan::readers`].
    pub fn readers(&self, scan: &Scan, taps: usize, dilation: usize) -> Arc<ConvolutionReaders> {
        let mut known = self.readers.lock().unwrap_or_else(PoisonError::into_inner);
        let readers = known.entry([taps, dilation]).or_insert_with(|| {
            let by_row = scan.readers(taps, dilation);
            let starts = running_totals(by_row.iter().map(Vec::len));
            Arc::new(ConvolutionReaders { starts, rows_and_taps: by_row.into_iter().flatten().flatten().collect() })
        });
        Arc::clone(readers)
    }
}
