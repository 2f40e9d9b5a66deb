//! A reward model: a sequence classifier that reads each episode with its own tokenizer and chat template.

use std::fmt;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use rlhf_data::{ChatOptions, Episode, NamedModel, TemplateInputs, Tokenizer, content_text};
use rlhf_dist::{ProcessGroup, interrupt};
use rlhf_model::{BatchLimits, Classifier, ClassifierConfig, ClassifierInput, Cluster, StoredAdapter};
use rlhf_settings::{RewardInput, Settings};
use rlhf_track::console;
use serde_json::{Map, Value, json};

use crate::outcomes::{Outcomes, RewardOutput};
use crate::transcript::prompt_message_count;

/// How many responses are scored between two updates of the progress bar and checks for an interrupt.
const CHUNK_SIZE: usize = 256;

pub struct ClassifierReward {
    pub files: NamedModel,
    /// A LoRA adapter for those weights, which also holds the classification head.
    pub adapter: Option<StoredAdapter>,
    pub config: Arc<ClassifierConfig>,
    tokenizer: Tokenizer,
    input: RewardInput,
    /// The index of the logit that is the score.
    label: usize,
    returns_probability: bool,
    limits: BatchLimits,
    cluster: Arc<Cluster>,
    /// The model is loaded on first use, so that a dry run loads no weights.
    model: Option<Classifier>,
    /// How many inputs have been truncated to fit the model's context.
    truncated_count: usize,
}

impl ClassifierReward {
    pub fn new(
        files: NamedModel,
        adapter: Option<StoredAdapter>,
        settings: &Settings,
        limits: BatchLimits,
        cluster: Arc<Cluster>,
    ) -> Result<Self> {
        let model_settings = &settings.reward.model;
        let path = &files.name;
        let config = ClassifierConfig::read(files.folder(), adapter.as_ref())?;
        let options = ChatOptions { template: None, args: &Map::new() };
        let adapter_folder = adapter.as_ref().map(|adapter| &*adapter.folder);
        let mut tokenizer = Tokenizer::load_adapted(files.folder(), adapter_folder, options)?;
        if let Some(time) = settings.data.template_time {
            tokenizer.pin_template_time(time);
        }
        tokenizer.require_fits_embedding(config.vocabulary, path)?;
        ensure!(config.context > 8, "the reward model {path} has a context of only {} tokens", config.context);
        tokenizer.set_left_truncation(config.context)?;

        let Some(label) = find_label(&config.labels, model_settings.label.as_deref()) else {
            let labels = config.labels.join(", ");
            bail!("the reward model {path} has the labels {labels}; set reward.model.label to one of them");
        };
        let input = match model_settings.input {
            RewardInput::Auto => default_input(&config, &tokenizer),
            RewardInput::Chat if !tokenizer.has_template() => {
                bail!("the reward model {path} has no chat template; change reward.model.input")
            }
            input => input,
        };
        Ok(Self {
            files,
            adapter,
            config: config.into(),
            tokenizer,
            input,
            label,
            returns_probability: model_settings.probability,
            limits,
            cluster,
            model: None,
            truncated_count: 0,
        })
    }

    /// Returns the ranks among which the responses are divided, or `None` for all ranks. A decoder may be
    /// tensor-parallel, and the ranks of a tensor-parallel group must score the same responses.
    pub(crate) fn data_parallel_group(&self) -> Option<ProcessGroup> {
        self.config.decoder().is_some().then_some(self.cluster.ranks.data_parallel)
    }

    /// Every rank must call this, even one that has no episodes.
    pub(crate) fn score(
        &mut self,
        episodes: &[&Episode],
        policy_tokenizer: &Tokenizer,
        outcomes: &Outcomes,
    ) -> Result<()> {
        let model = match self.model.take() {
            Some(model) => model,
            None => {
                self.files.fetch_weights()?;
                self.config.load(self.files.folder(), self.cluster.kernels.clone(), self.cluster.ranks)?
            }
        };
        let result = model.together(|| self.score_in_chunks(&model, episodes, policy_tokenizer, outcomes));
        self.model = Some(model);
        result
    }

    fn score_in_chunks(
        &mut self,
        model: &Classifier,
        episodes: &[&Episode],
        policy_tokenizer: &Tokenizer,
        outcomes: &Outcomes,
    ) -> Result<()> {
        for start in (0..episodes.len()).step_by(CHUNK_SIZE) {
            interrupt::check()?;
            let mut indices = Vec::new();
            let mut inputs = Vec::new();
            for (index, episode) in episodes.iter().enumerate().skip(start).take(CHUNK_SIZE) {
                match self.encode(episode, policy_tokenizer) {
                    Ok(input) => {
                        indices.push(index);
                        inputs.push(input);
                    }
                    Err(error) => {
                        let error = error.context(format!("the reward model {} failed", self.files.name));
                        outcomes.record(index, Err(error));
                    }
                }
            }
            for (index, logits) in indices.into_iter().zip(model.logits(&inputs, self.limits)?) {
                let score = self.score_from_logits(&logits);
                outcomes.record(index, Ok(RewardOutput { score, ..RewardOutput::default() }));
            }
        }
        Ok(())
    }

