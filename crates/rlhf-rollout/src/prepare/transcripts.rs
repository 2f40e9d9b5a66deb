//! Demonstrations and pairs as examples. A prompt is all before the first token that is trained on, and its response
//! the rest.

use anyhow::{Result, ensure};
use rlhf_data::{Encoded, Example, Row, StoredResponse, Transcript};
use rlhf_settings::{Objective, Truncation};

use super::{Changes, Dropped, Prepared, Preparer};

impl Preparer {
    pub(super) fn prepare_transcripts(&self, index: usize, mut row: Row) -> Result<Prepared> {
        let data = &self.data;
        let most = self.max_length.unwrap_or(usize::MAX).min(self.context);
        let mut sides = Vec::new();
        let mut drops_reasoning = false;
        for transcript in &row.transcripts {
            let encoded = self.tokenizer.encode_transcript(transcript, row.template_inputs(), most)?;
            drops_reasoning |= encoded.drops_reasoning;
            self.check_ids("row", &encoded.ids)?;
            let is_blank = matches!(transcript, Transcript::Text { completion, .. } if completion.trim().is_empty());
            match self.split(encoded).filter(|_| !is_blank || row.transcripts.len() > 1) {
                Some(side) => sides.push(side),
                None => {
                    return self.unusable(Dropped::NothingToTrain, "it has no assistant's turn or text to train on");
                }
            }
        }

        // Both sides of a pair are cut by the same limits.
        let prompt = sides.iter().map(|(prompt, _)| prompt.len()).max().unwrap_or(0);
        let response = sides.iter().map(|(_, response)| response.tokens.len()).max().unwrap_or(0);
        let [prompt_limit, response_limit] = self.limits([prompt, response], most);
        let changes = Changes {
            cut_prompt: prompt > prompt_limit,
            cut_response: response > response_limit,
            drops_reasoning,
            ..Changes::default()
        };
        if changes.cut_prompt || changes.cut_response {
            if data.filter_overlong_prompts {
                return Ok(Err(Dropped::Overlong));
            }
            ensure!(
                data.truncation != Truncation::Error,
                "it is too long, with at least {prompt} tokens of prompt and {response} after it; \
                 data.max_prompt_length is {}, data.max_response_length {}, and the model's context or \
                 model.max_length {most}. Raise those, drop such rows with data.filter_overlong_prompts=true, \
                 or cut them with data.truncation=left or right",
                data.max_prompt_length,
                data.max_response_length
            );
        }
        for (prompt, response) in &mut sides {
            self.cut_prompt(prompt, prompt_limit);
            response.truncated = response.tokens.len() > response_limit;
            response.tokens.truncate(response_limit);
            response.mask.truncate(response_limit);
        }
        if let [(a, chosen), (b, rejected)] = &sides[..]
            && a.iter().chain(&chosen.tokens).eq(b.iter().chain(&rejected.tokens))
        {
            let when = if changes.cut_response { ", once they are cut" } else { "" };
            return self.unusable(Dropped::EqualSides, &format!("`chosen` and `rejected` are the same{when}"));
        }
        row.transcripts.clear();
        let example =
            |(prompt, stored)| Example { index, row: row.clone(), prompt, stored: Some(stored), earlier: Vec::new() };
        Ok(Ok((sides.into_iter().map(example).collect(), changes)))
    }

    /// `None` if nothing is trained on. A reward model reads to the end, whoever spoke.
    fn split(&self, Encoded { mut ids, mut mask, .. }: Encoded) -> Option<(Vec<u32>, StoredResponse)> {
        if self.objective == Objective::Reward && mask.len() > 1 {
            *mask.last_mut()? = true;
        }
        let first = mask.iter().position(|&it| it)?;
        let last = mask.iter().rposition(|&it| it)?;
        let tokens = ids[first..=last].into();
        let mask = mask[first..=last].into();
        ids.truncate(first);
        Some((ids, StoredResponse { tokens, mask, ..StoredResponse::default() }))
    }

    /// Where the two together are too long, `data.truncation=left` spares the response, and the others the prompt.
    fn limits(&self, [prompt, response]: [usize; 2], most: usize) -> [usize; 2] {
        let most = most.max(2);
        let [prompt, response] = [prompt.min(self.data.max_prompt_length), response.min(self.data.max_response_length)];
        let room =
            if self.data.truncation == Truncation::Left { most.saturating_sub(response).max(1) } else { most - 1 };
        [prompt.min(room), response.min(most - prompt.min(room))]
    }
}
