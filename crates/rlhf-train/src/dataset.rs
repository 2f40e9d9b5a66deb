//! A data set whose every row has been checked. The rows stay compressed, and are tokenized when a step takes them.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rand::seq::index;
use rayon::prelude::*;
use rlhf_data::{Columns, LengthEstimator, Row, RowStore, Source, Split};
use rlhf_model::stream;
use rlhf_track::console::{self, Bar};

use crate::Draws;
use crate::example::{Example, Preparer};
use crate::trajectory::{grouped, numbered};

/// Rows that `eval`, `rollout` and validation take at a time.
const CHUNK: usize = 1024;

/// What is to be done with a data set's rows.
#[derive(Clone, Copy, PartialEq)]
pub enum Use {
    /// Rows with responses are stored trajectories.
    Training,
    /// Responses are sampled for the training prompts, and any stored ones ignored.
    Rollout,
    Validation,
}

pub struct Dataset {
    store: RowStore,
    preparer: Preparer,
    pub is_offline: bool,
    facts: Facts,
}

/// What checking some rows found.
#[derive(Default)]
struct Facts {
    /// Those that are used, as indices into the store.
    kept: Vec<u32>,
    /// For each of those, if offline: the same for rows with one `uid`, or else one prompt.
    groups: Vec<u64>,
    longest_prompt: usize,
    longest_sequence: usize,
    /// Of all the sequences.
    tokens: usize,
    with_log_probs: usize,
    /// Rows of each sort in [`Dataset::warn`].
    changed: [usize; 4],
}

impl Dataset {
    pub fn load(preparer: Preparer, purpose: Use, seed: u64) -> Result<Self> {
        let data = &preparer.data;
        let (files, most, split) = match purpose {
            Use::Validation => (&data.val_files, data.val_max_samples, Split::Validation),
            _ => (&data.train_files, data.train_max_samples, Split::Train),
        };
        let columns = Columns { prompt: data.prompt_key.clone(), data_source: data.reward_fn_key.clone() };
        let (store, name) = (RowStore::read(files, split, &columns)?, files.join(", "));
        ensure!(u32::try_from(store.count()).is_ok(), "{name} has more than {} rows; use a part of it", u32::MAX);

        let mut chosen: Vec<u32> = match most.filter(|&most| most < store.count()) {
            Some(most) if data.shuffle => {
                let mut rng = stream(Draws::Subset.key(seed, 0, 0, 0));
                index::sample(&mut rng, store.count(), most).into_iter().map(|index| index as u32).collect()
            }
            most => (0..most.unwrap_or(store.count()) as u32).collect(),
        };
        chosen.sort_unstable();
        let is_offline = purpose == Use::Training && store.has_responses;
        let mut dataset = Self { store, preparer, is_offline, facts: Facts::default() };

        // Collected first, so that the error is the first row's and not the fastest thread's.
        let (bar, share) =
            (Bar::new("checking rows", chosen.len()), chosen.len().div_ceil(rayon::current_num_threads()));
        let parts: Vec<Result<Facts>> = chosen.par_chunks(share.max(1)).map(|part| dataset.check(part, &bar)).collect();
        for part in parts {
            dataset.facts.add(part?);
        }
        dataset.warn(&name, chosen.len());
        ensure!(dataset.count() > 0, "{name}: no rows are left of {}; raise data.max_prompt_length", chosen.len());
        Ok(dataset)
    }

    fn check(&self, indices: &[u32], bar: &Bar) -> Result<Facts> {
        let (mut facts, mut estimator) = (Facts::default(), LengthEstimator::new(&self.preparer.tokenizer));
        for (row, &index) in self.store.rows(indices.iter().map(|&index| index as usize)).zip(indices) {
            let row = row?;
            let origin = row.origin.clone();
            let is_kept = self.check_row(row, &mut estimator, &mut facts).with_context(|| origin.to_string())?;
            facts.kept.extend(is_kept.then_some(index));
            facts.changed[0] += usize::from(!is_kept);
            if index % 1024 == 0 {
                bar.advance(1024);
            }
        }
        Ok(facts)
    }

