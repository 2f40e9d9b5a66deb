//! An agent is the user's own program. It calls the model through a local OpenAI-compatible server, with an API key
//! that identifies its episode.

use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, LazyLock, Once};

use anyhow::{Context, Error, Result, bail};
use regex::Regex;
use rlhf_data::Conversation;
use rlhf_process::python::set_child_environment;
use rlhf_serve::server::{EpisodeSession, Server};
use rlhf_track::console::{self, one_line};
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;
use tokio::runtime::Runtime;

use super::context::EpisodeContext;
use super::process::{OutputReader, UnixProcessGroup};
use super::reference::ReferenceModel;
use super::result::read_result;
use super::workers::{TaskWorker, UserCodeError};

/// These turn off what agent frameworks would send to their vendors. A trace would hold the episode, and its API key.
pub const NO_TELEMETRY: [(&str, &str); 8] = [
    ("OPENAI_AGENTS_DISABLE_TRACING", "1"),
    ("LANGSMITH_TRACING", "false"),
    ("LANGCHAIN_TRACING_V2", "false"),
    ("LITELLM_LOCAL_MODEL_COST_MAP", "True"),
    ("CREWAI_DISABLE_TELEMETRY", "true"),
    ("HF_HUB_DISABLE_TELEMETRY", "1"),
    ("ANONYMIZED_TELEMETRY", "false"),
    ("DO_NOT_TRACK", "1"),
];

pub struct Agent {
    /// The agent's shell command. It is `None` for an agent in Python, which runs in a worker.
    command: Option<String>,
    /// The environment variables that the command does not inherit.
    hidden_variables: Vec<String>,
    server: Arc<Server>,
    base_url: String,
    pub reference: ReferenceModel,
}

