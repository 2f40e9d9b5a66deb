"""Finds the plugins in a user's file, and makes rlhf's calls on them."""

from __future__ import annotations

import inspect
import itertools
import json
import os
import random
import re
import sys
import traceback
import zlib
from types import ModuleType
from typing import Any, BinaryIO

import numpy as np
import rlhf_verl_algos
from rlhf_common import Printed, end_with_rlhf, import_from, send, take_streams, trace
from rlhf_kinds import METHODS, Batch, Calls, Misfit

ATTACHED = b"{attached} "
# Plugins compute in doubles, as the built-in ones do.
WIDER = {"float32": np.float64, "uint32": np.int64, "uintp": np.int64}


def own_classes(module: ModuleType) -> list[Any]:
    classes = [value for name, value in vars(module).items() if inspect.isclass(value) and not name.startswith("_")]
    return [each for each in dict.fromkeys(classes) if each.__module__ == module.__name__ and hasattr(each, "kind")]


def defaults_of(plugin: Any) -> dict[str, Any]:
    taken = inspect.signature(plugin).parameters.values()
    defaults = {each.name: each.default for each in taken if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}
    for name in (name for name, default in defaults.items() if default is inspect.Parameter.empty):
        raise Misfit(f"the parameter `{name}` of {plugin.__name__} has no default; give it one")
    return defaults


def describe(plugin: Any) -> dict[str, Any]:
    kind, needs = str(plugin.kind).replace("_", "-"), getattr(plugin, "needs", [])
    if kind not in METHODS:
        raise Misfit(f"{plugin.__name__} is of the kind `{kind}`; in Python there are {', '.join(METHODS)}")
    needs = [needs] if isinstance(needs, str) else list(needs)
    saves = ["save", "load"] if hasattr(plugin, "save") or hasattr(plugin, "load") else []
    for method in [METHODS[kind], *["prepare"] * ("mini_batch" in needs), *saves]:
        if not callable(getattr(plugin, method, None)):
            raise Misfit(f"{plugin.__name__} has no method `{method}`, which such a {kind} plugin must")
    meanings = getattr(plugin, "params", {})
    return {
        "kind": kind,
        "name": vars(plugin).get("name") or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", plugin.__name__).lower(),
        "version": str(getattr(plugin, "version", "0")),
        "about": (plugin.__doc__ or "").strip().split("\n")[0],
        "aliases": list(vars(plugin).get("aliases", [])),
        "needs": needs,
        "surrogate": bool(getattr(plugin, "surrogate", False)),
        "params": [[name, as_text(default), meanings.get(name, "")] for name, default in defaults_of(plugin).items()],
    }


def as_text(default: Any) -> str:
    return default if isinstance(default, str) else json.dumps(default)


def read_param(name: str, text: str, default: Any) -> Any:
    """As a value of its default's type. If that is None, as JSON or else as text."""
    if text == as_text(default):
        return default
    if isinstance(default, str):
        return text
    try:
        if isinstance(default, bool):
            return {"true": True, "false": False}[text.lower()]
        value = type(default)(text) if isinstance(default, (int, float)) else json.loads(text)
        if value != value or value in (np.inf, -np.inf):
            raise ValueError(text)
        return value
    except (KeyError, ValueError):
        if default is None:
            return {"true": True, "false": False}.get(text.lower(), text)
        raise Misfit(f"`{name}={text}` is not valid: it must be a {type(default).__name__}, as {default} is") from None


def read_request(stream: BinaryIO) -> tuple[dict[str, Any], Batch, int]:
    """Also gives a hash of the inputs."""
    line, data = stream.readline(), b""
    if line.startswith(ATTACHED):
        data, line = stream.read(int(line[len(ATTACHED) :])), stream.readline()
    request, start = json.loads(line or sys.exit()), 0
    inputs = Batch(**request["fields"])
    for name, dtype, count in request["arrays"]:
        values = np.frombuffer(data, dtype, count, start)
        setattr(inputs, name, values.astype(WIDER.get(dtype, dtype)))
        start += values.nbytes
    return request, inputs, zlib.crc32(data, zlib.crc32(json.dumps(request["fields"]).encode()))


def reseed(seed: int) -> None:
    """So that what a plugin draws is the same on every rank, and after resuming."""
    random.seed(seed)
    np.random.seed(seed)
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(seed)


def failure(error: BaseException) -> dict[str, Any]:
    if isinstance(error, Misfit):
        return {"error": str(error)}
    # NumPy raises ValueError for shapes that do not fit, which is no refusal.
    last = traceback.extract_tb(error.__traceback__)[-1]
    is_meant = (last.line or "").startswith("raise") and "/numpy/" not in last.filename
    is_refusal = isinstance(error, ValueError) and (is_meant or last.filename == "<rlhf_core_algos>")
    return {"error": trace(error), "is_refusal": is_refusal}


def load(path: str) -> list[Any]:
    rlhf_verl_algos.stand_in()
    module = import_from(path, "rlhf_user_plugin")
    plugins = own_classes(module) + rlhf_verl_algos.registered()
    if not plugins:
        raise Misfit(
            "it has no class with a `kind`, and registers no function with verl; see `rlhf plugin new --lang python`. "
            "A reward function is named by reward.function.path"
        )
    return plugins


def main() -> None:
    end_with_rlhf()
    requests, replies = take_streams()
    Printed.install()
    # For torch: the trainer has the cores, and the order of a sum must not depend on their count.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    try:
        plugins = load(json.loads(requests.buffer.readline())["path"])
        send(replies, result=[describe(plugin) for plugin in plugins], printed=Printed.take())
    except BaseException as error:
        send(replies, **failure(error), printed=Printed.take())
        return

    instances: dict[int, Calls] = {}
    ids = itertools.count()

    def answer(id: int, method: str, inputs: Batch) -> tuple[Any, ...]:
        if method == "create":
            plugin, id = plugins[inputs.index], next(ids)
            given = zip(defaults_of(plugin).items(), inputs.values)
            instances[id] = Calls(plugin(**{name: read_param(name, text, default) for (name, default), text in given}))
            return (id,)
        if method == "destroy":
            del instances[id]
            return (None,)
        return getattr(instances[id], method)(inputs)

    while True:
        request, inputs, seed = read_request(requests.buffer)
        reseed(seed)
        try:
            result, *arrays = answer(request["id"], request["method"], inputs)
            data = b"".join(each if isinstance(each, bytes) else each.astype(np.float32).tobytes() for each in arrays)
            reply = {"result": result}
        except BaseException as error:
            data, reply = b"", failure(error)
        if data:
            replies.buffer.write(b"%s%d\n%s" % (ATTACHED, len(data), data))
        send(replies, **reply, printed=Printed.take())
