//! Rows as token ids, every one checked before any work starts.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use rand::seq::index;
use rayon::prelude::*;
use rlhf_data::{Columns, Row, Tokenizer, read_rows};
use rlhf_model::{Config as ModelConfig, stream};
use rlhf_track::console;

use crate::Draws;
use crate::settings::{Settings, Truncation};

pub struct Example {
    /// Its place in the data set.
    pub index: usize,
    /// What was read, less the columns that became the fields below.
    pub row: Row,
    pub prompt: Vec<u32>,
    /// The same for rows with one `uid`, or else one prompt.
    pub group: usize,
    pub stored: Option<Response>,
}

#[derive(Clone, Debug, Default)]
pub struct Response {
    pub tokens: Vec<u32>,
    /// Whether each token is trained on.
    pub mask: Vec<bool>,
    /// Under the distribution that it was drawn from, if that is known.
    pub rollout_log_probs: Option<Vec<f32>>,
    /// Whether it was cut at the limit.
    pub truncated: bool,
}

impl Example {
    pub fn data_source(&self) -> &str {
        self.row.data_source.as_deref().unwrap_or("unknown")
    }
}

/// What is to be done with a data set's rows.
#[derive(Clone, Copy, PartialEq)]
pub enum Use {
    /// Rows with responses are stored trajectories.
    Training,
    /// Responses are sampled, and any stored ones ignored.
    Prompts,
}

pub struct Loader<'a> {
    pub settings: &'a Settings,
    pub tokenizer: &'a Tokenizer,
    pub model: &'a ModelConfig,
}

