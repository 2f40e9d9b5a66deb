//! `rlhf serve` and `rlhf chat`: a model that answers over HTTP, or in the terminal.

use std::io::{self, IsTerminal, Write};
use std::net::{TcpListener, ToSocketAddrs};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use rlhf_model::{DriverConfig, Engine, EngineConfig, Model, Workload};
use rlhf_rollout::{ChatTools, Task};
use rlhf_run::options::engine_config;
use rlhf_run::{Job, resolve};
use rlhf_serve::server::{self, Server};
use rlhf_serve::{
    CompletionRequest, CompletionService, FinishReason, GenerationQueue, PromptInput, Reply, ResponseDelta,
};
use rlhf_settings::{Command, Inputs};
use rlhf_track::console;
use serde_json::json;

/// The API key is not a setting, since settings are printed and stored.
const KEY: &str = "RLHF_API_KEY";
/// Without `rollout.max_turns`, this stops a chat's model that never stops calling tools.
const DEFAULT_MAX_TURNS: usize = 16;

/// A loaded model, with the service that accepts requests for it and the queue in which they wait.
struct LoadedModel {
    job: Job,
    model: Model,
    engine: EngineConfig,
    service: Arc<CompletionService>,
    queue: GenerationQueue,
}

impl LoadedModel {
    fn new(inputs: &Inputs, command: Command) -> Result<Self> {
        let job = resolve::serving(inputs, command)?;
        job.announce();
        let end_tokens = job.tokenizer.end_tokens().into();
        let engine = EngineConfig { end_tokens, ..engine_config(&job.settings, job.layout.hardware()) };
        let mut rules = job.request_rules()?;
        let model = job.load_for_serving(rules.max_sequence_length)?;
        rules.max_sequence_length = rules.max_sequence_length.min(Engine::max_sequence_len(&model, &engine)?);
        ensure!(
            rules.max_sequence_length > 1,
            "the KV cache holds no response; raise rollout.cache_gb or rollout.gpu_memory_utilization"
        );
        let (service, queue) = CompletionService::new(rules, engine.sampling);
        Ok(Self { job, model, engine, service, queue })
    }

    /// Answers requests on this thread, with room for so many concurrent `responses`, until `should_continue` is false.
    fn answer_requests(self, responses: usize, should_continue: impl FnMut() -> Result<bool>) -> Result<()> {
        let longest = self.service.config.max_sequence_length;
        let workload =
            Workload { longest, responses, tokens: responses * longest, may_cancel: true, prefix_caching: true };
        let config = DriverConfig { engine: self.engine, workload, record_routes: false };
        self.queue.serve(&self.model, &self.job.tokenizer, config, should_continue)?;
        Ok(())
    }
}

pub fn serve(inputs: &Inputs, host: &str, port: u16) -> Result<()> {
    let key = std::env::var(KEY).ok().map(|key| key.trim().to_owned()).filter(|key| !key.is_empty());
    let addresses: Vec<_> =
        (host, port).to_socket_addrs().with_context(|| format!("--host {host} is no address"))?.collect();
    ensure!(
        key.is_some() || addresses.iter().all(|address| address.ip().is_loopback()),
        "other machines can reach {host}, so it needs a key; put one in {KEY}, or leave --host out"
    );
    let listener = TcpListener::bind(&addresses[..])
        .with_context(|| format!("cannot listen on {host}:{port}; choose another --port"))?;
    let loaded = LoadedModel::new(inputs, Command::Serve)?;
    let runtime = server::runtime()?;
    let server = Server::new(loaded.job.actor.name(), loaded.job.settings.seed, host);
    server.open(key.as_deref(), loaded.service.clone());
    let address = server.listen(listener, &runtime)?;
    let rules = &loaded.service.config;
    console::note(match &rules.tool_call_format {
        Ok(format) => format!("tools: calls are read as {}", format.name),
        Err(why) => format!("tools: refused, since {why}"),
    });
    console::note(format!("A prompt and its response may have {} tokens together", rules.max_sequence_length));
    console::result(format!("Serving at http://{address}/v1"));
    loaded.answer_requests(server::MAX_ACTIVE_RESPONSES, || Ok(true))
}

