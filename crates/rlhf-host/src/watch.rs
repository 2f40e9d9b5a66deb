//! Gives a plugin's calls a time limit. They run on a thread of their own, which is stopped for good if one passes it,
//! so that the caller can go on to save the run.

use std::ffi::c_int;
use std::fmt;
use std::os::unix::thread::JoinHandleExt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::Result;

use crate::crash;

/// It is ignored by default, so nothing else is changed by handling it.
const HALT: c_int = libc::SIGURG;
/// A thread is asked to halt so many times, this far apart, before it is given up.
const TRIES: usize = 100;
const PAUSE: Duration = Duration::from_millis(50);

/// Threads that have halted.
static HALTED: AtomicUsize = AtomicUsize::new(0);

/// A call passed its time limit, so the plugin can be called no more.
#[derive(Clone, Debug)]
pub struct Hung(pub(crate) String);

impl fmt::Display for Hung {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Hung {}

type Job<'a> = Box<dyn FnOnce() + Send + 'a>;

/// Lets a call with raw pointers cross to the thread, while their owner waits.
struct Lent<T>(T);

// SAFETY: `rlhf.h` lets calls come from any thread, and the lender does nothing until the call has ended or halted.
unsafe impl<T> Send for Lent<T> {}

impl<T> Lent<T> {
    fn take(self) -> T {
        self.0
    }
}

pub(crate) struct Watch {
    jobs: Sender<Job<'static>>,
    thread: JoinHandle<()>,
    limit: Duration,
    /// Names the plugin and the limit.
    complaint: Hung,
    has_hung: bool,
}

impl Watch {
    pub fn start(limit: Duration, complaint: String) -> Result<Self> {
        let (jobs, queue) = mpsc::channel::<Job>();
        let builder = std::thread::Builder::new().name("plugin".into()).stack_size(8 << 20);
        let thread = builder.spawn(move || queue.into_iter().for_each(|job| job()))?;
        Ok(Self { jobs, thread, limit, complaint: Hung(complaint), has_hung: false })
    }

    /// `call` can be halted only within [`Suspect::during`](crash::Suspect::during).
    pub fn run<T: Send>(&mut self, call: impl FnOnce() -> T) -> Result<T, Hung> {
        if self.has_hung {
            return Err(self.complaint.clone());
        }
        let (reply, replies) = mpsc::channel();
        let call = Lent(call);
        let job: Job = Box::new(move || drop(reply.send(call.take()())));
        // SAFETY: this function returns only once the job has used all that it borrows, or will never run again.
        let _ = self.jobs.send(unsafe { std::mem::transmute::<Job, Job<'static>>(job) });

        let halted = HALTED.load(Ordering::SeqCst);
        let mut wait = self.limit;
        let mut tries = 0;
        loop {
            match replies.recv_timeout(wait) {
                Ok(result) => return Ok(result),
                Err(RecvTimeoutError::Timeout) if HALTED.load(Ordering::SeqCst) == halted => wait = PAUSE,
                Err(_) => {
                    self.has_hung = true;
                    return Err(self.complaint.clone());
                }
            }
            crash::handle(HALT, on_halt);
            // SAFETY: the handle keeps the thread's id valid.
            unsafe { libc::pthread_kill(self.thread.as_pthread_t(), HALT) };
            tries += 1;
            if tries == TRIES {
                // It blocks the signal, and may yet write to what the caller would free, so this must not return.
                eprintln!("error: {}", self.complaint);
                crash::give_up();
            }
        }
    }
}

extern "C" fn on_halt(_: c_int) {
    if crash::is_calling() {
        crash::clear();
        HALTED.fetch_add(1, Ordering::SeqCst);
        loop {
            // SAFETY: it takes nothing, and is safe in a handler.
            unsafe { libc::pause() };
        }
    }
}
