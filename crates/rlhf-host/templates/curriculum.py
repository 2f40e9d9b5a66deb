"""A curriculum plugin, which picks the rows of each batch and sees their scores.

Put your own logic in `select` and `record`, and test this file with `rlhf plugin check`. rlhf loads every public
class that has a `kind`, and shows the first line of its docstring as the description.
"""

import json
from typing import Any


class Mine:
    """Tries a failed row again in the next batch"""

    name = "my_plugin"
    kind = "curriculum"
    # The arguments of `__init__` are the parameters, which users set with `--plugin FILE.py:name=value`.
    # Each needs a default. This dictionary describes them for `rlhf plugin show`.
    params = {"threshold": "the score that counts as solved"}

    def __init__(self, threshold: float = 1.0) -> None:
        self.threshold = threshold
        self.failed_row = None

    def select(self, selection: Any, rows: "list[int]") -> "list[int]":
        """Returns the batch's rows. `rows` are those that the run would take without a curriculum.

        `selection` has the `batch` number, a `seed`, the `batch_size`, and the `row_count`, which is 0 for endless data.
        """
        if self.failed_row is not None and self.failed_row not in rows:
            rows[0] = self.failed_row
        self.failed_row = None
        return rows

    def record(self, group: Any) -> None:
        """Receives the `scores` of the episodes of one `row` in one `batch`. This method is optional."""
        if group.scores.max() < self.threshold:
            self.failed_row = group.row

    def save(self) -> bytes:
        """Returns the state to store in a checkpoint. A plugin without state can omit `save` and `load`."""
        return json.dumps(self.failed_row).encode()

    def load(self, state: bytes) -> None:
        """Restores what `save` returned, when a run resumes."""
        self.failed_row = json.loads(state)
