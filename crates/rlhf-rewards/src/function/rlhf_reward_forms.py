"""Finds a user's reward functions, and tells by each one's signature whether it is in verl's form or in TRL's."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
from types import ModuleType
from typing import Any

from rlhf_common import import_from

DEFAULT = "compute_score"
OF_VERL = ["data_source", "solution_str", "ground_truth", "extra_info"]
OF_TRL = ["prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric"]
# A function that names one of these takes whole batches.
SIGNS_OF_TRL = {"prompts", "completions", "completion_ids", "environments"}


def parameters(function: Any, follow_wrapped: bool = True) -> dict[str, inspect.Parameter]:
    # A function written in C may have no signature.
    with contextlib.suppress(ValueError):
        return dict(inspect.signature(function, follow_wrapped=follow_wrapped).parameters)
    return {"kwargs": inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)}


def takes_any(taken: dict[str, inspect.Parameter]) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in taken.values())


def innermost(function: Any) -> Any:
    return innermost(function.func) if isinstance(function, functools.partial) else function


class Reward:
    def __init__(self, function: Any, name: str | None, path: str, file: str | None, kwargs: dict[str, Any]) -> None:
        """One with no `name` is from a list of `reward_funcs`."""
        if not callable(function):
            raise TypeError(f"`reward_funcs` holds {function!r}, which is no function; a model is reward.model.path")
        inner, taken = innermost(function), parameters(function)
        self.function, self.path, self.file, self.is_listed = function, path, file, name is None
        self.name = name or getattr(inner, "__name__", type(inner).__name__).strip("<>")
        self.is_batch = "solution_str" not in taken and (self.is_listed or not SIGNS_OF_TRL.isdisjoint(taken))
        self.is_async = any(map(inspect.iscoroutinefunction, [inner, inspect.unwrap(inner), type(inner).__call__]))
        self.taken = taken if self.is_batch else parameters(function, follow_wrapped=False)
        self.takes_prompt = not self.is_batch and "prompt" in self.taken and "prompt" not in kwargs
        # Any other default is the function's own text, such as a judge's instructions.
        self.takes_prompt = self.takes_prompt and self.taken["prompt"].default in (None, inspect.Parameter.empty)
        given = [*(OF_TRL if self.is_batch else OF_VERL), *kwargs, *["prompt"] * self.takes_prompt]
        by_name = [each for each in self.taken.values() if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        self.columns = [each.name for each in by_name if each.default is each.empty and each.name not in given]
        names = self.accepted(dict.fromkeys([*given, *self.columns]))
        try:
            inspect.Signature(list(self.taken.values())).bind(**names)
        except TypeError as error:
            raise TypeError(f"`{self.name}`: {error}; it is called with the keywords {', '.join(names)}") from None

    def accepted(self, arguments: dict[str, Any]) -> dict[str, Any]:
        if not self.is_batch or takes_any(self.taken):
            return arguments
        return {name: value for name, value in arguments.items() if name in self.taken}

    def describe(self) -> dict[str, Any]:
        fields = ["name", "path", "file", "is_listed", "is_batch", "is_async", "takes_prompt", "columns"]
        return {field: getattr(self, field) for field in fields}


def offered(module: ModuleType) -> list[tuple[Any, str | None]]:
    """What a module offers when no function is named."""
    if callable(getattr(module, DEFAULT, None)):
        return [(getattr(module, DEFAULT), DEFAULT)]
    listed = getattr(module, "reward_funcs", None)
    if listed is not None:
        return [(each, None) for each in (listed if isinstance(listed, (list, tuple)) else [listed])]

    def is_reward(name: str, value: Any) -> bool:
        if name.startswith("_") or not inspect.isfunction(value) or value.__module__ != module.__name__:
            return False
        taken = parameters(value)
        return not SIGNS_OF_TRL.isdisjoint(taken) and (takes_any(taken) or {"prompts", "completions"} <= set(taken))

    return [(value, name) for name, value in vars(module).items() if is_reward(name, value)]


def lacking(names: list[str], modules: list[ModuleType]) -> AttributeError:
    known = [name for module in modules for name, value in vars(module).items() if inspect.isfunction(value)]
    place = " or ".join(os.path.basename(getattr(module, "__file__", None) or module.__name__) for module in modules)
    return AttributeError(
        f"{place} has no function `{'` or `'.join(names)}` (it has {', '.join(known) or 'none'}); "
        "set reward.function.name"
    )


def find(specs: list[list[Any]], names: list[str], kwargs: dict[str, Any]) -> list[Reward]:
    """`specs` are paths, each with the name of a function or else None, for those of `names` that it has."""
    paths, names, rewards = dict.fromkeys(path for path, _ in specs), names or [DEFAULT], []
    modules = {path: import_from(path, f"custom_module{at or ''}") for at, path in enumerate(paths)}
    for path, own in specs:
        module, wanted = modules[path], [own] if own else names
        named = [(getattr(module, name), name) for name in wanted if callable(getattr(module, name, None))]
        found = offered(module) if own is None and names == [DEFAULT] else named
        if not found:
            raise lacking(wanted, [module])
        rewards += [Reward(function, name, path, getattr(module, "__file__", None), kwargs) for function, name in found]
    for name in names:
        if name != DEFAULT and all(reward.name != name for reward in rewards):
            raise lacking([name], list(modules.values()))
    return rewards
