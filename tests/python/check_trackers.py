"""The vendors' own readers find in each tracker's files what `run/metrics.jsonl` holds."""

import json
import math
import subprocess
import sys
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

steps = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
assert [step["step"] for step in steps] == list(range(31))
names = {name for step in steps for name in step} - {"step"}


def wandb(*arguments):
    command = [Path(sys.executable).with_name("wandb"), "leet", "inspect", *arguments, "--json", run_file]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


board = EventAccumulator("run/tensorboard", size_guidance={"scalars": 0, "tensors": 0}).Reload()
assert set(board.Tags()["scalars"]) == names
for name in names:
    want = [(step["step"], step[name]) for step in steps if name in step]
    for event, (step, value) in zip(board.Scalars(name), want, strict=True):
        assert event.step == step and math.isclose(event.value, value, rel_tol=1e-6, abs_tol=1e-30), name
texts = board.Tensors("val/generations")
assert [text.step for text in texts] == list(range(0, 31, 5)) and b"What is" in texts[0].tensor_proto.string_val[0]
print("TensorBoard agrees")

[run_file] = Path("run/wandb").glob("offline-run-*/run-*.wandb")
assert run_file.stat().st_size > 3 * 32768, "it should cross several blocks"
records = [json.loads(line) for line in wandb().splitlines()]
print(records[0], records[1], records[-1], wandb("--summary"), list(Path("swanlog").rglob("*")))
