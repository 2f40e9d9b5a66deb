//! Ranks that split each matrix must make the same steps. Where requests arrive by the clock, only the first of them
//! takes any, and the others repeat what its engine is told.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::engine::Engine;
use crate::engine::request::{Decoding, Occupancy, Request, ResponseId};
use crate::model::Model;
use crate::random::StreamKey;

#[derive(Serialize, Deserialize)]
pub(super) enum Command {
    Submit(Vec<u32>, Vec<StreamKey>, Decoding),
    Cancel(ResponseId),
    Step,
    StandBy,
    Finish,
}

impl Engine {
    /// On the first of those ranks, before any request.
    pub fn lead(&mut self, model: &Model) {
        self.untold = (model.ranks().tensor.size() > 1).then(Vec::new);
    }

    /// On the others, until that one has finished.
    pub fn follow(mut self, model: &Model) -> Result<Occupancy> {
        loop {
            for command in model.ranks().tensor.lead(|| Ok(Vec::new()))? {
                match command {
                    Command::Submit(prompt, streams, how) => {
                        _ = self.submit(&Request { prompt: &prompt, streams }, how)
                    }
                    Command::Cancel(id) => self.cancel(id),
                    Command::Step => _ = self.step(model)?,
                    Command::StandBy => _ = self.stand_by(model)?,
                    Command::Finish => return self.finish(model),
                }
            }
        }
    }

    pub(super) fn note(&mut self, command: impl FnOnce() -> Command) {
        if let Some(untold) = &mut self.untold {
            untold.push(command());
        }
    }

    /// Before what the ranks do together.
    pub(super) fn tell(&mut self, model: &Model, command: Command) -> Result<()> {
        self.note(|| command);
        let Some(untold) = &mut self.untold else { return Ok(()) };
        model.ranks().tensor.lead(|| Ok(std::mem::take(untold))).map(drop)
    }
}
