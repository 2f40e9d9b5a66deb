"""A KL controller plugin, which sets the coefficient of the KL term in each step.

Put your own logic in `coefficient`, and test this file with `rlhf plugin check`. rlhf loads every public class
that has a `kind`, and shows the first line of its docstring as the description.
"""

import json


class Mine:
    """A coefficient that rises while the KL is above a target, and falls while it is below"""

    name = "my_plugin"
    kind = "kl-control"
    # The arguments of `__init__` are the parameters, which users set with `--plugin FILE.py:name=value`.
    # Each needs a default. This dictionary describes them for `rlhf plugin show`.
    params = {"kl_coef": "the initial coefficient", "target_kl": "the KL to aim for"}

    def __init__(self, kl_coef: float = 0.001, target_kl: float = 0.1) -> None:
        self.kl_coef = kl_coef
        self.target_kl = target_kl

    def coefficient(self, step: int, total_steps: int) -> float:
        """Returns the step's coefficient. Steps count from 1."""
        return self.kl_coef

    def observe(self, kl: float, samples: int) -> None:
        """Receives the KL that the step measured over `samples` sequences. This method is optional."""
        self.kl_coef *= 1.1 if kl > self.target_kl else 1 / 1.1

    def save(self) -> bytes:
        """Returns the state to store in a checkpoint. A plugin without state can omit `save` and `load`."""
        return json.dumps(self.kl_coef).encode()

    def load(self, state: bytes) -> None:
        """Restores what `save` returned, when a run resumes."""
        self.kl_coef = json.loads(state)
