//! Sequence packing: sequences are laid end to end without padding, and each shared prefix is stored once.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use rlhf_kernels::{MAX_NGRAM, PAGE_SIZE, Predecessor, Segment, TokenMask};

use crate::pass::routes::{RouteReplay, RouteTable};
use crate::prefix::{PrefixHash, PrefixKey};

/// A micro-batch has at most this many outputs for each token of its budget. Identical responses share their rows but
/// not their outputs, and the last block needs memory for every output.
pub const OUTPUTS_PER_ROW: usize = 2;

/// A prompt and the response whose tokens the model is to predict.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Sequence<'a> {
    /// The prompt has at least one token.
    pub prompt: &'a [u32],
    /// The response has at least one token.
    pub response: &'a [u32],
}

impl<'a> Sequence<'a> {
    /// A sequence with a single output, at the last position of `tokens`. Its response is a placeholder that the model
    /// never reads.
    pub fn last_position(tokens: &'a [u32]) -> Self {
        Self { prompt: tokens, response: &[0] }
    }

    /// The key of the prompt and the whole response.
    pub fn key(self) -> PrefixKey<'a> {
        PrefixKey::new(self.prompt, self.response)
    }

    /// The key of the model's input, which omits the last token because nothing is predicted from it.
    pub(super) fn input(self) -> PrefixKey<'a> {
        let key = self.key();
        key.truncated(key.token_count().saturating_sub(1))
    }
}

/// The input of one forward pass. It has a *row* for each token that is computed, and an *output* for each response
/// token. The outputs are in the order in which the sequences were given.
#[derive(Debug, Default)]
pub struct PackedBatch {
    /// The token id of each row, `[rows]`.
    pub(crate) tokens: Vec<u32>,
    /// The position of each row in its sequence, `[rows]`.
    pub(crate) positions: Vec<u32>,
    pub(crate) segments: Vec<Segment>,
    /// The row that predicts each response token, which is the row of the token before it, `[outputs]`.
    pub(crate) predictors: Vec<u32>,
    /// The response tokens, `[outputs]`.
    pub(crate) targets: Vec<u32>,
    /// The index of the sequence that each output belongs to, `[outputs]`.
    pub(crate) sequences: Vec<u32>,
    /// The tokens that each output was sampled from, `[outputs]`. It is empty if none was constrained.
    pub(crate) token_masks: Vec<Option<TokenMask>>,
    /// The sampler's routes, if MoE layers are to reuse them.
    pub(crate) replay: Option<RouteReplay>,
    /// For each sequence, the rows that hold its input.
    paths: Vec<Vec<Range<usize>>>,
}

impl PackedBatch {
    pub fn new(sequences: &[Sequence], share_prefixes: bool) -> Result<Self> {
        let is_complete = |sequence: &Sequence| !sequence.prompt.is_empty() && !sequence.response.is_empty();
        ensure!(!sequences.is_empty() && sequences.iter().all(is_complete), "cannot pack an empty prompt or response");
        let inputs = Vec::from_iter(sequences.iter().map(|sequence| sequence.input()));

        // In sorted order, each sequence has its longest common prefix with the one before it. The rows then lay out
        // the prefix tree depth first.
        let mut order: Vec<usize> = (0..sequences.len()).collect();
        if share_prefixes {
            order.sort_by_key(|&index| inputs[index]);
        }
        let mut pack = Self { paths: vec![Vec::new(); sequences.len()], ..Self::default() };
        let mut previous: Option<usize> = None;
        for index in order {
            let input = inputs[index];
            let mut shared_len = 0;
            let mut path = Vec::new();
            if let Some(previous) = previous {
                shared_len = input.common_prefix_len(inputs[previous]);
                path = first_rows(&pack.paths[previous], shared_len);
            }
            let rows = pack.tokens.len()..pack.tokens.len() + input.token_count() - shared_len;
            if !rows.is_empty() {
                pack.tokens.extend(input.tokens().skip(shared_len));
                pack.positions.extend(shared_len as u32..input.token_count() as u32);
                pack.segments.push(Segment { rows: rows.clone(), context: path.clone() });
                path.push(rows);
            }
            pack.paths[index] = path;
            if share_prefixes {
                previous = Some(index);
            }
        }

        for (index, sequence) in sequences.iter().enumerate() {
            let predictors: Vec<u32> = pack.rows_of(index).skip(sequence.prompt.len() - 1).collect();
            pack.predictors.extend(predictors);
            pack.targets.extend(sequence.response);
            pack.sequences.resize(pack.targets.len(), index as u32);
        }
        Ok(pack)
    }

