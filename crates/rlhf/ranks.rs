//! This process as one rank of a job: how it starts, and how it ends.

use std::num::NonZeroU16;
use std::process::ExitCode;

use anyhow::Result;
use rlhf_dist::{abort, have_all_failed, placement, relaunch, world};
use rlhf_track::console;
use rlhf_train::interrupt::Interrupted;

/// `wanted` is `--ranks`.
pub fn join(wanted: Option<NonZeroU16>) -> Result<()> {
    wanted.map_or(Ok(()), |ranks| relaunch(ranks.get().into()))?;
    rlhf_dist::join()?;
    if world().size() == 1 {
        return Ok(());
    }
    if !world().is_leader() {
        console::mute();
    }
    if std::env::var_os("RAYON_NUM_THREADS").is_none() {
        let threads = std::thread::available_parallelism()?.get() / placement().ranks_on_these_cores;
        rayon::ThreadPoolBuilder::new().num_threads(threads.max(1)).build_global()?;
    }
    Ok(())
}

/// An error that all ranks have met is shown once. Any other ends them all, since they would wait for this one.
pub fn leave(outcome: Result<()>) -> ExitCode {
    let outcome = outcome.and_then(|()| world().lead(console::check_written));
    let Err(error) = outcome.and_then(|()| rlhf_dist::leave()) else { return ExitCode::SUCCESS };
    let (message, code) = (format!("{error:#}"), error.downcast_ref().map_or(1, Interrupted::exit_code));
    if !have_all_failed(&message) {
        console::error(format!("rank {} of {}: {message}", world().rank(), world().size()));
        abort(code);
    }
    if world().is_leader() {
        console::error(message);
    }
    // The exit status already says that the job failed.
    let _ = rlhf_dist::leave();
    code.into()
}