    fn encode(&mut self, episode: &Episode, policy_tokenizer: &Tokenizer) -> Result<ClassifierInput> {
        let row = &episode.example.row;
        let response = episode.text.as_str();
        let (messages, prompt_count) = chat_messages(episode, policy_tokenizer)?;
        let prompt_texts =
            Vec::from_iter(messages[..prompt_count].iter().map(|message| content_text(&message["content"])));
        let prompt = prompt_texts.join("\n");
        let is_trained_by_rlhf = self.config.trained_on.is_some();
        let is_templated = self.input == RewardInput::Chat && self.tokenizer.has_template();

        let (first, second) = match self.input {
            RewardInput::Chat => {
                let inputs = TemplateInputs { tools: None, args: row.template_args.as_ref() };
                (self.tokenizer.render_chat(&messages, inputs, is_trained_by_rlhf)?, None)
            }
            RewardInput::Pair => (prompt, Some(response)),
            RewardInput::Response => (response.to_owned(), None),
            RewardInput::Text | RewardInput::Auto => {
                // A chat model starts a new message, whereas a base model continues the prompt's last sentence.
                let separator = if policy_tokenizer.has_template() { "\n" } else { "" };
                (format!("{prompt}{separator}{response}"), None)
            }
        };
        // A chat template writes the special tokens itself.
        let adds_special_tokens = !is_templated;
        let encoded = self.tokenizer.classifier_input(&first, second, adds_special_tokens)?;
        let mut ids = encoded.ids;
        let mut segments = encoded.type_ids;
        // `rlhf reward` trains on texts that end with the end token, unless a template ends them.
        if is_trained_by_rlhf && !is_templated && ids.len() < self.config.context {
            ids.extend(self.tokenizer.end_tokens().first());
            segments.resize(ids.len(), 0);
        }
        ensure!(!ids.is_empty(), "its input is empty; let it read the prompt too, with reward.model.input");
        let vocab_size = self.config.vocabulary;
        ensure!(ids.iter().all(|&id| (id as usize) < vocab_size), "its input has a token id outside its vocabulary");
        if encoded.is_truncated {
            self.truncated_count += 1;
            if self.truncated_count.is_power_of_two() {
                console::warn(format!(
                    "{}: the start of the text was cut to fit the reward model's {} tokens ({} texts so far)",
                    row.origin, self.config.context, self.truncated_count
                ));
            }
        }
        Ok(ClassifierInput { ids, segments })
    }

    fn score_from_logits(&self, logits: &[f32]) -> f64 {
        let label_logit = f64::from(logits[self.label]);
        if !self.returns_probability {
            label_logit
        } else if logits.len() == 1 || self.config.is_multi_label {
            // This is the sigmoid.
            (1.0 + (-label_logit).exp()).recip()
        } else {
            // This is the label's entry of the softmax.
            logits.iter().map(|&logit| (f64::from(logit) - label_logit).exp()).sum::<f64>().recip()
        }
    }
}

/// Finds a label by its name or index. A model with one or two labels defaults to the last.
fn find_label(labels: &[String], name: Option<&str>) -> Option<usize> {
    let index = match name {
        Some(name) => labels.iter().position(|label| label.eq_ignore_ascii_case(name)).or(name.parse().ok())?,
        None if labels.len() <= 2 => labels.len().checked_sub(1)?,
        None => return None,
    };
    (index < labels.len()).then_some(index)
}

/// Picks the form of input that `rlhf reward` trained the model on. Other models read chats if they have a template.
fn default_input(config: &ClassifierConfig, tokenizer: &Tokenizer) -> RewardInput {
    let reads_chats = match &config.trained_on {
        Some(form) => form == "chat",
        None => tokenizer.has_template(),
    };
    if reads_chats { RewardInput::Chat } else { RewardInput::Text }
}

/// Returns an episode as chat messages, and how many of them come before the policy's first reply.
fn chat_messages(episode: &Episode, policy_tokenizer: &Tokenizer) -> Result<(Vec<Value>, usize)> {
    let mut messages = episode.example.row.messages();
    if let Some(conversation) = &episode.conversation
        && !conversation.messages.is_empty()
    {
        let prompt_count = prompt_message_count(&conversation.messages, &messages);
        return Ok((conversation.messages.clone(), prompt_count.unwrap_or(conversation.messages.len() - 1)));
    }
    if messages.is_empty() || episode.conversation.is_some() {
        messages = vec![json!({"role": "user", "content": policy_tokenizer.decode(&episode.example.prompt)?})];
    }
    let prompt_count = messages.len();
    messages.push(json!({"role": "assistant", "content": episode.text}));
    Ok((messages, prompt_count))
}

impl fmt::Display for ClassifierReward {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let measure = if self.returns_probability { "probability" } else { "logit" };
        let label = console::one_line(&self.config.labels[self.label], 100);
        let input = format!("{:?}", self.input).to_lowercase();
        write!(f, "{}, the {measure} of {label} for the {input}", self.files.name)
    }
}
