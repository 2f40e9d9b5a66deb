//! Rows that a Python program makes on request: those of `data.generator`, or of the environment that `environment.id`
//! names. A row depends only on its index and the run's seed, so a checkpoint stores nothing about them.

use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rand::Rng;
use rlhf_data::{RandomStream, Split};
use rlhf_model::stream;
use rlhf_process::python::{Interpreter, reply_result, reply_traceback, timeout_message};
use rlhf_settings::Settings;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::task::import_user_code;

#[derive(Clone)]
pub struct RowGenerator {
    /// The generator's file or the environment's id, for messages.
    pub(crate) name: String,
    process: Arc<Mutex<Interpreter>>,
    counts: RowCounts,
    seed: u64,
    /// `rollout.timeout`
    timeout: Duration,
}

/// How many rows each split has. `None` means that there is no end.
#[derive(Clone, Copy, Deserialize)]
pub(crate) struct RowCounts {
    train: Option<usize>,
    validation: usize,
}

impl RowGenerator {
    /// Imports the file that `data.generator` names.
    pub fn start(path: &Path, settings: &Settings) -> Result<Self> {
        let name = path.display().to_string();
        let (process, _) = import_user_code(settings, &json!({"generator": path}), &name)?;
        Ok(Self::new(name, process, RowCounts { train: None, validation: 0 }, settings))
    }

    pub(crate) fn new(name: String, process: Arc<Mutex<Interpreter>>, counts: RowCounts, settings: &Settings) -> Self {
        Self { name, process, counts, seed: settings.seed, timeout: Duration::from_secs_f64(settings.rollout.timeout) }
    }

    /// Returns `None` if the rows have no end.
    pub(crate) fn count(&self, split: Split) -> Option<usize> {
        if split == Split::Train { self.counts.train } else { Some(self.counts.validation) }
    }

    pub(crate) fn records(&self, split: Split, indices: &[usize]) -> Result<Vec<Map<String, Value>>> {
        // A seed leaves room for an index to be added to it, within the 32 bits that NumPy accepts.
        let seed_of =
            |&index: &usize| stream(RandomStream::GeneratedRows.key(self.seed, 0, index, 0)).random::<u32>() >> 1;
        let seeds = Vec::from_iter(indices.iter().map(seed_of));
        let mut process = self.process.lock().unwrap_or_else(PoisonError::into_inner);
        process.send(&json!({"rows": {"indices": indices, "seeds": seeds, "is_held_out": split != Split::Train}}));
        let mut receive = || {
            let reply =
                process.receive(self.timeout)?.with_context(|| timeout_message(self.timeout, "rollout.timeout"))?;
            match reply_result(&reply) {
                Ok(records) => Ok(serde_json::from_value(records.clone())?),
                Err(error) => bail!("{error}{}", reply_traceback(&reply)),
            }
        };
        receive().with_context(|| format!("{} cannot make its rows", self.name))
    }
}
