//! Collects the metrics, events and phase timings of a training step while it runs.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::Result;

use crate::events::Events;
use crate::metrics::Metrics;

/// A callback at each phase boundary. It synchronizes the device and gives the next phase's name, if any, to a
/// profiler.
pub type PhaseHook<'a> = &'a dyn Fn(Option<&'static str>) -> Result<()>;

pub struct StepContext<'a> {
    /// The step's number, counted from 1.
    pub number: usize,
    pub metrics: Metrics,
    pub events: &'a mut Events,
    /// The seconds spent in each phase so far, not counting the phase in progress.
    pub phases: BTreeMap<&'static str, f64>,
    /// The phase in progress and its start time.
    current: Option<(&'static str, Instant)>,
    on_phase_change: PhaseHook<'a>,
}

impl<'a> StepContext<'a> {
    pub fn new(number: usize, events: &'a mut Events, on_phase_change: PhaseHook<'a>) -> Self {
        Self { number, metrics: Metrics::default(), events, phases: BTreeMap::new(), current: None, on_phase_change }
    }

    /// Ends the current phase and starts `phase`. If a phase is entered several times, its times add up.
    pub fn enter(&mut self, phase: &'static str) -> Result<()> {
        self.switch(Some(phase))
    }

    /// Ends the current phase.
    pub fn leave(&mut self) -> Result<()> {
        self.switch(None)
    }

    fn switch(&mut self, next: Option<&'static str>) -> Result<()> {
        (self.on_phase_change)(next)?;
        if let Some((phase, started)) = self.current {
            *self.phases.entry(phase).or_default() += started.elapsed().as_secs_f64();
        }
        self.current = next.map(|phase| (phase, Instant::now()));
        Ok(())
    }
}
