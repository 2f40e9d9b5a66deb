//! What the guards did and advised. All of it goes to `events.jsonl`; the terminal shows a repeated kind ever more rarely.

use std::collections::BTreeMap;

use anyhow::Result;
use rlhf_track::{StepLog, console};
use serde::{Deserialize, Serialize};

pub const ROLLBACK: &str = "rollback";

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Events {
    /// Of each kind, so far.
    counts: BTreeMap<String, usize>,
    /// Kinds and messages that are not yet logged.
    fresh: Vec<(String, String)>,
}

impl Events {
    pub fn raise(&mut self, kind: &str, message: impl Into<String>) {
        self.fresh.push((kind.into(), message.into()));
    }

    pub fn flush(&mut self, step: usize, log: &mut StepLog) -> Result<()> {
        for (kind, message) in std::mem::take(&mut self.fresh) {
            let count = self.counts.entry(kind.clone()).or_default();
            *count += 1;
            match *count {
                _ if *count == 1 || kind == ROLLBACK => console::warn(format!("step {step}: {message}")),
                count if count.is_power_of_two() => {
                    console::warn(format!("step {step}: {message} ({count} times so far)"))
                }
                _ => {}
            }
            log.log(step, [("kind".into(), kind.into()), ("message".into(), message.into())].into_iter().collect())?;
        }
        Ok(())
    }
}
