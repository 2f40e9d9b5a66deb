"""Calls users' reward functions for rlhf."""

from __future__ import annotations

import asyncio
import inspect
import json
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any, Callable, TextIO

from rlhf_common import Printed, as_score, describe, end_with_rlhf, failure, local_modules, plain, send, take_streams
from rlhf_reward_forms import Reward, find

# An async function may wait in a thread, of which asyncio would allow a few more than there are cores.
MOST_THREADS = 1024


class Worker:
    def __init__(self, replies: TextIO) -> None:
        self.replies, self.loop = replies, asyncio.new_event_loop()
        self.loop.set_default_executor(ThreadPoolExecutor(MOST_THREADS))

    def reply(self, **fields: Any) -> None:
        send(self.replies, **fields, printed=Printed.take())

    def wait(self, result: Any) -> Any:
        """A plain function is called outside the event loop, where it may start one of its own."""
        asyncio.set_event_loop(self.loop)
        return self.loop.run_until_complete(result) if inspect.isawaitable(result) else result

    def attempt(self, call: Callable[[], Any], **fields: Any) -> None:
        try:
            self.reply(result=call(), **fields)
        except BaseException as error:
            self.reply(error=describe(error), **fields)

    def score_each(self, reward: Reward, kwargs: dict[str, Any], calls: list[dict[str, Any]], concurrency: int) -> None:
        """Replies for each call as it ends."""
        waiting = enumerate({**call, **kwargs} for call in calls)

        async def take_turns() -> None:
            Printed.kept.set([""])
            for at, call in waiting:
                try:
                    self.reply(result=as_score(await reward.function(**call)), index=at)
                except BaseException as error:
                    self.reply(error=describe(error), index=at)

        async def all_at_once() -> None:
            await asyncio.gather(*(take_turns() for _ in range(min(concurrency, len(calls)))))

        if len(calls) > 1:
            self.wait(all_at_once())
        else:
            self.attempt(lambda: as_score(self.wait(reward.function(**{**calls[0], **kwargs}))), index=0)

    def score_batch(self, reward: Reward, kwargs: dict[str, Any], batch: dict[str, Any], state: Any) -> list[Any]:
        """For each completion, None or its score with whatever was logged for it."""
        count = len(batch["completions"])
        logged: dict[str, list[Any]] = {}

        def for_each(values: Any, what: str) -> list[Any]:
            if isinstance(values, (str, bytes, Mapping)) or not isinstance(values, Iterable):
                raise TypeError(f"{what} {values!r:.100}, not a list with a value for each completion")
            listed = list(values)
            if len(listed) != count:
                raise ValueError(f"{what} {len(listed)} values for {count} completions")
            return listed

        def log_extra(column: str, values: Any) -> None:
            logged[str(column)] = for_each(values, "it logged")

        def log_metric(name: str, value: Any) -> None:
            logged[str(name)] = [value] * count

        services = {"trainer_state": SimpleNamespace(**state), "log_extra": log_extra, "log_metric": log_metric}
        scores = for_each(self.wait(reward.function(**reward.accepted({**batch, **services, **kwargs}))), "it gave")

        def scored(at: int, score: Any) -> Any:
            extra = {name: plain(values[at]) for name, values in logged.items() if values[at] is not None}
            score = as_score(score) if isinstance(score, dict) else plain(score)
            return {**extra, **(score if isinstance(score, dict) else {"score": score})} if extra else score

        return [None if score is None else scored(at, score) for at, score in enumerate(scores)]


def main() -> None:
    end_with_rlhf()
    requests, replies = take_streams()
    Printed.install()
    worker, setup = Worker(replies), json.loads(requests.readline())
    asyncio.set_event_loop(worker.loop)
    try:
        rewards = find(**setup)
    except BaseException as error:
        worker.reply(**failure(error))
        return
    modules = local_modules()
    worker.reply(result=[{**reward.describe(), "modules": modules} for reward in rewards])
    for line in requests:
        request = json.loads(line)
        reward = rewards[request.pop("function")]
        if reward.is_batch:
            worker.attempt(lambda: worker.score_batch(reward, setup["kwargs"], **request))
        else:
            worker.score_each(reward, setup["kwargs"], **request)
