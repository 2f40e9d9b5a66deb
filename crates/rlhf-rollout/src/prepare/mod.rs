//! Turns a row into token ids, within the length limits.

mod transcripts;

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use rlhf_data::{Example, Prompt, Row, StoredResponse, Tokenizer};
use rlhf_settings::{Data, Objective, Truncation};

use crate::task::Task;

/// What had to be done to a row.
#[derive(Default)]
pub struct Changes {
    pub cut_prompt: bool,
    pub cut_response: bool,
    /// It is from a rollout dump, and its prompt's special tokens could not be put back.
    pub lacks_special_tokens: bool,
    /// The chat template left out the reasoning of its earlier turns.
    pub drops_reasoning: bool,
}

/// Why a row is left out.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Dropped {
    Overlong,
    NothingToTrain,
    EqualSides,
    LowReward,
    Undesirable,
}

/// An example for a row, or two for a pair.
pub type Prepared = Result<(Vec<Example>, Changes), Dropped>;

#[derive(Clone)]
pub struct Preparer {
    pub data: Data,
    pub tokenizer: Arc<Tokenizer>,
    /// The shortest context of the models that will read the rows.
    pub context: usize,
    pub vocabulary: usize,
    pub objective: Objective,
    /// `model.max_length`
    pub max_length: Option<usize>,
    pub task: Option<Arc<Task>>,
    /// Whether a reward function reads the rows' other columns.
    pub keeps_columns: bool,
    /// Whether the user asked for several responses to a prompt, and so for sampling.
    pub samples_responses: bool,
}

impl Preparer {
    /// The longest prompt that leaves room for a response of this length.
    pub fn prompt_limit(&self, response_length: usize) -> Result<usize> {
        ensure!(
            response_length < self.context,
            "a response of {response_length} tokens leaves no room for a prompt in the model's context of {}; \
             lower data.max_response_length",
            self.context
        );
        Ok(self.data.max_prompt_length.min(self.context - response_length))
    }

    pub fn prepare(&self, index: usize, mut row: Row, offline: bool) -> Result<Prepared> {
        let data = &self.data;
        let context = self.context;
        if let Some(least) = data.min_reward
            && row.reward.context("data.min_reward is set, and it has no `reward`; leave that out")? < least
        {
            return Ok(Err(Dropped::LowReward));
        }
        if row.is_undesirable {
            return Ok(Err(Dropped::Undesirable));
        }
        if !row.transcripts.is_empty() {
            return self.prepare_transcripts(index, row);
        }
        let Prompt { ids: mut prompt, is_shortened, lacks_special_tokens } =
            self.tokenizer.encode_prompt(&row, data.max_prompt_length.min(context))?;
        row.prompt_ids = None;
        ensure!(!prompt.is_empty(), "the prompt is empty");
        self.check_ids("prompt", &prompt)?;
        let (stored, cut_response) =
            if offline { self.stored(&mut row).map(|(r, cut)| (Some(r), cut))? } else { (None, false) };

        if cut_response && data.filter_overlong_prompts {
            return Ok(Err(Dropped::Overlong));
        }
        ensure!(
            !cut_response || data.truncation != Truncation::Error,
            "the response has more than data.max_response_length={} tokens; raise it, drop such rows with \
             data.filter_overlong_prompts=true, or cut them with data.truncation=right",
            data.max_response_length
        );
        if self.objective != Objective::Ppo && stored.as_ref().is_some_and(|stored| !stored.mask.contains(&true)) {
            return self.unusable(Dropped::NothingToTrain, "its `response_mask` leaves no token to train on");
        }

        let response_length = stored.as_ref().map_or(data.max_response_length, |response| response.tokens.len());
        let length = prompt.len();
        let limit = self.prompt_limit(response_length)?;
        if length > limit {
            let count = if is_shortened { format!("more than {length}") } else { length.to_string() };
            match data.truncation {
                _ if data.filter_overlong_prompts => return Ok(Err(Dropped::Overlong)),
                Truncation::Error if limit < data.max_prompt_length => bail!(
                    "the prompt has {count} tokens, and the model's context of {context} has room for {limit} beside \
                     the response; lower data.max_response_length, or set data.filter_overlong_prompts=true or \
                     data.truncation"
                ),
                Truncation::Error => bail!(
                    "the prompt has {count} tokens, and data.max_prompt_length is {limit}; raise it, or set \
                     data.filter_overlong_prompts=true or data.truncation=left, right or middle"
                ),
                _ => self.cut_prompt(&mut prompt, limit),
            }
        }
        if !offline {
            row.reward = None;
        }
        let changes =
            Changes { cut_prompt: length > limit, cut_response, lacks_special_tokens, drops_reasoning: false };
        let mut earlier = Vec::new();
        for sequence in std::mem::take(&mut row.earlier).into_iter().filter(|_| offline) {
            match self.prepare(index, Row { reward: row.reward, ..sequence }, true).context("in `earlier_sequences`")? {
                Ok((examples, _)) => earlier.extend(examples.into_iter().map(Arc::new)),
                dropped => return Ok(dropped),
            }
        }
        Ok(Ok((vec![Example { index, row, prompt, stored, earlier }], changes)))
    }

