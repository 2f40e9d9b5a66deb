//! Estimates the memory that a model takes on one rank, from its config alone.

use anyhow::Result;
use candle_core::DType;
use rlhf_kernels::check::ModelShape;
use rlhf_kernels::workspace::{self, Workspace};
use rlhf_kernels::{BlockSparsity, Heads, PAGE_SIZE, Quantization, WeightFormat};

use crate::arch::builder::{Head, Training};
use crate::arch::config::ModelConfig;
use crate::engine::size::CacheCost;
use crate::hardware::Hardware;
use crate::layers::{Decoder, Experts, Layer};
use crate::model::ModelOptions;
use crate::params::ParamSpec;
use crate::pass::outputs::KEPT_CHUNKS;
use crate::pass::pack::OUTPUTS_PER_ROW;

const FLOAT_BYTES: u64 = 4;
/// The overhead of one token's routes: its key and its list, in a hash table that is half full.
const ROUTE_ENTRY_BYTES: u64 = 80;

/// The size of some weights, in bytes. The gradients of the trainable ones take as much again, and AdamW's moments
/// twice as much.
#[derive(Clone, Copy, Debug)]
pub struct WeightBytes {
    pub trainable: u64,
    pub frozen: u64,
    /// The size of all of them in the format that the kernels read.
    pub working: u64,
}

impl WeightBytes {
    pub fn total(self) -> u64 {
        self.trainable + self.frozen
    }

    /// Returns the size of this rank's partitions of `specs`.
    fn of<'a>(
        specs: impl IntoIterator<Item = &'a ParamSpec>,
        hardware: Hardware,
        config: &ModelConfig,
        quantization: Option<Quantization>,
    ) -> Self {
        let mut bytes = Self { trainable: 0, frozen: 0, working: 0 };
        for spec in specs {
            let size = working_format(spec, hardware, config, quantization).bytes(spec.elements());
            bytes.working += size;
            if spec.trainable {
                bytes.trainable += spec.elements() as u64 * FLOAT_BYTES;
            } else {
                bytes.frozen += size;
            }
        }
        bytes
    }
}

/// Returns the format that the kernels read a parameter in. A frozen parameter is also stored in it.
fn working_format(
    spec: &ParamSpec,
    hardware: Hardware,
    config: &ModelConfig,
    quantization: Option<Quantization>,
) -> WeightFormat {
    if let Some(format) = quantization.filter(|_| spec.can_be_quantized(config.layers)) {
        WeightFormat::Quantized(format)
    } else if !spec.trainable && config.stored_in_half && hardware.reads_as_stored() {
        // The checkpoint may be in float16 instead, which has the same size.
        WeightFormat::Dense(DType::BF16)
    } else {
        WeightFormat::Dense(hardware.precision)
    }
}

/// The size of the largest micro-batch, in tokens.
#[derive(Clone, Copy)]
pub struct MicroBatchSize {
    /// The total number of tokens, in which a shared prefix counts once.
    pub tokens: usize,
    /// The length of the longest sequence.
    pub longest: usize,
}

/// The terms of a model's memory on one rank, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    pub all: WeightBytes,
    /// The part of `all` that belongs to expert-parallel experts.
    pub expert_parallel: WeightBytes,
    /// The weights of the largest block.
    pub block: WeightBytes,
    /// The weights outside the blocks: the embedding, the final norm and the head.
    pub outer: WeightBytes,
    pub cache: CacheCost,
    /// The memory for each token whose routes are kept for route replay.
    pub routes_per_token: u64,
    /// The buffers for each sequence of a decode step.
    pub decode_per_sequence: u64,
    /// Attention's workspace for each token that prefill finds in the prefix cache.
    pub(crate) workspace_per_cached_token: u64,
    /// The activations for each token, with a backward pass and without one.
    training_per_token: u64,
    inference_per_token: u64,
    /// The kernels' workspace, with a backward pass and without one.
    backward_workspace: Workspace,
    forward_workspace: Workspace,
    /// The attention heads, if a GPU decodes with split-KV attention.
    split_heads: Option<Heads>,
    /// The sparsity of attention, if it has an indexer.
    sparsity: Option<BlockSparsity>,
    logits_per_token: u64,
    /// The limit on the logits of a training micro-batch, which are computed in chunks.
    max_logits: u64,
}

