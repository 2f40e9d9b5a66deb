"""Data and rewards as a TRL user writes them. Both trainers take them unchanged."""

import random
import re
from typing import Any, Optional


def rows(count: int = 256, seed: int = 0) -> list[dict[str, Any]]:
    """Returns addition questions. Every fourth row is instead an open request, whose `answer` is None."""
    rng = random.Random(seed)

    def row(index: int) -> dict[str, Any]:
        a = rng.randrange(30)
        b = rng.randrange(30)
        question = f"What is {a} + {b}?" if index % 4 else f"Name a number above {a}."
        return {"prompt": [{"role": "user", "content": question}], "answer": str(a + b) if index % 4 else None}

    return [row(index) for index in range(count)]


def correct(completions: list[Any], answer: list[Optional[str]], **kwargs: Any) -> list[Optional[float]]:
    last_numbers = [re.findall(r"\d+", completion[0]["content"])[-1:] for completion in completions]
    return [None if truth is None else float(last == [truth]) for last, truth in zip(last_numbers, answer)]


def brief(completions: list[Any], **kwargs: Any) -> list[float]:
    return [1 / (1 + len(completion[0]["content"]) / 20) for completion in completions]
