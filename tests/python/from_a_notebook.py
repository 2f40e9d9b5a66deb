"""Uses the installed wheel as a notebook would. The arguments are a tiny model, and a folder to work in."""

import asyncio
import os
import subprocess
import sys
import threading
from importlib.metadata import requires
from pathlib import Path

import rlhf

model = Path(sys.argv[1]).absolute()
os.makedirs(sys.argv[2])
os.chdir(sys.argv[2])
ODD = "it's ${not} a [reference], \\' or {a: map}"
rows = [{"prompt": [{"role": "user", "content": f"Say {at}."}], "letter": "ae"[at % 2]} for at in range(8)]
settings = {"data": {"batch_size": 4, "max_response_length": 8}, "rollout.n": 4, "actor.lr": 1e-2, "trainer.steps": 3}
steps_seen = []
lock = threading.Lock()
running = [0, 0]


def train(out, more=None, **arguments):
    arguments = {"train_dataset": rows, "plugins": "grpo", **arguments}
    return rlhf.train({**settings, **(more or {})}, model=model, out=out, **arguments)


def weights(run):
    return (run.model / "model.safetensors").read_bytes()


def fails(kind, words, call):
    try:
        call()
    except kind as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"no error about {words}")


def holds(completions, letter, trainer_state, **kwargs):
    """Uses a lock, which cannot be pickled, so it works only if rlhf calls it in this process."""
    assert threading.current_thread() is threading.main_thread()
    with lock:
        steps_seen.append(trainer_state.global_step)
    return [each in completion[0]["content"] for completion, each in zip(completions, letter)]


async def waits(data_source, solution_str, ground_truth, extra_info, letter, odd):
    assert odd == ODD
    running[:] = running[0] + 1, max(running[1], running[0] + 1)
    await asyncio.sleep(0.2)
    running[0] -= 1
    return solution_str.count(letter)


functions = [holds, waits, lambda prompts, completions: [None] * len(prompts)]
more = {"reward.function.kwargs.odd": ODD, "val.every": 3}
first = train("first", more, reward_funcs=functions, reward_weights=[2, 0.5, 1], eval_dataset={"few": rows[:2]})
step = first.metrics[-1]
assert [each["step"] for each in first.metrics] == [0, 1, 2, 3]
assert steps_seen == [0, 0, 1, 2, 3]
assert running[1] > 4
assert step["critic/score/mean"] == 2 * step["reward/holds"] + 0.5 * step["reward/waits"] > 0
assert "val-core/few/reward/mean@1" in step
assert first.report.exists()

# An interrupt saves a checkpoint. Repeating the call resumes, and ends with an uninterrupted run's weights.
interrupts = [KeyboardInterrupt()]


def interrupted(completions, letter, trainer_state, **kwargs):
    if trainer_state.global_step == 1 and interrupts:
        raise interrupts.pop()
    return holds(completions, letter, trainer_state)


fails(KeyboardInterrupt, "", lambda: train("stopped", reward_funcs=interrupted))
assert list(Path("stopped/checkpoints").glob("step-*"))
assert not Path("stopped/model").exists()
assert weights(train("stopped", reward_funcs=interrupted)) == weights(train("whole", reward_funcs=holds))

fails(rlhf.Error, "did you mean `actor.lr`", lambda: train("typo", {"actor.lrr": 1}, dry_run=True))
fails(rlhf.Error, "`level`", lambda: train("typo", reward_funcs=lambda completions, level: [], dry_run=True))
fails(rlhf.Error, "ZeroDivisionError", lambda: train("throws", reward_funcs=lambda completions: [1 / 0]))
fails(TypeError, "row 1", lambda: train("typo", train_dataset=[{"prompt": lock}], dry_run=True))
assert not Path("typo").exists()

# The `rlhf` command finds this environment's Python even when it is not on the PATH.
binary = Path(sys.executable).with_name("rlhf")
bare = {"PATH": "/nowhere"}
Path("reward.py").write_text(f"import sys\nassert sys.prefix == {sys.prefix!r}\ncompute_score = lambda **_: 1")
subprocess.run([binary, "plugin", "new", "idea", "--kind", "advantage", "--lang", "python"], check=True)
again = ["train", "whole/config.yaml", "--plugin", "idea/idea.py"]
subprocess.run([binary, *again, "reward.function.path=reward.py"], env=bare, check=True)
refused = subprocess.run([sys.executable, "-m", "rlhf", *again], env=bare, capture_output=True, text=True)
assert "were given to rlhf.train" in refused.stderr, refused
assert any(f"rlhf-cuda=={rlhf.__version__}+" in each for each in requires("rlhf"))
print("all is well")
