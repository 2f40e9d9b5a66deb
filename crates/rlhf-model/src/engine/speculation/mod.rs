//! Speculative decoding from n-gram drafts.
//!
//! A decode step of few sequences is bound by reading the weights, so further rows cost little. Each draft token becomes
//! such a row, at the next position of its response. It is accepted if it equals the token that the row before it
//! sampled. Every position has its own random number, so the response is the one that plain decoding gives.
//!
//! Drafts come from the response itself, its prompt, the rest of its group and earlier responses to the same prompt.
//! The drafter predicts tokens whether or not it drafts them, and so knows how often each kind of match is right. It
//! weighs that against a fixed model of the step's cost, and never against a clock, because the ranks of a
//! tensor-parallel group must decide alike, and a GPU's rounding depends on the batch.

mod history;
mod ngrams;

use std::collections::{BTreeMap, HashMap};

pub use history::ResponseHistory;
use ngrams::{Context, NgramTable, ORDERS, Prediction};

use crate::engine::generation::Generation;
use crate::engine::request::{RequestId, ResponseId};

/// An engine that speculates has room for at least this many rows in a decode step.
pub const MIN_DECODE_ROWS: usize = 8;
/// The most draft tokens for one response in one step.
const MAX_DRAFT_TOKENS: usize = MIN_DECODE_ROWS - 1;

/// The draft tokens of each response that has any.
pub type Drafts = BTreeMap<ResponseId, Vec<u32>>;

/// The cost of a decode step, in units of what one more row costs.
#[derive(Clone, Copy)]
pub struct StepCost {
    /// The cost of reading the weights, which does not depend on the rows.
    fixed: f64,
    /// Past this many rows, a step is bound by computation, and drafts cannot pay.
    max_rows: usize,
    /// The factor by which drafts must be expected to speed up a step.
    min_speedup: f64,
}

impl StepCost {
    /// `max_rows` is the room in the decode batch.
    pub fn new(is_gpu: bool, has_experts: bool, max_rows: usize) -> Self {
        // A GPU idles while the host reads a step with drafts, so there they must gain more.
        let dense = if is_gpu {
            Self { fixed: 32.0, max_rows: max_rows.min(64), min_speedup: 1.15 }
        } else {
            Self { fixed: 5.0, max_rows: max_rows.min(MIN_DECODE_ROWS), min_speedup: 1.0 }
        };
        // In an MoE, each further row also reads further experts.
        if has_experts { Self { fixed: dense.fixed / 4.0, ..dense } } else { dense }
    }

    /// Returns how many draft tokens give the most accepted tokens for their cost, in a step of `responses` responses.
    /// `probabilities` has each token's chance of being accepted, in descending order.
    fn best_draft_count(self, responses: usize, probabilities: impl Iterator<Item = f64>) -> usize {
        let rate = |tokens: f64, drafts: usize| tokens / (self.fixed + (responses + drafts) as f64);
        let mut tokens = responses as f64;
        let mut drafts = 0;
        for probability in probabilities.take(self.max_rows - responses) {
            if probability <= rate(tokens, drafts) {
                break;
            }
            tokens += probability;
            drafts += 1;
        }
        if rate(tokens, drafts) >= self.min_speedup * rate(responses as f64, 0) { drafts } else { 0 }
    }
}

/// How often recent predictions from one order of n-gram were right.
#[derive(Clone, Copy, Default)]
struct HitRate {
    hits: f64,
    trials: f64,
}

impl HitRate {
    /// The weight that the earlier trials keep at each new one.
    const DECAY: f64 = 0.98;

    fn record(&mut self, is_hit: bool) {
        self.hits = self.hits * Self::DECAY + f64::from(is_hit);
        self.trials = self.trials * Self::DECAY + 1.0;
    }

    /// The estimate starts at zero, so nothing is drafted before predictions have been right.
    fn probability(self) -> f64 {
        self.hits / (self.trials + 1.0)
    }
}

/// The n-grams of one request's prompt and responses. They are indexed only once the request might be drafted for.
struct RequestIndex {
    table: NgramTable,
    /// By the index of the response within the request.
    cursors: HashMap<usize, Cursor>,
}

/// How far one response has been indexed.
struct Cursor {
    indexed_tokens: usize,
    context: Context,
    /// The tokens that were predicted to come next.
    predictions: Vec<Prediction>,
}

impl RequestIndex {
    fn new(response: &Generation, history: &ResponseHistory) -> Self {
        let mut table = NgramTable::default();
        let after_prompt = table.insert(Context::EMPTY, &response.prompt);
        for earlier in history.responses_to(response.prompt_hash) {
            table.insert(after_prompt, earlier);
        }
        Self { table, cursors: HashMap::new() }
    }

