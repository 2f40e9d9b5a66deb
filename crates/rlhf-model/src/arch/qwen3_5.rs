//! Qwen3.5, dense or MoE. Most layers use Gated DeltaNet and the others use gated attention. A norm's gain is `1 +
//! weight`.

use anyhow::{Result, ensure};
use rlhf_kernels::{Activation, DeltaHeads, NormKind};
use serde_json::{Value, json};

use crate::arch::builder::Builder;
use crate::arch::common::{AttentionSpec, QK_NORMS};
use crate::arch::config::{Family, Hyperparameters, ModelConfig};
use crate::arch::experts::{MoeSpec, PER_EXPERT, STACKED};
use crate::arch::fields::Fields;
use crate::arch::rope;
use crate::layers::{Decoder, DeltaNet, DeltaProjections, Layer, Norm, RopeTable};
use crate::params::AxisPartition;

pub const FAMILY: Family = Family { carried: &["mtp."], ..Family::new("qwen3_5_text", "Qwen3_5", defaults, build) };
pub const MOE: Family =
    Family { read: read_moe, carried: &["mtp."], ..Family::new("qwen3_5_moe_text", "Qwen3_5Moe", defaults, build_moe) };

pub const WITH_VISION: Family = FAMILY.with_vision("qwen3_5", &["visual.", "mtp."]);
pub const MOE_WITH_VISION: Family = MOE.with_vision("qwen3_5_moe", &["visual.", "mtp."]);

pub fn defaults() -> Value {
    json!({
        "max_position_embeddings": 32768, "head_dim": 256, "partial_rotary_factor": 0.25, "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
        "linear_num_key_heads": 16, "linear_num_value_heads": 32, "num_experts_per_tok": 8,
    })
}

pub fn read_moe(fields: Fields) -> Result<Hyperparameters> {
    let shared_width = fields.required_size("shared_expert_intermediate_size")?;
    Hyperparameters::read(Fields(&fields.with([("intermediate_size", shared_width.into())])))
}

fn build(config: &ModelConfig, b: &mut Builder) -> Result<Decoder> {
    build_with(config, b, DeltaProjections::Separate, |b, _| b.dense_mlp(false))
}

fn build_moe(config: &ModelConfig, b: &mut Builder) -> Result<Decoder> {
    config.fields().require_value("mlp_only_layers", json!([]))?;
    config.fields().require_flag("norm_topk_prob", true)?;
    let experts = MoeSpec::read(config.fields(), ["num_experts"; 2], "moe_intermediate_size")?;
    let experts = MoeSpec { storages: &[STACKED, PER_EXPERT], ..experts };
    build_with(config, b, DeltaProjections::Separate, |b, _| {
        experts.build_with_gated_shared(b, config.intermediate).into()
    })
}

/// `feed_forward` builds that layer of the block with each index.
pub fn build_with(
    config: &ModelConfig,
    b: &mut Builder,
    projections: DeltaProjections,
    feed_forward: impl Fn(&mut Builder, usize) -> Layer,
) -> Result<Decoder> {
    let fields = config.fields();
    let rope = rope::read_partial(fields, config.heads.size)?;
    let is_recurrent = recurrent_layers(fields, config.layers)?;
    let delta_net = DeltaNetSpec::read(fields, projections)?;
    let attention = gated_attention(config, &rope)?;
    b.norm_offset = 1.0;
    b.decoder(|b, layer| {
        b.block(
            |b| if is_recurrent[layer] { delta_net.build(b) } else { attention.build(b) },
            |b| feed_forward(b, layer),
        )
    })
}

/// Returns whether each layer has Gated DeltaNet, and not attention.
pub fn recurrent_layers(fields: Fields, layers: usize) -> Result<Vec<bool>> {
    let interval = fields.required_size("full_attention_interval")?;
    fields.layers_of_type("linear_attention", layers, |layer| !(layer + 1).is_multiple_of(interval))
}

pub fn gated_attention<'a>(config: &ModelConfig, rope: &'a RopeTable) -> Result<AttentionSpec<'a>> {
    config.fields().require_flag("attn_output_gate", true)?;
    Ok(AttentionSpec { norms: QK_NORMS, is_gated: true, ..AttentionSpec::read(config, rope)? })
}

#[derive(Clone, Copy)]
pub struct DeltaNetSpec {
    heads: DeltaHeads,
    taps: usize,
    projections: DeltaProjections,
    pub gate_activation: Activation,
}

impl DeltaNetSpec {
    pub fn read(fields: Fields, projections: DeltaProjections) -> Result<Self> {
        fields.require_value("hidden_act", "silu")?;
        let size = |key: &str| fields.required_size(key);
        let heads = DeltaHeads {
            key: size("linear_num_key_heads")?,
            value: size("linear_num_value_heads")?,
            key_size: size("linear_key_head_dim")?,
            value_size: size("linear_value_head_dim")?,
        };
        ensure!(
            heads.value.is_multiple_of(heads.key),
            "`linear_num_key_heads` does not divide `linear_num_value_heads`"
        );
        let fits = heads.key_size.max(heads.value_size) <= DeltaHeads::MAX_SIZE;
        ensure!(fits, "`linear_key_head_dim` and `linear_value_head_dim` may be at most {}", DeltaHeads::MAX_SIZE);
        let taps = fields.kernel_size("linear_conv_kernel_dim")?;
        Ok(Self { heads, taps, projections, gate_activation: Activation::Silu })
    }

    pub fn build(self, b: &mut Builder) -> Layer {
        let Self { heads, taps, projections, gate_activation } = self;
        let group_size = heads.value / heads.key;
        let (key_heads, value_heads) = match projections {
            DeltaProjections::Separate => (b.partition(heads.value).kv_heads(heads.key), b.partition(heads.value)),
            // A rank takes whole groups, since each is one range of a fused matrix.
            DeltaProjections::GroupedByKeyHead => (b.partition(heads.key), b.partition(heads.key).times(group_size)),
        };
        let keys = key_heads.times(heads.key_size);
        let values = value_heads.times(heads.value_size);
        let channels = AxisPartition::chain(&[keys.clone(), keys, values.clone()]);
        let projection = match projections {
            DeltaProjections::Separate => {
                let widths = [channels.clone(), values.clone(), value_heads.clone(), value_heads.clone()];
                b.projection("linear_attn", &["in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"], &widths, false)
            }
            DeltaProjections::GroupedByKeyHead => {
                let widths =
                    [key_heads.times(2 * (heads.key_size + group_size * heads.value_size)), value_heads.times(2)];
                b.projection("linear_attn", &["in_proj_qkvz", "in_proj_ba"], &widths, false)
            }
        };
        let heads = DeltaHeads { key: key_heads.local_length(), value: value_heads.local_length(), ..heads };
        let filter = b.partitioned_tensor("linear_attn.conv1d.weight", &channels, &[1, taps]);
        Layer::DeltaNet(Box::new(DeltaNet {
            heads,
            projection,
            projections,
            convolution: b.convolution(filter, [channels.local_length(), taps, 1], heads.state_width()),
            log_rate: b.partitioned_tensor("linear_attn.A_log", &value_heads, &[]),
            interval_bias: b.partitioned_tensor("linear_attn.dt_bias", &value_heads, &[]),
            norm: Norm { offset: 0.0, ..b.norm("linear_attn.norm", NormKind::Rms, heads.value_size) },
            gate_activation,
            output: b.row_parallel("linear_attn.out_proj", &values, false),
        }))
    }
}
