"""Imports a task's code once, and then forks a worker whenever rlhf asks for one. The Rust side is `task/workers.rs`.

A worker runs one episode at a time. Each request names a method of the task object, which is an `Agent`, `TrlTools` or
`VerlTools`. The method may return an awaitable.
"""

import asyncio
import inspect
import json
import os
import random
import signal
import socket
import sys
from typing import Any, TextIO

from rlhf_common import (
    as_score,
    become_replying_process,
    end_with_rlhf,
    error_fields,
    exit_if_forked,
    import_from,
    send,
    take_streams,
    user_module_files,
)
from rlhf_trl import TrlTools, maybe_await, public_definitions
from rlhf_verl import VerlTools


class Agent:
    """The user's agent: either a function `run`, or a class with such a method, which is created for each episode."""

    def __init__(self, setup: "dict[str, Any]") -> None:
        module = import_from(setup["agent"], "agent_module")
        self.function: Any = getattr(module, "run", None)
        self.agent_class: Any = None
        if not callable(self.function):
            classes = public_definitions(module, lambda value: inspect.isclass(value) and hasattr(value, "run"))
            if len(classes) != 1:
                raise TypeError("it needs a function `run(data, base_url, api_key)`, or one class with such a method")
            (self.agent_class,) = classes.values()

    def describe(self) -> "dict[str, Any]":
        """Checks the agent's signature. An agent has no tools to describe."""
        try:
            if self.agent_class:
                inspect.signature(self.agent_class.run).bind("self", "data", base_url="", api_key="")
            else:
                inspect.signature(self.function).bind("data", base_url="", api_key="")
        except TypeError as error:
            raise TypeError(f"{error}; it is called as run(data, base_url=…, api_key=…)") from None
        return {}

    def run(self, row: "dict[str, Any]", base_url: str, api_key: str) -> Any:
        """An agent that is not async runs here, outside the event loop, so it may run its own."""
        run = self.agent_class().run if self.agent_class else self.function
        return self.await_score(run(row, base_url=base_url, api_key=api_key))

    async def await_score(self, result: Any) -> Any:
        score = await maybe_await(result)
        return None if score is None else as_score(score)


def load_task(setup: "dict[str, Any]") -> Any:
    if setup["agent"]:
        return Agent(setup)
    if setup["verl_config"] or setup["verl_functions"]:
        return VerlTools(setup)
    return TrlTools(setup)


def reseed(seed: int) -> None:
    """Seeds the global generators, so that a tool's random numbers do not depend on which worker has the episode."""
    random.seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed)


def serve_requests(task: Any, requests: TextIO, replies: TextIO) -> None:
    loop = asyncio.new_event_loop()
    for line in requests:
        request = json.loads(line)
        if "seed" in request:
            reseed(request["seed"])
        try:
            asyncio.set_event_loop(loop)
            # The arguments of tool calls arrive as the JSON text that the model wrote.
            for call in request["arguments"].get("calls", []):
                call["arguments"] = json.loads(call["arguments"])
            result = getattr(task, request["method"])(**request["arguments"])
            exit_if_forked()
            send(replies, result=loop.run_until_complete(maybe_await(result)))
        except BaseException as error:
            send(replies, **error_fields(error))


def fork_worker(task: Any, address: str, group: int, parent_streams: "tuple[TextIO, ...]") -> int:
    """Forks a worker into the process group `group`, and returns its process id.

    The worker has two connections to `address`. The first carries requests and replies, and the second what it prints.
    """
    with socket.socket(socket.AF_UNIX) as connection, socket.socket(socket.AF_UNIX) as output:
        for unix_socket in (connection, output):
            # The user's code may have set a default timeout.
            unix_socket.settimeout(None)
            unix_socket.connect(address)
        if pid := os.fork():
            return pid
        try:
            os.setpgid(0, group)
            become_replying_process()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for stream in parent_streams:
                os.close(stream.fileno())
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
            serve_requests(task, connection.makefile("r", encoding="utf-8"), connection.makefile("w", encoding="utf-8"))
        finally:
            os._exit(0)


def main() -> None:
    end_with_rlhf()
    requests, replies = take_streams()
    sys.stdout = sys.stderr = open(2, "w", buffering=1, encoding="utf-8", errors="replace", closefd=False)
    setup = json.loads(requests.readline())
    try:
        task = load_task(setup)
        send(replies, result={**task.describe(), "modules": user_module_files()})
    except BaseException as error:
        send(replies, **error_fields(error))
        return
    # With SIGCHLD ignored, the system reaps the workers that exit.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in requests:
        request = json.loads(line)
        send(replies, result=fork_worker(task, request["address"], request["group"], (requests, replies)))
