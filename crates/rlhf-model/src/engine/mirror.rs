//! Keeps the engines of a tensor-parallel group in step.
//!
//! The ranks of the group must run the same steps. When requests arrive at unpredictable times, only the first rank
//! accepts them. It broadcasts every command that its engine receives, and the other ranks repeat those commands.

use anyhow::Result;
use rlhf_kernels::TokenMask;
use serde::{Deserialize, Serialize};

use crate::engine::Engine;
use crate::engine::request::{DecodingParams, EngineRequest, ResponseId};
use crate::model::Model;
use crate::random::StreamKey;

#[derive(Serialize, Deserialize)]
pub(super) enum Command {
    Submit { prompt: Vec<u32>, streams: Vec<StreamKey>, decoding: DecodingParams },
    Cancel(ResponseId),
    SetMask(ResponseId, TokenMask),
    Step,
    ServeOtherRanks,
    Finish,
}

impl Engine {
    /// Makes this engine broadcast its commands. The group's first rank calls this before it submits any request.
    pub(super) fn lead(&mut self, model: &Model) {
        if model.ranks().tensor.size() > 1 {
            self.pending_commands = Some(Vec::new());
        }
    }

    /// Repeats the first rank's commands until that rank calls [`finish`](Self::finish). The caller must then call
    /// `finish` too.
    pub(super) fn follow(&mut self, model: &Model) -> Result<()> {
        loop {
            for command in model.ranks().tensor.broadcast_from_leader(|| Ok(Vec::new()))? {
                match command {
                    Command::Submit { prompt, streams, decoding } => {
                        self.submit(&EngineRequest { prompt: &prompt, streams }, decoding);
                    }
                    Command::Cancel(id) => self.cancel(id),
                    Command::SetMask(id, mask) => self.set_mask(id, mask),
                    Command::Step => {
                        self.step(model)?;
                    }
                    Command::ServeOtherRanks => {
                        self.serve_other_ranks(model)?;
                    }
                    Command::Finish => return Ok(()),
                }
            }
        }
    }

    /// Queues a command for the next broadcast, if this engine leads other ranks.
    pub(super) fn queue_command(&mut self, command: impl FnOnce() -> Command) {
        if let Some(pending) = &mut self.pending_commands {
            pending.push(command());
        }
    }

    /// Broadcasts the queued commands and then `command`, which is one that the ranks carry out collectively.
    pub(super) fn broadcast_commands(&mut self, model: &Model, command: Command) -> Result<()> {
        if let Some(pending) = &mut self.pending_commands {
            pending.push(command);
            model.ranks().tensor.broadcast_from_leader(|| Ok(std::mem::take(pending)))?;
        }
        Ok(())
    }
}
