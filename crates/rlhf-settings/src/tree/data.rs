//! The settings of the data and its prompts.

use std::path::PathBuf;

use anyhow::{Context, Result};
use chrono::{NaiveDate, NaiveDateTime};
use rlhf_data::{ChatOptions, ColumnOptions, RowKind};
use serde_json::{Map, Value};

use super::Objective;
use super::conditions::{objective_is, objective_that_samples, ppo, validation};
use super::declare::{Applies, Command, EVERY_COMMAND, RunView, TRAINING, choices, only_if, section};
use crate::value::{AT_LEAST_1, POSITIVE, Setting, text};

section! {
    Data {
        /// The training dataset, of prompts or stored trajectories: files, folders, globs or hub datasets.
        #[used_by(&[Command::Train, Command::Rollout])]
        train_files: Vec<String> = Vec::new();
        /// A Python file with `row(index, seed)`, which makes training rows without end, in place of
        /// `data.train_files`.
        #[used_by(&[Command::Train, Command::Rollout])]
        generator: Option<PathBuf> = None;
        /// A weight for each entry of `data.train_files`, which sets its share of every batch. By default each entry
        /// counts by its size.
        #[used_by(TRAINING)]
        train_weights: Vec<f64> = Vec::new() => POSITIVE;
        /// The validation dataset, in the same forms as `data.train_files`.
        #[used_by(&[Command::Train, Command::Eval])]
        #[applies(validation)]
        val_files: Vec<String> = Vec::new();
        /// The number of prompts, or of stored rows, in a training step. As in verl, `rlhf train` drops the last,
        /// smaller batch of an epoch.
        #[used_by(TRAINING)]
        #[on_resume(FixedEvenInBranch)]
        batch_size: usize = 1024 => AT_LEAST_1;
        /// The most tokens in a prompt, after the chat template is applied.
        max_prompt_length: usize = 512 => AT_LEAST_1;
        /// The most tokens in a response, including the end token and any tool results. A longer stored response
        /// counts as overlong.
        #[used_by(&[Command::Train, Command::Rollout, Command::Eval, Command::Chat])]
        max_response_length: usize = 512 => AT_LEAST_1;
        /// Drop rows that exceed a length limit, and report how many.
        filter_overlong_prompts: bool = false;
        /// What to do with an overlong row that is not dropped: `error`, or truncate it at the `left`, `right` or
        /// `middle`.
        #[applies(overlong_rows_are_kept)]
        truncation: Truncation = Truncation::Error;
        /// Drop demonstrations with no token to train on and pairs with two equal sides, and report how many. By
        /// default they are an error.
        #[used_by(TRAINING)]
        #[applies(not_ppo)]
        filter_unusable_rows: bool = false;
        /// For `rlhf sft` on stored trajectories: train only on those whose reward is at least this.
        #[used_by(TRAINING)]
        #[applies(|run| objective_is(run, &[Objective::Sft]))]
        min_reward: Option<f64> = None;
        /// Shuffle the rows for each epoch.
        shuffle: bool = true;
        /// Use only this many training rows: random ones with `data.shuffle`, and otherwise the first.
        #[used_by(&[Command::Train, Command::Rollout])]
        train_max_samples: Option<usize> = None => AT_LEAST_1;
        /// Use only this many validation rows, chosen in the same way.
        #[used_by(&[Command::Train, Command::Eval])]
        #[applies(validation)]
        val_max_samples: Option<usize> = None => AT_LEAST_1;
        /// The column that holds the prompt.
        prompt_key: String = "prompt".into();
        /// The column that holds the ground truth, or a field within a column, as in `extra_info.answer`.
        #[applies(ppo)]
        answer_key: Option<String> = None;
        /// The column, or a field within one, that names a row's data source. The data source picks the built-in
        /// reward and names the validation metrics.
        #[applies(ppo)]
        reward_fn_key: String = "data_source".into();
        /// Treat the training rows as prompts, even if they have a `response` column.
        #[applies(objective_that_samples)]
        ignore_responses: bool = false;
        /// A system prompt for each row that has no system message of its own.
        #[used_by(EVERY_COMMAND)]
        system_prompt: Option<String> = None;
        /// A chat template to use instead of the model's default: a Jinja file, the name of one of the model's
        /// templates, or `none` for raw text.
        #[used_by(EVERY_COMMAND)]
        chat_template: Option<String> = None;
        /// Extra variables for the chat template, as in `data.template_args.enable_thinking=false`.
        #[used_by(EVERY_COMMAND)]
        #[applies(chat_template)]
        template_args: Map<String, Value> = Map::new();
        /// The current time for a chat template that prints the date, as in `2025-01-31T09:00:00`. By default it is
        /// when the run first started.
        #[used_by(EVERY_COMMAND)]
        #[applies(template_reads_clock)]
        template_time: Option<NaiveDateTime> = None;
    }
}

choices!(Truncation { Error = "error", Left = "left", Right = "right", Middle = "middle" });

fn overlong_rows_are_kept(run: &RunView) -> Applies {
    only_if(!run.settings.data.filter_overlong_prompts, "overlong prompts are dropped")
}

fn not_ppo(run: &RunView) -> Applies {
    objective_is(run, &[Objective::Sft, Objective::Reward, Objective::Dpo, Objective::Distill])
}

fn chat_template(run: &RunView) -> Applies {
    only_if(run.facts.has_chat_template, "there is no chat template")
}

fn template_reads_clock(run: &RunView) -> Applies {
    only_if(run.facts.template_reads_clock, "no chat template reads the clock")
}

impl Data {
    pub fn columns(&self, shape: RowKind) -> ColumnOptions {
        ColumnOptions {
            prompt: self.prompt_key.clone(),
            data_source: self.reward_fn_key.clone(),
            answer: self.answer_key.clone(),
            ignores_responses: self.ignore_responses,
            shape: Some(shape),
            ..ColumnOptions::default()
        }
    }

    pub fn chat_options(&self) -> ChatOptions<'_> {
        ChatOptions { template: self.chat_template.as_deref(), args: &self.template_args }
    }
}

impl Setting for NaiveDateTime {
    fn read(given: &Value) -> Result<Self> {
        let text = text(given).replace(' ', "T");
        let time = text.parse().or_else(|_| text.parse::<NaiveDate>().map(Into::into));
        time.ok().context("it must be a date, with any time but no zone, as in 2025-01-31T09:00:00")
    }

    fn write(&self) -> Value {
        format!("{self:?}").into()
    }
}
