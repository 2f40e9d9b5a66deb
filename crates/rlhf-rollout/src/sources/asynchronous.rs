//! Asynchronous rollouts: a background thread samples future batches while the trainer updates the policy.
//!
//! Whenever a step takes a batch, sampling starts for those of the next `rollout.lag` batches that are not yet queued,
//! from the weights of that moment. Which weights sample a batch therefore depends only on the step number, and never
//! on timing. A batch is scored when a step takes it.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use rlhf_data::{Batch, Example};
use rlhf_host::Instance;
use rlhf_model::{Cluster, Model};
use rlhf_rewards::Rewards;
use rlhf_settings::Settings;
use rlhf_track::{StepContext, console};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::online::{OnlineSource, Rollout, RolloutRequest};
use super::sampling_thread::SamplingThread;
use super::{AsyncRollouts, Source};
use crate::order::BatchOrder;

const CHECKPOINT_FILE: &str = "ahead.cbor";
/// Version 2 added the sampler's expert routes, and version 3 the batches' rows and the policy's turns.
const FORMAT_VERSION: u64 = 3;

pub struct AsyncSource<'a> {
    online: OnlineSource<'a>,
    /// The sampling thread's process groups and device streams.
    cluster: Arc<Cluster>,
    /// The thread is started when the first batch is queued.
    thread: Option<SamplingThread>,
    /// The batches, in order. Those that the current step has taken stay until the next step, because a checkpoint may
    /// still be written for the previous step.
    queue: VecDeque<QueuedBatch>,
    /// The number of the current step.
    step: usize,
    /// How many of the thread's next results belong to batches that were discarded.
    discarded_jobs: usize,
}

/// Checkpoints store this, so its serialized field names must not change.
#[derive(Clone, Serialize, Deserialize)]
struct QueuedBatch {
    /// The batch's position in the data order, counted from 0.
    #[serde(rename = "batch")]
    position: usize,
    /// The rows that were selected. Older versions have none, because they always took those of the data order.
    #[serde(default)]
    rows: Option<Vec<usize>>,
    /// Those rows, tokenized. A batch from a checkpoint does not have them.
    #[serde(skip)]
    examples: Option<Vec<Arc<Example>>>,
    /// The number of training steps that the sampling weights had taken.
    #[serde(rename = "steps")]
    policy_steps: usize,
    /// The rollout or the message of its error. It is `None` while the batch is being sampled.
    #[serde(rename = "answers")]
    result: Option<Result<Rollout, String>>,
}

/// The contents of the checkpoint file.
#[derive(Serialize, Deserialize)]
struct SavedQueue<Batches> {
    version: u64,
    #[serde(rename = "draws")]
    batches: Batches,
}

impl<'a> AsyncSource<'a> {
    /// `cluster` must share no process group or device stream with the trainer's.
    pub fn new(online: OnlineSource<'a>, cluster: Arc<Cluster>) -> Self {
        Self { online, cluster, thread: None, queue: VecDeque::new(), step: 0, discarded_jobs: 0 }
    }

    /// Returns how many batches to sample beyond the current one.
    fn lookahead(&self) -> usize {
        let Settings { rollout, checkpoint, algorithm, .. } = self.online.feed.settings;
        // Batches past the last step are sampled only if they can be used: by a run that is resumed and made longer, or
        // to replace groups that dynamic sampling filters out.
        let may_be_resumed = checkpoint.at_end || checkpoint.every.is_some() || checkpoint.best.is_some();
        if may_be_resumed || algorithm.filter_groups.enable {
            return rollout.lag;
        }
        let steps_left = self.online.feed.order.steps.saturating_sub(self.step);
        rollout.lag.min(steps_left)
    }

    /// Queues the batch at `position` and the following ones, unless they are queued already.
    fn fill_queue(&mut self, policy: &Model, position: usize) -> Result<()> {
        let first = match self.queue.back() {
            Some(last_queued) => position.max(last_queued.position + 1),
            None => position,
        };
        let last = position + self.lookahead();
        if first > last {
            return Ok(());
        }
        let thread = match &mut self.thread {
            Some(thread) => thread,
            None => self.thread.insert(SamplingThread::start(&self.online.sampler, policy, &self.cluster)?),
        };
        let weights = Arc::new(policy.replica_weights()?);
        let feed = &mut self.online.feed;
        for position in first..=last {
            let rows = feed.select_rows(position)?;
            let examples = feed.examples(&rows)?;
            thread.submit(RolloutRequest::new(feed, examples.clone(), position + 1), weights.clone())?;
            self.queue.push_back(QueuedBatch {
                position,
                rows: Some(rows),
                examples: Some(examples),
                policy_steps: self.step - 1,
                result: None,
            });
        }
        Ok(())
    }

