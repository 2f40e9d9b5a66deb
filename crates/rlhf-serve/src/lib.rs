//! Answers completion requests as they arrive: for `rlhf serve`, for `rlhf chat`, and for episodes with tools or
//! agents. Internal to rlhf: nothing here is a stable interface.
//!
//! A request passes through these modules:
//!
//! 1. [`server`] authenticates an HTTP request, and a format in `wire/` parses it into the internal request type, which
//!    is in `request.rs`. The tool loop and `rlhf chat` build that type directly.
//! 2. `service.rs` tokenizes the prompt and checks the limits. Within an episode, a [`Recording`] supplies the prompt.
//!    For structured output, `constraint.rs` compiles the reply's grammar.
//! 3. `generator.rs` runs the engine on the thread that owns the model.
//! 4. `response_stream.rs` receives the sampled tokens, and `reply.rs` turns them into text and tool calls.

mod constraint;
mod error;
mod generator;
mod recording;
mod reply;
mod request;
mod response_stream;
pub mod server;
mod service;
mod stop;
mod wire;

pub use error::ApiError;
pub use generator::{FinishReason, GenerationQueue};
pub use recording::{EpisodeLimits, RecordedSequence, Recording};
pub use reply::Reply;
pub use request::{CompletionRequest, PromptInput, ToolChoice};
pub use response_stream::{ResponseDelta, ResponseStream};
pub use service::{CompletionService, ServiceConfig};
pub use stop::StopStrings;
