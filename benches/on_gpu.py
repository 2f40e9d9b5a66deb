#!/usr/bin/env python3
"""Tests and measures rlhf on a GPU, within eight minutes. It runs in the folder that `scripts/cuda bundle` packs.

It needs CUDA 13, PyTorch, transformers and pyarrow, and no network. Each part's log and results.json go to --out.
"""

import argparse
import json
import os
import random
import shutil
import site
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from safetensors.torch import load_file
from transformers import Qwen2Config, Qwen2ForCausalLM

HERE = Path(__file__).resolve().parent
SECONDS = 470
QWEN_05B = {"hidden_size": 896, "intermediate_size": 4864, "num_attention_heads": 14, "num_hidden_layers": 24}
SMALL = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_hidden_layers": 2}
# Those of our kernels that use shared memory.
SHARING = ["gradients_", "norm_backward", "token_stats", "sample", "sum_squares"]

Step = dict[str, float]
Figures = dict[str, object]


class Failed(Exception):
    pass


class Skipped(Exception):
    pass


def require(holds: bool, message: str) -> None:
    if not holds:
        raise Failed(message)


def json_lines(text: str) -> list[Step]:
    return [json.loads(line) for line in text.splitlines() if line.startswith("{")]


def errors(got: Path, want: Path, start: Path) -> dict[str, tuple[float, float]]:
    """For each tensor, how far it is from the one wanted, and how far that moved."""
    ours, theirs, before = (
        load_file(path / "model.safetensors" if path.is_dir() else path) for path in (got, want, start)
    )
    return {
        name: (
            float(torch.dist(ours[name].double(), tensor.double())),
            float(torch.dist(before[name].double(), tensor.double())),
        )
        for name, tensor in theirs.items()
    }


class Machine:
    def __init__(self, arguments: argparse.Namespace, work: Path) -> None:
        self.cpu: bool = arguments.cpu
        self.small: bool = arguments.small or arguments.cpu
        self.out: Path = arguments.out.resolve()
        self.work = work
        self.device = "cpu" if self.cpu else "cuda"
        self.deadline = time.monotonic() + SECONDS
        self.env = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONDONTWRITEBYTECODE": "1"}
        self.toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))

        # PyTorch brings cuBLAS and NCCL, which a toolkit may lack.
        folders = [path for root in site.getsitepackages() for path in sorted(Path(root).glob("nvidia/*/lib"))]
        folders += [self.toolkit / "lib64", self.toolkit / "lib"]
        if self.cpu and (stub := next(self.toolkit.glob("lib*/stubs/libcuda.so"), None)):
            (work / "libcuda.so.1").symlink_to(stub)
            folders.append(work)
        self.libraries = ":".join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), *map(str, folders)]))

    def run(self, name: str, seconds: int, *command: str | Path) -> str:
        """Gives all that the command printed."""
        log, limit = self.out / f"{name}.log", min(seconds, self.deadline - time.monotonic())
        require(limit > 1, "the eight minutes are over")
        env = self.env if command[0] == sys.executable else self.env | {"LD_LIBRARY_PATH": self.libraries}
        with log.open("w") as file:
            try:
                status = subprocess.run(command, cwd=HERE, env=env, stdout=file, stderr=file, timeout=limit).returncode
            except subprocess.TimeoutExpired:
                raise Failed(f"it took over {limit:.0f} s; see {log}") from None
        text = log.read_text()
        require(status == 0, f"status {status}; {log} ends:\n{text[-1500:]}")
        return text

    def train(self, name: str, settings: str, seconds: int = 60) -> list[Step]:
        common = f"device={self.device} gpu.self_check=off checkpoint.at_end=false"
        self.run(name, seconds, HERE / "rlhf", "train", *f"{common} {settings}".split(), "--out", self.work / name)
        return json_lines(Path(shutil.copy(self.work / name / "metrics.jsonl", self.out / f"{name}.jsonl")).read_text())

    def random_model(self, name: str, sizes: dict[str, int], vocabulary: int) -> Path:
        config = Qwen2Config.from_dict(sizes | {"vocab_size": vocabulary, "num_key_value_heads": 2, "eos_token_id": 2})
        config.tie_word_embeddings = True
        torch.manual_seed(0)
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            Qwen2ForCausalLM(config).bfloat16().save_pretrained(self.work / name)
        torch.cuda.empty_cache()
        for file in (HERE / "models/llama").glob("tokenizer*.json"):
            shutil.copy(file, self.work / name)
        return self.work / name

    def prompts(self, count: int) -> Path:
        rng = random.Random(0)
        sums = (" + ".join(str(rng.randrange(1000)) for _ in range(rng.randrange(10, 30))) for _ in range(count))
        rows = [{"prompt": [{"role": "user", "content": text}], "reward_model": {"ground_truth": "0"}} for text in sums]
        pq.write_table(pa.Table.from_pylist(rows), self.work / "prompts.parquet")
        return self.work / "prompts.parquet"


