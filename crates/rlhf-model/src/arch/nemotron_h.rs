//! Nemotron-H and Nemotron 3. Each block has a single layer: Mamba-2, attention without RoPE, an MLP, or experts. The
//! MLPs and the experts have no gate.

use anyhow::{Context, Result, bail, ensure};
use rlhf_kernels::MambaHeads;
use serde_json::{Value, json};

use crate::arch::builder::Builder;
use crate::arch::common::AttentionSpec;
use crate::arch::config::{Family, Hyperparameters, ModelConfig};
use crate::arch::deepseek_v3;
use crate::arch::experts::{ExpertStorage, MoeSpec, PER_EXPERT};
use crate::arch::fields::Fields;
use crate::arch::lora::Coverage;
use crate::layers::{Convolution, Decoder, DecoderBlock, Experts, LatentProjections, Layer, Mamba, Norm, Sublayer};
use crate::params::AxisPartition;

pub const FAMILY: Family = Family {
    read,
    renames: &[["model.", "backbone."]],
    carried: &["mtp."],
    ..Family::new("nemotron_h", "NemotronH", defaults, build)
};

fn defaults() -> Value {
    json!({
        "max_position_embeddings": 4096, "num_key_value_heads": 8, "head_dim": 128, "intermediate_size": 21504,
        "layer_norm_epsilon": 1e-5, "ssm_state_size": 128, "mamba_num_heads": 128, "mamba_head_dim": 64, "n_groups": 8,
        "conv_kernel": 4, "use_conv_bias": true, "num_experts_per_tok": 2, "routed_scaling_factor": 1.0, "n_group": 1,
        "topk_group": 1, "norm_topk_prob": true,
    })
}

#[derive(Clone, Copy)]
enum LayerKind {
    Mamba,
    Attention,
    Mlp,
    Experts,
}

/// Reads the kind of each layer, from a list of names or from a pattern with a character for each.
fn layer_kinds(fields: Fields) -> Result<Vec<LayerKind>> {
    let key = if fields.get("layer_types").is_some() { "layer_types" } else { "layers_block_type" };
    let names: Vec<&str> =
        match fields.typed(key, "a list of names", |list| list.as_array()?.iter().map(Value::as_str).collect())? {
            Some(names) => names,
            None => {
                let pattern = fields.text("hybrid_override_pattern")?;
                pattern
                    .context("it has neither `layers_block_type` nor `hybrid_override_pattern`")?
                    .matches(|_| true)
                    .collect()
            }
        };
    let kind = |name| match name {
        "M" | "mamba" | "linear_attention" => Ok(LayerKind::Mamba),
        "*" | "attention" | "full_attention" => Ok(LayerKind::Attention),
        "-" | "mlp" => Ok(LayerKind::Mlp),
        "E" | "moe" => Ok(LayerKind::Experts),
        other => {
            bail!("it has a layer of the kind `{other}`; mamba (M), attention (*), mlp (-) and moe (E) are supported")
        }
    };
    names.into_iter().map(kind).collect()
}

fn read(fields: Fields) -> Result<Hyperparameters> {
    fields.require_value("sliding_window", Value::Null)?;
    let sizes = Hyperparameters::read(Fields(&fields.with([
        ("num_hidden_layers", layer_kinds(fields)?.len().into()),
        ("rms_norm_eps", fields.required_number("layer_norm_epsilon")?.into()),
        ("hidden_act", Value::Null),
    ])))?;
    Ok(Hyperparameters { activation: fields.activation("mlp_hidden_act", "relu2")?, ..sizes })
}

fn build(config: &ModelConfig, b: &mut Builder) -> Result<Decoder> {
    let fields = config.fields();
    let kinds = layer_kinds(fields)?;
    let mlp_bias = fields.is_on("mlp_bias")?;
    let embedding = b.embedding("model.embeddings", None);
    let blocks = b.blocks("model.layers", |b, layer| {
        let norm = b.rms_norm("norm");
        let layer = match kinds[layer] {
            LayerKind::Mamba => mamba(fields, b)?,
            LayerKind::Attention => AttentionSpec { module: Some("mixer"), ..AttentionSpec::default() }.build(b),
            LayerKind::Mlp => {
                Layer::Mlp(b.ungated_mlp("mixer", ["up_proj", "down_proj"], config.intermediate, mlp_bias))
            }
            LayerKind::Experts => experts(fields, b, mlp_bias)?.into(),
        };
        Ok(DecoderBlock::new([Sublayer::new(Some(norm), layer)]))
    })?;
    let norm = b.rms_norm("model.norm_f");
    Ok(b.assemble(embedding, blocks, norm, "score"))
}

