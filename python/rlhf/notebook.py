"""Internal: what the binary imports in place of the functions that `rlhf.train` was given. Each calls its original."""

from __future__ import annotations

import asyncio
import inspect
import json
import os
from multiprocessing.connection import Client
from typing import Any

from ._rewards import ADDRESS, LOGGERS


class Raised(Exception):
    def __init__(self, description: str) -> None:
        self.rlhf_description = description


def ask(request: Any) -> Any:
    if ADDRESS not in os.environ:
        raise Raised("this run's rewards were given to rlhf.train; call that again, or set reward.function.path")
    with Client(os.environ[ADDRESS]) as connection:
        connection.send_bytes(json.dumps(request).encode())
        return json.loads(connection.recv_bytes())


def stand_in(name: str, is_async: bool, parameters: list[list[Any]]) -> Any:
    def call(**arguments: Any) -> Any:
        sent = {key: None if key in LOGGERS else value for key, value in arguments.items()}
        if "trainer_state" in sent:
            sent["trainer_state"] = vars(sent["trainer_state"])
        reply = ask({"name": name, "arguments": sent})
        if "error" in reply:
            raise Raised(reply["error"])
        for logger, given, named in reply["logged"]:
            arguments[logger](*given, **named)
        return reply["result"]

    async def call_soon(**arguments: Any) -> Any:
        return await asyncio.to_thread(call, **arguments)

    def parameter(name: str, kind: Any, default: Any = inspect.Parameter.empty) -> inspect.Parameter:
        return inspect.Parameter(name, kind, default=default)

    function: Any = call_soon if is_async else call
    function.__name__, function.__signature__ = name, inspect.Signature([parameter(*each) for each in parameters])
    return function


reward_funcs = [stand_in(**description) for description in ask(None)]
