#!/usr/bin/env python3
"""Tests and benchmarks rlhf on a GPU, in stages of about ten minutes. Run it in the folder that `scripts/cuda bundle`
packs.

It needs CUDA 13, PyTorch, transformers and pyarrow, but no network. It writes results.json and logs.tar.gz to --out,
and updates both after each measurement.
"""

import argparse
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from gpu import checks, families, libraries, speed
from gpu.harness import Harness, Skipped

# Each part, with its relative share of the time. Time that a part does not use goes to the next one.
PARTS: list[tuple[Callable[[Harness], None], int]] = [
    (checks.rebuild, 60),
    (checks.doctor, 70),
    (checks.reference_step, 30),
    (checks.bfloat16_step, 40),
    (checks.sampling, 35),
    (checks.learning, 20),
    (families.families, 70),
    (families.lora_and_lag, 25),
    (speed.gsm8k, 60),
    (speed.kernels, 150),
    (speed.benchmark, 130),
    (libraries.libraries, 25),
    (checks.sanitizer, 70),
    (speed.peer, 130),
]
SECONDS = 560
# Each stage takes about SECONDS. Correctness comes before speed, and the peer comes last because it does not test rlhf.
STAGES = {
    "correctness": [
        "doctor",
        "reference_step",
        "bfloat16_step",
        "sampling",
        "learning",
        "families",
        "lora_and_lag",
        "gsm8k",
    ],
    "speed": ["kernels", "benchmark", "libraries", "sanitizer"],
    "peer": ["benchmark", "peer"],
}


def parse() -> argparse.Namespace:
    names = [part.__name__ for part, _ in PARTS if part is not checks.rebuild]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "settings", nargs="*", metavar="KEY=VALUE", help="settings for every run, as in gpu.use_reference=sample"
    )
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--stage", choices=STAGES, default="correctness")
    parser.add_argument("--only", nargs="+", choices=names, help="run these parts instead of a stage")
    parser.add_argument("--gsm8k", type=Path, metavar="FOLDER", help="the output of `rlhf data gsm8k`")
    parser.add_argument("--rebuild", action="store_true", help="compile the kernels in cuda/ with nvcc, and use those")
    parser.add_argument("--seconds", type=int, default=SECONDS, help="the time limit for all parts together")
    parser.add_argument("--small", action="store_true", help="use tiny sizes")
    parser.add_argument(
        "--cpu", action="store_true", help="test this script without a GPU; CUDA_HOME must hold the toolkit"
    )
    return parser.parse_args()


def run_part(part: Callable[[Harness], None], harness: Harness) -> bool:
    """Runs one part and records its status. Returns False if it failed."""
    started = time.monotonic()
    status = "INTERRUPTED"
    why = None
    harness.part = part.__name__
    harness.record(status="running")
    try:
        part(harness)
        status = "passed"
        # A run that passed only when it was retried without CUDA graphs has still found a bug.
        if any(name.endswith("_with_graphs") for name in harness.results[harness.part]):
            status = "FAILED"
            why = "it passes only without CUDA graphs"
    except Skipped as reason:
        status = "skipped"
        why = str(reason)
    # GPU time is scarce, so a failure in one part must not stop the others.
    except Exception as error:
        status = "FAILED"
        why = f"{type(error).__name__}: {error}"
    finally:
        seconds = round(time.monotonic() - started, 1)
        harness.record(status=status, seconds=seconds, **({"why": why} if why else {}))
        print(f"{harness.part}: {status} in {seconds} s{f': {why}' if why else ''}", flush=True)
    return status != "FAILED"


def main() -> None:
    arguments = parse()
    started = time.monotonic()
    arguments.out.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    chosen = (arguments.only or STAGES[arguments.stage]) + (["rebuild"] if arguments.rebuild else [])
    parts = [(part, seconds) for part, seconds in PARTS if part.__name__ in chosen]
    total = sum(seconds for _, seconds in parts)
    used = 0
    succeeded = []
    with tempfile.TemporaryDirectory() as work:
        harness = Harness(arguments, Path(work))
        for part, seconds in parts:
            used += seconds
            harness.deadline = started + arguments.seconds * used / total
            succeeded.append(run_part(part, harness))
            # Without this, results from the embedded kernels would be reported as those of the rebuilt ones.
            if part is checks.rebuild and not succeeded[-1]:
                break
    sys.exit(not all(succeeded))


if __name__ == "__main__":
    main()
