//! Runs the engine as a service. Other threads submit jobs, and the thread that owns the model batches them continuously.

use std::collections::HashMap;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::Result;
use rlhf_data::Tokenizer;
use rlhf_model::{
    Decoding, Engine, EngineConfig, Event, Model, Occupancy, Penalties, PromptLogProbs, Request, RequestId,
    SampledToken, StreamKey, Workload,
};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;

use crate::stop::StopStrings;

/// How often an idle engine checks whether it should stop.
const IDLE_POLL_INTERVAL: Duration = Duration::from_millis(10);

pub struct GenerationJob {
    pub prompt: Vec<u32>,
    /// The key of each response's random stream.
    pub stream_keys: Vec<StreamKey>,
    pub decoding: Decoding,
    pub penalties: Option<Arc<Penalties>>,
    /// Where to send the prompt's log-probabilities, if they were requested.
    pub prompt_log_probs: Option<oneshot::Sender<PromptLogProbs>>,
    pub stop: Vec<String>,
    /// This is dropped when the engine is done with the job.
    pub _guard: Box<dyn Send>,
}

/// Why a response ended.
#[derive(Clone, Copy, Debug, PartialEq)]
// RENAME: FinishReason
pub enum Finish {
    EndToken,
    StopString,
    Length,
}

/// A response's next token.
pub struct TokenEvent {
    pub event: Event,
    /// Why the response ended, if this is its last token.
    pub finish: Option<Finish>,
}

type Submitted = (GenerationJob, UnboundedSender<TokenEvent>);

/// The sending end of the job queue.
pub struct Generator(mpsc::Sender<Submitted>);

/// The receiving end of the job queue, for the thread that owns the model.
// RENAME: GenerationQueue
pub struct Queue(mpsc::Receiver<Submitted>);

struct ActiveJob<'a> {
    job: GenerationJob,
    progress: UnboundedSender<TokenEvent>,
    stop: StopStrings<'a>,
    responses: Vec<Vec<SampledToken>>,
    unfinished: usize,
}

pub fn channel() -> (Generator, Queue) {
    let (jobs, queue) = mpsc::channel();
    (Generator(jobs), Queue(queue))
}

impl Generator {
    /// Dropping the receiver cancels the job, and frees its pages.
    pub fn start(&self, job: GenerationJob) -> UnboundedReceiver<TokenEvent> {
        let (progress, receiver) = unbounded_channel();
        // If the engine has stopped, the receiver says so.
        let _ = self.0.send((job, progress));
        receiver
    }
}

impl Queue {
    #[deprecated(note = "write queue.run(model, tokenizer, config, workload, should_continue)")]
    pub fn work(
        self,
        (model, tokenizer): (&Model, &Tokenizer),
        config: EngineConfig,
        workload: Workload,
        should_continue: impl FnMut() -> Result<bool>,
    ) -> Result<Occupancy> {
        self.run(model, tokenizer, config, workload, should_continue)
    }

    /// Runs jobs until `should_continue` returns false. Every rank must call this. In a tensor-parallel group, only the
    /// first rank takes jobs, and the others follow it.
    pub fn run(
        self,
        model: &Model,
        tokenizer: &Tokenizer,
        config: EngineConfig,
        workload: Workload,
        mut should_continue: impl FnMut() -> Result<bool>,
    ) -> Result<Occupancy> {
        model.with_weights_held(|| {
            let mut engine = Engine::new(model, config, workload)?;
            if !model.ranks().tensor.is_leader() {
                return engine.follow(model);
            }
            engine.lead(model);
            let mut active: HashMap<RequestId, ActiveJob> = HashMap::new();
            while should_continue()? {
                let may_pause = engine.is_idle() && !engine.stand_by(model)?;
                let awaited = may_pause.then(|| self.0.recv_timeout(IDLE_POLL_INTERVAL).ok()).flatten();
                for (mut job, progress) in awaited.into_iter().chain(self.0.try_iter()) {
                    if let Some(sender) = job.prompt_log_probs.take().filter(|sender| !sender.is_closed()) {
                        // One who has left is noticed below.
                        let _ = sender.send(model.prompt_log_probs(&job.prompt, job.decoding.alternatives)?);
                    }
                    let id =
                        engine.submit(&Request { prompt: &job.prompt, streams: job.stream_keys.clone() }, job.decoding);
                    if let Some(penalties) = &job.penalties {
                        engine.penalize(id, penalties);
                    }
                    let stop = StopStrings::new(job.stop.clone(), tokenizer)?;
                    let unfinished = job.stream_keys.len();
                    active.insert(
                        id,
                        ActiveJob { job, progress, stop, responses: vec![Vec::new(); unfinished], unfinished },
                    );
                }
                for (id, left) in active.extract_if(|_, it| it.unfinished == 0 || it.progress.is_closed()) {
                    (0..left.job.stream_keys.len()).for_each(|index| engine.cancel((id, index)));
                }
                if !engine.is_idle() {
                    for event in engine.step(model)? {
                        active.get_mut(&event.id.0).map_or(Ok(()), |job| job.take(event, &mut engine))?;
                    }
                }
            }
            engine.finish(model)
        })
    }
}

impl ActiveJob<'_> {
    fn take(&mut self, event: Event, engine: &mut Engine) -> Result<()> {
        let tokens = &mut self.responses[event.id.1];
        tokens.push(event.sampled);
        let finish = match event {
            Event { is_end_token: true, .. } => Some(Finish::EndToken),
            _ if self.stop.should_stop(tokens)? => Some(Finish::StopString),
            Event { is_at_limit, .. } => is_at_limit.then_some(Finish::Length),
        };
        if finish.is_some() {
            engine.cancel(event.id);
            self.unfinished -= 1;
        }
        // One who has left is noticed before the next step.
        let _ = self.progress.send(TokenEvent { event, finish });
        Ok(())
    }
}
