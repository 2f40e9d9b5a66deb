//! Kills all the processes of an episode or worker together, and captures their output.

use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, ensure};
use rlhf_process::descendants;
use rlhf_process::python::OutputTail;
use rustix::process::{Pid, Signal, getpgid, kill_process, kill_process_group};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::task::JoinHandle;

/// The maximum that an episode may print to one stream.
const MAX_OUTPUT_BYTES: usize = 16 << 20;

/// The group's leader runs this script. It reads the member's process id, waits until rlhf closes its standard input by
/// dying, and kills the group. On Linux it also kills those of the member's descendants that have left the group. It
/// ignores signals that are sent to the whole job, because rlhf handles those.
const LEADER_SCRIPT: &str = r#"
    trap '' TERM HUP INT
    end_children() { for child in $(cat /proc/$1/task/*/children); do (end_children $child; kill -KILL $child); done; }
    read member
    read _
    grep -qE "^NSpgid:.*\b$$\b" /proc/$member/status && end_children $member
    kill -KILL 0
"#;

/// A Unix process group. Its members and their descendants are killed when it is dropped, and also when rlhf dies.
pub struct UnixProcessGroup {
    leader: Child,
    /// The id of the process that runs the user's code.
    member: Option<u32>,
}

impl UnixProcessGroup {
    pub fn new() -> Result<Self> {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", LEADER_SCRIPT]).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        let leader = command.process_group(0).spawn().context("cannot start /bin/sh")?;
        Ok(Self { leader, member: None })
    }

    pub fn set_member(&mut self, pid: u32) -> Result<()> {
        self.member = Some(pid);
        let leader_stdin = self.leader.stdin.as_mut().context("the group's leader has no pipe")?;
        Ok(writeln!(leader_stdin, "{pid}")?)
    }

    pub fn id(&self) -> i32 {
        self.leader.id() as i32
    }
}

impl Drop for UnixProcessGroup {
    fn drop(&mut self) {
        let group = Pid::from_child(&self.leader);
        // If the member has exited, its id may now belong to another process, so its group is checked first. Killing
        // fails only for a process that has already exited.
        if let Some(member) = self.member
            && let Some(member_pid) = Pid::from_raw(member as i32)
            && getpgid(Some(member_pid)) == Ok(group)
        {
            for pid in descendants(member) {
                let _ = kill_process(pid, Signal::KILL);
            }
        }
        let _ = kill_process_group(group, Signal::KILL);
        let _ = self.leader.wait();
    }
}

/// Reads one of a process's output streams in the background, up to [`MAX_OUTPUT_BYTES`].
pub struct OutputReader {
    captured: Arc<Mutex<CapturedOutput>>,
    task: JoinHandle<()>,
}

#[derive(Default)]
pub struct CapturedOutput {
    total_bytes: usize,
    pub tail: OutputTail,
    /// The last line that is not blank, with any whitespace after it.
    pub last_line: Vec<u8>,
}

impl OutputReader {
    pub fn spawn(stream: impl AsyncRead + Send + Unpin + 'static) -> Self {
        let captured = Arc::<Mutex<CapturedOutput>>::default();
        let task = tokio::spawn(capture(stream, captured.clone()));
        Self { captured, task }
    }

    pub fn captured(&self) -> MutexGuard<'_, CapturedOutput> {
        self.captured.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Fails if the process has printed too much.
    pub fn check_size(&self) -> Result<()> {
        ensure!(
            !self.captured().is_too_large(),
            "it flooded its output with over {} MiB, and was killed",
            MAX_OUTPUT_BYTES >> 20
        );
        Ok(())
    }

    /// Whether the stream has been read to its end.
    pub fn is_closed(&self) -> bool {
        self.task.is_finished()
    }
}

impl Drop for OutputReader {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn capture(mut stream: impl AsyncRead + Unpin, captured: Arc<Mutex<CapturedOutput>>) {
    let mut buffer = vec![0; 1 << 14];
    while let Ok(count @ 1..) = stream.read(&mut buffer).await {
        let is_too_large = {
            let mut captured = captured.lock().unwrap_or_else(PoisonError::into_inner);
            captured.push(&buffer[..count]);
            captured.is_too_large()
        };
        if is_too_large {
            // The stream stays open. Otherwise the process would die of a broken pipe, which would hide the real cause.
            return std::future::pending().await;
        }
    }
}

impl CapturedOutput {
    fn push(&mut self, bytes: &[u8]) {
        self.total_bytes += bytes.len();
        self.tail.push(bytes);
        self.last_line.extend(bytes);
        if let Some(newline) = self.last_line.trim_ascii_end().iter().rposition(|&byte| byte == b'\n') {
            self.last_line.drain(..=newline);
        }
    }

    fn is_too_large(&self) -> bool {
        self.total_bytes > MAX_OUTPUT_BYTES
    }
}
