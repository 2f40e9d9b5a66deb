//! Answers chats and texts that arrive one at a time, for the server, for `rlhf chat`, and for episodes with tools.

mod generator;
mod input;
mod recording;
mod refusal;
mod reply;

use std::sync::Arc;

use anyhow::{Context, Result};
use rlhf_data::{CALL_FORMATS, CallFormat, Tokenizer, stable_hash};
use rlhf_model::{Decoding, Penalties, PromptLogProbs, Sampling, StreamKey};
use rlhf_settings::Settings;
use serde_json::{Value, json};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::oneshot;

pub use self::generator::{Finish, Queue};
use self::generator::{Generator, Job, Progress};
pub use self::input::Input;
use self::recording::Ticket;
pub(crate) use self::recording::{Bounds, Recording, Sequence};
pub use self::refusal::Refusal;
use self::reply::Reader;
pub use self::reply::{Draft, Reply};

/// What holds for every request.
#[derive(Clone)]
pub struct Rules {
    pub tokenizer: Arc<Tokenizer>,
    /// How calls are read, or why a request cannot have tools.
    pub format: Result<&'static CallFormat, String>,
    pub vocabulary: usize,
    /// Of a prompt and its response together.
    pub longest: usize,
    system_prompt: Option<String>,
    /// `rollout.stop`, which stays in the text.
    stop: Vec<String>,
    ignores_end: bool,
}

impl Rules {
    pub fn new(settings: &Settings, tokenizer: Arc<Tokenizer>, vocabulary: usize, context: usize) -> Result<Self> {
        let names = CALL_FORMATS.each_ref().map(|format| format.name).join(", ");
        let advice = "set data.chat_template to one for tools, or tools.format if the model knows its tools without it";
        let format = match (&settings.tools.format, tokenizer.call_format()) {
            (Some(name), _) => {
                Ok(CallFormat::named(name).with_context(|| format!("tools.format={name} is none of {names}"))?)
            }
            (None, Ok(Some(format))) if tokenizer.reads_tools() => Ok(format),
            (None, Ok(_)) => Err(format!("the chat template has no place for tools and their calls; {advice}")),
            (None, Err(error)) => Err(format!("the chat template does not suit tools: {error:#}; {advice}")),
        };
        let Settings { model, data, rollout, .. } = settings;
        let longest = context.min(model.max_length.unwrap_or(context));
        let system_prompt = data.system_prompt.clone();
        let stop = rollout.stop.clone();
        let ignores_end = rollout.ignore_eos;
        Ok(Self { tokenizer, format, vocabulary, longest, system_prompt, stop, ignores_end })
    }
}

pub struct Service {
    pub rules: Rules,
    /// Unless a request says otherwise. In an episode, none can.
    pub sampling: Sampling,
    generator: Generator,
}

/// A request.
#[derive(Clone)]
pub struct Ask {
    pub input: Input,
    /// One for each response. An episode has its own.
    pub streams: Vec<StreamKey>,
    pub sampling: Option<Sampling>,
    pub penalties: Option<Arc<Penalties>>,
    pub max_tokens: Option<usize>,
    /// Whether the log-probabilities of the prompt's own tokens are wanted.
    pub scores_prompt: bool,
    /// The most tokens that its responses may have log-probabilities for, with those of a scored prompt.
    pub max_scored_tokens: usize,
    pub stop: Vec<String>,
    pub ignores_end: bool,
    /// How many of the likeliest tokens are named at each place.
    pub alternatives: usize,
    /// Of a turn's calls. With 0, none is looked for.
    pub most_calls: usize,
    /// Whether text is wanted as it grows.
    pub streams_text: bool,
    /// Whether it takes the place of the last such request, whose reply did not arrive.
    pub is_retry: bool,
}

impl Ask {
    pub fn new(input: Input, key: StreamKey) -> Self {
        let (sampling, max_tokens, stop, [ignores_end, streams_text, is_retry]) = Default::default();
        let streams = vec![key];
        let alternatives = 0;
        let most_calls = usize::MAX;
        Self {
            input,
            streams,
            sampling,
            penalties: None,
            max_tokens,
            scores_prompt: false,
            max_scored_tokens: usize::MAX,
            stop,
            ignores_end,
            alternatives,
            most_calls,
            streams_text,
            is_retry,
        }
    }
}

