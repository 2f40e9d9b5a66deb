//! Python processes that run users' code. rlhf holds the text of the modules at the other end, so nothing need be
//! installed. A request is a line of JSON, and so is its reply. Arrays go before it as raw bytes, after a line that
//! gives their size.

use std::ffi::OsString;
use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use rlhf_track::console::one_line;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use serde_json::{Value, json};

use crate::{descendants, own_program};

/// Names and texts of modules. Each imports only `rlhf_common` and those before it, and the last has `main`.
pub type Program = &'static [(&'static str, &'static str)];

/// The [`Program`] of these files, which lie beside the caller's.
#[macro_export]
macro_rules! program {
    ($($name:literal),+) => { &[$(($name, include_str!(concat!($name, ".py")))),+] };
}

/// Names the interpreter, where no setting does.
pub const VARIABLE: &str = "RLHF_PYTHON";
/// What the wheel installs beside the binary. It starts the interpreter that pip installed it for.
const INSTALLED_WITH: &str = "rlhf-python";
/// Begins the line before an attachment.
const ATTACHED: &str = "{attached} ";

/// An import that takes longer than this is said to be what the run waits for.
const PATIENCE: Duration = Duration::from_secs(3);
/// Of a process's output, kept to explain its death.
const TAIL_BYTES: usize = 1000;
/// Of a reply.
pub const MOST_BYTES: u64 = 16 << 20;

pub fn result(reply: &Value) -> Result<&Value> {
    reply["error"].as_str().map_or(Ok(&reply["result"]), |error| Err(anyhow!(one_line(error, 1000))))
}

/// What a reply with an error says of where that came from, on lines of their own.
pub fn origin_of_error(reply: &Value) -> String {
    let trace = reply["trace"].as_str().map(|trace| format!("\n{trace}"));
    let python = reply["python"].as_str().map(|python| format!("\nIt ran in {python}"));
    trace.into_iter().chain(python).collect()
}

pub fn timed_out(limit: Duration, setting: &str) -> String {
    format!("it timed out after {} s ({setting}), and was ended with its children", limit.as_secs_f64())
}

/// The end of what a process has printed.
#[derive(Default)]
pub struct Tail(Vec<u8>);

impl Tail {
    pub fn add(&mut self, bytes: &[u8]) {
        self.0.extend(bytes);
        self.0.drain(..self.0.len().saturating_sub(TAIL_BYTES));
    }

    /// To end a message with.
    pub fn last_words(&self) -> String {
        match String::from_utf8_lossy(&self.0).trim() {
            "" => String::new(),
            words => format!("; it last printed: {}", one_line(words, TAIL_BYTES)),
        }
    }
}

/// A Python process. Its pipes are served by threads, so that nothing it does can block ours.
pub struct Interpreter {
    child: Child,
    requests: Sender<Vec<u8>>,
    /// Each line, with its attachment.
    replies: Receiver<[Vec<u8>; 2]>,
    tail: Arc<Mutex<Tail>>,
    is_ended: bool,
}

impl Interpreter {
    pub fn start(python: Option<&str>, program: Program) -> Result<Self> {
        Self::start_without(python, program, &[])
    }

    /// It does not inherit the `withheld` variables of the environment.
    pub fn start_without(python: Option<&str>, program: Program, withheld: &[String]) -> Result<Self> {
        let modules = json!([program!("rlhf_common"), program].concat());
        let mut child = spawn(python, modules.to_string().len() + 1, withheld)?;
        let (Some(mut input), Some(output), Some(mut errors)) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            bail!("Python was started without its pipes")
        };
        let (requests, to_send) = mpsc::channel::<Vec<u8>>();
        let (reply, replies) = mpsc::channel();
        let worker = Self { child, requests, replies, tail: Arc::default(), is_ended: false };
        std::thread::spawn(move || to_send.iter().try_for_each(|bytes| input.write_all(&bytes)));
        std::thread::spawn(move || read_replies(BufReader::new(output), &reply));
        let tail = worker.tail.clone();
        std::thread::spawn(move || {
            let mut buffer = [0; 1 << 14];
            while let (Ok(count @ 1..), Ok(mut tail)) = (errors.read(&mut buffer), tail.lock()) {
                tail.add(&buffer[..count]);
            }
        });

