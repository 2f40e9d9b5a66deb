//! Users' reward functions in Python. One in verl's form takes a response, and one in TRL's a batch.

mod batch;
mod each;
mod pool;

use std::collections::BTreeSet;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use rlhf_data::{Episode, Row, Tokenizer};
use rlhf_host::suggestion;
use rlhf_settings::{COMPUTE_SCORE, Settings};

use self::pool::{Found, Pool};
pub use self::pool::{locate, split};
use super::arguments::Arguments;
use super::sheet::Sheet;

pub struct Function {
    pool: Arc<Pool>,
    /// Among the pool's functions.
    index: usize,
    found: Found,
    /// In `reward.weights` and the metrics.
    pub name: String,
    arguments: Arguments,
    timeout: Duration,
    /// Calls of an async function, over all of a rank's workers.
    at_once: usize,
    /// Those that any row has.
    columns: BTreeSet<String>,
    /// Whether any prompt is text, and no chat.
    has_bare_prompts: bool,
    /// The run's length, and that of an epoch.
    pub total_steps: usize,
    pub steps_per_epoch: usize,
}

impl Function {
    /// All that the settings name, whose paths must have been [located](locate).
    pub fn start_all(settings @ Settings { reward, .. }: &Settings, workers: usize) -> Result<Vec<Self>> {
        let (pool, found) = Pool::start(reward, workers)?;
        let pool = Arc::new(pool);
        let is_alone = found.len() == 1;
        let function = |(index, found): (usize, Found)| Self {
            name: match Path::new(&found.path).file_stem() {
                _ if found.is_listed => found.name.clone(),
                _ if is_alone && !found.is_batch => "function".into(),
                Some(file) if found.name == COMPUTE_SCORE => file.to_string_lossy().into(),
                _ => found.name.clone(),
            },
            pool: pool.clone(),
            index,
            found,
            arguments: Arguments::new(settings),
            timeout: Duration::from_secs_f64(reward.timeout),
            at_once: reward.function.concurrency,
            columns: BTreeSet::new(),
            has_bare_prompts: false,
            total_steps: 1,
            steps_per_epoch: 1,
        };
        Ok(found.into_iter().enumerate().map(function).collect())
    }

    pub fn file(&self) -> Option<&Path> {
        self.found.file.as_deref().filter(|file| file.is_file())
    }

    pub fn modules(&self) -> &[PathBuf] {
        &self.found.modules
    }

    pub fn takes_batches(&self) -> bool {
        self.found.is_batch
    }

    /// Whether rows must keep all their columns for it.
    pub fn reads_columns(&self) -> bool {
        self.found.is_batch || !self.found.columns.is_empty()
    }

    /// Whether it is TRL's, which gives such prompts to the model as they are.
    pub fn expects_raw_prompts(&self) -> bool {
        self.found.is_batch && self.has_bare_prompts
    }

    pub(super) fn admit(&mut self, row: &Row) {
        if self.reads_columns() {
            self.columns.extend(row.all_columns().keys().cloned());
            self.has_bare_prompts |= row.is_bare_prompt;
        }
    }

    /// Once all rows have been admitted.
    pub(super) fn check_columns(&self) -> Result<()> {
        let has = |name: &&String| self.columns.contains(*name) && !batch::WITHHELD.contains(&name.as_str());
        match self.found.columns.iter().find(|name| !has(name)).map(String::as_str) {
            None => Ok(()),
            Some("environments") => bail!(
                "the reward function {} takes `environments`, which it gets only with environment.path, and as the one \
                 function that reward.function.name names",
                self.found
            ),
            Some(name) => bail!(
                "the reward function {} takes `{name}`, which is no column that it can be given (the rows have {}); \
                 rename one, give it a default, or set reward.function.kwargs.{name}{}",
                self.found,
                Vec::from_iter(self.columns.iter().take(40).map(String::as_str)).join(", "),
                suggestion(name, self.columns.iter().map(String::as_str).filter(|column| *column != name))
            ),
        }
    }

    /// The weights that responded had taken `steps` steps.
    pub fn score(&self, batch: &[&Episode], steps: usize, tokenizer: &Tokenizer, sheet: &Sheet) -> Result<()> {
        if self.found.is_batch {
            self.score_batch(batch, steps, tokenizer, sheet)
        } else {
            self.score_each(batch, steps, sheet)
        }
    }

    fn failure(&self) -> String {
        format!("the reward function {} failed", self.found)
    }
}

impl fmt::Display for Found {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "`{}` in {}", self.name, self.path)
    }
}

impl fmt::Display for Function {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let found = &self.found;
        let workers = self.pool.workers().len();
        match found {
            Found { is_batch: true, .. } => write!(f, "{found}, in TRL's form, with one call for a batch"),
            Found { is_async: true, .. } => write!(f, "{found}, with up to {} calls at once", self.at_once),
            _ => write!(f, "{found}, in up to {workers} Python processes"),
        }
    }
}
