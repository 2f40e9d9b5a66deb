//! Ends a job that has stopped making progress, which would otherwise hold its GPUs until someone noticed.
//!
//! Time is counted in the watchdog's own ticks, so a job that is suspended and continued is not taken for a stuck one.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use anyhow::Result;

use crate::heartbeat;
use crate::world::World;

pub(crate) const TICK: Duration = Duration::from_millis(250);

type Report = Box<dyn Fn(&str) + Send + Sync>;
type IsDone = Box<dyn Fn() -> Result<bool> + Send>;

struct Watched {
    what: String,
    is_done: IsDone,
    waited: Duration,
}

/// In the order in which they started.
static WATCHED: Mutex<Vec<Watched>> = Mutex::new(Vec::new());
static LIMIT_SECONDS: AtomicU64 = AtomicU64::new(0);
static OWNER: OnceLock<(World, Report)> = OnceLock::new();

fn watched() -> MutexGuard<'static, Vec<Watched>> {
    WATCHED.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn limit() -> Duration {
    Duration::from_secs(LIMIT_SECONDS.load(Ordering::Relaxed))
}

/// Every rank calls it together. `report` is told what is stuck, and the job then ends. A later call only changes the
/// limit.
pub fn start(world: World, seconds: u64, report: impl Fn(&str) + Send + Sync + 'static) -> Result<()> {
    LIMIT_SECONDS.store(seconds, Ordering::Relaxed);
    if OWNER.set((world, Box::new(report))).is_ok() {
        std::thread::Builder::new().name("watchdog".into()).spawn(patrol)?;
        heartbeat::start(world.all)?;
    }
    Ok(())
}

/// Ends the job unless `is_done` says so within the limit, or at once if it fails.
pub fn watch_until(what: String, is_done: impl Fn() -> Result<bool> + Send + 'static) {
    if OWNER.get().is_some() {
        watched().push(Watched { what, is_done: Box::new(is_done), waited: Duration::ZERO });
    }
}

/// Ends the job unless `work` returns within the limit.
pub fn watch<T>(what: String, work: impl FnOnce() -> T) -> T {
    let has_returned = Arc::new(AtomicBool::new(false));
    let seen = has_returned.clone();
    watch_until(what, move || Ok(seen.load(Ordering::Relaxed)));
    let result = work();
    has_returned.store(true, Ordering::Relaxed);
    result
}

fn patrol() {
    let mut unfinished = Vec::new();
    loop {
        std::thread::sleep(TICK);
        unfinished.append(&mut watched());
        unfinished.retain_mut(|watched| {
            watched.waited += TICK;
            match (watched.is_done)() {
                Ok(false) if watched.waited > limit() => {
                    end_job(&format!("{} has not finished after {} s", watched.what, limit().as_secs()))
                }
                Ok(is_done) => !is_done,
                Err(error) => end_job(&format!("{} has failed: {error:#}", watched.what)),
            }
        });
    }
}

pub(crate) fn end_job(why: &str) -> ! {
    if let Some((world, report)) = OWNER.get() {
        report(why);
        world.abort(1);
    }
    // CUDA's exit handlers would wait for the stuck kernel. The driver ends that when the process is gone.
    signal_hook::low_level::exit(1)
}
