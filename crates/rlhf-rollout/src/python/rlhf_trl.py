"""Runs TRL's tools and environments as its GRPO trainer does, and gives the model the same texts."""

import asyncio
import functools
import inspect
from types import ModuleType
from typing import Any, Callable

from rlhf_common import describe_error, import_from
from rlhf_mcp import McpServerError, mcp_tools
from rlhf_results import as_task_result, maybe_await
from rlhf_schemas import schema_of


def public_definitions(module: ModuleType, is_wanted: Callable[[Any], bool]) -> "dict[str, Any]":
    """Returns the wanted public functions or classes that a module defines itself, in order."""
    public = {name: value for name, value in vars(module).items() if not name.startswith("_") and is_wanted(value)}
    return {name: value for name, value in public.items() if value.__module__ == module.__name__}


def tool_functions(module: ModuleType) -> "list[Any]":
    """Returns the module's list `tools`, or else its public functions."""
    listed = getattr(module, "tools", None)
    if isinstance(listed, (list, tuple)):
        return list(listed)
    return list(public_definitions(module, inspect.isfunction).values())


def environment_factories(module: ModuleType) -> "dict[str, Any]":
    """Returns the module's `environment_factory` by name, or else its classes that have a `reset` method."""
    factory = getattr(module, "environment_factory", None)
    if isinstance(factory, dict):
        return factory
    if factory is not None:
        return {getattr(factory, "__name__", "environment"): factory}
    classes = public_definitions(module, lambda value: inspect.isclass(value) and hasattr(value, "reset"))
    if not classes:
        raise TypeError(f"{module.__file__} has no class with a `reset` method")
    return classes


def tool_method_names(environment_class: type) -> "list[str]":
    names = [name for name, _ in inspect.getmembers(environment_class, inspect.isfunction)]
    return [name for name in names if not name.startswith("_") and name not in ("reset", "get_reward")]


def as_text(result: Any) -> str:
    """Converts a tool's result to text. As in TRL, a list of dicts with a `type` holds the parts of a message."""
    if isinstance(result, list) and result and all(isinstance(part, dict) and "type" in part for part in result):
        if all(part["type"] == "text" for part in result):
            return "".join(part["text"] for part in result)
        if any(part["type"] == "image" for part in result):
            raise ValueError("it gave an image, and rlhf reads text only")
    return str(result)


