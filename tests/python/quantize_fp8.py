"""Stores tiny models in each FP8 format, as `CASE`, and what transformers dequantizes them to, as `CASE-wide`."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

Json = dict[str, Any]
# The rows and columns that share a scale. Zero stands for all.
Block = tuple[int, int]


def fine_grained(block: Block | None, **extra: str) -> Json:
    return {"quant_method": "fp8", "weight_block_size": block, **extra}


def compressed(strategy: str, **extra: Any) -> Json:
    weights = {"type": "float", "num_bits": 8, "symmetric": True, "strategy": strategy, **extra}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head"],
    }


# Each case's family, config, block, the model's type and the scales' type.
CASES: dict[str, tuple[str, Json, Block, torch.dtype, torch.dtype]] = {
    "blocks": ("deepseek_v3", fine_grained((2, 4)), (2, 4), torch.bfloat16, torch.float32),
    "float32": ("llama", fine_grained((4, 8)), (4, 8), torch.float32, torch.float32),
    "float16": ("qwen3_moe", fine_grained((4, 8)), (4, 8), torch.float16, torch.bfloat16),
    "static": ("mistral", fine_grained(None, activation_scheme="static"), (0, 0), torch.bfloat16, torch.bfloat16),
    "ue8m0": ("mixtral", fine_grained((4, 4), scale_fmt="ue8m0"), (4, 4), torch.bfloat16, torch.float8_e8m0fnu),
    "stacked": ("qwen3_moe", fine_grained((4, 4)), (4, 4), torch.bfloat16, torch.float32),
    "tensor": ("llama", compressed("tensor"), (0, 0), torch.bfloat16, torch.bfloat16),
    "channel": ("qwen3_moe", compressed("channel"), (1, 0), torch.bfloat16, torch.float32),
    "narrow-scales": ("qwen3_moe", compressed("channel"), (1, 0), torch.float32, torch.bfloat16),
    "ragged": ("llama", compressed("block", block_structure=[20, 24]), (20, 24), torch.bfloat16, torch.bfloat16),
}


def quantize(weight: torch.Tensor, block: Block, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns every finite e4m3 value at random, and random scales."""
    codes = torch.randint(256, weight.shape, dtype=torch.uint8)
    codes[codes % 128 == 127] = 0
    grid = [-(-size // (step or size)) for size, step in zip(weight.shape[-2:], block, strict=True)]
    scales = torch.exp2(-8 - 4 * torch.rand(*weight.shape[:-2], *grid))
    return codes.view(torch.float8_e4m3fn), scales.to(dtype)


def write_case(case: str) -> None:
    family, quantization, block, dtype, scale_dtype = CASES[case]
    model = hf.AutoModelForCausalLM.from_pretrained(f"families/{family}", dtype=dtype)
    model.save_pretrained(case, save_original_format=case != "stacked")
    tensors = load_file(f"{case}/model.safetensors")
    is_compressed = quantization["quant_method"] != "fp8"
    for name, weight in list(tensors.items()):
        if ".layers." not in name or weight.ndim < 2 or name.endswith(".gate.weight"):
            continue
        tensors[name], scales = quantize(weight, block, scale_dtype)
        if block == (0, 0):
            scales = scales.reshape((1,) if is_compressed else ())
            activations = "input_scale" if is_compressed else "activation_scale"
            tensors[name.removesuffix("weight") + activations] = scales.clone()
        tensors[name + ("_scale" if is_compressed else "_scale_inv")] = scales
    save_file(tensors, f"{case}/model.safetensors")

    path = Path(case, "config.json")
    config = json.loads(path.read_text())
    path.write_text(json.dumps({**config, "quantization_config": {**quantization, "dequantize": True}}))
    wide, report = hf.AutoModelForCausalLM.from_pretrained(case, output_loading_info=True)
    assert not report["missing_keys"], (case, report)
    state = wide.state_dict()
    # from_pretrained ignores the scales of stacked experts when it dequantizes, so its operation is called directly.
    for name in [name for name, weight in tensors.items() if weight.ndim == 3 and name in state]:
        stored = {"weight": tensors[name], "weight_scale_inv": tensors[f"{name}_scale_inv"]}
        state[name] = Fp8Dequantize(None).convert(stored)["weight"]
    model.load_state_dict(state)
    model.save_pretrained(f"{case}-wide")


torch.manual_seed(0)
for case in CASES:
    write_case(case)
Path("cases.json").write_text(json.dumps(list(CASES)))
