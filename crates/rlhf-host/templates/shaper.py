"""A reward shaper plugin, which adjusts a response's per-token rewards after scoring.

Put your own logic in `shape`, and test this file with `rlhf plugin check`. rlhf loads every public class
that has a `kind`, and shows the first line of its docstring as the description.
"""

from typing import Any

import numpy as np


class Mine:
    """A penalty for each token"""

    name = "my_plugin"
    kind = "shaper"
    # The arguments of `__init__` are the parameters, which users set with `--plugin FILE.py:name=value`.
    # Each needs a default. This dictionary describes them for `rlhf plugin show`.
    params = {"cost": "the penalty for each token"}

    def __init__(self, cost: float = 0.01) -> None:
        self.cost = cost

    def shape(self, response: Any, rewards: np.ndarray) -> np.ndarray:
        """Returns the new rewards, [tokens]. On entry `rewards` holds the score, as changed by earlier shapers."""
        # A reward for the whole response belongs on its last unmasked token.
        rewards[response.last_token] -= self.cost * response.mask.sum()
        return rewards
