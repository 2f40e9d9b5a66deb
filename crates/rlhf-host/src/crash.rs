//! Names the plugin that crashes, or that ends the process. Nothing is saved then, as it may have damaged any memory.

use std::cell::Cell;
use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, Ordering};

const FAULTS: [(c_int, &str); 6] = [
    (libc::SIGSEGV, "SIGSEGV"),
    (libc::SIGBUS, "SIGBUS"),
    (libc::SIGILL, "SIGILL"),
    (libc::SIGFPE, "SIGFPE"),
    (libc::SIGABRT, "SIGABRT"),
    (libc::SIGTRAP, "SIGTRAP"),
];

/// What is being called. It is not the thread's own, since a plugin may crash on a thread that it started.
static CALLED: AtomicPtr<String> = AtomicPtr::new(null_mut());
/// The handlers that ours replaced, for crashes that are no plugin's.
static EARLIER: OnceLock<[libc::sigaction; FAULTS.len()]> = OnceLock::new();
static END: OnceLock<fn() -> !> = OnceLock::new();

thread_local! {
    static IS_CALLING: Cell<bool> = const { Cell::new(false) };
}

/// Says how the process ends once a plugin has been named that crashed, called `exit`, or hangs and cannot be halted.
/// `end` may run in a signal's handler or an exit handler. With none, a crash or an exit takes its own course, and a
/// hung call is waited for.
pub fn on_fatal(end: fn() -> !) {
    END.get_or_init(|| end);
}

/// Returns only if [`on_fatal`] was never called.
pub(crate) fn give_up() {
    if let Some(end) = END.get() {
        end()
    }
}

/// Words such as "the reward plugin `x`". They are never freed, since a handler may read them at any time.
#[derive(Clone, Copy)]
pub(crate) struct Suspect(&'static String);

impl Suspect {
    pub fn new(label: String) -> Self {
        EARLIER.get_or_init(|| {
            // SAFETY: `on_exit` only reads statics and makes system calls.
            unsafe { libc::atexit(on_exit) };
            FAULTS.map(|(signal, _)| handle(signal, on_fault))
        });
        Self(Box::leak(Box::new(label)))
    }

    pub fn during<T>(self, call: impl FnOnce() -> T) -> T {
        CALLED.store(std::ptr::from_ref(self.0).cast_mut(), Ordering::SeqCst);
        IS_CALLING.set(true);
        let result = call();
        clear();
        result
    }
}

/// Whether this thread is within [`Suspect::during`].
pub(crate) fn is_calling() -> bool {
    IS_CALLING.get()
}

pub(crate) fn clear() {
    IS_CALLING.set(false);
    CALLED.store(null_mut(), Ordering::SeqCst);
}

/// Sets a signal's handler, which runs even when the stack has overflowed, and gives the earlier one.
pub(crate) fn handle(signal: c_int, handler: extern "C" fn(c_int)) -> libc::sigaction {
    // SAFETY: zeros are a valid `sigaction`, and our handlers call only what is safe within one.
    unsafe {
        let [mut ours, mut earlier]: [libc::sigaction; 2] = std::mem::zeroed();
        (ours.sa_sigaction, ours.sa_flags) = (handler as usize, libc::SA_ONSTACK | libc::SA_RESTART);
        libc::sigaction(signal, &ours, &mut earlier);
        earlier
    }
}

extern "C" fn on_fault(signal: c_int) {
    let at = FAULTS.iter().position(|(fault, _)| *fault == signal).unwrap_or(0);
    accuse([" crashed (", FAULTS[at].1, "); look for a bad pointer or index in it, or try `rlhf plugin check`\n"]);
    // SAFETY: it puts back what `sigaction` gave. A bad access then happens again, and meets that handler; a signal
    // that was sent has to be sent again.
    unsafe {
        let Some(earlier) = EARLIER.get() else { libc::abort() };
        libc::sigaction(signal, &earlier[at], null_mut());
        if earlier[at].sa_sigaction == libc::SIG_DFL {
            libc::raise(signal);
        }
    }
}

extern "C" fn on_exit() {
    if is_calling() {
        accuse([" ended the process, by calling exit; ", "it should return an error instead", "\n"]);
    }
}

/// Names the plugin that is being called, if one is, and gives up.
fn accuse(words: [&str; 3]) {
    // SAFETY: the pointer is null or to a label that is never freed, and `write` is safe in a handler.
    unsafe {
        let Some(label) = CALLED.load(Ordering::SeqCst).as_ref() else { return };
        // In one write, so that ranks' lines do not mix, and with no allocation.
        let mut line = [0_u8; 4096];
        let mut length = 0;
        for (slot, byte) in line.iter_mut().zip(["error: ", label].into_iter().chain(words).flat_map(str::bytes)) {
            (*slot, length) = (byte, length + 1);
        }
        libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), length);
    }
    give_up();
}
