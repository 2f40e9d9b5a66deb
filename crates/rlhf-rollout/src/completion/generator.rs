//! The engine as a service: other threads hand it jobs, and the thread that owns the model works on them all at once.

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

use crate::stop::StopTexts;

/// How often an idle engine asks whether to go on.
const PAUSE: Duration = Duration::from_millis(10);

pub struct Job {
    pub prompt: Vec<u32>,
    /// One for each response.
    pub streams: Vec<StreamKey>,
    pub decoding: Decoding,
    pub penalties: Option<Arc<Penalties>>,
    /// Where to send them, if they are wanted.
    pub prompt_log_probs: Option<oneshot::Sender<PromptLogProbs>>,
    pub stop: Vec<String>,
    /// Dropped once the engine is done with the job.
    pub _guard: Box<dyn Send>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Finish {
    EndToken,
    StopText,
    Length,
}

/// A response's next token.
pub type Progress = (Event, Option<Finish>);
type Submitted = (Job, UnboundedSender<Progress>);

pub struct Generator(mpsc::Sender<Submitted>);

pub struct Queue(mpsc::Receiver<Submitted>);

struct Active<'a> {
    job: Job,
    progress: UnboundedSender<Progress>,
    stop: StopTexts<'a>,
    responses: Vec<Vec<SampledToken>>,
    unfinished: usize,
}

pub fn channel() -> (Generator, Queue) {
    let (jobs, queue) = mpsc::channel();
    (Generator(jobs), Queue(queue))
}

impl Generator {
    /// Dropping the receiver cancels the job, and frees its pages.
    pub fn start(&self, job: Job) -> UnboundedReceiver<Progress> {
        let (progress, receiver) = unbounded_channel();
        // If the engine has stopped, the receiver says so.
        let _ = self.0.send((job, progress));
        receiver
    }
}

impl Queue {
    /// Works on jobs for as long as `goes_on` says. Every rank calls it at once. Of those that split each matrix, only
    /// the first takes jobs.
    pub fn work(
        self,
        (model, tokenizer): (&Model, &Tokenizer),
        config: EngineConfig,
        workload: Workload,
        mut goes_on: impl FnMut() -> Result<bool>,
    ) -> Result<Occupancy> {
        model.with_weights_held(|| {
            let mut engine = Engine::new(model, config, workload)?;
            if !model.ranks().tensor.is_leader() {
                return engine.follow(model);
            }
            engine.lead(model);
            let mut active: HashMap<RequestId, Active> = HashMap::new();
            while goes_on()? {
                let may_pause = engine.is_idle() && !engine.stand_by(model)?;
                let awaited = may_pause.then(|| self.0.recv_timeout(PAUSE).ok()).flatten();
                for (mut job, progress) in awaited.into_iter().chain(self.0.try_iter()) {
                    if let Some(sender) = job.prompt_log_probs.take().filter(|sender| !sender.is_closed()) {
                        // One who has left is noticed below.
                        let _ = sender.send(model.prompt_log_probs(&job.prompt, job.decoding.alternatives)?);
                    }
                    let id =
                        engine.submit(&Request { prompt: &job.prompt, streams: job.streams.clone() }, job.decoding);
                    if let Some(penalties) = &job.penalties {
                        engine.penalize(id, penalties);
                    }
                    let stop = StopTexts::new(job.stop.clone(), tokenizer)?;
                    let unfinished = job.streams.len();
                    active.insert(
                        id,
                        Active { job, progress, stop, responses: vec![Vec::new(); unfinished], unfinished },
                    );
                }
                for (id, left) in active.extract_if(|_, it| it.unfinished == 0 || it.progress.is_closed()) {
                    (0..left.job.streams.len()).for_each(|index| engine.cancel((id, index)));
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

impl Active<'_> {
    fn take(&mut self, event: Event, engine: &mut Engine) -> Result<()> {
        let tokens = &mut self.responses[event.id.1];
        tokens.push(event.sampled);
        let finish = match event {
            Event { is_end_token: true, .. } => Some(Finish::EndToken),
            _ if self.stop.end(tokens)? => Some(Finish::StopText),
            Event { is_at_limit, .. } => is_at_limit.then_some(Finish::Length),
        };
        if finish.is_some() {
            engine.cancel(event.id);
            self.unfinished -= 1;
        }
        // One who has left is noticed before the next step.
        let _ = self.progress.send((event, finish));
        Ok(())
    }
}
