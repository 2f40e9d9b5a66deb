//! `run.json`: which run a folder holds, and how far it has got. It is the first file that a run writes.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Identity, Position, VERSION, read_versioned};
use crate::atomic;
use crate::folder::MANIFEST;

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    version: u64,
    pub identity: Identity,
    /// Whether the run has ever saved a checkpoint. If they have all gone missing, it must not silently start again.
    pub has_saved: bool,
    /// The `checkpoint.resume_from` that the run has followed. The same command then resumes from a newer checkpoint.
    pub resumed_from: Option<PathBuf>,
    /// Whether the run stopped on an error. It may then resume with changed code, since that may be the fix.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_failed: bool,
    /// Where the run ended. It is set once the models are exported.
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
        atomic::write_file(&run.join(MANIFEST), &(serde_json::to_string_pretty(self)? + "\n"))
    }
}
