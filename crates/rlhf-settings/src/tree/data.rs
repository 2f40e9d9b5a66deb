//! The settings of the data and its prompts.

use anyhow::{Context, Result};
use chrono::{NaiveDate, NaiveDateTime};
use rlhf_data::{ChatOptions, Columns, Shape};
use serde_json::{Map, Value};

use crate::value::{self, Entry, Section, at_least_1, choices, positive, section};

section! {
    Data {
        /// Prompts, or stored trajectories, to train on: files, folders, globs or hub data sets.
        train_files: Vec<String> = Vec::new();
        /// A weight for each name in `data.train_files`, which is then its share of every batch. By default each counts
        /// by its size.
        train_weights: Vec<f64> = Vec::new() => positive;
        /// Prompts to validate on.
        val_files: Vec<String> = Vec::new();
        /// Prompts in a step; offline, stored rows. `rlhf train` drops an epoch's remainder, as verl does.
        batch_size: usize = 1024 => at_least_1;
        /// In tokens, after the chat template.
        max_prompt_length: usize = 512 => at_least_1;
        /// In tokens, with the end token and any tools' results. A longer stored response counts as overlong.
        max_response_length: usize = 512 => at_least_1;
        /// Drop overlong rows, with a count.
        filter_overlong_prompts: bool = false;
        /// What to do with an overlong row that is not dropped: `error`, or cut it at the `left`, `right` or
        /// `middle`.
        truncation: Truncation = Truncation::Error;
        /// Drop demonstrations and pairs that teach nothing, with a count: those with no token to train on, or with two
        /// equal sides. By default they are refused.
        filter_unusable_rows: bool = false;
        /// For `rlhf sft`: use only the stored trajectories whose reward is at least this.
        min_reward: Option<f64> = None;
        /// Take the rows in a new order each epoch.
        shuffle: bool = true;
        /// Use only this many training rows: random ones with `data.shuffle`, else the first.
        train_max_samples: Option<usize> = None => at_least_1;
        /// The same for validation rows.
        val_max_samples: Option<usize> = None => at_least_1;
        /// The column that holds the prompt.
        prompt_key: String = "prompt".into();
        /// The column that holds the ground truth, or a field within one, as in `extra_info.answer`.
        answer_key: Option<String> = None;
        /// The column, or a field within one, that picks the reward and names the validation metrics.
        reward_fn_key: String = "data_source".into();
        /// Take the training rows as prompts, even if they have a `response` column.
        ignore_responses: bool = false;
        /// Put before each prompt that has no system message of its own.
        system_prompt: Option<String> = None;
        /// In place of the model's own: a Jinja file, the name of one of the model's templates, or `none` for raw text.
        chat_template: Option<String> = None;
        /// Further variables for the chat template, as in `data.template_args.enable_thinking=false`.
        template_args: Map<String, Value> = Map::new();
        /// The time that a chat template sees, as in `2025-01-31T09:00:00`. By default, when the run first started.
        template_time: Option<NaiveDateTime> = None;
    }
}

impl Data {
    pub fn columns(&self, shape: Shape) -> Columns {
        Columns {
            prompt: self.prompt_key.clone(),
            data_source: self.reward_fn_key.clone(),
            answer: self.answer_key.clone(),
            ignores_responses: self.ignore_responses,
            shape: Some(shape),
            ..Columns::default()
        }
    }

    pub fn chat_options(&self) -> ChatOptions<'_> {
        ChatOptions { template: self.chat_template.as_deref(), args: &self.template_args }
    }
}

impl value::Setting for NaiveDateTime {
    fn read(given: &Value) -> Result<Self> {
        let text = value::text(given).replace(' ', "T");
        let time = text.parse().or_else(|_| text.parse::<NaiveDate>().map(Into::into));
        time.ok().context("it must be a date, with any time but no zone, as in 2025-01-31T09:00:00")
    }

    fn write(&self) -> Value {
        format!("{self:?}").into()
    }
}

choices!(Truncation { Error = "error", Left = "left", Right = "right", Middle = "middle" });
