#!/usr/bin/env python3
"""Measures the speed-up from asynchronous rollouts, by timing a run with `rollout.lag=0` and with `rollout.lag=1`.

Each episode has a long prompt and a short response. Its agent then sleeps for as long as an update takes, to simulate a
slow tool. See docs/training.md.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from compare import MODEL

AGENT = """
import json, time, urllib.request

def run(data, base_url, api_key):
    body = json.dumps({"model": "policy", "messages": data["prompt"]}).encode()
    headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    reply = json.load(direct.open(urllib.request.Request(f"{base_url}/chat/completions", body, headers)))
    time.sleep(data["wait"])
    return len(reply["choices"][0]["message"]["content"])
"""
SETTINGS = (
    f"model.path={MODEL} agent.path=agent.py data.train_files=rows.jsonl data.batch_size=4 rollout.n=4 "
    "data.max_response_length=4 rollout.ignore_eos=true actor.entropy_coeff=0.001 checkpoint.at_end=false --plugin grpo"
)


def train(binary: str, steps: int, lag: int, wait: float) -> tuple[float, list[dict[str, float]]]:
    """Runs a training, and returns its total seconds and each step's metrics."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "agent.py").write_text(AGENT)
        texts = (" ".join(str((row + 1) * at % 97) for at in range(1, 120)) for row in range(4 * steps))
        rows = ({"prompt": [{"role": "user", "content": text}], "wait": wait} for text in texts)
        (folder / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        command = [binary, "train", *SETTINGS.split(), f"trainer.steps={steps}", f"rollout.lag={lag}", "--out", "run"]
        started = time.perf_counter()
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        seconds = time.perf_counter() - started
        return seconds, [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=lambda name: str(Path(name).resolve()))
    parser.add_argument("--steps", type=int, default=12)
    arguments = parser.parse_args()
    wait = statistics.median(step["timing_s/update_actor"] for step in train(arguments.binary, 3, 0, 0)[1])
    print(f"an update takes {wait:.1f} s")
    total_seconds = []
    step_seconds = []
    for lag in [0, 1]:
        seconds, steps = train(arguments.binary, arguments.steps, lag, wait)
        total_seconds.append(seconds)
        step_seconds.append(statistics.median(step["timing_s/step"] for step in steps))
        print(f"lag {lag}: {seconds:.1f} s in all, and {step_seconds[-1]:.2f} s for the median step")
    total_speedup = total_seconds[0] / total_seconds[1]
    step_speedup = step_seconds[0] / step_seconds[1]
    print(f"{total_speedup:.2f} times as fast in all, and {step_speedup:.2f} for the median step")


if __name__ == "__main__":
    main()
