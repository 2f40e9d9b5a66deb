//! The frozen starting model, which an agent calls as `model="reference"`.
//!
//! It is loaded on the first such request, and runs on the CPU on a thread of its own. Each rank has the whole model,
//! so its requests need no collectives.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use anyhow::{Result, bail};
use rlhf_model::{DriverConfig, EngineConfig, Model, Workload};
use rlhf_serve::{CompletionService, ServiceConfig};

/// How to load the model and run its engine.
pub struct ModelLoader {
    pub load: Box<dyn FnOnce() -> Result<Model> + Send>,
    pub engine: EngineConfig,
}

pub struct ReferenceModel {
    pub service: Arc<CompletionService>,
    /// Why the model's thread has stopped.
    failure: Arc<OnceLock<String>>,
    is_dropped: Arc<AtomicBool>,
}

impl ReferenceModel {
    /// The KV cache has room for `concurrent_requests` sequences of `longest` tokens, within the engine's limit.
    pub fn start(
        loader: ModelLoader,
        mut config: ServiceConfig,
        longest: usize,
        concurrent_requests: usize,
    ) -> Result<Self> {
        config.max_sequence_length = longest;
        let tokenizer = config.tokenizer.clone();
        let (service, mut queue) = CompletionService::new(config, loader.engine.sampling);
        let workload = Workload {
            longest,
            responses: concurrent_requests,
            tokens: concurrent_requests * longest,
            may_cancel: true,
            prefix_caching: true,
        };
        let engine = EngineConfig { end_tokens: tokenizer.end_tokens().into(), ..loader.engine };
        let driver_config = DriverConfig { engine, workload, record_routes: false };
        let model = Self { service, failure: Arc::default(), is_dropped: Arc::default() };
        let failure = model.failure.clone();
        let is_dropped = model.is_dropped.clone();
        std::thread::Builder::new().name("reference".into()).spawn(move || {
            if !queue.wait_for_job() {
                return;
            }
            let should_continue = || Ok(!is_dropped.load(Ordering::Relaxed));
            let served = match (loader.load)() {
                Ok(model) => queue.serve(&model, &tokenizer, driver_config, should_continue).map(drop),
                Err(error) => Err(error),
            };
            if let Err(error) = served {
                failure.get_or_init(|| format!("{error:#}"));
            }
        })?;
        Ok(model)
    }

    /// Fails if the model could not be loaded or run.
    pub fn check(&self) -> Result<()> {
        match self.failure.get() {
            Some(reason) => bail!("the agent asked for the reference model, which failed: {reason}"),
            None => Ok(()),
        }
    }
}

impl Drop for ReferenceModel {
    fn drop(&mut self) {
        self.is_dropped.store(true, Ordering::Relaxed);
    }
}
