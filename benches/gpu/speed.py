"""The parts that measure speed on the GPU, with Qwen2.5-0.5B's shape and with Qwen3-8B's layers."""

import math
import re
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

from .inputs import QWEN3_8B_LAYERS, QWEN_05B, SMALL, ModelConfig, config_file, prompts, random_model
from .harness import Failed, Harness, Skipped, StepMetrics, json_lines, require

# Matches a line of `rlhf doctor --time`: the name, the microseconds, the device's limit if known, TFLOP/s and GB/s.
TIMED = re.compile(r"^  (\S.*?) +([\d.]+) +(?:([\d.]+) +\d+%|- +-) +([\d.]+) +([\d.]+)(.*)$", re.MULTILINE)

# Each model config, with the target for the actor's MFU on an H100.
SHAPES = {"05b": (QWEN_05B, 0.35), "8b_layers": (QWEN3_8B_LAYERS, 0.45)}


def shapes(harness: Harness) -> list[str]:
    """Returns the shapes to measure. With --small they would be identical, so only one is used."""
    return ["05b"] if harness.small else list(SHAPES)


def sizes_of(harness: Harness, shape: str) -> ModelConfig:
    return SMALL if harness.small else SHAPES[shape][0]


def kernels(harness: Harness) -> None:
    """Checks and times each kernel and whole decode steps, at both shapes. Attention is also timed at 8k tokens."""
    smaller = ["--tokens", "64", "--decode", "8x64,16x200"] if harness.small else []
    failures = []
    for shape in shapes(harness):
        config = config_file(harness, f"shape-{shape}", sizes_of(harness, shape))
        try:
            harness.run(
                f"kernels-{shape}", *harness.doctor_command("--rounds", "4", "--model", config, "--time", *smaller)
            )
        except Failed as failure:
            failures.append(str(failure))
        log = harness.log(f"kernels-{shape}")
        timings = {
            name: {"microseconds": float(time), "tflops": float(tflops), "gb_per_second": float(rate)}
            | ({"share_of_limit": round(float(limit) / float(time), 3)} if limit else {})
            | ({"note": note.strip()} if note else {})
            for name, time, limit, tflops, rate, note in TIMED.findall(log.read_text() if log.exists() else "")
        }
        decoding = {name: timings.pop(name) for name in list(timings) if name.startswith("decode")}
        harness.record(**{shape: {"decoding (target 0.6 of the limit)": decoding, "kernels": timings}})
    require(not failures, "\n".join(failures))


class Workload(NamedTuple):
    model: Path
    prompts: Path
    batch_size: int
    response_length: int


def workload(harness: Harness, shape: str) -> Workload:
    batch_size = 8 if harness.small else 256
    return Workload(
        model=random_model(harness, shape, sizes_of(harness, shape)),
        prompts=prompts(harness, 3 * batch_size),
        batch_size=batch_size,
        response_length=16 if harness.small else 512,
    )


def gsm8k(harness: Harness) -> None:
    """Runs the GSM8K PPO recipe on real data, with the kernel self-check on.

    A random model solves no problem, so a second reward pays for the letter e. Otherwise every gradient would be zero.
    """
    if not harness.gsm8k:
        raise Skipped("it needs --gsm8k")
    sizes = "data.batch_size=4 actor.mini_batch_size=4 data.max_response_length=8" if harness.small else ""
    settings = f"""gsm8k-ppo.yaml --plugin gae --plugin low_var_kl gpu.self_check=fatal trainer.steps=2 critic.warmup=0
        model.path={random_model(harness, "05b", sizes_of(harness, "05b"))} actor.epochs=1 data.val_files=[]
        data.train_files={harness.gsm8k / "train.parquet"} checkpoint.every=null model.export_dtype=bfloat16 {sizes}
        plugins.reward=[gsm8k,regex:pattern=e]"""
    steps = harness.train("gsm8k", settings)
    harness.record(**speeds(steps))
    require(len(steps) == 2 and all(0 < step["critic/grad_norm"] < math.inf for step in steps), "a gradient is wrong")


def mean(steps: list[StepMetrics], name: str) -> float | None:
    """Averages a metric over the steps. The first step is a warm-up, and counts only if it is the only one."""
    values = [step[name] for step in steps[1:] or steps if name in step]
    return statistics.mean(values) if values else None


def speeds(steps: list[StepMetrics]) -> dict[str, float | None]:
    names = sorted({name for step in steps for name in step if name.startswith(("timing_s/", "perf/"))})
    return {"steps": len(steps)} | {name: mean(steps, name) for name in names}


def benchmark(harness: Harness) -> None:
    """Times online PPO with a critic and a KL loss, at a fixed response length.

    The reward is for the letter e, so that the gradients are not zero. A GPU multiplies zeros faster.
    """
    for shape in shapes(harness):
        target = SHAPES[shape][1]
        model, data, batch, length = workload(harness, shape)
        settings = f"""model.path={model} data.train_files={data} data.batch_size={batch} data.shuffle=false
            trainer.steps=3 actor.mini_batch_size={batch // 4} data.max_response_length={length} rollout.ignore_eos=true
            gpu.self_check=warn model.export_dtype=bfloat16 plugins.reward=regex:pattern=e --plugin gae
            --plugin low_var_kl"""
        try:
            harness.train(f"ours-{shape}", settings)
        finally:
            steps = harness.steps(f"ours-{shape}")
            harness.record(**{shape: speeds(steps) | {f"actor_mfu (target {target})": mean(steps, "perf/mfu/actor")}})
        for step in steps:
            require(
                all(0 < step[f"{role}/grad_norm"] < math.inf for role in ["actor", "critic"]), "a gradient is wrong"
            )
            require(step["response_length/mean"] == length, f"the responses have {step['response_length/mean']} tokens")
            require(
                abs(step["actor/kl_loss"]) < 0.01,
                f"the KL is {step['actor/kl_loss']}, too high for a learning rate of 1e-6",
            )
        log = harness.log(f"ours-{shape}").read_text()
        require(len(steps) == 3 and "WRONG" not in log, "it did not run on its own kernels")


def peer(harness: Harness) -> None:
    """Times the same workload in PyTorch, at the 0.5B shape. The steps that finish before the deadline are used."""
    model, data, batch, length = workload(harness, "05b")
    options = f"""--model {model} --batch {batch} --mini-batch {batch // 4} --micro-batch 16 --max-new {length}
        --ignore-eos"""
    try:
        harness.run("peer", sys.executable, "peers/torch_ppo.py", data, *options.split())
    finally:
        steps = json_lines(harness.log("peer"))
        ours = mean(harness.steps("ours-05b"), "timing_s/step")
        theirs = mean(steps, "timing_s/step")
        harness.record(steps=len(steps), **{name: mean(steps, name) for name in ["timing_s/step", "timing_s/gen"]})
        harness.record(**{"speed (target 4)": theirs / ours if ours and theirs else None})
