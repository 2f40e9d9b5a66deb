//! Where a step's episodes come from.

mod feed;
mod filtered;
mod sampled;
mod stored;

use anyhow::Result;
use rlhf_data::Batch;
use rlhf_model::Model;
use rlhf_track::Step;

pub use self::feed::Feed;
pub use self::filtered::Filtered;
pub use self::sampled::Sampled;
pub use self::stored::Stored;
use crate::order::Order;
use crate::rewards::Rewards;

pub trait Source {
    /// The next batch, scored and shaped. Weights reach a source only here, so none that were rolled back are sampled.
    fn next(&mut self, policy: &Model, rewards: &mut Rewards, step: &mut Step) -> Result<Batch>;

    /// Adds its own metrics and warnings to a step that has trained on its batch.
    fn report(&mut self, step: &mut Step);

    /// Where it is in the data, which is all its state.
    fn order(&mut self) -> &mut Order;
}