fn experts(fields: Fields, b: &mut Builder, bias: bool) -> Result<Experts> {
    let spec = MoeSpec {
        module: "mixer",
        storages: &[PER_EXPERT, ExpertStorage::StackedUngated],
        latent_width: fields.size("moe_latent_size")?,
        is_gated: false,
        ..deepseek_v3::read_routed_experts(fields)?
    };
    let mut layer = spec.build(b);
    let shared_width = fields.required_size("moe_shared_expert_intermediate_size")?;
    layer.shared = Some(b.ungated_mlp("mixer.shared_experts", ["up_proj", "down_proj"], shared_width, bias));
    if let Some(width) = spec.latent_width {
        let hidden = b.config.hidden;
        let down = b.replicated_linear("mixer.fc1_latent_proj", hidden, width, bias);
        let mut up = b.replicated_linear("mixer.fc2_latent_proj", width, hidden, bias);
        // Each tensor-parallel rank projects a partial sum, so only one adds the bias.
        up.bias = up.bias.filter(|_| b.is_leader());
        layer.latent = Some(LatentProjections { down, up, width });
    }
    Ok(layer)
}

fn mamba(fields: Fields, b: &mut Builder) -> Result<Layer> {
    // Older configs have other names for these fields, which take precedence.
    let key = |old, new| if fields.get(old).is_some() { old } else { new };
    fields.require_value("mamba_hidden_act", "silu")?;
    let all = MambaHeads {
        heads: fields.required_size("mamba_num_heads")?,
        size: fields.required_size("mamba_head_dim")?,
        groups: fields.required_size(key("mamba_n_groups", "n_groups"))?,
        state_size: fields.required_size("ssm_state_size")?,
    };
    ensure!(all.heads.is_multiple_of(all.groups), "`n_groups` does not divide `mamba_num_heads`");
    let taps = fields.kernel_size(key("mamba_d_conv", "conv_kernel"))?;
    let has_convolution_bias = fields.is_on(key("mamba_conv_bias", "use_conv_bias"))?;
    let limits = fields.typed(key("mamba_dt_limit", "time_step_limit"), "a lower and an upper limit", read_limits)?;
    let bias = fields.is_on("use_bias")?;

    // A tensor-parallel rank takes whole groups, since the norm spans a group.
    let groups = b.partition(all.groups);
    let head_rows = groups.times(all.heads / all.groups);
    let inner = head_rows.times(all.size);
    let states = groups.times(all.state_size);
    let channels = AxisPartition::chain(&[inner.clone(), states.clone(), states]);
    let heads = MambaHeads { heads: head_rows.local_length(), groups: groups.local_length(), ..all };
    let projection = b.projection("mixer", &["in_proj"], &[inner.clone(), channels.clone(), head_rows.clone()], bias);
    let filter = b.partitioned_tensor("mixer.conv1d.weight", &channels, &[1, taps]);
    let convolution = Convolution {
        bias: has_convolution_bias.then(|| b.partitioned_tensor("mixer.conv1d.bias", &channels, &[])),
        ..b.convolution(filter, [channels.local_length(), taps, 1], heads.state_width())
    };
    let gains = b.partitioned_tensor("mixer.norm.weight", &inner, &[]);
    // peft refuses an adapter on this layer, because Mamba's fused kernel reads its weight directly.
    let output = b.linear("mixer.out_proj", [b.config.hidden, inner.length], bias, Coverage::ByName);
    Ok(Layer::Mamba(Box::new(Mamba {
        heads,
        projection,
        convolution,
        log_rate: b.partitioned_tensor("mixer.A_log", &head_rows, &[]),
        interval_bias: b.partitioned_tensor("mixer.dt_bias", &head_rows, &[]),
        skip: b.partitioned_tensor("mixer.D", &head_rows, &[]),
        interval_limits: limits.unwrap_or([0.0, f32::INFINITY]),
        norm: Norm { groups: heads.groups, ..Norm::rms(gains, b.config.epsilon) },
        output: b.split_inputs(output, &inner),
    })))
}

/// An infinite upper limit has been read as `null`, unless transformers 5 wrote it.
fn read_limits(limits: &Value) -> Option<[f32; 2]> {
    let [lower, upper] = limits.as_array()?.as_slice() else { return None };
    let is_infinite = upper.is_null() || upper["__float__"] == "Infinity";
    let upper = if is_infinite { f64::INFINITY } else { upper.as_f64()? };
    let lower = lower.as_f64().filter(|&lower| lower <= upper)?;
    Some([lower as f32, upper as f32])
}