    fn cut_prompt(&self, prompt: &mut Vec<u32>, limit: usize) {
        let length = prompt.len();
        let limit = limit.min(prompt.len());
        prompt.drain(match self.data.truncation {
            Truncation::Left => 0..length - limit,
            Truncation::Middle => limit / 2..length - (limit - limit / 2),
            Truncation::Right | Truncation::Error => limit..length,
        });
    }

    fn unusable(&self, why: Dropped, message: &str) -> Result<Prepared> {
        ensure!(self.data.filter_unusable_rows, "{message}; remove it, or set data.filter_unusable_rows=true");
        Ok(Err(why))
    }

    /// A row's stored response, and whether it had to be cut.
    fn stored(&self, row: &mut Row) -> Result<(StoredResponse, bool)> {
        let ends = self.tokenizer.end_tokens();
        let limit = self.data.max_response_length;
        let end = || {
            self.tokenizer
                .response_end()
                .context("the model has no end token to put after a response; give `response_ids`")
        };
        let mut mask = row.response_mask.take();
        let mut log_probs = row.rollout_log_probs.take();
        let mut tokens = match (row.response_ids.take(), row.response.take()) {
            (Some(ids), _) => ids,
            (None, Some(text)) => {
                let given = mask.as_ref().map(Vec::len).max(log_probs.as_ref().map(Vec::len));
                let mut ids = self.tokenizer.encode_start(&text, limit.max(given.unwrap_or(0)))?;
                // Text that was saved with its end token does not get a second.
                if !ids.last().is_some_and(|last| ends.contains(last)) {
                    ids.push(end()?);
                }
                ids
            }
            (None, None) => {
                bail!(
                    "`response` is null or missing, though other rows have one; all rows need one, or none, unless \
                     data.ignore_responses=true"
                )
            }
        };
        self.check_ids("response", &tokens)?;
        for (name, length) in
            [("response_mask", mask.as_ref().map(Vec::len)), ("rollout_log_probs", log_probs.as_ref().map(Vec::len))]
        {
            let length = length.unwrap_or(tokens.len());
            let expected = tokens.len();
            ensure!(
                length == expected,
                "`{name}` has {length} values for {expected} response tokens; it needs one for each, the end token too"
            );
        }
        if tokens.is_empty() {
            // The model stopped at once.
            (tokens, mask, log_probs) = (vec![end()?], None, None);
        }

        let cut = tokens.len() > limit;
        let mut mask = mask.unwrap_or_else(|| vec![true; tokens.len()]);
        let truncated = cut || (tokens.len() == limit && !ends.contains(&tokens[limit - 1]));
        tokens.truncate(limit);
        mask.truncate(limit);
        log_probs.iter_mut().for_each(|log_probs| log_probs.truncate(limit));
        Ok((StoredResponse { tokens, mask, rollout_log_probs: log_probs, truncated }, cut))
    }

    fn check_ids(&self, part: &str, ids: &[u32]) -> Result<()> {
        let vocabulary = self.vocabulary;
        match ids.iter().find(|&&id| id as usize >= vocabulary) {
            Some(id) => bail!(
                "the {part} holds the id {id}, outside the model's vocabulary of {vocabulary}; use the model's own \
                 tokenizer"
            ),
            None => Ok(()),
        }
    }
}
