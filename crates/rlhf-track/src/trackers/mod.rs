//! Writes a run's logs, and hands each step to a thread that keeps the report and the trackers' files current.
//!
//! Only the logs can fail a run. A tracker that fails is dropped with a warning, and none is ever waited for before the
//! end. On resuming, each is given the logged steps again, so it continues one run with no step twice.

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
use crate::sink::{Outcome, Sink};
use crate::{EVENTS, METRICS, Record, SAMPLES, StepLog, console};

#[derive(Clone, Copy, PartialEq)]
pub enum Service {
    Wandb,
    TensorBoard,
    SwanLab,
}

pub struct RunInfo {
    pub folder: PathBuf,
    pub project: Option<String>,
    pub name: Option<String>,
    /// By dotted key.
    pub settings: Map<String, Value>,
    pub services: Vec<Service>,
}

enum Message {
    Step(Record),
    End(Outcome),
}

pub struct Tracker {
    metrics: StepLog,
    events: StepLog,
    samples: StepLog,
    sender: Sender<Message>,
    thread: JoinHandle<()>,
}

impl Tracker {
    /// What the logs hold from `first_step` on is dropped.
    pub fn start(run: RunInfo, first_step: usize) -> Result<Self> {
        let open = |name: &str| StepLog::open(&run.folder.join(name), first_step);
        let metrics = open(METRICS)?;
        let events = open(EVENTS)?;
        let samples = open(SAMPLES)?;
        let (sender, receiver) = mpsc::channel();
        let thread = std::thread::spawn(move || Sinks::open(&run).serve(&run.folder, first_step, &receiver));
        Ok(Self { metrics, events, samples, sender, thread })
    }

    pub fn log(&mut self, record: Record) -> Result<()> {
        self.restore()?;
        record
            .events
            .iter()
            .try_for_each(|event| self.events.log(record.step, serde_json::from_value(json!(event))?))?;
        record
            .samples
            .iter()
            .try_for_each(|sample| self.samples.log(record.step, serde_json::from_value(json!(sample))?))?;
        self.metrics.log(record.step, record.metrics.to_json())?;
        // The thread is gone only if it panicked, which it has reported.
        let _ = self.sender.send(Message::Step(record));
        Ok(())
    }

    fn restore(&mut self) -> Result<()> {
        [&mut self.metrics, &mut self.events, &mut self.samples].into_iter().try_for_each(StepLog::restore)
    }

    pub fn sync(&mut self) -> Result<()> {
        self.restore()?;
        [&self.metrics, &self.events, &self.samples].into_iter().try_for_each(StepLog::sync)
    }

    pub fn finish(self, outcome: Outcome) {
        let _ = self.sender.send(Message::End(outcome));
        let _ = self.thread.join();
    }
}

struct Sinks(Vec<(&'static str, Box<dyn Sink>)>);

impl Sinks {
    fn open(run: &RunInfo) -> Self {
        let mut sinks = Self(Vec::new());
        let wants = |service| run.services.contains(&service);
        sinks.keep("the report", Ok(LiveReport::new(&run.folder)));
        if wants(Service::Wandb) && std::env::var("WANDB_MODE").as_deref() != Ok("disabled") {
            sinks.keep("the W&B tracker", Wandb::open(run));
        }
        if wants(Service::TensorBoard) || wants(Service::SwanLab) {
            sinks.keep("the TensorBoard tracker", TensorBoard::open(run));
        }
        sinks
    }

    fn keep(&mut self, name: &'static str, sink: Result<impl Sink + 'static>) {
        if let Some(sink) = or_warn(name, sink) {
            self.0.push((name, Box::new(sink)));
        }
    }

    fn each(&mut self, call: impl Fn(&mut dyn Sink) -> Result<()>) {
        self.0.retain_mut(|(name, sink)| or_warn(name, call(&mut **sink)).is_some());
    }

    fn serve(mut self, folder: &Path, first_step: usize, messages: &Receiver<Message>) {
        let earlier = or_warn("reading the earlier steps", Record::read(folder)).into_iter().flatten();
        earlier.take_while(|record| record.step < first_step).for_each(|record| self.each(|sink| sink.add(&record)));
        loop {
            let message = messages.try_recv().or_else(|_| {
                self.each(|sink| sink.flush());
                messages.recv_timeout(Duration::from_secs(1))
            });
            match message {
                Ok(Message::Step(record)) => self.each(|sink| sink.add(&record)),
                Ok(Message::End(outcome)) => return self.each(|sink| sink.finish(outcome)),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }
}

fn or_warn<T>(name: &str, outcome: Result<T>) -> Option<T> {
    outcome
        .inspect_err(|error| console::warn(format!("{name} failed, and training goes on without it: {error:#}")))
        .ok()
}

/// What is written to a file that has been removed is lost with no error.
fn require_present(path: &Path) -> Result<()> {
    ensure!(path.exists(), "{} was removed; a run that resumes writes it again", path.display());
    Ok(())
}

fn since_1970() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// The entry of a folder, which is made if need be, whose name starts so.
fn existing(folder: &Path, start: &str) -> Result<Option<String>> {
    std::fs::create_dir_all(folder)?;
    let names = std::fs::read_dir(folder)?.flatten().map(|entry| entry.file_name().to_string_lossy().into_owned());
    Ok(names.filter(|name| name.starts_with(start)).min())
}
