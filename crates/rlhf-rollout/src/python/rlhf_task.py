"""Imports a task's code once, and then forks a worker whenever rlhf asks. A worker plays one episode at a time."""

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
    end_with_rlhf,
    failure,
    import_from,
    leave_if_forked,
    local_modules,
    send,
    serve_rlhf,
    take_streams,
)
from rlhf_trl import TrlTools, awaited, own
from rlhf_verl import VerlTools


class Agent:
    def __init__(self, setup: "dict[str, Any]") -> None:
        module = import_from(setup["agent"], "agent_module")
        classes = list(own(module, lambda value: inspect.isclass(value) and hasattr(value, "run")).values())
        self.function: Any = getattr(module, "run", None)
        if not callable(self.function) and len(classes) != 1:
            raise TypeError("it needs a function `run(data, base_url, api_key)`, or one class with such a method")
        self.kind = None if callable(self.function) else classes[0]

    def describe(self) -> "dict[str, Any]":
        function, arguments = (self.kind.run, [None, None]) if self.kind else (self.function, [None])
        try:
            inspect.signature(function).bind(*arguments, base_url="", api_key="")
        except TypeError as error:
            raise TypeError(f"{error}; it is called as run(data, base_url=…, api_key=…)") from None
        return {}

    def run(self, row: "dict[str, Any]", **endpoint: str) -> Any:
        return self.scored((self.kind().run if self.kind else self.function)(row, **endpoint))

    async def scored(self, started: Any) -> Any:
        score = await awaited(started)
        return None if score is None else as_score(score)


def reseed(seed: int) -> None:
    """Otherwise what a tool draws would depend on which worker has the episode."""
    random.seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed)


def work(task: Any, requests: TextIO, replies: TextIO) -> None:
    loop = asyncio.new_event_loop()
    for line in requests:
        request = json.loads(line)
        if "seed" in request:
            reseed(request["seed"])
        try:
            asyncio.set_event_loop(loop)
            for call in request["arguments"].get("calls", []):
                call["arguments"] = json.loads(call["arguments"])
            result = getattr(task, request["method"])(**request["arguments"])
            leave_if_forked()
            send(replies, result=loop.run_until_complete(awaited(result)))
        except BaseException as error:
            send(replies, **failure(error))


def fork_worker(task: Any, address: str, group: int, streams: "tuple[TextIO, ...]") -> int:
    """Its first connection carries requests and replies, and its second all that it prints."""
    with socket.socket(socket.AF_UNIX) as talk, socket.socket(socket.AF_UNIX) as output:
        for each in (talk, output):
            each.settimeout(None)
            each.connect(address)
        if pid := os.fork():
            return pid
        try:
            os.setpgid(0, group)
            serve_rlhf()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for stream in streams:
                os.close(stream.fileno())
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
            work(task, talk.makefile("r", encoding="utf-8"), talk.makefile("w", encoding="utf-8"))
        finally:
            os._exit(0)


def main() -> None:
    end_with_rlhf()
    requests, replies = take_streams()
    sys.stdout = sys.stderr = open(2, "w", 1, "utf-8", "replace", closefd=False)  # noqa: SIM115
    setup = json.loads(requests.readline())
    try:
        is_verls = setup["verl_config"] or setup["verl_functions"]
        task = Agent(setup) if setup["agent"] else VerlTools(setup) if is_verls else TrlTools(setup)
        send(replies, result={**task.describe(), "modules": local_modules()})
    except BaseException as error:
        send(replies, **failure(error))
        return
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in requests:
        send(replies, result=fork_worker(task, streams=(requests, replies), **json.loads(line)))
