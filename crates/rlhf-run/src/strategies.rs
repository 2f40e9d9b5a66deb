//! A job's parallelism plugins. Resolving asks them for a plan, and each step asks them to balance its sequences.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use rlhf_core::Work;
use rlhf_host::Instance;
use rlhf_model::{Cluster, Kernels, Ranks};

/// Clones share the same plugin instances.
#[derive(Clone)]
pub struct Strategies(Arc<Mutex<Vec<Instance>>>);

impl Strategies {
    pub fn new(plugins: Vec<Instance>) -> Self {
        Self(Arc::new(plugins.into()))
    }

    pub fn lock(&self) -> MutexGuard<'_, Vec<Instance>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns a cluster that balances its work through these plugins.
    pub fn cluster(&self, ranks: Ranks, kernels: Arc<dyn Kernels>) -> Cluster {
        let strategies = self.clone();
        Cluster { ranks, kernels, balance: Box::new(move |work| strategies.balance(work)) }
    }

    /// Returns the worker that gets each sequence. Each plugin refines the assignment of the one before it.
    pub fn balance(&self, work: &Work) -> Result<Vec<u32>> {
        let mut owners = vec![0; work.prompts.len()];
        for strategy in self.lock().iter_mut() {
            owners = strategy.balance(work, owners)?;
        }
        Ok(owners)
    }
}
