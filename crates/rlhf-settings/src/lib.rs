//! The settings, and verl's keys for them. Internal to rlhf: nothing here is a stable interface.
//!
//! `tree/` declares each setting. `read/` merges what the user gave into [`DraftSettings`], which `rlhf-run` completes
//! from the model and the data, and then freezes as [`ResolvedSettings`].

mod draft;
mod hints;
mod read;
mod reference;
mod resolved;
pub mod syntax;
mod tree;
mod value;
mod verl;

pub use draft::{DraftSettings, VerlCluster};
pub use hints::trl_equivalent;
pub use read::{Inputs, migrate_best_metric};
pub use reference::{settings_table, verl_tables};
pub use resolved::ResolvedSettings;
pub use tree::*;
pub use value::{Band, is_within};
pub use verl::our_key;
