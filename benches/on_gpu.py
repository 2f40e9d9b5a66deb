#!/usr/bin/env python3
"""Tests and measures rlhf on a GPU, in stages of ten minutes. It runs in the folder that `scripts/cuda bundle` packs.

It needs CUDA 13, PyTorch, transformers and pyarrow, and no network. results.json and logs.tar.gz go to --out, and are
written again after each figure.
"""

import argparse
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from gpu import checks, families, libraries, speed
from gpu.machine import Machine, Skipped

# Each part with its share of the time. What one does not use goes to the next.
PARTS: list[tuple[Callable[[Machine], None], int]] = [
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
# Each takes about SECONDS. What can be wrong comes before what can be slow, and the peer says nothing of rlhf alone.
STAGES = {
    "correctness": ["doctor", "reference_step", "bfloat16_step", "sampling", "learning", "families", "lora_and_lag", "gsm8k"],
    "speed": ["kernels", "benchmark", "libraries", "sanitizer"],
    "peer": ["benchmark", "peer"],
}


def parse() -> argparse.Namespace:
    names = [part.__name__ for part, _ in PARTS if part is not checks.rebuild]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "settings", nargs="*", metavar="KEY=VALUE", help="for every run, as in gpu.use_reference=sample"
    )
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--stage", choices=STAGES, default="correctness")
    parser.add_argument("--only", nargs="+", choices=names, help="these parts, in place of a stage's")
    parser.add_argument("--gsm8k", type=Path, metavar="FOLDER", help="as `rlhf data gsm8k` writes it")
    parser.add_argument("--rebuild", action="store_true", help="compile the kernels in cuda/ with nvcc, and use those")
    parser.add_argument("--seconds", type=int, default=SECONDS, help="for all parts together")
    parser.add_argument("--small", action="store_true", help="use tiny sizes")
    parser.add_argument("--cpu", action="store_true", help="rehearse with no GPU; CUDA_HOME must hold the toolkit")
    return parser.parse_args()


def attempt(part: Callable[[Machine], None], machine: Machine) -> bool:
    started, status, why = time.monotonic(), "INTERRUPTED", None
    machine.part = part.__name__
    machine.record(status="running")
    try:
        part(machine)
        status = "passed"
        # A run that only a second try got through has still found a fault.
        if any(name.endswith("_with_graphs") for name in machine.results[machine.part]):
            status, why = "FAILED", "it passes only without graphs"
    except Skipped as reason:
        status, why = "skipped", str(reason)
    # Time on a GPU is scarce, so one part's fault must not cost the others.
    except Exception as error:
        status, why = "FAILED", f"{type(error).__name__}: {error}"
    finally:
        seconds = round(time.monotonic() - started, 1)
        machine.record(status=status, seconds=seconds, **({"why": why} if why else {}))
        print(f"{machine.part}: {status} in {seconds} s{f': {why}' if why else ''}", flush=True)
    return status != "FAILED"


def main() -> None:
    arguments, started = parse(), time.monotonic()
    arguments.out.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    chosen = (arguments.only or STAGES[arguments.stage]) + (["rebuild"] if arguments.rebuild else [])
    parts = [(part, seconds) for part, seconds in PARTS if part.__name__ in chosen]
    total, used, passes = sum(seconds for _, seconds in parts), 0, []
    with tempfile.TemporaryDirectory() as work:
        machine = Machine(arguments, Path(work))
        for part, seconds in parts:
            used += seconds
            machine.deadline = started + arguments.seconds * used / total
            passes.append(attempt(part, machine))
            # The embedded kernels must not pass for rebuilt ones.
            if part is checks.rebuild and not passes[-1]:
                break
    sys.exit(not all(passes))


if __name__ == "__main__":
    main()
