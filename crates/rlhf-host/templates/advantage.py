"""An advantage estimator plugin, which turns a batch's rewards into advantages.

Put your own logic in `estimate`, and test this file with `rlhf plugin check`. rlhf loads every public class
that has a `kind`, and shows the first line of its docstring as the description.
"""

from typing import Any

import numpy as np


class Mine:
    """Each response's reward minus its group's mean"""

    name = "my_plugin"
    kind = "advantage"
    # In offline training, this keeps the responses to one prompt in the same batch.
    needs = ["groups"]
    # The arguments of `__init__` are the parameters, which users set with `--plugin FILE.py:name=value`.
    # Each needs a default. This dictionary describes them for `rlhf plugin show`.
    params = {"scale": "multiplies the advantage"}

    def __init__(self, scale: float = 1.0) -> None:
        self.scale = scale

    def estimate(self, batch: Any) -> np.ndarray:
        """Returns one advantage for each sequence. An array with one for each token is accepted too.

        `batch.scores()` is each sequence's total reward. `batch.groups()` lists the indices of the sequences that
        answer each prompt.
        """
        scores = batch.scores()
        for group in batch.groups():
            scores[group] -= scores[group].mean()
        return self.scale * scores
