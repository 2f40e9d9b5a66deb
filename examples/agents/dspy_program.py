"""A DSPy program, with a tool and typed output. It needs `pip install dspy`."""

from typing import Any

import dspy
from dspy.utils.exceptions import AdapterParseError


def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


def run(data: dict[str, Any]) -> float:
    # With its cache on, DSPy would answer a repeated prompt without calling the policy.
    with dspy.context(lm=dspy.LM("openai/policy", cache=False)):
        program = dspy.ReAct("question -> number: int", tools=[add], max_iters=2)
        try:
            number = program(question=data["prompt"][-1]["content"]).number
        except AdapterParseError:
            return 0.0
    return float(str(number) == data["reward_model"]["ground_truth"])
