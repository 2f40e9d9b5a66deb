"""The calculator, and a reward for the last thing that the model says."""

import operator
import re
from typing import Any

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def calculate(expression: str) -> int:
    """Adds, subtracts or multiplies two whole numbers.

    Args:
        expression: Such as 12 * 34.
    """
    found = re.fullmatch(r"\s*(\d+)\s*([-+*])\s*(\d+)\s*", expression)
    if not found:
        raise ValueError("give two whole numbers with +, - or * between them")
    return OPERATIONS[found[2]](int(found[1]), int(found[3]))


def compute_score(ground_truth: str, extra_info: dict[str, Any], **_: Any) -> float:
    """`solution_str` holds the tool's results too, so it would pay for a call with no answer after it."""
    return float(re.findall(r"-?\d+", extra_info["messages"][-1]["content"])[-1:] == [ground_truth])
