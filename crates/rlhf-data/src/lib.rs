//! The hub, data files, tokenizers and chat templates. Internal to rlhf: nothing here is a stable interface.
//!
//! A name is turned into files by `locate`, a file into records by `read`, and a record into a [`Row`] by `row`.

pub mod builtin;
mod calls;
mod chat;
mod columns;
mod conversation;
mod coverage;
mod draws;
mod dump;
mod episode;
mod example;
mod groups;
pub mod gsm8k;
mod hub;
mod labels;
mod length;
mod limits;
mod locate;
mod message;
mod named_model;
mod read;
mod reasoning;
mod record;
mod row;
mod shape;
mod store;
mod template;
mod tokenizer;
mod trajectories;
mod turns;

use std::path::Path;

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

pub use calls::{CALL_FORMATS, Call, CallFormat, Parsed, before_any};
pub use chat::{ChatOptions, TemplateInputs, require_variables};
pub use columns::Columns;
pub use conversation::Conversation;
pub use draws::Draws;
pub use episode::{Batch, Detail, Drawn, Episode, PolicyStats, Score, TokenRewards};
pub use example::{Example, StoredResponse, UNKNOWN, data_source};
pub use groups::{group_numbers, grouped, has_signal, numbered};
pub use hub::{ModelFiles, OnDownload};
pub use labels::file_labels;
pub use length::{LengthEstimator, count_tokens};
pub use locate::{Split, absolute, expand_home};
pub use message::{Message, flattened, for_template};
pub use named_model::NamedModel;
pub use read::{DataFile, Origin, for_each_row, read_rows, read_text, survey};
pub use row::{Row, Transcript};
pub use shape::Shape;
pub use store::RowStore;
pub use tokenizer::{Encoded, Prompt, TextStream, Tokenizer, reads_clock};
pub use trajectories::{Provenance, TrajectoryWriter};

/// As `sha256sum` prints it.
pub fn sha256_of_file(path: &Path) -> Result<String> {
    let hash = || {
        let mut file = std::fs::File::open(path)?;
        let mut hash = Sha256::new();
        let mut buffer = vec![0; 1 << 20];
        while let count @ 1.. = std::io::Read::read(&mut file, &mut buffer)? {
            hash.update(&buffer[..count]);
        }
        anyhow::Ok(hex(&hash.finalize()))
    };
    hash().with_context(|| format!("cannot read {}", path.display()))
}

pub fn sha256(bytes: impl AsRef<[u8]>) -> String {
    hex(&Sha256::digest(bytes))
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// FNV-1a, for names that are stored and so must be the same in every release.
pub fn stable_hash(words: impl IntoIterator<Item = u32>) -> u64 {
    words.into_iter().fold(0xcbf2_9ce4_8422_2325, |hash, word| (hash ^ u64::from(word)).wrapping_mul(0x100_0000_01b3))
}
