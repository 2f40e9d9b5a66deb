"""A worker process that calls users' reward functions. The Rust side is `pool.rs`."""

from __future__ import annotations

import asyncio
import inspect
import json
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any, Callable, TextIO

from rlhf_common import (
    Printed,
    as_score,
    describe_error,
    end_with_rlhf,
    error_fields,
    plain,
    send,
    take_streams,
    user_module_files,
)
from rlhf_reward_forms import RewardFunction, find_rewards

# An async function may wait in `asyncio.to_thread`. asyncio's default pool has only a few more threads than cores.
MAX_THREADS = 1024


class Worker:
    def __init__(self, replies: TextIO) -> None:
        self.replies = replies
        self.loop = asyncio.new_event_loop()
        self.loop.set_default_executor(ThreadPoolExecutor(MAX_THREADS))

    def reply(self, **fields: Any) -> None:
        send(self.replies, **fields, printed=Printed.take())

    def resolve(self, result: Any) -> Any:
        """Awaits a function's result if necessary. It was called outside the event loop, so it may run its own."""
        asyncio.set_event_loop(self.loop)
        return self.loop.run_until_complete(result) if inspect.isawaitable(result) else result

    def reply_with(self, call: Callable[[], Any], **fields: Any) -> None:
        """Replies with the result of `call`, or with the exception that it raises."""
        try:
            self.reply(result=call(), **fields)
        except BaseException as error:
            self.reply(error=describe_error(error), **fields)

    def score_each(
        self, reward: RewardFunction, kwargs: dict[str, Any], calls: list[dict[str, Any]], concurrency: int
    ) -> None:
        """Calls a function in verl's form, and replies as each call ends. Only an async one gets several calls."""
        if len(calls) == 1:
            arguments = {**calls[0], **kwargs}
            self.reply_with(lambda: as_score(self.resolve(reward.function(**arguments))), index=0)
            return

        # The tasks share this iterator, so each call is made once.
        pending = enumerate({**call, **kwargs} for call in calls)

        async def make_calls() -> None:
            Printed.captured.set([""])
            for index, arguments in pending:
                try:
                    self.reply(result=as_score(await reward.function(**arguments)), index=index)
                except BaseException as error:
                    self.reply(error=describe_error(error), index=index)

        async def make_calls_concurrently() -> None:
            await asyncio.gather(*(make_calls() for _ in range(min(concurrency, len(calls)))))

        self.resolve(make_calls_concurrently())

    def score_batch(
        self, reward: RewardFunction, kwargs: dict[str, Any], batch: dict[str, Any], state: Any
    ) -> list[Any]:
        """Calls a function in TRL's form. Returns for each completion None, or its score and what was logged for it."""
        count = len(batch["completions"])
        logged: dict[str, list[Any]] = {}

        def log_extra(column: str, values: Any) -> None:
            logged[str(column)] = one_per_completion(values, count, "it logged")

        def log_metric(name: str, value: Any) -> None:
            logged[str(name)] = [value] * count

        trainer_arguments = {
            "trainer_state": SimpleNamespace(**state),
            "log_extra": log_extra,
            "log_metric": log_metric,
        }
        arguments = reward.accepted_arguments({**batch, **trainer_arguments, **kwargs})
        scores = one_per_completion(self.resolve(reward.function(**arguments)), count, "it gave")

        results = []
        for index, score in enumerate(scores):
            details = {name: values[index] for name, values in logged.items() if values[index] is not None}
            results.append(None if score is None else with_details(score, details))
        return results


def one_per_completion(values: Any, count: int, message_start: str) -> list[Any]:
    """Converts `values` to a list, and checks that it has `count` items."""
    if isinstance(values, (str, bytes, Mapping)) or not isinstance(values, Iterable):
        raise TypeError(f"{message_start} {values!r:.100}, not a list with a value for each completion")
    items = list(values)
    if len(items) != count:
        raise ValueError(f"{message_start} {len(items)} values for {count} completions")
    return items


def with_details(score: Any, details: dict[str, Any]) -> Any:
    """Converts a score for JSON. If there are `details`, it becomes a dict that includes them."""
    score = as_score(score) if isinstance(score, dict) else plain(score)
    if not details:
        return score
    fields = {name: plain(value) for name, value in details.items()}
    fields.update(score if isinstance(score, dict) else {"score": score})
    return fields


def main() -> None:
    end_with_rlhf()
    requests, replies = take_streams()
    Printed.install()
    worker = Worker(replies)
    setup = json.loads(requests.readline())
    asyncio.set_event_loop(worker.loop)
    try:
        rewards = find_rewards(**setup)
    except BaseException as error:
        worker.reply(**error_fields(error))
        return
    modules = user_module_files()
    worker.reply(result=[{**reward.describe(), "modules": modules} for reward in rewards])
    for line in requests:
        request = json.loads(line)
        reward = rewards[request.pop("function")]
        if reward.is_batch:
            worker.reply_with(lambda: worker.score_batch(reward, setup["kwargs"], **request))
        else:
            worker.score_each(reward, setup["kwargs"], **request)
