//! A reward model: a sequence classifier that reads the text with its own tokenizer and template.

use std::fmt;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use rlhf_data::{ChatOptions, Episode, NamedModel, TemplateInputs, Tokenizer, flattened};
use rlhf_dist::{Group, interrupt};
use rlhf_model::{Classifier, ClassifierConfig, ClassifierInput, Cluster, Limits, StoredAdapter};
use rlhf_settings::{RewardInput, Settings};
use rlhf_track::console;
use serde_json::{Map, Value, json};

use super::sheet::{Scored, Sheet};

/// Responses between two looks at the progress bar and for a signal.
const CHUNK: usize = 256;

pub struct Learned {
    pub files: NamedModel,
    /// What is put on those weights, with the head.
    pub adapter: Option<StoredAdapter>,
    pub config: Arc<ClassifierConfig>,
    tokenizer: Tokenizer,
    input: RewardInput,
    label: usize,
    probability: bool,
    limits: Limits,
    cluster: Arc<Cluster>,
    /// Loaded when it is first needed, so that a dry run loads no weights.
    model: Option<Classifier>,
    cut: usize,
}

impl Learned {
    pub fn new(
        files: NamedModel,
        adapter: Option<StoredAdapter>,
        settings: &Settings,
        limits: Limits,
        cluster: Arc<Cluster>,
    ) -> Result<Self> {
        let wanted = &settings.reward.model;
        let path = &files.name;
        let config = ClassifierConfig::read(files.folder(), adapter.as_ref())?;
        let options = ChatOptions { template: None, args: &Map::new() };
        let mut tokenizer = Tokenizer::load_adapted(files.folder(), adapter.as_ref().map(|it| &*it.folder), options)?;
        settings.data.template_time.into_iter().for_each(|time| tokenizer.set_clock(time));
        tokenizer.require_room(config.vocabulary, path)?;
        ensure!(config.context > 8, "the reward model {path} has a context of only {} tokens", config.context);
        tokenizer.cut_to(config.context)?;

        let labels = &config.labels;
        let label = match &wanted.label {
            Some(name) => labels.iter().position(|label| label.eq_ignore_ascii_case(name)).or(name.parse().ok()),
            None => (labels.len() <= 2).then(|| labels.len() - 1),
        };
        let label = label.filter(|&label| label < labels.len()).with_context(|| {
            format!(
                "the reward model {path} has the labels {}; set reward.model.label to one of them",
                labels.join(", ")
            )
        })?;
        let input = match (wanted.input, tokenizer.has_template()) {
            (RewardInput::Auto, _) if config.trained_on.as_deref() == Some("chat") => RewardInput::Chat,
            (RewardInput::Auto, _) if config.trained_on.is_some() => RewardInput::Text,
            (RewardInput::Auto, true) => RewardInput::Chat,
            (RewardInput::Auto, false) => RewardInput::Text,
            (RewardInput::Chat, false) => {
                bail!("the reward model {path} has no chat template; change reward.model.input")
            }
            (input, _) => input,
        };
        Ok(Self {
            files,
            adapter,
            config: config.into(),
            tokenizer,
            input,
            label,
            probability: wanted.probability,
            limits,
            cluster,
            model: None,
            cut: 0,
        })
    }

    /// Those among which responses are shared out, if not all.
    pub fn workers(&self) -> Option<Group> {
        self.config.decoder().map(|_| self.cluster.ranks.column)
    }

    /// Every rank calls it at once.
    pub fn score(&mut self, batch: &[&Episode], actors: &Tokenizer, sheet: &Sheet) -> Result<()> {
        let model = match self.model.take() {
            Some(model) => model,
            None => {
                self.files.fetch_weights()?;
                self.config.load(self.files.folder(), self.cluster.kernels.clone(), self.cluster.ranks)?
            }
        };
        let score_chunk = |start| {
            interrupt::check()?;
            let mut places = Vec::new();
            let mut inputs = Vec::new();
            for (at, episode) in batch.iter().enumerate().skip(start).take(CHUNK) {
                match self.encode(episode, actors) {
                    Ok(input) => {
                        places.push(at);
                        inputs.push(input);
                    }
                    Err(error) => {
                        sheet.record(at, Err(error.context(format!("the reward model {} failed", self.files.name))))
                    }
                }
            }
            for (at, logits) in places.into_iter().zip(model.logits(&inputs, self.limits)?) {
                sheet.record(at, Ok(Scored { score: self.score_of(&logits), ..Scored::default() }));
            }
            Ok(())
        };
        let outcome = model.together(|| (0..batch.len()).step_by(CHUNK).try_for_each(score_chunk));
        self.model = Some(model);
        outcome
    }

