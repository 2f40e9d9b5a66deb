//! A module for each command.

pub mod ablate;
pub mod data;
pub mod doctor;
pub mod eval;
pub mod plan;
pub mod plugin;
pub mod report;
pub mod rollout;
pub mod serve;
pub mod train;
