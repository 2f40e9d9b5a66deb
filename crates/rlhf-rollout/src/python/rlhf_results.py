"""Converts what an agent or an environment returns for JSON. The Rust side is `task/result.rs`."""

import inspect
from typing import Any

from rlhf_common import as_score, plain


async def maybe_await(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


def as_task_result(result: Any) -> Any:
    """A task may return what a reward may. Its dict may also have `turn_scores`, and a `score` for each role."""
    converted = as_score(result)
    if isinstance(result, dict):
        if isinstance(result.get("score"), dict):
            converted["score"] = {str(role): plain(score) for role, score in result["score"].items()}
        if "turn_scores" in result:
            scores = result["turn_scores"]
            is_list = hasattr(scores, "__iter__") and not isinstance(scores, (str, dict))
            converted["turn_scores"] = [each if each is None else plain(each) for each in scores] if is_list else scores
    return converted
