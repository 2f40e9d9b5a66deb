//! Lists the kernel operations that a model calls, so that a run checks only those.

use std::collections::BTreeSet;

use anyhow::Result;
use rlhf_kernels::{CacheKind, Heads};

use crate::arch::builder::{Head, Training};
use crate::arch::config::ModelConfig;
use crate::layers::{CoreAttention, Layer};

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
const SELECTIVE_SCAN: Operations =
    Operations { forward: "selective_scan", backward: "selective_scan_backward", sampling: "" };
const SPARSE: Operations =
    Operations { forward: "select_blocks attend_sparse", backward: "attend_sparse_backward", sampling: "" };
const STREAMS: Operations =
    Operations { forward: "gated_mean broadcast_streams dot_streams", backward: "combine", sampling: "" };
const BLOCK_SCALE: Operations = Operations { forward: "broadcast_streams", backward: "", sampling: "" };
const NGRAMS: Operations = Operations { forward: "", backward: "", sampling: "embed_ngrams" };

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
        if decoder.streams() > 1 {
            kinds.push(STREAMS);
        }
        if decoder.blocks.iter().any(|block| block.scale.is_some()) {
            kinds.push(BLOCK_SCALE);
        }
        for layer in decoder.layers() {
            kinds.extend(layer.attention().into_iter().flat_map(attention_operations));
            kinds.extend(match layer {
                Layer::Attention(attention) if attention.indexer.is_some() => &[CONVOLUTION, SPARSE][..],
                Layer::DeltaNet(_) => &[CONVOLUTION, DELTA_RULE],
                Layer::Mamba(_) => &[CONVOLUTION, SELECTIVE_SCAN],
                Layer::Convolution(_) => &[CONVOLUTION],
                Layer::Ngrams(_) => &[CONVOLUTION, NGRAMS],
                Layer::Experts(experts) if experts.mlp.down.bias.is_some() => &[ROUTER, GROUPED, GROUPED_BIASES],
                Layer::Experts(_) => &[ROUTER, GROUPED],
                _ => &[],
            });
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

    /// Returns each operation with the attention heads to check it with, which have a sliding window if any layer has
    /// one. Attention's operations come once for each head size, since that chooses among their kernels.
    pub fn kernel_variants(&self, usage: ModelUse) -> Result<Vec<(&'static str, Heads)>> {
        let main = Heads { window: self.window(), ..self.heads };
        let others = self.caches.iter().filter_map(|cache| match cache {
            CacheKind::Pages(heads) if heads.size != main.size => Some(*heads),
            _ => None,
        });
        let Operations { forward, backward, sampling } = ATTENTION;
        let mut variants = Vec::new();
        for operation in self.operations(usage)? {
            variants.push((operation, main));
            if [forward, backward, sampling].iter().any(|names| names.split_whitespace().any(|name| name == operation))
            {
                variants.extend(others.clone().map(|heads| (operation, heads)));
            }
        }
        Ok(variants)
    }
}
