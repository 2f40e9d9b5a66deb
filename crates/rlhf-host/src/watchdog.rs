//! Enforces a timeout on calls into a shared library.
//!
//! Each call runs on a dedicated thread. If it times out, a signal parks that thread forever, so that the caller can
//! safely go on to save a checkpoint.

use std::ffi::c_int;
use std::os::unix::thread::JoinHandleExt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::Result;

use crate::crash;
use crate::errors::PluginTimeout;

/// The signal that parks the thread. It is ignored by default, so handling it affects nothing else.
const HALT_SIGNAL: c_int = libc::SIGURG;
/// How many times the signal is sent, [`HALT_INTERVAL`] apart, before the process gives up and exits.
const MAX_HALT_ATTEMPTS: usize = 100;
const HALT_INTERVAL: Duration = Duration::from_millis(50);

/// The number of threads that have been parked.
static HALTED_THREADS: AtomicUsize = AtomicUsize::new(0);

type QueuedCall<'a> = Box<dyn FnOnce() + Send + 'a>;

/// Lets a closure that holds raw pointers move to the plugin's thread, while their owner waits for it.
struct AssertSend<T>(T);

// SAFETY: `rlhf.h` allows calls from any thread, and the caller blocks until the call has returned or has been parked.
unsafe impl<T> Send for AssertSend<T> {}

impl<T> AssertSend<T> {
    fn take(self) -> T {
        self.0
    }
}

pub(crate) struct Watchdog {
    calls: Sender<QueuedCall<'static>>,
    thread: JoinHandle<()>,
    timeout: Duration,
    /// The error to return after a timeout. It names the plugin and the setting to raise.
    timeout_error: PluginTimeout,
    has_timed_out: bool,
}

impl Watchdog {
    pub fn start(timeout: Duration, timeout_error: String) -> Result<Self> {
        let (calls, queue) = mpsc::channel::<QueuedCall>();
        let builder = std::thread::Builder::new().name("plugin".into()).stack_size(8 << 20);
        let thread = builder.spawn(move || {
            for call in queue {
                call();
            }
        })?;
        Ok(Self { calls, thread, timeout, timeout_error: PluginTimeout(timeout_error), has_timed_out: false })
    }

    /// Runs `call` on the plugin's thread, and waits for its result. After a timeout, the thread can be parked only
    /// while it is inside [`CrashLabel::during`](crash::CrashLabel::during).
    pub fn run<T: Send>(&mut self, call: impl FnOnce() -> T) -> Result<T, PluginTimeout> {
        if self.has_timed_out {
            return Err(self.timeout_error.clone());
        }
        let (reply, replies) = mpsc::channel();
        let call = AssertSend(call);
        let queued: QueuedCall = Box::new(move || drop(reply.send(call.take()())));
        // SAFETY: this function returns only after the call has finished with everything that it borrows, or when the
        // call will never run again.
        let _ = self.calls.send(unsafe { std::mem::transmute::<QueuedCall, QueuedCall<'static>>(queued) });

        let halted_before = HALTED_THREADS.load(Ordering::SeqCst);
        let mut wait = self.timeout;
        let mut attempts = 0;
        loop {
            match replies.recv_timeout(wait) {
                Ok(result) => return Ok(result),
                Err(RecvTimeoutError::Timeout) if HALTED_THREADS.load(Ordering::SeqCst) == halted_before => {
                    wait = HALT_INTERVAL
                }
                Err(_) => {
                    self.has_timed_out = true;
                    return Err(self.timeout_error.clone());
                }
            }
            crash::set_signal_handler(HALT_SIGNAL, on_halt);
            // SAFETY: the handle keeps the thread's id valid.
            unsafe { libc::pthread_kill(self.thread.as_pthread_t(), HALT_SIGNAL) };
            attempts += 1;
            if attempts == MAX_HALT_ATTEMPTS {
                // The plugin blocks the signal, and may still write to memory that the caller would free. This function
                // therefore must not return.
                eprintln!("error: {}", self.timeout_error);
                crash::exit_if_configured();
            }
        }
    }
}

extern "C" fn on_halt(_: c_int) {
    if crash::is_calling() {
        crash::clear();
        HALTED_THREADS.fetch_add(1, Ordering::SeqCst);
        loop {
            // SAFETY: `pause` takes no arguments, and is async-signal-safe.
            unsafe { libc::pause() };
        }
    }
}
