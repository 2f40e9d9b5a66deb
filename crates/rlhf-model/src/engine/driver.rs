//! Runs an [`Engine`] for a caller: it owns the engine's lifetime, applies stop conditions, and cancels responses.
//!
//! Batch sampling ([`Model::generate`]) and the inference server both go through [`Driver`], so a response ends for the
//! same reasons in both.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use rayon::prelude::*;
use rlhf_kernels::{SampledToken, TokenMask};

use crate::engine::Engine;
use crate::engine::penalties::Penalties;
use crate::engine::request::{
    DecodingParams, EngineConfig, EngineEvent, EngineRequest, EngineStats, RequestId, ResponseId, Workload,
};
use crate::model::Model;
use crate::pass::routes::SampledRoutes;

pub struct DriverConfig {
    pub engine: EngineConfig,
    pub workload: Workload,
    /// Whether to record the experts that an MoE model chooses, so that the trainer can replay them.
    pub record_routes: bool,
}

/// What an engine returns besides its tokens.
#[derive(Default)]
pub struct EngineReport {
    pub stats: EngineStats,
    /// The routes of this rank's tokens. It is empty unless they were recorded.
    pub routes: SampledRoutes,
}

/// Tells whether a response that consists of these tokens has reached a stop string.
pub type StopCondition<'a> = Box<dyn Fn(&[SampledToken]) -> Result<bool> + 'a>;

/// Takes a constrained response's new token, and returns the mask for its next one.
pub type NextMask = Box<dyn FnMut(u32) -> Result<TokenMask> + Send>;

/// Why a response ended. If several reasons hold, the first in this list is reported.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FinishReason {
    EndToken,
    StopString,
    Length,
}

/// A new token of one response.
pub struct ResponseUpdate {
    pub event: EngineEvent,
    /// The whole response, if this token is its last.
    pub finished: Option<FinishedResponse>,
    /// Why no mask could be computed after this token. The response's whole request has then been cancelled.
    pub failure: Option<String>,
}

pub struct FinishedResponse {
    pub tokens: Vec<SampledToken>,
    pub reason: FinishReason,
}

/// A request that still has unfinished responses.
struct ActiveRequest<'a> {
    stop: Option<StopCondition<'a>>,
    /// The tokens so far of each response. A finished response's entry is `None`.
    responses: Vec<Option<Vec<SampledToken>>>,
    unfinished: usize,
    /// This has an entry for each response if the request is constrained, and is empty otherwise.
    next_masks: Vec<Option<NextMask>>,
}

/// A running engine, with the responses that it is generating.
pub struct Driver<'a> {
    model: &'a Model,
    engine: Engine,
    requests: HashMap<RequestId, ActiveRequest<'a>>,
}