def doctor(machine: Machine) -> Figures:
    command: list[str | Path] = [HERE / "rlhf", "doctor", "--device", machine.device]
    started = time.monotonic()
    machine.run("doctor", 120, *command)
    figures: Figures = {
        "seconds": round(time.monotonic() - started, 1),
        "nccl": "not tried: it needs two GPUs and mpirun",
    }
    if not machine.cpu and torch.cuda.device_count() > 1 and shutil.which("mpirun"):
        machine.run("doctor-ranks", 60, *command, "--rounds", "1", "--ranks", "2")
        figures["nccl"] = "right on two ranks"
    return figures


def reference_step(machine: Machine) -> Figures:
    """verl's PPO step in float32, to the tolerances of the reference tests."""
    offload = "actor.param_offload=true actor.optimizer_offload=true"
    return {name: reference_error(machine, name, more) for name, more in [("reference", ""), ("offloaded", offload)]}


def reference_error(machine: Machine, run: str, settings: str) -> float:
    """The largest of any tensor, as a share of its update."""
    folder = HERE / "ppo_step"
    [step] = machine.train(run, f"{(folder / 'overrides.txt').read_text()} precision=float32 {settings}")
    for name, want in json.loads((folder / "expected.json").read_text())[0]["expected"]["metrics"].items():
        require(abs(step[name] - want) <= 1e-4 + 1e-3 * abs(want), f"{name} is {step[name]}, not {want}")
    shares = [
        error / moved
        for got, role, start in [("model", "actor", "llama"), ("critic", "critic", "llama_critic")]
        for error, moved in errors(
            machine.work / run / got, folder / f"{role}_after.safetensors", HERE / "models" / start
        ).values()
    ]
    require(all(share <= 1e-3 for share in shares), f"a tensor is off by {max(shares):.2g} of its update")
    return max(shares)


def bfloat16_step(machine: Machine) -> Figures:
    """The same data on a model with heads of 64, against float32; then the sampler against the trainer."""
    model = machine.random_model("wide", SMALL, 400)
    offline = f"model.path={model} data.train_files=ppo_step/trajectories.parquet data.batch_size=8 trainer.steps=1"
    for precision in ["float32", "bfloat16"]:
        # With so large an epsilon, Adam's step follows the gradient and not its signs.
        machine.train(precision, f"{offline} actor.lr=1e-2 actor.eps=1 actor.weight_decay=0 precision={precision}")
    pairs = errors(machine.work / "bfloat16/model", machine.work / "float32/model", model).values()
    share = (sum(error**2 for error, _ in pairs) / sum(moved**2 for _, moved in pairs)) ** 0.5
    require(share < 0.05, f"the update is off by {share:.2g} of itself")

    online = f"model.path={model} data.train_files={machine.prompts(8)} data.batch_size=4 rollout.n=3 trainer.steps=2"
    options = "data.max_response_length=40 rollout.recompute_log_probs=true precision=bfloat16 --plugin grpo"
    steps = machine.train("sampling", f"{online} {options} plugins.reward=regex:pattern=e")
    gap = max(step["training/rollout_log_probs_diff_max"] for step in steps)
    require(gap < 0.1, f"the sampler's log-probabilities are up to {gap:.2g} from the trainer's")
    return {"share_of_update": share, "sampler_gap": gap}


def sanitizer(machine: Machine) -> Figures:
    program = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:{machine.toolkit}/bin")
    if machine.cpu or not program:
        raise Skipped("it needs a GPU and compute-sanitizer")
    only_ours = [word for kernel in SHARING for word in ["--kernel-name", f"kns={kernel}"]]
    for tool, more, rounds in [("memcheck", [], "4"), ("racecheck", only_ours, "1")]:
        command: list[str | Path] = [HERE / "rlhf", "doctor", "--device", "cuda", "--rounds", rounds]
        try:
            machine.run(tool, 75, program, "--tool", tool, "--error-exitcode", "1", *more, *command)
        except Failed:
            if "Device not supported" in (machine.out / f"{tool}.log").read_text():
                raise Skipped("compute-sanitizer does not support this device") from None
            raise
    return {"tools": "memcheck, racecheck"}


