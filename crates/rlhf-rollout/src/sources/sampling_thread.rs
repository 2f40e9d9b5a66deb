//! The background thread for asynchronous rollouts. It samples one batch after another, on a replica of the policy.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;

use anyhow::{Context, Result};
use rlhf_model::{Cluster, Model, ReplicaWeights};

use super::online::{Rollout, RolloutRequest};
use crate::sampler::Sampler;

const THREAD_STOPPED: &str = "the thread for asynchronous rollouts has stopped";

struct RolloutJob {
    request: RolloutRequest,
    /// A snapshot of the trainer's weights.
    weights: Arc<ReplicaWeights>,
}

pub(super) struct SamplingThread {
    /// Dropping this sender ends the thread after its queued jobs.
    jobs: Option<Sender<RolloutJob>>,
    results: Receiver<Result<Rollout>>,
    /// This receives a message each time that the replica has loaded a job's weights.
    weights_loaded: Receiver<()>,
    submitted_jobs: usize,
    loaded_jobs: usize,
    collected_jobs: usize,
    cancel_flag: Arc<AtomicBool>,
    /// The thread is joined only in a run with one rank. With several, it may be waiting in a collective for ranks that
    /// have exited, so it is left to end with the process.
    handle: Option<JoinHandle<()>>,
}

impl SamplingThread {
    /// No other thread may use `cluster`.
    pub fn start(sampler: &Sampler, policy: &Model, cluster: &Arc<Cluster>) -> Result<Self> {
        let replica = policy.replica(cluster)?;
        let cancel_flag = Arc::<AtomicBool>::default();
        let sampler = sampler.for_thread(cluster.clone(), cancel_flag.clone());
        let (jobs, job_receiver) = channel();
        let (result_sender, results) = channel();
        let (loaded_sender, weights_loaded) = channel();
        let run_jobs = move || {
            for RolloutJob { request, weights } in job_receiver {
                let loaded = replica.set_weights(&weights);
                drop(weights);
                if loaded_sender.send(()).is_err() {
                    break;
                }
                let result = loaded.and_then(|()| request.sample(&sampler, &replica));
                if result_sender.send(result).is_err() {
                    break;
                }
            }
        };
        // Sampling has its own thread pool, so that the small tasks of a decode step never queue behind training's
        // large ones.
        let pool = rayon::ThreadPoolBuilder::new().num_threads(rayon::current_num_threads()).build()?;
        let handle = std::thread::Builder::new().name("sampling".into()).spawn(move || pool.install(run_jobs))?;
        Ok(Self {
            jobs: Some(jobs),
            results,
            weights_loaded,
            submitted_jobs: 0,
            loaded_jobs: 0,
            collected_jobs: 0,
            cancel_flag,
            handle: (cluster.ranks.world.size() == 1).then_some(handle),
        })
    }

    pub fn submit(&mut self, request: RolloutRequest, weights: Arc<ReplicaWeights>) -> Result<()> {
        self.submitted_jobs += 1;
        let jobs = self.jobs.as_ref().context(THREAD_STOPPED)?;
        jobs.send(RolloutJob { request, weights }).ok().context(THREAD_STOPPED)
    }

    /// Waits for the result of the oldest job that has not been collected. The outer error means that the thread has
    /// stopped.
    pub fn next_result(&mut self) -> Result<Result<Rollout>> {
        self.collected_jobs += 1;
        self.results.recv().context(THREAD_STOPPED)
    }

    /// Waits until the oldest job that has not been collected has released its snapshot of the weights, so that
    /// training can use that memory.
    pub fn wait_until_weights_are_loaded(&mut self) -> Result<()> {
        while self.loaded_jobs < self.submitted_jobs.min(self.collected_jobs + 1) {
            self.weights_loaded.recv().context(THREAD_STOPPED)?;
            self.loaded_jobs += 1;
        }
        Ok(())
    }
}

impl Drop for SamplingThread {
    fn drop(&mut self) {
        self.jobs = None;
        if let Some(handle) = self.handle.take() {
            self.cancel_flag.store(true, Ordering::Relaxed);
            // If the thread panicked, that has already been reported.
            let _ = handle.join();
        }
    }
}
