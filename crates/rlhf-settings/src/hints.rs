//! Suggests the setting that an unknown key was meant to be.

use rlhf_host::suggestion;

use crate::tree::{Section, Settings};
use crate::verl;

/// TRL's names for settings, and what to write here instead.
const TRL_NAMES: &[(&str, &str)] = &[
    ("model_name_or_path model_name model_id", "`model.path`"),
    ("dataset dataset_name train_dataset", "`data.train_files`"),
    ("eval_dataset", "`data.val_files`"),
    ("reward_funcs", "`reward.function.path`"),
    ("reward_model_name_or_path reward_model_path", "`reward.model.path`"),
    ("teacher_model_name_or_path", "`teacher.path`"),
    ("output_dir", "`--out`"),
    ("learning_rate", "`actor.lr`"),
    ("num_generations", "`rollout.n`"),
    ("num_generations_eval", "`val.n`"),
    ("generation_batch_size", "`data.batch_size`, which counts prompts and not completions"),
    (
        "per_device_train_batch_size gradient_accumulation_steps",
        "`actor.mini_batch_size`, the prompts in an optimizer step over all ranks; micro-batches are chosen to fit",
    ),
    ("num_iterations num_ppo_epochs", "`actor.epochs`"),
    ("max_steps", "`trainer.steps`"),
    ("num_train_epochs", "`trainer.epochs`"),
    ("max_completion_length max_new_tokens", "`data.max_response_length`"),
    ("max_seq_length", "`model.max_length`"),
    ("chat_template_kwargs", "`data.template_args`"),
    ("chat_template_path", "`data.chat_template`"),
    ("shuffle_dataset", "`data.shuffle`"),
    ("max_grad_norm", "`actor.clip_grad`"),
    ("adam_beta1 adam_beta2", "`actor.betas`"),
    ("adam_epsilon", "`actor.eps`"),
    ("lr_scheduler_type", "`actor.lr_schedule`"),
    ("warmup_steps", "`actor.lr_warmup_steps`"),
    ("warmup_ratio", "`actor.lr_warmup_ratio`"),
    ("beta", "`--plugin k3+ --plugin fixed_kl:kl_coef=BETA`, or in `rlhf dpo` `plugins.preference_loss.beta`"),
    ("epsilon", "`plugins.policy_loss.clip_ratio_low`"),
    ("epsilon_high", "`plugins.policy_loss.clip_ratio_high`"),
    ("loss_type", "`actor.loss_agg_mode` or a loss plugin; see `rlhf plugin list`"),
    ("scale_rewards", "`--plugin grpo:norm_adv_by_std_in_grpo=false` to turn it off"),
    ("reward_weights", "`reward.weights`"),
    ("entropy_coef", "`actor.entropy_coeff`"),
    ("use_peft peft_config lora_r", "`model.lora_rank`"),
    ("lora_target_modules target_modules", "`model.lora_targets`"),
    ("bf16 dtype torch_dtype", "`precision`"),
    ("gradient_checkpointing", "`actor.recompute`"),
    ("eval_steps", "`val.every`"),
    ("eval_on_start", "`val.before_train`"),
    ("save_steps", "`checkpoint.every`"),
    ("save_total_limit", "`checkpoint.keep`"),
    ("resume_from_checkpoint", "`checkpoint.resume_from`"),
    ("report_to", "`trainer.logger`"),
    ("run_name", "`trainer.experiment`"),
    ("vllm_gpu_memory_utilization", "`rollout.gpu_memory_utilization`"),
];

/// Sections that users set as if they were settings, and the setting that they mean. Most sections have a `path`.
const MAIN_SETTINGS: [(&str, &str); 4] = [
    ("data", "data.train_files"),
    ("actor", "model.path"),
    ("reward", "reward.function.path"),
    ("val", "data.val_files"),
];

/// Returns what to write here for one of TRL's names, as Markdown.
pub fn trl_equivalent(name: &str) -> Option<&'static str> {
    let name = name.to_lowercase().replace('-', "_");
    let row = TRL_NAMES.iter().find(|(names, _)| names.split(' ').any(|known| known == name));
    row.map(|(_, ours)| *ours)
}

/// Returns the error message for a key that is not a setting.
pub fn unknown_key(key: &str) -> String {
    let last_part = key.rsplit('.').next().unwrap_or(key);
    let problem = match trl_equivalent(key) {
        Some(ours) => format!("`{key}` is TRL's name, and not a setting here; use {ours}"),
        None => {
            format!("`{key}` is not a setting, or is one of verl's that rlhf does not support{}", hint(key, last_part))
        }
    };
    format!("{problem}\n`rlhf settings WORD` searches the settings.")
}

/// Returns "; did you mean ...?", or nothing.
fn hint(key: &str, last_part: &str) -> String {
    let ours = Settings::default().entries().into_iter().map(|entry| entry.key);
    let known: Vec<String> = ours.chain(verl::aliases().map(|(theirs, _)| theirs)).collect();
    let did_you_mean = |setting: &str| format!("; did you mean `{setting}`?");

    if let Some((_, setting)) = MAIN_SETTINGS.iter().find(|(section, _)| *section == key) {
        return did_you_mean(setting);
    }
    let path = format!("{key}.path");
    if known.contains(&path) {
        return did_you_mean(&path);
    }
    let misspelt = suggestion(key, known.iter().map(String::as_str));
    if !misspelt.is_empty() {
        return misspelt;
    }
    if let Some(equivalent) = trl_equivalent(last_part) {
        // The table names the actor's settings, and the critic has the same ones.
        let section = if key.starts_with("critic.") { "`critic." } else { "`actor." };
        return format!("; did you mean {}?", equivalent.replace("`actor.", section));
    }
    let in_other_section = known.iter().find(|known| known.rsplit('.').next() == Some(last_part));
    in_other_section.map(|setting| did_you_mean(setting)).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::is_within;

    #[test]
    fn every_setting_that_a_hint_names_exists() {
        let entries = Settings::default().entries();
        let quoted = TRL_NAMES.iter().flat_map(|(_, ours)| ours.split('`').skip(1).step_by(2));
        let keys = quoted.filter(|text| !text.starts_with("--") && !text.starts_with("rlhf "));
        for key in keys.chain(MAIN_SETTINGS.map(|(_, setting)| setting)) {
            assert!(entries.iter().any(|entry| is_within(key, &entry.key)), "{key}");
        }
    }

    #[test]
    fn an_unknown_key_gets_the_setting_that_was_meant() {
        for (key, meant) in [
            ("learning_rate", "`actor.lr`"),
            ("critic.learning_rate", "`critic.lr`"),
            ("num_generations", "`rollout.n`"),
            ("model", "`model.path`"),
            ("reward.model", "`reward.model.path`"),
            ("data", "`data.train_files`"),
            ("lr", "`actor.lr`"),
            ("rollout.temprature", "`rollout.temperature`"),
        ] {
            assert!(unknown_key(key).contains(meant), "{}", unknown_key(key));
        }
    }
}
