//! The wire formats of OpenAI's and Anthropic's APIs. Each has one file, which turns a JSON body into the internal
//! request and writes the response.
//!
//! The formats come in two families. Chat completions and completions answer with a list of `choices`, and share the
//! `choice*.rs` files. Responses and messages answer with a list of items (reasoning, text and tool calls), and share
//! `items.rs`.

mod chat_completions;
mod choice;
mod choice_params;
mod choice_writer;
mod common_params;
mod completions;
mod items;
mod messages;
mod params;
mod response_store;
mod responses;

use std::sync::Arc;
use std::time::UNIX_EPOCH;

use rlhf_data::Tokenizer;
use rlhf_model::Sampling;
use serde_json::{Value, json};

pub use self::params::Params;
pub use self::response_store::ResponseStore;
use crate::error::ApiError;
use crate::request::CompletionRequest;
use crate::response_stream::ResponseStream;

pub type ChatCompletionsApi = choice_writer::ChoiceWriter<chat_completions::ChatCompletions>;
pub type CompletionsApi = choice_writer::ChoiceWriter<completions::Completions>;
pub type ResponsesApi = items::ItemWriter<responses::Responses>;
pub type MessagesApi = items::ItemWriter<messages::Messages>;

/// One HTTP request in one format. A value holds what is needed to write the response.
pub trait WireFormat: Sized + Send + 'static {
    /// Returns an internal request for each prompt in the body.
    fn parse(params: &mut Params, context: RequestContext) -> Result<(Vec<CompletionRequest>, Self), ApiError>;

    /// Waits for every response, and returns the whole body. There is one stream for each request.
    fn into_body(self, streams: Vec<ResponseStream>) -> impl Future<Output = Result<Value, ApiError>> + Send;

    /// Waits for the next events of a streamed response. Returns `None` after the last.
    fn next_events(
        &mut self,
        streams: &mut [ResponseStream],
    ) -> impl Future<Output = Result<Option<Vec<ServerEvent>>, ApiError>> + Send;

    fn error_body(error: &ApiError) -> Value;

    /// Returns the event that ends a stream with an error.
    fn error_event(&mut self, error: &ApiError) -> ServerEvent;
}

/// What the server adds to a request's body.
pub struct RequestContext {
    pub model_name: String,
    pub tokenizer: Arc<Tokenizer>,
    /// The defaults for the parameters that a request leaves out.
    pub sampling: Sampling,
    pub seed: u64,
    /// Gives each request that has no `seed` its own random streams.
    pub request_number: u64,
    pub stored_responses: Arc<ResponseStore>,
}

/// A server-sent event.
pub struct ServerEvent {
    pub name: Option<String>,
    pub data: String,
}

pub fn unix_time() -> u64 {
    UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs())
}

pub fn openai_error_body(error: &ApiError) -> Value {
    let kind = match error.status {
        429 => "rate_limit_error",
        500.. => "server_error",
        _ => "invalid_request_error",
    };
    json!({"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}})
}
