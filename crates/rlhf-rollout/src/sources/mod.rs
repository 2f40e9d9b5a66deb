//! The sources of each training step's batch: online or asynchronous rollouts, stored trajectories, and dynamic
//! sampling.

mod asynchronous;
mod curriculum;
mod dynamic_sampling;
mod feed;
mod offline;
mod online;
mod sampling_thread;

use std::path::Path;

use anyhow::Result;
use rlhf_data::Batch;
use rlhf_host::Instance;
use rlhf_model::Model;
use rlhf_rewards::Rewards;
use rlhf_track::StepContext;

pub use self::asynchronous::AsyncSource;
pub use self::curriculum::Curriculum;
pub use self::dynamic_sampling::DynamicSampling;
pub use self::feed::DataFeed;
pub use self::offline::OfflineSource;
pub use self::online::OnlineSource;
use crate::order::BatchOrder;

pub trait Source {
    /// Returns the next batch, scored and shaped. A source gets the policy only here, so it never samples from weights
    /// that were rolled back.
    fn next(&mut self, policy: &Model, rewards: &mut Rewards, step: &mut StepContext) -> Result<Batch>;

    /// Adds the source's metrics and warnings to a step that has trained on its batch.
    fn report(&mut self, step: &mut StepContext);

    /// Returns the position in the data. Without asynchronous rollouts or a curriculum, this is the source's only
    /// state.
    fn order(&mut self) -> &mut BatchOrder;

    /// Returns the curriculum plugin, if there is one.
    fn curriculum(&mut self) -> Option<&mut Instance> {
        None
    }

    /// Returns the source's asynchronous rollouts, if it has any.
    fn async_rollouts(&mut self) -> Option<&mut dyn AsyncRollouts> {
        None
    }
}

/// The batches that have been sampled, or are being sampled, for future steps.
pub trait AsyncRollouts {
    /// Waits until no batch is being sampled.
    fn wait_until_idle(&mut self) -> Result<()>;

    /// Discards the batches. They are sampled again, from the weights that the source is given next.
    fn discard(&mut self);

    /// Saves the batches into the checkpoint of a run that has taken `steps` steps and `batches` batches. Every rank
    /// must call this.
    fn save(&mut self, checkpoint: &Path, steps: usize, batches: usize) -> Result<()>;

    fn load(&mut self, checkpoint: &Path) -> Result<()>;
}
