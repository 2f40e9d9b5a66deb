//! The processes of one episode or worker: ending them all, and taking what they print.

use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, ensure};
use rlhf_process::descendants;
use rlhf_process::python::Tail;
use rustix::process::{Pid, Signal, getpgid, kill_process, kill_process_group};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::task::JoinHandle;

/// That an episode may print.
const MOST_BYTES: usize = 16 << 20;

/// Reads the member's id, and waits for rlhf to be gone. On Linux it then also ends the member's descendants that have
/// left the group. A signal to the whole job is rlhf's to act on.
const LEADER: &str = r#"
    trap '' TERM HUP INT
    end_children() { for child in $(cat /proc/$1/task/*/children); do (end_children $child; kill -KILL $child); done; }
    read member
    read _
    grep -qE "^NSpgid:.*\b$$\b" /proc/$member/status && end_children $member
    kill -KILL 0
"#;

/// Dropping it ends its members and all that they started. So does rlhf's death, which its leader waits for.
pub struct ProcessGroup {
    leader: Child,
    /// The one that runs the user's code.
    member: Option<u32>,
}

impl ProcessGroup {
    pub fn new() -> Result<Self> {
        let mut leader = Command::new("/bin/sh");
        leader.args(["-c", LEADER]).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        Ok(Self { leader: leader.process_group(0).spawn().context("cannot start /bin/sh")?, member: None })
    }

    pub fn adopt(&mut self, member: u32) -> Result<()> {
        self.member = Some(member);
        Ok(writeln!(self.leader.stdin.as_mut().context("the group's leader has no pipe")?, "{member}")?)
    }

    pub fn id(&self) -> i32 {
        self.leader.id() as i32
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        let group = Pid::from_child(&self.leader);
        // A member that is gone may have left its id to another process.
        let is_member = |id: &u32| Pid::from_raw(*id as i32).is_some_and(|pid| getpgid(Some(pid)) == Ok(group));
        // These fail only for a process that is gone already.
        for pid in self.member.filter(is_member).into_iter().flat_map(descendants) {
            let _ = kill_process(pid, Signal::KILL);
        }
        let _ = kill_process_group(group, Signal::KILL);
        let _ = self.leader.wait();
    }
}

/// What a process prints. Past the limit it is read no further.
pub struct Output {
    printed: Arc<Mutex<Printed>>,
    reader: JoinHandle<()>,
}

#[derive(Default)]
pub struct Printed {
    bytes: usize,
    pub tail: Tail,
    /// The last line that is not blank, with any line ends after it.
    pub last_line: Vec<u8>,
}

impl Output {
    pub fn read(mut stream: impl AsyncRead + Send + Unpin + 'static) -> Self {
        let printed = Arc::<Mutex<Printed>>::default();
        let shared = printed.clone();
        let reader = tokio::spawn(async move {
            let mut buffer = vec![0; 1 << 14];
            while let Ok(count @ 1..) = stream.read(&mut buffer).await {
                if shared.lock().unwrap_or_else(PoisonError::into_inner).add(&buffer[..count]) > MOST_BYTES {
                    // Closing the stream would have it die of that instead.
                    return std::future::pending().await;
                }
            }
        });
        Self { printed, reader }
    }

    pub fn printed(&self) -> MutexGuard<'_, Printed> {
        self.printed.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn check(&self) -> Result<()> {
        ensure!(
            self.printed().bytes <= MOST_BYTES,
            "it flooded its output with over {} MiB, and was ended",
            MOST_BYTES >> 20
        );
        Ok(())
    }

    pub fn has_ended(&self) -> bool {
        self.reader.is_finished()
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        self.reader.abort();
    }
}

impl Printed {
    /// Gives the count so far.
    fn add(&mut self, bytes: &[u8]) -> usize {
        self.tail.add(bytes);
        self.last_line.extend(bytes);
        let earlier = self.last_line.trim_ascii_end().iter().rposition(|&byte| byte == b'\n');
        self.last_line.drain(..earlier.map_or(0, |at| at + 1));
        self.bytes += bytes.len();
        self.bytes
    }
}
