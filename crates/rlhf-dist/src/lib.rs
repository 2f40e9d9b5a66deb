//! Process groups and collectives, over MPI on the host and NCCL on GPUs. This crate is internal to rlhf: nothing here
//! is a stable interface.
//!
//! Every rank of a [`ProcessGroup`] must call the same collectives on it, in the same order. A group of one rank does
//! not need MPI.

mod group;
mod heartbeat;
pub mod interrupt;
mod launcher;
mod lifeline;
#[allow(unsafe_code)]
mod mpi;

#[allow(unsafe_code)]
mod process;

pub mod watchdog;
mod world;

pub use group::{PendingCollective, ProcessGroup};
pub use launcher::{find_mpi, relaunch};

pub use process::end_with_parent;
pub use world::{Placement, World};
