"""Builds a tool's JSON schema from its type hints and Google-style docstring. The result matches transformers'."""

import enum
import inspect
import json
import re
import types
import typing
from typing import Any, Callable

JSON_TYPES: "dict[Any, str]" = {int: "integer", float: "number", str: "string", bool: "boolean", type(None): "null"}
BARE_TYPES: "dict[Any, str]" = {**JSON_TYPES, list: "array", tuple: "array", dict: "object"}
SECTION_HEADINGS = "Args:|Returns:|Raises:"


def schema_of_hint(hint: Any) -> "dict[str, Any]":
    origin = typing.get_origin(hint)
    members = typing.get_args(hint)
    if origin is None and is_enum(hint):
        return schema_of_choices([member.value for member in hint])
    if origin is None:
        # transformers rejects any other class.
        return {} if hint is Any else {"type": BARE_TYPES.get(hint, "object")}
    if origin in (typing.Union, getattr(types, "UnionType", None)):
        return schema_of_union(members)
    if origin is typing.Literal:
        return schema_of_choices(list(members))
    if origin in (list, tuple) and not members:
        return {"type": "array"}
    if origin is list:
        return {"type": "array", "items": schema_of_hint(members[0])}
    if origin is tuple and ... not in members:
        return {"type": "array", "prefixItems": [schema_of_hint(member) for member in members]}
    if origin is dict and not members:
        return {"type": "object"}
    if origin is dict:
        return {"type": "object", "additionalProperties": schema_of_hint(members[1])}
    raise TypeError(f"the hint {hint} has no JSON schema; use plain types, lists and dicts")


def is_enum(hint: Any) -> bool:
    return isinstance(hint, type) and issubclass(hint, enum.Enum)


def has_custom_class(hint: Any) -> bool:
    origin = typing.get_origin(hint)
    if origin is None:
        return not (hint is Any or hint in BARE_TYPES or is_enum(hint))
    return origin is not typing.Literal and any(map(has_custom_class, typing.get_args(hint)))


def schema_of_choices(values: "list[Any]") -> "dict[str, Any]":
    if not values or any(type(value) not in JSON_TYPES for value in values):
        raise TypeError(f"the choices {values} have no JSON schema; use strings, numbers or booleans")
    json_types = list(dict.fromkeys(JSON_TYPES[type(value)] for value in values))
    return {"type": json_types[0] if len(json_types) == 1 else json_types, "enum": values}


def schema_of_union(members: "tuple[Any, ...]") -> "dict[str, Any]":
    options = [schema_of_hint(member) for member in members if member is not type(None)]
    if len(options) == 1:
        schema = options[0]
    elif all(list(option) == ["type"] for option in options):
        json_types = sorted({option["type"] for option in options})
        schema = {"type": json_types[0] if len(json_types) == 1 else json_types}
    else:
        schema = {"anyOf": options}
    if type(None) in members:
        schema["nullable"] = True
    return schema


def docstring_section(docstring: str, heading: str, next_headings: str) -> "str | None":
    """Returns the text from `heading` to the first match of the pattern `next_headings`, or None if it is missing."""
    start = re.search(rf"\n\s*{heading}\n", docstring)
    if start is None:
        return None
    return re.split(next_headings, docstring[start.end() :])[0].strip()


def argument_descriptions(docstring: str) -> "dict[str, str]":
    section = docstring_section(docstring, "Args:", "Returns:|Raises:") or ""
    # After the first item, the parts alternate between an argument's name and its description.
    parts = re.split(r"(?m)^\s*(\w+):", section)
    return {name: re.sub(r"\s*\n\s*", " ", text.strip()) for name, text in zip(parts[1::2], parts[2::2])}


def schema_of_argument(hint: Any, description: str) -> "dict[str, Any]":
    """A description may end with the allowed values, as in `(choices: ["a", "b"])`."""
    schema = schema_of_hint(hint)
    if choices := re.search(r"(?i)\(choices:\s*(.*?)\)\s*$", description):
        schema["enum"] = [choice.strip() for choice in json.loads(choices[1])]
        description = description[: choices.start()].strip()
    schema["description"] = description
    return schema


def schema_of(function: Callable[..., Any]) -> "dict[str, Any]":
    name = function.__name__
    docstring = (inspect.getdoc(function) or "").strip()
    if not docstring:
        raise TypeError(f"the tool `{name}` has no docstring; write one, or start its name with _ if it is not a tool")
    hints = typing.get_type_hints(function)
    descriptions = argument_descriptions(docstring)

    properties = {}
    required = []
    for index, (argument, parameter) in enumerate(inspect.signature(function).parameters.items()):
        if index == 0 and argument in ("self", "cls") and argument not in hints:
            continue
        if argument not in hints or argument not in descriptions:
            raise TypeError(
                f"`{argument}` of the tool `{name}` needs a type hint, and a line under `Args:` in the docstring"
            )
        properties[argument] = schema_of_argument(hints[argument], descriptions[argument])
        if parameter.default is parameter.empty:
            required.append(argument)
    parameters: "dict[str, Any]" = {"type": "object", "properties": properties}
    if required:
        parameters["required"] = required

    summary = re.split(SECTION_HEADINGS, docstring)[0].strip()
    schema: "dict[str, Any]" = {"name": name, "description": summary, "parameters": parameters}
    if "return" in hints and not has_custom_class(hints["return"]):
        schema["return"] = schema_of_hint(hints["return"])
        returns = docstring_section(docstring, "Returns:", "Raises:")
        if returns is not None:
            schema["return"]["description"] = returns
    return {"type": "function", "function": schema}
