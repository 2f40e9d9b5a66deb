//! What checking a dataset's rows found, and the warnings about it.

use std::collections::BTreeMap;

use rlhf_data::RowKind;
use rlhf_settings::Data;
use rlhf_track::console;

use crate::prepare::{DropReason, Preprocessor};

#[derive(Default)]
pub struct DatasetStats {
    /// The rows that are used, as indices into the store.
    pub kept: Vec<u32>,
    /// For each kept row of offline data, a hash of its `uid`, or of its prompt if it has none.
    pub group_keys: Vec<u64>,
    pub longest_prompt: usize,
    pub longest_sequence: usize,
    /// The tokens of all kept prompts and responses.
    pub total_tokens: usize,
    pub rows_with_log_probs: usize,
    pub rows_with_rewards: usize,
    pub rows_with_margins: usize,
    /// The demonstrations and pairs that are plain text and not chats.
    pub plain_text_rows: usize,
    /// How many rows each warning applies to.
    warnings: BTreeMap<RowWarning, usize>,
}

/// Something about a row that the user should know. Warnings are printed in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum RowWarning {
    Dropped(DropReason),
    TruncatedPrompt,
    TruncatedResponse,
    LacksSpecialTokens,
    LacksSystemPrompt,
    DroppedReasoning,
    EndsWithAssistant,
}

impl DatasetStats {
    pub fn count(&mut self, warning: RowWarning) {
        *self.warnings.entry(warning).or_default() += 1;
    }

    pub fn count_if(&mut self, applies: bool, warning: RowWarning) {
        if applies {
            self.count(warning);
        }
    }

    pub fn add_lengths(&mut self, prompt_length: usize, response_length: usize) {
        self.longest_prompt = self.longest_prompt.max(prompt_length);
        self.longest_sequence = self.longest_sequence.max(prompt_length + response_length);
        self.total_tokens += prompt_length + response_length;
    }

    /// Adds the statistics of the rows that follow these.
    pub fn append(&mut self, later: Self) {
        self.kept.extend(later.kept);
        self.group_keys.extend(later.group_keys);
        self.longest_prompt = self.longest_prompt.max(later.longest_prompt);
        self.longest_sequence = self.longest_sequence.max(later.longest_sequence);
        self.total_tokens += later.total_tokens;
        self.rows_with_log_probs += later.rows_with_log_probs;
        self.rows_with_rewards += later.rows_with_rewards;
        self.rows_with_margins += later.rows_with_margins;
        self.plain_text_rows += later.plain_text_rows;
        for (warning, rows) in later.warnings {
            *self.warnings.entry(warning).or_default() += rows;
        }
    }

    /// `name` is the dataset's name in messages, and `row_count` is the number of rows that were checked.
    pub fn print_warnings(&self, name: &str, row_count: usize, preprocessor: &Preprocessor, is_offline: bool) {
        for (warning, affected) in &self.warnings {
            let description = warning.description(&preprocessor.data, is_offline);
            console::warn(format!("{name}: {affected} of {row_count} rows {description}"));
        }
        let row_kind = preprocessor.objective.shape();
        if row_kind == RowKind::Demonstrations && self.rows_with_rewards > 0 && preprocessor.data.min_reward.is_none() {
            console::warn(format!(
                "{name} has rewards, and all its rows are imitated; set data.min_reward to train only on the good ones"
            ));
        }
        if row_kind == RowKind::Prompts && is_offline && self.rows_with_rewards == 0 {
            console::note(format!(
                "{name} has responses, which are trained on, and none is sampled; data.ignore_responses=true takes its \
                 rows as prompts"
            ));
        }
    }
}

impl RowWarning {
    /// Completes the sentence "3 of 100 rows…".
    fn description(self, data: &Data, is_offline: bool) -> String {
        let Data { max_prompt_length, max_response_length, .. } = data;
        let description = match self {
            Self::Dropped(DropReason::Overlong) if is_offline => &format!(
                "were dropped as too long (data.max_prompt_length={max_prompt_length}, \
                 data.max_response_length={max_response_length}, or the model's context)"
            ),
            Self::Dropped(DropReason::Overlong) => {
                &format!("were dropped for overlong prompts (data.max_prompt_length={max_prompt_length})")
            }
            Self::Dropped(DropReason::NothingToTrain) => "were dropped, since they have nothing to train on",
            Self::Dropped(DropReason::EqualSides) => "were dropped, since `chosen` and `rejected` are the same",
            Self::Dropped(DropReason::LowReward) => "were left out, since their reward is below data.min_reward",
            Self::Dropped(DropReason::Undesirable) => "were left out, since their `label` is false",
            Self::TruncatedPrompt => &format!("had their prompts cut (data.max_prompt_length={max_prompt_length})"),
            Self::TruncatedResponse => {
                &format!("had their responses cut (data.max_response_length={max_response_length})")
            }
            Self::LacksSpecialTokens => {
                "have a dumped prompt that this model's template does not give, so it is used without special tokens"
            }
            Self::LacksSystemPrompt => {
                "do not get data.system_prompt, since they have a system message or their prompt is already templated"
            }
            Self::DroppedReasoning => "have reasoning in earlier turns, which the chat template leaves out",
            Self::EndsWithAssistant => {
                "end with the assistant's message, after which the model begins another; to have it continue that \
                 one, set data.template_args.continue_final_message=true"
            }
        };
        description.to_owned()
    }
}
