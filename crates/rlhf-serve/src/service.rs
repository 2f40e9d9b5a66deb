//! Validates and tokenizes requests, and submits them to the engine.

use std::sync::Arc;

use anyhow::{Context, Result};
use rlhf_data::{CALL_FORMATS, CallFormat, Tokenizer, stable_hash};
use rlhf_model::{Decoding, Sampling};
use rlhf_settings::Settings;
use serde_json::json;
use tokio::sync::oneshot;

use crate::error::ApiError;
use crate::generator::{self, GenerationJob, Generator, Queue};
use crate::recording::Recording;
use crate::reply::{Detokenizer, ToolCallParser};
use crate::request::{Ask, Input};
use crate::response_stream::ResponseStream;

/// The tokenizer, limits and defaults that apply to every request.
#[derive(Clone)]
// RENAME: ServiceConfig
pub struct Rules {
    pub tokenizer: Arc<Tokenizer>,
    /// The format in which tool calls are parsed, or the reason why requests with tools are rejected.
    // RENAME: tool_call_format
    pub format: Result<&'static CallFormat, String>,
    /// The maximum length of a prompt and its response together, in tokens.
    // RENAME: max_sequence_length
    pub longest: usize,
    vocab_size: usize,
    system_prompt: Option<String>,
    /// `rollout.stop`. Unlike a request's own stop strings, these stay in the text.
    stop: Vec<String>,
    ignore_eos: bool,
}

impl Rules {
    pub fn new(settings: &Settings, tokenizer: Arc<Tokenizer>, vocab_size: usize, context: usize) -> Result<Self> {
        let format = match &settings.tools.format {
            Some(name) => Ok(named_call_format(name)?),
            None => template_call_format(&tokenizer),
        };
        Ok(Self {
            tokenizer,
            format,
            longest: context.min(settings.model.max_length.unwrap_or(context)),
            vocab_size,
            system_prompt: settings.data.system_prompt.clone(),
            stop: settings.rollout.stop.clone(),
            ignore_eos: settings.rollout.ignore_eos,
        })
    }
}

fn named_call_format(name: &str) -> Result<&'static CallFormat> {
    let known = CALL_FORMATS.each_ref().map(|format| format.name).join(", ");
    CallFormat::named(name).with_context(|| format!("tools.format={name} is not one of {known}"))
}

/// Returns the format in which the chat template writes tool calls, or the reason why it does not support tools.
fn template_call_format(tokenizer: &Tokenizer) -> Result<&'static CallFormat, String> {
    let advice = "set data.chat_template to one for tools, or tools.format if the model knows its tools without it";
    match tokenizer.call_format() {
        Ok(Some(format)) if tokenizer.reads_tools() => Ok(format),
        Ok(_) => Err(format!("the chat template has no place for tools and their calls; {advice}")),
        Err(error) => Err(format!("the chat template does not suit tools: {error:#}; {advice}")),
    }
}

/// Accepts requests from any thread.
// RENAME: CompletionService
pub struct Service {
    // RENAME: config
    pub rules: Rules,
    /// The default sampling parameters. Requests within an episode cannot override them.
    pub(crate) sampling: Sampling,
    generator: Generator,
}

impl Service {
    /// Creates a service and its queue. Requests wait in the queue until the thread that owns the model runs it.
    pub fn new(service_config: Rules, sampling: Sampling) -> (Arc<Self>, Queue) {
        let (generator, queue) = generator::channel();
        (Arc::new(Self { rules: service_config, sampling, generator }), queue)
    }

    /// Starts a request that belongs to no episode. `guard` is dropped when the engine is done with the request.
    pub fn start(&self, mut request: Ask, guard: impl Send + 'static) -> Result<ResponseStream, ApiError> {
        self.add_system_prompt(&mut request);
        self.check_tool_support(&request)?;
        let max_length = self.rules.longest;
        let prompt = request.input.encode(&self.rules.tokenizer, max_length);
        let prompt = prompt.map_err(|error| ApiError::invalid("messages", error))?;

        let prompt_length = prompt.len();
        let requested = request.max_tokens.unwrap_or(1);
        if prompt_length.saturating_add(requested) > max_length {
            return Err(ApiError::too_long(format!(
                "the prompt has at least {prompt_length} tokens and {requested} more are asked for, \
                 but the most is {max_length} in all"
            )));
        }
        let mut log_prob_budget = request.max_log_prob_tokens / request.stream_keys.len();
        if request.wants_prompt_log_probs {
            log_prob_budget = log_prob_budget.saturating_sub(prompt_length);
        }
        if requested > log_prob_budget {
            let advice = "request fewer prompts, responses, tokens or top log-probabilities, or stream the response";
            return Err(ApiError::invalid(
                "logprobs",
                format!("the reply would hold too many log-probabilities; {advice}"),
            ));
        }
        let token_budget = log_prob_budget.min(max_length - prompt_length);
        self.submit(request, prompt, token_budget, Box::new(guard))
    }

