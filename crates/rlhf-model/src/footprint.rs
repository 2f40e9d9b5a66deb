//! The memory that a model will take on a rank, from its config alone.

use anyhow::Result;
use candle_core::DType;
use rlhf_kernels::Heads;
use rlhf_kernels::check::ModelShape;
use rlhf_kernels::workspace::{self, Workspace};

use crate::arch::builder::{Head, Training};
use crate::arch::config::Config;
use crate::engine::size::CacheCost;
use crate::hardware::Hardware;
use crate::layers::{Block, DeltaNet, Experts, Mixer};
use crate::model::Options;
use crate::params::Spec;
use crate::pass::outputs::KEPT_CHUNKS;
use crate::pass::pack::OUTPUTS_PER_ROW;

const FLOAT: u64 = 4;

/// Of some weights. The gradients of the trainable ones take as much again, and their moments twice that.
#[derive(Clone, Copy, Debug)]
pub struct Bytes {
    pub trainable: u64,
    pub frozen: u64,
    /// All of them as a pass reads them, in the precision.
    pub working: u64,
}

impl Bytes {
    pub fn total(self) -> u64 {
        self.trainable + self.frozen
    }
}

/// The size of the largest micro-batch, in tokens.
#[derive(Clone, Copy)]
pub struct MicroBatch {
    /// A shared prefix counts once.
    pub tokens: usize,
    /// Of any one of its sequences.
    pub longest: usize,
}

/// In bytes.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    pub all: Bytes,
    /// Of that, the experts that are spread.
    pub spread: Bytes,
    /// The largest block.
    pub block: Bytes,
    /// What lies outside the blocks.
    pub outer: Bytes,
    pub cache: CacheCost,
    /// For each token whose routes are kept.
    pub routed_token: u64,
    /// For each sequence of a decoding step.
    pub decoding_row: u64,
    /// Attention's workspace for each token that a prompt pass finds in the prefix cache.
    pub(crate) cached_row: u64,
    /// For each token: of a pass with a backward pass, and of one without.
    activations: u64,
    forward: u64,
    /// Of the kernels, in the same two kinds of pass.
    backward_workspace: Workspace,
    forward_workspace: Workspace,
    /// If a GPU decodes with them.
    split_heads: Option<Heads>,
    logits: u64,
    most_logits: u64,
}

impl Footprint {
    /// In float32 on the CPU.
    pub fn of(config: &Config, options: &Options) -> Result<Self> {
        Self::on(Hardware::CPU, config, options)
    }

    pub fn on(hardware: Hardware, config: &Config, options: &Options) -> Result<Self> {
        let width = hardware.precision.size_in_bytes() as u64;
        let (decoder, specs) = config.plan(options.head, &options.training)?;
        let bytes_of = |is_meant: &dyn Fn(&Spec) -> bool| {
            let elements = |spec: &Spec| spec.elements() as u64;
            let within = || specs.iter().filter(|spec| is_meant(spec));
            let count =
                |trainable: bool| within().filter(|spec| spec.trainable == trainable).map(elements).sum::<u64>();
            let small: u64 = within().filter(|spec| options.int8 && spec.suits_int8(config.layers)).map(elements).sum();
            let usual = if config.stored_in_half && hardware.reads_as_stored() { 2 } else { width };
            let frozen = small + (count(false) - small) * usual;
            Bytes { trainable: count(true) * FLOAT, frozen, working: count(true) * width + frozen }
        };
        let bytes = |unit: Option<usize>| bytes_of(&|spec| unit.is_none_or(|unit| spec.unit == unit));
        let Config { hidden, layers, heads, vocabulary, .. } = *config;
        let saved = || decoder.blocks.iter().map(|block| block.saved_width(hidden));
        let block = saved().max().unwrap_or(0);
        let kept = if options.recompute { layers * hidden } else { saved().sum() };
        let workspace = |backward: bool| {
            let of_blocks = decoder.blocks.iter().map(|block| workspace_of(block, heads, hardware, backward));
            of_blocks.fold(Workspace::default(), Workspace::max)
        };
        // On a GPU, a decoding step has room for the pairs of every rank that shares the experts, and for their rows
        // and float32 sums.
        let gathered = |experts: &Experts| {
            let pairs = experts.router.routing.chosen * (2 * hidden + 3 * experts.width);
            config.division.experts.ranks * (pairs + 3 * hidden)
        };
        let spread = decoder.blocks.iter().filter_map(|block| block.feed_forward.layer.experts());
        let spread = spread.filter(|experts| experts.spread.is_some() && hardware.is_gpu());
        let gathered = spread.map(gathered).max().unwrap_or(0);
        let routes: usize = decoder.routers().map(|router| router.routing.chosen * size_of::<u16>()).sum();
        Ok(Self {
            all: bytes(None),
            spread: bytes_of(&|spec| spec.split.experts.is_some()),
            block: (1..layers)
                .map(Some)
                .map(bytes)
                .fold(bytes(Some(0)), |a, b| if b.total() > a.total() { b } else { a }),
            outer: bytes(Some(layers)),
            cache: CacheCost::of(config, hardware),
            // With its key and its list, in a table that is half full.
            routed_token: if routes > 0 { routes as u64 + 80 } else { 0 },
            // The block in progress needs about three times its share, and the last may have more outputs than rows.
            activations: (kept + (2 + OUTPUTS_PER_ROW) * block) as u64 * width,
            backward_workspace: workspace(true),
            forward_workspace: workspace(false),
            cached_row: workspace(false).per_token as u64,
            split_heads: hardware.is_gpu().then_some(heads),
            forward: 2 * block as u64 * width,
            // Two blocks, each with half as much again as it would keep.
            decoding_row: (3 * block + 2 * gathered) as u64 * width + (heads.size + vocabulary) as u64 * FLOAT,
            logits: if options.head == Head::Language { config.vocabulary as u64 * FLOAT } else { 0 },
            // Those that are gathered come as a message first.
            most_logits: ((KEPT_CHUNKS + 1 + usize::from(decoder.vocabulary.is_some())) * hardware.logit_chunk())
                as u64
                * FLOAT,
        })
    }