/// A request's responses, as they arrive. Dropping it cancels them.
pub struct Answer {
    pub prompt: Vec<u32>,
    /// Of the prompt, the tokens that the prefix cache had.
    pub cached_tokens: usize,
    pub drafts: Vec<Draft>,
    /// For each of the prompt's tokens after the first, if they were asked for and a response has begun.
    pub prompt_log_probs: PromptLogProbs,
    awaited_log_probs: Option<oneshot::Receiver<PromptLogProbs>>,
    reader: Reader,
    streams_text: bool,
    unfinished: usize,
    progress: UnboundedReceiver<Progress>,
    ticket: Option<Ticket>,
}

/// One response has a token more.
pub struct Update {
    pub index: usize,
    /// What it adds to the content, which at the end is all that has not been handed on.
    pub text: String,
    pub reply: Option<Reply>,
}

impl Service {
    /// Its requests wait in the queue, until the thread that owns the model works on that.
    pub fn new(rules: Rules, sampling: Sampling) -> (Arc<Self>, Queue) {
        let (generator, queue) = generator::channel();
        (Arc::new(Self { rules, sampling, generator }), queue)
    }

    /// `guard` is dropped once the engine is done with the request.
    pub fn start(&self, ask: Ask, guard: impl Send + 'static) -> Result<Answer, Refusal> {
        let ask = self.completed(ask)?;
        let Rules { tokenizer, longest, .. } = &self.rules;
        let prompt = ask.input.encode(tokenizer, *longest).map_err(|error| Refusal::invalid("messages", error))?;
        let length = prompt.len();
        let wanted = ask.max_tokens.unwrap_or(1);
        if length.saturating_add(wanted) > *longest {
            return Err(Refusal::too_long(format!(
                "the prompt has at least {length} tokens and {wanted} more are asked for, \
                 but the most is {longest} in all"
            )));
        }
        let scorable =
            (ask.max_scored_tokens / ask.streams.len()).saturating_sub(if ask.scores_prompt { length } else { 0 });
        if wanted > scorable {
            let advice = "ask for fewer prompts, responses, tokens or alternatives at once, or for a stream";
            return Err(Refusal::invalid("logprobs", format!("the reply would hold too many; {advice}")));
        }
        self.submit(ask, prompt, scorable.min(longest - length), Box::new(guard), None)
    }

    /// An episode's next turn. It is drawn as the run samples, since that is what training takes it for.
    pub(crate) fn record(&self, ask: Ask, recording: &Arc<Recording>) -> Result<Answer, Refusal> {
        let mut ask = self.completed(ask)?;
        if ask.scores_prompt {
            return Err(Refusal::invalid("echo", "a prompt's tokens cannot be scored within an episode"));
        }
        ask.input.mask_secrets();
        let ticket = recording.begin(&ask.input, ask.is_retry, &self.rules.tokenizer)?;
        let ask = Ask { streams: vec![ticket.key], sampling: None, penalties: None, ..ask };
        self.submit(ask, ticket.prompt.clone(), ticket.room, Box::new(recording.busy.clone()), Some(ticket))
    }

    fn completed(&self, mut ask: Ask) -> Result<Ask, Refusal> {
        if let (Input::Chat { messages, .. }, Some(text)) = (&mut ask.input, &self.rules.system_prompt)
            && messages.iter().all(|message| message["role"] != "system")
        {
            messages.insert(0, json!({"role": "system", "content": text}));
        }
        match &self.rules.format {
            Err(why) if ask.input.tools().is_some() && ask.most_calls > 0 => Err(Refusal::invalid("tools", why)),
            _ => Ok(ask),
        }
    }

