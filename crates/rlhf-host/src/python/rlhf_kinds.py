"""How a plugin of each kind is called: what its methods get, and what they may give back."""

from __future__ import annotations

import functools
from types import SimpleNamespace
from typing import Any

import numpy as np
from rlhf_common import plain

# Of each kind, the method that a plugin must have.
METHODS = {
    "reward": "score",
    "shaper": "shape",
    "advantage": "estimate",
    "kl": "divergence",
    "kl-control": "coefficient",
    "policy-loss": "loss",
    "preference-loss": "compare",
}
# The inputs that are there only on request, and what to ask for.
NEEDED_FOR = {"ref_log_probs": "reference", "references": "reference"} | {
    name: name for name in ["values", "baselines", "old_log_probs", "sum_pi_squared", "components", "entropy", "tokens"]
}


class Misfit(Exception):
    """A plugin gave or asked for what its kind does not allow."""


class Inputs(SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        hint = f'add "{NEEDED_FOR[name]}" to `needs`' if name in NEEDED_FOR else f"there are {', '.join(vars(self))}"
        raise AttributeError(f"there is no `{name}` among the inputs; {hint}")


class Batch(Inputs):
    """Sequences end to end, with no padding."""

    @functools.cached_property
    def lengths(self) -> Any:
        return self.offsets[1:] - self.offsets[:-1]

    def sequences(self) -> list[slice]:
        """Each one's place among the tokens."""
        ends = self.offsets.tolist()
        return [slice(start, end) for start, end in zip(ends, ends[1:])]

    def scores(self) -> Any:
        """The sum of each sequence's rewards."""
        return np.add.reduceat(self.rewards, self.offsets[:-1])

    def groups(self) -> list[Any]:
        """The sequences of each group."""
        order = np.argsort(self.group_ids, kind="stable")
        return np.split(order, np.flatnonzero(np.diff(self.group_ids[order])) + 1)


def array(value: Any, shape: tuple[int, ...], what: str) -> Any:
    found = np.asarray(value.detach() if hasattr(value, "detach") else value)
    if found.dtype.kind not in "fiub" or found.shape != shape:
        seen = f"the shape {found.shape}" if found.dtype.kind in "fiub" else f"{value!r:.60}"
        raise Misfit(f"its {what} must be {f'numbers of the shape {shape}' if shape else 'a number'}, not {seen}")
    return found


def number(value: Any, what: str) -> Any:
    return plain(array(value, (), what))


def parts(result: Any, names: list[str], optional: int = 0) -> list[Any]:
    """A result's parts, with None for the last ones if they were left out."""
    given = list(result) if isinstance(result, tuple) else [result]
    if not len(names) - optional <= len(given) <= len(names):
        raise Misfit(
            f"it must return ({', '.join(names)}), not {len(given)} values; `autograd = True` adds derivatives"
        )
    return given + [None] * (len(names) - len(given))


def tensors(inputs: Inputs, variable: str) -> None:
    import torch

    for name, value in vars(inputs).items():
        if isinstance(value, np.ndarray) and name != "keys":
            setattr(inputs, name, torch.from_numpy(value))
    getattr(inputs, variable).requires_grad_()


def gradient_of(value: Any, variable: Any) -> Any:
    import torch

    if not getattr(value, "requires_grad", False):
        raise Misfit("with autograd it must return a tensor that depends on its inputs, and is not detached")
    return torch.autograd.grad(value.sum(), variable)[0]


class Calls:
    """Each method takes a request's inputs. It gives the reply's result, and then its arrays."""

    def __init__(self, plugin: Any) -> None:
        self.plugin, self.has_autograd = plugin, getattr(plugin, "autograd", False)

    def save(self, _: Batch) -> tuple[Any, ...]:
        state = self.plugin.save() if hasattr(self.plugin, "save") else b""
        if not isinstance(state, bytes):
            raise Misfit(f"`save` must return bytes, not {type(state).__name__}")
        return None, state

    def load(self, inputs: Batch) -> tuple[Any, ...]:
        if hasattr(self.plugin, "load"):
            self.plugin.load(inputs.state.tobytes())
        return (None,)

    def score(self, response: Batch) -> tuple[Any, ...]:
        score, details = parts(self.plugin.score(response), ["score", "details"], optional=1)
        return (self.summary(score, details, "score"),)

    def shape(self, response: Batch) -> tuple[Any, ...]:
        rewards = vars(response).pop("rewards")
        shaped = self.plugin.shape(response, rewards)
        return None, array(rewards if shaped is None else shaped, rewards.shape, "rewards")

    def estimate(self, batch: Batch) -> tuple[Any, ...]:
        names, lengths = vars(batch).pop("component_names"), batch.lengths
        if "components" in vars(batch):
            batch.components = dict(zip(names, batch.components.reshape(len(names), len(lengths))))
        advantages, returns = parts(self.plugin.estimate(batch), ["advantages", "returns"], optional=1)
        if returns is None and "values" in vars(batch):
            raise Misfit("it needs `values`, so it must return (advantages, returns): the critic learns the returns")

        def per_token(values: Any, what: str) -> Any:
            if np.shape(values) == lengths.shape:
                return np.repeat(array(values, lengths.shape, what), lengths)
            return array(values, (int(lengths.sum()),), f"{what}, for each token or else each sequence,")

        return (
            None,
            per_token(advantages, "advantages"),
            per_token(advantages if returns is None else returns, "returns"),
        )

    def divergence(self, inputs: Batch) -> tuple[Any, ...]:
        shape = inputs.log_probs.shape
        if self.has_autograd:
            tensors(inputs, "log_probs")
        result = self.plugin.divergence(inputs.log_probs, inputs.ref_log_probs)
        if self.has_autograd:
            result = result, gradient_of(result, inputs.log_probs)
        values, derivatives = parts(result, ["values", "derivatives"])
        return None, array(values, shape, "values"), array(derivatives, shape, "derivatives")

    def coefficient(self, inputs: Batch) -> tuple[Any, ...]:
        return (self.summary(self.plugin.coefficient(inputs.step, inputs.total_steps), None, "coefficient"),)

    def observe(self, inputs: Batch) -> tuple[Any, ...]:
        if hasattr(self.plugin, "observe"):
            self.plugin.observe(inputs.kl.item(), inputs.samples)
        return (None,)

    def prepare(self, batch: Batch) -> tuple[Any, ...]:
        if self.has_autograd:
            tensors(batch, "log_probs")
        self.plugin.prepare(batch)
        return (None,)

    def loss(self, batch: Batch) -> tuple[Any, ...]:
        shape = batch.log_probs.shape
        if self.has_autograd:
            tensors(batch, "log_probs")
            log_probs = batch.log_probs
            loss, metrics = parts(self.plugin.loss(batch), ["loss", "metrics"], optional=1)
            gradient = gradient_of(loss, log_probs)
        else:
            loss, gradient, metrics = parts(self.plugin.loss(batch), ["loss", "gradient", "metrics"], optional=1)
        return self.summary(loss, metrics, "loss"), array(gradient, shape, "gradient")

    def compare(self, batch: Batch) -> tuple[Any, ...]:
        count = len(batch.margins)
        pairs = Inputs(**{name: value.reshape(count, 2) for name, value in vars(batch).items() if name != "margins"})
        pairs.margins = batch.margins
        if self.has_autograd:
            tensors(pairs, "scores")
        scores, result = pairs.scores, self.plugin.compare(pairs)
        if self.has_autograd:
            result = result, gradient_of(result, scores)
        losses, derivatives = parts(result, ["losses", "derivatives"])
        rewards = (
            self.plugin.rewards(pairs) if hasattr(self.plugin, "rewards") else scores - vars(pairs).get("references", 0)
        )
        shape = (count, 2)
        return (
            None,
            array(losses, (count,), "losses"),
            array(derivatives, shape, "derivatives"),
            array(rewards, shape, "rewards"),
        )

    def summary(self, value: Any, named: dict[str, Any] | None, what: str) -> dict[str, Any]:
        metrics = {str(name): number(each, f"`{name}`") for name, each in (named or {}).items()}
        return {"value": number(value, what), "metrics": metrics}
