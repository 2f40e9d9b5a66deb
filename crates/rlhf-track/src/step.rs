//! What a training step notes as it goes: its metrics, its events, and the time of each phase.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::Result;

use crate::events::Events;
use crate::metrics::Metrics;

/// Waits for the device's work, and names the next phase, if any, to a profiler.
pub type Mark<'a> = &'a dyn Fn(Option<&'static str>) -> Result<()>;

pub struct Step<'a> {
    /// Counted from 1.
    pub number: usize,
    pub metrics: Metrics,
    pub events: &'a mut Events,
    /// The seconds of each phase that has ended.
    pub phases: BTreeMap<&'static str, f64>,
    current: Option<(&'static str, Instant)>,
    mark: Mark<'a>,
}

impl<'a> Step<'a> {
    pub fn new(number: usize, events: &'a mut Events, mark: Mark<'a>) -> Self {
        Self { number, metrics: Metrics::default(), events, phases: BTreeMap::new(), current: None, mark }
    }

    /// Ends the last phase and starts this one, which may come round again.
    pub fn enter(&mut self, phase: &'static str) -> Result<()> {
        self.switch(Some(phase))
    }

    pub fn leave(&mut self) -> Result<()> {
        self.switch(None)
    }

    fn switch(&mut self, next: Option<&'static str>) -> Result<()> {
        (self.mark)(next)?;
        if let Some((phase, since)) = std::mem::replace(&mut self.current, next.map(|next| (next, Instant::now()))) {
            *self.phases.entry(phase).or_default() += since.elapsed().as_secs_f64();
        }
        Ok(())
    }
}
