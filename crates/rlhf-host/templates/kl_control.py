import json


class Mine:
    """A coefficient that rises while the KL is above a target, and falls while it is below"""

    name, kind = "my_plugin", "kl-control"
    params = {"kl_coef": "the first coefficient", "target_kl": "the KL to hold"}

    def __init__(self, kl_coef: float = 0.001, target_kl: float = 0.1) -> None:
        self.value, self.target = kl_coef, target_kl

    def coefficient(self, step: int, total_steps: int) -> float:
        return self.value

    def observe(self, kl: float, samples: int) -> None:
        self.value *= 1.1 if kl > self.target else 1 / 1.1

    def save(self) -> bytes:
        return json.dumps(self.value).encode()

    def load(self, state: bytes) -> None:
        self.value = json.loads(state)
