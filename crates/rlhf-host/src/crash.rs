//! Prints the name of a plugin that crashes or calls `exit`. No checkpoint is saved in that case, because the plugin
//! may have corrupted any memory.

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

/// The label of the plugin that is being called, or null. It is not thread-local, because a plugin may crash on a
/// thread that it started itself.
static RUNNING_PLUGIN: AtomicPtr<String> = AtomicPtr::new(null_mut());
/// The signal handlers that ours replaced. Crashes outside a plugin are passed on to them.
static PREVIOUS_HANDLERS: OnceLock<[libc::sigaction; FAULTS.len()]> = OnceLock::new();
static EXIT_HOOK: OnceLock<fn() -> !> = OnceLock::new();

thread_local! {
    static IS_CALLING: Cell<bool> = const { Cell::new(false) };
}

/// Sets the function that ends the process after a plugin has crashed, has called `exit`, or has hung and cannot be
/// stopped. `end` may run in a signal handler or an exit handler.
///
/// If no function is set, a crash or an exit proceeds as usual, and a hung call is waited for.
pub fn on_fatal(end: fn() -> !) {
    EXIT_HOOK.get_or_init(|| end);
}

/// Ends the process through the function given to [`on_fatal`]. It returns only if there is none.
pub(crate) fn exit_if_configured() {
    if let Some(end) = EXIT_HOOK.get() {
        end()
    }
}

/// How a crash report refers to a plugin, as in "the reward plugin `x`". The text is never freed, because a signal
/// handler may read it at any time.
#[derive(Clone, Copy)]
pub(crate) struct CrashLabel(&'static String);

impl CrashLabel {
    /// Makes a label. The first call also installs the signal handlers and the exit handler.
    pub fn new(label: String) -> Self {
        PREVIOUS_HANDLERS.get_or_init(|| {
            // SAFETY: `on_exit` only reads statics and makes system calls.
            unsafe { libc::atexit(on_exit) };
            FAULTS.map(|(signal, _)| set_signal_handler(signal, on_fault))
        });
        Self(Box::leak(Box::new(label)))
    }

    /// Runs `call`, and attributes any crash during it to this plugin.
    pub fn during<T>(self, call: impl FnOnce() -> T) -> T {
        RUNNING_PLUGIN.store(std::ptr::from_ref(self.0).cast_mut(), Ordering::SeqCst);
        IS_CALLING.set(true);
        let result = call();
        clear();
        result
    }
}

/// Returns whether this thread is inside [`CrashLabel::during`].
pub(crate) fn is_calling() -> bool {
    IS_CALLING.get()
}

/// Records that no plugin is running.
pub(crate) fn clear() {
    IS_CALLING.set(false);
    RUNNING_PLUGIN.store(null_mut(), Ordering::SeqCst);
}

/// Installs a signal handler, and returns the previous one. The handler uses the alternate stack, so it also runs after
/// a stack overflow.
pub(crate) fn set_signal_handler(signal: c_int, handler: extern "C" fn(c_int)) -> libc::sigaction {
    // SAFETY: zeros are a valid `sigaction`, and our handlers call only async-signal-safe functions.
    unsafe {
        let [mut ours, mut previous]: [libc::sigaction; 2] = std::mem::zeroed();
        ours.sa_sigaction = handler as usize;
        ours.sa_flags = libc::SA_ONSTACK | libc::SA_RESTART;
        libc::sigaction(signal, &ours, &mut previous);
        previous
    }
}

extern "C" fn on_fault(signal: c_int) {
    let index = FAULTS.iter().position(|(fault, _)| *fault == signal).unwrap_or(0);
    report_running_plugin([
        " crashed (",
        FAULTS[index].1,
        "); look for a bad pointer or index in it, or try `rlhf plugin check`\n",
    ]);
    // SAFETY: this restores the handler that `sigaction` returned. A bad memory access then repeats and reaches that
    // handler, whereas a signal that was sent explicitly has to be raised again.
    unsafe {
        let Some(previous) = PREVIOUS_HANDLERS.get() else { libc::abort() };
        libc::sigaction(signal, &previous[index], null_mut());
        if previous[index].sa_sigaction == libc::SIG_DFL {
            libc::raise(signal);
        }
    }
}

extern "C" fn on_exit() {
    if is_calling() {
        report_running_plugin([" ended the process, by calling exit; ", "it should return an error instead", "\n"]);
    }
}

/// If a plugin is being called, prints its label followed by `message`, and ends the process.
fn report_running_plugin(message: [&str; 3]) {
    // SAFETY: the pointer is null or to a label that is never freed, and `write` is safe in a handler.
    unsafe {
        let Some(label) = RUNNING_PLUGIN.load(Ordering::SeqCst).as_ref() else { return };
        // A single write keeps the lines of different ranks from mixing. A signal handler must not allocate.
        let mut line = [0_u8; 4096];
        let mut length = 0;
        for (slot, byte) in line.iter_mut().zip(["error: ", label].into_iter().chain(message).flat_map(str::bytes)) {
            *slot = byte;
            length += 1;
        }
        libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), length);
    }
    exit_if_configured();
}
