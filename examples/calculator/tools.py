"""The calculator tool, and a reward for the model's final answer."""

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
    """Returns 1 if the last number in the final message is the ground truth.

    It does not read `solution_str`, which also contains the tool's results. That would reward a tool call with no
    answer after it.
    """
    last_number = re.findall(r"-?\d+", extra_info["messages"][-1]["content"])[-1:]
    return float(last_number == [ground_truth])
