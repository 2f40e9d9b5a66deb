"""A KL estimator plugin, which measures for each token how far the policy is from the reference policy.

Put your own logic in `divergence`, and test this file with `rlhf plugin check`. rlhf loads every public class
that has a `kind`, and shows the first line of its docstring as the description.
"""

import numpy as np


class Mine:
    """Half the squared log-ratio to the reference"""

    name = "my_plugin"
    kind = "kl"
    # The arguments of `__init__` are the parameters, which users set with `--plugin FILE.py:name=value`.
    # Each needs a default. This dictionary describes them for `rlhf plugin show`.
    params = {"scale": "multiplies the estimate"}

    def __init__(self, scale: float = 1.0) -> None:
        self.scale = scale

    def divergence(self, log_probs: np.ndarray, ref_log_probs: np.ndarray) -> "tuple[np.ndarray, np.ndarray]":
        """Returns each token's KL estimate, and its derivative with respect to `log_probs`. All arrays are [tokens].

        To have PyTorch compute the derivative, set `autograd = True` on the class. The inputs are then tensors, and the
        method returns only the estimates.
        """
        log_ratio = log_probs - ref_log_probs
        estimates = self.scale * log_ratio**2 / 2
        derivatives = self.scale * log_ratio
        return estimates, derivatives
