"""Whole models with experts, the delta rule, windows and sinks; and LoRA and asynchronous rollouts."""

import json
import shutil
from pathlib import Path

from .checks import share_of_update
from .inputs import prompts
from .machine import HERE, Machine, require

FAMILIES = ["qwen3_moe", "qwen3_5_moe", "gpt_oss", "gemma3", "deepseek_v3", "lfm2"]


def family_model(machine: Machine, family: str) -> Path:
    """A tiny model, from the recipes that families/README.md describes."""
    import numpy as np
    from safetensors.numpy import save_file

    folder = machine.work / family
    if folder.exists():
        return folder
    folder.mkdir()
    weights = {}
    for name, recipe in json.loads((HERE / "families" / family / "tensors.json").read_text()).items():
        if "seed" in recipe:
            counts = np.arange(1, np.prod(recipe["shape"]) + 1, dtype=np.uint64)
            bits = counts * np.uint64(0x9E3779B97F4A7C15) + np.uint64(recipe["seed"])
            for shift, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)]:
                bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
            values = ((bits >> np.uint64(48)) / 32768 - 1) * recipe["bound"]
        else:
            values = np.array(recipe["values"])
        weights[name] = values.astype(np.float32).reshape(recipe["shape"])
    save_file(weights, folder / "model.safetensors")
    for file in [HERE / "families" / family / "config.json", *(HERE / "models/llama").glob("tokenizer*.json")]:
        shutil.copy(file, folder)
    return folder


def online(machine: Machine, model: Path) -> str:
    return f"""model.path={model} data.train_files={prompts(machine, 16, 6)} data.batch_size=2 rollout.n=4
        data.max_response_length={8 if machine.small else 80} plugins.reward=regex:pattern=e --plugin grpo
        actor.entropy_coeff=0.1 actor.lr=1e-2 actor.eps=1e-2"""


def families(machine: Machine) -> None:
    """Each one's update against transformers' in float32, and its sampler against its trainer in bfloat16."""
    faults = []
    overrides = (HERE / "families/overrides.txt").read_text()
    for family in FAMILIES:
        model = family_model(machine, family)
        [step] = machine.train(f"{family}-update", f"{overrides} model.path={model}")
        cases = json.loads((HERE / "families" / family / "expected.json").read_text())
        [update] = [case for case in cases if case["name"] == "update"]
        for name, want in update["expected"]["metrics"].items():
            if abs(step[name] - want) > 1e-4 + 1e-4 * abs(want):
                faults.append(f"{family}: {name} is {step[name]}, not {want}")

        settings = f"{online(machine, model)} trainer.steps=1 precision=bfloat16 rollout.recompute_log_probs=true"
        [step] = machine.train(f"{family}-sampling", settings)
        gap = step["training/rollout_log_probs_diff_mean"]
        faults += [f"{family}: the sampler is off the trainer by {gap} on average"] if gap > 0.1 else []
        machine.record(**{f"{family}_gap": gap})
    require(not faults, "; ".join(faults))


def lora_and_lag(machine: Machine) -> None:
    """Three steps in float32 against the CPU's, which samples the same tokens."""
    model = family_model(machine, "qwen3_moe")
    shares = {}
    for name, more in [("lora", "model.lora_rank=4"), ("lag", "rollout.lag=1")]:
        settings = f"{online(machine, model)} trainer.steps=3 precision=float32 {more}"
        machine.train(name, settings)
        machine.train(f"{name}-cpu", f"{settings} device=cpu")
        shares[name] = share_of_update(machine.work / name / "model", machine.work / f"{name}-cpu/model", model)
        machine.record(share_of_update=shares)
    require(all(share < 1e-2 for share in shares.values()), f"an update is off: {shares}")
