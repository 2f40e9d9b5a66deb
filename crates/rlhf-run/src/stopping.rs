//! The two ways in which a job is ended from outside its loop: by a signal, and by the watchdog.

use std::process;

use anyhow::Result;
use rlhf_dist::{ProcessGroup, World, interrupt};
use rlhf_track::console;

/// The first signal stops the run at its next safe point, and a second one exits immediately.
pub(crate) fn listen_for_signals(world: ProcessGroup) -> Result<()> {
    const STOPPING: &str = "Stopping: any update in progress is finished, and a checkpoint is saved. Send the signal \
                            again to stop at once.";
    interrupt::listen(world, || console::note(STOPPING), |signal| process::exit(signal.exit_code().into()))
}

/// Ends the job, with the cause and this `advice`, if a rank or a collective is stuck for `seconds`.
pub fn end_when_stuck(world: World, seconds: u64, advice: &'static str) -> Result<()> {
    let prefix = match world.group.size() {
        1 => String::new(),
        world_size => format!("rank {} of {world_size}: ", world.group.rank()),
    };
    world.start_watchdog(seconds, move |cause| console::error(format!("{prefix}{cause}. {advice}")))
}
