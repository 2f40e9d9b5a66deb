//! Some chat templates print today's date. A run gives them one fixed time, so that its prompts are the same on every
//! rank and after every resume.

use std::path::PathBuf;

use anyhow::Result;
use chrono::SubsecRound;
use rlhf_data::{Tokenizer, reads_clock};
use rlhf_dist::ProcessGroup;
use rlhf_settings::{Section, Settings};
use serde_json::Value;

use crate::folder;
use crate::pretrained::locate_with_adapter;

const KEY: &str = "data.template_time";

/// Whether the actor's template or the reward model's reads the clock.
pub fn is_needed(settings: &Settings, tokenizer: &Tokenizer) -> bool {
    // A reward model that cannot be read is reported when it is loaded.
    let reward_model = settings.reward.model.path.as_deref();
    tokenizer.reads_clock() || reward_model.is_some_and(|name| model_reads_clock(name).unwrap_or(false))
}

fn model_reads_clock(name: &str) -> Result<bool> {
    let (base, adapter) = locate_with_adapter(name)?;
    if reads_clock(base.folder())? {
        return Ok(true);
    }
    adapter.map_or(Ok(false), |adapter| reads_clock(&adapter.folder))
}

/// Unless the user has set `data.template_time`, sets it to the resumed run's time, or else to now.
pub fn pin(settings: &mut Settings, tokenizer: &mut Tokenizer, world: ProcessGroup) -> Result<()> {
    let now = || chrono::Local::now().naive_local().trunc_subsecs(0);
    let time =
        world.broadcast_from_leader(|| Ok(stored_time(settings).unwrap_or_else(|| format!("{:?}", now()).into())))?;
    if settings.data.template_time.is_none() {
        settings.set(KEY, &time)?;
    }
    tokenizer.pin_template_time(settings.data.template_time.unwrap_or_else(now));
    Ok(())
}

/// Returns the time of the run that this one resumes or branches off, which is null if that run stored none. A damaged
/// file is ignored here, and reported by the resume check.
fn stored_time(settings: &Settings) -> Option<Value> {
    let time_in = |file: PathBuf| {
        let stored: Value = serde_json::from_slice(&std::fs::read(file).ok()?).ok()?;
        Some(stored["identity"]["settings"][KEY].clone())
    };
    let own = folder::named(settings).and_then(|run| time_in(run.join(folder::MANIFEST)));
    if own.as_ref().is_some_and(|time| !time.is_null()) {
        return own;
    }
    let branched =
        settings.checkpoint.resume_from.as_ref().and_then(|checkpoint| time_in(checkpoint.join("state.json")));
    branched.or(own)
}
