"""Substitutes for the parts of verl that tool files import. They are used when verl is not installed."""

import asyncio
import copy
import inspect
import json
import sys
import uuid
from typing import Any, Callable

from rlhf_common import stand_in_for_verl
from rlhf_schemas import schema_of

# This marks a field that has no default.
REQUIRED = object()


class SchemaModel:
    """The part of a pydantic model that tools use. It drops unknown fields, and dumps in the declared order."""

    # The default of each field.
    FIELDS: "dict[str, Any]" = {}

    def __init__(self, **given: Any) -> None:
        self._fields_set = set(given)
        for name, default in self.FIELDS.items():
            if name in given:
                setattr(self, name, self._validate_field(name, given[name]))
            elif default is REQUIRED:
                raise ValueError(f"{type(self).__name__} needs `{name}`")
            else:
                setattr(self, name, copy.deepcopy(default))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{type(self).__name__} has no `{name}`")

    def _validate_field(self, name: str, value: Any) -> Any:
        return value

    @classmethod
    def model_validate(cls, value: Any) -> Any:
        return value if isinstance(value, cls) else cls(**value)

    def model_dump(self, exclude_unset: bool = False, exclude_none: bool = False) -> "dict[str, Any]":
        def dump(value: Any) -> Any:
            if isinstance(value, SchemaModel):
                return value.model_dump(exclude_unset, exclude_none)
            return {key: dump(inner) for key, inner in value.items()} if isinstance(value, dict) else value

        fields = {name: getattr(self, name) for name in self.FIELDS if name in self._fields_set or not exclude_unset}
        return {name: dump(value) for name, value in fields.items() if value is not None or not exclude_none}


class OpenAIFunctionPropertySchema(SchemaModel):
    FIELDS = {"type": REQUIRED, "description": None, "enum": None}


class OpenAIFunctionParametersSchema(SchemaModel):
    FIELDS = {"type": REQUIRED, "properties": REQUIRED, "required": []}

    def _validate_field(self, name: str, value: Any) -> Any:
        if name != "properties":
            return value
        return {key: OpenAIFunctionPropertySchema.model_validate(schema) for key, schema in value.items()}


class OpenAIFunctionSchema(SchemaModel):
    NO_PARAMETERS = OpenAIFunctionParametersSchema(type="object", properties={}, required=[])
    FIELDS = {"name": REQUIRED, "description": REQUIRED, "parameters": NO_PARAMETERS, "strict": False}

    def _validate_field(self, name: str, value: Any) -> Any:
        return OpenAIFunctionParametersSchema.model_validate(value) if name == "parameters" else value


class OpenAIFunctionToolSchema(SchemaModel):
    FIELDS = {"type": REQUIRED, "function": REQUIRED}

    def _validate_field(self, name: str, value: Any) -> Any:
        return OpenAIFunctionSchema.model_validate(value) if name == "function" else value


class ToolResponse(SchemaModel):
    FIELDS = {"text": None, "image": None, "video": None}

    def _validate_field(self, name: str, value: Any) -> Any:
        if name == "text" and not isinstance(value, (str, type(None))):
            raise ValueError(f"a ToolResponse's text must be a str, not {type(value).__name__}")
        return value

    def is_empty(self) -> bool:
        return not (self.text or self.image or self.video)

    def is_text_only(self) -> bool:
        return bool(self.text) and not (self.image or self.video)


class BaseTool:
    def __init__(self, config: "dict[str, Any]", tool_schema: Any) -> None:
        self.config = config
        # The attribute is set first, because `get_openai_tool_schema` may read it.
        self.tool_schema = tool_schema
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
        self.name = name
        self.fn = fn
        self.tool_schema = tool_schema

    async def call(self, parameters: "dict[str, Any]") -> Any:
        if inspect.iscoroutinefunction(self.fn):
            return await self.fn(**parameters)
        return await asyncio.to_thread(self.fn, **parameters)


FUNCTION_TOOL_REGISTRY: "dict[str, FunctionTool]" = {}


def function_tool(name: Any = None, *, schema: Any = None) -> Any:
    """A decorator that registers a function as a tool. It can be used with or without arguments."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        tool_name = name if isinstance(name, str) else function.__name__
        tool_schema = schema or schema_of(function)
        if schema is None:
            tool_schema["function"]["name"] = tool_name
        tool = FunctionTool(tool_name, function, OpenAIFunctionToolSchema.model_validate(tool_schema))
        if FUNCTION_TOOL_REGISTRY.setdefault(tool_name, tool).fn is not function:
            raise ValueError(f"two tools are named `{tool_name}`; rename one")
        return function

    return register(name) if callable(name) else register


def normalize_function_tool_return(returned: Any) -> "tuple[ToolResponse, float, dict[str, Any]]":
    """Converts what a function tool returned to a response, a reward and metrics."""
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
    """Makes this module importable under the names of the verl modules that it replaces."""
    modules = ["verl.tools.base_tool", "verl.tools.schemas", "verl.tools.function_tool", "verl.utils.rollout_trace"]
    stand_in_for_verl(["verl.tools", "verl.utils"], modules, sys.modules[__name__])
