from typing import Any

import numpy as np


class Mine:
    """The squared distance of the gap in log-ratios from a target"""

    name, kind, needs = "my_plugin", "preference-loss", ["reference"]
    params = {"target": "the gap to aim for"}

    def __init__(self, target: float = 1.0) -> None:
        self.target = target

    def compare(self, pairs: Any) -> "tuple[np.ndarray, np.ndarray]":
        """Scores are [pairs, 2], the chosen first. With `autograd = True` the losses alone are returned."""
        log_ratios = pairs.scores - pairs.references
        miss = log_ratios[:, 0] - log_ratios[:, 1] - self.target
        return miss**2, np.stack([2 * miss, -2 * miss], axis=1)
