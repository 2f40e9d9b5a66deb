"""A reward function in verl's form. It rewards every positive word, so it is easy to hack: see docs/stability.md."""

import re
from typing import Any

POSITIVE_WORDS = re.compile(r"\b(good|great|best|better|nice|fun|love|amazing|awesome|beautiful)\b", re.IGNORECASE)


def compute_score(data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None) -> dict[str, float]:
    words = [word.lower() for word in POSITIVE_WORDS.findall(solution_str)]
    return {"score": len(words) / 10, "distinct": len(set(words))}