    fn submit(
        &self,
        ask: Ask,
        prompt: Vec<u32>,
        room: usize,
        guard: Box<dyn Send>,
        ticket: Option<Ticket>,
    ) -> Result<Answer, Refusal> {
        let Rules { tokenizer, format, vocabulary, stop, ignores_end, .. } = &self.rules;
        if prompt.is_empty() || prompt.iter().any(|&token| token as usize >= *vocabulary) {
            return Err(Refusal::invalid(
                "prompt",
                format!("it needs at least one token, and each below {vocabulary}"),
            ));
        }
        let tools = ask.input.tools().filter(|_| ask.most_calls > 0).map(<[Value]>::to_vec);
        let is_chat = matches!(ask.input, Input::Chat { .. });
        let format = format.as_ref().ok().copied();
        let most_calls = if tools.is_some() { ask.most_calls } else { 0 };
        let has_channels = is_chat && format.is_some_and(CallFormat::has_channels);
        let reader = Reader {
            tokenizer: tokenizer.clone(),
            calls: format.zip(tools.or(has_channels.then(Vec::new))),
            most_calls,
            stop: ask.stop.clone(),
            before: prompt.last().copied().filter(|_| !is_chat).into_iter().collect(),
            prompt_hash: stable_hash(prompt.iter().copied()),
        };
        let decoding = Decoding {
            sampling: ask.sampling.unwrap_or(self.sampling),
            max_new_tokens: ask.max_tokens.unwrap_or(room).min(room),
            ignores_end: ask.ignores_end || *ignores_end,
            alternatives: ask.alternatives,
        };
        let unfinished = ask.streams.len();
        let stop = [ask.stop, stop.clone()].concat();
        if ask.penalties.as_ref().is_some_and(|it| it.logit_bias.keys().any(|&token| token as usize >= *vocabulary)) {
            return Err(Refusal::invalid("logit_bias", format!("each token must be below {vocabulary}")));
        }
        let (prompt_log_probs, awaited_log_probs) = ask.scores_prompt.then(oneshot::channel).unzip();
        let progress = self.generator.start(Job {
            prompt: prompt.clone(),
            streams: ask.streams,
            decoding,
            penalties: ask.penalties,
            prompt_log_probs,
            stop,
            _guard: guard,
        });
        let drafts = std::iter::repeat_with(Draft::default).take(unfinished).collect();
        let streams_text = ask.streams_text;
        Ok(Answer {
            prompt,
            cached_tokens: 0,
            drafts,
            prompt_log_probs: Vec::new(),
            awaited_log_probs,
            reader,
            streams_text,
            unfinished,
            progress,
            ticket,
        })
    }
}

impl Answer {
    /// `None` once every response has ended.
    pub async fn next(&mut self) -> Result<Option<Update>, Refusal> {
        if self.unfinished == 0 {
            return Ok(None);
        }
        let stopped = || Refusal::new(503, "unavailable", "the model has stopped");
        if let Some(awaited) = self.awaited_log_probs.take() {
            self.prompt_log_probs = awaited.await.map_err(|_| stopped())?;
        }
        let (event, finish) = self.progress.recv().await.ok_or_else(stopped)?;
        let index = event.id.1;
        let draft = &mut self.drafts[event.id.1];
        draft.tokens.push(event.sampled);
        draft.alternatives.push(event.alternatives);
        self.cached_tokens = if index == 0 { event.cached_tokens } else { self.cached_tokens };
        let Some(finish) = finish else {
            let text = if self.streams_text { self.reader.grown(draft) } else { String::new() };
            return Ok(Some(Update { index, text, reply: None }));
        };
        let (reply, text) =
            self.reader.finish(draft, finish).map_err(|error| Refusal::new(500, "server_error", error))?;
        if let Some(ticket) = self.ticket.take() {
            ticket.wait_for_concurrent_requests(reply.tokens.len()).await;
            ticket.deliver(reply.clone());
        }
        self.unfinished -= 1;
        Ok(Some(Update { index, text, reply: Some(reply) }))
    }

    /// Waits for all, and gives them in order.
    pub async fn replies(&mut self) -> Result<Vec<Reply>, Refusal> {
        let mut replies = vec![None; self.drafts.len()];
        while let Some(Update { index, reply, .. }) = self.next().await? {
            replies[index] = reply;
        }
        Ok(replies.into_iter().flatten().collect())
    }
}
