"""TRL's tools and environments, called as its GRPO trainer calls them and with the same texts for the model."""

import asyncio
import functools
import inspect
from types import ModuleType
from typing import Any, Callable

from rlhf_common import as_score, describe, import_from
from rlhf_schemas import schema_of


async def awaited(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


def own(module: ModuleType, is_wanted: Callable[[Any], bool]) -> "dict[str, Any]":
    """What a module defines in public, in order."""
    public = {name: value for name, value in vars(module).items() if not name.startswith("_") and is_wanted(value)}
    return {name: value for name, value in public.items() if value.__module__ == module.__name__}


def factories_in(module: ModuleType) -> "dict[str, Any]":
    named = getattr(module, "environment_factory", None)
    if named is not None:
        return named if isinstance(named, dict) else {getattr(named, "__name__", "environment"): named}
    classes = own(module, lambda value: inspect.isclass(value) and hasattr(value, "reset"))
    if not classes:
        raise TypeError(f"{module.__file__} has no class with a `reset` method")
    return classes


def methods_of(kind: type) -> "list[str]":
    names = [name for name, _ in inspect.getmembers(kind, inspect.isfunction)]
    return [name for name in names if not name.startswith("_") and name not in ("reset", "get_reward")]


def as_text(result: Any) -> str:
    """TRL takes a list for a message's parts."""
    if isinstance(result, list) and result and all(isinstance(part, dict) and "type" in part for part in result):
        if all(part["type"] == "text" for part in result):
            return "".join(part["text"] for part in result)
        if any(part["type"] == "image" for part in result):
            raise ValueError("it gave an image, and rlhf reads text only")
    return str(result)


class TrlTools:
    def __init__(self, setup: "dict[str, Any]") -> None:
        paths = [setup["tools"], setup["environment"], setup["environment"] and setup["reward"]["path"]]
        modules = {path: import_from(path, f"task_{at}") for at, path in enumerate(dict.fromkeys(paths)) if path}
        tools, environment, reward = map(modules.get, paths)
        self.functions = {}
        if tools:
            listed = getattr(tools, "tools", None)
            found = listed if isinstance(listed, (list, tuple)) else own(tools, inspect.isfunction).values()
            self.functions = {each.__name__: each for each in found if each.__name__ != setup["reward"]["name"]}
        self.factories = factories_in(environment) if environment else {}
        # A reward function that reads the instances must run where they are.
        function, self.reward = getattr(reward, setup["reward"]["name"], None), None
        if inspect.isfunction(function) and "environments" in inspect.signature(function).parameters:
            self.reward = functools.partial(function, **setup["reward"]["kwargs"])
        self.instances: "dict[str, Any]" = {}
        self.instance: Any = None

    def describe(self) -> "dict[str, Any]":
        def environment(factory: Any) -> "dict[str, Any]":
            kind = factory if inspect.isclass(factory) else type(factory())
            schemas = [schema_of(getattr(kind, name)) for name in methods_of(kind)]
            return {"tools": schemas, "gives_scores": hasattr(kind, "get_reward") or self.reward is not None}

        environments = {name: environment(factory) for name, factory in self.factories.items()}
        schemas = [schema_of(function) for function in self.functions.values()]
        return {"tools": schemas, "environments": environments, "runs_reward_function": self.reward is not None}

    def reset(self, row: "dict[str, Any]", environment: "str | None", **_: Any) -> Any:
        self.row, self.instance, self.tools = row, None, dict(self.functions)
        if environment is None:
            return None
        if environment not in self.instances:
            self.instances[environment] = self.factories[environment]()
        self.instance = self.instances[environment]
        self.tools.update({name: getattr(self.instance, name) for name in methods_of(type(self.instance))})
        given = {key: value for key, value in row.items() if key != "environment" or len(self.factories) == 1}
        observation = self.instance.reset(**given)
        return self.observed(observation) if inspect.isawaitable(observation) else self.as_observation(observation)

    async def observed(self, observation: Any) -> "str | None":
        return self.as_observation(await observation)

    def as_observation(self, observation: Any) -> "str | None":
        return None if observation is None else as_text(observation)

    def call(self, calls: "list[dict[str, Any]]", **_: Any) -> Any:
        """Plain functions run outside the event loop, where they may start one of their own."""
        started = [self.start(**call) for call in calls]

        async def results() -> Any:
            return await asyncio.gather(*(self.result(call["name"], each) for call, each in zip(calls, started)))

        return results()

    def start(self, name: str, arguments: "dict[str, Any]") -> Any:
        try:
            if name not in self.tools:
                raise ValueError(f"Tool {name} not found.")
            return self.tools[name](**arguments)
        except Exception as error:
            return error

    async def result(self, name: str, started: Any) -> "dict[str, Any]":
        try:
            result = await awaited(started)
        except Exception as error:
            result = error
        if isinstance(result, Exception):
            return {"text": str({"error": str(result)}), "error": f"`{name}`: {describe(result)}"}
        return {"text": as_text(result)}

    def finish(self, prompt: "list[Any]", completion: "list[Any]") -> Any:
        scores = {}
        if hasattr(self.instance, "get_reward"):
            scores["get_reward"] = self.instance.get_reward()
        if self.reward:
            columns = {key: [value] for key, value in self.row.items() if key != "prompt"}
            given = {**columns, "prompts": [prompt], "completions": [completion], "environments": [self.instance]}
            taken = inspect.signature(self.reward).parameters
            takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values())
            scores["function"] = self.reward(**{key: given[key] for key in given if takes_any or key in taken})
        return self.total(scores)

    async def total(self, started: "dict[str, Any]") -> "dict[str, Any]":
        scores = {name: as_score(await awaited(score)) for name, score in started.items()}
        return {
            "score": {"score": sum(scores.values()), **scores} if len(scores) > 1 else next(iter(scores.values()), None)
        }
