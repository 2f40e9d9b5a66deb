//! Lists the kernel operations that a model calls, so that a run checks only those.

use std::collections::BTreeSet;

use anyhow::Result;
use rlhf_kernels::Heads;

use crate::arch::builder::{Head, Training};
use crate::arch::config::ModelConfig;
use crate::layers::{CoreAttention, Mixer};

/// What a run does with a model, besides forward passes.
#[derive(Clone, Copy, Default)]
pub struct ModelUse {
    pub trains: bool,
    pub samples: bool,
    pub is_quantized: bool,
}

/// The operations of one kind of layer. Each field has names that are separated by spaces.
#[derive(Clone, Copy)]
struct Operations {
    forward: &'static str,
    backward: &'static str,
    sampling: &'static str,
}

const ALWAYS: Operations = Operations {
    forward: "matmul matmul_add copy add gather scatter norm activate token_stats",
    backward: "add_rows scatter_add norm_backward activate_backward token_stats_backward sum_squares adamw",
    sampling: "embed concatenate sample top_tokens recording",
};
const ATTENTION: Operations =
    Operations { forward: "attend", backward: "attend_backward", sampling: "cache_qkv attend_paged" };
const ROTARY: Operations = Operations { forward: "rotation rotate", backward: "", sampling: "" };
const SINKS: Operations = Operations { forward: "sink", backward: "sink_backward", sampling: "" };
const GROUPED: Operations = Operations { forward: "matmul_groups", backward: "matmul_groups_backward", sampling: "" };
const GROUPED_BIASES: Operations = Operations { forward: "add_groups", backward: "add_groups_backward", sampling: "" };
const QUANTIZED: Operations = Operations { forward: "matmul_quantized", backward: "", sampling: "" };
const ROUTER: Operations =
    Operations { forward: "route combine", backward: "route_backward combine_backward", sampling: "dispatch" };
const CONVOLUTION: Operations = Operations { forward: "convolve", backward: "convolve_backward", sampling: "" };
const DELTA_RULE: Operations = Operations { forward: "delta_rule", backward: "delta_rule_backward", sampling: "" };

fn attention_operations(attend: &CoreAttention) -> Vec<Operations> {
    let mut kinds = vec![ATTENTION];
    if attend.rope.is_some() {
        kinds.push(ROTARY);
    }
    if attend.sinks.is_some() {
        kinds.push(SINKS);
    }
    if attend.is_latent {
        kinds.push(GROUPED);
    }
    kinds
}

impl ModelConfig {
    /// Returns the operations that the model calls, under the names of [`rlhf_kernels::check::operations`].
    pub fn operations(&self, usage: ModelUse) -> Result<BTreeSet<&'static str>> {
        let (decoder, _) = self.build_decoder(Head::Value, &Training::Frozen)?;
        let mut kinds = vec![ALWAYS];
        if usage.is_quantized {
            kinds.push(QUANTIZED);
        }
        for block in &decoder.blocks {
            kinds.extend(match &block.mixer.layer {
                Mixer::Attention(attention) => attention_operations(&attention.attend),
                Mixer::Latent(latent) => attention_operations(&latent.attend),
                Mixer::DeltaNet(_) => vec![CONVOLUTION, DELTA_RULE],
                Mixer::Convolution(_) => vec![CONVOLUTION],
            });
            if let Some(experts) = block.feed_forward.layer.experts() {
                kinds.extend([ROUTER, GROUPED]);
                if experts.down.bias.is_some() {
                    kinds.push(GROUPED_BIASES);
                }
            }
        }
        let mut names = BTreeSet::new();
        for kind in kinds {
            names.extend(kind.forward.split_whitespace());
            if usage.trains {
                names.extend(kind.backward.split_whitespace());
            }
            if usage.samples {
                names.extend(kind.sampling.split_whitespace());
            }
        }
        Ok(names)
    }

    /// Returns the model's heads, with a sliding window if any layer has one. They decide which attention kernels run.
    pub fn attention_heads(&self) -> Heads {
        Heads { window: self.window(), ..self.heads }
    }
}
