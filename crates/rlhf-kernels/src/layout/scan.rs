//! The order in which a recurrent layer visits a tree of prefixes, and where it keeps its state on the way.

use std::collections::BTreeSet;
use std::ops::Range;

/// The most rows between two states. The backward pass starts afresh from each, so rounding errors do not build up.
/// On a GPU a run is one chunk of the delta rule, whose kernels take no more than this.
const LONGEST_RUN: usize = 64;

/// What comes before a row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Before {
    Nothing,
    Row(usize),
    /// A row of the table of states.
    State(usize),
}

/// Consecutive tokens of one sequence, with the rows of the table that hold the state before and after them.
#[derive(Clone)]
pub(crate) struct Run {
    pub rows: Range<usize>,
    pub from: Option<usize>,
    /// If anything needs it.
    pub to: Option<usize>,
    /// The runs that go on from it.
    pub children: Vec<usize>,
}

#[derive(Default)]
pub struct Scan {
    /// `[tokens]`
    pub(crate) before: Vec<Before>,
    /// In the order of their rows.
    pub(crate) runs: Vec<Run>,
    /// *Branches*, which are runs that each go on from the last. Each needs only branches of earlier levels.
    pub(crate) levels: Vec<Vec<Range<usize>>>,
    states: usize,
    /// What a GPU keeps of it, in a type of its own.
    #[cfg(feature = "cuda")]
    pub(crate) uploaded: std::sync::OnceLock<Box<dyn std::any::Any + Send + Sync>>,
}

impl Scan {
    /// Each row comes after the one that is `before` it. The table starts with the states that are named there, and
    /// gets those after the `wanted` rows.
    pub fn new(before: Vec<Before>, wanted: &[usize]) -> Self {
        let follows = |row: usize| row > 0 && before[row] == Before::Row(row - 1);
        let forks = (0..before.len()).filter_map(|row| match before[row] {
            Before::Row(parent) if !follows(row) => Some(parent),
            _ => None,
        });
        let stops: BTreeSet<usize> = forks.chain(wanted.iter().copied()).collect();
        let given = before.iter().filter_map(|it| if let Before::State(at) = it { Some(at + 1) } else { None });
        let mut scan = Self { states: given.max().unwrap_or(0), ..Self::default() };
        let mut levels = Vec::new();
        while let Some(start) = Some(scan.runs.last().map_or(0, |run| run.rows.end)).filter(|&at| at < before.len()) {
            let goes_on = |end: usize| end < before.len() && follows(end);
            let is_cut = |&end: &usize| !goes_on(end) || stops.contains(&(end - 1));
            let at = scan.runs.len();
            let end = (start + 1..start + LONGEST_RUN).find(is_cut);
            let end = end.unwrap_or(start + LONGEST_RUN);
            let (from, level) = match before[start] {
                Before::Nothing => (None, 0),
                Before::State(state) => (Some(state), 0),
                Before::Row(row) => {
                    let parent = scan.run_of(row);
                    scan.runs[parent].children.push(at);
                    (scan.runs[parent].to, levels[parent] + usize::from(!follows(start)))
                }
            };
            let to = (goes_on(end) || stops.contains(&(end - 1))).then_some(scan.states);
            scan.states += usize::from(to.is_some());
            scan.runs.push(Run { rows: start..end, from, to, children: Vec::new() });
            levels.push(level);
            scan.levels.resize(scan.levels.len().max(level + 1), Vec::new());
            match scan.levels[level].last_mut().filter(|_| follows(start)) {
                Some(branch) => branch.end += 1,
                None => scan.levels[level].push(at..at + 1),
            }
        }
        Self { before, ..scan }
    }

    /// One token for each of these distinct states, which change in place.
    pub(crate) fn steps(states: &[usize]) -> Self {
        let run = |(row, &state)| Run { rows: row..row + 1, from: Some(state), to: Some(state), children: Vec::new() };
        let mut scan = Self { states: states.iter().max().map_or(0, |last| last + 1), ..Self::default() };
        scan.before.extend(states.iter().copied().map(Before::State));
        scan.runs.extend(states.iter().enumerate().map(run));
        scan.levels.push((0..states.len()).map(|run| run..run + 1).collect());
        scan
    }

    pub(crate) fn tokens(&self) -> usize {
        self.before.len()
    }

    /// The rows that its table needs; at least one, since no tensor is empty.
    pub fn states(&self) -> usize {
        self.states.max(1)
    }

    /// Where the table has the state after a row that was wanted.
    pub fn state_after(&self, row: usize) -> Option<usize> {
        let run = &self.runs[self.run_of(row)];
        run.to.filter(|_| run.rows.end == row + 1)
    }

    fn run_of(&self, row: usize) -> usize {
        self.runs.partition_point(|run| run.rows.end <= row)
    }

    /// Whether it starts from no given state, and so can go backwards.
    pub(crate) fn is_whole(&self) -> bool {
        !self.before.iter().any(|before| matches!(before, Before::State(_)))
    }

    /// What lies so far before a row. For a state, also how many tokens are still to go from its last one.
    pub(crate) fn earlier(&self, row: usize, distance: usize) -> (Before, usize) {
        (0..distance).fold((Before::Row(row), 0), |(at, further), _| match at {
            Before::Row(row) => (self.before[row], 0),
            other => (other, further + 1),
        })
    }

    /// For each row, those that a convolution of so many taps reads it for, each with its tap.
    pub(crate) fn readers(&self, taps: usize) -> Vec<Vec<[usize; 2]>> {
        let mut readers = vec![Vec::new(); self.tokens()];
        for (row, tap) in (0..self.tokens()).flat_map(|row| (0..taps).map(move |tap| (row, tap))) {
            if let (Before::Row(read), _) = self.earlier(row, taps - 1 - tap) {
                readers[read].push([row, tap]);
            }
        }
        readers
    }
}
