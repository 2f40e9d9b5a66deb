//! Writes a run's logs, and passes each step to a background thread that updates the report and the trackers' files.
//!
//! Only a failure to write the logs fails a run. A tracker that fails is dropped with a warning, and training never
//! waits for one until the run ends. On resume, the logged steps are replayed to each tracker, so it shows one run with
//! no duplicate steps.

mod tensorboard;
mod upload;
mod wandb;

use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use serde_json::{Map, Value, json};

use self::tensorboard::TensorBoard;
use self::wandb::Wandb;
use crate::report::LiveReport;
use crate::sink::{RunOutcome, Sink};
use crate::{EVENTS, METRICS, SAMPLES, StepLog, StepRecord, console};

/// An experiment tracking service.
#[derive(Clone, Copy, PartialEq)]
pub enum Service {
    Wandb,
    TensorBoard,
    SwanLab,
}

/// What the trackers need to know about a run.
pub struct RunInfo {
    pub folder: PathBuf,
    pub project: Option<String>,
    pub name: Option<String>,
    /// The run's settings, by dotted key.
    pub settings: Map<String, Value>,
    pub services: Vec<Service>,
}

enum TrackerMessage {
    Step(StepRecord),
    End(RunOutcome),
}

pub struct Tracker {
    metrics: StepLog,
    events: StepLog,
    samples: StepLog,
    sender: Sender<TrackerMessage>,
    thread: JoinHandle<()>,
}

impl Tracker {
    /// Opens the logs and starts the background thread. Logged steps from `first_step` on are set aside.
    pub fn start(run: RunInfo, first_step: usize) -> Result<Self> {
        let open = |name: &str| StepLog::open(&run.folder.join(name), first_step);
        let metrics = open(METRICS)?;
        let events = open(EVENTS)?;
        let samples = open(SAMPLES)?;
        let (sender, receiver) = mpsc::channel();
        let thread = std::thread::spawn(move || Sinks::open(&run).serve(&run.folder, first_step, &receiver));
        Ok(Self { metrics, events, samples, sender, thread })
    }

    pub fn log(&mut self, record: StepRecord) -> Result<()> {
        self.restore()?;
        for event in &record.events {
            self.events.log(record.step, serde_json::from_value(json!(event))?)?;
        }
        for sample in &record.samples {
            self.samples.log(record.step, serde_json::from_value(json!(sample))?)?;
        }
        self.metrics.log(record.step, record.metrics.to_json())?;
        // Sending fails only if the thread panicked, and the panic has been printed already.
        let _ = self.sender.send(TrackerMessage::Step(record));
        Ok(())
    }

    fn restore(&mut self) -> Result<()> {
        [&mut self.metrics, &mut self.events, &mut self.samples].into_iter().try_for_each(StepLog::restore)
    }

    /// Flushes the logs to disk.
    pub fn sync(&mut self) -> Result<()> {
        self.restore()?;
        [&self.metrics, &self.events, &self.samples].into_iter().try_for_each(StepLog::sync)
    }

    /// Tells the sinks how the run ended, and waits for them to finish writing.
    pub fn finish(self, outcome: RunOutcome) {
        let _ = self.sender.send(TrackerMessage::End(outcome));
        let _ = self.thread.join();
    }
}

/// The sinks that have not failed, each with its name for warnings.
struct Sinks(Vec<(&'static str, Box<dyn Sink>)>);

impl Sinks {
    fn open(run: &RunInfo) -> Self {
        let mut sinks = Self(Vec::new());
        let wants = |service| run.services.contains(&service);
        sinks.add_if_opened("the report", Ok(LiveReport::new(&run.folder)));
        if wants(Service::Wandb) && std::env::var("WANDB_MODE").as_deref() != Ok("disabled") {
            sinks.add_if_opened("the W&B tracker", Wandb::open(run));
        }
        if wants(Service::TensorBoard) || wants(Service::SwanLab) {
            sinks.add_if_opened("the TensorBoard tracker", TensorBoard::open(run));
        }
        sinks
    }

    fn add_if_opened(&mut self, name: &'static str, sink: Result<impl Sink + 'static>) {
        if let Some(sink) = or_warn(name, sink) {
            self.0.push((name, Box::new(sink)));
        }
    }

    /// Calls every sink, and drops those that fail.
    fn for_each_sink(&mut self, call: impl Fn(&mut dyn Sink) -> Result<()>) {
        self.0.retain_mut(|(name, sink)| or_warn(name, call(&mut **sink)).is_some());
    }

    /// Replays the steps before `first_step`, then handles messages until the run ends.
    fn serve(mut self, folder: &Path, first_step: usize, messages: &Receiver<TrackerMessage>) {
        let earlier = or_warn("reading the earlier steps", StepRecord::read(folder)).into_iter().flatten();
        for record in earlier.take_while(|record| record.step < first_step) {
            self.for_each_sink(|sink| sink.add(&record));
        }
        loop {
            let message = messages.try_recv().or_else(|_| {
                self.for_each_sink(|sink| sink.flush());
                messages.recv_timeout(Duration::from_secs(1))
            });
            match message {
                Ok(TrackerMessage::Step(record)) => self.for_each_sink(|sink| sink.add(&record)),
                Ok(TrackerMessage::End(outcome)) => return self.for_each_sink(|sink| sink.finish(outcome)),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }
}

fn or_warn<T>(name: &str, outcome: Result<T>) -> Option<T> {
    outcome
        .inspect_err(|error| console::warn(format!("{name} failed, and training continues without it: {error:#}")))
        .ok()
}

/// Checks that an open file still exists, because writes to a removed file succeed and are lost.
fn require_present(path: &Path) -> Result<()> {
    ensure!(path.exists(), "{} was removed; a run that resumes writes it again", path.display());
    Ok(())
}

fn since_1970() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// Returns the first entry of `folder` whose name begins with `start`. Creates the folder if necessary.
fn find_entry(folder: &Path, start: &str) -> Result<Option<String>> {
    std::fs::create_dir_all(folder)?;
    let names = std::fs::read_dir(folder)?.flatten().map(|entry| entry.file_name().to_string_lossy().into_owned());
    Ok(names.filter(|name| name.starts_with(start)).min())
}
