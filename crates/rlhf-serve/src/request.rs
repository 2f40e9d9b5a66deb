//! The internal request type. Every wire format, the tool loop and `rlhf chat` produce it.

use std::sync::Arc;

use anyhow::Result;
use rlhf_data::{Row, TemplateInputs, Tokenizer};
use rlhf_model::{Penalties, Sampling, StreamKey};
use rlhf_track::console::masked;
use rlhf_track::secrets::mask_within;
use serde_json::{Map, Value};

/// A request for one or more responses to one prompt.
#[derive(Clone)]
pub struct CompletionRequest {
    pub input: PromptInput,
    /// The key of each response's random stream. An episode's recording replaces these with its own key.
    pub stream_keys: Vec<StreamKey>,
    /// `None` uses the service's defaults.
    pub sampling: Option<Sampling>,
    pub penalties: Option<Arc<Penalties>>,
    /// The maximum length of each response. `None` allows as many tokens as fit.
    pub max_tokens: Option<usize>,
    /// Whether to compute the log-probabilities of the prompt's own tokens.
    pub wants_prompt_log_probs: bool,
    /// The maximum number of tokens with log-probabilities, over all responses. If the prompt's log-probabilities are
    /// wanted, the prompt counts once for each response.
    pub max_log_prob_tokens: usize,
    /// Stop strings. Unlike `rollout.stop`, they are removed from the text.
    pub stop: Vec<String>,
    pub ignore_eos: bool,
    /// How many of the most likely tokens to report at each position.
    pub top_log_probs: usize,
    pub tool_choice: ToolChoice,
    /// The JSON schema that the reply's content must satisfy.
    pub response_schema: Option<Value>,
    /// Whether reasoning between tags is reported apart from the content.
    pub separates_reasoning: bool,
    /// The role that the policy plays in this turn of an episode.
    pub role: Option<String>,
    /// Whether an agent asks for the frozen starting model.
    pub is_for_reference: bool,
    /// Whether to detokenize incrementally, so that text can be streamed.
    pub streams_text: bool,
    /// Whether this request replaces an identical one, whose reply never reached the client.
    pub is_retry: bool,
}

impl CompletionRequest {
    /// Creates a request for one response, with default options.
    pub fn new(input: PromptInput, key: StreamKey) -> Self {
        Self {
            input,
            stream_keys: vec![key],
            sampling: None,
            penalties: None,
            max_tokens: None,
            wants_prompt_log_probs: false,
            max_log_prob_tokens: usize::MAX,
            stop: Vec::new(),
            ignore_eos: false,
            top_log_probs: 0,
            tool_choice: ToolChoice::up_to(usize::MAX),
            response_schema: None,
            separates_reasoning: false,
            role: None,
            is_for_reference: false,
            streams_text: false,
            is_retry: false,
        }
    }
}

/// Which tools a reply may call.
#[derive(Clone)]
pub struct ToolChoice {
    /// The maximum number of calls in a reply. With 0, no calls are parsed.
    pub max_calls: usize,
    /// Whether the reply must call a tool.
    pub is_required: bool,
    /// `None` allows all of the request's tools.
    pub names: Option<Vec<String>>,
}

impl ToolChoice {
    /// Leaves it to the model whether to call tools, and which.
    pub fn up_to(max_calls: usize) -> Self {
        Self { max_calls, is_required: false, names: None }
    }

    /// Forces one call of one tool.
    pub fn named(name: String) -> Self {
        Self { max_calls: 1, is_required: true, names: Some(vec![name]) }
    }
}

/// A request's prompt.
#[derive(Clone)]
pub enum PromptInput {
    /// Messages and tool schemas, in the form that a chat template takes.
    Chat {
        messages: Vec<Value>,
        tools: Option<Vec<Value>>,
        /// Variables for the template, which the API calls `chat_template_kwargs`.
        args: Option<Map<String, Value>>,
    },
    Text(String),
    Ids(Vec<u32>),
}

impl PromptInput {
    /// Tokenizes the prompt. A prompt that is far longer than `max_tokens` is only partly tokenized.
    pub(crate) fn encode(&self, tokenizer: &Tokenizer, max_tokens: usize) -> Result<Vec<u32>> {
        match self {
            Self::Chat { messages, tools, args } => {
                let row = Row {
                    chat: Some(messages.clone()),
                    tools: tools.clone().map(Into::into),
                    template_args: args.clone(),
                    ..Row::default()
                };
                Ok(tokenizer.encode_prompt(&row, max_tokens)?.ids)
            }
            Self::Text(text) => tokenizer.encode_raw(text, max_tokens),
            Self::Ids(ids) => Ok(ids.clone()),
        }
    }

    pub(crate) fn template_inputs(&self) -> TemplateInputs<'_> {
        match self {
            Self::Chat { tools, args, .. } => TemplateInputs { tools: tools.as_deref(), args: args.as_ref() },
            Self::Text(_) | Self::Ids(_) => TemplateInputs::default(),
        }
    }

    pub(crate) fn tools(&self) -> Option<&[Value]> {
        self.template_inputs().tools
    }

    /// Masks API keys and other secrets, because prompts that are trained on are also written to the run's files.
    pub(crate) fn mask_secrets(&mut self) {
        match self {
            Self::Chat { messages, .. } => messages.iter_mut().for_each(mask_within),
            Self::Text(text) => *text = masked(text),
            Self::Ids(_) => {}
        }
    }
}