impl Footprint {
    /// Returns the footprint in float32 on the CPU.
    pub fn of(config: &ModelConfig, options: &ModelOptions) -> Result<Self> {
        Self::on(Hardware::CPU, config, options)
    }

    pub fn on(hardware: Hardware, config: &ModelConfig, options: &ModelOptions) -> Result<Self> {
        let ModelConfig { hidden, layers, heads, vocabulary, .. } = *config;
        let element_bytes = hardware.precision.size_in_bytes() as u64;
        let (decoder, specs) = config.build_decoder(options.head, &options.training)?;

        let bytes_where = |is_counted: &dyn Fn(&ParamSpec) -> bool| {
            WeightBytes::of(specs.iter().filter(|spec| is_counted(spec)), hardware, config, options.quantization)
        };
        let mut largest_block = bytes_where(&|spec| spec.unit == 0);
        for layer in 1..layers {
            let block = bytes_where(&|spec| spec.unit == layer);
            if block.total() > largest_block.total() {
                largest_block = block;
            }
        }

        let saved_widths = || decoder.blocks.iter().map(|block| block.saved_width(hidden));
        let widest_block = saved_widths().max().unwrap_or(0);
        // The per-layer embeddings are saved before their norm and after it, and have a gradient.
        let per_layer_width = decoder.per_layer.as_ref().map_or(0, |embeddings| 3 * embeddings.width);
        let blocks_width = if options.recompute { layers * decoder.streams() * hidden } else { saved_widths().sum() };
        let saved_width = blocks_width + per_layer_width;
        // The block in progress needs about three times what it saves, and the last block may have more outputs than
        // rows.
        let training_width = saved_width + (2 + OUTPUTS_PER_ROW) * widest_block;
        // A decode step has buffers for two blocks, each half as large again as what the block would save.
        let decode_width = 3 * widest_block + 2 * per_layer_width + 2 * all_gathered_width(&decoder, config, hardware);

        let workspace = |backward: bool| {
            let workspaces = decoder.layers().map(|layer| workspace_of(layer, hardware, backward));
            workspaces.fold(Workspace::default(), Workspace::max)
        };
        let route_bytes: usize = decoder.routers().map(|router| router.routing.top_k * size_of::<u16>()).sum();
        // With a tensor-parallel vocabulary, the all-gather's buffer is one more chunk.
        let logit_chunks = KEPT_CHUNKS + 1 + usize::from(decoder.vocabulary.is_some());
        Ok(Self {
            all: bytes_where(&|_| true),
            expert_parallel: bytes_where(&|spec| spec.split.experts.is_some()),
            block: largest_block,
            outer: bytes_where(&|spec| spec.unit == layers),
            cache: CacheCost::of(config, hardware),
            routes_per_token: if route_bytes > 0 { route_bytes as u64 + ROUTE_ENTRY_BYTES } else { 0 },
            decode_per_sequence: decode_width as u64 * element_bytes + (heads.size + vocabulary) as u64 * FLOAT_BYTES,
            workspace_per_cached_token: workspace(false).per_token as u64,
            training_per_token: training_width as u64 * element_bytes,
            inference_per_token: (2 * widest_block + per_layer_width) as u64 * element_bytes,
            backward_workspace: workspace(true),
            forward_workspace: workspace(false),
            split_heads: config
                .attention_heads()
                .into_iter()
                .max_by_key(|heads| heads.query_width())
                .filter(|_| hardware.is_gpu()),
            sparsity: decoder.layers().find_map(Layer::sparsity),
            logits_per_token: if options.head == Head::Language { vocabulary as u64 * FLOAT_BYTES } else { 0 },
            max_logits: (logit_chunks * hardware.logit_chunk()) as u64 * FLOAT_BYTES,
        })
    }

    /// Returns the number of a model's parameters, not counting an untied language-model head.
    pub fn parameters(config: &ModelConfig) -> Result<u64> {
        Ok(Self::of(config, &ModelOptions::new(Head::Value, Training::Full))?.all.trainable / FLOAT_BYTES)
    }

