//! Collects the guards' actions and warnings. Every event is logged, but the terminal shows only the 1st, 2nd, 4th,
//! 8th, ... event of each kind. Rollbacks are always shown.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::console;
use crate::record::Event;

/// The kind of the event that a guard raises when it restores earlier weights.
pub const ROLLBACK: &str = "rollback";

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Events {
    /// The number of events of each kind so far.
    counts: BTreeMap<String, usize>,
    /// The events that have not been logged yet.
    fresh: Vec<Event>,
}

impl Events {
    pub fn raise(&mut self, kind: &str, message: impl Into<String>) {
        self.fresh.push(Event { kind: kind.into(), message: message.into() });
    }

    /// Prints the pending events as warnings for `step`, and returns them for logging.
    pub fn take(&mut self, step: usize) -> Vec<Event> {
        for Event { kind, message } in &self.fresh {
            let count = self.counts.entry(kind.clone()).or_default();
            *count += 1;
            if *count == 1 || kind == ROLLBACK {
                console::warn(format!("step {step}: {message}"));
            } else if count.is_power_of_two() {
                console::warn(format!("step {step}: {message} ({count} times so far)"));
            }
        }
        std::mem::take(&mut self.fresh)
    }
}
