//! Splits the episodes of an agent that scores roles, so that each role is trained on its own turns and its own score.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, Result};
use rlhf_data::{Conversation, Episode, Tokenizer, TurnSpan};

/// Returns an episode for each role of each episode, with those of one row and role next to each other. If no episode
/// has scores for roles, the `user` of a request is only a label, and nothing is split.
pub fn split_by_role(mut episodes: Vec<Episode>, tokenizer: &Tokenizer) -> Result<Vec<Episode>> {
    let scores_roles =
        |episode: &Episode| episode.conversation.as_deref().and_then(Conversation::role_scores).is_some();
    if !episodes.iter().any(scores_roles) {
        episodes.iter_mut().for_each(forget_roles);
        return Ok(episodes);
    }
    let mut split = Vec::new();
    for same_row in episodes.chunk_by(|a, b| a.example.index == b.example.index) {
        let turns = same_row.iter().flat_map(Episode::sequences).flat_map(|sequence| &sequence.turns);
        for role in BTreeSet::from_iter(turns.map(|turn| &turn.role)) {
            for episode in same_row {
                split.extend(episode_of_role(episode, role, tokenizer)?);
            }
        }
        // An episode that failed before its first reply has no role, but it must still be counted.
        split.extend(same_row.iter().filter(|episode| episode.turns.is_empty()).cloned());
    }
    Ok(split)
}

fn forget_roles(episode: &mut Episode) {
    episode.earlier_sequences.iter_mut().for_each(forget_roles);
    for turn in &mut episode.turns {
        turn.role = None;
    }
}

/// Returns `None` if the role never spoke in this episode.
fn episode_of_role(episode: &Episode, role: &Option<String>, tokenizer: &Tokenizer) -> Result<Option<Episode>> {
    let mut sequences = Vec::new();
    for sequence in episode.sequences() {
        sequences.extend(sequence_of_role(sequence, role, tokenizer)?);
    }
    let Some(last) = sequences.pop() else { return Ok(None) };
    let mut conversation =
        episode.conversation.as_deref().context("an episode with turns has no conversation")?.clone();
    let own_score = conversation.role_scores().zip(role.as_ref()).and_then(|(scores, role)| scores.get(role).cloned());
    if let Some((score, own_score)) = conversation.score.as_mut().zip(own_score) {
        score["score"] = own_score;
    }
    let mut episode = Episode { earlier_sequences: sequences, conversation: Some(Arc::new(conversation)), ..last };
    episode.group_by_role();
    Ok(Some(episode))
}

/// Masks the turns of the other roles, and cuts the sequence after this role's last turn.
fn sequence_of_role(sequence: &Episode, role: &Option<String>, tokenizer: &Tokenizer) -> Result<Option<Episode>> {
    let turns: Vec<TurnSpan> = sequence.turns.iter().filter(|turn| turn.role == *role).cloned().collect();
    let Some(length) = turns.last().map(|turn| turn.end) else { return Ok(None) };
    let mut mask = vec![false; length];
    for turn in &turns {
        mask[turn.tokens()].fill(true);
    }
    let mut sampling = sequence.sampling.clone();
    if let Some(record) = &mut sampling {
        record.truncate(length);
    }
    let cut = Episode::new(&sequence.example, sequence.tokens[..length].into(), sequence.truncated, tokenizer)?;
    Ok(Some(Episode { mask, sampling, turns, ..cut }))
}
