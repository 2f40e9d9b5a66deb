//! The user's own program, which plays an episode through the server with a key that names the episode.

use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result, bail};
use regex::Regex;
use rlhf_data::Conversation;
use rlhf_process::python::repeatable;
use rlhf_track::console::one_line;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;
use tokio::runtime::Runtime;

use super::play::Play;
use super::process::{Output, ProcessGroup};
use super::workers::{Raised, Worker};
use crate::server::Server;

pub struct Agent {
    /// `None` for one in Python, which a worker runs.
    command: Option<String>,
    /// The variables of the environment that it does not inherit.
    withheld: Vec<String>,
    server: Arc<Server>,
    base_url: String,
}

impl Agent {
    pub fn start(command: Option<String>, withheld: Vec<String>, model: &str, runtime: &Runtime) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("cannot listen for the agent's requests")?;
        let server = Server::new(model, 0, "");
        let address = server.listen(listener, runtime)?;
        Ok(Self { command, withheld, server, base_url: format!("http://{address}/v1") })
    }

    pub async fn play(&self, play: &Play, worker: Option<&mut Worker>, conversation: &mut Conversation) -> Result<()> {
        let key = format!("rlhf-{:032x}", rand::random::<u128>());
        self.server.open_episode(&key, play.service.clone(), play.recording.clone());
        let score = match worker {
            Some(worker) => {
                let arguments = json!({"row": play.row(), "base_url": self.base_url, "api_key": key});
                worker.ask("run", arguments, Some(play.seed()), play.watchdog()).await
            }
            None => self.run_command(play, &key).await,
        };
        self.server.close(&key);
        let score = match score {
            // An agent that gives up when it is refused a turn has run out of room, like a response that is cut.
            Err(error) if play.recording.limit_reached().is_some() && error.downcast_ref().is_some_and(is_refusal) => {
                Value::Null
            }
            score => score?,
        };
        (conversation.is_score_whole, conversation.score) = (!score.is_null(), Some(score).filter(|it| !it.is_null()));
        Ok(())
    }

    async fn run_command(&self, play: &Play, key: &str) -> Result<Value> {
        let mut command = Command::new("/bin/sh");
        let mut group = ProcessGroup::new()?;
        for name in &self.withheld {
            command.env_remove(name);
        }
        command.arg("-c").args(&self.command).env("OPENAI_BASE_URL", &self.base_url).env("OPENAI_API_KEY", key);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(group.id());
        let mut child = repeatable(&mut command).spawn().context("cannot start it")?;
        group.adopt(child.id())?;
        let (Some(input), Some(output), Some(errors)) = (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            bail!("it was started without its pipes")
        };
        // The group ends first, so that the wait for the child is short.
        let mut running = (Some(group), Reaped(child));
        let mut input = pipe::Sender::from_owned_fd(input.into())?;
        let row = format!("{}\n", play.row());
        tokio::spawn(async move { input.write_all(row.as_bytes()).await });
        let output = Output::read(pipe::Receiver::from_owned_fd(output.into())?);
        let errors = Output::read(pipe::Receiver::from_owned_fd(errors.into())?);

        let mut watchdog = play.watchdog();
        let status = loop {
            watchdog.tick().await.and_then(|()| output.check()).and_then(|()| errors.check())?;
            if let Some(status) = running.1.0.try_wait()? {
                // Any child that it has left would hold its output open.
                running.0 = None;
                if output.has_ended() && errors.has_ended() {
                    break status;
                }
            }
        };
        if !status.success() {
            bail!(Raised(format!("it ended with {status}{}", errors.printed().tail.last_words())));
        }
        match String::from_utf8_lossy(&output.printed().last_line).trim() {
            "" | "None" => Ok(Value::Null),
            line => serde_json::from_str(line)
                .ok()
                .with_context(|| format!("its last line is not a score in JSON, or null: {}", one_line(line, 200))),
        }
    }
}

/// Whether an agent failed on the server's refusal, and not on a bug of its own. Only Python's tracebacks say which.
fn is_refusal(Raised(message): &Raised) -> bool {
    static OF_A_REFUSAL: LazyLock<Regex> = LazyLock::new(|| {
        let signs = r"(?i)context_length_exceeded|bad.?request|\bchoices\b|(error|code|status)\W{1,3}400|400 client";
        Regex::new(signs).expect("the pattern is valid")
    });
    !message.contains("Traceback") || OF_A_REFUSAL.is_match(message)
}

struct Reaped(Child);

impl Drop for Reaped {
    fn drop(&mut self) {
        // It is ended or gone already, unless it has left its group.
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}
