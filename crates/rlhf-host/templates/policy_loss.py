"""A policy loss plugin, which is the objective that the actor minimises.

Put your own logic in `loss`, and test this file with `rlhf plugin check`. rlhf loads every public class
that has a `kind`, and shows the first line of its docstring as the description.
"""

from typing import Any

import numpy as np


class Mine:
    """The advantage times the probability ratio, with a cap on the ratio"""

    name = "my_plugin"
    kind = "policy-loss"
    # The arguments of `__init__` are the parameters, which users set with `--plugin FILE.py:name=value`.
    # Each needs a default. This dictionary describes them for `rlhf plugin show`.
    params = {"cap": "the upper bound on the probability ratio"}

    def __init__(self, cap: float = 2.0) -> None:
        self.cap = cap

    def loss(self, batch: Any) -> "tuple[float, np.ndarray]":
        """Returns one micro-batch's loss, and its derivative with respect to `batch.log_probs`, which is [tokens].

        rlhf sums the results over the mini-batch, so do not divide by the size of this micro-batch. To have PyTorch
        compute the gradient, set `autograd = True` on the class. The batch then holds tensors, and the method returns
        only the loss.
        """
        ratio = np.exp(batch.log_probs - batch.old_log_probs)
        # `weights` does the averaging over the mini-batch, and is 0 on masked tokens. `importance` corrects for
        # off-policy data.
        weights = batch.weights * batch.importance * batch.advantages
        loss = -(weights * np.minimum(ratio, self.cap)).sum()
        # The ratio is its own derivative with respect to the log-probability. Above the cap, the loss is constant.
        gradient = np.where(ratio < self.cap, -weights * ratio, 0.0)
        return loss, gradient
