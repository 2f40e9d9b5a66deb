//! Handles SIGINT, SIGTERM and SIGHUP, which ask a run to save and stop. Work that has not changed any weight is
//! abandoned at its next [`check`].

use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use signal_hook::consts::{SIGHUP, SIGXFSZ};
use signal_hook::iterator::Signals;
use signal_hook::low_level::signal_name;

use crate::group::ProcessGroup;
use crate::process::stop_signals;

/// The first stop signal that this process received, or 0.
static SIGNAL: AtomicI32 = AtomicI32::new(0);
/// While this count is above zero, [`check`] ignores signals.
static DEFERRALS: AtomicUsize = AtomicUsize::new(0);

/// Launchers and `timeout` deliver one signal several times, so a repeat within this window is ignored. A later repeat
/// means "stop now", unless it is SIGHUP, which only says that the terminal was closed.
const DUPLICATE_WINDOW: Duration = Duration::from_secs(1);

/// The error with which a run stops after a signal. It holds the signal's number.
#[derive(Debug)]
pub struct Interrupted(i32);

impl Interrupted {
    /// The exit status that a shell reports for a process that this signal killed.
    pub fn exit_code(&self) -> u8 {
        128 + self.0 as u8
    }
}

impl fmt::Display for Interrupted {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "stopped by {}", signal_name(self.0).unwrap_or("a signal"))
    }
}

impl std::error::Error for Interrupted {}

/// Starts listening for stop signals. Calls `on_first` for the first one, and `on_repeat` if the user sends another.
/// Later calls of this function do nothing.
pub fn listen(world: ProcessGroup, on_first: fn(), on_repeat: fn(Interrupted)) -> Result<()> {
    static IS_LISTENING: AtomicBool = AtomicBool::new(false);
    if IS_LISTENING.swap(true, Ordering::Relaxed) {
        return Ok(());
    }
    // One rank of several must not stop by itself, so only `check_all_ranks` may report the signal.
    if world.size() > 1 {
        DEFERRALS.fetch_add(1, Ordering::Relaxed);
    }
    // Catching SIGXFSZ makes a write beyond the file size limit return an error, as a write to a full disk does.
    let mut signals = Signals::new(stop_signals().into_iter().chain([SIGXFSZ])).context("cannot listen for signals")?;
    std::thread::spawn(move || {
        let mut first: Option<Instant> = None;
        for signal in signals.forever().filter(|&signal| signal != SIGXFSZ) {
            if first.is_none() {
                first = Some(Instant::now());
                SIGNAL.store(signal, Ordering::Relaxed);
                on_first();
            } else if signal != SIGHUP && first.is_some_and(|first| first.elapsed() > DUPLICATE_WINDOW) {
                on_repeat(Interrupted(signal));
            }
        }
    });
    Ok(())
}

/// Fails with [`Interrupted`] if this process has received a stop signal and may stop here.
pub fn check() -> Result<()> {
    if DEFERRALS.load(Ordering::Relaxed) > 0 { Ok(()) } else { check_all_ranks(ProcessGroup::default()) }
}

/// Whether this process has received a stop signal, even if it may not stop yet.
pub fn is_signalled() -> bool {
    SIGNAL.load(Ordering::Relaxed) != 0
}

/// Fails with [`Interrupted`] on every rank if any rank has received a stop signal. This is a collective.
pub fn check_all_ranks(world: ProcessGroup) -> Result<()> {
    match world.all_reduce_max(SIGNAL.load(Ordering::Relaxed) as usize)? {
        0 => Ok(()),
        signal => Err(Interrupted(signal as i32).into()),
    }
}

/// While a guard exists, [`check`] ignores signals.
pub struct DeferGuard(());

/// Defers interruption until the guard is dropped, for work that must not stop halfway, such as a weight update.
pub fn defer() -> DeferGuard {
    DEFERRALS.fetch_add(1, Ordering::Relaxed);
    DeferGuard(())
}

impl Drop for DeferGuard {
    fn drop(&mut self) {
        DEFERRALS.fetch_sub(1, Ordering::Relaxed);
    }
}
