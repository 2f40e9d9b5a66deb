//! What a rank computes and sends in a model's passes, from its config alone.

use anyhow::Result;
use rlhf_kernels::Cache;

use crate::arch::builder::{Head, Training};
use crate::arch::config::Config;
use crate::hardware::Hardware;
use crate::layers::{Block, Linear};
use crate::model::Options;
use crate::params::Spec;
use crate::pass::outputs::KEPT_CHUNKS;

/// Some passes of one rank. Each count is over all of them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rows {
    pub passes: f64,
    pub tokens: f64,
    pub outputs: f64,
    /// Of a query and a key that it sees.
    pub pairs: f64,
}

/// Some collectives: how many, and the bytes of their whole tensors.
#[derive(Clone, Copy, Debug, Default)]
pub struct Messages {
    pub count: f64,
    pub bytes: f64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    pub flops: f64,
    /// Among the ranks that split each matrix: what is added up, and the logits.
    pub summed: Messages,
    pub gathered: Messages,
    /// All-to-alls, with the ranks that spread experts and with those that divide the tokens.
    pub routed: Messages,
    pub traded: Messages,
}

/// Of one block, for each row.
struct BlockCost {
    mixer: f64,
    feed_forward: f64,
    /// Of attention's queries, and of its keys.
    heads: Option<[f64; 2]>,
    /// The rows that go to experts that are spread.
    routed: f64,
    recomputes_output: bool,
}

pub struct Costs {
    blocks: Vec<BlockCost>,
    /// The bytes of an element, of a row of the residual stream, and of an output's logits.
    width: f64,
    row: f64,
    logits: f64,
    /// The outputs of a pass whose logits are kept.
    kept_outputs: f64,
    head: f64,
    learns_matrices: bool,
    recompute: bool,
    /// The bytes of gradients that ranks add up because each holds a copy.
    pub copies: f64,
}

impl Messages {
    fn add(&mut self, count: f64, bytes: f64) {
        (self.count, self.bytes) = (self.count + count, self.bytes + bytes);
    }
}

impl Costs {
    pub fn on(hardware: Hardware, config: &Config, options: &Options) -> Result<Self> {
        let (decoder, specs) = config.plan(options.head, &options.training)?;
        let weights = |linears: Vec<&Linear>| linears.iter().map(|it| specs[it.weight.0].elements()).sum::<usize>();
        let of_block = |block: &Block| {
            let mixer = &block.mixer.layer;
            let feed_forward = &block.feed_forward.layer;
            let experts = feed_forward.experts();
            let attends = !matches!(mixer.cache(), Cache::State(_));
            let chosen = experts.map_or(0, |it| it.router.routing.chosen);
            let of_experts = chosen * 3 * experts.map_or(0, |it| it.width) * config.hidden;
            BlockCost {
                mixer: 2.0 * weights(mixer.linears()) as f64,
                feed_forward: 2.0 * (weights(feed_forward.linears()) + of_experts) as f64,
                heads: attends.then(|| [config.heads.query_width() as f64, config.heads.key_width() as f64]),
                routed: if experts.is_some_and(|it| it.spread.is_some()) { chosen as f64 } else { 0.0 },
                recomputes_output: block.feed_forward.has_norm_after(),
            }
        };
        let is_copied = |spec: &&Spec| spec.trainable && !spec.split.is_repeated && spec.split.parts.overlap();
        let copied = |spec: &Spec| spec.elements() / spec.split.parts.own_length() * spec.split.parts.length;
        let width = hardware.precision.size_in_bytes() as f64;
        Ok(Self {
            blocks: decoder.blocks.iter().map(of_block).collect(),
            width,
            row: config.hidden as f64 * width,
            logits: if options.head == Head::Language { (config.vocabulary * size_of::<f32>()) as f64 } else { 0.0 },
            kept_outputs: (KEPT_CHUNKS * hardware.logit_chunk() / config.vocabulary) as f64,
            head: 2.0 * weights(vec![&decoder.head]) as f64,
            learns_matrices: options.training == Training::Full,
            recompute: options.recompute,
            copies: (specs.iter().filter(is_copied).map(copied).sum::<usize>() * size_of::<f32>()) as f64,
        })
    }

    pub fn forward(&self, rows @ Rows { passes, tokens, outputs, .. }: Rows) -> Cost {
        let mut cost = Cost { flops: outputs * self.head, ..Cost::default() };
        cost.summed.add(passes, tokens * self.row);
        cost.gathered.add(passes, outputs * self.logits);
        for (block, wanted) in self.with_wanted(rows) {
            self.add_block(&mut cost, block, rows, wanted, [1.0, 1.0]);
            cost.summed.add(2.0 * passes, 2.0 * wanted * self.row);
        }
        cost
    }

    pub fn backward(&self, rows @ Rows { passes, tokens, outputs, .. }: Rows) -> Cost {
        let products = if self.learns_matrices { 2.0 } else { 1.0 };
        let again = outputs - passes * self.kept_outputs;
        let mut cost = Cost { flops: (products * outputs + again.max(0.0)) * self.head, ..Cost::default() };
        if self.logits > 0.0 {
            cost.summed.add(passes, outputs * self.row);
            cost.gathered.add(0.0, again.max(0.0) * self.logits);
        }
        for (block, wanted) in self.with_wanted(rows) {
            self.add_block(&mut cost, block, rows, wanted, [products, 2.5]);
            cost.summed.add(2.0 * passes, (tokens + wanted) * self.row);
            if self.recompute {
                let sums = if block.recomputes_output { 2.0 } else { 1.0 };
                self.add_block(&mut cost, block, rows, wanted, [1.0, 1.0]);
                cost.summed.add(sums * passes, sums * wanted * self.row);
            }
        }
        cost
    }

    /// What a rank gives to the all-gather of rows and routes for experts that are spread, and gets from the
    /// reduce-scatter of their results, in a GPU's decoding steps.
    pub fn gathered_for_experts(&self, Rows { passes, tokens, .. }: Rows) -> Messages {
        let mut messages = Messages::default();
        for block in self.blocks.iter().filter(|block| block.routed > 0.0) {
            let routes = block.routed * (size_of::<u32>() + size_of::<f32>()) as f64;
            let sums = self.row / self.width * size_of::<f32>() as f64;
            messages.add(2.0 * passes, tokens * (self.row + routes + sums));
        }
        messages
    }

    /// The last block finishes only the rows that predict.
    fn with_wanted(&self, rows: Rows) -> impl Iterator<Item = (&BlockCost, f64)> {
        (1..)
            .zip(&self.blocks)
            .map(move |(count, it)| (it, if count < self.blocks.len() { rows.tokens } else { rows.outputs }))
    }

    /// With so many times a forward pass's products with weights, and its attention.
    fn add_block(&self, cost: &mut Cost, block: &BlockCost, rows: Rows, wanted: f64, [products, attention]: [f64; 2]) {
        cost.flops += products * (rows.tokens * block.mixer + wanted * block.feed_forward);
        if let Some([queries, keys]) = block.heads {
            cost.flops += attention * 4.0 * rows.pairs * queries;
            cost.traded.add(4.0 * rows.passes, 2.0 * rows.tokens * (queries + keys) * self.width);
        }
        if block.routed > 0.0 {
            // The counts, the rows, and their results.
            cost.routed.add(3.0 * rows.passes, 2.0 * wanted * block.routed * self.row);
        }
    }
}