class TrlTools:
    """`reset`, `call` and `finish` call the user's functions outside the event loop, so that those may run their own.

    Each then returns a coroutine, which awaits the functions that were async.
    """

    def __init__(self, setup: "dict[str, Any]", named_environment: Any = None) -> None:
        """`named_environment` supplies the rows, and scores the model's last reply."""
        self.named_environment = named_environment
        reward = setup["reward"]
        reward_path = reward["path"] if setup["environment"] else None
        # One file may be named by several settings, and is imported once.
        paths = dict.fromkeys([setup["tools"], setup["environment"], reward_path])
        modules = {path: import_from(path, f"task_{index}") for index, path in enumerate(paths) if path}

        functions = tool_functions(modules[setup["tools"]]) if setup["tools"] else []
        self.functions = {function.__name__: function for function in functions if function.__name__ != reward["name"]}
        self.mcp_tools = mcp_tools(setup["mcp"]) if setup["mcp"] is not None else {}
        for name in self.mcp_tools.keys() & self.functions.keys():
            raise ValueError(f"`{name}` is both a function and an MCP server's tool; rename the function")
        self.factories = environment_factories(modules[setup["environment"]]) if setup["environment"] else {}

        # A reward function that reads the environments has to run in the process that holds them.
        self.reward_function = None
        function = getattr(modules.get(reward_path), reward["name"], None)
        if inspect.isfunction(function) and "environments" in inspect.signature(function).parameters:
            self.reward_function = functools.partial(function, **reward["kwargs"])

        # A worker creates each environment once, and reuses it for later episodes.
        self.environments: "dict[str, Any]" = {}
        # These belong to the current episode.
        self.environment: Any = None
        self.columns: "dict[str, Any]" = {}
        self.tools: "dict[str, Any]" = {}

    def describe(self) -> "dict[str, Any]":
        """Returns the fields of Rust's `TaskDescription`."""
        runs_reward_function = self.reward_function is not None
        environments = {}
        for name, factory in self.factories.items():
            environment_class = factory if inspect.isclass(factory) else type(factory())
            environments[name] = {
                "tools": [schema_of(getattr(environment_class, tool)) for tool in tool_method_names(environment_class)],
                "gives_scores": hasattr(environment_class, "get_reward") or runs_reward_function,
            }
        schemas = [schema_of(function) for function in self.functions.values()]
        schemas += [tool.schema for tool in self.mcp_tools.values()]
        description = {"tools": schemas, "environments": environments, "runs_reward_function": runs_reward_function}
        if self.named_environment:
            environments[self.named_environment.name] = {"tools": [], "gives_scores": True}
            description["rows"] = self.named_environment.row_counts()
        return description

    def row(self, index: int, seed: int, is_held_out: bool) -> Any:
        return self.named_environment.row(index, seed, is_held_out)

    def reset(self, row: "dict[str, Any]", environment: "str | None", **_: Any) -> Any:
        """Starts an episode. The result is the environment's first observation, if it gives one."""
        self.columns = row
        self.environment = None
        self.tools = {**self.functions, **self.mcp_tools}
        if environment is None or self.named_environment:
            return None
        if environment not in self.environments:
            self.environments[environment] = self.factories[environment]()
        self.environment = self.environments[environment]
        for name in tool_method_names(type(self.environment)):
            self.tools[name] = getattr(self.environment, name)
        columns = dict(row)
        if len(self.factories) > 1:
            # This column only selects the environment.
            columns.pop("environment", None)
        observation = self.environment.reset(**columns)
        if inspect.isawaitable(observation):
            return self.await_observation(observation)
        return self.observation_text(observation)

    async def await_observation(self, observation: Any) -> "str | None":
        return self.observation_text(await observation)

    def observation_text(self, observation: Any) -> "str | None":
        return None if observation is None else as_text(observation)

    def call(self, calls: "list[dict[str, Any]]", **_: Any) -> Any:
        """Runs one turn's tool calls. Ordinary functions run in order, and then async ones run concurrently."""
        started = [self.start_call(**call) for call in calls]

        async def gather_results() -> Any:
            results = (self.await_result(call["name"], result) for call, result in zip(calls, started))
            return await asyncio.gather(*results)

        return gather_results()

    def start_call(self, name: str, arguments: "dict[str, Any]") -> Any:
        """Returns the tool's result, its awaitable, or the exception that it raised."""
        try:
            if name not in self.tools:
                raise ValueError(f"Tool {name} not found.")
            return self.tools[name](**arguments)
        except Exception as error:
            return error

    async def await_result(self, name: str, started: Any) -> "dict[str, Any]":
        """Returns the `text` for the model and, if the tool failed, an `error` for the user."""
        try:
            result = await maybe_await(started)
        except McpServerError:
            raise
        except Exception as error:
            result = error
        if isinstance(result, Exception):
            return {"text": str({"error": str(result)}), "error": f"`{name}`: {describe_error(result)}"}
        return {"text": as_text(result)}

    def finish(self, prompt: "list[Any]", completion: "list[Any]") -> Any:
        """Ends the episode. Its score is the sum of the environment's `get_reward` and the reward function."""
        scores = {}
        if self.named_environment:
            scores["environment"] = self.named_environment.score(self.columns, completion[-1]["content"])
        if hasattr(self.environment, "get_reward"):
            scores["get_reward"] = self.environment.get_reward()
        if self.reward_function:
            # The reward function gets a batch of one.
            arguments = {name: [value] for name, value in self.columns.items() if name != "prompt"}
            arguments.update(prompts=[prompt], completions=[completion], environments=[self.environment])
            parameters = inspect.signature(self.reward_function).parameters
            if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
                arguments = {name: value for name, value in arguments.items() if name in parameters}
            scores["function"] = self.reward_function(**arguments)
        return self.await_total(scores)

    async def await_total(self, started: "dict[str, Any]") -> "dict[str, Any]":
        scores = {name: as_task_result(await maybe_await(score)) for name, score in started.items()}
        if len(scores) > 1:
            own = scores.pop("get_reward")
            details = own if isinstance(own, dict) else {"score": own}
            scores = {"get_reward": details.get("score", 0), **scores}
            return {"score": {**details, "score": sum(scores.values()), **scores}}
        return {"score": next(iter(scores.values()), None)}
