"""The parts that test whether results on the GPU are correct."""

import json
import math
import re
import shutil
import statistics
from pathlib import Path

from .inputs import QWEN3_SMALL, SMALL, prompts, random_model
from .harness import BUNDLE, Failed, Harness, Skipped, require

# The checks of `rlhf doctor` that are not kernel operations.
NOT_KERNELS = {"nccl", "offloading", "pageable_uploads", "setup"}


def tensor_errors(got: Path, want: Path, start: Path) -> list[tuple[float, float]]:
    """Returns two L2 distances for each tensor: from `got` to `want`, and from `start` to `want`."""
    from safetensors.torch import load_file

    ours, theirs, before = (load_file(it / "model.safetensors" if it.is_dir() else it) for it in (got, want, start))
    return [
        (float(ours[name].double().dist(tensor.double())), float(before[name].double().dist(tensor.double())))
        for name, tensor in theirs.items()
    ]


def relative_update_error(got: Path, want: Path, start: Path) -> float:
    """Returns the distance from `got` to `want` over all tensors, as a fraction of the size of the update."""
    pairs = tensor_errors(got, want, start)
    return math.sqrt(sum(error**2 for error, _ in pairs) / sum(moved**2 for _, moved in pairs))


def rebuild(harness: Harness) -> None:
    """Compiles the kernels in cuda/ with nvcc. All later parts load the result."""
    image = harness.work / "kernels.fatbin"
    harness.run("nvcc", "nvcc", "--options-file", "cuda/nvcc-options", "cuda/all.cu", "-o", image)
    harness.kernels = None if harness.cpu else image


def doctor(harness: Harness) -> None:
    """Checks each kernel. Later parts replace faulty kernels with the reference, so that they still test the others."""
    from_driver = shutil.which("nvidia-smi") and harness.run("nvidia-smi", "nvidia-smi", "-L")
    harness.record(gpus=(from_driver or "").splitlines())
    try:
        harness.run("doctor", *harness.doctor_command("--rounds", "4"))
    finally:
        report = harness.log("doctor").read_text(errors="replace")
        harness.faulty_kernels |= (
            set(re.findall(r"WRONG (\w+) +(?:differs|gives|fails|crashes|hangs)", report)) - NOT_KERNELS
        )
        harness.record(wrong_kernels=sorted(harness.faulty_kernels), nccl_on_one_rank="is right through NCCL" in report)
    if len((from_driver or "").splitlines()) > 1 and shutil.which("mpirun"):
        harness.run("doctor-ranks", *harness.doctor_command("--only", "nccl", "--ranks", "2"))
        harness.record(nccl_on_two_ranks=True)


def reference_step(harness: Harness) -> None:
    """Compares a float32 PPO step with verl's, within the tolerances of the reference tests."""
    folder = BUNDLE / "ppo_step"
    for run, more in [("resident", ""), ("offloaded", "actor.param_offload=true actor.optimizer_offload=true")]:
        [step] = harness.train(run, f"{(folder / 'overrides.txt').read_text()} precision=float32 {more}")
        share = max(
            error / moved
            for got, role, start in [("model", "actor", "llama"), ("critic", "critic", "llama_critic")]
            for error, moved in tensor_errors(
                harness.work / run / got, folder / f"{role}_after.safetensors", BUNDLE / "models" / start
            )
        )
        harness.record(**{f"{run}_share_of_update": share})
        require(share <= 1e-3, f"a tensor is off by {share:.2g} of its update")
        for name, want in json.loads((folder / "expected.json").read_text())[0]["expected"]["metrics"].items():
            require(abs(step[name] - want) <= 1e-4 + 1e-3 * abs(want), f"{name} is {step[name]}, not {want}")


def bfloat16_step(harness: Harness) -> None:
    """Compares a bfloat16 update with a float32 one, for Qwen2 (head size 64) and Qwen3 (head size 128)."""
    shares = {}
    for name, sizes in [("qwen2", SMALL), ("qwen3", QWEN3_SMALL)]:
        model = random_model(harness, name, sizes)
        offline = f"model.path={model} data.train_files=ppo_step/trajectories.parquet data.batch_size=8 trainer.steps=1"
        for precision in ["float32", "bfloat16"]:
            # With this large epsilon, Adam's step is proportional to the gradient instead of to its sign.
            adam = "actor.lr=1e-2 actor.eps=1 actor.weight_decay=0"
            harness.train(f"{name}-{precision}", f"{offline} {adam} precision={precision}")
        got, want = (harness.work / f"{name}-{precision}/model" for precision in ["bfloat16", "float32"])
        shares[name] = relative_update_error(got, want, model)
        harness.record(share_of_update=shares)
    require(all(share < 0.05 for share in shares.values()), f"an update is off: {shares}")


