"""Saves variants of each family, with other config values or tensor layouts, and writes transformers' results."""

import json
from pathlib import Path

import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

ABSENT = object()
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}
WINDOW = {"use_sliding_window": True, "sliding_window": 5}
BIAS = {"attention_bias": True}


def without(*keys):
    return dict.fromkeys(keys, ABSENT)


VARIANTS = {
    "qwen2_yarn": [
        WINDOW,
        {"rope_scaling": {**YARN, "beta_fast": 2, "beta_slow": 0.5, "truncate": False}},
        {"rope_scaling": {**YARN, "mscale": 0.7, "mscale_all_dim": 1.3}},
        {"rope_scaling": {"rope_type": "yarn", "factor": 2.0, "attention_factor": 0.8}},
    ],
    "mistral": [{"sliding_window": None}, {"sliding_window": 1}, {"head_dim": 24, "sliding_window": 33}],
    "gemma3": [
        BIAS,
        without("sliding_window_pattern", "rope_local_base_freq", "rope_theta", "head_dim", "query_pre_attn_scalar"),
        {"layer_types": ["full_attention", "sliding_attention"], "hidden_activation": "silu", "hidden_act": "relu"},
        {"tie_word_embeddings": False, "num_hidden_layers": 3},
    ],
    "phi3": [
        {"sliding_window": 6},
        without("rope_scaling", "partial_rotary_factor", "rms_norm_eps"),
        {"rope_scaling": {"type": "longrope", "short_factor": [2.0] * 6, "long_factor": [3.0] * 6, "attention_factor": 1.5}},
    ],
    "olmo3": [{**BIAS, "rope_scaling": None}, {**without("layer_types", "rope_scaling", "rms_norm_eps"), "num_hidden_layers": 4}],
    "smollm3": [
        {**BIAS, "mlp_bias": True},
        {**WINDOW, **without("layer_types", "no_rope_layers", "rope_theta", "tie_word_embeddings")},
    ],
    "qwen3_moe": [
        {**BIAS, **WINDOW, "norm_topk_prob": False},
        {"decoder_sparse_step": 2},
        {"mlp_only_layers": [1], **without("norm_topk_prob", "head_dim")},
        "stacked",
    ],
    "mixtral": [{"sliding_window": 7, "num_experts_per_tok": 4}, without("rope_theta", "rms_norm_eps", "num_experts_per_tok")],
    "granitemoe": [BIAS, without("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")],
    "gpt_oss": [{"attention_bias": False}, without("layer_types", "head_dim", "rope_theta", "rms_norm_eps"), "mxfp4"],
    "deepseek_v3": [
        {"q_lora_rank": None, "n_group": 1, "topk_group": 1, "rms_norm_eps": 0.1, "rope_scaling": None},
        {**BIAS, "rope_interleave": False, "norm_topk_prob": False, "first_k_dense_replace": 0},
        {"rope_scaling": {**YARN, "mscale": 0.707, "mscale_all_dim": 0.5}},
        "stacked",
    ],
    "qwen3_5": [
        {**BIAS, "linear_conv_kernel_dim": 2, "linear_num_key_heads": 4},
        {**without("layer_types", "rope_parameters"), "num_hidden_layers": 3, "head_dim": 256},
        "text",
    ],
    "qwen3_5_moe": [{"num_experts_per_tok": 3}, "text", "saved"],
    "lfm2": [
        {"conv_bias": True, "conv_L_cache": 5},
        {"block_auto_adjust_ff_dim": False, "tie_embedding": False, **without("rope_theta", "norm_eps")},
        {"block_ffn_dim_multiplier": 1.7, "layer_types": ["full_attention", "conv", "conv"]},
    ],
}
VARIANTS["gemma3"].append("vision")
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 8, "patch_size": 4}


def configure(config, changes):
    if changes == "text":
        return {**config["text_config"], "architectures": [config["architectures"][0].replace("ConditionalGeneration", "CausalLM")]}
    if changes == "vision":
        whole = {"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"], "mm_tokens_per_image": 4}
        return {**whole, "text_config": config, "vision_config": VISION}
    text = config.get("text_config", config)
    if changes == "mxfp4":
        text["intermediate_size"] = 32
    elif not isinstance(changes, str):
        for key, value in changes.items():
            if value is ABSENT:
                text.pop(key, None)
            else:
                text[key] = value
    return config


def quantise(folder, model, config):
    """Gives the experts random MXFP4 weights, in the file and in the model."""
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        tensors.update({f"{name}_blocks": blocks, f"{name}_scales": scales})
        model.get_parameter(name).copy_(convert_moe_packed_tensors(blocks, scales))
    save_file(tensors, folder / "model.safetensors")
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}


ids = torch.tensor([json.loads(Path("input.json").read_text())["tokens"]])
variants = {}
hf.logging.disable_progress_bar()
torch.manual_seed(0)
for family, all_changes in VARIANTS.items():
    for number, changes in enumerate(all_changes):
        folder = Path(f"{family}-{number}")
        config = configure(json.loads(Path(f"families/{family}/config.json").read_text()), changes)
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        model = getattr(hf, config["architectures"][0])(hf.AutoConfig.from_pretrained(folder)).eval()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter += 0.15 * torch.randn_like(parameter)
            model.save_pretrained(folder, save_original_format=changes != "stacked")
            if changes == "mxfp4":
                quantise(folder, model, config)
            log_probs = model(input_ids=ids, use_cache=False).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
        (folder / "config.json").write_text(json.dumps(config))
        variants[str(folder)] = {"changes": changes, "log_probs": log_probs[:, 0].tolist()}

model = hf.AutoModelForCausalLM.from_pretrained("families/mixtral")
routers = model(input_ids=ids[:, :-1], output_router_logits=True).router_logits
loss = sum(load_balancing_loss_func((logits,), model.num_experts, model.num_experts_per_tok) for logits in routers) / len(routers)
loss.backward()
save_file({name: it.grad for name, it in model.named_parameters() if it.grad is not None}, "balance.safetensors")
Path("output.json").write_text(json.dumps({"variants": variants, "balance": [loss.item()]}, default=lambda _: "absent"))
