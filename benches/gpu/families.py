"""The parts that test whole model families (MoE, delta rule, sliding windows, attention sinks), LoRA and asynchronous
rollouts.
"""

import json
import shutil
from pathlib import Path

from .checks import relative_update_error
from .inputs import prompts
from .harness import BUNDLE, Harness, require

FAMILIES = ["qwen3_moe", "qwen3_5_moe", "gpt_oss", "gemma3", "deepseek_v3", "lfm2"]


def family_model(harness: Harness, family: str) -> Path:
    """Builds a tiny model of the family, from the tensor recipes that families/README.md describes."""
    import numpy as np
    from safetensors.numpy import save_file

    folder = harness.work / family
    if folder.exists():
        return folder
    folder.mkdir()
    weights = {}
    for name, recipe in json.loads((BUNDLE / "families" / family / "tensors.json").read_text()).items():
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
    for file in [BUNDLE / "families" / family / "config.json", *(BUNDLE / "models/llama").glob("tokenizer*.json")]:
        shutil.copy(file, folder)
    return folder


def online_settings(harness: Harness, model: Path) -> str:
    return f"""model.path={model} data.train_files={prompts(harness, 16, 6)} data.batch_size=2 rollout.n=4
        data.max_response_length={8 if harness.small else 80} plugins.reward=regex:pattern=e --plugin grpo
        actor.entropy_coeff=0.1 actor.lr=1e-2 actor.eps=1e-2"""


def families(harness: Harness) -> None:
    """Compares each family's float32 update with transformers', and its bfloat16 sampler with its trainer."""
    faults = []
    overrides = (BUNDLE / "families/overrides.txt").read_text()
    for family in FAMILIES:
        model = family_model(harness, family)
        [step] = harness.train(f"{family}-update", f"{overrides} model.path={model}")
        cases = json.loads((BUNDLE / "families" / family / "expected.json").read_text())
        [update] = [case for case in cases if case["name"] == "update"]
        for name, want in update["expected"]["metrics"].items():
            if abs(step[name] - want) > 1e-4 + 1e-4 * abs(want):
                faults.append(f"{family}: {name} is {step[name]}, not {want}")

        settings = (
            f"{online_settings(harness, model)} trainer.steps=1 precision=bfloat16 rollout.recompute_log_probs=true"
        )
        [step] = harness.train(f"{family}-sampling", settings)
        gap = step["training/rollout_log_probs_diff_mean"]
        if gap > 0.1:
            faults.append(f"{family}: the sampler is off the trainer by {gap} on average")
        harness.record(**{f"{family}_gap": gap})
    require(not faults, "; ".join(faults))


def lora_and_lag(harness: Harness) -> None:
    """Compares three float32 steps with the same steps on the CPU, which samples the same tokens."""
    model = family_model(harness, "qwen3_moe")
    shares = {}
    for name, more in [("lora", "model.lora_rank=4"), ("lag", "rollout.lag=1")]:
        settings = f"{online_settings(harness, model)} trainer.steps=3 precision=float32 {more}"
        harness.train(name, settings)
        harness.train(f"{name}-cpu", f"{settings} device=cpu")
        shares[name] = relative_update_error(harness.work / name / "model", harness.work / f"{name}-cpu/model", model)
        harness.record(share_of_update=shares)
    require(all(share < 1e-2 for share in shares.values()), f"an update is off: {shares}")
