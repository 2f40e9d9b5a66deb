"""The main program of a Python plugin's process. It imports the user's file, and then serves rlhf's calls."""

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
from rlhf_kinds import METHODS, Batch, InterfaceError, PluginCaller

# A line with this prefix and a byte count announces the raw array data of the next JSON message.
ATTACHED = b"{attached} "
# Inputs are widened, so that Python plugins compute in float64 as the built-in ones do.
WIDER_DTYPES = {"float32": np.float64, "uint32": np.int64, "uintp": np.int64}


def plugin_classes(module: ModuleType) -> list[Any]:
    """Returns the public classes that have a `kind` and are defined in `module` itself."""
    classes = [value for name, value in vars(module).items() if inspect.isclass(value) and not name.startswith("_")]
    return [each for each in dict.fromkeys(classes) if each.__module__ == module.__name__ and hasattr(each, "kind")]


def defaults_of(plugin: Any) -> dict[str, Any]:
    """Returns the plugin's parameters, which are the arguments of its constructor, with their defaults."""
    parameters = inspect.signature(plugin).parameters.values()
    defaults = {
        each.name: each.default for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }
    for name, default in defaults.items():
        if default is inspect.Parameter.empty:
            raise InterfaceError(f"the parameter `{name}` of {plugin.__name__} has no default; give it one")
    return defaults


def describe(plugin: Any) -> dict[str, Any]:
    """Validates a plugin class, and returns its metadata."""
    kind = str(plugin.kind).replace("_", "-")
    needs = getattr(plugin, "needs", [])
    if kind not in METHODS:
        raise InterfaceError(f"{plugin.__name__} is of the kind `{kind}`; in Python there are {', '.join(METHODS)}")
    needs = [needs] if isinstance(needs, str) else list(needs)
    required_methods = ["replay" if "episodes" in needs else METHODS[kind]]
    if "mini_batch" in needs:
        required_methods.append("prepare")
    if hasattr(plugin, "save") or hasattr(plugin, "load"):
        required_methods += ["save", "load"]
    for method in required_methods:
        if not callable(getattr(plugin, method, None)):
            raise InterfaceError(f"{plugin.__name__} has no method `{method}`, which this {kind} plugin needs")
    descriptions = getattr(plugin, "params", {})
    return {
        "kind": kind,
        "name": vars(plugin).get("name") or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", plugin.__name__).lower(),
        "version": str(getattr(plugin, "version", "0")),
        "about": (plugin.__doc__ or "").strip().split("\n")[0],
        "aliases": list(vars(plugin).get("aliases", [])),
        "needs": needs,
        "surrogate": bool(getattr(plugin, "surrogate", False)),
        "params": [
            [name, as_text(default), descriptions.get(name, "")] for name, default in defaults_of(plugin).items()
        ],
    }


def as_text(default: Any) -> str:
    return default if isinstance(default, str) else json.dumps(default)


def read_param(name: str, text: str, default: Any) -> Any:
    """Parses a parameter as the type of its default. If the default is None, it tries JSON and then plain text."""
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
        raise InterfaceError(
            f"`{name}={text}` is not valid: it must be a {type(default).__name__}, as {default} is"
        ) from None


def read_request(stream: BinaryIO) -> tuple[dict[str, Any], Batch, int]:
    """Returns the next request, its inputs, and its random seed. Exits at end of input."""
    data = b""
    line = stream.readline()
    if line.startswith(ATTACHED):
        data = stream.read(int(line[len(ATTACHED) :]))
        line = stream.readline()
    if not line:
        sys.exit()
    request = json.loads(line)
    start = 0
    inputs = Batch(**request["fields"])
    arrays = {}
    for name, dtype, count in request["arrays"]:
        values = np.frombuffer(data, dtype, count, start)
        arrays[name] = values
        setattr(inputs, name, values.astype(WIDER_DTYPES.get(dtype, dtype)))
        start += values.nbytes
    return request, inputs, random_seed(request, arrays)


def random_seed(request: dict[str, Any], arrays: dict[str, Any]) -> int:
    """Hashes what identifies a call.

    Floating-point inputs round differently with other ranks or micro-batches, and one changed bit would change every
    random number. They are therefore hashed only if nothing else tells this call from the next.
    """
    is_identified = request["step"] is not None or "tokens" in arrays or "keys" in arrays
    seed = zlib.crc32(json.dumps([request[key] for key in ("plugin", "method", "step", "fields")]).encode())
    for values in arrays.values():
        if values.dtype.kind != "f" or not is_identified:
            seed = zlib.crc32(values.tobytes(), seed)
    return seed


def reseed(seed: int) -> None:
    """Seeds the global generators, so that a plugin's random numbers are the same on every rank and after a resume."""
    random.seed(seed)
    np.random.seed(seed)
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(seed)


def error_reply(error: BaseException) -> dict[str, Any]:
    """Returns the reply for an exception. A ValueError that the plugin raised itself is marked as deliberate."""
    if isinstance(error, InterfaceError):
        return {"error": str(error)}
    # NumPy also raises ValueError, for mismatched shapes. That is a bug in the plugin, so it does not count.
    last = traceback.extract_tb(error.__traceback__)[-1]
    is_explicit_raise = (last.line or "").startswith("raise") and "/numpy/" not in last.filename
    is_deliberate = isinstance(error, ValueError) and (is_explicit_raise or last.filename == "<rlhf_core_algos>")
    return {"error": trace(error), "is_deliberate": is_deliberate}


def load(path: str) -> list[Any]:
    rlhf_verl_algos.substitute_verl_if_missing()
    module = import_from(path, "rlhf_user_plugin")
    plugins = plugin_classes(module) + rlhf_verl_algos.registered_plugins()
    if not plugins:
        raise InterfaceError(
            "it has no class with a `kind`, and registers no function with verl; see `rlhf plugin new --lang python`. "
            "A reward function is named by reward.function.path"
        )
    return plugins


def main() -> None:
    end_with_rlhf()
    requests, replies = take_streams()
    Printed.install()
    # Limit torch to one thread: the trainer needs the cores, and the order of a sum must not depend on their number.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    try:
        plugins = load(json.loads(requests.buffer.readline())["path"])
        send(replies, result=[describe(plugin) for plugin in plugins], printed=Printed.take())
    except BaseException as error:
        send(replies, **error_reply(error), printed=Printed.take())
        return

    instances: dict[int, PluginCaller] = {}
    ids = itertools.count()

    def dispatch(id: int, method: str, inputs: Batch) -> tuple[Any, ...]:
        if method == "create":
            plugin = plugins[inputs.index]
            id = next(ids)
            given = zip(defaults_of(plugin).items(), inputs.values)
            params = {name: read_param(name, text, default) for (name, default), text in given}
            instances[id] = PluginCaller(plugin(**params))
            return (id,)
        if method == "destroy":
            del instances[id]
            return (None,)
        return getattr(instances[id], method)(inputs)

    while True:
        request, inputs, seed = read_request(requests.buffer)
        reseed(seed)
        try:
            result, *arrays = dispatch(request["id"], request["method"], inputs)
            data = b"".join(each if isinstance(each, bytes) else each.astype(np.float32).tobytes() for each in arrays)
            reply = {"result": result}
        except BaseException as error:
            data = b""
            reply = error_reply(error)
        if data:
            replies.buffer.write(b"%s%d\n%s" % (ATTACHED, len(data), data))
        send(replies, **reply, printed=Printed.take())
