//! Detects a rank that is frozen or disconnected, which the other ranks would otherwise wait for forever.
//!
//! MPI collectives cannot have a timeout of their own, because a rank may legitimately wait any length of time for
//! another rank's rewards or tools. Instead the ranks form a ring. A thread on each rank keeps sending a byte to the
//! next rank, which aborts the job if the bytes stop arriving.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::Result;

use crate::mpi::{self, Communicator, Request};
use crate::watchdog::{TICK, abort_job, timeout};

const ALIVE: u8 = 0;
/// The last byte that a rank sends, so that no message is left unreceived when MPI ends.
const LEAVING: u8 = 1;

static IS_LEAVING: AtomicBool = AtomicBool::new(false);
static THREAD: Mutex<Option<JoinHandle<Result<()>>>> = Mutex::new(None);

/// Starts the heartbeat thread on `ring`, a communicator of all ranks that nothing else uses. Every rank must call
/// this.
pub(crate) fn start(ring: Communicator) -> Result<()> {
    let thread = std::thread::Builder::new().name("heartbeat".into()).spawn(move || beat(ring))?;
    *THREAD.lock().unwrap_or_else(PoisonError::into_inner) = Some(thread);
    Ok(())
}

/// Stops the heartbeat thread. Every rank must call this.
pub(crate) fn stop() -> Result<()> {
    IS_LEAVING.store(true, Ordering::Relaxed);
    let Some(thread) = THREAD.lock().unwrap_or_else(PoisonError::into_inner).take() else { return Ok(()) };
    thread.thread().unpark();
    // A panic in the thread has already been reported.
    thread.join().unwrap_or(Ok(()))
}

fn beat(ring: Communicator) -> Result<()> {
    let next = (ring.rank + 1) % ring.size;
    let previous = (ring.rank + ring.size - 1) % ring.size;
    let mut sending = Request::ready(Vec::new());
    let mut receiving = Some(ring.irecv(previous)?);
    let mut silence = Duration::ZERO;
    while !IS_LEAVING.load(Ordering::Relaxed) {
        if sending.is_done()? {
            sending = ring.isend(next, ALIVE)?;
        }
        std::thread::park_timeout(TICK);
        silence += TICK;
        while let Some(mut request) = receiving.take() {
            if !request.is_done()? {
                receiving = Some(request);
                break;
            }
            silence = Duration::ZERO;
            receiving = finish_and_receive_next(ring, previous, request)?;
        }
        if receiving.is_some() && silence > timeout() {
            let waiting = mpi::awaited_collective()
                .map_or(String::new(), |name| format!(", and this rank waits in MPI's {name}"));
            abort_job(&format!("rank {previous} has not answered for {} s{waiting}", timeout().as_secs()));
        }
    }
    let last = ring.isend(next, LEAVING)?;
    while let Some(request) = receiving {
        receiving = finish_and_receive_next(ring, previous, request)?;
    }
    sending.wait()?;
    last.wait().map(drop)
}

/// Waits for `request`, and starts receiving the next byte. Returns `None` if the sender has sent its last byte.
fn finish_and_receive_next(ring: Communicator, sender: usize, request: Request<u8>) -> Result<Option<Request<u8>>> {
    if request.wait()? == [LEAVING] {
        return Ok(None);
    }
    ring.irecv(sender).map(Some)
}
