//! A piecewise-constant KL coefficient, for three stages of training. verl has no counterpart.
//!
//! The defaults hold the policy close to the reference while the critic is still inaccurate, relax the penalty in the
//! middle, and raise it a little at the end.

use rlhf_core::{KlControl, Param, Params, Plugin, Progress, Result};

pub struct ScheduledKl {
    /// The coefficients of the start, middle and end stages.
    coefficients: [f64; 3],
    start_share: f64,
    end_share: f64,
}

impl Plugin for ScheduledKl {
    const NAME: &str = "scheduled_kl";
    const ABOUT: &str = "A KL coefficient for the start, the middle and the end of training";
    const PARAMS: &[Param] = &[
        Param::new("start", "0.08", "the coefficient at the start"),
        Param::new("middle", "0.05", "the coefficient in the middle"),
        Param::new("end", "0.06", "the coefficient at the end"),
        Param::new("start_share", "0.2", "the fraction of the steps in the start stage"),
        Param::new("end_share", "0.2", "the fraction of the steps in the end stage"),
    ];

    fn new(params: &Params) -> Result<Self> {
        let coefficient = |name| params.number(name, "0 or more", |value| value >= 0.0);
        let start_share = params.number("start_share", "from 0 to 1", |value| (0.0..=1.0).contains(&value))?;
        let end_share = params.number("end_share", "from 0 to what `start_share` leaves", |value| {
            value >= 0.0 && value + start_share <= 1.0
        })?;
        Ok(Self {
            coefficients: [coefficient("start")?, coefficient("middle")?, coefficient("end")?],
            start_share,
            end_share,
        })
    }
}

impl KlControl for ScheduledKl {
    fn coefficient(&mut self, progress: &Progress) -> Result<f64> {
        // A step belongs to the stage that contains its midpoint.
        let fraction_done = (progress.step as f64 - 0.5) / progress.total_steps as f64;
        let is_past_start = fraction_done >= self.start_share;
        let is_past_middle = fraction_done > 1.0 - self.end_share;
        let stage = usize::from(is_past_start) + usize::from(is_past_middle);
        Ok(self.coefficients[stage])
    }
}
