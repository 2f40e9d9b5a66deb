//! The wire formats of OpenAI's API.
//!
//! Each format has one file, which implements [`WireFormat`]. The other files hold what the formats share: `params.rs`
//! reads a JSON body, `parse.rs` turns it into internal requests, and `writer.rs` writes the response.

mod chat_completions;
mod completions;
mod format;
mod params;
mod parse;
mod writer;

pub use self::chat_completions::ChatCompletions;
pub use self::completions::Completions;
pub use self::format::WireFormat;
pub use self::parse::{RequestDefaults, parse_body};
pub use self::writer::{ResponseWriter, error_body, unix_time};