@contextmanager
def watch(metrics: Path) -> Iterator[list[tuple[float, int, float]]]:
    """Samples of the time, the steps done, and the share of the time that nvidia-smi says a kernel was running."""
    samples: list[tuple[float, int, float]] = []
    if not shutil.which("nvidia-smi"):
        yield samples
        return
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    command = ["nvidia-smi", "-i", gpu, "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "-lms", "50"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:

        def read() -> None:
            for line in process.stdout or []:
                if line.strip().isdigit():
                    steps = metrics.read_text().count("\n") if metrics.exists() else 0
                    samples.append((time.monotonic(), steps, int(line) / 100))

        reader = threading.Thread(target=read)
        reader.start()
        try:
            yield samples
        finally:
            process.terminate()
            reader.join()


def busy_in_sampling(samples: list[tuple[float, int, float]], steps: list[Step]) -> float | None:
    """Over the second half of each later step's sampling, since the driver's figure lags."""
    shares = []
    for done, step in enumerate(steps[1:], 1):
        within = [(at, share) for at, count, share in samples if count == done]
        shares += [share for at, share in within if 0.5 <= (at - within[0][0]) / step["timing_s/gen"] <= 1]
    return statistics.mean(shares) if shares else None


def benchmark(machine: Machine) -> Figures:
    """Online PPO with a critic and a KL loss, on fixed lengths. The first of three steps warms up.

    The reward is for a letter, so that the gradients are not zeros, which a GPU multiplies faster.
    """
    batch, new, sizes, vocabulary = (8, 16, SMALL, 4000) if machine.small else (256, 512, QWEN_05B, 151936)
    model, data, mini = machine.random_model("qwen", sizes, vocabulary), machine.prompts(3 * batch), batch // 4
    settings = f"""model.path={model} data.train_files={data} data.batch_size={batch} data.shuffle=false trainer.steps=3
        actor.mini_batch_size={mini} critic.mini_batch_size={mini} data.max_response_length={new} rollout.ignore_eos=true
        gpu.self_check=warn model.export_dtype=bfloat16 plugins.reward=regex:pattern=e --plugin gae --plugin low_var_kl"""
    with watch(machine.work / "ours/metrics.jsonl") as samples:
        ours = machine.train("ours", settings, 120)
    options = f"--model {model} --batch {batch} --mini-batch {mini} --micro-batch 16 --max-new {new} --ignore-eos"
    theirs = json_lines(machine.run("peer", 200, sys.executable, "peers/torch_ppo.py", data, *options.split()))

    def mean(steps: list[Step], name: str) -> float | None:
        return statistics.mean(step[name] for step in steps[1:]) if name in steps[-1] else None

    us, them = (statistics.mean(step["timing_s/step"] for step in steps[1:]) for steps in (ours, theirs))
    return {
        "shape": "small" if machine.small else "Qwen2.5-0.5B",
        "seconds_a_step": {"rlhf": us, "peer": them},
        "seconds_sampling": {"rlhf": mean(ours, "timing_s/gen"), "peer": mean(theirs, "timing_s/gen")},
        "speed (target 3)": them / us,
        "actor_mfu (target 0.4)": mean(ours, "perf/mfu/actor"),
        "busy_in_sampling (target well over 0.5)": busy_in_sampling(samples, ours),
        "peak_gb": ours[-1].get("perf/max_memory_allocated_gb"),
    }


def main() -> None:
    parts: list[Callable[[Machine], Figures]] = [doctor, reference_step, bfloat16_step, benchmark, sanitizer]
    names = [part.__name__ for part in parts]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--small", action="store_true", help="benchmark a tiny model")
    parser.add_argument("--cpu", action="store_true", help="rehearse with no GPU; CUDA_HOME must hold the toolkit")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)

    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() and not arguments.cpu else None
    results: Figures = {"gpu": gpu, "torch": torch.__version__}
    has_failed = False
    with tempfile.TemporaryDirectory() as work:
        machine = Machine(arguments, Path(work))
        for part in (part for part in parts if part.__name__ in arguments.only):
            started = time.monotonic()
            found: object
            try:
                status, found = "passed", part(machine)
            except Skipped as why:
                status, found = "skipped", str(why)
            # Time on a GPU is scarce, so one part's fault must not cost the others.
            except Exception as error:
                status, found, has_failed = "FAILED", f"{type(error).__name__}: {error}", True
            print(f"{part.__name__}: {status} in {time.monotonic() - started:.0f} s: {found}", flush=True)
            results[part.__name__] = {status: found}
            (machine.out / "results.json").write_text(json.dumps(results, indent=2) + "\n")
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
