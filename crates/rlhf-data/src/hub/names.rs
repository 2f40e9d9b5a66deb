//! The hub's file naming conventions, which local folders follow too.

use std::path::Path;

pub const TOKENIZER: &str = "tokenizer.json";
/// BERT's WordPiece vocabulary, which is used if there is no `tokenizer.json`.
pub const VOCABULARY: &str = "vocab.txt";
/// The folder that holds a model's named chat templates.
pub const NAMED_TEMPLATES: &str = "additional_chat_templates";
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub const ADDED_TOKENS: &str = "added_tokens.json";
pub const GENERATION_CONFIG: &str = "generation_config.json";
pub const TEMPLATE: &str = "chat_template.jinja";
pub const TEMPLATE_JSON: &str = "chat_template.json";
/// The processor configs of a vision-language model. They are only copied to exports.
pub const VISION_FILES: [&str; 3] =
    ["preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"];
/// The optional files that transformers reads besides the vocabulary.
pub const OPTIONAL_TOKENIZER_FILES: [&str; 6] =
    [TOKENIZER_CONFIG, SPECIAL_TOKENS, ADDED_TOKENS, GENERATION_CONFIG, TEMPLATE, TEMPLATE_JSON];
/// The name of the template that is stored in [`TEMPLATE`].
pub const DEFAULT_TEMPLATE: &str = "default";

pub const EXTENSIONS: [&str; 7] = ["parquet", "pq", "jsonl", "ndjson", "json", "csv", "tsv"];
/// The metadata files that Hugging Face's tools write beside the data.
const METADATA: [&str; 4] = ["dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"];

/// Returns the name of the chat template in `file`, or `None` if it is not a template file.
pub fn template_name(file: &str) -> Option<&str> {
    if file == TEMPLATE {
        return Some(DEFAULT_TEMPLATE);
    }
    let name = file.strip_prefix(NAMED_TEMPLATES)?.strip_prefix('/')?.strip_suffix(".jinja")?;
    (!name.starts_with('.') && !name.contains('/')).then_some(name)
}

/// Returns a file's extension in lower case, ignoring a final `.gz`.
pub fn extension(name: &str) -> String {
    let name = name.to_lowercase();
    let extension = Path::new(name.strip_suffix(".gz").unwrap_or(&name)).extension();
    extension.unwrap_or_default().to_string_lossy().into()
}

/// Returns whether a file is hidden. Spark and Hive hide files with a leading underscore.
pub fn is_hidden(name: &str) -> bool {
    name.starts_with(['.', '_'])
}

pub fn is_data_file(name: &str) -> bool {
    !is_hidden(name) && !METADATA.contains(&name) && EXTENSIONS.contains(&&*extension(name))
}
