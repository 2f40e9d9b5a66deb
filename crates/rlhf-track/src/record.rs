//! The entries that one step adds to a run's logs.

use std::path::Path;

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{Metrics, StepLog};

pub const METRICS: &str = "metrics.jsonl";
pub const EVENTS: &str = "events.jsonl";
pub const SAMPLES: &str = "samples.jsonl";

/// Everything that is logged for one step.
#[derive(Clone, Default)]
pub struct StepRecord {
    pub step: usize,
    pub metrics: Metrics,
    pub events: Vec<Event>,
    pub samples: Vec<Sample>,
}

/// A guard's action or warning.
#[derive(Clone, Serialize, Deserialize)]
pub struct Event {
    pub kind: String,
    pub message: String,
}

/// A scored response that is logged for people to read.
#[derive(Clone, Serialize, Deserialize)]
pub struct Sample {
    /// `validation`, or `best` or `worst` for the extremes of a training step.
    pub kind: String,
    pub prompt: String,
    pub response: String,
    pub score: f64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ground_truth: Option<String>,
    /// The rewards' numeric and text details, and the shapers' contributions.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub details: Map<String, Value>,
    /// For a multi-turn episode, each of its sequences in full, as the model saw it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conversation: Vec<Vec<TextSpan>>,
}

/// A stretch of a sequence whose tokens are either all trained on or all masked out.
#[derive(Clone, Serialize, Deserialize)]
pub struct TextSpan {
    pub text: String,
    pub trained: bool,
}

impl StepRecord {
    /// Streams the logged steps of the run in the folder `run`, in order.
    pub(crate) fn read(run: &Path) -> Result<impl Iterator<Item = Self> + use<>> {
        let mut events = entries_by_step(&run.join(EVENTS))?;
        let mut samples = entries_by_step(&run.join(SAMPLES))?;
        Ok(StepLog::read(&run.join(METRICS))?.filter_map(move |mut line| {
            let step = line.remove("step")?.as_u64()?;
            Some(Self { step: step as usize, metrics: line.into(), events: events(step), samples: samples(step) })
        }))
    }
}

/// Returns a function that yields the log's entries up to a given step. Steps must be requested in increasing order.
fn entries_by_step<T: DeserializeOwned>(path: &Path) -> Result<impl FnMut(u64) -> Vec<T> + use<T>> {
    let mut lines = StepLog::read(path)?.peekable();
    Ok(move |step| {
        let is_due = |line: &Map<String, Value>| line.get("step").and_then(Value::as_u64) <= Some(step);
        std::iter::from_fn(|| lines.next_if(is_due))
            .filter_map(|line| serde_json::from_value(line.into()).ok())
            .collect()
    })
}
