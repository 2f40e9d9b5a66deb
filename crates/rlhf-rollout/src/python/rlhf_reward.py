"""Calls a user's reward function for rlhf."""

import asyncio
import contextlib
import inspect
import io
import json
import sys
from types import ModuleType
from typing import Any, Callable

from rlhf_common import as_score, describe, end_with_rlhf, import_from, send, take_streams

MOST_PRINTED = 500
ARGUMENTS = ["data_source", "solution_str", "ground_truth", "extra_info"]


class Printed(io.TextIOWrapper):
    """Standard output, with the start of what each call prints kept so that it can be reported with its row."""

    text = ""

    def write(self, text: str) -> int:
        self.text += text[: MOST_PRINTED - len(self.text)]
        return super().write(text)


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


def main() -> None:
    end_with_rlhf()
    requests, replies = take_streams()
    printed = sys.stdout = sys.stderr = Printed(open(2, "wb"), "utf-8", "replace", line_buffering=True)  # noqa: SIM115
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)

    def reply(**fields: Any) -> None:
        send(replies, **fields, printed=printed.text)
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
            reply(result=as_score(result))
        except BaseException as error:
            reply(error=describe(error))
