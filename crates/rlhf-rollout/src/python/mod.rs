//! Python processes that run users' code. The modules beside this file are the other end: rlhf holds their text, so
//! nothing need be installed. A request is a line of JSON, and so is its reply.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use rlhf_dist::descendants;
use rlhf_track::console::one_line;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use serde_json::{Value, json};

/// Names and texts of modules. Each imports only those before it, and the last has `main`.
type Program = &'static [(&'static str, &'static str)];

macro_rules! program {
    ($($name:literal),+) => { &[$(($name, include_str!(concat!($name, ".py")))),+] };
}

pub const REWARD: Program = program!("rlhf_common", "rlhf_reward");
pub const TASK: Program =
    program!("rlhf_common", "rlhf_schemas", "rlhf_verl_stand_in", "rlhf_verl", "rlhf_trl", "rlhf_task");

/// An import that takes longer than this is said to be what the run waits for.
const PATIENCE: Duration = Duration::from_secs(3);
/// Of a process's output, kept to explain its death.
const TAIL_BYTES: usize = 1000;
/// Of a reply.
pub const MOST_BYTES: u64 = 16 << 20;

pub fn result(reply: &Value) -> Result<&Value> {
    reply["error"].as_str().map_or(Ok(&reply["result"]), |error| Err(anyhow!(one_line(error, 1000))))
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
    requests: Sender<String>,
    replies: Receiver<Vec<u8>>,
    tail: Arc<Mutex<Tail>>,
    is_ended: bool,
}

impl Interpreter {
    pub fn start(python: Option<&str>, program: Program) -> Result<Self> {
        let modules = json!(program).to_string();
        let mut child = spawn(python, modules.len() + 1)?;
        let (Some(mut input), Some(output), Some(mut errors)) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            bail!("Python was started without its pipes")
        };
        let ((requests, to_send), (reply, replies)) = (mpsc::channel::<String>(), mpsc::channel());
        let worker = Self { child, requests, replies, tail: Arc::default(), is_ended: false };
        std::thread::spawn(move || to_send.iter().try_for_each(|line| writeln!(input, "{line}")));
        std::thread::spawn(move || {
            let (mut output, mut line) = (BufReader::new(output), Vec::new());
            while output.by_ref().take(MOST_BYTES).read_until(b'\n', &mut line).is_ok_and(|count| count > 0) {
                // Whatever Python's own start-up prints comes before the worker has taken the stream.
                if line.starts_with(b"{") && reply.send(line.clone()).is_err() {
                    return;
                }
                line.clear();
            }
        });
        let tail = worker.tail.clone();
        std::thread::spawn(move || {
            let mut buffer = [0; 1 << 14];
            while let (Ok(count @ 1..), Ok(mut tail)) = (errors.read(&mut buffer), tail.lock()) {
                tail.add(&buffer[..count]);
            }
        });

        let _ = worker.requests.send(modules);
        Ok(worker)
    }

    /// The result of the first request, which has it import the user's code.
    pub fn load(&mut self, setup: &Value, limit: Duration, when_slow: impl FnOnce()) -> Result<Value> {
        self.send(setup);
        let mut reply = self.reply(limit.min(PATIENCE))?;
        if reply.is_none() && limit > PATIENCE {
            when_slow();
            reply = self.reply(limit - PATIENCE)?;
        }
        result(&reply.with_context(|| timed_out(limit, "reward.function.import_timeout"))?).cloned()
    }

    pub fn send(&self, request: &Value) {
        // If it is dead, the reply's channel says so.
        let _ = self.requests.send(request.to_string());
    }

    /// `None` if there is none in time.
    pub fn reply(&mut self, timeout: Duration) -> Result<Option<Value>> {
        match self.replies.recv_timeout(timeout) {
            Ok(line) => serde_json::from_slice(&line).map(Some).context("its reply is damaged or too large"),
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
    fn end(&mut self) -> String {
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

/// It reads so many `bytes` of modules first.
fn spawn(python: Option<&str>, bytes: usize) -> Result<Child> {
    let candidates = python.map_or(vec!["python3", "python"], |python| vec![python]);
    for program in &candidates {
        let mut command = Command::new(program);
        command.args(["-B", "-c", include_str!("start.py"), &bytes.to_string()]);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // A group of its own can be ended whole, and does not get the terminal's Ctrl-C.
        match repeatable(&mut command).process_group(0).spawn() {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            outcome => return outcome.with_context(|| format!("cannot start {program}")),
        }
    }
    bail!("{} was not found", candidates.join(" or "))
}

/// Has Python's sets keep one order from run to run, and requests to this machine pass by any proxy.
pub fn repeatable(command: &mut Command) -> &mut Command {
    let direct = std::env::var("no_proxy").or_else(|_| std::env::var("NO_PROXY")).unwrap_or_default();
    let direct = if direct == "*" { direct } else { format!("127.0.0.1,{direct}") };
    let seed = std::env::var_os("PYTHONHASHSEED").unwrap_or("0".into());
    command.env("PYTHONHASHSEED", seed).envs(["no_proxy", "NO_PROXY"].map(|name| (name, direct.trim_end_matches(','))))
}
