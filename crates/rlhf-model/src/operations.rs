//! Which of the kernels' operations a model calls, so that a run checks only those.

use std::collections::BTreeSet;

use anyhow::Result;
use rlhf_kernels::Heads;

use crate::arch::builder::{Head, Training};
use crate::arch::config::Config;
use crate::layers::{Attend, Mixer};

/// What a run does with a model, besides forward passes.
#[derive(Clone, Copy, Default)]
pub struct ModelUse {
    pub trains: bool,
    pub samples: bool,
}

/// A kind of layer's operations: in any pass, in a backward pass, and in sampling.
type Operations = [&'static str; 3];

const ALWAYS: Operations = [
    "matmul matmul_add copy add gather scatter norm activate token_stats",
    "add_rows scatter_add norm_backward activate_backward token_stats_backward sum_squares adamw",
    "embed concatenate sample top_tokens recording",
];
const ATTENTION: Operations = ["attend", "attend_backward", "cache_qkv attend_paged"];
const ROTARY: Operations = ["rotation rotate", "", ""];
const SINKS: Operations = ["sink", "sink_backward", ""];
const GROUPED: Operations = ["matmul_groups", "matmul_groups_backward", ""];
const GROUPED_BIASES: Operations = ["add_groups", "add_groups_backward", ""];
const ROUTER: Operations = ["route combine", "route_backward combine_backward", "dispatch"];
const CONVOLUTION: Operations = ["convolve", "convolve_backward", ""];
const DELTA_RULE: Operations = ["delta_rule", "delta_rule_backward", ""];

fn of_attention(attend: &Attend) -> Vec<Operations> {
    let optional = [attend.rope.map(|_| ROTARY), attend.sinks.map(|_| SINKS), attend.is_latent.then_some(GROUPED)];
    optional.into_iter().flatten().chain([ATTENTION]).collect()
}

impl Config {
    /// As [`rlhf_kernels::check::operations`] names them.
    pub fn operations(&self, usage: ModelUse) -> Result<BTreeSet<&'static str>> {
        let (decoder, _) = self.plan(Head::Value, &Training::Frozen)?;
        let mut kinds = vec![ALWAYS];
        for block in &decoder.blocks {
            kinds.extend(match &block.mixer.layer {
                Mixer::Attention(attention) => of_attention(&attention.attend),
                Mixer::Latent(latent) => of_attention(&latent.attend),
                Mixer::DeltaNet(_) => vec![CONVOLUTION, DELTA_RULE],
                Mixer::Convolution(_) => vec![CONVOLUTION],
            });
            if let Some(experts) = block.feed_forward.layer.experts() {
                kinds.extend([ROUTER, GROUPED]);
                kinds.extend(experts.down.bias.map(|_| GROUPED_BIASES));
            }
        }
        let is_wanted = [true, usage.trains, usage.samples];
        let wanted = kinds.into_iter().flat_map(|kind| kind.into_iter().zip(is_wanted)).filter(|(_, wanted)| *wanted);
        Ok(wanted.flat_map(|(names, _)| names.split_whitespace()).collect())
    }

    /// Its heads, with a window if any layer has one. They decide which of attention's kernels run.
    pub fn attention_heads(&self) -> Heads {
        Heads { window: self.window(), ..self.heads }
    }
}
