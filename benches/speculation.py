#!/usr/bin/env python3
"""Times sampling in `rlhf train` with and without speculative decoding, and checks that the samples are the same.

The learning rate is zero, so every step samples from the same model. See docs/performance.md.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

from compare import COMMON, Measurement, build, json_lines, measure, print_row, speed_cells

SETTINGS = f"{COMMON} actor.lr=0 data.max_response_length=256 model.lora_rank=1 --plugin reinforce_plus_plus"
SETTINGS += " data.filter_overlong_prompts=true"
# The prompts in a step, and the responses to each.
BATCHES = [(1, 1), (1, 4), (4, 8)]
RESPONSES = 8


def write_quoting_task(binary: str, solutions: Path, path: Path) -> None:
    """Writes prompts that ask the model to repeat a GSM8K solution."""
    shown = subprocess.check_output([binary, "data", "show", "--json", solutions], text=True)
    with path.open("w") as file:
        for line in shown.splitlines()[::4]:
            prompt = f"Repeat this text word for word:\n\n{json.loads(line)['response']}"
            print(json.dumps({"prompt": prompt}), file=file)


def train(binary: str, settings: str) -> tuple[Measurement, list[str]]:
    """Returns a run's metrics and the responses that it sampled."""
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder) / "run"
        dumps = Path(folder) / "dumps"
        peak_gb = measure(binary, "train", *settings.split(), f"rollout.dump_dir={dumps}", "--out", run).peak_gb
        lines = [line for path in sorted(dumps.glob("*.jsonl")) for line in path.read_text().splitlines()]
        metrics = Measurement(json_lines((run / "metrics.jsonl").read_text()), peak_gb)
        return metrics, [json.loads(line)["output"] for line in lines]


def compare(binary: str, settings: str, rounds: int) -> list[str]:
    """Returns the cells for the time with drafts, the time without, the speed, and the acceptance rate."""
    runs = defaultdict(list)
    samples = []
    for _ in range(rounds):
        for mode in ["auto", "off"]:
            metrics, responses = train(binary, f"{settings} rollout.speculate={mode}")
            runs[mode].append(metrics)
            samples.append(responses)
    assert samples[0] and all(responses == samples[0] for responses in samples), "drafts changed a sample"

    seconds = {mode: statistics.median(run.total("timing_s/gen") for run in runs[mode]) for mode in runs}
    steps = [step for step in runs["auto"][0].steps if step.get("perf/sampling/draft_tokens")]
    rates = [step["perf/sampling/draft_acceptance_rate"] for step in steps]
    drafted = [step["perf/sampling/draft_tokens"] for step in steps]
    acceptance = f"{statistics.fmean(rates, drafted):.0%}" if steps else ""
    return [*speed_cells(seconds["auto"], seconds["off"]), f"{sum(drafted):.0f}", acceptance]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with GSM8K's train.parquet and solutions.parquet")
    parser.add_argument("--rounds", type=int, default=2, help="runs of each setting; the median time is reported")
    parser.add_argument("--binary", help="the rlhf to measure; by default this checkout is built")
    args = parser.parse_args()
    binary = args.binary or build()

    print_row("Task", "Prompts × responses", "`auto`, s", "`off`, s", "Speed", "Draft tokens", "Accepted")
    print_row(*["---"] * 7)
    with tempfile.TemporaryDirectory() as folder:
        quoting = Path(folder) / "quoting.jsonl"
        write_quoting_task(binary, args.data / "solutions.parquet", quoting)
        for task, path in {"GSM8K": args.data / "train.parquet", "quoting": quoting}.items():
            for prompts, responses in BATCHES:
                steps = max(1, RESPONSES // (prompts * responses))
                batch = f"data.batch_size={prompts} rollout.n={responses} trainer.steps={steps}"
                settings = f"{SETTINGS} {batch} data.train_files={path} plugins.reward=regex:pattern=####"
                print_row(task, f"{prompts} × {responses}", *compare(binary, settings, args.rounds))


if __name__ == "__main__":
    main()
