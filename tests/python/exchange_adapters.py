"""Loads each run's adapter through peft's Auto class, and saves new peft adapters for the same base model.

It reads the runs and some tokens from input.json, and writes every adapter's log-probabilities to output.json.
"""

import json
import re
from pathlib import Path

import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText


def log_probs(model):
    logits = model.eval()(input_ids=ids, use_cache=False).logits
    return logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].tolist()


def load_base(path):
    is_mistral3 = json.loads(Path(path, "config.json").read_text())["model_type"] == "mistral3"
    auto_class = AutoModelForImageTextToText if is_mistral3 else AutoModelForCausalLM
    return auto_class.from_pretrained(path, dtype=torch.float32)


def configs(base):
    """The pattern selects the language model's output projections, which every family has."""
    is_mamba = base.config.model_type == "nemotron_h"  # peft refuses its `out_proj`, and so `all-linear` too
    outputs = r".*\.o_proj" if is_mamba else r"(?!.*vis).*\.(o_proj|out_proj)"
    names = [name for name, _ in base.named_parameters() if "vis" not in name]
    embedding = next(name.split(".")[-2] for name in names if re.search(r"\.(embed_tokens|embeddings)\.", name))
    yield "outputs", {"target_modules": outputs, "rank_pattern": {r"0\..*_proj": 3}, "alpha_pattern": {r"1\..*_proj": 5}}
    yield "head", {"target_modules": f"{outputs}|lm_head", "modules_to_save": [embedding]}
    yield "tied", {"target_modules": outputs, "modules_to_save": [embedding, "lm_head"], "ensure_weight_tying": True}
    yield "norm", {"target_modules": outputs, "modules_to_save": ["norm"], "alpha_pattern": {"o_proj.weight": 30}}
    if not hasattr(base.config, "vision_config") and not is_mamba:
        yield "all", {"target_modules": "all-linear"}
    stacked = sorted({name.split(".")[-1] for name in names if re.search(r"\.experts\.\w+_proj$", name)})
    if stacked:
        yield "experts", {"target_modules": outputs, "target_parameters": [f"experts.{name}" for name in stacked]}
        alphas = {"experts": 30, stacked[-1]: 5}
        layers = sorted({name.split(".experts.")[0] for name in names if ".experts." in name})
        one_each = [f"{layer}.experts.{name}" for layer, name in zip(layers, reversed(stacked), strict=False)]
        yield "mixed", {"target_modules": [], "target_parameters": one_each, "alpha_pattern": alphas}
        for name in stacked:
            yield name, {"target_modules": [], "target_parameters": [f"experts.{name}"]}


def save_separate_experts(base_path, folder):
    """Writes an adapter as peft did with transformers 4, where each expert was a module."""
    stored = load_file(Path(base_path, "model.safetensors"))
    tensors = {}
    for name, weight in stored.items():
        if re.search(r"\.experts\.\d+\.|o_proj", name):
            module = "base_model.model." + name.removesuffix(".weight")
            tensors[f"{module}.lora_A.weight"] = torch.randn(2, weight.shape[1]) / 8
            tensors[f"{module}.lora_B.weight"] = torch.randn(weight.shape[0], 2) / 8
    targets = sorted({name.split(".")[-3] for name in tensors})
    config = LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=targets, base_model_name_or_path=base_path)
    config.alpha_pattern = {"down_proj|w2": 20}
    config.save_pretrained(folder)
    save_file(tensors, Path(folder, "adapter_model.safetensors"))


given = json.loads(Path("input.json").read_text())
found = {}
ids = torch.tensor([given["tokens"]])
torch.manual_seed(0)
torch.set_grad_enabled(False)
for run in given["runs"]:
    base_path = json.loads(Path(run, "adapter/adapter_config.json").read_text())["base_model_name_or_path"]
    for ours in (f"{run}/adapter", f"{run}-head/adapter"):
        if run == "ministral3":  # transformers has no causal language model class for it
            model = PeftModel.from_pretrained(load_base(base_path), ours)
        else:
            model = AutoPeftModelForCausalLM.from_pretrained(ours, dtype=torch.float32)
        found[ours] = log_probs(model)
    found[f"{run}-head/model"] = found[f"{run}-head/adapter"]
    for name, options in configs(load_base(base_path)):
        theirs = get_peft_model(load_base(base_path), LoraConfig(task_type="CAUSAL_LM", r=2, **options))
        for parameter in theirs.parameters():
            if parameter.requires_grad:
                parameter += torch.randn_like(parameter) / 20
        theirs.save_pretrained(f"{run}-their-{name}")
        found[f"{run}-their-{name}"] = log_probs(theirs)
    if run in ("qwen3_moe", "mixtral"):
        save_separate_experts(base_path, f"{run}-separate")
        found[f"{run}-separate"] = log_probs(PeftModel.from_pretrained(load_base(base_path), f"{run}-separate"))
Path("output.json").write_text(json.dumps(found))