impl<'a> Driver<'a> {
    /// Starts an engine, lets `work` submit requests and step it, and then frees its KV cache.
    ///
    /// Every rank calls this together. The ranks of a tensor-parallel group must make the same calls in `work`.
    pub fn run(
        model: &'a Model,
        config: DriverConfig,
        work: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<EngineReport> {
        model.with_weights_held(|| {
            let mut engine = Engine::new(model, config.engine, config.workload)?;
            if config.record_routes {
                engine.record_routes(model);
            }
            let mut driver = Self { model, engine, requests: HashMap::new() };
            work(&mut driver)?;
            let routes = driver.engine.take_routes();
            let stats = driver.engine.finish(model)?;
            Ok(EngineReport { stats, routes })
        })
    }

    /// Like [`run`](Self::run), for requests whose timing differs between ranks, such as a server's. Only the first
    /// rank of each tensor-parallel group calls `work`, and the other ranks repeat its commands.
    pub fn run_on_leader(
        model: &'a Model,
        config: DriverConfig,
        work: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<EngineReport> {
        Self::run(model, config, |driver| {
            if model.ranks().tensor.is_leader() {
                driver.engine.lead(model);
                work(driver)
            } else {
                driver.engine.follow(model)
            }
        })
    }

    /// Queues a request. Its responses end at an end token, at `stop`, or at the length limit.
    pub fn submit(
        &mut self,
        request: &EngineRequest,
        decoding: DecodingParams,
        stop: Option<StopCondition<'a>>,
    ) -> RequestId {
        let id = self.engine.submit(request, decoding);
        let count = request.streams.len();
        if count > 0 {
            let responses = vec![Some(Vec::new()); count];
            self.requests.insert(id, ActiveRequest { stop, responses, unfinished: count, next_masks: Vec::new() });
        }
        id
    }

    /// Sets the penalties of a request that was submitted since the last step. Penalties are not sent to other ranks,
    /// so they cannot be used with tensor parallelism.
    pub fn set_penalties(&mut self, id: RequestId, penalties: &Arc<Penalties>) {
        self.engine.set_penalties(id, penalties);
    }

    /// Constrains a request that was submitted since the last step. `next_masks` has an entry for each response.
    pub fn constrain(&mut self, id: RequestId, first_mask: &TokenMask, next_masks: Vec<NextMask>) {
        let Some(request) = self.requests.get_mut(&id) else { return };
        for index in 0..next_masks.len() {
            self.engine.set_mask((id, index), first_mask.clone());
        }
        request.next_masks = next_masks.into_iter().map(Some).collect();
    }

    /// Ends the unfinished responses of a request and frees their pages. They produce no further updates.
    pub fn cancel(&mut self, id: RequestId) {
        if let Some(request) = self.requests.remove(&id) {
            for index in 0..request.responses.len() {
                self.engine.cancel((id, index));
            }
        }
    }

    /// Whether a request still has unfinished responses.
    pub fn is_active(&self, id: RequestId) -> bool {
        self.requests.contains_key(&id)
    }

    /// Whether every submitted response has ended.
    pub fn is_idle(&self) -> bool {
        self.engine.is_idle()
    }

    /// Takes part in the next forward pass of any rank that needs this rank's shards or experts, and returns whether
    /// there was one. An idle driver that expects more requests must call this regularly.
    pub fn serve_other_ranks(&mut self) -> Result<bool> {
        self.engine.serve_other_ranks(self.model)
    }

    /// Runs one prefill or decode step, and returns the new tokens.
    pub fn step(&mut self) -> Result<Vec<ResponseUpdate>> {
        let events = self.engine.step(self.model)?;
        let mut updates = Vec::with_capacity(events.len());
        for event in events {
            let (request_id, index) = event.id;
            let Some(request) = self.requests.get_mut(&request_id) else { continue };
            // One step may accept several draft tokens, of which those after a stop string are dropped here.
            let Some(tokens) = &mut request.responses[index] else { continue };
            tokens.push(event.sampled);
            let mut finished = None;
            if let Some(reason) = finish_reason(&event, tokens, request.stop.as_ref())? {
                finished = Some(FinishedResponse { tokens: std::mem::take(tokens), reason });
                request.responses[index] = None;
                self.engine.cancel(event.id);
                request.unfinished -= 1;
                if request.unfinished == 0 {
                    self.requests.remove(&request_id);
                }
            }
            updates.push(ResponseUpdate { event, finished, failure: None });
        }
        self.advance_masks(&mut updates);
        Ok(updates)
    }

    /// Computes, in parallel, the next mask of each constrained response that has a new token.
    fn advance_masks(&mut self, updates: &mut [ResponseUpdate]) {
        let mut constrained = Vec::new();
        for update in updates.iter_mut().filter(|update| update.finished.is_none()) {
            if let Some(next_mask) = self.next_mask_of(update.event.id).and_then(Option::take) {
                constrained.push((update, next_mask));
            }
        }
        let masks: Vec<Result<TokenMask>> =
            constrained.par_iter_mut().map(|(update, next_mask)| next_mask(update.event.sampled.token)).collect();
        for ((update, next_mask), mask) in constrained.into_iter().zip(masks) {
            let id = update.event.id;
            match mask {
                Ok(mask) => self.engine.set_mask(id, mask),
                Err(error) => {
                    update.failure = Some(format!("{error:#}"));
                    self.cancel(id.0);
                }
            }
            if let Some(slot) = self.next_mask_of(id) {
                *slot = Some(next_mask);
            }
        }
    }

    fn next_mask_of(&mut self, (request, index): ResponseId) -> Option<&mut Option<NextMask>> {
        self.requests.get_mut(&request)?.next_masks.get_mut(index)
    }
}

/// Why the token of `event`, which is the last of `tokens`, ends its response, if it does.
fn finish_reason(
    event: &EngineEvent,
    tokens: &[SampledToken],
    stop: Option<&StopCondition>,
) -> Result<Option<FinishReason>> {
    if event.is_end_token {
        return Ok(Some(FinishReason::EndToken));
    }
    if let Some(stop) = stop
        && stop(tokens)?
    {
        return Ok(Some(FinishReason::StopString));
    }
    Ok(event.is_at_limit.then_some(FinishReason::Length))
}