    /// Returns the number of weights that each token is multiplied by: the head's and the blocks', without tables and
    /// the experts that the token is not routed to.
    pub fn active_parameters(config: &ModelConfig) -> Result<u64> {
        let (decoder, specs) = config.build_decoder(Head::Value, &Training::Full)?;
        let block_specs = specs.iter().filter(|spec| spec.unit < config.layers);
        let in_blocks: usize = block_specs.map(|spec| spec.shape.iter().product::<usize>()).sum();
        let mut inactive = 0;
        for layer in decoder.layers() {
            inactive += match layer {
                Layer::Experts(layer) => {
                    (layer.router.experts - layer.router.routing.top_k) * layer.expert_weights(config.hidden)
                }
                Layer::Ngrams(layer) => specs[layer.table.weight.0].shape.iter().product(),
                _ => 0,
            };
        }
        Ok((in_blocks - inactive + config.vocabulary * config.hidden) as u64)
    }

    /// Returns the working memory of a forward and backward pass over one micro-batch.
    pub fn training_bytes(&self, MicroBatchSize { tokens, longest }: MicroBatchSize) -> u64 {
        let logits = (self.logits_per_token * tokens as u64).min(self.max_logits);
        self.training_per_token * tokens as u64 + self.backward_workspace.bytes(tokens, longest) + logits
    }

    /// Returns the working memory of a prefill, when the sampler runs up to `sequences` sequences.
    pub fn prefill_bytes(&self, MicroBatchSize { tokens, longest }: MicroBatchSize, sequences: usize) -> u64 {
        let logits = self.logits_per_token * sequences.min(tokens) as u64;
        self.inference_per_token * tokens as u64 + self.forward_workspace.bytes(tokens, longest) + logits
    }

    /// Returns the working memory of decode steps of up to `sequences` sequences, of up to `longest` tokens each.
    pub fn decode_bytes(&self, sequences: usize, longest: usize) -> u64 {
        let splits = self.split_heads.map_or(0, |heads| workspace::split_floats(heads, sequences));
        let scores = self.sparsity.map_or(0, |sparsity| sparsity.decode_floats(sequences, longest.div_ceil(PAGE_SIZE)));
        self.decode_per_sequence * sequences as u64 + (splits + scores) as u64 * FLOAT_BYTES
    }
}

/// Returns the workspace that a layer needs, besides its activations.
fn workspace_of(layer: &Layer, hardware: Hardware, backward: bool) -> Workspace {
    match layer {
        Layer::DeltaNet(layer) if hardware.is_gpu() => workspace::delta_rule(layer.heads, backward),
        Layer::DeltaNet(layer) if backward => {
            let heads = layer.heads;
            let floats = 2 * (heads.width() + heads.value_width()) + heads.state_width() / 32;
            Workspace { per_token: floats * size_of::<f32>(), ..Workspace::default() }
        }
        Layer::Mamba(layer) => workspace::selective_scan(layer.heads, backward),
        _ => match layer.attention() {
            Some(attend) if hardware.is_gpu() => {
                gpu_attention_workspace(attend.heads, layer.sparsity(), hardware, backward)
            }
            _ => Workspace::default(),
        },
    }
}

fn gpu_attention_workspace(
    heads: Heads,
    sparsity: Option<BlockSparsity>,
    hardware: Hardware,
    backward: bool,
) -> Workspace {
    let is_fast =
        hardware.precision == DType::BF16 && !hardware.uses_reference_attention && workspace::has_fast_attention(heads);
    match sparsity {
        _ if !is_fast => workspace::reference_attention(heads, backward),
        Some(sparsity) => sparsity.workspace(heads, backward),
        None => workspace::fast_attention(heads, backward),
    }
}

impl ModelConfig {
    pub fn shape(&self) -> ModelShape {
        let Self { hidden, intermediate, vocabulary, heads, .. } = *self;
        ModelShape { hidden, intermediate, vocabulary, heads }
    }
}

/// Returns the extra activations for each sequence when a GPU decodes with expert parallelism. The step has room for
/// the pairs of every rank in the group, and for their inputs and float32 sums.
fn all_gathered_width(decoder: &Decoder, config: &ModelConfig, hardware: Hardware) -> usize {
    if !hardware.is_gpu() {
        return 0;
    }
    let width = |layer: &Experts| {
        let pairs = layer.router.routing.top_k * (2 * config.hidden + 3 * layer.width);
        config.partition.experts.ranks * (pairs + 3 * config.hidden)
    };
    decoder.moe_layers().filter(|layer| layer.expert_partition.is_some()).map(width).max().unwrap_or(0)
}
