"""A function's JSON schema, from its type hints and Google-style docstring: the same as transformers gives."""

import inspect
import json
import re
import types
import typing
from typing import Any, Callable

NAMES = {int: "integer", float: "number", str: "string", bool: "boolean", type(None): "null"}
HEADINGS = "Args:|Returns:|Raises:"


def schema_of_hint(hint: Any) -> "dict[str, Any]":
    origin, members = typing.get_origin(hint), typing.get_args(hint)
    if origin is None:
        return {} if hint is Any else {"type": NAMES.get(hint, "object")}
    if origin in (typing.Union, getattr(types, "UnionType", None)):
        return schema_of_union(members)
    if origin is typing.Literal:
        names = list(dict.fromkeys(NAMES[type(member)] for member in members))
        return {"type": names[0] if len(names) == 1 else names, "enum": list(members)}
    if origin in (list, tuple) and not members:
        return {"type": "array"}
    if origin is list:
        return {"type": "array", "items": schema_of_hint(members[0])}
    if origin is tuple and ... not in members:
        return {"type": "array", "prefixItems": [schema_of_hint(member) for member in members]}
    if origin is dict:
        return {"type": "object", **({"additionalProperties": schema_of_hint(members[1])} if members else {})}
    raise TypeError(f"the hint {hint} has no JSON schema; use plain types, lists and dicts")


def schema_of_union(members: "tuple[Any, ...]") -> "dict[str, Any]":
    each = [schema_of_hint(member) for member in members if member is not type(None)]
    if len(each) == 1:
        schema = each[0]
    elif all(isinstance(one.get("type"), str) for one in each):
        schema = {"type": sorted(one["type"] for one in each)}
    else:
        schema = {"anyOf": each}
    return {**schema, "nullable": True} if len(each) < len(members) else schema


def section(docstring: str, heading: str, enders: str) -> "str | None":
    start = re.search(rf"\n\s*{heading}\n", docstring)
    return start and re.split(enders, docstring[start.end() :])[0].strip()


def described_arguments(docstring: str) -> "dict[str, str]":
    parts = re.split(r"(?m)^\s*(\w+):", section(docstring, "Args:", "Returns:|Raises:") or "")
    return {name: re.sub(r"\s*\n\s*", " ", text.strip()) for name, text in zip(parts[1::2], parts[2::2])}


def schema_of(function: Callable[..., Any]) -> "dict[str, Any]":
    name, docstring = function.__name__, (inspect.getdoc(function) or "").strip()
    if not docstring:
        raise TypeError(f"the tool `{name}` has no docstring; write one, or start its name with _ if it is no tool")
    hints, described = typing.get_type_hints(function), described_arguments(docstring)
    properties, required = {}, []
    for at, (key, parameter) in enumerate(inspect.signature(function).parameters.items()):
        if at == 0 and key in ("self", "cls") and key not in hints:
            continue
        if key not in hints or key not in described:
            raise TypeError(
                f"`{key}` of the tool `{name}` needs a type hint, and a line under `Args:` in the docstring"
            )
        schema, text = schema_of_hint(hints[key]), described[key]
        if choices := re.search(r"(?i)\(choices:\s*(.*?)\)\s*$", text):
            schema["enum"] = [choice.strip() for choice in json.loads(choices[1])]
            text = text[: choices.start()].strip()
        properties[key] = {**schema, "description": text}
        if parameter.default is parameter.empty:
            required.append(key)
    parameters = {"type": "object", "properties": properties, **({"required": required} if required else {})}
    whole = {"name": name, "description": re.split(HEADINGS, docstring)[0].strip(), "parameters": parameters}
    if "return" in hints:
        returns = section(docstring, "Returns:", "Raises:")
        whole["return"] = {**schema_of_hint(hints["return"]), **({} if returns is None else {"description": returns})}
    return {"type": "function", "function": whole}
