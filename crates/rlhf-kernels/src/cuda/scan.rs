//! What a GPU keeps of a [`Scan`], for all the layers of a pass.

use std::sync::OnceLock;

use candle_core::{Error, Result};

use crate::layout::{cached, running_totals};
use crate::{Before, Indices, Scan, require};

/// As in `convolution.cuh`.
const STATE: usize = 1 << 31;
const NOTHING: usize = u32::MAX as usize;

pub struct ScanLists {
    /// `[tokens]`: what comes before each, and the state that is kept after it.
    pub before: Indices,
    pub after: Indices,
    /// `Run` in `delta_chunks.cuh`.
    pub runs: Indices,
    pub children: Indices,
    /// For each level, `[branches, 2]`.
    pub levels: Vec<Indices>,
    readers: OnceLock<(usize, [Indices; 2])>,
}

impl ScanLists {
    pub fn of(scan: &Scan) -> Result<&Self> {
        let own = cached(&scan.uploaded, || Ok(Box::new(Self::new(scan))))?;
        own.downcast_ref().ok_or_else(|| Error::msg("the scan is another device's"))
    }

    fn new(scan: &Scan) -> Self {
        let word = |before: &Before| match *before {
            Before::Nothing => NOTHING,
            Before::Row(row) => row,
            Before::State(state) => STATE | state,
        };
        // The first child is a filler, since no tensor is empty.
        let mut after = vec![NOTHING; scan.tokens()];
        let mut runs = Vec::new();
        let mut children = vec![0];
        for run in &scan.runs {
            let [from, to] = [run.from, run.to].map(|state| state.unwrap_or(NOTHING));
            after[run.rows.end - 1] = to;
            runs.extend([run.rows.start, run.rows.end, from, to, children.len(), children.len() + run.children.len()]);
            children.extend(&run.children);
        }
        let [after, runs, children] = [after, runs, children].map(Indices::from_iter);
        let levels = scan.levels.iter().map(|level| level.iter().flat_map(|runs| [runs.start, runs.end]).collect());
        let before = scan.before.iter().map(word).collect();
        Self { before, after, runs, children, levels: levels.collect(), readers: OnceLock::new() }
    }

    /// Where each row's start, and [those](Scan::readers) end to end. A scan serves one count of taps.
    pub fn readers(&self, scan: &Scan, taps: usize) -> Result<&[Indices; 2]> {
        let (made_for, lists) = self.readers.get_or_init(|| {
            let readers = scan.readers(taps);
            (taps, [running_totals(readers.iter().map(Vec::len)), readers.into_iter().flatten().flatten().collect()])
        });
        require!(*made_for == taps);
        Ok(lists)
    }
}
