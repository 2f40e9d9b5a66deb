//! The log-probabilities of a prompt's own tokens, which `/completions` returns with `echo`.

use anyhow::Result;
use rlhf_dist::ProcessGroup;
use rlhf_kernels::TopRequest;

use crate::engine::request::Alternatives;
use crate::model::Model;
use crate::pass::pack::{PackedBatch, Sequence};
use crate::pass::packed::PackedForward;

/// Logits are computed for this many positions at a time.
const CHUNK_ROWS: usize = 64;

/// For each token after the first, its log-probability and the most likely tokens at its position.
pub type PromptLogProbs = Vec<(f32, Alternatives)>;

impl Model {
    /// Scores `tokens`, and lists the `alternatives` most likely tokens at each position.
    pub fn prompt_log_probs(&self, tokens: &[u32], alternatives: usize) -> Result<PromptLogProbs> {
        let (prompt, response) = tokens.split_at(1);
        let mut results = Vec::new();
        if response.is_empty() {
            return Ok(results);
        }
        let pack = PackedBatch::new(&[Sequence { prompt, response }], false)?;
        let features = PackedForward::new(self, &pack, ProcessGroup::default())?.infer()?;
        for targets in response.chunks(CHUNK_ROWS) {
            let logits = self.apply_head(&features.narrow(0, results.len(), targets.len())?)?;
            let request = |row| TopRequest { row, temperature: 1.0, count: alternatives.max(1) };
            let top = self.kernels().top_tokens(&logits, &Vec::from_iter((0..targets.len()).map(request)))?;
            let stats = self.kernels().token_stats(&logits, targets, 1.0)?;
            for ((stats, &target), mut top) in stats.iter().zip(targets).zip(top) {
                // Clients test whether a token is the most likely by comparing the two log-probabilities for equality,
                // so both must come from the same kernel.
                let log_prob = match top.iter().find(|(token, _)| *token == target) {
                    Some(&(_, listed)) => listed,
                    None => stats.log_prob,
                };
                top.truncate(alternatives);
                results.push((log_prob, top));
            }
        }
        Ok(results)
    }
}
