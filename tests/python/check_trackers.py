"""Reads each tracker's files with its vendor's own library, and compares them with `run/metrics.jsonl`.

The arguments are those of the `swanlab` command that the run printed.
"""

import json
import math
import subprocess
import sys
from pathlib import Path
from unittest import mock

from swanlab.cli import cli
from swanlab.proto.swanlab.record.v1.record_pb2 import Record
from swanlab.sdk.internal.core_python.store import DataStoreReader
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
        assert event.step == step, name
        assert math.isclose(event.value, value, rel_tol=1e-6, abs_tol=1e-30), name
texts = board.Tensors("val/generations")
assert [text.step for text in texts] == list(range(0, 31, 5))
assert b"What is" in texts[0].tensor_proto.string_val[0]
print("TensorBoard agrees")

[run_file] = Path("run/wandb").glob("offline-run-*/run-*.wandb")
assert run_file.stat().st_size > 3 * 32768, "it should cross several blocks"
records = [json.loads(line) for line in wandb().splitlines()]
history = [record["history"] for record in records if record["type"] == "history"]
for row, step in zip(history, steps, strict=True):
    logged = {name: value for name, value in row["item"].items() if name[0] != "_"}
    assert {"step": row["step"]["num"], **logged} == step
run = json.loads(wandb("--summary"))
assert [run[key] for key in ("state", "exit_code", "entity", "project")] == ["finished", 0, "team", "mine"]
assert run["config"]["trainer.steps"] == 30
assert run["summary"]["actor/loss"] == steps[-1]["actor/loss"]
print("W&B agrees")

# SwanLab's converter logs in even when it is told to stay offline.
with mock.patch("swanlab.login"):
    cli.main([*sys.argv[1:], "--mode", "offline", "--logdir", "swanlog"], standalone_mode=False)
[converted] = Path("swanlog").rglob("*.swanlab")
reader = DataStoreReader()
reader.open(converted)
scalars = [Record.FromString(data).scalar for data in iter(reader.scan, None)]
rewards = sorted((scalar.step, scalar.value.number) for scalar in scalars if scalar.key == "critic/score/mean")
for (step, value), want in zip(rewards, steps[1:], strict=True):
    assert step == want["step"]
    assert math.isclose(value, want["critic/score/mean"], rel_tol=1e-6)
print("SwanLab agrees")
