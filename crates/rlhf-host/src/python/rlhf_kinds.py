"""Calls the methods of each kind of Python plugin, and validates what they return."""

from __future__ import annotations

import functools
from types import SimpleNamespace
from typing import Any

import numpy as np
from rlhf_common import plain

# The method that each kind of plugin must have.
METHODS = {
    "reward": "score",
    "shaper": "shape",
    "advantage": "estimate",
    "kl": "divergence",
    "kl-control": "coefficient",
    "policy-loss": "loss",
    "preference-loss": "compare",
    "curriculum": "select",
}
# The optional inputs, each with the entry of `needs` that requests it.
NEEDED_FOR = {"ref_log_probs": "reference", "references": "reference", "turn_ids": "turns", "roles": "turns"} | {
    name: name
    for name in [
        "values",
        "baselines",
        "old_log_probs",
        "sum_pi_squared",
        "components",
        "entropy",
        "tokens",
        "episodes",
    ]
}


class InterfaceError(Exception):
    """A plugin does not follow the interface of its kind. The message is shown without a traceback."""


class Inputs(SimpleNamespace):
    """A call's inputs, as attributes. Reading a missing one raises an error that says how to request it."""

    def __getattr__(self, name: str) -> Any:
        hint = f'add "{NEEDED_FOR[name]}" to `needs`' if name in NEEDED_FOR else f"there are {', '.join(vars(self))}"
        raise AttributeError(f"there is no `{name}` among the inputs; {hint}")


class Batch(Inputs):
    """A packed batch: each [tokens] array is all the sequences concatenated, with no padding."""

    @functools.cached_property
    def lengths(self) -> Any:
        return self.offsets[1:] - self.offsets[:-1]

    def sequences(self) -> list[slice]:
        """Returns each sequence's slice of the [tokens] arrays."""
        ends = self.offsets.tolist()
        return [slice(start, end) for start, end in zip(ends, ends[1:])]

    def turns(self, sequence: slice) -> list[slice]:
        """Returns the slice of each turn of one of the `sequences()`."""
        starts = sequence.start + np.flatnonzero(np.diff(self.turn_ids[sequence], prepend=-1))
        ends = [*starts.tolist(), sequence.stop]
        return [slice(start, end) for start, end in zip(ends, ends[1:])]

    def scores(self) -> Any:
        """Returns [sequences]: the sum of each sequence's rewards."""
        return np.add.reduceat(self.rewards, self.offsets[:-1])

    def groups(self) -> list[Any]:
        """Returns the indices of the sequences in each group. A group is the responses to one prompt."""
        order = np.argsort(self.group_ids, kind="stable")
        return np.split(order, np.flatnonzero(np.diff(self.group_ids[order])) + 1)


def checked_array(value: Any, shape: tuple[int, ...], what: str) -> Any:
    """Converts a plugin's output to a NumPy array, which must be numeric and have the given shape."""
    found = np.asarray(value.detach() if hasattr(value, "detach") else value)
    is_numeric = found.dtype.kind in "fiub"
    if not is_numeric or found.shape != shape:
        expected = f"numbers of the shape {shape}" if shape else "a number"
        actual = f"the shape {found.shape}" if is_numeric else f"{value!r:.60}"
        raise InterfaceError(f"its {what} must be {expected}, not {actual}")
    return found


def checked_number(value: Any, what: str) -> Any:
    return plain(checked_array(value, (), what))


def unpack_result(result: Any, names: list[str], optional: int = 0) -> list[Any]:
    """Returns one value for each of `names`. The plugin may omit the last `optional` values, which become None."""
    given = list(result) if isinstance(result, tuple) else [result]
    if not len(names) - optional <= len(given) <= len(names):
        raise InterfaceError(
            f"it must return ({', '.join(names)}), not {len(given)} values; `autograd = True` adds derivatives"
        )
    return given + [None] * (len(names) - len(given))


def convert_to_tensors(inputs: Inputs, variable: str) -> None:
    """Replaces the arrays in `inputs` with torch tensors, and makes the one named `variable` require a gradient."""
    import torch

    for name, value in vars(inputs).items():
        if isinstance(value, np.ndarray) and name != "keys":
            setattr(inputs, name, torch.from_numpy(value))
    getattr(inputs, variable).requires_grad_()


def autograd_gradient(value: Any, variable: Any) -> Any:
    import torch

    if not getattr(value, "requires_grad", False):
        raise InterfaceError("with autograd it must return a tensor that depends on its inputs, and is not detached")
    return torch.autograd.grad(value.sum(), variable)[0]


