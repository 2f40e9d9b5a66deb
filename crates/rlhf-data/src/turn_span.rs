//! The policy's turns within a sequence of a multi-turn episode.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// One reply that is trained on. Trajectories and checkpoints store this, so its field names must not change.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TurnSpan {
    /// The index of the reply's first token among the tokens after the prompt.
    pub start: usize,
    /// The index after its last token.
    pub end: usize,
    /// The role that the policy played, if the agent scores roles.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub role: Option<String>,
    /// The turn's own score, which is the reward of its last token.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub score: Option<f32>,
    /// The grammar that constrained the reply.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub grammar: Option<String>,
}

impl TurnSpan {
    pub fn tokens(&self) -> Range<usize> {
        self.start..self.end
    }
}
