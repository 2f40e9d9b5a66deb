"""Imports a task's code once, and then forks a worker whenever rlhf asks for one. The Rust side is `task/workers.rs`.

A worker runs one episode at a time. Each request names a method of the task object, which is an `Agent`, `TrlTools`,
`VerlTools` or a named environment. The method may return an awaitable. This first process also makes the rows of a
generator or a named environment, for `row_generator.rs`.
"""

import asyncio
import importlib.util
import json
import os
import random
import signal
import socket
import sys
from typing import Any, TextIO

from rlhf_agent import Agent
from rlhf_common import (
    become_replying_process,
    end_with_rlhf,
    error_fields,
    exit_if_forked,
    import_from,
    send,
    take_streams,
    user_module_files,
)
from rlhf_openenv import OpenEnv
from rlhf_reasoning_gym import ReasoningGym
from rlhf_results import maybe_await
from rlhf_trl import TrlTools
from rlhf_verifiers import load_verifiers
from rlhf_verl import VerlTools

# For each kind of named environment, the module that it imports and the package that has that.
ENVIRONMENT_PACKAGES = {
    "reasoning-gym": ("reasoning_gym", "reasoning-gym"),
    "verifiers": ("verifiers", "verifiers"),
    "openenv": ("websockets", "websockets"),
}


class RowGenerator:
    """The file that `data.generator` names."""

    def __init__(self, path: str) -> None:
        self.function = getattr(import_from(path, "generator_module"), "row", None)

    def describe(self) -> "dict[str, Any]":
        if not callable(self.function):
            raise TypeError("it needs a function `row(index, seed)`")
        return {}

    def row(self, index: int, seed: int, is_held_out: bool) -> Any:
        return self.function(index, seed)  # type: ignore[misc]


def load_named_environment(setup: "dict[str, Any]") -> Any:
    library, _, name = setup["environment_id"].partition(":")
    if library not in ENVIRONMENT_PACKAGES or not name:
        raise ValueError("environment.id must be reasoning-gym:NAME, verifiers:ID or openenv:URL")
    module, package = ENVIRONMENT_PACKAGES[library]
    if importlib.util.find_spec(module) is None:
        raise ImportError(f"{sys.executable} has no {module}; run `pip install {package}`, or set rollout.python")
    if library == "reasoning-gym":
        return TrlTools(setup, ReasoningGym(name, setup))
    return load_verifiers(name, setup) if library == "verifiers" else OpenEnv(name, setup)


def load_task(setup: "dict[str, Any]") -> Any:
    if "generator" in setup:
        return RowGenerator(setup["generator"])
    os.environ.update(setup["variables"])
    if setup["environment_id"]:
        return load_named_environment(setup)
    if setup["agent"]:
        return Agent(setup)
    if setup["verl_config"] or setup["verl_functions"]:
        return VerlTools(setup)
    return TrlTools(setup)


def make_rows(task: Any, indices: "list[int]", seeds: "list[int]", is_held_out: bool) -> "list[Any]":
    def to_plain(value: Any) -> Any:
        """Converts NumPy's values, and keeps integers as integers."""
        return value.tolist() if hasattr(value, "tolist") else str(value)

    rows = []
    for index, seed in zip(indices, seeds):
        reseed(seed)
        row = task.row(index, seed, is_held_out)
        if not isinstance(row, dict):
            raise TypeError(f"row {index} is {row!r:.60}, and not a dict")
        rows.append(json.loads(json.dumps(row, default=to_plain, allow_nan=False)))
    return rows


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
    # A generator has no workers, and may want the exit status of its own children.
    if not isinstance(task, RowGenerator):
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in requests:
        request = json.loads(line)
        if "rows" not in request:
            send(replies, result=fork_worker(task, request["address"], request["group"], (requests, replies)))
            continue
        try:
            send(replies, result=make_rows(task, **request["rows"]))
        except BaseException as error:
            send(replies, **error_fields(error))
