//! `rlhf eval`: scores a model on the validation data.

use anyhow::Result;
use rlhf_dist::World;
use rlhf_run::evaluate;
use rlhf_run::resolve::{self, EvalJob};
use rlhf_run::run::report;
use rlhf_settings::Inputs;
use rlhf_track::console;

pub fn eval(inputs: &Inputs, as_json: bool, world: World) -> Result<()> {
    let mut show = 0;
    let validation = match resolve::evaluation(inputs, world)? {
        EvalJob::ByRewards(sampling) => {
            sampling.announce();
            show = sampling.job.settings.val.show;
            evaluate::by_rewards(*sampling)?
        }
        EvalJob::ByObjective(evaluation) => evaluate::by_objective(*evaluation)?,
    };
    if as_json {
        console::result(serde_json::Value::Object(validation.metrics.to_json()));
    } else {
        report::validation(&validation, show);
    }
    Ok(())
}
