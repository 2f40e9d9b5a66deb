"""Answers the binary's calls of reward functions that live in this process. `notebook.py` is the other end."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import itertools
import json
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Client, Connection, Listener
from types import SimpleNamespace
from typing import Any

from ._process import Jobs

ADDRESS = "RLHF_NOTEBOOK"
LOGGERS = ["log_extra", "log_metric"]
MOST_AT_ONCE = 1024

Function = Callable[..., Any]


def innermost(function: Any) -> Any:
    return innermost(function.func) if isinstance(function, functools.partial) else function


def is_async(function: Function) -> bool:
    inner = innermost(function)
    return any(map(inspect.iscoroutinefunction, [inner, inspect.unwrap(inner), type(inner).__call__]))


def by_name(functions: Sequence[Function]) -> dict[str, Function]:
    named: dict[str, Function] = {}
    for function in functions:
        if not callable(function):
            raise TypeError(f"reward_funcs holds {function!r}, which is no function; a model is reward.model.path")
        name = getattr(innermost(function), "__name__", type(function).__name__).strip("<>")
        names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
        named[next(each for each in names if each not in named)] = function
    return named


def describe(name: str, function: Function) -> dict[str, Any]:
    def default(each: inspect.Parameter) -> list[Any]:
        """Only whether there is one, and whether it is None."""
        return [] if each.default is each.empty else [None if each.default is None else "its own"]

    parameters = [
        [each.name, int(each.kind), *default(each)] for each in inspect.signature(function).parameters.values()
    ]
    return {"name": name, "is_async": is_async(function), "parameters": parameters}


def plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, Iterable) else float(value) if hasattr(value, "__float__") else str(value)


class Call:
    def __init__(self, connection: Connection, function: Function, arguments: dict[str, Any]) -> None:
        self.connection, self.function, self.arguments = connection, function, arguments
        self.logged: list[Any] = []
        if "trainer_state" in arguments:
            arguments["trainer_state"] = SimpleNamespace(**arguments["trainer_state"])
        for logger in set(LOGGERS) & set(arguments):
            arguments[logger] = functools.partial(self.log, logger)

    def log(self, logger: str, *given: Any, **named: Any) -> None:
        self.logged.append([logger, given, named])

    def make(self, loop: asyncio.AbstractEventLoop) -> None:
        async def awaited(started: Any) -> Any:
            return await started

        try:
            result = self.function(**self.arguments)
            if inspect.isawaitable(result):
                result = asyncio.run_coroutine_threadsafe(awaited(result), loop).result()
            reply = json.dumps({"result": result, "logged": self.logged}, default=plain)
        except Exception as error:
            last = traceback.extract_tb(error.__traceback__)[-1]
            reply = json.dumps({"error": f"{type(error).__name__}: {error} (at {last.filename}, line {last.lineno})"})
        # The caller may have given up.
        with contextlib.suppress(OSError), self.connection:
            self.connection.send_bytes(reply.encode())


@contextlib.contextmanager
def serving(functions: dict[str, Function], address: str, jobs: Jobs) -> Iterator[None]:
    """As in TRL, plain functions run in the caller's thread, and async ones on a loop of their own."""
    descriptions = json.dumps([describe(*each) for each in functions.items()]).encode()
    loop, is_over = asyncio.new_event_loop(), threading.Event()
    loop.set_default_executor(ThreadPoolExecutor(MOST_AT_ONCE))

    def take(connection: Connection) -> None:
        with contextlib.suppress(EOFError, OSError):
            request = json.loads(connection.recv_bytes())
            if request is None:
                with connection:
                    connection.send_bytes(descriptions)
                return
            call = Call(connection, functions[request["name"]], request["arguments"])
            call.make(loop) if is_async(call.function) else jobs.put(functools.partial(call.make, loop))

    def accept(listener: Listener) -> None:
        while not is_over.is_set():
            threading.Thread(target=take, args=[listener.accept()], daemon=True).start()

    def run_loop() -> None:
        with contextlib.closing(loop):
            loop.run_forever()

    with Listener(address, backlog=MOST_AT_ONCE) as listener:
        threading.Thread(target=run_loop, daemon=True).start()
        accepting = threading.Thread(target=accept, args=[listener], daemon=True)
        accepting.start()
        try:
            yield
        finally:
            is_over.set()
            # So that it looks again.
            Client(address).close()
            accepting.join()
            loop.call_soon_threadsafe(loop.stop)
