//! Collectives over one process, or over MPI and NCCL. Internal to rlhf: nothing here is a stable interface.
//!
//! Every rank of a [`Group`] must make the same calls on it, in the same order. A group of one needs no MPI.

mod group;
mod launcher;
mod lifeline;
#[allow(unsafe_code)]
mod mpi;
#[cfg(feature = "cuda")]
#[allow(unsafe_code)]
mod nccl;
#[allow(unsafe_code)]
mod process;
mod transfer;
mod world;

pub use group::Group;
pub use launcher::{find_mpi, relaunch};
pub use process::{descendants, stop_signals};
pub use transfer::Transfer;
pub use world::{Placement, abort, have_all_failed, join, leave, placement, world};
