"""GRPO as a plugin in Python, to start an idea from. It trains to the same weights as the built-in one.

rlhf train --plugin examples/grpo.py
"""

from typing import Any

import numpy as np


class PythonGrpo:
    """Each reward relative to its group's mean and spread"""

    kind, needs = "advantage", ["groups"]

    def __init__(self, epsilon: float = 1e-6) -> None:
        self.epsilon = epsilon

    def estimate(self, batch: Any) -> np.ndarray:
        scores = batch.scores()
        for group in batch.groups():
            mean, std = (scores[group].mean(), scores[group].std(ddof=1)) if len(group) > 1 else (0.0, 1.0)
            scores[group] = (scores[group] - mean) / (std + self.epsilon)
        return scores
