"""`rlhf.train`"""

from __future__ import annotations

import json
import os
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Union

from . import _inputs, _process, _rewards
from ._rewards import Function

Name = Union[str, "os.PathLike[str]"]
Rows = Union[Name, Iterable[Any]]


@dataclass(frozen=True)
class Run:
    folder: Path
    metrics: list[dict[str, Any]] = field(repr=False)
    """A dictionary for each step, as `pandas.DataFrame` takes them. Step 0 is any validation before training."""

    @property
    def model(self) -> Path:
        """A folder that transformers loads."""
        return self.folder / "model"

    @property
    def report(self) -> Path:
        return self.folder / "report.html"


def train(
    settings: Mapping[str, Any] | None = None,
    /,
    *,
    config: Name | None = None,
    train_dataset: Rows | None = None,
    eval_dataset: Rows | Mapping[str, Rows] | None = None,
    reward_funcs: Function | Sequence[Function] = (),
    reward_weights: Sequence[float] | None = None,
    plugins: Name | Sequence[Name] = (),
    out: Name | None = None,
    ranks: int | None = None,
    dry_run: bool = False,
    **sections: Any,
) -> Run:
    """Runs `rlhf train`, printing its progress. Called again with the same `out`, it resumes.

    Args:
        settings: Any that `rlhf settings` lists, or verl's, by dotted keys or nested.
        config: A YAML file of settings, which the others override.
        train_dataset: A `datasets.Dataset`, a data frame, dictionaries, or a file's name. Rows are stored with the run.
        eval_dataset: The same for validation, or several by name.
        reward_funcs: In TRL's form or verl's. They are called in this process.
        reward_weights: One for each of those.
        plugins: As for `--plugin`.
        out: The run's folder; by default a new one under `runs/`.
        ranks: As `--ranks`.
        dry_run: Check everything short of the weights, and write nothing.
        **sections: More settings, as in `actor={"lr": 1e-6}`. `model` may be only a name.

    Raises:
        Error: With the binary's message.
    """
    if isinstance(sections.get("model"), (str, os.PathLike)):
        sections["model"] = {"path": sections["model"]}
    given = dict([*_inputs.flattened(settings or {}), *_inputs.flattened(sections)])
    functions = _rewards.by_name(
        [reward_funcs] if callable(reward_funcs) or isinstance(reward_funcs, str) else reward_funcs
    )
    if reward_weights is not None and len(reward_weights) != len(functions):
        raise ValueError(f"there are {len(reward_weights)} reward_weights for {len(functions)} reward_funcs")

    def add(key: str, value: Any, argument: str) -> None:
        if key in given:
            raise ValueError(f"{argument} and {key} are both given; leave one out")
        given[key] = value

    if functions:
        add("reward.function.path", "pkg://rlhf.notebook", "reward_funcs")
    for name, weight in zip(functions, () if reward_weights is None else reward_weights):
        add(f"reward.weights.{name}", weight, "reward_weights")
    fresh = f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    folder = Path(out or given.get("trainer.out") or fresh).expanduser().absolute()

    # Only its owner can enter it, and so reach the socket.
    with tempfile.TemporaryDirectory(prefix="rlhf") as scratch:
        data, address = Path(scratch) if dry_run else folder / "data", os.path.join(scratch, "rewards")
        if train_dataset is not None:
            add("data.train_files", _inputs.store(train_dataset, "train", data), "train_dataset")
        if eval_dataset is not None:
            named = eval_dataset if isinstance(eval_dataset, Mapping) else {"validation": eval_dataset}
            add("data.val_files", [_inputs.store(rows, name, data) for name, rows in named.items()], "eval_dataset")

        arguments = ["train", f"--out={folder}", *["--dry-run"] * dry_run, *[f"--ranks={ranks}"] * (ranks is not None)]
        arguments += [
            f"--plugin={each}" for each in ([plugins] if isinstance(plugins, (str, os.PathLike)) else plugins)
        ]
        arguments += ["--", *[str(config)] * (config is not None)]
        arguments += [f"{key}={_inputs.spelt(value)}" for key, value in given.items()]
        jobs = _process.Jobs()
        with _rewards.serving(functions, address, jobs):
            _process.run(arguments, {_rewards.ADDRESS: address}, jobs)

    log = folder / "metrics.jsonl"
    return Run(
        folder, [json.loads(line) for line in log.read_bytes().splitlines()] if log.exists() and not dry_run else []
    )
