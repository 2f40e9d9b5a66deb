//! Finished responses by their prompt, from which later responses to the same prompt are drafted.

use std::collections::HashMap;

use crate::prefix::PrefixHash;

/// The limit on each half of the history, in tokens. Both halves together take at most 32 MB.
const MAX_TOKENS: usize = 4 << 20;
/// The memory that a response takes beside its tokens, in tokens.
const OVERHEAD_TOKENS: usize = 48;
/// A shorter response is not worth drafting from.
const MIN_RESPONSE_TOKENS: usize = 8;
const MAX_RESPONSES_PER_PROMPT: usize = 16;

/// When the newer half is full, it replaces the older one.
#[derive(Default)]
pub struct ResponseHistory {
    older: HashMap<PrefixHash, Vec<Box<[u32]>>>,
    newer: HashMap<PrefixHash, Vec<Box<[u32]>>>,
    newer_tokens: usize,
}

impl ResponseHistory {
    pub fn push(&mut self, prompt: PrefixHash, response: &[u32]) {
        if response.len() < MIN_RESPONSE_TOKENS {
            return;
        }
        if self.newer_tokens > MAX_TOKENS {
            self.older = std::mem::take(&mut self.newer);
            self.newer_tokens = 0;
        }
        let responses = self.newer.entry(prompt).or_default();
        if responses.len() == MAX_RESPONSES_PER_PROMPT {
            self.newer_tokens -= responses.remove(0).len() + OVERHEAD_TOKENS;
        }
        responses.push(response.into());
        self.newer_tokens += response.len() + OVERHEAD_TOKENS;
    }

    /// The responses to a prompt, the oldest first.
    pub fn responses_to(&self, prompt: PrefixHash) -> impl Iterator<Item = &[u32]> {
        let halves = self.older.get(&prompt).into_iter().chain(self.newer.get(&prompt));
        halves.flatten().map(|response| &response[..])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_prompts_are_forgotten() {
        let mut history = ResponseHistory::default();
        let response = vec![1; MAX_TOKENS];
        for prompt in 0..3 {
            history.push(PrefixHash(prompt), &response);
        }
        let kept = [0, 1, 2].map(|prompt| history.responses_to(PrefixHash(prompt)).count());
        assert_eq!(kept, [0, 1, 1]);
    }
}
