//! The conditions under which settings apply, for those that several sections share.

use super::Objective;
use super::declare::{Applies, Command, RunView, only_if};

const STORED_RESPONSES: &str = "the responses are stored, not sampled";

/// Only training has an objective. The other commands sample in the same way from a model of any objective.
pub fn objective_is(run: &RunView, objectives: &[Objective]) -> Applies {
    let objective = run.settings.objective;
    let applies = run.facts.command != Command::Train || objectives.contains(&objective);
    only_if(applies, &format!("`rlhf {}` has no use for them", objective.command()))
}

pub fn ppo(run: &RunView) -> Applies {
    objective_is(run, &[Objective::Ppo])
}

pub fn objective_that_samples(run: &RunView) -> Applies {
    objective_is(run, &[Objective::Ppo, Objective::Distill])
}

/// The training batches are sampled.
pub fn online(run: &RunView) -> Applies {
    only_if(!run.facts.is_offline, STORED_RESPONSES)
}

/// Something is sampled, if only in validation.
pub fn sampling(run: &RunView) -> Applies {
    only_if(run.facts.samples, STORED_RESPONSES)
}

pub fn validation(run: &RunView) -> Applies {
    only_if(run.facts.validates, "nothing is validated (see data.val_files and val.every)")
}

pub fn rewards(run: &RunView) -> Applies {
    only_if(run.facts.computes_rewards, "every row has a stored reward")
}

pub fn teacher(run: &RunView) -> Applies {
    only_if(run.facts.has_teacher, "there is no teacher")
}

/// A server's clients bring their own tools.
pub fn multi_turn(run: &RunView) -> Applies {
    let is_server = matches!(run.facts.command, Command::Serve | Command::Chat);
    only_if(run.settings.has_task() || is_server, "there are no tools and no agent")?;
    sampling(run)
}

pub fn gpu(run: &RunView) -> Applies {
    only_if(run.facts.is_on_gpu, "this runs on the CPU")
}

pub fn several_ranks(run: &RunView) -> Applies {
    only_if(run.facts.world_size > 1, "this is one process (see --ranks)")
}