    /// Waits until every batch for which `is_needed` is true has been sampled.
    fn wait_for(&mut self, is_needed: impl Fn(&QueuedBatch) -> bool) -> Result<()> {
        let Some(thread) = &mut self.thread else { return Ok(()) };
        for _ in 0..std::mem::take(&mut self.discarded_jobs) {
            drop(thread.next_result()?);
        }
        // Results arrive in order, so those before the last needed one are collected too.
        let count = self.queue.iter().rposition(is_needed).map_or(0, |last| last + 1);
        for batch in self.queue.iter_mut().take(count) {
            if batch.result.is_none() {
                batch.result = Some(thread.next_result()?.map_err(|error| format!("{error:#}")));
            }
        }
        thread.wait_until_weights_are_loaded()
    }
}

impl Source for AsyncSource<'_> {
    fn next(&mut self, policy: &Model, rewards: &mut Rewards, step: &mut StepContext) -> Result<Batch> {
        let (epoch, position) = self.online.feed.advance(step)?;
        if self.step != step.number {
            self.step = step.number;
            self.queue.retain(|queued| queued.position >= position);
        }
        self.fill_queue(policy, position)?;
        self.wait_for(|queued| queued.position == position)?;

        let queued = self.queue.iter().find(|queued| queued.position == position).context("a batch was not sampled")?;
        let rollout = match queued.result.clone().context("a batch was not sampled")? {
            Ok(rollout) => rollout,
            Err(message) => bail!(message),
        };
        let staleness = self.step - 1 - queued.policy_steps;
        let feed = &mut self.online.feed;
        let examples = match (&queued.examples, &queued.rows) {
            (Some(examples), _) => examples.clone(),
            (None, Some(rows)) => feed.examples(rows)?,
            (None, None) => {
                let (_, rows) = feed.order.peek(position);
                feed.examples(&rows)?
            }
        };
        let request = RolloutRequest::new(feed, examples, position + 1);
        let mut batch = self.online.score_rollout(&request, rollout, epoch, rewards, step)?;
        batch.metrics.set("training/staleness", staleness as f64);
        Ok(batch)
    }

    fn report(&mut self, step: &mut StepContext) {
        self.online.report(step);
    }

    fn order(&mut self) -> &mut BatchOrder {
        self.online.order()
    }

    fn curriculum(&mut self) -> Option<&mut Instance> {
        self.online.curriculum()
    }

    fn async_rollouts(&mut self) -> Option<&mut dyn AsyncRollouts> {
        Some(self)
    }
}

impl AsyncRollouts for AsyncSource<'_> {
    fn wait_until_idle(&mut self) -> Result<()> {
        self.wait_for(|_| true)
    }

    fn discard(&mut self) {
        self.discarded_jobs += self.queue.iter().filter(|queued| queued.result.is_none()).count();
        self.queue.clear();
    }

    fn save(&mut self, checkpoint: &Path, steps: usize, batches: usize) -> Result<()> {
        // A batch that the checkpoint's own weights sampled is not saved, because a resumed run samples it again
        // identically.
        let must_be_saved = |queued: &QueuedBatch| queued.position >= batches && queued.policy_steps < steps;
        self.wait_for(must_be_saved)?;
        let mut saved = Vec::from_iter(self.queue.iter().filter(|queued| must_be_saved(queued)));
        if let Some(failed) = saved.iter().position(|queued| matches!(queued.result, Some(Err(_)))) {
            console::warn(
                "an asynchronous rollout has failed, so a resumed run will sample that batch again, from newer weights",
            );
            saved.truncate(failed);
        }
        if self.cluster.ranks.world.is_leader() {
            let path = checkpoint.join(CHECKPOINT_FILE);
            write_queue(&path, saved).with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    }

    fn load(&mut self, checkpoint: &Path) -> Result<()> {
        let path = checkpoint.join(CHECKPOINT_FILE);
        self.queue = read_queue(&path).with_context(|| format!("cannot read {}", path.display()))?;
        // A batch with too many failed episodes would stop the run again, even if the user has fixed their cause.
        let max_failed = self.online.feed.settings.reward.max_failed;
        let would_stop_the_run = |queued: &QueuedBatch| match &queued.result {
            Some(Ok(rollout)) => rollout.has_too_many_failures(max_failed),
            _ => false,
        };
        if let Some(failed) = self.queue.iter().position(would_stop_the_run) {
            console::warn(
                "episodes of an asynchronous rollout had failed, so their batch is sampled again, from newer weights",
            );
            self.queue.truncate(failed);
        }
        Ok(())
    }
}

fn write_queue(path: &Path, batches: Vec<&QueuedBatch>) -> Result<()> {
    let mut file = BufWriter::new(File::create(path)?);
    ciborium::into_writer(&SavedQueue { version: FORMAT_VERSION, batches }, &mut file)?;
    Ok(file.flush()?)
}

fn read_queue(path: &Path) -> Result<VecDeque<QueuedBatch>> {
    let bytes = std::fs::read(path)?;
    // The version is read first, because the batches of a newer format might not parse.
    let SavedQueue::<IgnoredAny> { version, .. } = ciborium::from_reader(&bytes[..])?;
    ensure!(
        version <= FORMAT_VERSION,
        "it has format version {version}, and this rlhf reads up to {FORMAT_VERSION}; upgrade rlhf"
    );
    let saved: SavedQueue<VecDeque<QueuedBatch>> = ciborium::from_reader(&bytes[..])?;
    Ok(saved.batches)
}
