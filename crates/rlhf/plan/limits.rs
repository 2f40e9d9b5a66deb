//! Bounds on what is sampled, checked before any of it is. `docs/training.md` states them.

use anyhow::{Result, ensure};
use rlhf_rollout::Dataset;
use rlhf_settings::Settings;
use rlhf_track::console;

/// That are held at once: a step's, or those to one chunk of a validation or a rollout.
const RESPONSES: usize = 1 << 20;
/// To one prompt in validation, which draws a thousand resamples of them.
const RESAMPLED: usize = 1 << 14;

/// `keys` are the settings to lower.
pub fn check_responses(what: &str, prompts: usize, n: usize, keys: &str) -> Result<()> {
    ensure!(
        prompts * n <= RESPONSES,
        "{what} would hold {prompts} × {n} = {} responses in memory at once, more than the limit of {RESPONSES}; lower \
         {keys}",
        prompts * n
    );
    Ok(())
}

pub fn check_validation(data: &Dataset, settings: &Settings) -> Result<()> {
    let n = settings.val.n;
    ensure!(n <= RESAMPLED, "val.n={n} is more than the limit of {RESAMPLED} responses to a prompt; lower it");
    if n > 1 && settings.val.temperature == 0.0 {
        console::warn(format!(
            "val.n={n} at val.temperature=0 gives {n} copies of the likeliest response; raise the temperature, or \
             leave val.n out"
        ));
    }
    check_responses("a validation", data.chunk_size(), n, "val.n").and_then(|()| check_room(data, settings))
}

/// Refuses a prompt that leaves no room for a response within `model.max_length`.
pub fn check_room(data: &Dataset, settings: &Settings) -> Result<()> {
    let Some(most) = settings.model.max_length.filter(|&most| most <= settings.data.max_prompt_length) else {
        return Ok(());
    };
    for chunk in data.chunks() {
        for example in chunk? {
            let origin = &example.row.origin;
            let length = example.prompt.len();
            ensure!(
                length < most,
                "{origin}: its prompt of {length} tokens leaves no room for a response within model.max_length={most} \
                 (max_model_len); raise that, or lower data.max_prompt_length"
            );
        }
    }
    Ok(())
}
