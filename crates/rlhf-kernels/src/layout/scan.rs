//! The order in which a recurrent layer visits a tree of shared prefixes, and where it stores its states.

use std::collections::BTreeSet;
use std::ops::Range;

/// The largest number of rows between two stored states. The backward pass restarts from each, so rounding errors do
/// not accumulate. It is also the largest chunk that the chunked kernels support.
pub(crate) const MAX_CHUNK_ROWS: usize = 64;

/// What comes before a row in its sequence.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Predecessor {
    /// The row starts its sequence.
    Nothing,
    /// An earlier row of the packed batch.
    Row(usize),
    /// A cached state, at this row of the table of states.
    State(usize),
}

/// Consecutive tokens of one sequence, between two stored states.
#[derive(Clone)]
pub(crate) struct ScanChunk {
    pub rows: Range<usize>,
    /// The table's row that has the state before the chunk, or `None` if that state is zero.
    pub from: Option<usize>,
    /// The table's row that receives the state after the chunk, or `None` if nothing needs it.
    pub to: Option<usize>,
    /// The chunks that continue from this one.
    pub children: Vec<usize>,
}

/// The tokens of a packed batch, cut into chunks at every fork of the prefix tree.
#[derive(Default)]
pub struct Scan {
    /// The predecessor of each token.
    pub(crate) before: Vec<Predecessor>,
    /// The chunks, in the order of their rows.
    pub(crate) chunks: Vec<ScanChunk>,
    /// The *branches* of each level. A branch is a range of chunks in which each continues the one before. It depends
    /// only on earlier levels, so the branches of one level can run concurrently.
    pub(crate) levels: Vec<Vec<Range<usize>>>,
    /// The number of rows in the table of states.
    states: usize,
    /// The GPU's copy of the scan, whose type is private to the CUDA kernels.
    #[cfg(feature = "cuda")]
    pub(crate) uploaded: std::sync::OnceLock<Box<dyn std::any::Any + Send + Sync>>,
}

impl Scan {
    /// Builds the scan for rows with these predecessors. The table of states starts with the cached states that they
    /// name, and also receives the state after each of the `wanted` rows.
    pub fn new(before: Vec<Predecessor>, wanted: &[usize]) -> Self {
        let tokens = before.len();
        let continues = |row: usize| 0 < row && row < tokens && before[row] == Predecessor::Row(row - 1);
        let mut scan = Self::default();

        // The state must be stored after each wanted row, and after each row at which the tree forks.
        let mut stored_after = BTreeSet::from_iter(wanted.iter().copied());
        for (row, &predecessor) in before.iter().enumerate() {
            match predecessor {
                Predecessor::Row(parent) if !continues(row) => {
                    stored_after.insert(parent);
                }
                Predecessor::State(state) => scan.states = scan.states.max(state + 1),
                _ => {}
            }
        }

        let mut chunk_levels = Vec::new();
        let mut start = 0;
        while start < tokens {
            let mut end = start + 1;
            while end < start + MAX_CHUNK_ROWS && continues(end) && !stored_after.contains(&(end - 1)) {
                end += 1;
            }
            let index = scan.chunks.len();
            let (from, level) = match before[start] {
                Predecessor::Nothing => (None, 0),
                Predecessor::State(state) => (Some(state), 0),
                Predecessor::Row(row) => {
                    let parent = scan.chunk_of(row);
                    scan.chunks[parent].children.push(index);
                    (scan.chunks[parent].to, chunk_levels[parent] + usize::from(!continues(start)))
                }
            };
            let mut to = None;
            if continues(end) || stored_after.contains(&(end - 1)) {
                to = Some(scan.states);
                scan.states += 1;
            }
            scan.chunks.push(ScanChunk { rows: start..end, from, to, children: Vec::new() });

            chunk_levels.push(level);
            scan.levels.resize(scan.levels.len().max(level + 1), Vec::new());
            match scan.levels[level].last_mut() {
                Some(branch) if continues(start) => branch.end += 1,
                _ => scan.levels[level].push(index..index + 1),
            }
            start = end;
        }
        Self { before, ..scan }
    }

    /// Builds the scan of a decode step: one token for each of these distinct states, which are updated in place.
    pub(crate) fn steps(states: &[usize]) -> Self {
        let chunk =
            |(row, &state)| ScanChunk { rows: row..row + 1, from: Some(state), to: Some(state), children: Vec::new() };
        let mut scan = Self { states: states.iter().max().map_or(0, |last| last + 1), ..Self::default() };
        scan.before.extend(states.iter().copied().map(Predecessor::State));
        scan.chunks.extend(states.iter().enumerate().map(chunk));
        scan.levels.push((0..states.len()).map(|chunk| chunk..chunk + 1).collect());
        scan
    }

    pub(crate) fn tokens(&self) -> usize {
        self.before.len()
    }

    /// Returns the number of rows that the table of states needs. It is at least 1, since no tensor may be empty.
    pub fn states(&self) -> usize {
        self.states.max(1)
    }

    /// Returns the table's row that has the state after `row`, if that state is stored.
    pub fn state_after(&self, row: usize) -> Option<usize> {
        let chunk = &self.chunks[self.chunk_of(row)];
        chunk.to.filter(|_| chunk.rows.end == row + 1)
    }

    fn chunk_of(&self, row: usize) -> usize {
        self.chunks.partition_point(|chunk| chunk.rows.end <= row)
    }

    /// Whether no sequence starts from a cached state, which the backward pass requires.
    pub(crate) fn has_no_cached_state(&self) -> bool {
        !self.before.iter().any(|before| matches!(before, Predecessor::State(_)))
    }

    /// Returns what is `distance` tokens before `row`. If that is outside the packed batch, the second result counts
    /// the tokens from there to the last one of the cached state.
    pub(crate) fn earlier(&self, row: usize, distance: usize) -> (Predecessor, usize) {
        let mut current = Predecessor::Row(row);
        let mut beyond = 0;
        for _ in 0..distance {
            match current {
                Predecessor::Row(row) => current = self.before[row],
                _ => beyond += 1,
            }
        }
        (current, beyond)
    }

    /// Returns, for each row, the `[output row, tap]` pairs at which a convolution of this shape reads it.
    pub(crate) fn readers(&self, taps: usize, dilation: usize) -> Vec<Vec<[usize; 2]>> {
        let mut readers = vec![Vec::new(); self.tokens()];
        for row in 0..self.tokens() {
            for tap in 0..taps {
                if let (Predecessor::Row(input), _) = self.earlier(row, (taps - 1 - tap) * dilation) {
                    readers[input].push([row, tap]);
                }
            }
        }
        readers
    }
}
