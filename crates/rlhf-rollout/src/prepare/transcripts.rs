//! Turns demonstrations and preference pairs into examples. The prompt is everything before the first token that is
//! trained on, and the response runs from there to the last such token.

use anyhow::{Result, ensure};
use rlhf_data::{EncodedTranscript, Example, Row, StoredResponse, Transcript};
use rlhf_settings::{Objective, Truncation};

use super::{DropReason, PreparedRow, Preprocessor, RowChanges};

/// A demonstration, or one side of a pair.
struct SplitTranscript {
    prompt: Vec<u32>,
    response: StoredResponse,
}

impl SplitTranscript {
    fn tokens(&self) -> impl Iterator<Item = &u32> {
        self.prompt.iter().chain(&self.response.tokens)
    }
}

impl Preprocessor {
    pub(super) fn prepare_transcripts(&self, index: usize, mut row: Row) -> Result<PreparedRow> {
        let data = &self.data;
        let max_length = self.max_length.unwrap_or(usize::MAX).min(self.context);
        let is_pair = row.transcripts.len() > 1;
        let mut sides = Vec::new();
        let mut drops_reasoning = false;
        for transcript in &row.transcripts {
            let encoded = self.tokenizer.encode_transcript(transcript, row.template_inputs(), max_length)?;
            drops_reasoning |= encoded.drops_reasoning;
            self.check_token_ids("row", &encoded.ids)?;
            // A blank completion is valid as one side of a pair, but not as a demonstration.
            let is_blank = matches!(transcript, Transcript::Text { completion, .. } if completion.trim().is_empty());
            match self.split(encoded) {
                Some(side) if is_pair || !is_blank => sides.push(side),
                _ => {
                    return self
                        .drop_unusable(DropReason::NothingToTrain, "it has no assistant's turn or text to train on");
                }
            }
        }

        // Both sides of a pair are truncated to the same limits.
        let prompt_length = sides.iter().map(|side| side.prompt.len()).max().unwrap_or(0);
        let response_length = sides.iter().map(|side| side.response.tokens.len()).max().unwrap_or(0);
        let (prompt_limit, response_limit) = self.length_limits(prompt_length, response_length, max_length);
        let changes = RowChanges {
            is_prompt_truncated: prompt_length > prompt_limit,
            is_response_truncated: response_length > response_limit,
            drops_reasoning,
            ..RowChanges::default()
        };
        if changes.is_prompt_truncated || changes.is_response_truncated {
            if data.filter_overlong_prompts {
                return Ok(PreparedRow::Dropped(DropReason::Overlong));
            }
            ensure!(
                data.truncation != Truncation::Error,
                "it is too long, with at least {prompt_length} tokens of prompt and {response_length} after it; \
                 data.max_prompt_length is {}, data.max_response_length {}, and the model's context or \
                 model.max_length {max_length}. Raise those, drop such rows with data.filter_overlong_prompts=true, \
                 or cut them with data.truncation=left or right",
                data.max_prompt_length,
                data.max_response_length
            );
        }
        for SplitTranscript { prompt, response } in &mut sides {
            self.truncate_prompt(prompt, prompt_limit);
            response.truncated = response.tokens.len() > response_limit;
            response.tokens.truncate(response_limit);
            response.mask.truncate(response_limit);
        }
        if let [chosen, rejected] = &sides[..]
            && chosen.tokens().eq(rejected.tokens())
        {
            let when = if changes.is_response_truncated { ", once they are cut" } else { "" };
            return self.drop_unusable(DropReason::EqualSides, &format!("`chosen` and `rejected` are the same{when}"));
        }

        row.transcripts.clear();
        let mut examples = Vec::with_capacity(sides.len());
        for SplitTranscript { prompt, response } in sides {
            examples.push(Example { index, row: row.clone(), prompt, stored: Some(response), earlier: Vec::new() });
        }
        Ok(PreparedRow::Kept { examples, changes })
    }

    /// Splits a transcript into its prompt and response. Returns `None` if no token is trained on.
    fn split(&self, transcript: EncodedTranscript) -> Option<SplitTranscript> {
        let EncodedTranscript { mut ids, mut mask, .. } = transcript;
        // A reward model reads the transcript to its end, whoever spoke last.
        if self.objective == Objective::Reward && mask.len() > 1 {
            *mask.last_mut()? = true;
        }
        let first = mask.iter().position(|&is_trained| is_trained)?;
        let last = mask.iter().rposition(|&is_trained| is_trained)?;
        let response = StoredResponse {
            tokens: ids[first..=last].into(),
            mask: mask[first..=last].into(),
            ..StoredResponse::default()
        };
        ids.truncate(first);
        Some(SplitTranscript { prompt: ids, response })
    }

    /// Returns the lengths to which the prompt and the response are truncated. If together they exceed `max_length`,
    /// `data.truncation=left` shortens the prompt first, and the other modes shorten the response first.
    fn length_limits(&self, prompt_length: usize, response_length: usize, max_length: usize) -> (usize, usize) {
        // The prompt and the response each keep at least one token.
        let max_length = max_length.max(2);
        let response_length = response_length.min(self.data.max_response_length);
        let prompt_room = match self.data.truncation {
            Truncation::Left => max_length.saturating_sub(response_length).max(1),
            _ => max_length - 1,
        };
        let prompt_limit = prompt_length.min(self.data.max_prompt_length).min(prompt_room);
        (prompt_limit, response_length.min(max_length - prompt_limit))
    }
}
