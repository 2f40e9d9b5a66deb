//! A tokenizer's files. They are held from the start, so that an export has them whatever becomes of their folder.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

use crate::chat::Sources;
use crate::hub::names::{
    CONFIG, DEFAULT, GENERATION, NAMED_TEMPLATES, OF_VISION, OPTIONAL, TEMPLATE, TEMPLATE_JSON, TOKENIZER, VOCABULARY,
    template_name,
};

/// The vocabulary again, as other programs read it.
const PASSED_ON: [&str; 3] = ["vocab.json", "merges.txt", "tokenizer.model"];

pub(super) struct Files(BTreeMap<String, Vec<u8>>);

impl Files {
    pub fn read(folder: &Path) -> Result<Self> {
        let mut names: Vec<String> = [TOKENIZER, VOCABULARY]
            .into_iter()
            .chain(OPTIONAL)
            .chain(PASSED_ON)
            .chain(OF_VISION)
            .map(Into::into)
            .collect();
        if folder.join(NAMED_TEMPLATES).is_dir() {
            for entry in folder.join(NAMED_TEMPLATES).read_dir().context("cannot list its templates")? {
                names.push(format!("{NAMED_TEMPLATES}/{}", entry?.file_name().display()));
                names.pop_if(|name| template_name(name).is_none());
            }
        }
        let read = |name: String| {
            let bytes = std::fs::read(folder.join(&name)).with_context(|| format!("cannot read {name}"))?;
            Ok((name, bytes))
        };
        // A link that leads nowhere is a file that was lost.
        let is_there = |name: &String| folder.join(name).symlink_metadata().is_ok();
        names.into_iter().filter(is_there).map(read).collect::<Result<_>>().map(Self)
    }

    /// Takes an adapter's files in place of its base's. What the adapter lacks stays, be it the vocabulary or
    /// templates.
    pub fn overlay(&mut self, adapter: Self) -> Result<()> {
        let own = adapter.templates()?;
        let templates = if own.is_empty() { self.templates()? } else { own };
        self.0.extend(adapter.0);
        if self.templates()? != templates {
            self.set_templates(&templates)?;
        }
        Ok(())
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        for (name, bytes) in &self.0 {
            let path = folder.join(name);
            let write =
                || path.parent().map(std::fs::create_dir_all).transpose().and_then(|_| std::fs::write(&path, bytes));
            write().with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    }

    pub fn bytes(&self, name: &str) -> Option<&[u8]> {
        self.0.get(name).map(Vec::as_slice)
    }

    /// Empty if there is no such file.
    pub fn json(&self, name: &str) -> Result<Map<String, Value>> {
        serde_json::from_slice(self.bytes(name).unwrap_or(b"{}")).with_context(|| format!("cannot read {name}"))
    }

    fn set_json(&mut self, name: &str, json: Map<String, Value>) {
        self.0.insert(name.into(), format!("{:#}\n", Value::Object(json)).into());
    }

    /// Files of their own take the place of all that a config holds.
    pub fn templates(&self) -> Result<Sources> {
        let mut sources = Sources::new();
        for (file, name) in self.0.keys().filter_map(|file| Some((file, template_name(file)?))) {
            let source = str::from_utf8(&self.0[file]).with_context(|| format!("{file} is not UTF-8"))?;
            sources.insert(name.into(), source.into());
        }
        for file in [CONFIG, TEMPLATE_JSON] {
            let named = match self.json(file)?.remove("chat_template").filter(|_| sources.is_empty()) {
                None | Some(Value::Null) => continue,
                Some(Value::Array(named)) => named,
                Some(Value::Object(named)) => {
                    named.iter().map(|(name, source)| json!({"name": name, "template": source})).collect()
                }
                Some(source) => vec![json!({"name": DEFAULT, "template": source})],
            };
            let entry = |entry: &Value| Some((entry["name"].as_str()?.into(), entry["template"].as_str()?.into()));
            let named: Option<Sources> = named.iter().map(entry).collect();
            sources =
                named.with_context(|| format!("{file}'s `chat_template` is neither text nor a list of templates"))?;
        }
        Ok(sources)
    }

    pub fn set_templates(&mut self, sources: &Sources) -> Result<()> {
        self.0.retain(|file, _| template_name(file).is_none() && file != TEMPLATE_JSON);
        let mut config = self.json(CONFIG)?;
        if config.shift_remove("chat_template").is_some() {
            self.set_json(CONFIG, config);
        }
        for (name, source) in sources {
            let file = match &**name {
                DEFAULT => TEMPLATE.into(),
                _ => format!("{NAMED_TEMPLATES}/{}.jinja", name.replace('/', "_")),
            };
            self.0.insert(file, source.clone().into());
        }
        Ok(())
    }

    /// Makes transformers' `generate` stop on just these. It reads the model's config only if there is no other.
    pub fn set_end_tokens(&mut self, ends: &[u32], model: &Map<String, Value>) -> Result<()> {
        let mut config = self.json(GENERATION)?;
        if self.bytes(GENERATION).is_none() {
            let ids =
                model.iter().filter(|(key, _)| ["bos_token_id", "eos_token_id", "pad_token_id"].contains(&&***key));
            config.extend(ids.map(|(key, id)| (key.clone(), id.clone())));
        }
        if ends.iter().any(|end| !end_tokens(&config).any(|named| named == *end)) {
            config.insert("eos_token_id".into(), ends.into());
            self.set_json(GENERATION, config);
        }
        Ok(())
    }
}

/// Those that a model's config, or its generation config, names.
pub(super) fn end_tokens(config: &Map<String, Value>) -> impl Iterator<Item = u32> {
    let named = config.get("eos_token_id").unwrap_or(&Value::Null);
    let ids = named.as_array().map_or(std::slice::from_ref(named), Vec::as_slice);
    ids.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok())
}
