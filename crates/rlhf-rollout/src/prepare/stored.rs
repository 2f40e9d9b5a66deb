//! Tokenizes the response of a stored trajectory.

use anyhow::{Context, Result, bail, ensure};
use rlhf_data::{Row, StoredResponse, TurnSpan};

use super::Preprocessor;

impl Preprocessor {
    /// Moves the response out of a row. Also returns whether it had to be truncated to `data.max_response_length`.
    pub(super) fn take_stored_response(&self, row: &mut Row) -> Result<(StoredResponse, bool)> {
        let end_tokens = self.tokenizer.end_tokens();
        let limit = self.data.max_response_length;
        let mut mask = row.response_mask.take();
        let mut log_probs = row.rollout_log_probs.take();
        let mask_length = mask.as_ref().map(Vec::len);
        let log_probs_length = log_probs.as_ref().map(Vec::len);

        let mut tokens = match (row.response_ids.take(), row.response.take()) {
            (Some(ids), _) => ids,
            (None, Some(text)) => {
                // Enough is tokenized to compare its length with that of the per-token columns.
                let column_length = mask_length.max(log_probs_length).unwrap_or(0);
                let mut ids = self.tokenizer.encode_start(&text, limit.max(column_length))?;
                // Text that was saved with its end token does not get a second one.
                if !ids.last().is_some_and(|last| end_tokens.contains(last)) {
                    ids.push(self.response_end_token()?);
                }
                ids
            }
            (None, None) => bail!(
                "`response` is null or missing, though other rows have one; all rows need one, or none, unless \
                 data.ignore_responses=true"
            ),
        };
        self.check_token_ids("response", &tokens)?;
        check_column_length("response_mask", mask_length, tokens.len())?;
        check_column_length("rollout_log_probs", log_probs_length, tokens.len())?;
        if tokens.is_empty() {
            // An empty response means that the model stopped immediately.
            tokens = vec![self.response_end_token()?];
            mask = None;
            log_probs = None;
        }

        let is_overlong = tokens.len() > limit;
        let stopped_at_limit = tokens.len() == limit && !end_tokens.contains(&tokens[limit - 1]);
        let mut mask = mask.unwrap_or_else(|| vec![true; tokens.len()]);
        let mut turns = std::mem::take(&mut row.turns);
        self.check_turns(&turns, &tokens).context("in `policy_turns`")?;
        turns.retain(|turn| turn.start < limit);
        for turn in &mut turns {
            turn.end = turn.end.min(limit);
        }
        tokens.truncate(limit);
        mask.truncate(limit);
        if let Some(log_probs) = &mut log_probs {
            log_probs.truncate(limit);
        }
        let truncated = is_overlong || stopped_at_limit;
        Ok((StoredResponse { tokens, mask, rollout_log_probs: log_probs, truncated, turns }, is_overlong))
    }

    /// Checks that the turns lie in order within the response, and that each obeys its grammar.
    fn check_turns(&self, turns: &[TurnSpan], tokens: &[u32]) -> Result<()> {
        let mut previous_end = 0;
        for turn in turns {
            let TurnSpan { start, end, .. } = *turn;
            ensure!(
                previous_end <= start && start < end && end <= tokens.len(),
                "the turn from {start} to {end} is empty, out of order, or beyond the response's {} tokens",
                tokens.len()
            );
            if let Some(grammar) = &turn.grammar {
                self.tokenizer.grammar_masks(grammar, &tokens[turn.tokens()])?;
            }
            previous_end = end;
        }
        Ok(())
    }

    fn response_end_token(&self) -> Result<u32> {
        self.tokenizer.response_end().context("the model has no end token to put after a response; give `response_ids`")
    }
}

/// Checks that a per-token column, if the row has it, has one value for each token.
fn check_column_length(name: &str, length: Option<usize>, token_count: usize) -> Result<()> {
    if let Some(length) = length {
        ensure!(
            length == token_count,
            "`{name}` has {length} values for {token_count} response tokens; it needs one for each, the end token too"
        );
    }
    Ok(())
}
