//! Splits sequences into micro-batches that respect a token budget.

use crate::pass::pack::{OUTPUTS_PER_ROW, Sequence};

/// The limits on the size of one micro-batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BatchLimits {
    /// The number of rows after prefix sharing. A longer sequence gets a micro-batch of its own.
    pub tokens: usize,
    pub sequences: usize,
    pub share_prefixes: bool,
}

/// Splits sequences into micro-batches, which are returned as lists of indices. Sequences with the same prompt stay
/// together if the limits allow.
pub fn micro_batches(sequences: &[Sequence], limits: BatchLimits) -> Vec<Vec<usize>> {
    micro_batches_in_units(sequences, 1, limits)
}

/// Like [`micro_batches`], but every `unit_size` consecutive sequences, such as a preference pair, stay together and in
/// order, even if they exceed the limits.
pub fn micro_batches_in_units(sequences: &[Sequence], unit_size: usize, limits: BatchLimits) -> Vec<Vec<usize>> {
    let first_of_unit = |index: usize| sequences[index - index % unit_size];
    let mut order: Vec<usize> = (0..sequences.len()).collect();
    order.sort_by_key(|&index| first_of_unit(index));
    let in_one_group = |&a: &usize, &b: &usize| {
        a / unit_size == b / unit_size || (limits.share_prefixes && first_of_unit(a).prompt == first_of_unit(b).prompt)
    };

    let mut batches = Vec::new();
    let mut members = Vec::new();
    let mut size = BatchSize::default();
    for group in order.chunk_by(in_one_group) {
        let fits_alone = BatchSize::default().with(group, sequences, limits).fits(limits);
        for added in group.chunks(if fits_alone { group.len() } else { unit_size }) {
            size = size.with(added, sequences, limits);
            if !size.fits(limits) && !members.is_empty() {
                batches.push(std::mem::take(&mut members));
                size = BatchSize::default().with(added, sequences, limits);
            }
            members.extend(added);
        }
    }
    if !members.is_empty() {
        batches.push(members);
    }
    batches
}

/// The size of a micro-batch that is being filled.
#[derive(Clone, Copy, Default)]
struct BatchSize {
    sequences: usize,
    rows: usize,
    outputs: usize,
    /// The index of the last sequence, with which the next one may share a prefix.
    last: Option<usize>,
}

impl BatchSize {
    /// The size after appending the sequences at the indices `added`.
    fn with(mut self, added: &[usize], sequences: &[Sequence], limits: BatchLimits) -> Self {
        for &index in added {
            let input = sequences[index].input();
            let shared_len = match self.last {
                Some(last) if limits.share_prefixes => input.common_prefix_len(sequences[last].input()),
                _ => 0,
            };
            self.sequences += 1;
            self.rows += input.token_count() - shared_len;
            self.outputs += sequences[index].response.len();
            self.last = Some(index);
        }
        self
    }

    fn fits(self, limits: BatchLimits) -> bool {
        self.sequences <= limits.sequences && self.rows.max(self.outputs.div_ceil(OUTPUTS_PER_ROW)) <= limits.tokens
    }
}
