"""An environment for verifiers 0.1, with a tool."""

import verifiers as vf
from datasets import Dataset


def add(a: int) -> int:
    """Adds.

    Args:
        a: It.
    """
    return a + 1


def ends_with_answer(completion, answer):
    return float((completion[-1].get("content") or "").endswith(answer))


def is_longest(completions: list) -> list[float]:
    return [float(len(completion) == max(map(len, completions))) for completion in completions]


def load_environment(answer=1, compares_group=False):
    rows = [{"question": f"Row {index % 4}", "answer": str(answer)} for index in range(20)]
    funcs = [ends_with_answer, is_longest] if compares_group else [ends_with_answer]
    return vf.ToolEnv(dataset=Dataset.from_list(rows), tools=[add], rubric=vf.Rubric(funcs=funcs))
