//! A parallelism strategy plugin, which assigns sequences to data-parallel workers.
//!
//! Put your own logic in `balance`. Build with `cargo build --release`, and test the library with
//! `rlhf plugin check`. `cargo doc -p rlhf-core --open` documents the interface.

use rlhf_core::{Parallel, Params, Plugin, Result, Work};

struct Mine;

impl Plugin for Mine {
    const NAME: &str = "my_plugin";
    const ABOUT: &str = "Assigns prompts to workers round-robin";

    fn new(_: &Params) -> Result<Self> {
        Ok(Self)
    }
}

impl Parallel for Mine {
    /// Sets `owners[i]` to the worker that gets sequence `i`. Sequences with the same prompt go to the same worker,
    /// which then computes that prompt only once. To change the parallel layout instead, implement `plan`.
    fn balance(&mut self, work: &Work, owners: &mut [u32]) -> Result<()> {
        for (index, group) in work.groups().into_iter().enumerate() {
            let worker = (index % work.workers) as u32;
            for sequence in group {
                owners[sequence] = worker;
            }
        }
        Ok(())
    }
}

// This exports the C entry point through which rlhf loads the library.
rlhf_core::export_plugins!(parallel: Mine);