def sampling(harness: Harness) -> None:
    """Compares the sampler's log-probabilities with the trainer's, with EOS tokens, long contexts and preemption."""
    gaps = {}
    terms = 60 if harness.small else 1600
    limit = 48 if harness.small else 2048
    for name, sizes in [("qwen2", SMALL), ("qwen3", QWEN3_SMALL)]:
        settings = f"""model.path={random_model(harness, name, sizes)} data.train_files={prompts(harness, 8, terms)}
            data.batch_size=4 rollout.n={2 if harness.small else 16} trainer.steps=2 data.max_prompt_length=16384
            data.max_response_length={limit} rollout.recompute_log_probs=true precision=bfloat16
            rollout.gpu_memory_utilization=0.001 plugins.reward=regex:pattern=e --plugin grpo"""
        steps = harness.train(f"{name}-sampling", settings)
        gaps[name] = max(step["training/rollout_log_probs_diff_max"] for step in steps)
        shown = ["prompt_length/max", "response_length/min", "response_length/max", "perf/sampling/preemptions"]
        harness.record(gap=gaps, **{name: {metric: steps[-1][metric] for metric in shown}})
        require(harness.small or steps[-1]["response_length/min"] < limit, "no response met an end token")
    require(all(gap < 0.1 for gap in gaps.values()), f"the sampler's log-probabilities are off the trainer's: {gaps}")


def learning(harness: Harness) -> None:
    """Checks that PPO teaches a randomly initialised model to start its response with a digit."""
    settings = f"""model.path={random_model(harness, "qwen2", SMALL)} data.train_files={prompts(harness, 64, 6)}
        data.batch_size=64 data.max_response_length=2 trainer.steps=20 actor.lr=1e-3 critic.lr=1e-3
        plugins.reward=regex:pattern=^\\d --plugin gae --plugin low_var_kl"""
    try:
        harness.train("learning", settings)
    finally:
        rewards = [step["critic/score/mean"] for step in harness.steps("learning")]
        harness.record(rewards=rewards)
    first = statistics.mean(rewards[:3])
    last = statistics.mean(rewards[-3:])
    require(first < 0.3 and last > 0.7, f"the reward went from {first:.2f} to {last:.2f}")


def kernel_names() -> list[str]:
    """Returns the names of rlhf's kernels. A macro that defines one for several sizes gives their common prefix."""
    sources = "".join(path.read_text() for path in sorted((BUNDLE / "cuda").glob("*.cuh")))
    return re.findall(r"^ *KERNEL (?:__launch_bounds__\(\w+\) )?(\w+)", sources, re.MULTILINE)


def sanitizer(harness: Harness) -> None:
    """Runs the kernel checks under compute-sanitizer's memcheck and racecheck."""
    program = shutil.which("compute-sanitizer", path=harness.env["PATH"])
    if harness.cpu or not program:
        raise Skipped("it needs a GPU and compute-sanitizer")
    # NCCL probes for kernels and ignores the errors, which the sanitizer would count. The doctor's checks run in a
    # child process.
    options = ["--report-api-errors", "no", "--target-processes", "all", "--error-exitcode", "1"]
    only_ours = [word for kernel in kernel_names() for word in ["--kernel-name", f"kns={kernel}"]]
    for tool, more in [("memcheck", []), ("racecheck", only_ours)]:
        try:
            harness.run(
                tool, program, "--tool", tool, *options, *more, *harness.doctor_command("--rounds", "4", timeout=600)
            )
        except Failed:
            if harness.log(tool).exists() and "Device not supported" in harness.log(tool).read_text(errors="replace"):
                raise Skipped("compute-sanitizer does not support this device") from None
            raise
        harness.record(**{tool: "clean"})
