//! Aborts a job that has stopped making progress, which would otherwise hold its GPUs until someone noticed.
//!
//! Time is counted in the watchdog's own ticks, so a job that is suspended and resumed does not look stuck.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use anyhow::Result;

pub(crate) const TICK: Duration = Duration::from_millis(250);

type OnTimeout = Box<dyn Fn(&str) + Send + Sync>;
type IsDone = Box<dyn Fn() -> Result<bool> + Send>;

/// An operation that must finish within the timeout.
struct Watch {
    description: String,
    is_done: IsDone,
    waited: Duration,
}

/// The operations that the watchdog thread has not picked up yet, oldest first.
static NEW_WATCHES: Mutex<Vec<Watch>> = Mutex::new(Vec::new());
static TIMEOUT_SECONDS: AtomicU64 = AtomicU64::new(0);
static ON_TIMEOUT: OnceLock<OnTimeout> = OnceLock::new();

fn new_watches() -> MutexGuard<'static, Vec<Watch>> {
    NEW_WATCHES.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn timeout() -> Duration {
    Duration::from_secs(TIMEOUT_SECONDS.load(Ordering::Relaxed))
}

/// Sets the timeout. The first call also starts the watchdog thread, and returns `true`. When an operation is stuck,
/// `on_timeout` is called with the cause, and then the process exits.
pub(crate) fn configure(timeout_seconds: u64, on_timeout: impl Fn(&str) + Send + Sync + 'static) -> Result<bool> {
    TIMEOUT_SECONDS.store(timeout_seconds, Ordering::Relaxed);
    let is_first_call = ON_TIMEOUT.set(Box::new(on_timeout)).is_ok();
    if is_first_call {
        std::thread::Builder::new().name("watchdog".into()).spawn(poll_forever)?;
    }
    Ok(is_first_call)
}

/// Polls `is_done` in the background. Aborts the job if it fails, or does not return `true` within the timeout.
pub fn watch_until(description: String, is_done: impl Fn() -> Result<bool> + Send + 'static) {
    if ON_TIMEOUT.get().is_some() {
        new_watches().push(Watch { description, is_done: Box::new(is_done), waited: Duration::ZERO });
    }
}

/// Runs `work`, and aborts the job if it does not return within the timeout.
pub fn watch<T>(description: String, work: impl FnOnce() -> T) -> T {
    let has_returned = Arc::new(AtomicBool::new(false));
    let seen = has_returned.clone();
    watch_until(description, move || Ok(seen.load(Ordering::Relaxed)));
    let result = work();
    has_returned.store(true, Ordering::Relaxed);
    result
}

fn poll_forever() {
    let mut unfinished = Vec::new();
    loop {
        std::thread::sleep(TICK);
        unfinished.append(&mut new_watches());
        unfinished.retain_mut(|watch| {
            watch.waited += TICK;
            match (watch.is_done)() {
                Ok(false) if watch.waited > timeout() => {
                    abort_job(&format!("{} has not finished after {} s", watch.description, timeout().as_secs()))
                }
                Ok(is_done) => !is_done,
                Err(error) => abort_job(&format!("{} has failed: {error:#}", watch.description)),
            }
        });
    }
}

pub(crate) fn abort_job(cause: &str) -> ! {
    if let Some(on_timeout) = ON_TIMEOUT.get() {
        on_timeout(cause);
    }
    // This skips the exit handlers, because CUDA's would wait for the stuck kernel. The driver stops that kernel once
    // the process is gone.
    signal_hook::low_level::exit(1)
}
