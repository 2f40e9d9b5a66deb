//! Collectives over one process, or over MPI and NCCL. Internal to rlhf: nothing here is a stable interface.
//!
//! Every rank of a [`Group`] must make the same calls on it, in the same order. A group of one needs no MPI.

mod group;
pub mod interrupt;
mod launcher;
mod lifeline;
#[allow(unsafe_code)]
mod mpi;

#[allow(unsafe_code)]
mod process;

mod world;

pub use group::{Group, Transfer};
pub use launcher::{find_mpi, relaunch};

pub use world::{Placement, World};
