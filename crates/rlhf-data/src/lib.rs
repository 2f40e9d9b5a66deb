//! The Hugging Face hub, data files, tokenizers, chat templates and episodes. This crate is internal to rlhf and has no
//! stable interface.
//!
//! Data flows through the modules in this order: `locate` resolves a name to files, `read` parses a file into records,
//! `row` interprets a record as a [`Row`], and `tokenizer` encodes a row. The tokenized row is an [`Example`], and an
//! example with a response is an [`Episode`].

pub mod builtin;
mod calls;
mod chat;
mod columns;
mod conversation;
mod episode;
mod example;
mod file_labels;
mod grammar;
mod groups;
pub mod gsm8k;
mod hash;
mod hub;
mod length;
mod limits;
mod locate;
mod message;
mod named_model;
mod random_streams;
mod read;
mod record;
mod row;
mod row_kind;
mod store;
mod template;
mod tokenizer;
mod trajectories;
mod turn_span;
mod verl_dump;

pub use calls::{CALL_FORMATS, ParsedTurn, ReplyConstraint, ToolCall, ToolCallFormat, before_marker};
pub use chat::reasoning::ReasoningStart;
pub use chat::{ChatOptions, TemplateInputs, check_template_kwargs};
pub use columns::ColumnOptions;
pub use conversation::Conversation;
pub use episode::{Batch, Episode, PolicyStats, SamplingRecord, Score, StatsLevel, TokenRewards};
pub use example::{Example, StoredResponse, UNKNOWN_DATA_SOURCE, data_source};
pub use file_labels::file_labels;
pub use grammar::GrammarMatcher;
pub use groups::{dense_group_ids, dense_ids, has_signal, split_by_id};
pub use hash::{sha256, sha256_of_file, stable_hash};
pub use hub::{ModelFiles, OnDownload};
pub use length::{LengthEstimator, estimate_token_count};
pub use locate::{Split, absolute_name, expand_home};
pub use message::{Message, content_text, normalize_message};
pub use named_model::NamedModel;
pub use random_streams::RandomStream;
pub use read::{DataFile, GeneratedRowParser, Origin, for_each_row, read_rows, read_text, scan_training_rows};
pub use row::{Row, Transcript};
pub use row_kind::RowKind;
pub use store::RowStore;
pub use tokenizer::{EncodedClassifierInput, EncodedPrompt, EncodedTranscript, TextStream, Tokenizer, reads_clock};
pub use trajectories::{Provenance, TrajectoryWriter};
pub use turn_span::TurnSpan;
