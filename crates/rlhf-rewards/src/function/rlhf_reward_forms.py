"""Finds a user's reward functions, and tells from each one's signature whether it is in verl's form or in TRL's."""

from __future__ import annotations

import functools
import inspect
import os
from inspect import Parameter
from types import ModuleType
from typing import Any

from rlhf_common import import_from

DEFAULT_NAME = "compute_score"
VERL_ARGUMENTS = ["data_source", "solution_str", "ground_truth", "extra_info"]
TRL_ARGUMENTS = ["prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric"]
# A function with one of these parameters is in TRL's form.
TRL_MARKERS = {"prompts", "completions", "completion_ids", "environments"}


def parameters_of(function: Any, follow_wrapped: bool = True) -> dict[str, Parameter]:
    try:
        return dict(inspect.signature(function, follow_wrapped=follow_wrapped).parameters)
    except ValueError:
        # A function written in C may have no signature.
        return {"kwargs": Parameter("kwargs", Parameter.VAR_KEYWORD)}


def has_var_keyword(parameters: dict[str, Parameter]) -> bool:
    return any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters.values())


def is_required_keyword(parameter: Parameter) -> bool:
    is_keyword = parameter.kind in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
    return is_keyword and parameter.default is Parameter.empty


def unwrap_partial(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return function


class RewardFunction:
    def __init__(self, function: Any, name: str | None, path: str, file: str | None, kwargs: dict[str, Any]) -> None:
        """`name` is None for a function from a module's `reward_funcs` list."""
        if not callable(function):
            raise TypeError(f"`reward_funcs` holds {function!r}, which is no function; a model is reward.model.path")
        inner = unwrap_partial(function)
        self.function = function
        self.path = path
        self.file = file
        self.is_listed = name is None
        self.name = name or getattr(inner, "__name__", type(inner).__name__).strip("<>")
        self.is_async = any(map(inspect.iscoroutinefunction, [inner, inspect.unwrap(inner), type(inner).__call__]))

        declared = parameters_of(function)
        self.is_batch = "solution_str" not in declared and (self.is_listed or not TRL_MARKERS.isdisjoint(declared))
        # A function in verl's form gets every argument, so for a decorated one it is the wrapper's signature that
        # counts.
        self.parameters = declared if self.is_batch else parameters_of(function, follow_wrapped=False)
        # A `prompt` with a default other than None is the function's own text, such as a judge's instructions.
        self.takes_prompt = (
            not self.is_batch
            and "prompt" in self.parameters
            and "prompt" not in kwargs
            and self.parameters["prompt"].default in (None, Parameter.empty)
        )

        supplied = [*(TRL_ARGUMENTS if self.is_batch else VERL_ARGUMENTS), *kwargs]
        if self.takes_prompt:
            supplied.append("prompt")
        # Any other required parameter is filled from the row's column of that name.
        required = [parameter.name for parameter in self.parameters.values() if is_required_keyword(parameter)]
        self.columns = [column for column in required if column not in supplied]
        self.check_signature([*supplied, *self.columns])

    def check_signature(self, argument_names: list[str]) -> None:
        arguments = self.accepted_arguments(dict.fromkeys(argument_names))
        try:
            inspect.Signature(list(self.parameters.values())).bind(**arguments)
        except TypeError as error:
            raise TypeError(f"`{self.name}`: {error}; it is called with the keywords {', '.join(arguments)}") from None

    def accepted_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Leaves out the arguments that a function in TRL's form has no parameter for."""
        if not self.is_batch or has_var_keyword(self.parameters):
            return arguments
        return {name: value for name, value in arguments.items() if name in self.parameters}

    def describe(self) -> dict[str, Any]:
        """Returns the fields of Rust's `FunctionInfo`, apart from `modules`."""
        fields = ["name", "path", "file", "is_listed", "is_batch", "is_async", "takes_prompt", "columns"]
        return {field: getattr(self, field) for field in fields}


def default_functions(module: ModuleType) -> list[tuple[Any, str | None]]:
    """Returns the functions to use, with their names, when the settings name none.

    They are `compute_score`, or else the list `reward_funcs`, or else every public function in TRL's form.
    """
    if callable(getattr(module, DEFAULT_NAME, None)):
        return [(getattr(module, DEFAULT_NAME), DEFAULT_NAME)]
    listed = getattr(module, "reward_funcs", None)
    if listed is not None:
        functions = listed if isinstance(listed, (list, tuple)) else [listed]
        return [(function, None) for function in functions]

    def is_trl_reward(name: str, value: Any) -> bool:
        if name.startswith("_") or not inspect.isfunction(value) or value.__module__ != module.__name__:
            return False
        parameters = parameters_of(value)
        if TRL_MARKERS.isdisjoint(parameters):
            return False
        return has_var_keyword(parameters) or {"prompts", "completions"} <= set(parameters)

    return [(value, name) for name, value in vars(module).items() if is_trl_reward(name, value)]


def not_found_error(names: list[str], modules: list[ModuleType]) -> AttributeError:
    defined = [name for module in modules for name, value in vars(module).items() if inspect.isfunction(value)]
    files = " or ".join(os.path.basename(getattr(module, "__file__", None) or module.__name__) for module in modules)
    return AttributeError(
        f"{files} has no function `{'` or `'.join(names)}` (it has {', '.join(defined) or 'none'}); "
        "set reward.function.name"
    )


def find_rewards(specs: list[list[Any]], names: list[str], kwargs: dict[str, Any]) -> list[RewardFunction]:
    """Imports the reward functions.

    Each of `specs` is a path and a function's name. If that name is None, the path supplies those of `names` that it
    defines.
    """
    names = names or [DEFAULT_NAME]
    paths = dict.fromkeys(path for path, _ in specs)
    modules = {path: import_from(path, f"custom_module{index or ''}") for index, path in enumerate(paths)}
    rewards = []
    for path, name_in_spec in specs:
        module = modules[path]
        wanted = [name_in_spec] if name_in_spec else names
        if name_in_spec is None and names == [DEFAULT_NAME]:
            found = default_functions(module)
        else:
            found = [(getattr(module, name), name) for name in wanted if callable(getattr(module, name, None))]
        if not found:
            raise not_found_error(wanted, [module])
        file = getattr(module, "__file__", None)
        rewards += [RewardFunction(function, name, path, file, kwargs) for function, name in found]
    for name in names:
        if name != DEFAULT_NAME and all(reward.name != name for reward in rewards):
            raise not_found_error([name], list(modules.values()))
    return rewards
