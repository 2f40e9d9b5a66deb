//! Samples a batch of requests to its end, on an engine of its own.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use rlhf_kernels::SampledToken;
use serde::{Deserialize, Serialize};

use crate::engine::Engine;
use crate::engine::request::{Decoding, EngineConfig, Event, Occupancy, Request, RequestId, Workload};
use crate::model::Model;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Completion {
    pub tokens: Vec<SampledToken>,
    /// Whether it reached the limit without ending.
    pub truncated: bool,
}

/// Says whether a response ends with these tokens, besides by an end token.
pub type Stop<'a> = &'a dyn Fn(&[SampledToken]) -> Result<bool>;

/// What ends a response, besides an end token and the limit on new tokens.
#[derive(Clone, Copy, Default)]
pub struct Ending<'a> {
    pub stop: Option<Stop<'a>>,
    /// Of a prompt and its response together.
    pub max_length: Option<usize>,
}

impl Model {
    /// [`sample_until`](Self::sample_until), where only end tokens end a response.
    pub fn sample(
        &self,
        requests: &[Request],
        config: &EngineConfig,
        progress: &dyn Fn(usize) -> Result<()>,
    ) -> Result<Vec<Completion>> {
        self.sample_until(requests, config, Ending::default(), progress, |_, it| it).map(|(completions, _)| completions)
    }

    /// What `keep` makes of each response as it ends, for each request in turn. `progress` is told how many of the most
    /// possible tokens are settled, and stops the sampling by failing.
    /// Every rank calls it at once, with requests of its own or none.
    pub fn sample_until<T>(
        &self,
        requests: &[Request],
        config: &EngineConfig,
        Ending { stop, max_length }: Ending,
        progress: &dyn Fn(usize) -> Result<()>,
        keep: impl Fn(RequestId, Completion) -> T,
    ) -> Result<(Vec<T>, Occupancy)> {
        ensure!(config.max_new_tokens > 0 && requests.iter().all(|r| !r.streams.is_empty()), "nothing to sample");
        self.with_weights_held(|| {
            let Some(longest_prompt) = requests.iter().map(|request| request.prompt.len()).max() else {
                return self.serve_without_requests(config).map(|()| Default::default());
            };
            let groups = requests.iter().map(|request| request.streams.len());
            let alone = requests.iter().map(|it| config.most_tokens(it.prompt.len(), 1, it.streams.len())).sum();
            let tokens =
                config.most_tokens(longest_prompt, requests.len(), groups.clone().max().unwrap_or(1)).min(alone);
            let longest = config.tokens_for_one(longest_prompt);
            let responses = groups.sum();
            let workload = Workload { longest, responses, tokens, may_cancel: stop.is_some(), keeps_prefixes: false };
            let mut engine = Engine::new(self, config.clone(), workload)?;
            for request in requests {
                let room = max_length.unwrap_or(usize::MAX).saturating_sub(request.prompt.len());
                engine.submit(
                    request,
                    Decoding { max_new_tokens: room.clamp(1, config.max_new_tokens), ..config.decoding() },
                );
            }

            let mut running = BTreeMap::<_, Vec<_>>::new();
            let mut ended = BTreeMap::new();
            let mut settled = 0;
            while !engine.is_idle() {
                for Event { id, sampled, is_end_token, is_at_limit, .. } in engine.step(self)? {
                    let tokens = running.entry(id).or_default();
                    tokens.push(sampled);
                    settled += 1;
                    let ends = is_end_token || stop.map_or(Ok(false), |stop| stop(tokens))?;
                    if ends || is_at_limit {
                        engine.cancel(id);
                        settled += config.max_new_tokens - tokens.len();
                        let tokens = running.remove(&id).unwrap_or_default();
                        ended.insert(id, keep(id.0, Completion { tokens, truncated: !ends }));
                    }
                }
                progress(settled)?;
            }
            Ok((ended.into_values().collect(), engine.finish(self)?))
        })
    }

    /// Where decoding steps are collective, a rank with no requests needs an engine all the same.
    fn serve_without_requests(&self, config: &EngineConfig) -> Result<()> {
        if self.params.gathers_rows_for_experts() {
            let workload = Workload { longest: 1, responses: 1, tokens: 1, may_cancel: false, keeps_prefixes: false };
            Engine::new(self, config.clone(), workload)?.finish(self)?;
        }
        Ok(())
    }
}
