//! Finds which rank died first. When one rank dies, the launcher kills all the others and may not say which it was.
//!
//! Each rank keeps a Unix socket (its lifeline) open to the process that started the launcher. It sends its name as one
//! line, and a `.` before it exits deliberately. A socket that closes without the `.` belongs to a rank that died.

use std::io::{ErrorKind, Read, Write};
use std::path::PathBuf;
use std::process::Command;
use std::sync::OnceLock;
use std::sync::mpsc::Sender;
use std::thread::JoinHandle;

use anyhow::Result;
use mio::net::{UnixListener, UnixStream};
use mio::{Events, Interest, Poll, Token, Waker};

const SOCKET_VARIABLE: &str = "RLHF_LIFELINE";
const LISTENER: Token = Token(usize::MAX);
const STOP: Token = Token(usize::MAX - 1);

static CONNECTION: OnceLock<std::os::unix::net::UnixStream> = OnceLock::new();

/// Opens this rank's lifeline. It does nothing unless `--ranks` started this rank, on the same node.
pub(crate) fn connect(rank: usize, ranks: usize) {
    let Some(Ok(stream)) = std::env::var_os(SOCKET_VARIABLE).map(std::os::unix::net::UnixStream::connect) else {
        return;
    };
    let _ = writeln!(CONNECTION.get_or_init(|| stream), "rank {rank} of {ranks} (process {})", std::process::id());
}

/// Tells the supervisor that this rank is about to exit deliberately.
pub(crate) fn announce_exit() {
    if let Some(mut stream) = CONNECTION.get() {
        // This fails only if the supervisor is no longer listening.
        let _ = stream.write_all(b".");
    }
}

/// The supervisor's end of every rank's lifeline.
pub(crate) struct Lifelines {
    path: PathBuf,
    stop: Waker,
    thread: JoinHandle<Result<Option<String>>>,
}

impl Lifelines {
    /// Starts listening for the ranks that `launcher` will start, and passes them the socket's path. `started` gets
    /// one message, once they have all connected, and is then closed.
    pub fn listen(launcher: &mut Command, ranks: usize, started: Sender<()>) -> Result<Self> {
        let path = std::env::temp_dir().join(format!("rlhf-{}.socket", std::process::id()));
        // An earlier process with the same id may have been killed and left its socket behind.
        let _ = std::fs::remove_file(&path);
        let mut listener = UnixListener::bind(&path)?;
        let poll = Poll::new()?;
        poll.registry().register(&mut listener, LISTENER, Interest::READABLE)?;
        let stop = Waker::new(poll.registry(), STOP)?;
        let socket = path.clone();
        launcher.env(SOCKET_VARIABLE, &path);
        let on_all_connected = move || {
            let _ = std::fs::remove_file(&socket);
            let _ = started.send(());
        };
        let thread = std::thread::spawn(move || watch(poll, &listener, ranks, on_all_connected));
        Ok(Self { path, stop, thread })
    }

    /// Returns the name of the rank that died, if one did before any rank exited deliberately. Call this after the
    /// launcher has exited.
    pub fn first_dead_rank(self) -> Option<String> {
        let _ = std::fs::remove_file(&self.path);
        self.stop.wake().ok()?;
        self.thread.join().ok()?.ok()?
    }
}

/// Polls the lifelines until one ends. Events arrive in the order in which they happened, however late this thread
/// wakes.
fn watch(
    mut poll: Poll,
    listener: &UnixListener,
    ranks: usize,
    on_all_connected: impl FnOnce(),
) -> Result<Option<String>> {
    let mut on_all_connected = Some(on_all_connected);
    let mut events = Events::with_capacity(ranks + 2);
    let mut connections = Vec::<(UnixStream, String)>::new();
    loop {
        match poll.poll(&mut events, None) {
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            outcome => outcome?,
        }
        for event in &events {
            match event.token() {
                STOP => return Ok(None),
                LISTENER => {
                    while let Ok((mut stream, _)) = listener.accept() {
                        poll.registry().register(&mut stream, Token(connections.len()), Interest::READABLE)?;
                        connections.push((stream, String::new()));
                    }
                    if let Some(on_all_connected) = on_all_connected.take_if(|_| connections.len() == ranks) {
                        on_all_connected();
                    }
                }
                Token(index) => {
                    let (stream, received) = &mut connections[index];
                    // While the rank is alive, the read ends with `WouldBlock`.
                    let has_ended = stream.read_to_string(received).is_ok();
                    if received.ends_with('.') {
                        return Ok(None);
                    } else if has_ended {
                        return Ok(received.strip_suffix('\n').map(Into::into));
                    }
                }
            }
        }
    }
}
