//! A tokenizer's files. They are kept in memory, so that an export has them even if their folder changes during the
//! run.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

use crate::chat::TemplateSources;
use crate::hub::names::{
    DEFAULT_TEMPLATE, GENERATION_CONFIG, NAMED_TEMPLATES, OPTIONAL_TOKENIZER_FILES, TEMPLATE, TEMPLATE_JSON, TOKENIZER,
    TOKENIZER_CONFIG, VISION_FILES, VOCABULARY, template_name,
};

/// Other forms of the vocabulary. rlhf does not read them, but copies them to exports for other programs.
const COPIED_ONLY: [&str; 3] = ["vocab.json", "merges.txt", "tokenizer.model"];

/// The contents of each file, by its path within the model's folder.
pub(super) struct TokenizerFiles(BTreeMap<String, Vec<u8>>);

impl TokenizerFiles {
    pub fn read(folder: &Path) -> Result<Self> {
        let mut names: Vec<String> = [TOKENIZER, VOCABULARY]
            .into_iter()
            .chain(OPTIONAL_TOKENIZER_FILES)
            .chain(COPIED_ONLY)
            .chain(VISION_FILES)
            .map(Into::into)
            .collect();
        if folder.join(NAMED_TEMPLATES).is_dir() {
            for entry in folder.join(NAMED_TEMPLATES).read_dir().context("cannot list its templates")? {
                let name = format!("{NAMED_TEMPLATES}/{}", entry?.file_name().display());
                if template_name(&name).is_some() {
                    names.push(name);
                }
            }
        }
        let mut files = BTreeMap::new();
        for name in names {
            let path = folder.join(&name);
            // A dangling symlink means that a file was lost, so it is reported rather than skipped.
            if path.symlink_metadata().is_ok() {
                let bytes = std::fs::read(path).with_context(|| format!("cannot read {name}"))?;
                files.insert(name, bytes);
            }
        }
        Ok(Self(files))
    }

    /// Replaces the base model's files with an adapter's. The base model's vocabulary or templates remain if the
    /// adapter has none.
    pub fn overlay(&mut self, adapter: Self) -> Result<()> {
        let adapter_templates = adapter.templates()?;
        let templates = if adapter_templates.is_empty() { self.templates()? } else { adapter_templates };
        self.0.extend(adapter.0);
        if self.templates()? != templates {
            self.set_templates(&templates)?;
        }
        Ok(())
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        for (name, bytes) in &self.0 {
            let path = folder.join(name);
            let write = || {
                std::fs::create_dir_all(path.parent().unwrap_or(folder))?;
                std::fs::write(&path, bytes)
            };
            write().with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    }

    pub fn bytes(&self, name: &str) -> Option<&[u8]> {
        self.0.get(name).map(Vec::as_slice)
    }

    /// Parses a file as a JSON object. A missing file gives an empty object.
    pub fn json(&self, name: &str) -> Result<Map<String, Value>> {
        serde_json::from_slice(self.bytes(name).unwrap_or(b"{}")).with_context(|| format!("cannot read {name}"))
    }

    fn set_json(&mut self, name: &str, json: Map<String, Value>) {
        self.0.insert(name.into(), format!("{:#}\n", Value::Object(json)).into());
    }

    /// Returns the chat templates by name. Separate `.jinja` files take precedence over templates inside a config.
    pub fn templates(&self) -> Result<TemplateSources> {
        let mut sources = TemplateSources::new();
        for (file, name) in self.0.keys().filter_map(|file| Some((file, template_name(file)?))) {
            let source = str::from_utf8(&self.0[file]).with_context(|| format!("{file} is not UTF-8"))?;
            sources.insert(name.into(), source.into());
        }
        for file in [TOKENIZER_CONFIG, TEMPLATE_JSON] {
            let named = match self.json(file)?.remove("chat_template").filter(|_| sources.is_empty()) {
                None | Some(Value::Null) => continue,
                Some(Value::Array(named)) => named,
                Some(Value::Object(named)) => {
                    named.iter().map(|(name, source)| json!({"name": name, "template": source})).collect()
                }
                Some(source) => vec![json!({"name": DEFAULT_TEMPLATE, "template": source})],
            };
            let entry = |entry: &Value| Some((entry["name"].as_str()?.into(), entry["template"].as_str()?.into()));
            let named: Option<TemplateSources> = named.iter().map(entry).collect();
            sources =
                named.with_context(|| format!("{file}'s `chat_template` is neither text nor a list of templates"))?;
        }
        Ok(sources)
    }

    /// Replaces all templates with `sources`, stored as `.jinja` files.
    pub fn set_templates(&mut self, sources: &TemplateSources) -> Result<()> {
        self.0.retain(|file, _| template_name(file).is_none() && file != TEMPLATE_JSON);
        let mut config = self.json(TOKENIZER_CONFIG)?;
        if config.shift_remove("chat_template").is_some() {
            self.set_json(TOKENIZER_CONFIG, config);
        }
        for (name, source) in sources {
            let file = match &**name {
                DEFAULT_TEMPLATE => TEMPLATE.into(),
                _ => format!("{NAMED_TEMPLATES}/{}.jinja", name.replace('/', "_")),
            };
            self.0.insert(file, source.clone().into());
        }
        Ok(())
    }

    /// Updates `generation_config.json` so that transformers' `generate` stops at `ends`. If that file has to be
    /// created, it starts from the model config's token ids, which `generate` would no longer read.
    pub fn set_end_tokens(&mut self, ends: &[u32], model: &Map<String, Value>) -> Result<()> {
        let mut config = self.json(GENERATION_CONFIG)?;
        if self.bytes(GENERATION_CONFIG).is_none() {
            let ids =
                model.iter().filter(|(key, _)| ["bos_token_id", "eos_token_id", "pad_token_id"].contains(&&***key));
            config.extend(ids.map(|(key, id)| (key.clone(), id.clone())));
        }
        if ends.iter().any(|end| !eos_token_ids(&config).any(|named| named == *end)) {
            config.insert("eos_token_id".into(), ends.into());
            self.set_json(GENERATION_CONFIG, config);
        }
        Ok(())
    }
}

/// Returns the ids in the `eos_token_id` field of a model config or a generation config.
pub(super) fn eos_token_ids(config: &Map<String, Value>) -> impl Iterator<Item = u32> {
    let named = config.get("eos_token_id").unwrap_or(&Value::Null);
    let ids = named.as_array().map_or(std::slice::from_ref(named), Vec::as_slice);
    ids.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok())
}
