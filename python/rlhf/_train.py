"""`rlhf.train`, which runs a training job from Python."""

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
    """A finished run."""

    folder: Path
    metrics: list[dict[str, Any]] = field(repr=False)
    """One dictionary per step, ready for `pandas.DataFrame`. Step 0 is the validation before training, if any."""

    @property
    def model(self) -> Path:
        """The folder of the trained model, which transformers can load."""
        return self.folder / "model"

    @property
    def report(self) -> Path:
        """The run's HTML report."""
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
    """Runs `rlhf train` and prints its progress. Calling it again with the same `out` resumes the run.

    Args:
        settings: Any settings that `rlhf settings` lists, or verl's keys. Keys may be dotted or nested.
        config: A YAML file of settings. The other arguments override it.
        train_dataset: A `datasets.Dataset`, a data frame, an iterable of dictionaries, or a file name. Rows are
            stored in the run's folder.
        eval_dataset: The validation data, in the same forms, or a mapping from names to several datasets.
        reward_funcs: Reward functions with TRL's or verl's signature. They are called in this process.
        reward_weights: One weight for each reward function.
        plugins: Plugins, as for `--plugin`.
        out: The run's folder. By default it is a new folder under `runs/`.
        ranks: The number of processes, as for `--ranks`.
        dry_run: Whether to check everything except the weights, and write nothing.
        **sections: More settings by section, such as `actor={"lr": 1e-6}`. `model` may also be a name or a path.

    Raises:
        Error: If the run fails, with the binary's error message.
    """
    if isinstance(sections.get("model"), (str, os.PathLike)):
        sections["model"] = {"path": sections["model"]}
    given = dict([*_inputs.flatten_settings(settings or {}), *_inputs.flatten_settings(sections)])
    if callable(reward_funcs) or isinstance(reward_funcs, str):
        reward_funcs = [reward_funcs]
    functions = _rewards.by_name(reward_funcs)
    if reward_weights is not None and len(reward_weights) != len(functions):
        raise ValueError(f"there are {len(reward_weights)} reward_weights for {len(functions)} reward_funcs")

    def add(key: str, value: Any, argument: str) -> None:
        if key in given:
            raise ValueError(f"{argument} and {key} are both given; leave one out")
        given[key] = value

    if functions:
        add("reward.function.path", "pkg://rlhf.notebook", "reward_funcs")
    if reward_weights is not None:
        for name, weight in zip(functions, reward_weights):
            add(f"reward.weights.{name}", weight, "reward_weights")
    default_folder = f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    folder = Path(out or given.get("trainer.out") or default_folder).expanduser().absolute()

    # Only this user can enter the temporary folder, so no one else can connect to the socket in it.
    with tempfile.TemporaryDirectory(prefix="rlhf") as scratch:
        address = os.path.join(scratch, "rewards")
        data = Path(scratch) if dry_run else folder / "data"
        if train_dataset is not None:
            add("data.train_files", _inputs.store_rows(train_dataset, "train", data), "train_dataset")
        if eval_dataset is not None:
            named = eval_dataset if isinstance(eval_dataset, Mapping) else {"validation": eval_dataset}
            files = [_inputs.store_rows(rows, name, data) for name, rows in named.items()]
            add("data.val_files", files, "eval_dataset")

        arguments = ["train", f"--out={folder}"]
        if dry_run:
            arguments.append("--dry-run")
        if ranks is not None:
            arguments.append(f"--ranks={ranks}")
        if isinstance(plugins, (str, os.PathLike)):
            plugins = [plugins]
        arguments += [f"--plugin={plugin}" for plugin in plugins]
        arguments.append("--")
        if config is not None:
            arguments.append(str(config))
        arguments += [f"{key}={_inputs.format_value(value)}" for key, value in given.items()]
        jobs = _process.Jobs()
        with _rewards.serving(functions, address, jobs):
            _process.run(arguments, {_rewards.ADDRESS_VARIABLE: address}, jobs)

    log = folder / "metrics.jsonl"
    if dry_run or not log.exists():
        return Run(folder, [])
    return Run(folder, [json.loads(line) for line in log.read_bytes().splitlines()])
