//! Episodes that are sampled ahead of training, and beside it.
//!
//! Whenever a batch is taken, the next `rollout.lag` are started, unless they have been, from the weights of that
//! moment. So which weights draw a batch depends on the steps alone, and never on the clock. A batch is scored when it
//! is taken.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use rlhf_data::Batch;
use rlhf_model::{Cluster, Model};
use rlhf_settings::Settings;
use rlhf_track::{Step, console};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::sampled::{Answers, Prompts, Sampled};
use super::sampling_thread::SamplingThread;
use super::{Ahead, Source};
use crate::order::Order;
use crate::rewards::Rewards;

const FILE: &str = "ahead.cbor";
/// Version 2 adds the sampler's routes.
const VERSION: u64 = 2;

pub struct Overlapped<'a> {
    sampled: Sampled<'a>,
    queue: Queue,
}

struct Queue {
    /// The sampling thread's.
    cluster: Arc<Cluster>,
    thread: Option<SamplingThread>,
    /// In order. Those that the current step has taken stay until the next, since a checkpoint may be of the last.
    draws: VecDeque<Draw>,
    step: usize,
    /// Jobs whose results are no longer wanted.
    discarded: usize,
    /// `reward.max_failed`
    max_failed: f64,
}

#[derive(Clone, Serialize, Deserialize)]
struct Draw {
    /// In the data's order, from 0.
    batch: usize,
    /// That the weights had taken.
    steps: usize,
    /// `None` while it is being drawn, and why if that failed.
    answers: Option<Result<Answers, String>>,
}

#[derive(Serialize, Deserialize)]
struct Stored<Draws> {
    version: u64,
    draws: Draws,
}

impl<'a> Overlapped<'a> {
    /// The `cluster` shares nothing with the trainer's but the machines.
    pub fn new(sampled: Sampled<'a>, cluster: Arc<Cluster>) -> Self {
        let max_failed = sampled.feed.settings.reward.max_failed;
        Self {
            sampled,
            queue: Queue { cluster, thread: None, draws: VecDeque::new(), step: 0, discarded: 0, max_failed },
        }
    }
}

impl Queue {
    /// Starts those that are due, once the batch at `taken` has been.
    fn fill(&mut self, Sampled { feed, sampler }: &mut Sampled, policy: &Model, taken: usize) -> Result<()> {
        let Settings { rollout, checkpoint, algorithm, .. } = feed.settings;
        // Batches past the last step are sampled only if they can be used: by a run that is resumed and made longer,
        // or to replace groups that were filtered out.
        let may_go_on = checkpoint.at_end || checkpoint.every.is_some() || checkpoint.best.is_some();
        let may_need_more = may_go_on || algorithm.filter_groups.enable;
        let steps_left = feed.order.steps.saturating_sub(self.step);
        let lag = if may_need_more { rollout.lag } else { rollout.lag.min(steps_left) };
        let due = self.draws.back().map_or(taken, |last| taken.max(last.batch + 1))..taken + lag + 1;
        if due.is_empty() {
            return Ok(());
        }
        let thread = self.thread.take().map_or_else(|| SamplingThread::start(sampler, policy, &self.cluster), Ok)?;
        let thread = self.thread.insert(thread);
        let weights = Arc::new(policy.weights()?);
        for batch in due {
            let examples = feed.data.examples(&feed.order.peek(batch).1)?;
            thread.submit(Prompts::new(feed, examples, batch + 1), weights.clone())?;
            self.draws.push_back(Draw { batch, steps: self.step - 1, answers: None });
        }
        Ok(())
    }

    /// Until all that are `wanted` have been drawn.
    fn wait(&mut self, wanted: impl Fn(&Draw) -> bool) -> Result<()> {
        let Some(thread) = &mut self.thread else { return Ok(()) };
        for _ in 0..std::mem::take(&mut self.discarded) {
            drop(thread.collect()?);
        }
        let count = self.draws.iter().rposition(wanted).map_or(0, |last| last + 1);
        for draw in self.draws.iter_mut().take(count).filter(|draw| draw.answers.is_none()) {
            draw.answers = Some(thread.collect()?.map_err(|error| format!("{error:#}")));
        }
        thread.wait_until_started()
    }
}

