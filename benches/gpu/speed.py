"""How fast the GPU is, at Qwen2.5-0.5B's shape and at that of Qwen3-8B's layers."""

import math
import re
import statistics
import sys
from pathlib import Path

from .inputs import QWEN3_8B_LAYERS, QWEN_05B, SMALL, Sizes, config_file, prompts, random_model
from .machine import Failed, Machine, Skipped, Step, json_lines, require

# A line of `rlhf doctor --time`: a name, microseconds, and the device's limit if that is known.
TIMED = re.compile(r"^  (\S.*?) +([\d.]+) +(?:([\d.]+) +\d+%|- +-) +([\d.]+) +([\d.]+)(.*)$", re.MULTILINE)

# Each with the target for the actor's MFU on an H100.
SHAPES = {"05b": (QWEN_05B, 0.35), "8b_layers": (QWEN3_8B_LAYERS, 0.45)}


def shapes(machine: Machine) -> list[str]:
    """With tiny sizes, the two would be the same."""
    return ["05b"] if machine.small else list(SHAPES)


def sizes_of(machine: Machine, shape: str) -> Sizes:
    return SMALL if machine.small else SHAPES[shape][0]


def kernels(machine: Machine) -> None:
    """Each kernel, checked and timed at both shapes, and whole decoding steps. Attention is also timed at 8k."""
    smaller = ["--tokens", "64", "--decode", "8x64,16x200"] if machine.small else []
    failures = []
    for shape in shapes(machine):
        config = config_file(machine, f"shape-{shape}", sizes_of(machine, shape))
        try:
            machine.run(f"kernels-{shape}", *machine.doctor("--rounds", "4", "--model", config, "--time", *smaller))
        except Failed as failure:
            failures.append(str(failure))
        log = machine.log(f"kernels-{shape}")
        timings = {
            name: {"microseconds": float(time), "tflops": float(tflops), "gb_per_second": float(rate)}
            | ({"share_of_limit": round(float(limit) / float(time), 3)} if limit else {})
            | ({"note": note.strip()} if note else {})
            for name, time, limit, tflops, rate, note in TIMED.findall(log.read_text() if log.exists() else "")
        }
        decoding = {name: timings.pop(name) for name in list(timings) if name.startswith("decode")}
        machine.record(**{shape: {"decoding (target 0.6 of the limit)": decoding, "kernels": timings}})
    require(not failures, "\n".join(failures))


def workload(machine: Machine, shape: str) -> tuple[Path, Path, int, int]:
    """The model, the prompts, the batch, and each response's tokens."""
    batch, new = (8, 16) if machine.small else (256, 512)
    return random_model(machine, shape, sizes_of(machine, shape)), prompts(machine, 3 * batch), batch, new


def gsm8k(machine: Machine) -> None:
    """The main job's recipe on real rows, with the self-check on. Random weights solve none, so a letter is rewarded
    too, or no gradient would differ from zero."""
    if not machine.gsm8k:
        raise Skipped("it needs --gsm8k")
    sizes = "data.batch_size=4 actor.mini_batch_size=4 data.max_response_length=8" if machine.small else ""
    settings = f"""gsm8k-ppo.yaml --plugin gae --plugin low_var_kl gpu.self_check=fatal trainer.steps=2 critic.warmup=0
        model.path={random_model(machine, "05b", sizes_of(machine, "05b"))} actor.epochs=1 data.val_files=[]
        data.train_files={machine.gsm8k / "train.parquet"} checkpoint.every=null model.export_dtype=bfloat16 {sizes}
        plugins.reward=[gsm8k,regex:pattern=e]"""
    steps = machine.train("gsm8k", settings)
    machine.record(**speeds(steps))
    require(len(steps) == 2 and all(0 < step["critic/grad_norm"] < math.inf for step in steps), "a gradient is wrong")


def mean(steps: list[Step], name: str) -> float | None:
    """The first step warms up, so it counts only if it is alone."""
    values = [step[name] for step in steps[1:] or steps if name in step]
    return statistics.mean(values) if values else None


def speeds(steps: list[Step]) -> dict[str, float | None]:
    names = sorted({name for step in steps for name in step if name.startswith(("timing_s/", "perf/"))})
    return {"steps": len(steps)} | {name: mean(steps, name) for name in names}


def benchmark(machine: Machine) -> None:
    """Online PPO with a critic and a KL loss, on fixed lengths.

    The reward is for a letter, so that the gradients are not zeros, which a GPU multiplies faster.
    """
    for shape in shapes(machine):
        target = SHAPES[shape][1]
        model, data, batch, new = workload(machine, shape)
        settings = f"""model.path={model} data.train_files={data} data.batch_size={batch} data.shuffle=false
            trainer.steps=3 actor.mini_batch_size={batch // 4} data.max_response_length={new} rollout.ignore_eos=true
            gpu.self_check=warn model.export_dtype=bfloat16 plugins.reward=regex:pattern=e --plugin gae
            --plugin low_var_kl"""
        try:
            machine.train(f"ours-{shape}", settings)
        finally:
            steps = machine.steps(f"ours-{shape}")
            machine.record(**{shape: speeds(steps) | {f"actor_mfu (target {target})": mean(steps, "perf/mfu/actor")}})
        for step in steps:
            require(all(0 < step[f"{role}/grad_norm"] < math.inf for role in ["actor", "critic"]), "a gradient is wrong")
            require(step["response_length/mean"] == new, f"the responses have {step['response_length/mean']} tokens")
            require(abs(step["actor/kl_loss"]) < 0.01, f"the KL is {step['actor/kl_loss']}, at a rate of a millionth")
        log = machine.log(f"ours-{shape}").read_text()
        require(len(steps) == 3 and "WRONG" not in log, "it did not run on its own kernels")


def peer(machine: Machine) -> None:
    """The same in PyTorch, at 0.5B. The steps that it finishes in time count."""
    model, data, batch, new = workload(machine, "05b")
    options = f"--model {model} --batch {batch} --mini-batch {batch // 4} --micro-batch 16 --max-new {new} --ignore-eos"
    try:
        machine.run("peer", sys.executable, "peers/torch_ppo.py", data, *options.split())
    finally:
        steps = json_lines(machine.log("peer"))
        ours, theirs = mean(machine.steps("ours-05b"), "timing_s/step"), mean(steps, "timing_s/step")
        machine.record(steps=len(steps), **{name: mean(steps, name) for name in ["timing_s/step", "timing_s/gen"]})
        machine.record(**{"speed (target 4)": theirs / ours if ours and theirs else None})
