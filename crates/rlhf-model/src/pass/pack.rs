//! Packing: sequences end to end with no padding, and each shared prefix stored once.

use std::ops::Range;

use anyhow::{Result, ensure};
use rlhf_kernels::{Before, PAGE, Segment};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Sequence<'a> {
    /// At least one token.
    pub prompt: &'a [u32],
    /// The tokens to predict; at least one.
    pub response: &'a [u32],
}

impl Sequence<'_> {
    /// The tokens that the model reads: all but the last, from which nothing is predicted.
    fn inputs(self) -> impl Iterator<Item = u32> {
        self.prompt.iter().chain(self.response).copied().take(self.input_count())
    }

    fn input_count(self) -> usize {
        (self.prompt.len() + self.response.len()).saturating_sub(1)
    }

    fn shared_with(self, other: Self) -> usize {
        self.inputs().zip(other.inputs()).take_while(|(a, b)| a == b).count()
    }
}

/// The input of one pass. Its *outputs* are the response tokens, in the order that the sequences were given.
#[derive(Debug, Default)]
pub struct Pack {
    /// `[tokens]`
    pub(crate) tokens: Vec<u32>,
    /// `[tokens]`
    pub(crate) positions: Vec<u32>,
    pub(crate) segments: Vec<Segment>,
    /// `[outputs]`: the row that predicts each response token, which is that of the token before it.
    pub(crate) predictors: Vec<u32>,
    /// Each `[outputs]`: the token, and its sequence.
    pub(crate) targets: Vec<u32>,
    pub(crate) sequences: Vec<u32>,
    /// For each sequence, the rows that hold its inputs.
    paths: Vec<Vec<Range<usize>>>,
}

impl Pack {
    pub fn new(sequences: &[Sequence], share_prefixes: bool) -> Result<Self> {
        let is_whole = |sequence: &Sequence| !sequence.prompt.is_empty() && !sequence.response.is_empty();
        ensure!(!sequences.is_empty() && sequences.iter().all(is_whole), "cannot pack an empty prompt or response");

        // In sorted order each sequence shares most with the one before it, and the prefix tree is walked depth first.
        let mut order: Vec<usize> = (0..sequences.len()).collect();
        if share_prefixes {
            order.sort_by(|&a, &b| sequences[a].inputs().cmp(sequences[b].inputs()));
        }
        let mut pack = Self { paths: vec![Vec::new(); sequences.len()], ..Self::default() };
        let mut previous: Option<usize> = None;
        for index in order {
            let sequence = sequences[index];
            let shared = previous.map_or(0, |previous| sequence.shared_with(sequences[previous]));
            let mut path = previous.map_or(Vec::new(), |previous| first_rows(&pack.paths[previous], shared));
            let rows = pack.tokens.len()..pack.tokens.len() + sequence.input_count() - shared;
            if !rows.is_empty() {
                pack.tokens.extend(sequence.inputs().skip(shared));
                pack.positions.extend(shared as u32..sequence.input_count() as u32);
                pack.segments.push(Segment { rows: rows.clone(), context: path.clone() });
                path.push(rows);
            }
            pack.paths[index] = path;
            previous = share_prefixes.then_some(index);
        }

        for (index, sequence) in sequences.iter().enumerate() {
            let predictors: Vec<u32> = pack.rows_of(index).skip(sequence.prompt.len() - 1).collect();
            pack.predictors.extend(predictors);
            pack.targets.extend(sequence.response);
            pack.sequences.resize(pack.targets.len(), index as u32);
        }
        Ok(pack)
    }

    /// Leaves only the outputs for which `wanted` is true, of which there must be one.
    pub fn keep_outputs(&mut self, wanted: &[bool]) {
        for column in [&mut self.predictors, &mut self.targets, &mut self.sequences] {
            let mut wanted = wanted.iter();
            column.retain(|_| wanted.next() == Some(&true));
        }
    }

