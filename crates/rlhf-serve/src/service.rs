//! Validates and tokenizes requests, and submits them to the engine.

use std::sync::Arc;

use anyhow::{Context, Result};
use rlhf_data::{CALL_FORMATS, ReasoningStart, Tokenizer, ToolCallFormat, stable_hash};
use rlhf_model::{DecodingParams, Sampling};
use rlhf_settings::Settings;
use serde_json::json;
use tokio::sync::oneshot;

use crate::constraint::Constraint;
use crate::error::ApiError;
use crate::generator::{self, GenerationJob, GenerationQueue, Generator};
use crate::recording::Recording;
use crate::reply::{Detokenizer, ToolCallParser};
use crate::request::{CompletionRequest, PromptInput};
use crate::response_stream::ResponseStream;

/// The tokenizer, limits and defaults that apply to every request.
#[derive(Clone)]
pub struct ServiceConfig {
    pub tokenizer: Arc<Tokenizer>,
    /// The format in which tool calls are parsed, or the reason why requests with tools are rejected.
    pub tool_call_format: Result<&'static ToolCallFormat, String>,
    /// The maximum length of a prompt and its response together, in tokens.
    pub max_sequence_length: usize,
    vocab_size: usize,
    system_prompt: Option<String>,
    /// `rollout.stop`. Unlike a request's own stop strings, these stay in the text.
    stop: Vec<String>,
    ignore_eos: bool,
}

impl ServiceConfig {
    pub fn new(settings: &Settings, tokenizer: Arc<Tokenizer>, vocab_size: usize, context: usize) -> Result<Self> {
        let format = match &settings.tools.format {
            Some(name) => Ok(named_call_format(name)?),
            None => template_call_format(&tokenizer),
        };
        Ok(Self {
            tokenizer,
            tool_call_format: format,
            max_sequence_length: context.min(settings.model.max_length.unwrap_or(context)),
            vocab_size,
            system_prompt: settings.data.system_prompt.clone(),
            stop: settings.rollout.stop.clone(),
            ignore_eos: settings.rollout.ignore_eos,
        })
    }

    /// Finds where the reasoning of the reply to `prompt` begins. Only a chat has any.
    pub(crate) fn reasoning_start(
        &self,
        request: &CompletionRequest,
        prompt: &[u32],
    ) -> Result<ReasoningStart, ApiError> {
        if !matches!(request.input, PromptInput::Chat { .. }) {
            return Ok(ReasoningStart::Never);
        }
        self.tokenizer.reasoning_start(prompt).map_err(|error| ApiError::invalid("messages", error))
    }
}

fn named_call_format(name: &str) -> Result<&'static ToolCallFormat> {
    let known = CALL_FORMATS.each_ref().map(|format| format.name).join(", ");
    ToolCallFormat::named(name).with_context(|| format!("tools.format={name} is not one of {known}"))
}

/// Returns the format in which the chat template writes tool calls, or the reason why it does not support tools.
fn template_call_format(tokenizer: &Tokenizer) -> Result<&'static ToolCallFormat, String> {
    let advice = "set data.chat_template to one for tools, or tools.format if the model knows its tools without it";
    match tokenizer.call_format() {
        Ok(Some(format)) if tokenizer.reads_tools() => Ok(format),
        Ok(_) => Err(format!("the chat template has no place for tools and their calls; {advice}")),
        Err(error) => Err(format!("the chat template does not suit tools: {error:#}; {advice}")),
    }
}

/// Accepts requests from any thread.
pub struct CompletionService {
    pub config: ServiceConfig,
    /// The default sampling parameters. Requests within an episode cannot override them.
    pub(crate) sampling: Sampling,
    generator: Generator,
}

impl CompletionService {
    /// Creates a service and its queue. Requests wait in the queue until the thread that owns the model runs it.
    pub fn new(service_config: ServiceConfig, sampling: Sampling) -> (Arc<Self>, GenerationQueue) {
        let (generator, queue) = generator::channel();
        (Arc::new(Self { config: service_config, sampling, generator }), queue)
    }

    /// Starts a request that belongs to no episode. `guard` is dropped when the engine is done with the request.
    pub fn start(
        &self,
        mut request: CompletionRequest,
        guard: impl Send + 'static,
    ) -> Result<ResponseStream, ApiError> {
        self.add_system_prompt(&mut request);
        let prompt = self.encode(&request)?;
        let max_length = self.config.max_sequence_length;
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
        let constraint = Constraint::new(&request, &prompt, &self.config)?;
        self.submit(request, prompt, constraint, token_budget, Box::new(guard))
    }

