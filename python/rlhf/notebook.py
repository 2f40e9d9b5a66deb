"""Internal. The binary imports this module as its reward functions.

Each function is a proxy that calls the original in the process that called `rlhf.train`.
"""

from __future__ import annotations

import asyncio
import inspect
import json
import os
from multiprocessing.connection import Client
from typing import Any

from ._rewards import ADDRESS_VARIABLE, LOGGERS


class RemoteError(Exception):
    """An error whose `rlhf_description` the binary reports in place of a traceback."""

    def __init__(self, description: str) -> None:
        self.rlhf_description = description


def send_request(request: Any) -> Any:
    if ADDRESS_VARIABLE not in os.environ:
        raise RemoteError("this run's rewards were given to rlhf.train; call that again, or set reward.function.path")
    with Client(os.environ[ADDRESS_VARIABLE]) as connection:
        connection.send_bytes(json.dumps(request).encode())
        return json.loads(connection.recv_bytes())


def make_proxy(name: str, is_async: bool, parameters: list[list[Any]]) -> Any:
    def call(**arguments: Any) -> Any:
        sent = {key: None if key in LOGGERS else value for key, value in arguments.items()}
        if "trainer_state" in sent:
            sent["trainer_state"] = vars(sent["trainer_state"])
        reply = send_request({"name": name, "arguments": sent})
        if "error" in reply:
            raise RemoteError(reply["error"])
        for logger, args, kwargs in reply["logged"]:
            arguments[logger](*args, **kwargs)
        return reply["result"]

    async def call_async(**arguments: Any) -> Any:
        return await asyncio.to_thread(call, **arguments)

    def parameter(name: str, kind: Any, default: Any = inspect.Parameter.empty) -> inspect.Parameter:
        return inspect.Parameter(name, kind, default=default)

    function: Any = call_async if is_async else call
    function.__name__ = name
    function.__signature__ = inspect.Signature([parameter(*description) for description in parameters])
    return function


# A request of None asks for the functions' descriptions.
reward_funcs = [make_proxy(**description) for description in send_request(None)]