    /// Starts the next turn of an episode. The request's sampling parameters and penalties are ignored, because
    /// training assumes that every token was sampled with the run's own.
    pub fn start_turn(&self, mut request: Ask, recording: &Arc<Recording>) -> Result<ResponseStream, ApiError> {
        self.add_system_prompt(&mut request);
        self.check_tool_support(&request)?;
        if request.wants_prompt_log_probs {
            return Err(ApiError::invalid("echo", "a prompt's tokens cannot be scored within an episode"));
        }
        request.input.mask_secrets();
        let turn = recording.begin_turn(&request.input, request.is_retry, &self.rules.tokenizer)?;
        let request = Ask { stream_keys: vec![turn.key], sampling: None, penalties: None, ..request };
        let stream = self.submit(request, turn.prompt.clone(), turn.token_budget, Box::new(recording.job_guard()))?;
        Ok(stream.recorded_as(turn))
    }

    fn add_system_prompt(&self, request: &mut Ask) {
        if let Some(text) = &self.rules.system_prompt
            && let Input::Chat { messages, .. } = &mut request.input
            && messages.iter().all(|message| message["role"] != "system")
        {
            messages.insert(0, json!({"role": "system", "content": text}));
        }
    }

    fn check_tool_support(&self, request: &Ask) -> Result<(), ApiError> {
        let may_call_tools = request.input.tools().is_some() && request.max_tool_calls > 0;
        match &self.rules.format {
            Err(reason) if may_call_tools => Err(ApiError::invalid("tools", reason)),
            _ => Ok(()),
        }
    }

    fn check_token_ids(&self, request: &Ask, prompt: &[u32]) -> Result<(), ApiError> {
        let vocab_size = self.rules.vocab_size;
        let is_unknown = |&token: &u32| token as usize >= vocab_size;
        if prompt.is_empty() || prompt.iter().any(is_unknown) {
            let message = format!("it needs at least one token, and each token id must be below {vocab_size}");
            return Err(ApiError::invalid("prompt", message));
        }
        if let Some(penalties) = &request.penalties
            && penalties.logit_bias.keys().any(is_unknown)
        {
            return Err(ApiError::invalid("logit_bias", format!("each token must be below {vocab_size}")));
        }
        Ok(())
    }

    /// Queues a job for the engine. No response gets more than `token_budget` tokens.
    fn submit(
        &self,
        request: Ask,
        prompt: Vec<u32>,
        token_budget: usize,
        guard: Box<dyn Send>,
    ) -> Result<ResponseStream, ApiError> {
        self.check_token_ids(&request, &prompt)?;
        let detokenizer = self.detokenizer(&request, &prompt);
        let response_count = request.stream_keys.len();
        let decoding = Decoding {
            sampling: request.sampling.unwrap_or(self.sampling),
            max_new_tokens: request.max_tokens.unwrap_or(token_budget).min(token_budget),
            ignores_end: request.ignore_eos || self.rules.ignore_eos,
            alternatives: request.top_log_probs,
        };
        let (log_probs_sender, log_probs_receiver) = request.wants_prompt_log_probs.then(oneshot::channel).unzip();
        let events = self.generator.start(GenerationJob {
            prompt: prompt.clone(),
            stream_keys: request.stream_keys,
            decoding,
            penalties: request.penalties,
            prompt_log_probs: log_probs_sender,
            stop: [request.stop, self.rules.stop.clone()].concat(),
            _guard: guard,
        });
        Ok(ResponseStream::new(prompt, response_count, detokenizer, events, log_probs_receiver))
    }

    fn detokenizer(&self, request: &Ask, prompt: &[u32]) -> Detokenizer {
        let is_chat = matches!(request.input, Input::Chat { .. });
        let parser = match (&self.rules.format, request.input.tools()) {
            (Ok(format), Some(tools)) if request.max_tool_calls > 0 => {
                Some(ToolCallParser { format, tools: tools.to_vec(), max_calls: request.max_tool_calls })
            }
            // A format with channels has to be parsed even without tools, to separate the reasoning from the content.
            (Ok(format), _) if is_chat && format.has_channels() => {
                Some(ToolCallParser { format, tools: Vec::new(), max_calls: 0 })
            }
            _ => None,
        };
        Detokenizer {
            tokenizer: self.rules.tokenizer.clone(),
            parser,
            stop: request.stop.clone(),
            previous_token: if is_chat { None } else { prompt.last().copied() },
            prompt_hash: stable_hash(prompt.iter().copied()),
            is_incremental: request.streams_text,
        }
    }
}
