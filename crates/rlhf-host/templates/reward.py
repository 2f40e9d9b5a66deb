"""A reward plugin, which scores each response.

Put your own logic in `score`, and test this file with `rlhf plugin check`. rlhf loads every public class
that has a `kind`, and shows the first line of its docstring as the description.
"""

from typing import Any


class Mine:
    """Whether the response contains the ground truth"""

    name = "my_plugin"
    kind = "reward"
    # This makes rlhf check before training that every row of the dataset has a ground truth.
    needs = ["ground_truth"]
    # The arguments of `__init__` are the parameters, which users set with `--plugin FILE.py:name=value`.
    # Each needs a default. This dictionary describes them for `rlhf plugin show`.
    params = {"scale": "the score of a correct answer"}

    def __init__(self, scale: float = 1.0) -> None:
        self.scale = scale

    def score(self, response: Any) -> "tuple[float, dict[str, float]]":
        """Returns one response's score, and optionally a dictionary of other numbers to log with it.

        Besides `text` and `ground_truth`, the response has `prompt`, `data_source`, `extra_info`, `tokens` and
        `truncated`.
        """
        is_correct = response.ground_truth in response.text
        return self.scale * is_correct, {"acc": is_correct}
