//! Offline batch sampling: generates every response to a fixed list of requests.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use rlhf_kernels::PAGE_SIZE;
use rlhf_kernels::SampledToken;
use serde::{Deserialize, Serialize};

use crate::engine::driver::{Driver, DriverConfig, EngineReport, FinishReason, FinishedResponse, StopCondition};
use crate::engine::request::{DecodingParams, EngineConfig, EngineRequest, RequestId, Workload};
use crate::model::Model;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Completion {
    pub tokens: Vec<SampledToken>,
    /// Whether the length limit cut the response off.
    pub truncated: bool,
}

/// Tells whether a response that consists of these tokens has reached a stop string.
pub type StopFn<'a> = &'a dyn Fn(&[SampledToken]) -> Result<bool>;

#[derive(Clone, Copy, Default)]
pub struct GenerateOptions<'a> {
    /// Ends a response early, in addition to the end tokens and `max_new_tokens`.
    pub stop: Option<StopFn<'a>>,
    /// The limit on the length of a prompt and its response together.
    pub max_length: Option<usize>,
    /// Whether to record the experts that an MoE model chooses, so that the trainer can replay them.
    pub record_routes: bool,
}

impl Model {
    /// Calls [`generate`](Self::generate) with the default options, and returns only the responses.
    pub fn sample(
        &self,
        requests: &[EngineRequest],
        config: &EngineConfig,
        progress: &dyn Fn(usize) -> Result<()>,
    ) -> Result<Vec<Completion>> {
        let options = GenerateOptions::default();
        let (completions, _) = self.generate(requests, config, options, progress, |_, completion| completion)?;
        Ok(completions)
    }

    /// Samples every response, and returns them in the order of the requests and their streams. Every rank calls this
    /// together, each with its own requests or with none.
    ///
    /// `convert` is applied to each response as soon as it ends, so that the caller can drop what it does not need.
    /// `progress` receives the number of tokens done, where a finished response counts as `max_new_tokens`. An error
    /// from `progress` stops the sampling.
    pub fn generate<T>(
        &self,
        requests: &[EngineRequest],
        config: &EngineConfig,
        options: GenerateOptions,
        progress: &dyn Fn(usize) -> Result<()>,
        convert: impl Fn(RequestId, Completion) -> T,
    ) -> Result<(Vec<T>, EngineReport)> {
        let has_streams = requests.iter().all(|request| !request.streams.is_empty());
        ensure!(config.max_new_tokens > 0 && has_streams, "nothing to sample");
        // A rank without requests needs an engine only if decode steps are collective.
        if requests.is_empty() && !self.params.gathers_rows_for_experts() {
            return self.with_weights_held(|| Ok(Default::default()));
        }

        let driver_config = DriverConfig {
            engine: config.clone(),
            workload: workload(requests, config, options.stop.is_some()),
            record_routes: options.record_routes,
        };
        let mut results = BTreeMap::new();
        let report = Driver::run(self, driver_config, |driver| {
            for request in requests {
                let remaining = options.max_length.unwrap_or(usize::MAX).saturating_sub(request.prompt.len());
                let max_new_tokens = remaining.clamp(1, config.max_new_tokens);
                let stop = options.stop.map(|stop| Box::new(stop) as StopCondition);
                driver.submit(request, DecodingParams { max_new_tokens, ..config.default_params() }, stop);
            }
            let mut tokens_done = 0;
            while !driver.is_idle() {
                for update in driver.step()? {
                    tokens_done += 1;
                    if let Some(FinishedResponse { tokens, reason }) = update.finished {
                        tokens_done += config.max_new_tokens - tokens.len();
                        let (request_id, _) = update.event.id;
                        let completion = Completion { tokens, truncated: reason == FinishReason::Length };
                        results.insert(update.event.id, convert(request_id, completion));
                    }
                }
                progress(tokens_done)?;
            }
            Ok(())
        })?;
        Ok((results.into_values().collect(), report))
    }
}

/// The KV cache capacity that these requests can use.
fn workload(requests: &[EngineRequest], config: &EngineConfig, may_cancel: bool) -> Workload {
    let Some(longest_prompt) = requests.iter().map(|request| request.prompt.len()).max() else {
        return Workload { longest: 1, responses: 1, tokens: 1, may_cancel: false, prefix_caching: false };
    };
    let group_sizes = requests.iter().map(|request| request.streams.len());
    let largest_group = group_sizes.clone().max().unwrap_or(1);
    // Both are upper bounds. The first allows for the limit on concurrency, and the second for shorter prompts.
    // Responses share only whole pages, so a prompt that nearly fills its last page costs them the most.
    let costliest_prompt = (longest_prompt + 1).next_multiple_of(PAGE_SIZE) - 1;
    let if_all_longest = config.max_cache_tokens(costliest_prompt, requests.len(), largest_group);
    let if_all_concurrent =
        requests.iter().map(|request| config.max_cache_tokens(request.prompt.len(), 1, request.streams.len())).sum();
    Workload {
        longest: config.cache_tokens_for_one(longest_prompt),
        responses: group_sizes.sum(),
        tokens: if_all_longest.min(if_all_concurrent),
        may_cancel,
        prefix_caching: false,
    }
}
