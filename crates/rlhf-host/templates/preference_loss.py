"""A preference loss plugin for `rlhf dpo`, which learns from pairs of a chosen and a rejected response.

Put your own logic in `compare`, and test this file with `rlhf plugin check`. rlhf loads every public class
that has a `kind`, and shows the first line of its docstring as the description.
"""

from typing import Any

import numpy as np


class Mine:
    """The squared distance of the gap in log-ratios from a target"""

    name = "my_plugin"
    kind = "preference-loss"
    # This makes rlhf run the reference policy, and provide `pairs.references`.
    needs = ["reference"]
    # The arguments of `__init__` are the parameters, which users set with `--plugin FILE.py:name=value`.
    # Each needs a default. This dictionary describes them for `rlhf plugin show`.
    params = {"target": "the gap to aim for"}

    def __init__(self, target: float = 1.0) -> None:
        self.target = target

    def compare(self, pairs: Any) -> "tuple[np.ndarray, np.ndarray]":
        """Returns the losses, [pairs], and their derivatives with respect to `pairs.scores`, [pairs, 2].

        A score is the policy's log-probability of a whole response. Column 0 is the chosen response, and column 1 the
        rejected one. To have PyTorch compute the derivatives, set `autograd = True` on the class. The inputs are then
        tensors, and the method returns only the losses.
        """
        log_ratios = pairs.scores - pairs.references
        error = log_ratios[:, 0] - log_ratios[:, 1] - self.target
        return error**2, np.stack([2 * error, -2 * error], axis=1)
