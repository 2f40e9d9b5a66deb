//! Reward functions that users write in Python. A function in verl's form scores one response, and a function in TRL's
//! form scores a batch.

mod pool;
mod spec;
mod trl;
mod verl;

use std::collections::BTreeSet;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use rlhf_data::{Episode, Row, Tokenizer};
use rlhf_host::suggestion;
use rlhf_settings::{COMPUTE_SCORE, Settings};

use self::pool::{FunctionInfo, RewardWorkerPool};
pub use self::spec::{locate_function, split_function_spec};
use crate::arguments::ManagerKeys;
use crate::outcomes::Outcomes;

pub struct PythonReward {
    pool: Arc<RewardWorkerPool>,
    /// The function's index among those that the pool imported.
    index: usize,
    info: FunctionInfo,
    /// The reward's name in `reward.weights` and in the metrics.
    pub name: String,
    manager_keys: ManagerKeys,
    /// The time limit for each response.
    timeout: Duration,
    /// The maximum number of concurrent calls of an async function, over all of this rank's workers.
    concurrency: usize,
    /// The names of the columns that any row has.
    dataset_columns: BTreeSet<String>,
    /// Whether any row's prompt is plain text and not a list of messages.
    has_text_prompts: bool,
    /// The length of the run, for TRL's `trainer_state`.
    pub total_steps: usize,
    pub steps_per_epoch: usize,
}

impl PythonReward {
    /// Imports every function that the settings name. Their paths must have been through [`locate_function`].
    pub fn start_all(settings: &Settings, workers: usize) -> Result<Vec<Self>> {
        let (pool, infos) = RewardWorkerPool::start(&settings.reward, workers)?;
        let pool = Arc::new(pool);
        let is_only_function = infos.len() == 1;
        let mut functions = Vec::new();
        for (index, info) in infos.into_iter().enumerate() {
            functions.push(Self {
                pool: pool.clone(),
                index,
                name: reward_name(&info, is_only_function),
                info,
                manager_keys: ManagerKeys::new(settings),
                timeout: Duration::from_secs_f64(settings.reward.timeout),
                concurrency: settings.reward.function.concurrency,
                dataset_columns: BTreeSet::new(),
                has_text_prompts: false,
                total_steps: 1,
                steps_per_epoch: 1,
            });
        }
        Ok(functions)
    }

    pub(crate) fn file(&self) -> Option<&Path> {
        self.info.file.as_deref().filter(|file| file.is_file())
    }

    pub(crate) fn modules(&self) -> &[PathBuf] {
        &self.info.modules
    }

    pub(crate) fn takes_batches(&self) -> bool {
        self.info.is_batch
    }

    /// Whether the function reads arbitrary columns, so that rows must keep all of theirs.
    pub fn reads_columns(&self) -> bool {
        self.info.is_batch || !self.info.columns.is_empty()
    }

    /// Whether the function is in TRL's form and some prompts are plain text. TRL applies no chat template to those.
    pub fn expects_raw_prompts(&self) -> bool {
        self.info.is_batch && self.has_text_prompts
    }

    pub(crate) fn register_row(&mut self, row: &Row) {
        if self.reads_columns() {
            self.dataset_columns.extend(row.all_columns().keys().cloned());
            self.has_text_prompts |= row.is_bare_prompt;
        }
    }

    /// Checks that the dataset has a column for each required parameter. Call it after registering every row.
    pub(crate) fn check_columns(&self) -> Result<()> {
        let info = &self.info;
        for name in &info.columns {
            if self.dataset_columns.contains(name) && !trl::RESERVED_COLUMNS.contains(&name.as_str()) {
                continue;
            }
            if name == "environments" {
                bail!(
                    "the reward function {info} takes `environments`, which it gets only with environment.path, and as \
                     the one function that reward.function.name names"
                );
            }
            let columns = || self.dataset_columns.iter().map(String::as_str);
            let listed = Vec::from_iter(columns().take(40)).join(", ");
            let hint = suggestion(name, columns().filter(|column| column != name));
            bail!(
                "the reward function {info} takes `{name}`, which is not a column that can be passed to it (the rows \
                 have {listed}); rename one, give it a default, or set reward.function.kwargs.{name}{hint}"
            );
        }
        Ok(())
    }

    /// `policy_steps` is the number of training steps that the policy had taken when it sampled the episodes.
    pub(crate) fn score(
        &self,
        episodes: &[&Episode],
        policy_steps: usize,
        tokenizer: &Tokenizer,
        outcomes: &Outcomes,
    ) -> Result<()> {
        if self.info.is_batch {
            self.score_batch(episodes, policy_steps, tokenizer, outcomes)
        } else {
            self.score_each(episodes, policy_steps, outcomes)
        }
    }

    fn error_context(&self) -> String {
        format!("the reward function {} failed", self.info)
    }
}

/// Names a reward after its function. A run's only verl function is called `function`, and one of several functions
/// that are all called `compute_score` is named after its file.
fn reward_name(info: &FunctionInfo, is_only_function: bool) -> String {
    if info.is_listed {
        return info.name.clone();
    }
    if is_only_function && !info.is_batch {
        return "function".into();
    }
    match Path::new(&info.path).file_stem() {
        Some(stem) if info.name == COMPUTE_SCORE => stem.to_string_lossy().into(),
        _ => info.name.clone(),
    }
}

impl fmt::Display for PythonReward {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let info = &self.info;
        if info.is_batch {
            write!(f, "{info}, in TRL's form, with one call for a batch")
        } else if info.is_async {
            write!(f, "{info}, with up to {} concurrent calls", self.concurrency)
        } else {
            write!(f, "{info}, in up to {} Python processes", self.pool.slots().len())
        }
    }
}
