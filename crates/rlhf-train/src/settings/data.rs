//! The settings of the data and its prompts.

use serde_json::{Map, Value};

use super::value::{self, Entry, Section, at_least_1, choices, section};

section! {
    Data {
        /// Prompts, or stored trajectories, to train on: files, folders, globs or hub data sets.
        train_files: Vec<String> = Vec::new();
        /// Prompts to validate on.
        val_files: Vec<String> = Vec::new();
        /// Prompts in a step; offline, stored rows. An epoch's remainder is dropped.
        batch_size: usize = 1024 => at_least_1;
        /// In tokens, after the chat template.
        max_prompt_length: usize = 512 => at_least_1;
        /// In tokens, end token included. A longer stored response is cut, with a count.
        max_response_length: usize = 512 => at_least_1;
        /// Drop overlong prompts, with a count.
        filter_overlong_prompts: bool = false;
        /// What to do with an overlong prompt that is not dropped: `error`, or cut it at the `left`, `right` or
        /// `middle`.
        truncation: Truncation = Truncation::Error;
        /// Take the rows in a new order each epoch.
        shuffle: bool = true;
        /// Use only this many training rows: random ones with `data.shuffle`, else the first.
        train_max_samples: Option<usize> = None => at_least_1;
        /// The same for validation rows.
        val_max_samples: Option<usize> = None => at_least_1;
        /// The column that holds the prompt.
        prompt_key: String = "prompt".into();
        /// The column that picks the reward and names the validation metrics.
        reward_fn_key: String = "data_source".into();
        /// Further variables for the chat template, as in `data.template_args.enable_thinking=false`.
        template_args: Map<String, Value> = Map::new();
    }
}

choices!(Truncation { Error = "error", Left = "left", Right = "right", Middle = "middle" });
