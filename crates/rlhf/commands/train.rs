//! `rlhf train`, and the commands of the other objectives.

use anyhow::Result;
use rlhf_dist::World;
use rlhf_run::run::{self, report};
use rlhf_run::{estimate, evaluate, resolve};
use rlhf_settings::Inputs;
use rlhf_track::console;

pub fn train(inputs: &Inputs, world: World) -> Result<()> {
    let mut training = resolve::training(inputs, world)?;
    training.job.require_adapter()?;
    if !training.spec.settings.val.only {
        return run::train(training);
    }
    training.announce()?;
    let show = training.spec.settings.val.show;
    report::validation(&evaluate::latest_checkpoint(training)?, show);
    Ok(())
}

/// Checks everything but the weights, and prints the resolved settings.
pub fn dry_run(inputs: &Inputs, world: World) -> Result<()> {
    let mut training = resolve::training(inputs, world)?;
    training.announce()?;
    console::result(training.spec.settings.to_yaml()?.trim_end());
    // These only warn, since the real run may be on a larger machine, or come after the run that writes the adapter.
    for check in [estimate::check_fits_here(&training.spec, world), training.job.require_adapter()] {
        check.unwrap_or_else(console::warn);
    }
    Ok(())
}