impl Agent {
    /// Starts the agent's server on a free local port.
    pub fn start(
        command: Option<String>,
        hidden_variables: Vec<String>,
        model_name: &str,
        reference: ReferenceModel,
        runtime: &Runtime,
    ) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("cannot listen for the agent's requests")?;
        let server = Server::new(model_name, 0, "");
        let address = server.listen(listener, runtime)?;
        Ok(Self { command, hidden_variables, server, base_url: format!("http://{address}/v1"), reference })
    }

    pub async fn run_episode(
        &self,
        context: &EpisodeContext,
        worker: Option<&mut TaskWorker>,
        conversation: &mut Conversation,
    ) -> Result<()> {
        let api_key = format!("rlhf-{:032x}", rand::random::<u128>());
        let session =
            EpisodeSession { recording: context.recording.clone(), reference: self.reference.service.clone() };
        self.server.open_episode(&api_key, context.service.clone(), session);
        let result = match worker {
            Some(worker) => {
                let arguments = json!({
                    "row": context.row_json(),
                    "base_url": self.base_url,
                    "api_key": api_key,
                    "context": context.place,
                    "variables": Value::from_iter(self.client_variables(&api_key)),
                });
                worker.call("run", arguments, Some(context.seed()), context.watchdog()).await
            }
            None => self.run_command(context, &api_key).await,
        };
        self.server.close_episode(&api_key);
        let score = match result {
            Ok(score) => score,
            // An agent that gives up because a limit rejected its request has not failed. Its episode counts as
            // truncated.
            Err(error) if context.recording.limit_reached().is_some() && is_caused_by_rejection(&error) => Value::Null,
            // Frameworks raise an error for a reply that was cut off, most of all if they expect JSON.
            Err(error) if context.recording.ends_at_token_limit() && error.is::<UserCodeError>() => {
                static WARNING: Once = Once::new();
                WARNING.call_once(|| {
                    console::warn(format!(
                        "the agent raised an error after a reply that was cut off at data.max_response_length. Such \
                         episodes count as having no score. The first: {}",
                        one_line(&error.to_string(), 300)
                    ));
                });
                Value::Null
            }
            Err(error) => return Err(error),
        };
        conversation.score = read_result(score, &context.recording)?;
        conversation.is_score_whole = conversation.score.is_some();
        Ok(())
    }

    /// Returns the environment variables from which client libraries take their server and key by default.
    fn client_variables<'a>(&'a self, api_key: &'a str) -> [(&'static str, &'a str); 5] {
        [
            ("OPENAI_BASE_URL", &self.base_url),
            // LiteLLM and LangChain read this name first.
            ("OPENAI_API_BASE", &self.base_url),
            ("OPENAI_API_KEY", api_key),
            ("ANTHROPIC_BASE_URL", self.base_url.trim_end_matches("/v1")),
            ("ANTHROPIC_API_KEY", api_key),
        ]
    }

    /// Runs the shell command with the row on its standard input, and returns the score on its last line of output.
    async fn run_command(&self, context: &EpisodeContext, api_key: &str) -> Result<Value> {
        let mut process = self.spawn_command(context, api_key)?;
        let child = &mut process.child;
        let (Some(stdin), Some(stdout), Some(stderr)) = (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            bail!("it was started without its pipes")
        };
        let mut stdin = pipe::Sender::from_owned_fd(stdin.into())?;
        let row = format!("{}\n", context.row_json());
        tokio::spawn(async move { stdin.write_all(row.as_bytes()).await });
        let stdout = OutputReader::spawn(pipe::Receiver::from_owned_fd(stdout.into())?);
        let stderr = OutputReader::spawn(pipe::Receiver::from_owned_fd(stderr.into())?);

        let mut watchdog = context.watchdog();
        let status = loop {
            watchdog.tick().await?;
            stdout.check_size()?;
            stderr.check_size()?;
            if let Some(status) = process.child.try_wait()? {
                // Kill any processes that the command left behind, since they would keep its pipes open.
                process.group = None;
                if stdout.is_closed() && stderr.is_closed() {
                    break status;
                }
            }
        };
        if !status.success() {
            bail!(UserCodeError(format!("it ended with {status}{}", stderr.captured().tail.message_suffix())));
        }
        match String::from_utf8_lossy(&stdout.captured().last_line).trim() {
            "" | "None" => Ok(Value::Null),
            line => match serde_json::from_str(line) {
                Ok(score) => Ok(score),
                Err(_) => bail!("its last line is not a score in JSON, or null: {}", one_line(line, 200)),
            },
        }
    }

    fn spawn_command(&self, context: &EpisodeContext, api_key: &str) -> Result<AgentProcess> {
        let mut group = UnixProcessGroup::new()?;
        let mut command = Command::new("/bin/sh");
        command.arg("-c").args(&self.command);
        for name in &self.hidden_variables {
            command.env_remove(name);
        }
        command.envs(NO_TELEMETRY).envs(self.client_variables(api_key));
        command.env("RLHF_CONTEXT", json!(context.place).to_string());
        set_child_environment(&mut command);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(group.id());
        let child = command.spawn().context("cannot start it")?;
        group.set_member(child.id())?;
        Ok(AgentProcess { group: Some(group), child })
    }
}

/// Whether an agent failed because the server rejected a request, and not because of a bug of its own. Only a Python
/// traceback can tell the two apart, so any other failure of the agent's code is taken for a rejection.
fn is_caused_by_rejection(error: &Error) -> bool {
    static REJECTION: LazyLock<Regex> = LazyLock::new(|| {
        let pattern = r"(?i)context_length_exceeded|bad.?request|\bchoices\b|(error|code|status)\W{1,3}400|400 client";
        Regex::new(pattern).expect("the pattern is valid")
    });
    let Some(UserCodeError(message)) = error.downcast_ref() else { return false };
    !message.contains("Traceback") || REJECTION.is_match(message)
}

/// A running agent command. Dropping it kills the command and its descendants.
struct AgentProcess {
    group: Option<UnixProcessGroup>,
    child: Child,
}

impl Drop for AgentProcess {
    fn drop(&mut self) {
        // The group is killed first, so that the wait is short. The child survives that only if it has left the group.
        self.group = None;
        if self.child.kill().is_ok() {
            let _ = self.child.wait();
        }
    }
}
