"""Whether the GPU's results are right."""

import json
import math
import re
import shutil
import statistics
from pathlib import Path

from .inputs import QWEN3_SMALL, SMALL, prompts, random_model
from .machine import HERE, Failed, Machine, Skipped, require

# What the doctor reports beside the kernels' operations.
NOT_KERNELS = {"nccl", "offloading", "pageable_uploads", "setup"}


def errors(got: Path, want: Path, start: Path) -> list[tuple[float, float]]:
    """For each tensor, how far it is from the one wanted, and how far that moved."""
    from safetensors.torch import load_file

    ours, theirs, before = (load_file(it / "model.safetensors" if it.is_dir() else it) for it in (got, want, start))
    return [
        (float(ours[name].double().dist(tensor.double())), float(before[name].double().dist(tensor.double())))
        for name, tensor in theirs.items()
    ]


def share_of_update(got: Path, want: Path, start: Path) -> float:
    """The same over all tensors together, as a share."""
    pairs = errors(got, want, start)
    return math.sqrt(sum(error**2 for error, _ in pairs) / sum(moved**2 for _, moved in pairs))


def rebuild(machine: Machine) -> None:
    """Compiles the kernels in cuda/, for every later part to load."""
    image = machine.work / "kernels.fatbin"
    machine.run("nvcc", "nvcc", "--options-file", "cuda/nvcc-options", "cuda/all.cu", "-o", image)
    machine.kernels = None if machine.cpu else image


def doctor(machine: Machine) -> None:
    """Later parts use the reference for each kernel that is wrong, so that they still tell of the others."""
    from_driver = shutil.which("nvidia-smi") and machine.run("nvidia-smi", "nvidia-smi", "-L")
    machine.record(gpus=(from_driver or "").splitlines())
    try:
        machine.run("doctor", *machine.doctor("--rounds", "4"))
    finally:
        report = machine.log("doctor").read_text(errors="replace")
        machine.wrong |= set(re.findall(r"WRONG (\w+) +(?:differs|gives|fails|crashes|hangs)", report)) - NOT_KERNELS
        machine.record(wrong_kernels=sorted(machine.wrong), nccl_on_one_rank="is right through NCCL" in report)
    if len((from_driver or "").splitlines()) > 1 and shutil.which("mpirun"):
        machine.run("doctor-ranks", *machine.doctor("--only", "nccl", "--ranks", "2"))
        machine.record(nccl_on_two_ranks=True)


def reference_step(machine: Machine) -> None:
    """verl's PPO step in float32, to the tolerances of the reference tests."""
    folder = HERE / "ppo_step"
    for run, more in [("resident", ""), ("offloaded", "actor.param_offload=true actor.optimizer_offload=true")]:
        [step] = machine.train(run, f"{(folder / 'overrides.txt').read_text()} precision=float32 {more}")
        share = max(
            error / moved
            for got, role, start in [("model", "actor", "llama"), ("critic", "critic", "llama_critic")]
            for error, moved in errors(
                machine.work / run / got, folder / f"{role}_after.safetensors", HERE / "models" / start
            )
        )
        machine.record(**{f"{run}_share_of_update": share})
        require(share <= 1e-3, f"a tensor is off by {share:.2g} of its update")
        for name, want in json.loads((folder / "expected.json").read_text())[0]["expected"]["metrics"].items():
            require(abs(step[name] - want) <= 1e-4 + 1e-3 * abs(want), f"{name} is {step[name]}, not {want}")


def bfloat16_step(machine: Machine) -> None:
    """An update against float32's: Qwen2 with heads of 64, and Qwen3 with heads of 128."""
    shares = {}
    for name, sizes in [("qwen2", SMALL), ("qwen3", QWEN3_SMALL)]:
        model = random_model(machine, name, sizes)
        offline = f"model.path={model} data.train_files=ppo_step/trajectories.parquet data.batch_size=8 trainer.steps=1"
        for precision in ["float32", "bfloat16"]:
            # With so large an epsilon, Adam's step follows the gradient and not its signs.
            adam = "actor.lr=1e-2 actor.eps=1 actor.weight_decay=0"
            machine.train(f"{name}-{precision}", f"{offline} {adam} precision={precision}")
        got, want = (machine.work / f"{name}-{precision}/model" for precision in ["bfloat16", "float32"])
        shares[name] = share_of_update(got, want, model)
        machine.record(share_of_update=shares)
    require(all(share < 0.05 for share in shares.values()), f"an update is off: {shares}")