    /// Makes MoE layers use the experts in `routes` for every token that has an entry there. `sequences` must be the
    /// ones that were packed.
    pub fn replay_routes(&mut self, sequences: &[Sequence], routes: &Arc<RouteTable>) {
        if !routes.is_empty() {
            self.replay = Some(RouteReplay { routes: routes.clone(), prefixes: self.prefix_hashes(sequences) });
        }
    }

    /// Restricts each output's distribution to its mask, as constrained decoding did.
    pub fn constrain(&mut self, token_masks: Vec<Option<TokenMask>>) {
        assert_eq!(token_masks.len(), self.targets.len());
        self.token_masks = token_masks;
    }

    /// For each row, the hash of the prefix that ends there. `sequences` must be the ones that were packed.
    pub(crate) fn prefix_hashes(&self, sequences: &[Sequence]) -> Vec<PrefixHash> {
        let mut hashes = vec![PrefixHash::EMPTY; self.tokens.len()];
        for (index, sequence) in sequences.iter().enumerate() {
            for (row, hash) in self.rows_of(index).zip(sequence.input().prefix_hashes()) {
                hashes[row as usize] = hash;
            }
        }
        hashes
    }

    /// Keeps only the outputs for which `mask` is true. At least one must remain, and none may be constrained.
    pub fn keep_outputs(&mut self, mask: &[bool]) {
        assert!(self.token_masks.is_empty());
        for column in [&mut self.predictors, &mut self.targets, &mut self.sequences] {
            let mut mask = mask.iter();
            column.retain(|_| mask.next() == Some(&true));
        }
    }

    /// Keeps only these rows for computation. `kept` must be sorted.
    ///
    /// The segments still cover every original row, because attention also sees the rows that come from the KV cache.
    /// Those rows become short segments without context, so their attention costs almost nothing.
    pub(crate) fn keep_rows(&mut self, kept: &[usize]) {
        let is_kept = |row: usize| kept.binary_search(&row).is_ok();
        let in_one_segment = |&a: &usize, &b: &usize| is_kept(a) == is_kept(b) && (is_kept(b) || b % PAGE_SIZE > 0);
        for segment in std::mem::take(&mut self.segments) {
            let rows: Vec<usize> = segment.rows.clone().collect();
            for run in rows.chunk_by(in_one_segment) {
                let start = run[0];
                let mut context = Vec::new();
                if is_kept(start) {
                    context.clone_from(&segment.context);
                    if start > segment.rows.start {
                        context.push(segment.rows.start..start);
                    }
                }
                self.segments.push(Segment { rows: start..start + run.len(), context });
            }
        }
        for column in [&mut self.tokens, &mut self.positions] {
            *column = kept.iter().map(|&row| column[row]).collect();
        }
        for predictor in &mut self.predictors {
            *predictor = kept.partition_point(|&row| row < *predictor as usize) as u32;
        }
    }

    /// The number of rows that a forward pass computes.
    pub fn token_count(&self) -> usize {
        self.tokens.len()
    }

    /// The number of query-key pairs under causal attention without a sliding window.
    pub fn attention_pairs(&self) -> u64 {
        self.positions.iter().map(|&position| u64::from(position) + 1).sum()
    }

    /// The predecessor of each row in its sequence. Rows are numbered as before any call of [`Self::keep_rows`].
    pub(crate) fn predecessors(&self) -> Vec<Predecessor> {
        self.segments.iter().flat_map(Segment::predecessors).collect()
    }

    /// The tokens before each row in its sequence, the nearest first. Call it before [`Self::keep_rows`].
    pub(crate) fn previous_tokens(&self) -> Vec<[u32; MAX_NGRAM - 1]> {
        let mut all: Vec<[u32; MAX_NGRAM - 1]> = Vec::with_capacity(self.tokens.len());
        for predecessor in self.predecessors() {
            let mut previous = [0; MAX_NGRAM - 1];
            if let Predecessor::Row(row) = predecessor {
                previous = all[row];
                previous.rotate_right(1);
                previous[0] = self.tokens[row];
            }
            all.push(previous);
        }
        all
    }

    /// The rows that hold a sequence's input, in order.
    pub(crate) fn rows_of(&self, sequence: usize) -> impl Iterator<Item = u32> {
        self.paths[sequence].iter().cloned().flatten().map(|row| row as u32)
    }
}

/// The first `count` rows of a sequence's path.
fn first_rows(path: &[Range<usize>], count: usize) -> Vec<Range<usize>> {
    let mut prefix = Vec::new();
    let mut remaining = count;
    for rows in path {
        if remaining == 0 {
            break;
        }
        let taken = rows.len().min(remaining);
        prefix.push(rows.start..rows.start + taken);
        remaining -= taken;
    }
    prefix
}