/// Answers `prompt`, or else each line of standard input.
pub fn chat(inputs: &Inputs, prompt: Option<String>) -> Result<()> {
    let loaded = LoadedModel::new(inputs, Command::Chat)?;
    let service = loaded.service.clone();
    let settings = &loaded.job.settings;
    let task = loaded.job.task.clone();
    let options = ChatOptions {
        seed: settings.seed,
        max_tokens: settings.is_given("data.max_response_length").then_some(settings.data.max_response_length),
        max_turns: settings.rollout.max_turns.unwrap_or(DEFAULT_MAX_TURNS),
    };
    // This thread runs the model, so another reads the terminal.
    let terminal = std::thread::spawn(move || converse(&service, task.as_deref(), prompt, options));
    loaded.answer_requests(1, || Ok(!terminal.is_finished()))?;
    terminal.join().map_err(|_| anyhow!("the chat's thread panicked"))?
}

struct ChatOptions {
    seed: u64,
    max_tokens: Option<usize>,
    /// How many times the model may answer one message, by calling tools.
    max_turns: usize,
}

fn converse(
    service: &Arc<CompletionService>,
    task: Option<&Task>,
    prompt: Option<String>,
    options: ChatOptions,
) -> Result<()> {
    let mut tools = task.and_then(|task| ChatTools::new(task, service.clone()));
    let runtime = tokio::runtime::Builder::new_current_thread().build()?;
    let is_interactive = prompt.is_none() && io::stdin().is_terminal();
    let mut lines: Box<dyn Iterator<Item = io::Result<String>>> = match prompt {
        Some(prompt) => Box::new([Ok(prompt)].into_iter()),
        None => Box::new(io::stdin().lines()),
    };
    let mut messages = Vec::new();
    loop {
        if is_interactive {
            eprint!("> ");
        }
        let Some(line) = lines.next() else { return Ok(()) };
        let line = line.context("cannot read standard input")?;
        if line.trim().is_empty() {
            continue;
        }
        messages.push(json!({"role": "user", "content": line}));
        for turn in 1.. {
            let schemas = tools.as_ref().map(|tools| tools.schemas().to_vec());
            let input = PromptInput::Chat { messages: messages.clone(), tools: schemas, args: None };
            let mut request = CompletionRequest::new(input, [options.seed, 0, messages.len() as u64 / 2, 0]);
            request.max_tokens = options.max_tokens;
            request.streams_text = true;
            request.tool_choice = tools.as_ref().map_or(request.tool_choice, ChatTools::choice);
            let reply = runtime.block_on(stream_answer(service, request))?;
            messages.push(reply.message.clone());
            let Some(tools) = tools.as_mut().filter(|_| !reply.parsed.calls.is_empty() && turn < options.max_turns)
            else {
                break;
            };
            let results = tools.call(&reply, &messages)?;
            for (call, result) in reply.parsed.calls.iter().zip(&results) {
                let call = call
                    .as_ref()
                    .map_or("a malformed call".into(), |call| format!("{}({})", call.name, call.arguments_json));
                console::note(console::one_line(&format!("{call} gave {}", result["content"]), 400));
            }
            messages.extend(results);
        }
    }
}

/// Prints an answer as it is generated, without the control characters that a terminal would obey.
async fn stream_answer(service: &CompletionService, request: CompletionRequest) -> Result<Reply> {
    let mut answer = service.start(request, ())?;
    loop {
        let ResponseDelta { text, reply, .. } = answer.next().await?.context("the answer broke off")?;
        let text = text.replace(|c: char| c.is_control() && !"\n\t".contains(c), "\u{fffd}");
        let end = if reply.is_some() { "\n" } else { "" };
        let mut out = io::stdout();
        write!(out, "{text}{end}").and_then(|()| out.flush()).context("cannot write to standard output")?;
        if let Some(reply) = reply {
            if reply.finish == FinishReason::Length {
                console::note(format!("The answer was cut at {} tokens", reply.tokens.len()));
            }
            return Ok(reply);
        }
    }
}
