#!/usr/bin/env python3
"""Benchmarks rlhf against a peer (TRL, or verl's formulas in PyTorch) on each workload, and prints the ratios.

The peer is measured at whichever precision is faster for it. The two programs run alternately, so that slow periods of
the computer affect both. A round takes about half an hour on two cores; run nothing else meanwhile. See
docs/performance.md.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

PEERS = Path(__file__).resolve().parent / "peers"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMON = f"model.path={MODEL} data.shuffle=false checkpoint.at_end=false"
FIXED_LENGTH = "data.max_response_length=64 rollout.ignore_eos=true"
PRECISIONS = ["float32", "bfloat16"]
PPO = "--plugin gae --plugin low_var_kl data.batch_size=16 actor.mini_batch_size=8"
GRPO = "--plugin grpo --plugin low_var_kl data.batch_size=4 rollout.n=8"
TRL = "trl_offline.py"
SFT_ONE_ROW = "objective=sft data.batch_size=1 data.max_response_length=8000"
TRL_SFT_ONE_ROW = f"{TRL} --objective sft --batch 1 --micro-batch 1"
SOLUTIONS_IN_LONG_ROW = 36
CALCULATOR = PEERS.parents[1] / "examples/calculator"
TOOLS = f"{GRPO} tools.path={CALCULATOR}/tools.py reward.function.path={CALCULATOR}/tools.py rollout.max_turns=2"
TOOLS += " data.max_response_length=96"


@dataclass
class Workload:
    data: str
    settings: str
    peer: str
    # A model on the Hub or in the data folder.
    model: str = MODEL

    def model_path(self, data: Path) -> str | Path:
        return data / self.model if (data / self.model).exists() else self.model


WORKLOADS = {
    "ppo": Workload("train.parquet", f"{PPO} {FIXED_LENGTH}", "torch_ppo.py --mini-batch 8 --ignore-eos"),
    "offline": Workload("solutions.parquet", f"{PPO} data.truncation=right", "torch_ppo.py --mini-batch 8"),
    "grpo": Workload("train.parquet", f"{GRPO} {FIXED_LENGTH}", "trl_grpo.py"),
    "sft": Workload("sft.jsonl", "objective=sft", f"{TRL} --objective sft --batch 16 --micro-batch 2"),
    "sft_short": Workload("sft.jsonl", SFT_ONE_ROW, TRL_SFT_ONE_ROW),
    "sft_long": Workload("sft_long.jsonl", SFT_ONE_ROW, TRL_SFT_ONE_ROW),
    "sft_lora": Workload(
        "sft.jsonl",
        "objective=sft data.batch_size=8 model.lora_rank=16",
        f"{TRL} --objective sft --batch 8 --micro-batch 4 --lora-rank 16",
        "HuggingFaceTB/SmolLM2-360M-Instruct",
    ),
    "dpo": Workload("dpo.jsonl", "objective=dpo data.batch_size=8", f"{TRL} --objective dpo --batch 8 --micro-batch 1"),
    "tools": Workload("calculator/prompts.jsonl", TOOLS, "trl_tools.py", "calculator/sft/model"),
}
RANDOM_MODELS = ["qwen3_moe", "qwen3_5", "qwen4", "gemma4", "nemotron_h"]
WORKLOADS |= {family: replace(WORKLOADS["grpo"], model=family) for family in RANDOM_MODELS}


@dataclass
class Measurement:
    """The per-step metrics and the peak memory of one process."""

    steps: list[dict[str, float]]
    peak_gb: float

    def total(self, metric: str) -> float:
        return sum(step[metric] for step in self.steps)


@dataclass
class Contender:
    """One program at one precision, with its measurement from each round."""

    start: Callable[[], Measurement]
    runs: list[Measurement] = field(default_factory=list)

    def seconds(self, metric: str = "timing_s/step") -> float:
        return statistics.median(run.total(metric) for run in self.runs)

    def peak_gb(self) -> float:
        return max(run.peak_gb for run in self.runs)

    def flops_per_second(self) -> float:
        steps = [step for run in self.runs for step in run.steps]
        return statistics.fmean([s["perf/flops_per_second"] for s in steps], [s["timing_s/step"] for s in steps])


def json_lines(text: str) -> list[dict[str, float]]:
    return [json.loads(line) for line in text.splitlines() if line.startswith("{")]


def measure(*command: str | Path) -> Measurement:
    """Runs a command, and returns the JSON lines that it printed and its peak resident memory."""
    print("+", *command, file=sys.stderr, flush=True)
    with tempfile.TemporaryFile("w+") as output:
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=output).pid, 0)
        if status:
            sys.exit(f"{command[0]} failed")
        output.seek(0)
        return Measurement(json_lines(output.read()), usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9)


def build() -> str:
    """Builds this checkout, and returns the path of the binary."""
    command = ["cargo", "build", "--release", "--message-format=json-render-diagnostics"]
    output = subprocess.run(command, cwd=PEERS.parent, check=True, stdout=subprocess.PIPE, text=True).stdout
    return next(str(path) for line in output.splitlines() if (path := json.loads(line).get("executable")))


def prepare_data(binary: str, source: Path, folder: Path) -> None:
    """Links the GSM8K files into `folder`, and writes SFT and DPO data.

    That data comes from the problems that have both a correct and a wrong solution.
    """
    for name in ["train.parquet", "solutions.parquet"]:
        (folder / name).symlink_to((source / name).resolve())
    shown = subprocess.check_output([binary, "data", "show", "--json", folder / "solutions.parquet"], text=True)
    rows = [json.loads(line) for line in shown.splitlines()]
    solutions: dict[str, dict[bool, object]] = {}
    for each in rows:
        reply = [{"role": "assistant", "content": each["response"]}]
        solutions.setdefault(json.dumps(each["prompt"]), {})[each["reward"] > 0] = reply
    mixed = [
        (json.loads(prompt), by_correctness[True], by_correctness[False])
        for prompt, by_correctness in solutions.items()
        if len(by_correctness) == 2
    ]
    for name, columns in [("sft", ["prompt", "completion"]), ("dpo", ["prompt", "chosen", "rejected"])]:
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(dict(zip(columns, each))) + "\n" for each in mixed))

    with (folder / "sft_long.jsonl").open("w") as file:
        for start in range(0, len(rows) - SOLUTIONS_IN_LONG_ROW, SOLUTIONS_IN_LONG_ROW):
            joined = "\n".join(each["response"] for each in rows[start : start + SOLUTIONS_IN_LONG_ROW])
            completion = [{"role": "assistant", "content": joined}]
            print(json.dumps({"prompt": rows[start]["prompt"], "completion": completion}), file=file)


def train_tool_caller(binary: str, folder: Path) -> None:
    """Fine-tunes a model to always call the calculator, under a chat template whose tool calls TRL can parse."""
    measure(sys.executable, "-B", CALCULATOR / "make_sums.py", folder)
    chats = [line for line in (folder / "demonstrations.jsonl").read_text().splitlines(True) if "tool_calls" in line]
    (folder / "calls.jsonl").write_text("".join(chats))
    trl = subprocess.check_output([PEERS / "run", "-c", "import trl; print(trl.__path__[0])"], text=True).strip()
    settings = f"{COMMON} data.chat_template={trl}/chat_templates/qwen2_5.jinja data.batch_size=4 actor.lr=1e-4"
    measure(
        binary,
        "sft",
        *settings.split(),
        "trainer.epochs=1",
        f"data.train_files={folder}/calls.jsonl",
        "--out",
        folder / "sft",
    )


def run_rlhf(binary: str, workload: Workload, data: Path, steps: int, precision: str) -> Measurement:
    with tempfile.TemporaryDirectory() as out:
        settings = f"{COMMON} {workload.settings} trainer.steps={steps} precision={precision}".split()
        settings.append(f"model.path={workload.model_path(data)}")
        run = measure(binary, "train", *settings, f"data.train_files={data / workload.data}", "--out", out)
        return Measurement(json_lines((Path(out) / "metrics.jsonl").read_text()), run.peak_gb)


def run_peer(workload: Workload, data: Path, steps: int, precision: str) -> Measurement:
    script, *options = workload.peer.split()
    if precision == "bfloat16":
        options.append("--bf16")
    options.append(f"--model={workload.model_path(data)}")
    return measure(PEERS / "run", PEERS / script, data / workload.data, f"--steps={steps}", *options)


def run_rounds(us: dict[str, Contender], peers: dict[str, Contender], rounds: int) -> str:
    """Measures each contender in every round, and returns the peer's faster precision.

    The first round finds that precision, and later rounds skip the other. The order reverses after each round.
    """
    order = [contender for name in PRECISIONS for contender in (us.get(name), peers.get(name)) if contender]
    for contender in order:
        contender.runs.append(contender.start())
    faster = min(peers, key=lambda name: peers[name].seconds())
    order = [contender for contender in order if contender is peers[faster] or contender in us.values()]
    for _ in range(1, rounds):
        order.reverse()
        for contender in order:
            contender.runs.append(contender.start())
    return faster


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def comparison_cells(our_value: float, their_value: float, ratio: float) -> list[str]:
    return [f"{our_value:.2f}", f"{their_value:.2f}", f"{ratio:.2f}×"]


def speed_cells(our_seconds: float, their_seconds: float) -> list[str]:
    return comparison_cells(our_seconds, their_seconds, their_seconds / our_seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with GSM8K's train.parquet and solutions.parquet")
    parser.add_argument("--only", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument(
        "--precision", nargs="+", choices=PRECISIONS, default=PRECISIONS, help="the precisions to run rlhf in"
    )
    parser.add_argument("--peer-precision", nargs="+", choices=PRECISIONS, help="the precisions to run the peer in")
    parser.add_argument("--steps", type=int, default=3, help="the number of steps in each run")
    parser.add_argument("--rounds", type=int, default=2, help="runs of each program; the median time is reported")
    parser.add_argument("--binary", help="the rlhf to measure; by default this checkout is built")
    args = parser.parse_args()
    binary = args.binary or build()
    folder = tempfile.TemporaryDirectory()
    data = Path(folder.name)
    prepare_data(binary, args.data, data)
    if "tools" in args.only:
        train_tool_caller(binary, data / "calculator")
    for family in set(RANDOM_MODELS) & set(args.only):
        measure(PEERS / "run", PEERS / "random_model.py", family, data / family)

    [rates] = measure(PEERS / "run", PEERS / "product_rate.py").steps
    print("PyTorch's best product:", ", ".join(f"{rate / 1e9:.0f} GFLOP/s in {name}" for name, rate in rates.items()))
    # Skip bfloat16 if PyTorch only emulates it: the peer would take hours, and be slower than in float32.
    peer_precisions = args.peer_precision or [name for name in PRECISIONS if rates[name] >= rates["float32"] / 2]

    header = "Workload|rlhf in|Peer in|rlhf, s|Peer, s|Speed|rlhf, GB|Peer, GB|Memory|GFLOP/s|Of the best product"
    print()
    print_row(*header.split("|"))
    print_row(*["---"] * len(header.split("|")))
    for name in args.only:
        workload = WORKLOADS[name]
        contenders = {
            each: Contender(partial(run_rlhf, binary, workload, data, args.steps, each)) for each in args.precision
        }
        peers = {each: Contender(partial(run_peer, workload, data, args.steps, each)) for each in peer_precisions}
        faster = run_rounds(contenders, peers, args.rounds)
        them = peers[faster]
        for precision, us in contenders.items():
            memory = comparison_cells(us.peak_gb(), them.peak_gb(), us.peak_gb() / them.peak_gb())
            rate = us.flops_per_second()
            best = max(rates[precision], rates["float32"])
            achieved = [f"{rate / 1e9:.0f}", f"{rate / best:.0%}"]
            print_row(f"`{name}`", precision, faster, *speed_cells(us.seconds(), them.seconds()), *memory, *achieved)
            if name != "ppo":
                continue
            sampling = us.seconds("timing_s/gen")
            blanks = [""] * 5
            generate = them.seconds("timing_s/gen")
            print_row("its sampling, against `generate`", precision, faster, *speed_cells(sampling, generate), *blanks)


if __name__ == "__main__":
    main()