    fn encode(&mut self, episode: &Episode, actors: &Tokenizer) -> Result<ClassifierInput> {
        let example = &episode.example;
        let response = episode.text.as_str();
        let (chat, asked) = messages(episode, actors)?;
        let prompt = Vec::from_iter(chat[..asked].iter().map(|message| flattened(&message["content"]))).join("\n");
        let encode =
            |first: &str, second, special_tokens| self.tokenizer.encode_for_classifier(first, second, special_tokens);
        let (mut ids, mut segments, is_cut) = match self.input {
            // A template writes the special tokens itself.
            RewardInput::Chat => {
                let inputs = TemplateInputs { tools: None, args: example.row.template_args.as_ref() };
                let text = self.tokenizer.render_chat(&chat, inputs, self.config.trained_on.is_some())?;
                encode(&text, None, !self.tokenizer.has_template())?
            }
            RewardInput::Pair => encode(&prompt, Some(response), true)?,
            RewardInput::Response => encode(response, None, true)?,
            // A base model goes on with its prompt's very sentence, and a chat model starts anew.
            RewardInput::Text | RewardInput::Auto => {
                encode(&[&prompt, response].join(if actors.has_template() { "\n" } else { "" }), None, true)?
            }
        };
        // `rlhf reward` ends a text so, unless a template has.
        let is_templated = self.input == RewardInput::Chat && self.tokenizer.has_template();
        if self.config.trained_on.is_some() && !is_templated && ids.len() < self.config.context {
            ids.extend(self.tokenizer.end_tokens().first());
            segments.resize(ids.len(), 0);
        }
        ensure!(!ids.is_empty(), "its input is empty; let it read the prompt too, with reward.model.input");
        let vocabulary = self.config.vocabulary;
        ensure!(ids.iter().all(|&id| (id as usize) < vocabulary), "its input has a token that its embedding lacks");
        self.cut += usize::from(is_cut);
        if is_cut && self.cut.is_power_of_two() {
            console::warn(format!(
                "{}: the text lost its start to fit the reward model's {} tokens, as {} have so far",
                example.row.origin, self.config.context, self.cut
            ));
        }
        Ok(ClassifierInput { ids, segments })
    }

    fn score_of(&self, logits: &[f32]) -> f64 {
        let chosen = f64::from(logits[self.label]);
        match logits {
            _ if !self.probability => chosen,
            _ if logits.len() == 1 || self.config.is_multi_label => (1.0 + (-chosen).exp()).recip(),
            _ => logits.iter().map(|&logit| (f64::from(logit) - chosen).exp()).sum::<f64>().recip(),
        }
    }
}

/// An episode as a chat, and how many of those messages came before the policy's first.
fn messages(episode: &Episode, actors: &Tokenizer) -> Result<(Vec<Value>, usize)> {
    let mut chat = episode.example.row.messages();
    let is_reply = |message: &Value| message["role"] == "assistant";
    if let Some(played) = episode.conversation.as_ref().map(|it| &it.messages).filter(|all| !all.is_empty()) {
        let mut replies = (0..played.len()).filter(|&at| is_reply(&played[at]));
        let first = replies.nth(chat.iter().filter(|message| is_reply(message)).count());
        return Ok((played.clone(), first.unwrap_or(played.len() - 1)));
    }
    if chat.is_empty() || episode.conversation.is_some() {
        chat = vec![json!({"role": "user", "content": actors.decode(&episode.example.prompt)?})];
    }
    let asked = chat.len();
    chat.push(json!({"role": "assistant", "content": episode.text}));
    Ok((chat, asked))
}

impl fmt::Display for Learned {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let measure = if self.probability { "probability" } else { "logit" };
        let input = format!("{:?}", self.input).to_lowercase();
        write!(
            f,
            "{}, the {measure} of {} for the {input}",
            self.files.name,
            console::one_line(&self.config.labels[self.label], 100)
        )
    }
}
