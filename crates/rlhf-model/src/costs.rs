//! The FLOPs and the communication of one rank's forward and backward passes, computed from the model's config alone.

use anyhow::Result;

use crate::arch::builder::{Head, Training};
use crate::arch::config::ModelConfig;
use crate::hardware::Hardware;
use crate::layers::{DecoderBlock, Layer, Linear};
use crate::model::ModelOptions;
use crate::params::ParamSpec;
use crate::pass::outputs::KEPT_CHUNKS;

/// The size of some of one rank's micro-batches or decode steps. Each count is a total over all of them.
#[derive(Clone, Copy, Debug, Default)]
pub struct PassSize {
    pub passes: f64,
    pub tokens: f64,
    pub outputs: f64,
    /// The number of query-key pairs in attention.
    pub pairs: f64,
}

/// A number of collectives, and the total bytes of their full tensors.
#[derive(Clone, Copy, Debug, Default)]
pub struct Collectives {
    pub count: f64,
    pub bytes: f64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct PassCost {
    pub flops: f64,
    /// The all-reduces of tensor parallelism.
    pub tensor_all_reduce: Collectives,
    /// The all-gathers of logits under tensor parallelism.
    pub logits_all_gather: Collectives,
    /// The all-to-alls of expert parallelism.
    pub expert_all_to_all: Collectives,
    /// The all-to-alls of sequence parallelism.
    pub sequence_all_to_all: Collectives,
}

/// The cost of one block for each row.
#[derive(Default)]
struct BlockCost {
    mixer_flops: f64,
    feed_forward_flops: f64,
    /// The widths of the queries and of the keys, if the block has attention.
    attention_widths: Option<[f64; 2]>,
    /// The number of rows that expert parallelism dispatches, and their width.
    dispatched_rows: f64,
    dispatched_width: f64,
    /// The numbers of tensor-parallel mixers and feed-forward layers. Each has one all-reduce in either pass.
    mixers: f64,
    feed_forward_layers: f64,
    /// Whether activation checkpointing skips the output of the last layer, and so its all-reduce.
    skips_last_output: bool,
    /// The width of the n-gram embeddings, which are all-reduced in the forward pass.
    embedding_width: f64,
}

impl BlockCost {
    fn of(block: &DecoderBlock, specs: &[ParamSpec], hidden: usize) -> Self {
        let last = block.sublayers.last();
        let skips_last_output = last.is_some_and(|last| last.layer.can_skip_output() && !last.saves_output());
        let mut cost = Self { skips_last_output, ..Self::default() };
        for sublayer in &block.sublayers {
            let flops = flops_of(sublayer.linears(), specs);
            if sublayer.layer.is_mixer() {
                cost.mixer_flops += flops;
            } else {
                cost.feed_forward_flops += flops;
            }
        }
        for layer in block.layers() {
            if layer.is_mixer() {
                cost.mixers += 1.0;
            } else if layer.is_tensor_parallel() {
                cost.feed_forward_layers += 1.0;
            }
            if let Some(attend) = layer.attention() {
                cost.attention_widths = Some([attend.heads.query_width() as f64, attend.heads.key_width() as f64]);
            }
            if let Layer::Ngrams(ngrams) = layer {
                cost.embedding_width = ngrams.width as f64;
            }
            if let Some(experts) = layer.experts() {
                let top_k = experts.router.routing.top_k as f64;
                cost.feed_forward_flops += 2.0 * top_k * experts.expert_weights(hidden) as f64;
                cost.dispatched_rows = if experts.expert_partition.is_some() { top_k } else { 0.0 };
                cost.dispatched_width = experts.row_width(hidden) as f64;
            }
        }
        cost
    }
}

/// The FLOPs of these layers for each row.
fn flops_of<'a>(linears: impl IntoIterator<Item = &'a Linear>, specs: &[ParamSpec]) -> f64 {
    linears.into_iter().map(|linear| 2.0 * specs[linear.weight.0].elements() as f64).sum()
}

/// The cost model of one rank's partition of a model.
pub struct CostModel {
    blocks: Vec<BlockCost>,
    element_bytes: f64,
    /// The bytes of one row of the residual stream.
    row_bytes: f64,
    /// The width of the per-layer embeddings, which have their own all-reduce.
    per_layer_width: f64,
    /// The bytes of one output's logits.
    logit_bytes: f64,
    /// The number of a micro-batch's outputs whose logits are saved for the backward pass.
    kept_outputs: f64,
    head_flops: f64,
    trains_weights: bool,
    recompute: bool,
    /// The bytes of the gradients that tensor-parallel ranks all-reduce because several hold the same rows.
    pub replicated_gradient_bytes: f64,
}

/// The FLOPs of a pass, as multiples of those of a forward pass.
struct PassFactors {
    gemms: f64,
    attention: f64,
}

impl PassFactors {
    const FORWARD: Self = Self { gemms: 1.0, attention: 1.0 };
}

impl Collectives {
    fn add(&mut self, count: f64, bytes: f64) {
        self.count += count;
        self.bytes += bytes;
    }
}

