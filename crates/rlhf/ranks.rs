//! This process as one rank of a job: how it starts, and how it ends.

use std::num::NonZeroU16;
use std::process::{self, ExitCode};

use anyhow::Result;
use rlhf_dist::interrupt::{self, Interrupted};
use rlhf_dist::{Group, World, relaunch, watchdog};
use rlhf_track::console;

/// `wanted` is `--ranks`. If this process has to start them, it ends as they do.
pub fn join(wanted: Option<NonZeroU16>) -> Result<World> {
    if let Some(code) = wanted.map_or(Ok(None), |ranks| relaunch(ranks.get().into()))? {
        process::exit(code.into());
    }
    World::join()
}

/// Several ranks share the terminal, and may share cores.
pub fn share_host(world: World) -> Result<()> {
    if !world.all.is_leader() {
        console::mute();
    }
    if world.all.size() > 1 && std::env::var_os("RAYON_NUM_THREADS").is_none() {
        let threads = std::thread::available_parallelism()?.get() / world.placement.ranks_on_these_cores;
        rayon::ThreadPoolBuilder::new().num_threads(threads.max(1)).build_global()?;
    }
    Ok(())
}

pub fn listen_for_signals(world: Group) -> Result<()> {
    const STOPPING: &str = "Stopping: any update in progress is finished, and a checkpoint is saved. Send the signal \
                            again to stop at once.";
    interrupt::listen(world, || console::note(STOPPING), |signal| process::exit(signal.exit_code().into()))
}

/// Has the job end, with the cause and this `advice`, if a rank or a collective is stuck for so many `seconds`.
pub fn end_when_stuck(world: World, seconds: u64, advice: &'static str) -> Result<()> {
    let place = if world.all.size() > 1 {
        format!("rank {} of {}: ", world.all.rank(), world.all.size())
    } else {
        String::new()
    };
    watchdog::start(world, seconds, move |why| console::error(format!("{place}{why}. {advice}")))
}

/// An error that all ranks have met is shown once. Any other ends them all, since they would wait for this one.
pub fn leave(world: World, outcome: Result<()>) -> ExitCode {
    let outcome = outcome.and_then(|()| world.all.lead(console::check_written));
    let Err(error) = outcome.and_then(|()| world.leave()) else { return ExitCode::SUCCESS };
    let message = format!("{error:#}");
    let code = error.downcast_ref().map_or(1, Interrupted::exit_code);
    if !world.have_all_failed(&message) {
        console::error(format!("rank {} of {}: {message}", world.all.rank(), world.all.size()));
        world.abort(code);
        return code.into();
    }
    if world.all.is_leader() {
        console::error(message);
    }
    // The exit status already says that the job failed.
    let _ = world.leave();
    code.into()
}