    /// Starts the next turn of an episode. The request's sampling parameters and penalties are ignored, because
    /// training assumes that every token was sampled with the run's own.
    pub fn start_turn(
        &self,
        mut request: CompletionRequest,
        recording: &Arc<Recording>,
    ) -> Result<ResponseStream, ApiError> {
        self.add_system_prompt(&mut request);
        self.check_tool_support(&request)?;
        if request.wants_prompt_log_probs {
            return Err(ApiError::invalid("echo", "a prompt's tokens cannot be scored within an episode"));
        }
        request.input.mask_secrets();
        let turn = recording.begin_turn(&request, &self.config.tokenizer)?;
        let constraint = Constraint::new(&request, &turn.prompt, &self.config)?;
        if let Some(constraint) = &constraint {
            turn.set_grammar(constraint.grammar.clone());
        }
        let request = CompletionRequest { stream_keys: vec![turn.key], sampling: None, penalties: None, ..request };
        let stream =
            self.submit(request, turn.prompt.clone(), constraint, turn.token_budget, Box::new(recording.job_guard()))?;
        Ok(stream.recorded_as(turn))
    }

    /// Starts a request of an episode that is not trained on, and so keeps its own sampling parameters.
    pub fn start_untrained(
        &self,
        request: CompletionRequest,
        recording: &Recording,
    ) -> Result<ResponseStream, ApiError> {
        let prompt = self.encode(&request)?;
        let (key, token_budget) = recording.begin_untrained_request(&prompt, self.config.max_sequence_length)?;
        let constraint = Constraint::new(&request, &prompt, &self.config)?;
        let request = CompletionRequest { stream_keys: vec![key], ..request };
        self.submit(request, prompt, constraint, token_budget, Box::new(recording.job_guard()))
    }

    fn encode(&self, request: &CompletionRequest) -> Result<Vec<u32>, ApiError> {
        self.check_tool_support(request)?;
        let prompt = request.input.encode(&self.config.tokenizer, self.config.max_sequence_length);
        prompt.map_err(|error| ApiError::invalid("messages", error))
    }

    fn add_system_prompt(&self, request: &mut CompletionRequest) {
        if let Some(text) = &self.config.system_prompt
            && let PromptInput::Chat { messages, .. } = &mut request.input
            && messages.iter().all(|message| message["role"] != "system")
        {
            messages.insert(0, json!({"role": "system", "content": text}));
        }
    }

    fn check_tool_support(&self, request: &CompletionRequest) -> Result<(), ApiError> {
        let may_call_tools = request.input.tools().is_some() && request.tool_choice.max_calls > 0;
        match &self.config.tool_call_format {
            Err(reason) if may_call_tools => Err(ApiError::invalid("tools", reason)),
            _ => Ok(()),
        }
    }

    fn check_token_ids(&self, request: &CompletionRequest, prompt: &[u32]) -> Result<(), ApiError> {
        let vocab_size = self.config.vocab_size;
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
        request: CompletionRequest,
        prompt: Vec<u32>,
        constraint: Option<Constraint>,
        token_budget: usize,
        guard: Box<dyn Send>,
    ) -> Result<ResponseStream, ApiError> {
        self.check_token_ids(&request, &prompt)?;
        let detokenizer = self.detokenizer(&request, &prompt)?;
        let response_count = request.stream_keys.len();
        let decoding = DecodingParams {
            sampling: request.sampling.unwrap_or(self.sampling),
            max_new_tokens: request.max_tokens.unwrap_or(token_budget).min(token_budget),
            ignore_eos: request.ignore_eos || self.config.ignore_eos,
            alternatives: request.top_log_probs,
        };
        let (log_probs_sender, log_probs_receiver) = request.wants_prompt_log_probs.then(oneshot::channel).unzip();
        let events = self.generator.start(GenerationJob {
            prompt: prompt.clone(),
            stream_keys: request.stream_keys,
            decoding,
            penalties: request.penalties,
            constraint,
            prompt_log_probs: log_probs_sender,
            stop: [request.stop, self.config.stop.clone()].concat(),
            _guard: guard,
        });
        Ok(ResponseStream::new(prompt, response_count, detokenizer, events, log_probs_receiver))
    }

    fn detokenizer(&self, request: &CompletionRequest, prompt: &[u32]) -> Result<Detokenizer, ApiError> {
        let is_chat = matches!(request.input, PromptInput::Chat { .. });
        let parser = match (&self.config.tool_call_format, request.input.tools()) {
            (Ok(format), Some(tools)) if request.tool_choice.max_calls > 0 => {
                Some(ToolCallParser { format, tools: tools.to_vec(), max_calls: request.tool_choice.max_calls })
            }
            // A format with channels has to be parsed even without tools, to separate the reasoning from the content.
            (Ok(format), _) if is_chat && format.has_channels() => {
                Some(ToolCallParser { format, tools: Vec::new(), max_calls: 0 })
            }
            _ => None,
        };
        let mut reasoning = self.config.reasoning_start(request, prompt)?;
        if !request.separates_reasoning && reasoning.can_stay_in_content() {
            reasoning = ReasoningStart::Never;
        }
        Ok(Detokenizer {
            reasoning,
            tokenizer: self.config.tokenizer.clone(),
            parser,
            stop: request.stop.clone(),
            previous_token: if is_chat { None } else { prompt.last().copied() },
            prompt_hash: stable_hash(prompt.iter().copied()),
            is_incremental: request.streams_text,
        })
    }
}
