//! Collectives over one process, or over MPI and NCCL. Internal to rlhf: nothing here is a stable interface.
//!
//! Every rank of a [`Group`] must make the same calls on it, in the same order. A group of one needs no MPI.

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

pub use group::{Group, Transfer};
pub use launcher::{find_mpi, relaunch};

pub use process::end_with_parent;
pub use world::{Placement, World};
