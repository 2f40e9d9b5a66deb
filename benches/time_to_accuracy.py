#!/usr/bin/env python3
"""Times rlhf and TRL until they reach one held-out accuracy on a Reasoning Gym task, and compares curricula.

Run it with a Python that has reasoning-gym. Times are those of the training steps, without start-up or validation.
See docs/environments.md.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from compare import PEERS, build, json_lines, print_row

ROOT = PEERS.parents[1]
TARGET = 0.5
STEPS = 60
VAL_EVERY = 10
VAL_ROWS = 128
ACCURACY = "val-core/needle_haystack/acc/mean@1"


def reach_target(steps: list[dict[str, Any]], metric: str) -> list[str]:
    """Returns the steps and the seconds that it took to reach the target, and the mean time of those steps."""
    seconds = 0.0
    count = 0
    for step in steps:
        seconds += step.get("timing_s/step", 0)
        count += "timing_s/step" in step
        if step.get(metric, 0) >= TARGET:
            return [str(count), f"{seconds:.0f}", f"{seconds / count:.1f}"]
    return [f"over {count}", f"over {seconds:.0f}", f"{seconds / count:.1f}"]


def run_rlhf(binary: str, settings: list[str], folder: Path) -> list[str]:
    validation = [f"val.every={VAL_EVERY}", f"data.val_max_samples={VAL_ROWS}", f"val.dump_dir={folder / 'val'}"]
    fixed = [f"rollout.python={sys.executable}", f"trainer.steps={STEPS}", "checkpoint.at_end=false"]
    command: list[Any] = [
        binary,
        "train",
        ROOT / "examples/agents/reasoning-gym.yaml",
        *validation,
        *fixed,
        *settings,
        "--out",
        folder / "run",
    ]
    subprocess.run(command, check=True, capture_output=True)
    steps = json_lines((folder / "run/metrics.jsonl").read_text())

    def names_right_person(step: int) -> float:
        """This accuracy ignores the format."""
        replies: list[Any] = json_lines((folder / f"val/{step}.jsonl").read_text())
        return sum(reply["gts"].lower() in reply["output"].lower() for reply in replies) / len(replies)

    exact = f"{steps[0][ACCURACY]:.0%} to {steps[-1][ACCURACY]:.0%}"
    return [*reach_target(steps, ACCURACY), exact, f"{names_right_person(0):.0%} to {names_right_person(STEPS):.0%}"]


def run_trl(precision: str, folder: Path) -> list[str]:
    """TRL gets rows from the same adapter, and so the same held-out set."""
    sys.path.append(str(ROOT / "crates/rlhf-rollout/src/python"))
    from rlhf_reasoning_gym import ReasoningGym

    arguments = {"min_num_statements": 4, "max_num_statements": 6}
    task = ReasoningGym("needle_haystack", {"environment_args": arguments, "has_system_prompt": True})
    task.system_messages = [{"role": "system", "content": "Reply with one word."}]
    for name, count in [("train", 8 * STEPS), ("held_out", VAL_ROWS)]:
        rows = [task.row(index, (1 << 20) + 1000 * index, name == "held_out") for index in range(count)]
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = [f"--steps={STEPS}", f"--val-every={VAL_EVERY}", f"--target={TARGET}"] + ["--bf16"] * (
        precision == "bfloat16"
    )
    command: list[Any] = [
        PEERS / "run",
        PEERS / "trl_reasoning_gym.py",
        folder / "train",
        folder / "held_out",
        *options,
    ]
    steps = json_lines(subprocess.check_output(command, text=True))
    return [*reach_target(steps, "accuracy"), f"ends at {steps[-1]['accuracy']:.0%}", ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary")
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="bfloat16")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    binary = args.binary or build()
    print_row(
        "Trainer", "Seed", "Steps to 50%", "Seconds to 50%", "Seconds a step", "Exact answers", "Names the right person"
    )
    with tempfile.TemporaryDirectory() as folder:
        print_row("TRL", "", *run_trl(args.precision, Path(folder)))
    for curriculum in ["none", "pass_rate"]:
        for seed in range(args.seeds):
            settings = [f"seed={seed}", f"precision={args.precision}", f"plugins.curriculum={curriculum}"]
            with tempfile.TemporaryDirectory() as folder:
                print_row(f"rlhf, {curriculum}", str(seed), *run_rlhf(binary, settings, Path(folder)))


if __name__ == "__main__":
    main()
