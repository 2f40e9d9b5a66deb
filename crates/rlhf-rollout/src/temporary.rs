//! TEMPORARY: the old way to load a dataset. Delete this file with the temporary re-exports in `lib.rs`.

use std::sync::Arc;

use anyhow::Result;
use rlhf_data::Tokenizer;
use rlhf_settings::{Data, Objective};

use crate::{Dataset, Preprocessor, Task, Use};

pub struct Preparer {
    pub data: Data,
    pub tokenizer: Arc<Tokenizer>,
    pub context: usize,
    pub vocabulary: usize,
    pub objective: Objective,
    pub max_length: Option<usize>,
    pub task: Option<Arc<Task>>,
    pub keeps_columns: bool,
    pub samples_responses: bool,
}

impl Dataset {
    #[deprecated(
        note = "write Dataset::read(Preprocessor { .. }, purpose, seed), with task_tools: task.map(Task::tools) \
                         for task, and vocab_size for vocabulary"
    )]
    pub fn load(old: Preparer, purpose: Use, seed: u64) -> Result<Self> {
        let preprocessor = Preprocessor {
            data: old.data,
            tokenizer: old.tokenizer,
            context: old.context,
            vocab_size: old.vocabulary,
            objective: old.objective,
            max_length: old.max_length,
            task_tools: old.task.as_deref().map(Task::tools),
            keeps_columns: old.keeps_columns,
            samples_responses: old.samples_responses,
        };
        Self::read(preprocessor, purpose, seed)
    }
}