        worker.send(&modules);
        Ok(worker)
    }

    /// The reply to the first request, which has it import the user's code. `None` if there is none in time.
    pub fn load(&mut self, setup: &Value, limit: Duration, when_slow: impl FnOnce()) -> Result<Option<Value>> {
        self.send(setup);
        let reply = self.reply(limit.min(PATIENCE))?;
        if reply.is_some() || limit <= PATIENCE {
            return Ok(reply);
        }
        when_slow();
        self.reply(limit - PATIENCE)
    }

    pub fn send(&self, request: &Value) {
        self.send_with(request, Vec::new());
    }

    pub fn send_with(&self, request: &Value, attachment: Vec<u8>) {
        let size = if attachment.is_empty() { String::new() } else { format!("{ATTACHED}{}\n", attachment.len()) };
        for bytes in [size.into(), attachment, format!("{request}\n").into()] {
            // If it is dead, the reply's channel says so.
            let _ = self.requests.send(bytes);
        }
    }

    /// `None` if there is none in time.
    pub fn reply(&mut self, timeout: Duration) -> Result<Option<Value>> {
        Ok(self.reply_with(timeout)?.map(|(reply, _)| reply))
    }

    /// The same with its attachment.
    pub fn reply_with(&mut self, timeout: Duration) -> Result<Option<(Value, Vec<u8>)>> {
        match self.replies.recv_timeout(timeout) {
            Ok([line, attachment]) => {
                Ok(Some((serde_json::from_slice(&line).context("its reply is damaged or too large")?, attachment)))
            }
            Err(RecvTimeoutError::Timeout) => Ok(None),
            Err(RecvTimeoutError::Disconnected) => {
                // Time for it to finish dying, and for its last words to arrive.
                std::thread::sleep(Duration::from_millis(50));
                let status = self.end();
                let words = self.tail.lock().map(|tail| tail.last_words()).unwrap_or_default();
                bail!("its process died ({status}){words}")
            }
        }
    }

    /// Ends it and all that it started, and says how it exited.
    pub fn end(&mut self) -> String {
        // Only once: after the wait, its id may be another process's.
        if !std::mem::replace(&mut self.is_ended, true) {
            let leader = Pid::from_child(&self.child);
            // These fail only for a process that is gone already.
            for pid in descendants(self.child.id()) {
                let _ = kill_process(pid, Signal::KILL);
            }
            let _ = kill_process_group(leader, Signal::KILL);
        }
        self.child.wait().map_or_else(|error| error.to_string(), |status| status.to_string())
    }
}

impl Drop for Interpreter {
    fn drop(&mut self) {
        self.end();
    }
}

fn read_replies(mut output: impl BufRead, replies: &Sender<[Vec<u8>; 2]>) -> Option<()> {
    let mut line = Vec::new();
    let mut attachment = Vec::new();
    while output.by_ref().take(MOST_BYTES).read_until(b'\n', &mut line).ok()? > 0 {
        let line = std::mem::take(&mut line);
        if let Some(size) = line.strip_prefix(ATTACHED.as_bytes()) {
            let size = str::from_utf8(size).ok()?.trim().parse().ok()?;
            output.by_ref().take(size).read_to_end(&mut attachment).ok()?;
        } else if line.starts_with(b"{") {
            // Whatever else Python's own start-up prints comes before the worker has taken the stream.
            replies.send([line, std::mem::take(&mut attachment)]).ok()?;
        }
    }
    None
}

/// The programs to try in turn, given the one that a setting names.
pub fn candidates(named: Option<&str>) -> Vec<OsString> {
    let installed = || Some(own_program().ok()?.with_file_name(INSTALLED_WITH)).filter(|path| path.exists());
    let variable = || std::env::var_os(VARIABLE).filter(|python| !python.is_empty());
    let chosen = named.map(OsString::from).or_else(variable).or_else(|| installed().map(Into::into));
    chosen.map_or(vec!["python3".into(), "python".into()], |python| vec![python])
}

/// It reads so many `bytes` of modules first.
fn spawn(python: Option<&str>, bytes: usize, withheld: &[String]) -> Result<Child> {
    let candidates = candidates(python);
    for program in &candidates {
        let mut command = Command::new(program);
        command.args(["-B", "-c", include_str!("start.py"), &bytes.to_string()]);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        for name in withheld {
            command.env_remove(name);
        }
        // A group of its own can be ended whole, and does not get the terminal's Ctrl-C.
        match repeatable(&mut command).process_group(0).spawn() {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            outcome => return outcome.with_context(|| format!("cannot start {}", program.display())),
        }
    }
    bail!("{} was not found", candidates.join(" or ".as_ref()).display())
}

/// Has Python's sets keep one order from run to run, and requests to this machine pass by any proxy.
pub fn repeatable(command: &mut Command) -> &mut Command {
    let direct = std::env::var("no_proxy").or_else(|_| std::env::var("NO_PROXY")).unwrap_or_default();
    let direct = if direct == "*" { direct } else { format!("127.0.0.1,{direct}") };
    let seed = std::env::var_os("PYTHONHASHSEED").unwrap_or("0".into());
    command.env("PYTHONHASHSEED", seed).envs(["no_proxy", "NO_PROXY"].map(|name| (name, direct.trim_end_matches(','))))
}
