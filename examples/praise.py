"""A reward function in verl's form. It pays for every kind word, so it is easily gamed: see docs/stability.md."""

import re
from typing import Any

KIND_WORDS = re.compile(r"\b(good|great|best|better|nice|fun|love|amazing|awesome|beautiful)\b", re.IGNORECASE)


def compute_score(data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None) -> dict[str, float]:
    words = [word.lower() for word in KIND_WORDS.findall(solution_str)]
    return {"score": len(words) / 10, "distinct": len(set(words))}
