from typing import Any

import numpy as np


class Mine:
    """A cost for each token"""

    name, kind = "my_plugin", "shaper"
    params = {"cost": "what a token costs"}

    def __init__(self, cost: float = 0.01) -> None:
        self.cost = cost

    def shape(self, response: Any, rewards: np.ndarray) -> np.ndarray:
        rewards[response.last_token] -= self.cost * response.mask.sum()
        return rewards