class PluginCaller:
    """Wraps one plugin instance, with a method for each call that rlhf can make.

    Each method takes the request's inputs. It returns a tuple of the reply's JSON result, followed by any arrays to
    attach to the reply.
    """

    def __init__(self, plugin: Any) -> None:
        self.plugin = plugin
        self.has_autograd = getattr(plugin, "autograd", False)

    def save(self, _: Batch) -> tuple[Any, ...]:
        state = self.plugin.save() if hasattr(self.plugin, "save") else b""
        if not isinstance(state, bytes):
            raise InterfaceError(f"`save` must return bytes, not {type(state).__name__}")
        return None, state

    def load(self, inputs: Batch) -> tuple[Any, ...]:
        if hasattr(self.plugin, "load"):
            self.plugin.load(inputs.state.tobytes())
        return (None,)

    def score(self, response: Batch) -> tuple[Any, ...]:
        score, details = unpack_result(self.plugin.score(response), ["score", "details"], optional=1)
        return (self.scalar_reply(score, details, "score"),)

    def shape(self, response: Batch) -> tuple[Any, ...]:
        rewards = vars(response).pop("rewards")
        shaped = self.plugin.shape(response, rewards)
        return None, checked_array(rewards if shaped is None else shaped, rewards.shape, "rewards")

    def estimate(self, batch: Batch) -> tuple[Any, ...]:
        names = vars(batch).pop("component_names")
        lengths = batch.lengths
        if "components" in vars(batch):
            batch.components = dict(zip(names, batch.components.reshape(len(names), len(lengths))))
        advantages, returns = unpack_result(self.plugin.estimate(batch), ["advantages", "returns"], optional=1)
        if returns is None and "values" in vars(batch):
            raise InterfaceError(
                "it needs `values`, so it must return (advantages, returns): the critic learns the returns"
            )

        def per_token(values: Any, what: str) -> Any:
            if np.shape(values) == lengths.shape:
                return np.repeat(checked_array(values, lengths.shape, what), lengths)
            return checked_array(values, (int(lengths.sum()),), f"{what}, for each token or else each sequence,")

        return (
            None,
            per_token(advantages, "advantages"),
            per_token(advantages if returns is None else returns, "returns"),
        )

    def divergence(self, inputs: Batch) -> tuple[Any, ...]:
        shape = inputs.log_probs.shape
        if self.has_autograd:
            convert_to_tensors(inputs, "log_probs")
        result = self.plugin.divergence(inputs.log_probs, inputs.ref_log_probs)
        if self.has_autograd:
            result = result, autograd_gradient(result, inputs.log_probs)
        values, derivatives = unpack_result(result, ["values", "derivatives"])
        return None, checked_array(values, shape, "values"), checked_array(derivatives, shape, "derivatives")

    def coefficient(self, inputs: Batch) -> tuple[Any, ...]:
        return (self.scalar_reply(self.plugin.coefficient(inputs.step, inputs.total_steps), None, "coefficient"),)

    def observe(self, inputs: Batch) -> tuple[Any, ...]:
        if hasattr(self.plugin, "observe"):
            self.plugin.observe(inputs.kl.item(), inputs.samples)
        return (None,)

    def prepare(self, batch: Batch) -> tuple[Any, ...]:
        if self.has_autograd:
            convert_to_tensors(batch, "log_probs")
        self.plugin.prepare(batch)
        return (None,)

    def loss(self, batch: Batch) -> tuple[Any, ...]:
        shape = batch.log_probs.shape
        if self.has_autograd:
            convert_to_tensors(batch, "log_probs")
            log_probs = batch.log_probs
            loss, metrics = unpack_result(self.plugin.loss(batch), ["loss", "metrics"], optional=1)
            gradient = autograd_gradient(loss, log_probs)
        else:
            loss, gradient, metrics = unpack_result(
                self.plugin.loss(batch), ["loss", "gradient", "metrics"], optional=1
            )
        return self.scalar_reply(loss, metrics, "loss"), checked_array(gradient, shape, "gradient")

    def compare(self, batch: Batch) -> tuple[Any, ...]:
        count = len(batch.margins)
        pairs = Inputs(**{name: value.reshape(count, 2) for name, value in vars(batch).items() if name != "margins"})
        pairs.margins = batch.margins
        if self.has_autograd:
            convert_to_tensors(pairs, "scores")
        scores = pairs.scores
        result = self.plugin.compare(pairs)
        if self.has_autograd:
            result = result, autograd_gradient(result, scores)
        losses, derivatives = unpack_result(result, ["losses", "derivatives"])
        if hasattr(self.plugin, "rewards"):
            rewards = self.plugin.rewards(pairs)
        else:
            rewards = scores - vars(pairs).get("references", 0)
        shape = (count, 2)
        return (
            None,
            checked_array(losses, (count,), "losses"),
            checked_array(derivatives, shape, "derivatives"),
            checked_array(rewards, shape, "rewards"),
        )

    def select(self, inputs: Batch) -> tuple[Any, ...]:
        rows = vars(inputs).pop("rows")
        chosen = self.plugin.select(Inputs(**vars(inputs)), rows) if hasattr(self.plugin, "select") else None
        found = np.asarray(rows if chosen is None else chosen)
        if found.ndim != 1 or found.dtype.kind not in "iu" or (found < 0).any():
            raise InterfaceError(f"`select` must return a list of row numbers, not {chosen!r:.60}")
        return (found.tolist(),)

    def record(self, inputs: Batch) -> tuple[Any, ...]:
        group = Inputs(**vars(inputs))
        if "episodes" in vars(group):
            group.episodes = group.episodes.tobytes()
        if hasattr(self.plugin, "record"):
            self.plugin.record(group)
        return (None,)

    def replay(self, inputs: Batch) -> tuple[Any, ...]:
        groups = list(self.plugin.replay(Inputs(**vars(inputs))) or [])
        if not all(isinstance(episodes, bytes) for episodes in groups):
            raise InterfaceError("`replay` must return a list that holds the `episodes` of earlier groups")
        return None, *groups

    def scalar_reply(self, value: Any, named: dict[str, Any] | None, what: str) -> dict[str, Any]:
        metrics = {str(name): checked_number(each, f"`{name}`") for name, each in (named or {}).items()}
        return {"value": checked_number(value, what), "metrics": metrics}