def sampling(machine: Machine) -> None:
    """The sampler against the trainer, with end tokens, long contexts, and a cache that runs out."""
    gaps, terms, limit = {}, 60 if machine.small else 1600, 48 if machine.small else 2048
    for name, sizes in [("qwen2", SMALL), ("qwen3", QWEN3_SMALL)]:
        settings = f"""model.path={random_model(machine, name, sizes)} data.train_files={prompts(machine, 8, terms)}
            data.batch_size=4 rollout.n={2 if machine.small else 16} trainer.steps=2 data.max_prompt_length=16384
            data.max_response_length={limit} rollout.recompute_log_probs=true precision=bfloat16
            rollout.gpu_memory_utilization=0.001 plugins.reward=regex:pattern=e --plugin grpo"""
        steps = machine.train(f"{name}-sampling", settings)
        gaps[name] = max(step["training/rollout_log_probs_diff_max"] for step in steps)
        shown = ["prompt_length/max", "response_length/min", "response_length/max", "perf/sampling/preemptions"]
        machine.record(gap=gaps, **{name: {metric: steps[-1][metric] for metric in shown}})
        require(machine.small or steps[-1]["response_length/min"] < limit, "no response met an end token")
    require(all(gap < 0.1 for gap in gaps.values()), f"the sampler's log-probabilities are off the trainer's: {gaps}")


def learning(machine: Machine) -> None:
    """PPO teaches random weights to begin with a digit."""
    settings = f"""model.path={random_model(machine, "qwen2", SMALL)} data.train_files={prompts(machine, 64, 6)}
        data.batch_size=64 data.max_response_length=2 trainer.steps=20 actor.lr=1e-3 critic.lr=1e-3
        plugins.reward=regex:pattern=^\\d --plugin gae --plugin low_var_kl"""
    try:
        machine.train("learning", settings)
    finally:
        rewards = [step["critic/score/mean"] for step in machine.steps("learning")]
        machine.record(rewards=rewards)
    first, last = statistics.mean(rewards[:3]), statistics.mean(rewards[-3:])
    require(first < 0.3 and last > 0.7, f"the reward went from {first:.2f} to {last:.2f}")


def kernel_names() -> list[str]:
    """Of all our kernels. One that a macro defines for several sizes gives the start of their names."""
    sources = "".join(path.read_text() for path in sorted((HERE / "cuda").glob("*.cuh")))
    return re.findall(r"^ *KERNEL (?:__launch_bounds__\(\w+\) )?(\w+)", sources, re.MULTILINE)


def sanitizer(machine: Machine) -> None:
    program = shutil.which("compute-sanitizer", path=machine.env["PATH"])
    if machine.cpu or not program:
        raise Skipped("it needs a GPU and compute-sanitizer")
    # NCCL probes for kernels and ignores the errors, which the sanitizer would count. The doctor's checks run in a
    # child process.
    options = ["--report-api-errors", "no", "--target-processes", "all", "--error-exitcode", "1"]
    only_ours = [word for kernel in kernel_names() for word in ["--kernel-name", f"kns={kernel}"]]
    for tool, more in [("memcheck", []), ("racecheck", only_ours)]:
        try:
            machine.run(tool, program, "--tool", tool, *options, *more, *machine.doctor("--rounds", "4", timeout=600))
        except Failed:
            if machine.log(tool).exists() and "Device not supported" in machine.log(tool).read_text(errors="replace"):
                raise Skipped("compute-sanitizer does not support this device") from None
            raise
        machine.record(**{tool: "clean"})
