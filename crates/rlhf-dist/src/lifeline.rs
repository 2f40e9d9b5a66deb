//! Finds the rank that died first, since a launcher ends all the others, and may not say which it was.
//!
//! Each rank holds a connection to the process that ran the launcher. It sends its name as a line, and a further byte
//! if it ends by its own choice.

use std::io::{ErrorKind, Read, Write};
use std::path::PathBuf;
use std::process::Command;
use std::sync::OnceLock;
use std::thread::JoinHandle;

use anyhow::Result;
use mio::net::{UnixListener, UnixStream};
use mio::{Events, Interest, Poll, Token, Waker};

const SOCKET: &str = "RLHF_LIFELINE";
const LISTENER: Token = Token(usize::MAX);
const STOP: Token = Token(usize::MAX - 1);

static HELD: OnceLock<std::os::unix::net::UnixStream> = OnceLock::new();

/// Does nothing unless `--ranks` started this rank, on the same host.
pub(crate) fn hold(rank: usize, ranks: usize) {
    let Some(Ok(stream)) = std::env::var_os(SOCKET).map(std::os::unix::net::UnixStream::connect) else { return };
    let _ = writeln!(HELD.get_or_init(|| stream), "rank {rank} of {ranks} (process {})", std::process::id());
}

pub(crate) fn release() {
    // It fails only if nobody is listening any more.
    let _ = HELD.get().map(|mut stream| stream.write_all(b"."));
}

pub(crate) struct Lifelines {
    path: PathBuf,
    stop: Waker,
    thread: JoinHandle<Result<Option<String>>>,
}

impl Lifelines {
    /// For the ranks that `launcher` will start.
    pub fn offer(launcher: &mut Command, ranks: usize) -> Result<Self> {
        let path = std::env::temp_dir().join(format!("rlhf-{}.socket", std::process::id()));
        // An earlier process with this id may have been killed.
        let _ = std::fs::remove_file(&path);
        let mut listener = UnixListener::bind(&path)?;
        let poll = Poll::new()?;
        poll.registry().register(&mut listener, LISTENER, Interest::READABLE)?;
        let stop = Waker::new(poll.registry(), STOP)?;
        let socket = path.clone();
        launcher.env(SOCKET, &path);
        let thread = std::thread::spawn(move || watch(poll, &listener, ranks, || drop(std::fs::remove_file(&socket))));
        Ok(Self { path, stop, thread })
    }

    /// Once the launcher has ended: the rank that was lost, if one was before any chose to end.
    pub fn lost(self) -> Option<String> {
        let _ = std::fs::remove_file(&self.path);
        self.stop.wake().ok()?;
        self.thread.join().ok()?.ok()?
    }
}

/// Events come in the order in which they happened, however late this thread wakes.
fn watch(mut poll: Poll, listener: &UnixListener, ranks: usize, when_all_hold: impl Fn()) -> Result<Option<String>> {
    let mut events = Events::with_capacity(ranks + 2);
    let mut lines = Vec::<(UnixStream, String)>::new();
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
                        poll.registry().register(&mut stream, Token(lines.len()), Interest::READABLE)?;
                        lines.push((stream, String::new()));
                    }
                    (lines.len() == ranks).then(&when_all_hold);
                }
                Token(at) => {
                    let (stream, heard) = &mut lines[at];
                    // While the rank lives, it fails for want of more.
                    let has_ended = stream.read_to_string(heard).is_ok();
                    if heard.ends_with('.') {
                        return Ok(None);
                    } else if has_ended {
                        return Ok(heard.strip_suffix('\n').map(Into::into));
                    }
                }
            }
        }
    }
}
