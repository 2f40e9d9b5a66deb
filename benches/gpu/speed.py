"""How fast the GPU is, at Qwen2.5-0.5B's shape."""

import math
import re
import statistics
import sys
from pathlib import Path

from .inputs import QWEN_05B, SMALL, Sizes, config_file, prompts, random_model
from .machine import Machine, Step, json_lines, require

# A line of `rlhf doctor --time`: a name, microseconds, and the device's limit if that is known.
TIMED = re.compile(r"^  (\S.*?) +([\d.]+) +(?:([\d.]+) +\d+%|- +-) +([\d.]+) +([\d.]+)(.*)$", re.MULTILINE)


def shape(machine: Machine) -> Sizes:
    return SMALL if machine.small else QWEN_05B


def kernels(machine: Machine) -> None:
    """Each kernel, checked and timed at the model's shapes, and whole decoding steps."""
    smaller = ["--tokens", "64", "--decode", "8x64,16x200"] if machine.small else []
    config = config_file(machine, "shape", shape(machine))
    try:
        machine.run("kernels", *machine.doctor("--rounds", "4", "--model", config, "--time", *smaller))
    finally:
        log = machine.log("kernels")
        timings = {
            name: {"microseconds": float(time), "tflops": float(tflops), "gb_per_second": float(rate)}
            | ({"share_of_limit": round(float(limit) / float(time), 3)} if limit else {})
            | ({"note": note.strip()} if note else {})
            for name, time, limit, tflops, rate, note in TIMED.findall(log.read_text() if log.exists() else "")
        }
        decoding = {name: timings.pop(name) for name in list(timings) if name.startswith("decode")}
        machine.record(**{"decoding (target 0.6 of the limit)": decoding, "kernels": timings})


def workload(machine: Machine) -> tuple[Path, Path, int, int]:
    """The model, the prompts, the batch, and each response's tokens."""
    batch, new = (8, 16) if machine.small else (256, 512)
    return random_model(machine, "benchmark", shape(machine)), prompts(machine, 3 * batch), batch, new


def mean(steps: list[Step], name: str) -> float | None:
    """The first step warms up, so it counts only if it is alone."""
    values = [step[name] for step in steps[1:] or steps if name in step]
    return statistics.mean(values) if values else None


def benchmark(machine: Machine) -> None:
    """Online PPO with a critic and a KL loss, on fixed lengths.

    The reward is for a letter, so that the gradients are not zeros, which a GPU multiplies faster.
    """
    model, data, batch, new = workload(machine)
    settings = f"""model.path={model} data.train_files={data} data.batch_size={batch} data.shuffle=false trainer.steps=3
        actor.mini_batch_size={batch // 4} data.max_response_length={new} rollout.ignore_eos=true gpu.self_check=warn
        model.export_dtype=bfloat16 plugins.reward=regex:pattern=e --plugin gae --plugin low_var_kl"""
    try:
        machine.train("ours", settings)
    finally:
        steps = machine.steps("ours")
        names = sorted({name for step in steps for name in step if name.startswith(("timing_s/", "perf/"))})
        machine.record(steps=len(steps), **{name: mean(steps, name) for name in names})
        machine.record(**{"actor_mfu (target 0.45)": mean(steps, "perf/mfu/actor")})
    for step in steps:
        require(all(0 < step[f"{model}/grad_norm"] < math.inf for model in ["actor", "critic"]), "a gradient is wrong")
        require(step["response_length/mean"] == new, f"the responses have {step['response_length/mean']} tokens")
        require(abs(step["actor/kl_loss"]) < 0.01, f"the KL is {step['actor/kl_loss']}, at a rate of a millionth")
    require(len(steps) == 3 and "WRONG" not in machine.log("ours").read_text(), "it did not run on its own kernels")


def peer(machine: Machine) -> None:
    """The same in PyTorch. The steps that it finishes in time count."""
    model, data, batch, new = workload(machine)
    options = f"--model {model} --batch {batch} --mini-batch {batch // 4} --micro-batch 16 --max-new {new} --ignore-eos"
    try:
        machine.run("peer", sys.executable, "peers/torch_ppo.py", data, *options.split())
    finally:
        steps = json_lines(machine.log("peer"))
        ours, theirs = mean(machine.steps("ours"), "timing_s/step"), mean(steps, "timing_s/step")
        machine.record(steps=len(steps), **{name: mean(steps, name) for name in ["timing_s/step", "timing_s/gen"]})
        machine.record(**{"speed (target 4)": theirs / ours if ours and theirs else None})
