//! Runs the engine as a service. Other threads submit jobs, and the thread that owns the model batches them
//! continuously.

use std::collections::HashMap;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::Result;
use rlhf_data::Tokenizer;
pub use rlhf_model::FinishReason;
use rlhf_model::{
    DecodingParams, Driver, DriverConfig, EngineEvent, EngineReport, EngineRequest, Model, Penalties, PromptLogProbs,
    RequestId, ResponseUpdate, StreamKey,
};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;

use crate::constraint::Constraint;
use crate::stop::StopStrings;

/// How often an idle engine checks whether it should stop.
const IDLE_POLL_INTERVAL: Duration = Duration::from_millis(10);

pub struct GenerationJob {
    pub prompt: Vec<u32>,
    /// The key of each response's random stream.
    pub stream_keys: Vec<StreamKey>,
    pub decoding: DecodingParams,
    pub penalties: Option<Arc<Penalties>>,
    pub constraint: Option<Constraint>,
    /// Where to send the prompt's log-probabilities, if they were requested.
    pub prompt_log_probs: Option<oneshot::Sender<PromptLogProbs>>,
    pub stop: Vec<String>,
    /// This is dropped when the engine is done with the job.
    pub _guard: Box<dyn Send>,
}

/// A response's next token.
pub struct TokenEvent {
    pub event: EngineEvent,
    /// Why the response ended, if this is its last token.
    pub finish: Option<FinishReason>,
    /// Why the response's grammar cannot be followed past this token. The job has then been cancelled.
    pub failure: Option<String>,
}

/// A job, with the channel that its tokens are sent to.
struct SubmittedJob {
    job: GenerationJob,
    events: UnboundedSender<TokenEvent>,
}

/// The sending end of the job queue.
pub struct Generator(mpsc::Sender<SubmittedJob>);

/// The receiving end of the job queue, for the thread that owns the model.
pub struct GenerationQueue {
    jobs: mpsc::Receiver<SubmittedJob>,
    /// A job that has been received, and not yet submitted to the engine.
    next_job: Option<SubmittedJob>,
}

pub fn channel() -> (Generator, GenerationQueue) {
    let (jobs, queue) = mpsc::channel();
    (Generator(jobs), GenerationQueue { jobs: queue, next_job: None })
}

impl Generator {
    /// Dropping the receiver cancels the job, and frees its pages.
    pub fn start(&self, job: GenerationJob) -> UnboundedReceiver<TokenEvent> {
        let (events, receiver) = unbounded_channel();
        // If the engine has stopped, the job is dropped and the receiver reports a closed channel.
        let _ = self.0.send(SubmittedJob { job, events });
        receiver
    }
}

impl GenerationQueue {
    /// Blocks until there is a job. Returns false if the service was dropped first.
    pub fn wait_for_job(&mut self) -> bool {
        self.next_job = self.next_job.take().or_else(|| self.jobs.recv().ok());
        self.next_job.is_some()
    }

    /// Runs jobs until `should_continue` returns false. Every rank must call this. In a tensor-parallel group, only the
    /// first rank takes jobs, and the others follow it.
    pub fn serve(
        mut self,
        model: &Model,
        tokenizer: &Tokenizer,
        config: DriverConfig,
        mut should_continue: impl FnMut() -> Result<bool>,
    ) -> Result<EngineReport> {
        Driver::run_on_leader(model, config, |driver| {
            let mut active: HashMap<RequestId, SubmittedJob> = HashMap::new();
            while should_continue()? {
                if self.next_job.is_none() && driver.is_idle() && !driver.serve_other_ranks()? {
                    self.next_job = self.jobs.recv_timeout(IDLE_POLL_INTERVAL).ok();
                }
                for mut submitted in self.next_job.take().into_iter().chain(self.jobs.try_iter()) {
                    let id = submit(driver, &mut submitted.job, model, tokenizer)?;
                    active.insert(id, submitted);
                }
                // Drop the jobs that have finished, and cancel those whose clients have gone.
                active.retain(|&id, submitted| {
                    if submitted.events.is_closed() {
                        driver.cancel(id);
                    }
                    driver.is_active(id)
                });
                if driver.is_idle() {
                    continue;
                }
                for ResponseUpdate { event, finished, failure } in driver.step()? {
                    let (id, _) = event.id;
                    if let Some(submitted) = active.get(&id) {
                        let finish = finished.map(|response| response.reason);
                        // If the client has gone, its job is cancelled before the next step.
                        let _ = submitted.events.send(TokenEvent { event, finish, failure });
                    }
                }
            }
            Ok(())
        })
    }
}

/// Scores the job's prompt if that was requested, and queues its responses.
fn submit<'a>(
    driver: &mut Driver<'a>,
    job: &mut GenerationJob,
    model: &Model,
    tokenizer: &'a Tokenizer,
) -> Result<RequestId> {
    if let Some(sender) = job.prompt_log_probs.take()
        && !sender.is_closed()
    {
        // If the client has gone, its job is cancelled before the next step.
        let _ = sender.send(model.prompt_log_probs(&job.prompt, job.decoding.alternatives)?);
    }
    let stop_strings = StopStrings::new(job.stop.clone(), tokenizer)?;
    let request = EngineRequest { prompt: &job.prompt, streams: job.stream_keys.clone() };
    let id = driver.submit(&request, job.decoding, Some(Box::new(move |tokens| stop_strings.should_stop(tokens))));
    if let Some(penalties) = &job.penalties {
        driver.set_penalties(id, penalties);
    }
    if let Some(constraint) = job.constraint.take() {
        driver.constrain(id, &constraint.first_mask, job.stream_keys.iter().map(|_| constraint.next_mask()).collect());
    }
    Ok(id)
}
