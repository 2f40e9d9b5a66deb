//! SIGINT, SIGTERM and SIGHUP ask a run to save and stop. Work that has changed no weight is dropped at its next
//! [`check`].

use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use signal_hook::consts::{SIGHUP, SIGXFSZ};
use signal_hook::iterator::Signals;
use signal_hook::low_level::signal_name;

use crate::group::Group;
use crate::process::stop_signals;

static SIGNAL: AtomicI32 = AtomicI32::new(0);
static HOLDS: AtomicUsize = AtomicUsize::new(0);

/// Launchers and `timeout` deliver one request several times over. Only a later one means "now", and never
/// the closing of a terminal.
const ECHO: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct Interrupted(i32);

impl Interrupted {
    /// As a shell reports a process that the signal ended.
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

/// Calls `when_asked` at the first signal, and `when_urged` at a later one.
pub fn listen(world: Group, when_asked: fn(), when_urged: fn(Interrupted)) -> Result<()> {
    static IS_LISTENING: AtomicBool = AtomicBool::new(false);
    if IS_LISTENING.swap(true, Ordering::Relaxed) {
        return Ok(());
    }
    // One of several ranks cannot leave by itself.
    HOLDS.fetch_add(usize::from(world.size() > 1), Ordering::Relaxed);
    // Caught, SIGXFSZ lets a write past a file size limit fail like one to a full disk.
    let mut signals = Signals::new(stop_signals().into_iter().chain([SIGXFSZ])).context("cannot listen for signals")?;
    std::thread::spawn(move || {
        let mut first: Option<Instant> = None;
        for signal in signals.forever().filter(|&signal| signal != SIGXFSZ) {
            if first.is_none() {
                first = Some(Instant::now());
                SIGNAL.store(signal, Ordering::Relaxed);
                when_asked();
            } else if signal != SIGHUP && first.is_some_and(|first| first.elapsed() > ECHO) {
                when_urged(Interrupted(signal));
            }
        }
    });
    Ok(())
}

/// Fails if this process has had a signal, and may stop here.
pub fn check() -> Result<()> {
    if HOLDS.load(Ordering::Relaxed) > 0 { Ok(()) } else { agree(Group::default()) }
}

/// Whether this process has had a signal, whether or not it may stop yet.
pub fn is_signalled() -> bool {
    SIGNAL.load(Ordering::Relaxed) != 0
}

/// Fails on every rank if any has had a signal.
pub fn agree(world: Group) -> Result<()> {
    match world.max(SIGNAL.load(Ordering::Relaxed) as usize)? {
        0 => Ok(()),
        signal => Err(Interrupted(signal as i32).into()),
    }
}

/// While one exists, [`check`] passes.
pub struct Hold(());

pub fn hold() -> Hold {
    HOLDS.fetch_add(1, Ordering::Relaxed);
    Hold(())
}

impl Drop for Hold {
    fn drop(&mut self) {
        HOLDS.fetch_sub(1, Ordering::Relaxed);
    }
}
