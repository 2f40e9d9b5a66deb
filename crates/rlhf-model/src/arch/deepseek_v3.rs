//! DeepSeek-V3. It uses multi-head latent attention (MLA). After a few dense layers, each layer has shared experts and
//! experts with group-limited routing.

use anyhow::{Result, ensure};
use rlhf_kernels::{CacheKind, Heads, NormKind, Routing, Scoring};
use serde_json::{Value, json};

use crate::arch::builder::Builder;
use crate::arch::config::{Family, Hyperparameters, ModelConfig};
use crate::arch::experts::MoeSpec;
use crate::arch::fields::Fields;
use crate::arch::lora::Coverage;
use crate::arch::rope;
use crate::layers::{CoreAttention, Decoder, Experts, LatentAttention, LatentSizes, Layer, Norm, RopeTable};

pub const FAMILY: Family = Family { read, ..Family::new("deepseek_v3", "DeepseekV3", defaults, build) };

fn defaults() -> Value {
    json!({
        "max_position_embeddings": 4096, "q_lora_rank": 1536, "rope_interleave": true, "first_k_dense_replace": 3,
        "n_shared_experts": 1, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4, "norm_topk_prob": true,
        "routed_scaling_factor": 2.5,
    })
}

fn latent_sizes(fields: Fields) -> Result<LatentSizes> {
    let size = |key: &str| fields.required_size(key);
    let latent = size("kv_lora_rank")?;
    let plain = size("qk_nope_head_dim")?;
    let rotated = size("qk_rope_head_dim")?;
    let is_even = [latent, plain, rotated].iter().all(|size| size.is_multiple_of(2));
    ensure!(is_even, "`kv_lora_rank`, `qk_nope_head_dim` and `qk_rope_head_dim` must be even");
    let heads = fields.aliased_size("num_attention_heads", "num_key_value_heads")?;
    let value = size("v_head_dim")?;
    Ok(LatentSizes { heads, latent, plain, rotated, value, is_interleaved: fields.is_on("rope_interleave")? })
}

pub fn read(fields: Fields) -> Result<Hyperparameters> {
    let LatentSizes { heads, latent, plain, rotated, .. } = latent_sizes(fields)?;
    let scale = (rope::attention_scale_factor(fields)? / ((plain + rotated) as f64).sqrt()) as f32;
    let sizes = Hyperparameters::read(Fields(&fields.with([("head_dim", rotated.into())])))?;
    Ok(Hyperparameters { heads: Heads { scale, ..Heads::new(heads, 1, rotated + latent) }, ..sizes })
}

fn build(config: &ModelConfig, b: &mut Builder) -> Result<Decoder> {
    let dense_layers = config.fields().count("first_k_dense_replace")?.unwrap_or(0);
    build_with(config, b, |layer| layer < dense_layers)
}

pub fn build_with(config: &ModelConfig, b: &mut Builder, is_dense: impl Fn(usize) -> bool) -> Result<Decoder> {
    let fields = config.fields();
    let sizes = latent_sizes(fields)?;
    config.uniform_window(None)?;
    let sparse = read_experts(fields)?;
    // The kernels see heads of `[rotated part, latent]`.
    let rope = RopeTable { head_size: config.heads.size, ..rope::read(fields, sizes.rotated)? };
    let rank = fields.size("q_lora_rank")?;
    let bias = fields.is_on("attention_bias")?;
    b.decoder(|b, layer| {
        b.block(
            |b| attention(b, sizes, rank, &rope, bias),
            |b| if is_dense(layer) { b.dense_mlp(false) } else { sparse(b) },
        )
    })
}

/// Reads experts with sigmoid scores, a routing bias and group-limited routing.
pub fn read_routed_experts(fields: Fields) -> Result<MoeSpec> {
    fields.require_value("scoring_func", "sigmoid")?;
    fields.require_value("topk_method", "noaux_tc")?;
    let experts = MoeSpec::read(fields, ["n_routed_experts", "num_local_experts"], "moe_intermediate_size")?;
    let routing = Routing {
        scoring: Scoring::Sigmoid,
        normalises: fields.is_on("norm_topk_prob")?,
        scale: fields.required_number("routed_scaling_factor")? as f32,
        expert_groups: fields.required_size("n_group")?,
        top_groups: fields.required_size("topk_group")?,
        ..experts.routing
    };
    ensure!(
        routing.is_valid_for(experts.count),
        "`n_group` and `topk_group` do not suit its {} experts",
        experts.count
    );
    Ok(MoeSpec { routing, has_routing_bias: true, ..experts })
}

/// Returns the function that builds a layer of routed and shared experts.
pub fn read_experts(fields: Fields) -> Result<impl Fn(&mut Builder) -> Layer> {
    fields.require_value("moe_layer_freq", 1)?;
    let experts = read_routed_experts(fields)?;
    let shared = fields.required_size("n_shared_experts")?;
    Ok(move |b: &mut Builder| {
        let layer = experts.build(b);
        Experts { shared: Some(b.mlp("mlp.shared_experts", shared * experts.width, false)), ..layer }.into()
    })
}

/// An MLA layer. `rank` is the rank of the query's low-rank projection, if it has one.
fn attention(b: &mut Builder, sizes: LatentSizes, rank: Option<usize>, rope: &RopeTable, bias: bool) -> Layer {
    let LatentSizes { heads, latent, plain, rotated, value, .. } = sizes;
    let hidden = b.config.hidden;
    let heads = b.partition(heads);
    // transformers gives these two norms its default epsilon, whatever the config says.
    let norm = |b: &mut Builder, module, width| Norm { epsilon: 1e-6, ..b.norm(module, NormKind::Rms, width) };
    let query_down = |rank| {
        (b.replicated_linear("self_attn.q_a_proj", hidden, rank, bias), norm(b, "self_attn.q_a_layernorm", rank))
    };
    let query = if rank.is_some() { "self_attn.q_b_proj" } else { "self_attn.q_proj" };
    let query_down = rank.map(query_down);
    let query = b.column_parallel(query, rank.unwrap_or(hidden), &heads.times(plain + rotated), false);
    let kv_down = b.replicated_linear("self_attn.kv_a_proj_with_mqa", hidden, latent + rotated, bias);
    let latent_norm = norm(b, "self_attn.kv_a_layernorm", latent);
    let sizes = LatentSizes { heads: heads.local_length(), ..sizes };
    let outputs = heads.times(plain + value);
    let kv_up = b.linear("self_attn.kv_b_proj", [outputs.length, latent], false, Coverage::WithExperts);
    let [key_up, value_up] = sizes.split_by_head(&b.split_outputs(kv_up, &outputs));
    let attend = CoreAttention::new(b.config.heads, b.cache(CacheKind::Keys(b.config.heads)));
    let attend = CoreAttention { rope: Some(b.rope(rope)), is_latent: true, ..attend };
    let output = b.row_parallel("self_attn.o_proj", &heads.times(value), bias);
    let layer = LatentAttention { sizes, query_down, query, kv_down, latent_norm, key_up, value_up, attend, output };
    Layer::Latent(layer.into())
}
