//! Finds a rank that is frozen or cut off, for which the others would wait in MPI for ever.
//!
//! MPI's collectives cannot have a time limit of their own, since a rank may rightly wait for another's rewards or
//! tools for any time. Instead, a thread on each rank keeps sending a byte to the next rank, which notices if that stops.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::Result;

use crate::group::Group;
use crate::mpi::{self, Communicator, Pending};
use crate::watchdog::{TICK, end_job, limit};

const ALIVE: u8 = 0;
/// The last byte that a rank sends, so that no message is left unreceived when MPI ends.
const LEAVING: u8 = 1;

static IS_LEAVING: AtomicBool = AtomicBool::new(false);
static THREAD: Mutex<Option<JoinHandle<Result<()>>>> = Mutex::new(None);

/// Every rank calls it together.
pub(crate) fn start(world: Group) -> Result<()> {
    let Some(ring) = world.split(0)?.mpi else { return Ok(()) };
    let thread = std::thread::Builder::new().name("heartbeat".into()).spawn(move || beat(ring))?;
    *THREAD.lock().unwrap_or_else(PoisonError::into_inner) = Some(thread);
    Ok(())
}

/// Every rank calls it together.
pub(crate) fn stop() -> Result<()> {
    IS_LEAVING.store(true, Ordering::Relaxed);
    let Some(thread) = THREAD.lock().unwrap_or_else(PoisonError::into_inner).take() else { return Ok(()) };
    thread.thread().unpark();
    // If it has panicked, that was reported.
    thread.join().unwrap_or(Ok(()))
}

fn beat(ring: Communicator) -> Result<()> {
    let next = (ring.rank + 1) % ring.size;
    let previous = (ring.rank + ring.size - 1) % ring.size;
    let mut sending = Pending::ready(Vec::new());
    let mut receiving = Some(ring.start_receiving(previous)?);
    let mut silence = Duration::ZERO;
    while !IS_LEAVING.load(Ordering::Relaxed) {
        if sending.is_done()? {
            sending = ring.start_sending(next, ALIVE)?;
        }
        std::thread::park_timeout(TICK);
        silence += TICK;
        while let Some(mut arrival) = receiving.take() {
            if !arrival.is_done()? {
                receiving = Some(arrival);
                break;
            }
            silence = Duration::ZERO;
            receiving = listen_again(ring, previous, arrival)?;
        }
        if receiving.is_some() && silence > limit() {
            let waiting = mpi::awaited().map_or(String::new(), |name| format!(", and this rank waits in MPI's {name}"));
            end_job(&format!("rank {previous} has not answered for {} s{waiting}", limit().as_secs()));
        }
    }
    let last = ring.start_sending(next, LEAVING)?;
    while let Some(arrival) = receiving {
        receiving = listen_again(ring, previous, arrival)?;
    }
    sending.wait()?;
    last.wait().map(drop)
}

/// Waits for a byte, and asks for the next unless that was the last.
fn listen_again(ring: Communicator, sender: usize, arrival: Pending<u8>) -> Result<Option<Pending<u8>>> {
    (arrival.wait()? != [LEAVING]).then(|| ring.start_receiving(sender)).transpose()
}
