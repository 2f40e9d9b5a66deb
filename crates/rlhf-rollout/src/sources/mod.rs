//! Where a step's episodes come from.

mod feed;
mod filtered;
mod overlapped;
mod sampled;
mod sampling_thread;
mod stored;

use std::path::Path;

use anyhow::Result;
use rlhf_data::Batch;
use rlhf_model::Model;
use rlhf_track::Step;

pub use self::feed::Feed;
pub use self::filtered::Filtered;
pub use self::overlapped::Overlapped;
pub use self::sampled::Sampled;
pub use self::stored::Stored;
use crate::order::Order;
use crate::rewards::Rewards;

pub trait Source {
    /// The next batch, scored and shaped. Weights reach a source only here, so none that were rolled back are sampled.
    fn next(&mut self, policy: &Model, rewards: &mut Rewards, step: &mut Step) -> Result<Batch>;

    /// Adds its own metrics and warnings to a step that has trained on its batch.
    fn report(&mut self, step: &mut Step);

    /// Where it is in the data, which is all its state unless it draws ahead.
    fn order(&mut self) -> &mut Order;

    fn ahead(&mut self) -> Option<&mut dyn Ahead> {
        None
    }
}

/// The batches that a source has drawn ahead of training, or is still drawing.
pub trait Ahead {
    /// Waits until nothing is being drawn.
    fn settle(&mut self) -> Result<()>;

    /// They are drawn again, from the weights that the source is given next.
    fn discard(&mut self);

    /// Into the checkpoint of a run that has taken so many steps and batches. Every rank calls it at once.
    fn save(&mut self, checkpoint: &Path, steps: usize, batches: usize) -> Result<()>;

    fn load(&mut self, checkpoint: &Path) -> Result<()>;
}
