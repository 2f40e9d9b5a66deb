"""A task set for verifiers 0.4."""

import verifiers.v1 as vf

__all__ = ["DigitsTaskset"]


class DigitsTask(vf.Task[vf.TaskData]):
    @vf.reward
    async def length(self, trace: vf.Trace) -> float:
        return len(trace.last_reply or "") / 100


class DigitsTaskset(vf.Taskset[DigitsTask, vf.TasksetConfig]):
    def load(self):
        return [DigitsTask(vf.TaskData(prompt=f"Row {index}"), self.config.task) for index in range(20)]
