from typing import Any

import numpy as np


class Mine:
    """Each reward less its group's mean"""

    name, kind, needs = "my_plugin", "advantage", ["groups"]
    params = {"scale": "multiplies the advantage"}

    def __init__(self, scale: float = 1.0) -> None:
        self.scale = scale

    def estimate(self, batch: Any) -> np.ndarray:
        """One for each sequence, as here, or for each token."""
        scores = batch.scores()
        for group in batch.groups():
            scores[group] -= scores[group].mean()
        return self.scale * scores
