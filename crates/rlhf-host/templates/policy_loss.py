from typing import Any

import numpy as np


class Mine:
    """The advantage times the ratio, which is capped"""

    name, kind = "my_plugin", "policy-loss"
    params = {"cap": "the largest ratio that counts"}

    def __init__(self, cap: float = 2.0) -> None:
        self.cap = cap

    def loss(self, batch: Any) -> "tuple[float, np.ndarray]":
        """With `autograd = True` the batch has torch's tensors, and no gradient is returned."""
        ratio = np.exp(batch.log_probs - batch.old_log_probs)
        weights = batch.weights * batch.importance * batch.advantages
        return -(weights * np.minimum(ratio, self.cap)).sum(), np.where(ratio < self.cap, -weights * ratio, 0.0)
