"""Runs the user's agent."""

import inspect
import os
from typing import Any

from rlhf_common import import_from
from rlhf_results import as_task_result, maybe_await
from rlhf_trl import public_definitions


class Context(dict):  # type: ignore[type-arg]
    """An episode's `step`, `group` and `sample`, as keys and as attributes."""

    def __init__(self, fields: "dict[str, int]") -> None:
        super().__init__(fields)
        vars(self).update(fields)


class Agent:
    """The user's agent: either a function `run`, or a class with such a method, which is created for each episode."""

    def __init__(self, setup: "dict[str, Any]") -> None:
        module = import_from(setup["agent"], "agent_module")
        self.function: Any = getattr(module, "run", None)
        self.agent_class: Any = None
        if not callable(self.function):
            classes = public_definitions(module, lambda value: inspect.isclass(value) and hasattr(value, "run"))
            if len(classes) != 1:
                raise TypeError("it needs a function `run(data, base_url, api_key)`, or one class with such a method")
            (self.agent_class,) = classes.values()
        run: Any = self.agent_class.run if self.agent_class else self.function
        self.signature = inspect.signature(run)
        parameters = self.signature.parameters
        takes_any_keyword = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        self.takes_server = takes_any_keyword or "base_url" in parameters or "api_key" in parameters
        self.keywords = ["base_url", "api_key"] * self.takes_server + ["context"] * ("context" in parameters)

    def describe(self) -> "dict[str, Any]":
        """Checks the agent's signature. An agent has no tools to describe."""
        positional = ["self", "data"] if self.agent_class else ["data"]
        try:
            self.signature.bind(*positional, **dict.fromkeys(self.keywords))
        except TypeError as error:
            raise TypeError(f"{error}; it is called as run(data, base_url=…, api_key=…)") from None
        return {}

    def run(self, row: "dict[str, Any]", context: "dict[str, int]", variables: "dict[str, str]", **server: str) -> Any:
        """An agent that is not async runs here, outside the event loop, so it may run its own."""
        # An agent that takes the server as arguments may use the variables for a model of its own, such as a judge.
        if not self.takes_server:
            os.environ.update(variables)
        available = {**server, "context": Context(context)}
        run = self.agent_class().run if self.agent_class else self.function
        return self.await_result(run(row, **{name: available[name] for name in self.keywords}))

    async def await_result(self, started: Any) -> Any:
        result = await maybe_await(started)
        return None if result is None else as_task_result(result)
