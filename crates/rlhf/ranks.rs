//! This process as one rank of a job: how it starts, and how it exits.

use std::num::NonZeroU16;
use std::process::{self, ExitCode};

use anyhow::Result;
use rlhf_dist::interrupt::Interrupted;
use rlhf_dist::{World, relaunch};
use rlhf_track::console;

/// `requested` is `--ranks`. If this process has to launch those ranks, it waits for them and exits with their status.
pub fn join(requested: Option<NonZeroU16>) -> Result<World> {
    if let Some(ranks) = requested
        && let Some(status) = relaunch(ranks.get().into())?
    {
        process::exit(status.into());
    }
    World::init()
}

/// Several ranks share a terminal, so only the first prints. They may also share cores, which are divided among them.
pub fn share_node(world: World) -> Result<()> {
    if !world.group.is_leader() {
        console::mute();
    }
    if world.group.size() > 1 && std::env::var_os("RAYON_NUM_THREADS").is_none() {
        let threads = std::thread::available_parallelism()?.get() / world.placement.ranks_sharing_cores;
        rayon::ThreadPoolBuilder::new().num_threads(threads.max(1)).build_global()?;
    }
    Ok(())
}

/// An error that all ranks have met is shown once. Any other aborts them all, since they would wait for this rank.
pub fn leave(world: World, outcome: Result<()>) -> ExitCode {
    let outcome = outcome.and_then(|()| world.group.broadcast_from_leader(console::check_written));
    let Err(error) = outcome.and_then(|()| world.finalize()) else { return ExitCode::SUCCESS };
    let message = format!("{error:#}");
    let interruption = error.downcast_ref::<Interrupted>();
    let status = interruption.map_or(1, Interrupted::exit_code);
    if !world.have_all_failed(&message) {
        console::error(format!("rank {} of {}: {message}", world.group.rank(), world.group.size()));
        world.abort(status);
        return status.into();
    }
    match interruption {
        // The user asked for this. The exit status still tells a script that the run is unfinished.
        Some(interruption) => console::note(format!("The run was {interruption}.")),
        None if world.group.is_leader() => console::error(message),
        None => {}
    }
    // The exit status already says that the job did not finish.
    let _ = world.finalize();
    status.into()
}
