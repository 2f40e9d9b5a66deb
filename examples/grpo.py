"""GRPO as a Python plugin, to use as a starting point. It trains to the same weights as the built-in `grpo`.

rlhf train --plugin examples/grpo.py
"""

from typing import Any

import numpy as np


class PythonGrpo:
    """Each reward normalised by its group's mean and standard deviation"""

    kind = "advantage"
    needs = ["groups"]

    def __init__(self, epsilon: float = 1e-6) -> None:
        self.epsilon = epsilon

    def estimate(self, batch: Any) -> np.ndarray:
        scores = batch.scores()
        for group in batch.groups():
            if len(group) > 1:
                mean = scores[group].mean()
                std = scores[group].std(ddof=1)
            else:
                # As in verl, a group of one keeps its raw reward.
                mean = 0.0
                std = 1.0
            scores[group] = (scores[group] - mean) / (std + self.epsilon)
        return scores