impl Source for Overlapped<'_> {
    fn next(&mut self, policy: &Model, rewards: &mut Rewards, step: &mut Step) -> Result<Batch> {
        let Self { sampled, queue } = self;
        let mut staleness = 0;
        let taken = sampled.feed.order.position;
        if std::mem::replace(&mut queue.step, step.number) != step.number {
            queue.draws.retain(|draw| draw.batch >= taken);
        }
        let mut batch = sampled.batch(policy, rewards, step, |sampled, _| {
            queue.fill(sampled, policy, taken)?;
            queue.wait(|draw| draw.batch == taken)?;
            let draw = queue.draws.iter().find(|draw| draw.batch == taken).context("a batch was not drawn")?;
            staleness = queue.step - 1 - draw.steps;
            draw.answers.clone().context("a batch was not drawn")?.map_err(|error| anyhow!(error))
        })?;
        batch.metrics.set("training/staleness", staleness as f64);
        Ok(batch)
    }

    fn report(&mut self, step: &mut Step) {
        self.sampled.report(step);
    }

    fn order(&mut self) -> &mut Order {
        self.sampled.order()
    }

    fn ahead(&mut self) -> Option<&mut dyn Ahead> {
        Some(&mut self.queue)
    }
}

impl Ahead for Queue {
    fn settle(&mut self) -> Result<()> {
        self.wait(|_| true)
    }

    fn discard(&mut self) {
        self.discarded += self.draws.drain(..).filter(|draw| draw.answers.is_none()).count();
    }

    /// What the checkpoint's own weights drew is left out, since they would draw the same again.
    fn save(&mut self, checkpoint: &Path, steps: usize, batches: usize) -> Result<()> {
        let is_wanted = |draw: &Draw| draw.batch >= batches && draw.steps < steps;
        self.wait(is_wanted)?;
        let mut draws = Vec::from_iter(self.draws.iter().filter(|draw| is_wanted(draw)));
        if let Some(failed) = draws.iter().position(|draw| matches!(draw.answers, Some(Err(_)))) {
            console::warn("sampling ahead has failed, so a run that resumes will draw that batch from newer weights");
            draws.truncate(failed);
        }
        let path = checkpoint.join(FILE);
        let write = || {
            let mut file = BufWriter::new(File::create(&path)?);
            ciborium::into_writer(&Stored { version: VERSION, draws }, &mut file)?;
            anyhow::Ok(file.flush()?)
        };
        let is_leader = self.cluster.ranks.world.is_leader();
        if is_leader { write().with_context(|| format!("cannot write {}", path.display())) } else { Ok(()) }
    }

    fn load(&mut self, checkpoint: &Path) -> Result<()> {
        let path = checkpoint.join(FILE);
        let read = || {
            let bytes = std::fs::read(&path)?;
            let Stored::<IgnoredAny> { version, .. } = ciborium::from_reader(&bytes[..])?;
            ensure!(
                version <= VERSION,
                "it has format version {version}, and this rlhf reads up to {VERSION}; upgrade rlhf"
            );
            Ok(ciborium::from_reader::<Stored<_>, _>(&bytes[..])?.draws)
        };
        self.draws = read().with_context(|| format!("cannot read {}", path.display()))?;
        // A batch with too many failed episodes would stop the run again, however well their cause was mended.
        let would_stop = |draw: &Draw| matches!(&draw.answers, Some(Ok(it)) if it.would_stop_the_run(self.max_failed));
        if let Some(failed) = self.draws.iter().position(would_stop) {
            console::warn(
                "episodes that were sampled ahead had failed, so their batch is sampled again, from newer weights",
            );
            self.draws.truncate(failed);
        }
        Ok(())
    }
}