    /// Says whether the row is kept.
    fn check_row(&self, row: Row, estimator: &mut LengthEstimator, facts: &mut Facts) -> Result<bool> {
        let most_response = self.preparer.data.max_response_length;
        if !self.is_offline && row.prompt_ids.is_none() && row.templated_prompt.is_none() {
            let estimate = estimator.estimate(&row.prompt)?;
            // A prompt that comes anywhere near the limit is measured exactly.
            if estimate > 0 && estimate + estimate / 4 + 8 <= self.preparer.prompt_limit(most_response)? {
                facts.note_lengths(estimate, most_response);
                return Ok(true);
            }
        }
        let Some((example, changes)) = self.preparer.prepare(0, row, self.is_offline)? else { return Ok(false) };
        facts.note_lengths(
            example.prompt.len(),
            example.stored.as_ref().map_or(most_response, |stored| stored.tokens.len()),
        );
        let changes = [changes.cut_prompt, changes.cut_response, changes.lacks_special_tokens];
        facts.changed[1..].iter_mut().zip(changes).for_each(|(count, is_changed)| *count += usize::from(is_changed));
        if let Some(stored) = &example.stored {
            facts.with_log_probs += usize::from(stored.rollout_log_probs.is_some());
            let identity = example.row.uid.as_deref().ok_or(&example.prompt);
            facts.groups.push(BuildHasherDefault::<DefaultHasher>::new().hash_one(identity));
        }
        Ok(true)
    }

    fn warn(&self, name: &str, count: usize) {
        let data = &self.preparer.data;
        let sorts = [
            format!("were dropped for overlong prompts (data.max_prompt_length={})", data.max_prompt_length),
            format!("had their prompts cut (data.max_prompt_length={})", data.max_prompt_length),
            format!("had their responses cut (data.max_response_length={})", data.max_response_length),
            "have a dumped prompt that this model's template does not give, so it is used without special tokens"
                .into(),
        ];
        for (affected, what) in self.facts.changed.into_iter().zip(sorts).filter(|(affected, _)| *affected > 0) {
            console::warn(format!("{name}: {affected} of {count} rows {what}"));
        }
    }

    pub fn count(&self) -> usize {
        self.facts.kept.len()
    }

    pub fn sources(&self) -> &[Arc<Source>] {
        self.store.sources()
    }

    pub fn fingerprint(&self) -> &str {
        &self.store.fingerprint
    }

    /// In tokens. Well below the limit it is an estimate, good enough for planning memory.
    pub fn longest_prompt(&self) -> usize {
        self.facts.longest_prompt
    }

    pub fn longest_sequence(&self) -> usize {
        self.facts.longest_sequence
    }

    pub fn mean_sequence(&self) -> usize {
        self.facts.tokens.div_ceil(self.count())
    }

    pub fn rows_with_log_probs(&self) -> usize {
        self.facts.with_log_probs
    }

    /// What a stored row has in common with the rest of its group.
    pub fn group(&self, index: usize) -> u64 {
        self.facts.groups[index]
    }

    /// The stored rows of each group, in the order that the groups first appear.
    pub fn groups(&self) -> Vec<Vec<u32>> {
        grouped(numbered(&self.facts.groups), 0..)
    }

    pub fn rows(&self, indices: impl IntoIterator<Item = usize>) -> impl Iterator<Item = Result<Row>> {
        self.store.rows(indices.into_iter().map(|index| self.facts.kept[index] as usize))
    }

    pub fn examples(&self, indices: &[usize]) -> Result<Vec<Arc<Example>>> {
        let rows: Vec<Row> = self.rows(indices.iter().copied()).collect::<Result<_>>()?;
        let prepare = |(row, &index): (Row, &usize)| {
            let origin = row.origin.clone();
            let prepared = self
                .preparer
                .prepare(index, row, self.is_offline)
                .and_then(|kept| kept.context("the prompt is too long"));
            Ok(Arc::new(prepared.with_context(|| origin.to_string())?.0))
        };
        rows.into_par_iter().zip(indices).map(prepare).collect()
    }

    /// All the examples in order, some at a time.
    pub fn chunks(&self) -> impl Iterator<Item = Result<Vec<Arc<Example>>>> {
        (0..self.count())
            .step_by(CHUNK)
            .map(|start| self.examples(&(start..self.count().min(start + CHUNK)).collect::<Vec<_>>()))
    }

    /// The most examples in one of those.
    pub fn chunk_size(&self) -> usize {
        self.count().min(CHUNK)
    }
}

impl Facts {
    fn note_lengths(&mut self, prompt: usize, response: usize) {
        self.longest_prompt = self.longest_prompt.max(prompt);
        self.longest_sequence = self.longest_sequence.max(prompt + response);
        self.tokens += prompt + response;
    }

    fn add(&mut self, later: Self) {
        self.kept.extend(later.kept);
        self.groups.extend(later.groups);
        self.longest_prompt = self.longest_prompt.max(later.longest_prompt);
        self.longest_sequence = self.longest_sequence.max(later.longest_sequence);
        self.tokens += later.tokens;
        self.with_log_probs += later.with_log_probs;
        self.changed.iter_mut().zip(later.changed).for_each(|(count, more)| *count += more);
    }
}
