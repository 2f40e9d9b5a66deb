//! `run.json`: which run a folder holds, and how far it has got. It is the first file that a run writes.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Identity, Position, VERSION, read_versioned};
use crate::folder::{self, MANIFEST};

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    version: u64,
    pub identity: Identity,
    /// So that checkpoints which have gone missing are not answered by starting afresh.
    pub has_saved: bool,
    /// The `checkpoint.resume_from` that has been followed. Repeating that command then goes on from a newer one.
    pub resumed_from: Option<PathBuf>,
    /// Whether it stopped on an error, so that its code may have been changed to mend that.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_failed: bool,
    /// Set once the models are exported.
    pub finished: Option<Position>,
}

impl Manifest {
    pub fn new(identity: Identity) -> Self {
        Self { version: VERSION, identity, has_saved: false, resumed_from: None, has_failed: false, finished: None }
    }

    pub fn read(run: &Path) -> Result<Option<Self>> {
        run.join(MANIFEST).exists().then(|| read_versioned(&run.join(MANIFEST))).transpose()
    }

    pub fn write(&self, run: &Path) -> Result<()> {
        folder::write_file(&run.join(MANIFEST), &(serde_json::to_string_pretty(self)? + "\n"))
    }
}
