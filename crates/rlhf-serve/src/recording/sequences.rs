//! Turns a finished episode's recording into its training sequences, with their turns' roles and scores.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use rlhf_data::{Conversation, TurnSpan};
use rlhf_model::SampledToken;

use super::turn::Turn;
use super::{Recording, RecordingState};
use crate::generator::FinishReason;
use crate::request::PromptInput;

/// One training sequence of an episode.
pub struct RecordedSequence {
    pub prompt: Vec<u32>,
    /// The tokens after the prompt. A token that is trained on in this sequence comes with its log-probability and the
    /// other statistics from sampling.
    pub tokens: Vec<(u32, Option<SampledToken>)>,
    /// The turns that are trained on in this sequence.
    pub turns: Vec<TurnSpan>,
    pub truncated: bool,
}

impl Recording {
    /// Returns the role of each reply that the client has received.
    pub fn roles(&self) -> Vec<Option<String>> {
        let state = self.state();
        state.turns.iter().filter(|turn| turn.delivered_reply().is_some()).map(|turn| turn.role.clone()).collect()
    }

    /// Gives each reply its own score, in the order of the requests. `scores` may have entries for the untrained replies
    /// too, which are skipped.
    pub fn set_turn_scores(&self, mut scores: Vec<Option<f32>>) -> Result<()> {
        let RecordingState { turns, untrained_requests, .. } = &mut *self.state();
        let count_replies = |turns: &[Turn]| turns.iter().filter_map(Turn::delivered_reply).count();
        let reply_count = count_replies(turns);
        if scores.len() == reply_count + untrained_requests.len() {
            for request in untrained_requests {
                scores.remove(count_replies(&turns[..request.earlier_turns]));
            }
        }
        ensure!(
            scores.len() == reply_count,
            "`turn_scores` has {} entries for {reply_count} replies; give one for each reply, or null for none",
            scores.len()
        );
        for (turn, score) in turns.iter_mut().filter(|turn| turn.delivered_reply().is_some()).zip(scores) {
            turn.score = score;
        }
        Ok(())
    }

    /// Returns the episode's training sequences, and fills in the messages and counts of `conversation`.
    ///
    /// The sequences are sorted by their prompts, because concurrent requests arrive in any order. But if rewards will
    /// score the episode's text, the most recent sequence stays last, since it is the one that they read.
    pub fn finish(&self, conversation: &mut Conversation) -> Vec<RecordedSequence> {
        let RecordingState { turns, limit_reached, .. } = &*self.state();
        let mut leaves = leaves(turns);
        // `is_score_whole` means that the agent's own score replaces the rewards, so they read no text.
        let sorted_count = if conversation.is_score_whole { leaves.len() } else { leaves.len().saturating_sub(1) };
        leaves[..sorted_count].sort_by_key(|&leaf| {
            let turn = &turns[leaf];
            (turn.prompt.len(), &turn.prompt, turn.sample_index)
        });
        if let Some(&last) = leaves.last()
            && let PromptInput::Chat { messages, .. } = &turns[last].input
        {
            conversation.messages = messages.clone();
            conversation.messages.extend(turns[last].reply.iter().map(|reply| reply.message.clone()));
        }

        // A turn that several sequences share is trained on only in the first of them.
        let mut is_trained = vec![false; turns.len()];
        let mut sequences = Vec::new();
        for leaf in leaves {
            let last_turn = &turns[leaf];
            let prompt_length = last_turn.root_prompt_length;
            let mut tokens: Vec<_> = last_turn.tokens().skip(prompt_length).map(|token| (token, None)).collect();
            let mut spans = Vec::new();
            for index in std::iter::successors(Some(leaf), |&index| turns[index].parent) {
                let Some(reply) = &turns[index].reply else { continue };
                if is_trained[index] {
                    continue;
                }
                is_trained[index] = true;
                let reply_start = turns[index].prompt.len() - prompt_length;
                for ((_, record), sampled) in tokens[reply_start..].iter_mut().zip(&reply.tokens) {
                    *record = Some(*sampled);
                }
                let Turn { role, grammar, score, .. } = &turns[index];
                let end = reply_start + reply.tokens.len();
                spans.push(TurnSpan {
                    start: reply_start,
                    end,
                    role: role.clone(),
                    score: *score,
                    grammar: grammar.clone(),
                });
                conversation.turns += 1;
                conversation.calls += reply.parsed.calls.len();
                conversation.malformed_calls += reply.parsed.calls.iter().filter(|call| call.is_err()).count();
            }
            let is_reply_cut = last_turn.reply.as_ref().is_some_and(|reply| reply.finish == FinishReason::Length);
            sequences.push(RecordedSequence {
                prompt: last_turn.prompt[..prompt_length].into(),
                tokens,
                turns: spans.into_iter().rev().collect(),
                truncated: limit_reached.is_some() || is_reply_cut,
            });
        }
        sequences
    }
}

/// Returns the indices of the delivered turns that no delivered turn continues.
fn leaves(turns: &[Turn]) -> Vec<usize> {
    let delivered = || (0..turns.len()).filter(|&index| turns[index].delivered_reply().is_some());
    let parents: HashSet<usize> = delivered().filter_map(|index| turns[index].parent).collect();
    delivered().filter(|index| !parents.contains(index)).collect()
}
