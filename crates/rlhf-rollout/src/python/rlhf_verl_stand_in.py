"""The parts of verl that tool files import, for where verl is not installed."""

import asyncio
import copy
import inspect
import json
import sys
import uuid
from typing import Any, Callable

from rlhf_common import stand_in_for_verl
from rlhf_schemas import schema_of

REQUIRED = object()


class Record:
    """As much of a pydantic model as tools use. It too drops unknown fields and dumps the rest in its order."""

    FIELDS: "dict[str, Any]" = {}

    def __init__(self, **given: Any) -> None:
        self._given = set(given)
        for name, default in self.FIELDS.items():
            if name not in given and default is REQUIRED:
                raise ValueError(f"{type(self).__name__} needs `{name}`")
            setattr(self, name, self._read(name, given[name]) if name in given else copy.deepcopy(default))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{type(self).__name__} has no `{name}`")

    def _read(self, name: str, value: Any) -> Any:
        return value

    @classmethod
    def model_validate(cls, value: Any) -> Any:
        return value if isinstance(value, cls) else cls(**value)

    def model_dump(self, exclude_unset: bool = False, exclude_none: bool = False) -> "dict[str, Any]":
        def dump(value: Any) -> Any:
            if isinstance(value, Record):
                return value.model_dump(exclude_unset, exclude_none)
            return {key: dump(inner) for key, inner in value.items()} if isinstance(value, dict) else value

        fields = {name: getattr(self, name) for name in self.FIELDS if name in self._given or not exclude_unset}
        return {name: dump(value) for name, value in fields.items() if value is not None or not exclude_none}


class OpenAIFunctionPropertySchema(Record):
    FIELDS = {"type": REQUIRED, "description": None, "enum": None}


class OpenAIFunctionParametersSchema(Record):
    FIELDS = {"type": REQUIRED, "properties": REQUIRED, "required": []}

    def _read(self, name: str, value: Any) -> Any:
        read = OpenAIFunctionPropertySchema.model_validate
        return {key: read(inner) for key, inner in value.items()} if name == "properties" else value


class OpenAIFunctionSchema(Record):
    NONE = OpenAIFunctionParametersSchema(type="object", properties={}, required=[])
    FIELDS = {"name": REQUIRED, "description": REQUIRED, "parameters": NONE, "strict": False}

    def _read(self, name: str, value: Any) -> Any:
        return OpenAIFunctionParametersSchema.model_validate(value) if name == "parameters" else value


class OpenAIFunctionToolSchema(Record):
    FIELDS = {"type": REQUIRED, "function": REQUIRED}

    def _read(self, name: str, value: Any) -> Any:
        return OpenAIFunctionSchema.model_validate(value) if name == "function" else value


class ToolResponse(Record):
    FIELDS = {"text": None, "image": None, "video": None}

    def _read(self, name: str, value: Any) -> Any:
        if name == "text" and not isinstance(value, (str, type(None))):
            raise ValueError(f"a ToolResponse's text must be a str, not {type(value).__name__}")
        return value

    def is_empty(self) -> bool:
        return not (self.text or self.image or self.video)

    def is_text_only(self) -> bool:
        return bool(self.text) and not (self.image or self.video)


class BaseTool:
    def __init__(self, config: "dict[str, Any]", tool_schema: Any) -> None:
        self.config, self.tool_schema = config, tool_schema
        self.tool_schema = tool_schema or self.get_openai_tool_schema()
        if self.tool_schema is None:
            raise ValueError(f"{type(self).__name__} has no schema; give it a `tool_schema`")
        self.name = self.tool_schema.function.name

    def get_openai_tool_schema(self) -> Any:
        return self.tool_schema

    async def create(self, instance_id: "str | None" = None, **_: Any) -> "tuple[str, ToolResponse]":
        return instance_id or str(uuid.uuid4()), ToolResponse()

    async def execute(self, instance_id: str, parameters: "dict[str, Any]", **_: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no `execute`")

    async def calc_reward(self, instance_id: str, **_: Any) -> float:
        return 0.0

    async def release(self, instance_id: str, **_: Any) -> None:
        pass


class FunctionTool:
    def __init__(self, name: str, fn: Callable[..., Any], tool_schema: Any) -> None:
        self.name, self.fn, self.tool_schema = name, fn, tool_schema

    async def call(self, parameters: "dict[str, Any]") -> Any:
        if inspect.iscoroutinefunction(self.fn):
            return await self.fn(**parameters)
        return await asyncio.to_thread(self.fn, **parameters)


FUNCTION_TOOL_REGISTRY: "dict[str, FunctionTool]" = {}


def function_tool(name: Any = None, *, schema: Any = None) -> Any:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        known_as, whole = name if isinstance(name, str) else function.__name__, schema or schema_of(function)
        if schema is None:
            whole["function"]["name"] = known_as
        tool = FunctionTool(known_as, function, OpenAIFunctionToolSchema.model_validate(whole))
        if FUNCTION_TOOL_REGISTRY.setdefault(known_as, tool).fn is not function:
            raise ValueError(f"two tools are named `{known_as}`; rename one")
        return function

    return register(name) if callable(name) else register


def normalize_function_tool_return(returned: Any) -> "tuple[ToolResponse, float, dict[str, Any]]":
    parts = returned if isinstance(returned, tuple) else (returned,)
    if not 1 <= len(parts) <= 3:
        raise TypeError(f"a tool returned a tuple of {len(parts)}, not a response with any reward and metrics")
    response, reward, metrics = (*parts, None, None)[:3]
    if not isinstance(response, ToolResponse):
        text = json.dumps(response, ensure_ascii=False) if isinstance(response, dict) else str(response)
        response = ToolResponse(text=text)
    return response, float(reward or 0), dict(metrics or {})


def rollout_trace_op(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


def install() -> None:
    modules = ["verl.tools.base_tool", "verl.tools.schemas", "verl.tools.function_tool", "verl.utils.rollout_trace"]
    stand_in_for_verl(["verl.tools", "verl.utils"], modules, sys.modules[__name__])
