//! Settings, the PPO step and the run around it. Internal to rlhf: nothing here is a stable interface.
//!
//! Start at `step.rs`. A *prompt* is a row of data; a *group* is the responses to one prompt; a *trajectory* is one
//! response with all that is computed for it.

mod ablate;
mod adapter;
mod advice;
mod checkpoint;
mod clock;
mod cluster;
mod collect;
pub mod correction;
mod dataset;
pub mod device;
mod eval;
mod events;
mod example;
mod folder;
mod guard;
mod interrupt;
mod job;
pub mod learner;
mod limits;
pub mod loss;
mod memory;
mod order;
mod plan;
mod plugins;
mod policy;
mod predict;
mod pretrained;
mod report;
mod rewards;
mod rollout;
mod run;
mod samples;
mod scores;
mod sizing;
mod start;
mod statistics;
mod step;
mod trajectory;
mod update;
mod validation;

pub use ablate::ablate;
pub use eval::eval;
pub use folder::require_room_for_report;
pub use interrupt::Interrupted;
pub use predict::predict;
pub use rollout::rollout;
pub use start::train;

use rlhf_model::StreamKey;

/// What random numbers are for. Each use has streams of its own, so that none disturbs another.
#[derive(Clone, Copy)]
enum Draws {
    Subset,
    DataOrder,
    Sampling,
    Validation,
    MiniBatches,
    Plugins,
    Bootstrap,
}

impl Draws {
    fn key(self, seed: u64, step: usize, row: usize, sample: usize) -> StreamKey {
        [seed, (self as u64) << 56 | step as u64, row as u64, sample as u64]
    }
}

/// FNV-1a, for names that are stored and so must be the same in every release.
fn stable_hash(words: impl IntoIterator<Item = u32>) -> u64 {
    words.into_iter().fold(0xcbf2_9ce4_8422_2325, |hash, word| (hash ^ u64::from(word)).wrapping_mul(0x100_0000_01b3))
}