    /// The count of a model's parameters, without an untied language-model head.
    pub fn parameters(config: &Config) -> Result<u64> {
        Ok(Self::of(config, &Options::new(Head::Value, Training::Full))?.all.trainable / FLOAT)
    }

    /// The count of the weights that each token is multiplied by: the head's, and the blocks' but for idle experts.
    pub fn multiplied(config: &Config) -> Result<u64> {
        let (decoder, specs) = config.plan(Head::Value, &Training::Full)?;
        let blocks: usize =
            specs.iter().filter(|spec| spec.unit < config.layers).map(|it| it.shape.iter().product::<usize>()).sum();
        let experts = decoder.blocks.iter().filter_map(|block| block.feed_forward.layer.experts());
        let idle: usize =
            experts.map(|it| (it.router.experts - it.router.routing.chosen) * 3 * it.width * config.hidden).sum();
        Ok((blocks - idle + config.vocabulary * config.hidden) as u64)
    }

    /// The working memory of a forward and backward pass.
    pub fn pass(&self, MicroBatch { tokens, longest }: MicroBatch) -> u64 {
        let logits = (self.logits * tokens as u64).min(self.most_logits);
        self.activations * tokens as u64 + self.backward_workspace.bytes(tokens, longest) + logits
    }

    /// That of the sampler's pass over prompts, for a step of so many sequences.
    pub fn prompt_pass(&self, MicroBatch { tokens, longest }: MicroBatch, sequences: usize) -> u64 {
        let logits = self.logits * sequences.min(tokens) as u64;
        self.forward * tokens as u64 + self.forward_workspace.bytes(tokens, longest) + logits
    }

    /// That of decoding steps of up to so many sequences.
    pub fn decoding(&self, sequences: usize) -> u64 {
        let splits = self.split_heads.map_or(0, |heads| workspace::split_floats(heads, sequences));
        self.decoding_row * sequences as u64 + splits as u64 * FLOAT
    }
}

/// What a block's mixer works in, beside its activations.
fn workspace_of(block: &Block, heads: Heads, hardware: Hardware, backward: bool) -> Workspace {
    let is_fast =
        hardware.precision == DType::BF16 && !hardware.replaces_attention && workspace::has_fast_attention(heads);
    match &block.mixer.layer {
        Mixer::DeltaNet(DeltaNet { heads, .. }) if hardware.is_gpu() => workspace::delta_rule(*heads, backward),
        Mixer::DeltaNet(DeltaNet { heads, .. }) if backward => {
            let floats = 2 * (heads.width() + heads.value_width()) + heads.state_width() / 32;
            Workspace { per_token: floats * size_of::<f32>(), ..Workspace::default() }
        }
        Mixer::Attention(_) | Mixer::Latent(_) if hardware.is_gpu() && is_fast => {
            workspace::fast_attention(heads, backward)
        }
        Mixer::Attention(_) | Mixer::Latent(_) if hardware.is_gpu() => workspace::reference_attention(heads, backward),
        _ => Workspace::default(),
    }
}

impl Config {
    pub fn shape(&self) -> ModelShape {
        let Self { hidden, intermediate, vocabulary, heads, .. } = *self;
        ModelShape { hidden, intermediate, vocabulary, heads }
    }
}
