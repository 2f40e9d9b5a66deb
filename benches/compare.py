#!/usr/bin/env python3
"""Runs each workload with rlhf and then with its peer, and prints the ratios. See docs/performance.md.

It takes about 25 minutes on two cores. Run nothing else meanwhile.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

PEERS = Path(__file__).resolve().parent / "peers"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMON = f"model.path={MODEL} data.shuffle=false trainer.steps=3 checkpoint.at_end=false --plugin low_var_kl"
FIXED_LENGTH = "data.max_response_length=64 rollout.ignore_eos=true"
PPO = "--plugin gae data.batch_size=16 actor.mini_batch_size=8"


@dataclass
class Workload:
    data: str
    settings: str
    peer: str


WORKLOADS = {
    "ppo": Workload("train.parquet", f"{PPO} {FIXED_LENGTH}", "torch_ppo.py --mini-batch 8 --ignore-eos"),
    "offline": Workload("solutions.parquet", PPO, "torch_ppo.py --mini-batch 8"),
    "grpo": Workload("train.parquet", f"--plugin grpo data.batch_size=4 rollout.n=8 {FIXED_LENGTH}", "trl_grpo.py"),
}


@dataclass
class Run:
    steps: list[dict[str, float]]
    peak_gb: float

    def total(self, metric: str) -> float:
        return sum(step[metric] for step in self.steps)


def json_lines(text: str) -> list[dict[str, float]]:
    return [json.loads(line) for line in text.splitlines() if line.startswith("{")]


def measure(*command: str | Path) -> Run:
    """Runs a command, and gives the JSON lines that it printed and its peak resident memory."""
    print("+", *command, file=sys.stderr, flush=True)
    with tempfile.TemporaryFile("w+") as output:
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=output).pid, 0)
        if status:
            sys.exit(f"{command[0]} failed")
        output.seek(0)
        return Run(json_lines(output.read()), usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9)


def build() -> str:
    command = ["cargo", "build", "--release", "--message-format=json-render-diagnostics"]
    output = subprocess.run(command, cwd=PEERS.parent, check=True, stdout=subprocess.PIPE, text=True).stdout
    return next(str(path) for line in output.splitlines() if (path := json.loads(line).get("executable")))


def ours(binary: str, workload: Workload, data: Path) -> Run:
    with tempfile.TemporaryDirectory() as out:
        settings = f"{COMMON} {workload.settings}".split()
        run = measure(binary, "train", *settings, f"data.train_files={data / workload.data}", "--out", out)
        return Run(json_lines((Path(out) / "metrics.jsonl").read_text()), run.peak_gb)


def llama_cpp(bench: Path, prompt_length: int) -> float:
    """The seconds that llama.cpp takes to read 16 prompts and add 64 tokens to each, without drawing them."""
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder) / "model.gguf"
        measure(PEERS / "run", PEERS / "to_gguf.py", MODEL, model)
        sizes = f"-c 4096 -npp {prompt_length} -ntg 64 -npl 16,16,16 -t {os.cpu_count()} -ctk f32 -ctv f32"
        run = measure(bench, "-m", model, *sizes.split(), "--output-format", "jsonl")
        return run.total("t")


def row(name: str, our_seconds: float, their_seconds: float, memory: str = " | | ") -> str:
    return f"| {name} | {our_seconds:.1f} | {their_seconds:.1f} | {their_seconds / our_seconds:.2f}× | {memory} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with GSM8K's train.parquet and solutions.parquet")
    parser.add_argument("--only", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--llama-bench", type=Path, help="llama.cpp's llama-batched-bench, to time it beside `ppo`")
    parser.add_argument("--binary", help="the rlhf to measure; by default this checkout is built")
    args = parser.parse_args()
    binary = args.binary or build()
    measure(PEERS / "run", "-c", "")

    print("| Workload | rlhf, s | Peer, s | Speed | rlhf, GB | Peer, GB | Memory |\n|---|---|---|---|---|---|---|")
    for name in args.only:
        workload = WORKLOADS[name]
        script, *options = workload.peer.split()
        us = ours(binary, workload, args.data)
        them = measure(PEERS / "run", PEERS / script, args.data / workload.data, *options)
        memory = f"{us.peak_gb:.2f} | {them.peak_gb:.2f} | {us.peak_gb / them.peak_gb:.2f}×"
        print(row(f"`{name}`", us.total("timing_s/step"), them.total("timing_s/step"), memory), flush=True)
        if name == "ppo":
            sampling = us.total("timing_s/gen")
            print(row("its sampling, against `generate`", sampling, them.total("timing_s/gen")), flush=True)
            if args.llama_bench:
                seconds = llama_cpp(args.llama_bench, round(us.total("prompt_length/mean") / len(us.steps)))
                print(row("its sampling, against llama.cpp", sampling, seconds), flush=True)


if __name__ == "__main__":
    main()
