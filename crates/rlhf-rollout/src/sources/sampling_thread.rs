//! A thread that samples batches in turn, on a replica of the policy.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;

use anyhow::{Context, Result};
use rlhf_model::{Cluster, Model, Weights};

use super::sampled::{Answers, Prompts};
use crate::sampler::Sampler;

pub(super) struct SamplingThread {
    jobs: Option<Sender<(Prompts, Arc<Weights>)>>,
    results: Receiver<Result<Answers>>,
    /// Has a message for each job whose weights the replica has taken.
    starts: Receiver<()>,
    /// Counts of jobs.
    submitted: usize,
    started: usize,
    collected: usize,
    is_abandoned: Arc<AtomicBool>,
    /// On one rank. One of several may be waiting for others that are gone, and ends with the process.
    to_join: Option<JoinHandle<()>>,
}

impl SamplingThread {
    /// The `cluster` is for this thread alone.
    pub fn start(sampler: &Sampler, policy: &Model, cluster: &Arc<Cluster>) -> Result<Self> {
        let replica = policy.replica(cluster)?;
        let is_abandoned = Arc::<AtomicBool>::default();
        let sampler = sampler.beside(cluster.clone(), is_abandoned.clone());
        let (jobs, queue) = channel::<(Prompts, Arc<Weights>)>();
        let (done, results) = channel();
        let (has_started, starts) = channel();
        // Threads of its own, so that a decoding step's small tasks never queue behind training's large ones.
        let pool = rayon::ThreadPoolBuilder::new().num_threads(rayon::current_num_threads()).build()?;
        let work = move || {
            for (prompts, weights) in queue {
                let is_ready = replica.set_weights(&weights);
                drop(weights);
                if has_started.send(()).is_err()
                    || done.send(is_ready.and_then(|()| prompts.answer(&sampler, &replica))).is_err()
                {
                    break;
                }
            }
        };
        let thread = std::thread::Builder::new().name("sampling".into()).spawn(move || pool.install(work))?;
        Ok(Self {
            jobs: Some(jobs),
            results,
            starts,
            submitted: 0,
            started: 0,
            collected: 0,
            is_abandoned,
            to_join: Some(thread).filter(|_| cluster.ranks.world.size() == 1),
        })
    }

    pub fn submit(&mut self, prompts: Prompts, weights: Arc<Weights>) -> Result<()> {
        self.submitted += 1;
        self.jobs.as_ref().and_then(|jobs| jobs.send((prompts, weights)).ok()).context(STOPPED)
    }

    /// The outcome of the oldest job that has not been collected.
    pub fn collect(&mut self) -> Result<Result<Answers>> {
        self.collected += 1;
        self.results.recv().context(STOPPED)
    }

    /// Waits until the oldest job that has not been collected has let go of its snapshot of the weights, whose memory
    /// training then has.
    pub fn wait_until_started(&mut self) -> Result<()> {
        while self.started < self.submitted.min(self.collected + 1) {
            self.starts.recv().context(STOPPED)?;
            self.started += 1;
        }
        Ok(())
    }
}

const STOPPED: &str = "the thread that samples ahead has stopped";

impl Drop for SamplingThread {
    fn drop(&mut self) {
        self.jobs = None;
        if let Some(thread) = self.to_join.take() {
            self.is_abandoned.store(true, Ordering::Relaxed);
            // If it has panicked, that was reported.
            let _ = thread.join();
        }
    }
}
