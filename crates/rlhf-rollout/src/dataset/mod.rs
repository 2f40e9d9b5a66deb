//! A dataset whose rows have all been checked. The rows stay compressed in memory, and are tokenized when a step uses
//! them.

mod check;
mod generated;
mod stats;

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use rand::seq::index;
use rayon::prelude::*;
use rlhf_data::{ColumnOptions, DataFile, Example, RandomStream, Row, RowStore, Split, dense_ids, split_by_id};
use rlhf_model::stream;
use rlhf_settings::Objective;

use self::generated::GeneratedRows;
use self::stats::DatasetStats;
use crate::prepare::{PreparedRow, Preprocessor};
use crate::row_generator::RowGenerator;

/// How many rows `rlhf eval`, `rlhf rollout` and validation process at a time.
const CHUNK_ROWS: usize = 1024;

/// What a dataset is loaded for.
#[derive(Clone, Copy, PartialEq)]
pub enum DataPurpose {
    /// The training files are trained on. Rows with responses are stored trajectories.
    Training,
    /// Responses are sampled for the training files' prompts, and any stored responses are ignored.
    Rollout,
    Validation,
}

pub struct Dataset {
    /// The files or the generator, for messages.
    pub(crate) name: String,
    /// If the rows have no end, this holds only the first of them, which were checked at the start.
    store: RowStore,
    endless_rows: Option<GeneratedRows>,
    preprocessor: Preprocessor,
    /// Whether the responses come from the rows, and are not sampled.
    pub is_offline: bool,
    stats: DatasetStats,
}

impl Dataset {
    /// Reads and checks the rows for `purpose`, from `generator` or else from the files. `seed` picks the subset for
    /// `data.train_max_samples` or `val_max_samples`.
    pub fn read(
        mut preprocessor: Preprocessor,
        generator: Option<RowGenerator>,
        purpose: DataPurpose,
        seed: u64,
    ) -> Result<Self> {
        let data = &preprocessor.data;
        let is_validation = purpose == DataPurpose::Validation;
        let files = if is_validation { &data.val_files } else { &data.train_files };
        let max_samples = if is_validation { data.val_max_samples } else { data.train_max_samples };
        let split = if is_validation { Split::Validation } else { Split::Train };
        let has_task = preprocessor.task_tools.is_some();
        let columns = ColumnOptions {
            keeps_all: has_task || preprocessor.keeps_columns,
            needs_prompt: !has_task,
            samples_responses: preprocessor.samples_responses,
            takes_demonstrations: preprocessor.objective == Objective::Distill,
            ..data.columns(preprocessor.objective.shape())
        };
        let name = generator.as_ref().map_or(files.join(", "), |generator| generator.name.clone());
        let (store, endless_rows) = match generator {
            Some(generator) => GeneratedRows::new(generator, split, columns).into_store(max_samples)?,
            None => (RowStore::read(files, split, &columns)?, None),
        };
        ensure!(
            endless_rows.is_none() || purpose == DataPurpose::Training,
            "the rows of {name} have no end; set data.train_max_samples"
        );
        ensure!(u32::try_from(store.count()).is_ok(), "{name} has more than {} rows; use a part of it", u32::MAX);
        let selected = select_rows(store.count(), max_samples, data.shuffle.then_some(seed));

        let is_offline =
            store.has_responses && (purpose == DataPurpose::Training || preprocessor.objective != Objective::Ppo);
        if is_offline {
            // Stored trajectories keep the tools that they were sampled with.
            preprocessor.task_tools = None;
        }
        let mut stats = check::check_rows(&store, &selected, &preprocessor, is_offline)?;
        if preprocessor.task_tools.is_some() || endless_rows.is_some() {
            // An agent, an environment or a generator makes prompts that can be as long as the limit.
            let max_response_length = preprocessor.data.max_response_length;
            stats.longest_prompt = preprocessor.prompt_limit(max_response_length)?;
            stats.longest_sequence = stats.longest_prompt + max_response_length;
        }
        stats.print_warnings(&name, selected.len(), &preprocessor, is_offline);
        ensure!(
            !stats.kept.is_empty(),
            "{name}: no rows are left of {}; raise data.max_prompt_length, or see why above",
            selected.len()
        );
        Ok(Self { name, store, endless_rows, preprocessor, is_offline, stats })
    }

    /// Whether [`examples`](Self::examples) takes any index. The other methods then see only the first rows.
    pub fn is_endless(&self) -> bool {
        self.endless_rows.is_some()
    }

    /// Returns the number of rows that were kept. The row indices of the other methods count only those.
    pub fn count(&self) -> usize {
        self.stats.kept.len()
    }

    pub fn files(&self) -> &[Arc<DataFile>] {
        self.store.sources()
    }

    pub fn fingerprint(&self) -> &str {
        &self.store.fingerprint
    }

    pub fn tools_fingerprint(&self) -> &str {
        &self.store.tools_fingerprint
    }

