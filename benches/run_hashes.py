#!/usr/bin/env python3
"""Runs short trainings of a tiny model and hashes their weights, metrics and state, to show that a change to the code
does not change any number.

    diff <(benches/run_hashes.py OLD_BINARY) <(benches/run_hashes.py NEW_BINARY)

The results depend on the CPU's vector width, so run both binaries on the same computer. The two-rank runs need MPI.
"""

import hashlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

DATA = Path(__file__).resolve().parent.parent / "tests/data"
COMMON = "model.path=reference/models/llama trainer.steps=4 actor.lr=1e-2 critic.lr=1e-2 data.max_response_length=8"
ONLINE = (
    f"{COMMON} data.train_files=builtin:arithmetic/train data.batch_size=4 rollout.n=3 actor.mini_batch_size=2 "
    "plugins.reward=regex:pattern=e data.val_files=builtin:arithmetic/test data.val_max_samples=8 val.every=2"
)
PPO = f"{ONLINE} --plugin gae --plugin low_var_kl --plugin repetition_penalty algorithm.kl_in_reward=true"
STORED = f"{COMMON} data.train_files=stored.parquet data.batch_size=12 actor.mini_batch_size=6 --plugin low_var_kl"
# The arguments of each run's `rlhf train` commands. A second command resumes from the first.
RUNS = {
    "ppo": [f"{PPO} actor.epochs=2 actor.shuffle=true critic.warmup=2"],
    "grpo": [f"{ONLINE} --plugin grpo algorithm.filter_groups.enable=true"],
    "remax": [f"{ONLINE} --plugin remax rollout.recompute_log_probs=true model.max_length=200"],
    "offline": [STORED],
    "rejection": [f"{STORED} --plugin grpo algorithm.rejection=token_k1 algorithm.rejection_threshold=0.8_1.2"],
    "bypass": [f"{STORED} algorithm.bypass=true algorithm.bypass_loss=reinforce algorithm.importance_normalize=true"],
    "lora": [f"{PPO} model.lora_rank=4"],
    "rollback": [f"{PPO} actor.lr=0.1 guard.rollback=true guard.max_rollbacks=9 guard.target_kl=0.5"],
    "resumed": [f"{PPO} trainer.steps=2", PPO],
    "ranks": [f"{PPO} --ranks 2"],
    "fsdp": [f"{PPO} --ranks 2 --plugin fsdp"],
    "ulysses": [f"{PPO} --ranks 2 --plugin ulysses:size=2"],
    "gpt2": [f"{PPO} model.path=reference/models/gpt2"],
}


def digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:12]


def hashes(run: Path) -> str:
    """Returns a run's line of output. Timing and performance metrics are left out, because they vary."""
    steps = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    metrics = [sorted(item for item in step.items() if not item[0].startswith(("timing", "perf/"))) for step in steps]
    states = [json.loads(path.read_text())["state"] for path in sorted(run.glob("checkpoints/*/state.json"))]
    return (
        f"weights {digest(path.read_bytes() for path in sorted(run.rglob('*.safetensors')))}  "
        f"metrics {digest([json.dumps(metrics).encode()])}  state {digest([json.dumps(states).encode()])}  "
        f"rollbacks {steps[-1]['guard/rollbacks']:.0f}"
    )


def main(binary: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "reference").symlink_to(DATA / "reference")

        def rlhf(command: str) -> None:
            done = subprocess.run([binary, *command.split()], cwd=folder, capture_output=True, text=True, check=False)
            if done.returncode:
                sys.exit(f"rlhf {command}\n{done.stderr}")

        rlhf(f"rollout {ONLINE} data.train_max_samples=8 --out stored.parquet")
        for name, commands in RUNS.items():
            for command in commands:
                rlhf(f"train {command} --out {name}")
            print(f"{name:<10}{hashes(Path(folder) / name)}")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
