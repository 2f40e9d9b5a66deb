//! What a request asks the model to go on from.

use anyhow::Result;
use rlhf_data::{Row, TemplateInputs, Tokenizer, flattened};
use rlhf_track::console::masked;
use rlhf_track::secrets::mask_within;
use serde_json::{Map, Value, json};

#[derive(Clone)]
pub enum Input {
    /// As a template takes them.
    Chat {
        messages: Vec<Value>,
        tools: Option<Vec<Value>>,
        /// As `chat_template_kwargs`.
        args: Option<Map<String, Value>>,
    },
    Text(String),
    Ids(Vec<u32>),
}

impl Input {
    /// Of one that is far past `limit` tokens, not all is tokenized.
    pub fn encode(&self, tokenizer: &Tokenizer, limit: usize) -> Result<Vec<u32>> {
        match self {
            Self::Chat { messages, tools, args } => {
                let row = Row {
                    chat: Some(messages.clone()),
                    tools: tools.clone().map(Into::into),
                    template_args: args.clone(),
                    ..Row::default()
                };
                Ok(tokenizer.encode_prompt(&row, limit)?.ids)
            }
            Self::Text(text) => tokenizer.encode_raw(text, limit),
            Self::Ids(ids) => Ok(ids.clone()),
        }
    }

    pub fn template_inputs(&self) -> TemplateInputs<'_> {
        let args = if let Self::Chat { args, .. } = self { args.as_ref() } else { None };
        TemplateInputs { tools: self.tools(), args }
    }

    /// What a model is shown in training is also written to the run's files.
    pub fn mask_secrets(&mut self) {
        match self {
            Self::Chat { messages, .. } => messages.iter_mut().for_each(mask_within),
            Self::Text(text) => *text = masked(text),
            Self::Ids(_) => {}
        }
    }

    pub fn tools(&self) -> Option<&[Value]> {
        if let Self::Chat { tools, .. } = self { tools.as_deref() } else { None }
    }
}

/// Whether two lists of messages say the same. Clients add fields, renumber calls and trim text as they hand them back.
pub fn are_alike<'a>(a: impl IntoIterator<Item = &'a Value>, b: impl IntoIterator<Item = &'a Value>) -> bool {
    let gist = |message: &Value| {
        let calls = message["tool_calls"].as_array().into_iter().flatten();
        let calls: Vec<Value> =
            calls.map(|call| json!([call["function"]["name"], call["function"]["arguments"]])).collect();
        (message["role"].clone(), flattened(&message["content"]).trim().to_owned(), calls)
    };
    a.into_iter().map(gist).eq(b.into_iter().map(gist))
}
