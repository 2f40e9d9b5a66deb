//! What a file's name says of it, by the hub's conventions, which local folders follow too.

use std::path::Path;

pub const TOKENIZER: &str = "tokenizer.json";
/// BERT's list of word pieces, which serves where there is no `tokenizer.json`.
pub const VOCABULARY: &str = "vocab.txt";
/// The folder of the templates that have names.
pub const NAMED_TEMPLATES: &str = "additional_chat_templates";
pub const CONFIG: &str = "tokenizer_config.json";
pub const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub const ADDED_TOKENS: &str = "added_tokens.json";
pub const GENERATION: &str = "generation_config.json";
pub const TEMPLATE: &str = "chat_template.jinja";
pub const TEMPLATE_JSON: &str = "chat_template.json";
/// What a vision-language model needs beside its tower. They only pass to the export.
pub const OF_VISION: [&str; 3] =
    ["preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"];
/// What transformers reads besides the vocabulary, if it is there.
pub const OPTIONAL: [&str; 6] = [CONFIG, SPECIAL_TOKENS, ADDED_TOKENS, GENERATION, TEMPLATE, TEMPLATE_JSON];
/// The name of the template in [`TEMPLATE`].
pub const DEFAULT: &str = "default";

pub const EXTENSIONS: [&str; 7] = ["parquet", "pq", "jsonl", "ndjson", "json", "csv", "tsv"];
/// What Hugging Face's tools write beside the data.
const METADATA: [&str; 4] = ["dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"];

pub fn template_name(file: &str) -> Option<&str> {
    let named = || file.strip_prefix(NAMED_TEMPLATES)?.strip_prefix('/')?.strip_suffix(".jinja");
    if file == TEMPLATE { Some(DEFAULT) } else { named().filter(|name| !name.starts_with('.') && !name.contains('/')) }
}

/// A name's extension in lower case, past any `.gz`.
pub fn extension(name: &str) -> String {
    let name = name.to_lowercase();
    let extension = Path::new(name.strip_suffix(".gz").unwrap_or(&name)).extension();
    extension.unwrap_or_default().to_string_lossy().into()
}

/// Hidden files, and those that Spark and Hive mark with an underscore.
pub fn is_hidden(name: &str) -> bool {
    name.starts_with(['.', '_'])
}

pub fn is_data_file(name: &str) -> bool {
    !is_hidden(name) && !METADATA.contains(&name) && EXTENSIONS.contains(&&*extension(name))
}
