//! `rlhf serve` and `rlhf chat`: a model that answers over HTTP, or in the terminal.

use std::io::{self, IsTerminal, Write};
use std::net::{TcpListener, ToSocketAddrs};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use rlhf_dist::World;
use rlhf_model::{Engine, EngineConfig, MicroBatch, Model, ModelUse, Workload};
use rlhf_rollout::completion::{Ask, Finish, Input, Queue, Service, Update};
use rlhf_rollout::server::{self, Server};
use rlhf_settings::{Inputs, Section, is_within};
use rlhf_track::console;
use serde_json::{Value, json};

use super::eval::open_for_sampling;
use crate::plan::device;
use crate::plan::job::Job;
use crate::plan::options::{engine_config, sampling_options};
use crate::plan::sizing::{Budget, Layout};

/// It is no setting, since settings are printed and stored.
const KEY: &str = "RLHF_API_KEY";
const USED: &str = "seed device precision gpu model.path model.lora_adapter model.int8 model.max_length \
    model.share_prefixes data.chat_template data.template_args data.template_time data.system_prompt \
    rollout.temperature rollout.top_k rollout.top_p rollout.stop rollout.ignore_eos rollout.max_sequences \
    rollout.cache_gb rollout.gpu_memory_utilization tools.format actor.max_tokens trainer.memory_gb \
    trainer.hang_timeout";

struct Loaded {
    job: Job,
    model: Model,
    config: EngineConfig,
    service: Arc<Service>,
    queue: Queue,
}

impl Loaded {
    /// `also_used` is a setting that the command has a use for.
    fn new(inputs: &Inputs, also_used: &str) -> Result<Self> {
        let mut job = open_for_sampling(inputs, World::default())?;
        let keys: Vec<String> = job.config.settings.entries().into_iter().map(|entry| entry.key).collect();
        let is_unused = |key: &&str| !USED.split(' ').chain([also_used]).any(|used| is_within(key, used));
        job.config
            .set_aside(&Vec::from_iter(keys.iter().map(String::as_str).filter(is_unused)), "this command only answers");
        console::note(format!("model: {}, on {}", job.actor.name(), device::describe(&*job.cluster.kernels)));
        job.config.not_applying().for_each(console::note);

        job.check_kernels(ModelUse { trains: false, samples: true }, &[])?;
        let end_tokens = job.tokenizer.end_tokens().into();
        let config = EngineConfig { end_tokens, ..engine_config(&job.config.settings, job.machines.hardware) };
        let options = job.cluster.place(sampling_options(&job.config.settings));
        let mut rules = job.rules()?;
        let mut budget = Budget::new(Layout { machines: job.machines, plan: job.cluster.ranks.plan }, false);
        let tokens = config.limits.tokens;
        budget.add_model(
            &job.actor.config,
            &options,
            false,
            false,
            MicroBatch { tokens, longest: rules.longest.min(tokens) },
        )?;
        budget.check(|_| Ok(Vec::new()))?;
        let model = job.actor.load(options)?;
        rules.longest = rules.longest.min(Engine::most_tokens(&model, &config)?);
        ensure!(
            rules.longest > 1,
            "the KV cache holds no response; raise rollout.cache_gb or rollout.gpu_memory_utilization"
        );
        let (service, queue) = Service::new(rules, config.sampling);
        Ok(Self { job, model, config, service, queue })
    }

    /// With room for so many `responses` at once.
    fn work(self, responses: usize, goes_on: impl FnMut() -> Result<bool>) -> Result<()> {
        let longest = self.service.rules.longest;
        let workload =
            Workload { longest, responses, tokens: responses * longest, may_cancel: true, keeps_prefixes: true };
        self.queue.work((&self.model, &self.job.tokenizer), self.config, workload, goes_on).map(drop)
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
    let loaded = Loaded::new(inputs, "seed")?;
    let runtime = server::runtime()?;
    let server = Server::new(loaded.job.actor.name(), loaded.job.config.settings.seed, host);
    server.open(key.as_deref(), loaded.service.clone());
    let address = server.listen(listener, &runtime)?;
    let rules = &loaded.service.rules;
    console::note(match &rules.format {
        Ok(format) => format!("tools: calls are read as {}", format.name),
        Err(why) => format!("tools: refused, since {why}"),
    });
    console::note(format!("A prompt and its response may have {} tokens together", rules.longest));
    console::result(format!("Serving at http://{address}/v1"));
    loaded.work(server::MOST_RESPONSES, || Ok(true))
}

/// Answers `prompt`, or else each line of standard input.
pub fn chat(inputs: &Inputs, prompt: Option<String>) -> Result<()> {
    let loaded = Loaded::new(inputs, "data.max_response_length")?;
    let service = loaded.service.clone();
    let config = &loaded.job.config;
    let is_limited = config.is_given("data.max_response_length");
    let seed = config.settings.seed;
    let max_tokens = is_limited.then_some(config.settings.data.max_response_length);
    let talk = std::thread::spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().build()?;
        let mut messages = Vec::new();
        let is_asking = prompt.is_none() && io::stdin().is_terminal();
        let mut lines: Box<dyn Iterator<Item = _>> =
            if prompt.is_some() { Box::new(prompt.into_iter().map(Ok)) } else { Box::new(io::stdin().lines()) };
        loop {
            if is_asking {
                eprint!("> ");
            }
            let Some(line) = lines.next().transpose().context("cannot read standard input")? else {
                return anyhow::Ok(());
            };
            if !line.trim().is_empty() {
                messages.push(json!({"role": "user", "content": line}));
                let input = Input::Chat { messages: messages.clone(), tools: None, args: None };
                let ask =
                    Ask { max_tokens, streams_text: true, ..Ask::new(input, [seed, 0, messages.len() as u64 / 2, 0]) };
                messages.push(runtime.block_on(say(&service, ask))?);
            }
        }
    });
    loaded.work(1, || Ok(!talk.is_finished()))?;
    talk.join().map_err(|_| anyhow!("the chat's thread panicked"))?
}

/// Prints the answer as it grows, with nothing that a terminal would obey, and gives its message.
async fn say(service: &Service, ask: Ask) -> Result<Value> {
    let mut answer = service.start(ask, ())?;
    loop {
        let Update { text, reply, .. } = answer.next().await?.context("the answer broke off")?;
        let text = text.replace(|c: char| c.is_control() && !"\n\t".contains(c), "\u{fffd}");
        let end = if reply.is_some() { "\n" } else { "" };
        let mut out = io::stdout();
        write!(out, "{text}{end}").and_then(|()| out.flush()).context("cannot write to standard output")?;
        if let Some(reply) = reply {
            if reply.finish == Finish::Length {
                console::note(format!("The answer was cut at {} tokens", reply.tokens.len()));
            }
            return Ok(reply.message);
        }
    }
}