    /// Indexes a response's new tokens, and scores what was predicted for them.
    fn catch_up(&mut self, index: usize, response: &Generation, hit_rates: &mut [HitRate]) {
        let start = || Cursor { indexed_tokens: 0, context: Context::after(&response.prompt), predictions: Vec::new() };
        let cursor = self.cursors.entry(index).or_insert_with(start);
        let new_tokens = &response.tokens[cursor.indexed_tokens..];
        for (prediction, &token) in cursor.predictions.drain(..).zip(new_tokens) {
            hit_rates[prediction.order].record(prediction.token == token);
            if prediction.token != token {
                break;
            }
        }
        cursor.context = self.table.insert(cursor.context, new_tokens);
        cursor.indexed_tokens = response.tokens.len();
    }

    /// Predicts up to `count` tokens of a response that has caught up, each on the assumption that the others are right.
    fn predict(&mut self, index: usize, count: usize) -> &[Prediction] {
        let Some(Cursor { context, predictions, .. }) = self.cursors.get_mut(&index) else { return &[] };
        let mut context = *context;
        while predictions.len() < count
            && let Some(prediction) = self.table.predict(context)
        {
            predictions.push(prediction);
            context = context.followed_by(prediction.token);
        }
        predictions
    }
}

/// A token that could be drafted.
struct Candidate {
    response: ResponseId,
    token: u32,
    /// The chance that it is accepted, which requires the response's earlier draft tokens to be accepted too.
    probability: f64,
}

pub struct Drafter {
    cost: StepCost,
    pub history: ResponseHistory,
    requests: HashMap<RequestId, RequestIndex>,
    hit_rates: [HitRate; ORDERS.len()],
}

impl Drafter {
    pub fn new(cost: StepCost, history: ResponseHistory) -> Self {
        Self { cost, history, requests: HashMap::new(), hit_rates: Default::default() }
    }

    /// Returns the drafts that are expected to speed up the next decode step.
    pub fn draft(&mut self, running: &BTreeMap<ResponseId, Generation>, end_tokens: &[u32]) -> Drafts {
        if running.len() >= self.cost.max_rows {
            return Drafts::new();
        }
        self.requests.retain(|&request, _| running.range((request, 0)..(request + 1, 0)).next().is_some());
        let mut candidates = Vec::new();
        for (&id @ (request, index), response) in running {
            let ngrams = self.requests.entry(request).or_insert_with(|| RequestIndex::new(response, &self.history));
            ngrams.catch_up(index, response, &mut self.hit_rates);
            let mut probability = 1.0;
            for &Prediction { token, order } in ngrams.predict(index, response.draft_room().min(MAX_DRAFT_TOKENS)) {
                // Nothing follows an end token, so a row for it would be wasted.
                if end_tokens.contains(&token) {
                    break;
                }
                probability *= self.hit_rates[order].probability();
                candidates.push(Candidate { response: id, token, probability });
            }
        }

        // The sort is stable, so each response's tokens stay in order.
        candidates.sort_by(|a, b| b.probability.total_cmp(&a.probability));
        let count = self.cost.best_draft_count(running.len(), candidates.iter().map(|candidate| candidate.probability));
        let mut drafts = Drafts::new();
        for candidate in &candidates[..count] {
            drafts.entry(candidate.response).or_default().push(candidate.token);
        }
        drafts
    }

    /// Keeps a response that has ended, for the rest of its group and for later requests with its prompt.
    pub fn finish(&mut self, (request, index): ResponseId, response: &Generation) {
        if let Some(ngrams) = self.requests.get_mut(&request) {
            ngrams.catch_up(index, response, &mut self.hit_rates);
        }
        self.history.push(response.prompt_hash, &response.tokens);
    }
}

/// Returns whether each row of a decode step is accepted. `drafts` has the input of each row that is a draft, and
/// `sampled` has each row's output.
pub fn accepted_rows(drafts: &[Option<u32>], sampled: impl Iterator<Item = u32>) -> Vec<bool> {
    let mut accepted = Vec::with_capacity(drafts.len());
    let mut next_token = None;
    for (&draft, token) in drafts.iter().zip(sampled) {
        let is_accepted = draft.is_none() || draft == next_token;
        accepted.push(is_accepted);
        next_token = is_accepted.then_some(token);
    }
    accepted
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_draft_token_rejects_those_after_it() {
        let drafts = [None, Some(5), Some(6), Some(7), None, Some(9)];
        let sampled = [5, 0, 7, 8, 9, 1];
        assert_eq!(accepted_rows(&drafts, sampled.into_iter()), [true, true, false, false, true, true]);
    }

    #[test]
    fn a_fuller_batch_needs_likelier_drafts() {
        let cost = StepCost::new(false, false, 128);
        let count =
            |responses: usize, probability: f64| cost.best_draft_count(responses, [probability; 20].into_iter());
        assert_eq!(count(1, 0.1), 0);
        assert_eq!(count(1, 0.4), 7);
        assert_eq!(count(6, 0.4), 0);
        assert_eq!(count(6, 0.9), 2);
    }
}
