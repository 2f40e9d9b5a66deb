"""Serves the binary's calls to reward functions that live in this process. `notebook.py` is the client."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import json
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Client, Connection, Listener
from types import SimpleNamespace
from typing import Any

from ._process import Jobs

# The environment variable that holds the path of the server's socket.
ADDRESS_VARIABLE = "RLHF_NOTEBOOK"
# TRL's logging callbacks. Calls to them are recorded here and replayed by the client.
LOGGERS = ["log_extra", "log_metric"]
MAX_CONCURRENT_CALLS = 1024

Function = Callable[..., Any]


def unwrap_partial(function: Any) -> Any:
    return unwrap_partial(function.func) if isinstance(function, functools.partial) else function


def is_async(function: Function) -> bool:
    inner = unwrap_partial(function)
    return any(map(inspect.iscoroutinefunction, [inner, inspect.unwrap(inner), type(inner).__call__]))


def by_name(functions: Sequence[Function]) -> dict[str, Function]:
    """Gives each function a unique name, adding `_2`, `_3` and so on to duplicates."""
    named: dict[str, Function] = {}
    for function in functions:
        if not callable(function):
            raise TypeError(f"reward_funcs holds {function!r}, which is no function; a model is reward.model.path")
        name = getattr(unwrap_partial(function), "__name__", type(function).__name__).strip("<>")
        unique_name = name
        number = 1
        while unique_name in named:
            number += 1
            unique_name = f"{name}_{number}"
        named[unique_name] = function
    return named


def describe_function(name: str, function: Function) -> dict[str, Any]:
    """Returns what the client needs to build a proxy with the same signature."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        description: list[Any] = [parameter.name, int(parameter.kind)]
        # A default may not be serializable, so only its presence and whether it is None are sent.
        if parameter.default is not parameter.empty:
            description.append(None if parameter.default is None else "its own")
        parameters.append(description)
    return {"name": name, "is_async": is_async(function), "parameters": parameters}


def json_default(value: Any) -> Any:
    """Converts the parts of a reward function's result that `json` cannot serialize."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Iterable):
        return list(value)
    if hasattr(value, "__float__"):
        return float(value)
    return str(value)


class RewardCall:
    """One call to a reward function, and the connection on which to reply."""

    def __init__(self, connection: Connection, function: Function, arguments: dict[str, Any]) -> None:
        self.connection = connection
        self.function = function
        self.arguments = arguments
        self.logged: list[Any] = []
        if "trainer_state" in arguments:
            arguments["trainer_state"] = SimpleNamespace(**arguments["trainer_state"])
        for logger in set(LOGGERS) & set(arguments):
            arguments[logger] = functools.partial(self.log, logger)

    def log(self, logger: str, *args: Any, **kwargs: Any) -> None:
        self.logged.append([logger, args, kwargs])

    def run(self, loop: asyncio.AbstractEventLoop) -> None:
        async def awaited(started: Any) -> Any:
            return await started

        try:
            result = self.function(**self.arguments)
            if inspect.isawaitable(result):
                result = asyncio.run_coroutine_threadsafe(awaited(result), loop).result()
            reply = json.dumps({"result": result, "logged": self.logged}, default=json_default)
        except Exception as error:
            last = traceback.extract_tb(error.__traceback__)[-1]
            reply = json.dumps({"error": f"{type(error).__name__}: {error} (at {last.filename}, line {last.lineno})"})
        # The client may have timed out and closed the connection.
        with contextlib.suppress(OSError), self.connection:
            self.connection.send_bytes(reply.encode())


@contextlib.contextmanager
def serving(functions: dict[str, Function], address: str, jobs: Jobs) -> Iterator[None]:
    """Serves `functions` on the socket at `address` while the context is open.

    As in TRL, synchronous functions run on the calling thread, through `jobs`, and async ones on their own event loop.
    """
    descriptions = json.dumps([describe_function(name, function) for name, function in functions.items()]).encode()
    loop = asyncio.new_event_loop()
    is_closed = threading.Event()
    loop.set_default_executor(ThreadPoolExecutor(MAX_CONCURRENT_CALLS))

    def handle(connection: Connection) -> None:
        with contextlib.suppress(EOFError, OSError):
            request = json.loads(connection.recv_bytes())
            if request is None:
                with connection:
                    connection.send_bytes(descriptions)
                return
            call = RewardCall(connection, functions[request["name"]], request["arguments"])
            if is_async(call.function):
                call.run(loop)
            else:
                jobs.put(functools.partial(call.run, loop))

    def accept(listener: Listener) -> None:
        while not is_closed.is_set():
            threading.Thread(target=handle, args=[listener.accept()], daemon=True).start()

    def run_loop() -> None:
        with contextlib.closing(loop):
            loop.run_forever()

    with Listener(address, backlog=MAX_CONCURRENT_CALLS) as listener:
        threading.Thread(target=run_loop, daemon=True).start()
        accepting = threading.Thread(target=accept, args=[listener], daemon=True)
        accepting.start()
        try:
            yield
        finally:
            is_closed.set()
            # Connecting wakes the accepting thread, so that it sees the flag.
            Client(address).close()
            accepting.join()
            loop.call_soon_threadsafe(loop.stop)
