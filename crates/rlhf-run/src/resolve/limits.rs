//! Limits on how much is sampled, which are checked before any sampling starts. `docs/training.md` states them.

use anyhow::{Result, ensure};
use rlhf_rollout::Dataset;
use rlhf_settings::Settings;
use rlhf_track::console;

/// The most responses in memory together: those of a step, or of one chunk of a validation or a rollout.
const MAX_RESPONSES: usize = 1 << 20;
/// The most responses to one validation prompt, since best-of-n metrics bootstrap them a thousand times.
const MAX_VALIDATION_N: usize = 1 << 14;

pub fn check_training(settings: &Settings, train: &Dataset, val: Option<&Dataset>) -> Result<()> {
    if train.is_offline {
        check_response_count("a step", settings.data.batch_size, 1, "data.batch_size")?;
    } else {
        check_step(settings.data.batch_size, settings.rollout.n)?;
        check_room_for_responses(train, settings)?;
    }
    match val {
        Some(val) if !val.is_offline => check_validation(val, settings),
        _ => Ok(()),
    }
}

pub fn check_step(prompts: usize, n: usize) -> Result<()> {
    check_response_count("a step", prompts, n, "rollout.n or data.batch_size")
}

pub fn check_rollout(data: &Dataset, settings: &Settings) -> Result<()> {
    check_response_count("a rollout", data.chunk_size(), settings.rollout.n, "rollout.n")?;
    check_room_for_responses(data, settings)
}

pub fn check_validation(data: &Dataset, settings: &Settings) -> Result<()> {
    let n = settings.val.n;
    ensure!(
        n <= MAX_VALIDATION_N,
        "val.n={n} is more than the limit of {MAX_VALIDATION_N} responses to a prompt; lower it"
    );
    if n > 1 && settings.val.temperature == 0.0 {
        console::warn(format!(
            "val.n={n} at val.temperature=0 gives {n} copies of the likeliest response; raise the temperature, or \
             leave val.n out"
        ));
    }
    check_response_count("a validation", data.chunk_size(), n, "val.n")?;
    check_room_for_responses(data, settings)
}

fn check_response_count(phase: &str, prompts: usize, n: usize, settings_to_lower: &str) -> Result<()> {
    let responses = prompts * n;
    ensure!(
        responses <= MAX_RESPONSES,
        "{phase} would hold {prompts} × {n} = {responses} responses in memory at once, more than the limit of \
         {MAX_RESPONSES}; lower {settings_to_lower}"
    );
    Ok(())
}

/// Refuses a prompt that leaves no room for a response within `model.max_length`.
fn check_room_for_responses(data: &Dataset, settings: &Settings) -> Result<()> {
    let Some(max_length) = settings.model.max_length else { return Ok(()) };
    if max_length > settings.data.max_prompt_length {
        return Ok(());
    }
    for chunk in data.chunks() {
        for example in chunk? {
            let length = example.prompt.len();
            ensure!(
                length < max_length,
                "{}: its prompt of {length} tokens leaves no room for a response within model.max_length={max_length} \
                 (max_model_len); raise that, or lower data.max_prompt_length",
                example.row.origin
            );
        }
    }
    Ok(())
}