    /// Returns the longest prompt's length in tokens. Lengths far below the limit are estimates, which is enough to
    /// plan memory.
    pub fn longest_prompt(&self) -> usize {
        self.stats.longest_prompt
    }

    pub fn longest_sequence(&self) -> usize {
        self.stats.longest_sequence
    }

    /// Returns the mean length of a prompt and its response together. A sampled response counts with its maximum
    /// length.
    pub fn mean_sequence(&self) -> usize {
        self.stats.total_tokens.div_ceil(self.count())
    }

    pub fn rows_with_log_probs(&self) -> usize {
        self.stats.rows_with_log_probs
    }

    pub fn rows_with_margins(&self) -> usize {
        self.stats.rows_with_margins
    }

    /// Whether most of the demonstrations or pairs are plain text and not chats.
    pub fn is_plain_text(&self) -> bool {
        2 * self.stats.plain_text_rows > self.count()
    }

    /// Returns the key that a stored trajectory shares with the others of its group.
    pub(crate) fn group_key(&self, index: usize) -> u64 {
        self.stats.group_keys[index]
    }

    /// Returns the rows of each group of stored trajectories, in the order in which the groups first appear.
    pub fn groups(&self) -> Vec<Vec<u32>> {
        split_by_id(dense_ids(&self.stats.group_keys), 0..)
    }

    /// Returns the range of rows that came from each entry of `data.train_files` or `data.val_files`.
    pub(crate) fn rows_by_entry(&self) -> Vec<Range<u32>> {
        let mut ranges = Vec::new();
        let mut start = 0;
        for &store_end in &self.store.ends {
            let end = self.stats.kept.partition_point(|&index| (index as usize) < store_end) as u32;
            ranges.push(start..end);
            start = end;
        }
        ranges
    }

    pub fn rows(&self, indices: impl IntoIterator<Item = usize>) -> impl Iterator<Item = Result<Row>> {
        self.store.rows(indices.into_iter().map(|index| self.stats.kept[index] as usize))
    }

    /// Returns the rows that a reward will have to score: all but the stored trajectories that have a reward.
    pub fn unscored_rows(&self) -> impl Iterator<Item = Result<Row>> {
        let is_scored = |row: &Row| self.is_offline && row.reward.is_some();
        self.rows(0..self.count()).filter(move |row| !row.as_ref().is_ok_and(is_scored))
    }

    /// Tokenizes the rows at `indices`. Each gives one example, or two if it is a pair.
    pub fn examples(&self, indices: &[usize]) -> Result<Vec<Arc<Example>>> {
        let rows: Vec<Row> = match &self.endless_rows {
            Some(generated) => generated.rows(indices)?,
            None => self.rows(indices.iter().copied()).collect::<Result<_>>()?,
        };
        let examples: Vec<Vec<Example>> =
            rows.into_par_iter().zip(indices).map(|(row, &index)| self.tokenize(index, row)).collect::<Result<_>>()?;
        Ok(examples.into_iter().flatten().map(Arc::new).collect())
    }

    fn tokenize(&self, index: usize, mut row: Row) -> Result<Vec<Example>> {
        self.preprocessor.add_tools_and_system_prompt(&mut row)?;
        let origin = row.origin.clone();
        match self.preprocessor.prepare(index, row, self.is_offline).with_context(|| origin.to_string())? {
            PreparedRow::Kept { examples, .. } => Ok(examples),
            // A row that is made on demand cannot be filtered out in advance, so its batch goes without it.
            PreparedRow::Dropped(_) if self.is_endless() => Ok(Vec::new()),
            // The row passed the check, so its estimated length was too low.
            PreparedRow::Dropped(_) => bail!("{origin}: the prompt is too long"),
        }
    }

    /// Returns all examples in order, a chunk of rows at a time.
    pub fn chunks(&self) -> impl Iterator<Item = Result<Vec<Arc<Example>>>> {
        (0..self.count()).step_by(CHUNK_ROWS).map(|start| {
            let end = self.count().min(start + CHUNK_ROWS);
            self.examples(&Vec::from_iter(start..end))
        })
    }

    /// Returns the number of rows in the largest of the [chunks](Self::chunks).
    pub fn chunk_size(&self) -> usize {
        self.count().min(CHUNK_ROWS)
    }
}

/// Returns the sorted indices of up to `max_samples` rows: a random subset if there is a seed, and otherwise the first
/// rows.
fn select_rows(row_count: usize, max_samples: Option<usize>, shuffle_seed: Option<u64>) -> Vec<u32> {
    let count = max_samples.unwrap_or(row_count).min(row_count);
    match shuffle_seed {
        Some(seed) if count < row_count => {
            let mut rng = stream(RandomStream::Subset.key(seed, 0, 0, 0));
            let mut rows: Vec<u32> =
                index::sample(&mut rng, row_count, count).into_iter().map(|row| row as u32).collect();
            rows.sort_unstable();
            rows
        }
        _ => (0..count as u32).collect(),
    }
}