    /// Leaves only these rows, in order, to be computed. The segments go on covering all, but the others attend only to
    /// a few neighbours, which costs next to nothing.
    pub(crate) fn keep_rows(&mut self, kept: &[usize]) {
        let is_kept = |row: &usize| kept.binary_search(row).is_ok();
        for Segment { rows, context } in std::mem::take(&mut self.segments) {
            let all: Vec<usize> = rows.clone().collect();
            for run in all.chunk_by(|a, b| is_kept(a) == is_kept(b) && (is_kept(b) || b % PAGE > 0)) {
                let before = Some(rows.start..run[0]).filter(|before| !before.is_empty());
                let context = context.iter().cloned().chain(before).filter(|_| is_kept(&run[0])).collect();
                self.segments.push(Segment { rows: run[0]..run[0] + run.len(), context });
            }
        }
        for column in [&mut self.tokens, &mut self.positions] {
            *column = kept.iter().map(|&row| column[row]).collect();
        }
        self.predictors.iter_mut().for_each(|row| *row = kept.partition_point(|&other| other < *row as usize) as u32);
    }

    /// The rows that a pass computes.
    pub fn token_count(&self) -> usize {
        self.tokens.len()
    }

    /// Of a row and one that it attends to, with no window.
    pub fn pairs(&self) -> u64 {
        self.positions.iter().map(|&position| u64::from(position) + 1).sum()
    }

    /// For each row, before any are left out.
    pub(crate) fn predecessors(&self) -> Vec<Before> {
        self.segments.iter().flat_map(Segment::predecessors).collect()
    }

    pub(crate) fn rows_of(&self, sequence: usize) -> impl Iterator<Item = u32> {
        self.paths[sequence].iter().cloned().flatten().map(|row| row as u32)
    }
}

fn first_rows(path: &[Range<usize>], mut count: usize) -> Vec<Range<usize>> {
    let take = |rows: &Range<usize>| {
        let taken = rows.len().min(count);
        count -= taken;
        (taken > 0).then(|| rows.start..rows.start + taken)
    };
    path.iter().map_while(take).collect()
}

/// The most outputs for each row that a pass may have. Equal responses share their rows, but not their outputs, for
/// each of which the last block takes memory.
pub const OUTPUTS_PER_ROW: usize = 2;

/// How much goes into one pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Limits {
    /// Rows after sharing. A longer sequence gets a pass to itself.
    pub tokens: usize,
    pub sequences: usize,
    pub share_prefixes: bool,
}

/// Splits sequences into passes, as lists of indices. Those with one prompt stay together if the limits allow.
pub fn micro_batches(sequences: &[Sequence], limits: Limits) -> Vec<Vec<usize>> {
    micro_batches_in_runs(sequences, 1, limits)
}

/// The same where each `run` of sequences, such as a pair, stays together and in order whatever the limits.
pub fn micro_batches_in_runs(sequences: &[Sequence], run: usize, limits: Limits) -> Vec<Vec<usize>> {
    let mut order: Vec<usize> = (0..sequences.len()).collect();
    order.sort_by_key(|&index| sequences[index - index % run]);
    // The rows that `added` brings to a pass that ends with `last`.
    let cost = |mut last: Option<usize>, added: &[usize]| -> usize {
        let cost_of = |&index: &usize| {
            let neighbour = last.replace(index).filter(|_| limits.share_prefixes);
            sequences[index].input_count() - neighbour.map_or(0, |last| sequences[index].shared_with(sequences[last]))
        };
        added.iter().map(cost_of).sum()
    };
    let outputs_of = |members: &[usize]| members.iter().map(|&index| sequences[index].response.len()).sum::<usize>();
    let within = |count: usize, rows: usize, outputs: usize| {
        count <= limits.sequences && rows.max(outputs.div_ceil(OUTPUTS_PER_ROW)) <= limits.tokens
    };

    let mut batches = Vec::new();
    let mut open = Vec::<usize>::new();
    let mut rows = 0;
    let mut outputs = 0;
    let prompt = |index: usize| sequences[index - index % run].prompt;
    for group in order.chunk_by(|&a, &b| a / run == b / run || (limits.share_prefixes && prompt(a) == prompt(b))) {
        let fits_alone = within(group.len(), cost(None, group), outputs_of(group));
        for unit in group.chunks(if fits_alone { group.len() } else { run }) {
            let fits =
                within(open.len() + unit.len(), rows + cost(open.last().copied(), unit), outputs + outputs_of(unit));
            if !fits && !open.is_empty() {
                batches.push(std::mem::take(&mut open));
                (rows, outputs) = (0, 0);
            }
            rows += cost(open.last().copied(), unit);
            outputs += outputs_of(unit);
            open.extend(unit);
        }
    }
    batches.extend((!open.is_empty()).then_some(open));
    batches
}