impl Loader<'_> {
    pub fn load(&self, files: &[String], most: Option<usize>, purpose: Use) -> Result<Vec<Example>> {
        let data = &self.settings.data;
        let columns = Columns { prompt: data.prompt_key.clone(), data_source: data.reward_fn_key.clone() };
        let mut rows = Vec::new();
        for file in files {
            rows.extend(read_rows(file, &columns)?);
        }
        let offline = purpose == Use::Training && rows.iter().any(Row::has_response);
        let rows = self.subset(rows, most);
        let (count, name) = (rows.len(), files.join(", "));

        // Collected first, so that the error is the first row's and not the fastest thread's.
        let prepare = |row: Row| {
            let origin = row.origin.clone();
            self.prepare(row, offline).with_context(|| origin.to_string())
        };
        let prepared: Vec<Result<_>> = rows.into_par_iter().map(prepare).collect();
        let (mut examples, mut cut_prompts, mut cut_responses) = (Vec::new(), 0, 0);
        for outcome in prepared {
            let Some((example, cuts)) = outcome? else { continue };
            cut_prompts += usize::from(cuts.prompt);
            cut_responses += usize::from(cuts.response);
            examples.push(Example { index: examples.len(), ..example });
        }

        for (affected, what) in [
            (
                count - examples.len(),
                format!("were dropped for overlong prompts (data.max_prompt_length={})", data.max_prompt_length),
            ),
            (cut_prompts, format!("had their prompts cut (data.max_prompt_length={})", data.max_prompt_length)),
            (cut_responses, format!("had their responses cut (data.max_response_length={})", data.max_response_length)),
        ] {
            if affected > 0 {
                console::warn(format!("{name}: {affected} of {count} rows {what}"));
            }
        }
        ensure!(!examples.is_empty() || files.is_empty(), "{name}: no rows are left; raise data.max_prompt_length");
        number_groups(&mut examples);
        Ok(examples)
    }

    fn subset(&self, mut rows: Vec<Row>, most: Option<usize>) -> Vec<Row> {
        match most.filter(|&most| most < rows.len()) {
            Some(most) if self.settings.data.shuffle => {
                let mut rng = stream(Draws::Subset.key(self.settings.seed, 0, 0, 0));
                let mut chosen = index::sample(&mut rng, rows.len(), most).into_vec();
                chosen.sort_unstable();
                chosen.into_iter().map(|index| std::mem::take(&mut rows[index])).collect()
            }
            most => rows.into_iter().take(most.unwrap_or(usize::MAX)).collect(),
        }
    }

    /// `None` for a row that is dropped.
    fn prepare(&self, mut row: Row, offline: bool) -> Result<Option<(Example, Cuts)>> {
        let data = &self.settings.data;
        let mut prompt = row.prompt_ids.take().map_or_else(|| self.tokenizer.encode_prompt(&row.prompt), Ok)?;
        ensure!(!prompt.is_empty(), "the prompt is empty");
        self.check_ids("prompt", &prompt)?;
        let (stored, cut_response) =
            if offline { self.stored(&mut row).map(|(r, cut)| (Some(r), cut))? } else { (None, false) };

        let response_length = stored.as_ref().map_or(data.max_response_length, |response| response.tokens.len());
        let context = self.model.context;
        ensure!(
            response_length < context,
            "a response of {response_length} tokens leaves no room for a prompt in the model's context of {context}; \
             lower data.max_response_length"
        );
        let (length, limit) = (prompt.len(), data.max_prompt_length.min(context - response_length));
        if length > limit {
            let cut = match data.truncation {
                _ if data.filter_overlong_prompts => return Ok(None),
                Truncation::Left => 0..length - limit,
                Truncation::Right => limit..length,
                Truncation::Middle => limit / 2..length - (limit - limit / 2),
                Truncation::Error if limit < data.max_prompt_length => bail!(
                    "the prompt has {length} tokens, and the model's context of {context} has room for {limit} beside \
                     the response; lower data.max_response_length, or set data.filter_overlong_prompts=true or data.truncation"
                ),
                Truncation::Error => bail!(
                    "the prompt has {length} tokens, and data.max_prompt_length is {limit}; raise it, or set \
                     data.filter_overlong_prompts=true or data.truncation=left, right or middle"
                ),
            };
            prompt.drain(cut);
        }
        if !offline {
            row.reward = None;
        }
        let cuts = Cuts { prompt: length > limit, response: cut_response };
        Ok(Some((Example { index: 0, row, prompt, group: 0, stored }, cuts)))
    }

    /// A row's stored response, and whether it had to be cut.
    fn stored(&self, row: &mut Row) -> Result<(Response, bool)> {
        let ends = self.tokenizer.end_tokens();
        let end =
            || ends.first().copied().context("the model has no end token to put after a response; give `response_ids`");
        let (mut mask, mut log_probs) = (row.response_mask.take(), row.rollout_log_probs.take());
        let mut tokens = match (row.response_ids.take(), row.response.take()) {
            (Some(ids), _) => ids,
            (None, Some(text)) => {
                // Text that was saved with its end token does not get a second.
                let mut ids = self.tokenizer.encode(&text)?;
                if !ids.last().is_some_and(|last| ends.contains(last)) {
                    ids.push(end()?);
                }
                ids
            }
            (None, None) => {
                bail!("`response` is null or missing, though other rows have one; all rows need one, or none")
            }
        };
        self.check_ids("response", &tokens)?;
        for (name, length) in
            [("response_mask", mask.as_ref().map(Vec::len)), ("rollout_log_probs", log_probs.as_ref().map(Vec::len))]
        {
            let (length, expected) = (length.unwrap_or(tokens.len()), tokens.len());
            ensure!(
                length == expected,
                "`{name}` has {length} values for {expected} response tokens; it needs one for each, the end token too"
            );
        }
        if tokens.is_empty() {
            // The model stopped at once.
            (tokens, mask, log_probs) = (vec![end()?], None, None);
        }

        let limit = self.settings.data.max_response_length;
        let (cut, mut mask) = (tokens.len() > limit, mask.unwrap_or_else(|| vec![true; tokens.len()]));
        let truncated = cut || (tokens.len() == limit && !ends.contains(&tokens[limit - 1]));
        tokens.truncate(limit);
        mask.truncate(limit);
        log_probs.iter_mut().for_each(|log_probs| log_probs.truncate(limit));
        Ok((Response { tokens, mask, rollout_log_probs: log_probs, truncated }, cut))
    }

    fn check_ids(&self, part: &str, ids: &[u32]) -> Result<()> {
        let vocabulary = self.model.vocabulary;
        match ids.iter().find(|&&id| id as usize >= vocabulary) {
            Some(id) => bail!(
                "the {part} holds the id {id}, outside the model's vocabulary of {vocabulary}; use the model's own tokenizer"
            ),
            None => Ok(()),
        }
    }
}

struct Cuts {
    prompt: bool,
    response: bool,
}

fn number_groups(examples: &mut [Example]) {
    let mut numbers: HashMap<Result<&str, &[u32]>, usize> = HashMap::new();
    for Example { row, prompt, group, .. } in examples {
        let next = numbers.len();
        *group = *numbers.entry(row.uid.as_deref().ok_or(&prompt[..])).or_insert(next);
    }
}
