//! Scores a prompt's own tokens, as `/completions` does with `echo`.

use anyhow::Result;
use rlhf_dist::Group;
use rlhf_kernels::TopRequest;

use crate::engine::request::Alternatives;
use crate::model::Model;
use crate::pass::pack::{Pack, Sequence};
use crate::pass::packed::Packed;

/// Of logits at a time.
const ROWS: usize = 64;

/// For each token after the first, its log-probability and the likeliest tokens in its place.
pub type PromptLogProbs = Vec<(f32, Alternatives)>;

impl Model {
    /// With so many `alternatives` for each.
    pub fn prompt_log_probs(&self, tokens: &[u32], alternatives: usize) -> Result<PromptLogProbs> {
        let (prompt, response) = tokens.split_at(1);
        let mut found = Vec::new();
        if response.is_empty() {
            return Ok(found);
        }
        let pack = Pack::new(&[Sequence { prompt, response }], false)?;
        let features = Packed::new(self, &pack, Group::default())?.infer()?;
        for targets in response.chunks(ROWS) {
            let logits = self.apply_head(&features.narrow(0, found.len(), targets.len())?)?;
            let request = |row| TopRequest { row, temperature: 1.0, count: alternatives.max(1) };
            let top = self.kernels().top_tokens(&logits, &Vec::from_iter((0..targets.len()).map(request)))?;
            let stats = self.kernels().token_stats(&logits, targets, 1.0)?;
            for ((stats, &target), mut top) in stats.iter().zip(targets).zip(top) {
                // Clients tell that a token is the likeliest by the two numbers being equal.
                let listed = top.iter().find(|(token, _)| *token == target).map(|(_, log_prob)| *log_prob);
                top.truncate(alternatives);
                found.push((listed.unwrap_or(stats.log_prob), top));
            }
        }
        Ok(found)
    }
}
