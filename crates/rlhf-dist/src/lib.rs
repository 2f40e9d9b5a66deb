//! Collectives over one process, or over MPI. Internal to rlhf: nothing here is a stable interface.
//!
//! Every rank of a [`Group`] must make the same calls on it, in the same order. A group of one needs no MPI.

mod group;
mod launcher;
#[allow(unsafe_code)]
mod mpi;
#[allow(unsafe_code)]
mod process;
mod world;

pub use group::Group;
pub use launcher::relaunch;
pub use mpi::Pending;
pub use process::descendants;
pub use world::{Placement, abort, have_all_failed, join, leave, placement, world};
