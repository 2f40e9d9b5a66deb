"""A callback that makes a TRL trainer print the duration of each step as a JSON line."""

import json
import time

import torch
from transformers import TrainerCallback


class StepTimer(TrainerCallback):
    def on_step_begin(self, *_: object, **__: object) -> None:
        self.started = time.perf_counter()

    def on_step_end(self, *_: object, **__: object) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        print(json.dumps({"timing_s/step": round(time.perf_counter() - self.started, 2)}), flush=True)