impl CostModel {
    pub fn on(hardware: Hardware, config: &ModelConfig, options: &ModelOptions) -> Result<Self> {
        let (decoder, specs) = config.build_decoder(options.head, &options.training)?;
        let is_copied =
            |spec: &&ParamSpec| spec.trainable && !spec.split.has_full_gradient && spec.split.parts.has_overlap();
        let copied = |spec: &ParamSpec| spec.elements() / spec.split.parts.local_length() * spec.split.parts.length;
        let element_bytes = hardware.precision.size_in_bytes() as f64;
        Ok(Self {
            blocks: decoder.blocks.iter().map(|block| BlockCost::of(block, &specs, config.hidden)).collect(),
            element_bytes,
            row_bytes: config.hidden as f64 * element_bytes,
            per_layer_width: decoder.per_layer.as_ref().map_or(0.0, |embeddings| embeddings.width as f64),
            logit_bytes: if options.head == Head::Language {
                (config.vocabulary * size_of::<f32>()) as f64
            } else {
                0.0
            },
            kept_outputs: (KEPT_CHUNKS * hardware.logit_chunk() / config.vocabulary) as f64,
            head_flops: flops_of([&decoder.head], &specs),
            trains_weights: options.training == Training::Full,
            recompute: options.recompute,
            replicated_gradient_bytes: (specs.iter().filter(is_copied).map(copied).sum::<usize>() * size_of::<f32>())
                as f64,
        })
    }

    pub fn forward(&self, rows @ PassSize { passes, tokens, outputs, .. }: PassSize) -> PassCost {
        let mut cost = PassCost { flops: outputs * self.head_flops, ..PassCost::default() };
        cost.tensor_all_reduce.add(passes, tokens * self.row_bytes);
        self.add_lookup(&mut cost, rows, self.per_layer_width);
        cost.logits_all_gather.add(passes, outputs * self.logit_bytes);
        for (block, output_rows) in self.blocks_with_output_rows(rows) {
            self.add_block(&mut cost, block, rows, output_rows, PassFactors::FORWARD);
            let all_reduces = block.mixers + block.feed_forward_layers;
            cost.tensor_all_reduce.add(all_reduces * passes, all_reduces * output_rows * self.row_bytes);
            self.add_lookup(&mut cost, rows, block.embedding_width);
        }
        cost
    }

    pub fn backward(&self, rows @ PassSize { passes, tokens, outputs, .. }: PassSize) -> PassCost {
        let gemms = if self.trains_weights { 2.0 } else { 1.0 };
        let recomputed_outputs = (outputs - passes * self.kept_outputs).max(0.0);
        let mut cost =
            PassCost { flops: (gemms * outputs + recomputed_outputs) * self.head_flops, ..PassCost::default() };
        if self.logit_bytes > 0.0 {
            cost.tensor_all_reduce.add(passes, outputs * self.row_bytes);
            cost.logits_all_gather.add(0.0, recomputed_outputs * self.logit_bytes);
        }
        for (block, output_rows) in self.blocks_with_output_rows(rows) {
            self.add_block(&mut cost, block, rows, output_rows, PassFactors { gemms, attention: 2.5 });
            let layers = block.mixers + block.feed_forward_layers;
            let reduced_rows = block.mixers * tokens + block.feed_forward_layers * output_rows;
            cost.tensor_all_reduce.add(layers * passes, reduced_rows * self.row_bytes);
            if self.recompute {
                let all_reduces = layers - f64::from(u8::from(block.skips_last_output));
                self.add_lookup(&mut cost, rows, block.embedding_width);
                self.add_block(&mut cost, block, rows, output_rows, PassFactors::FORWARD);
                cost.tensor_all_reduce.add(all_reduces * passes, all_reduces * output_rows * self.row_bytes);
            }
        }
        cost
    }

    /// The collectives of expert parallelism in a GPU's decode steps: what a rank contributes to the all-gather of rows
    /// and routes, and what it receives from the reduce-scatter of their results.
    pub fn expert_decode_collectives(&self, PassSize { passes, tokens, .. }: PassSize) -> Collectives {
        let mut messages = Collectives::default();
        for block in self.blocks.iter().filter(|block| block.dispatched_rows > 0.0) {
            let routes = block.dispatched_rows * (size_of::<u32>() + size_of::<f32>()) as f64;
            let row_and_result = block.dispatched_width * (self.element_bytes + size_of::<f32>() as f64);
            messages.add(2.0 * passes, tokens * (row_and_result + routes));
        }
        messages
    }

    /// Each block with the number of rows that it outputs. The last block finishes only the rows that predict a token.
    fn blocks_with_output_rows(&self, rows: PassSize) -> impl Iterator<Item = (&BlockCost, f64)> {
        self.blocks.iter().enumerate().map(move |(index, block)| {
            let is_last = index + 1 == self.blocks.len();
            (block, if is_last { rows.outputs } else { rows.tokens })
        })
    }

    /// Adds the all-reduce of an embedding of this width, if there is one.
    fn add_lookup(&self, cost: &mut PassCost, rows: PassSize, width: f64) {
        if width > 0.0 {
            cost.tensor_all_reduce.add(rows.passes, rows.tokens * width * self.element_bytes);
        }
    }

    fn add_block(
        &self,
        cost: &mut PassCost,
        block: &BlockCost,
        rows: PassSize,
        output_rows: f64,
        factors: PassFactors,
    ) {
        let PassFactors { gemms, attention } = factors;
        cost.flops += gemms * (rows.tokens * block.mixer_flops + output_rows * block.feed_forward_flops);
        if let Some([queries, keys]) = block.attention_widths {
            cost.flops += attention * 4.0 * rows.pairs * queries;
            cost.sequence_all_to_all.add(4.0 * rows.passes, 2.0 * rows.tokens * (queries + keys) * self.element_bytes);
        }
        if block.dispatched_rows > 0.0 {
            // The three all-to-alls carry the counts, the dispatched rows and their results.
            let row_bytes = block.dispatched_width * self.element_bytes;
            cost.expert_all_to_all.add(3.0 * rows.passes, 2.0 * output_rows * block.dispatched_rows * row_bytes);
        }
    }
}
