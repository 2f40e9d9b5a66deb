from typing import Any


class Mine:
    """Whether the response holds the ground truth"""

    name, kind, needs = "my_plugin", "reward", ["ground_truth"]
    params = {"scale": "the score of a right answer"}

    def __init__(self, scale: float = 1.0) -> None:
        self.scale = scale

    def score(self, response: Any) -> "tuple[float, dict[str, float]]":
        is_right = response.ground_truth in response.text
        return self.scale * is_right, {"acc": is_right}
