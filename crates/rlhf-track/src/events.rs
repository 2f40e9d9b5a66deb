//! What the guards did and advised. All of it is logged; the terminal shows a repeated kind ever more rarely.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::console;
use crate::record::Event;

pub const ROLLBACK: &str = "rollback";

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Events {
    /// Of each kind, so far.
    counts: BTreeMap<String, usize>,
    /// Not yet logged.
    fresh: Vec<Event>,
}

impl Events {
    pub fn raise(&mut self, kind: &str, message: impl Into<String>) {
        self.fresh.push(Event { kind: kind.into(), message: message.into() });
    }

    /// Shows a step's events, and hands them over.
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
