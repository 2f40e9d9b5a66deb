import numpy as np


class Mine:
    """Half the squared log-ratio to the reference"""

    name, kind = "my_plugin", "kl"
    params = {"scale": "multiplies the estimate"}

    def __init__(self, scale: float = 1.0) -> None:
        self.scale = scale

    def divergence(self, log_probs: np.ndarray, ref_log_probs: np.ndarray) -> "tuple[np.ndarray, np.ndarray]":
        """With `autograd = True` these are torch's tensors, and the values alone are returned."""
        log_ratio = log_probs - ref_log_probs
        return self.scale * log_ratio**2 / 2, self.scale * log_ratio
