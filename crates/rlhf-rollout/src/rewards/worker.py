"""Calls a user's reward function for rlhf: one JSON request a line on standard input, one reply a line on output.

rlhf holds this text and starts it with `python -c`, as the leader of a process group.
"""

import asyncio
import contextlib
import importlib.util
import inspect
import io
import json
import math
import os
import select
import signal
import sys
import traceback
from types import ModuleType
from typing import Any, Callable, TextIO

MOST_PRINTED = 500
PACKAGE = "pkg://"
ARGUMENTS = ["data_source", "solution_str", "ground_truth", "extra_info"]


class Printed(io.TextIOWrapper):
    """Standard output, with the start of what each call prints kept so that it can be reported with its row."""

    text = ""

    def write(self, text: str) -> int:
        self.text += text[: MOST_PRINTED - len(self.text)]
        return super().write(text)


def end_with_rlhf() -> None:
    """Forks a watcher that ends the whole group when rlhf is gone. A thread could not, while a reward holds the GIL."""
    if os.fork() == 0:
        os.close(1)
        os.close(2)
        hang_up = select.poll()
        hang_up.register(0, select.POLLHUP)
        hang_up.poll()
        os.killpg(0, signal.SIGKILL)


def take_streams() -> "tuple[TextIO, TextIO]":
    """Moves the conversation out of the reward's reach. What it or its children print goes to standard error."""
    requests, replies = open(os.dup(0), encoding="utf-8"), open(os.dup(1), "w", encoding="utf-8")  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return requests, replies


def import_from(path: str) -> ModuleType:
    if path.startswith(PACKAGE):
        return importlib.import_module(path[len(PACKAGE) :].replace("/", "."))
    # Last, so that whatever it imports under verl, which does not search this folder, it also imports here.
    sys.path.append(os.path.dirname(path))
    spec = importlib.util.spec_from_file_location("custom_module", path)
    if spec is None or spec.loader is None:
        raise ImportError("it is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def find(module: ModuleType, name: str, kwargs: "dict[str, Any]") -> Callable[..., Any]:
    function: Any = getattr(module, name, None)
    if not callable(function):
        known = ", ".join(key for key, value in vars(module).items() if inspect.isfunction(value)) or "none"
        raise AttributeError(f"it has no function `{name}` (it has {known}); set reward.function.name")
    names = dict.fromkeys([*ARGUMENTS, *kwargs])
    try:
        # A function written in C may have no signature.
        with contextlib.suppress(ValueError):
            inspect.signature(function, follow_wrapped=False).bind(**names)
    except TypeError as error:
        raise TypeError(f"{error}; it is called with the keywords {', '.join(names)}") from None
    return function  # type: ignore[no-any-return]


def plain(value: Any) -> Any:
    """A number, NumPy's and torch's included, as a float; anything else, NaN too, as text."""
    if not isinstance(value, (str, bytes)):
        with contextlib.suppress(Exception):
            return float(value) if math.isfinite(float(value)) else str(float(value)).replace("nan", "NaN")
    return str(value)


def describe(error: BaseException) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith("<")]
    place = f" (at {frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"


def main() -> None:
    end_with_rlhf()
    requests, replies = take_streams()
    printed = sys.stdout = sys.stderr = Printed(open(2, "wb"), "utf-8", "replace", line_buffering=True)  # noqa: SIM115
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)

    def reply(**fields: Any) -> None:
        line = json.dumps({**fields, "printed": printed.text}, ensure_ascii=False)
        replies.write(line.encode("utf-8", "replace").decode() + "\n")
        replies.flush()
        printed.text = ""

    setup = json.loads(requests.readline())
    try:
        module = import_from(setup["path"])
        function = find(module, setup["name"], setup["kwargs"])
    except BaseException as error:
        reply(error=describe(error))
        return
    reply(result=getattr(module, "__file__", None))
    for line in requests:
        try:
            result = function(**{**json.loads(line), **setup["kwargs"]})
            if inspect.isawaitable(result):
                result = loop.run_until_complete(result)
            if isinstance(result, (tuple, list)) and result:
                result = result[0]
            reply(result={str(k): plain(v) for k, v in result.items()} if isinstance(result, dict) else plain(result))
        except BaseException as error:
            reply(error=describe(error))


main()
