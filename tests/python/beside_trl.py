"""Compares one GRPO step of TRL with one of the installed rlhf, on the same responses, rows and reward functions."""

import functools
import sys
from pathlib import Path

import rlhf
import torch
from datasets import Dataset
from safetensors.torch import load_file
from trl import GRPOConfig, GRPOTrainer

sys.path.append(str(Path(__file__).parents[2] / "examples/from-trl"))
import task  # noqa: E402

MODEL = "models/llama"


def text(completion):
    return completion if isinstance(completion, str) else completion[0]["content"]


def holds(completions, letter, **kwargs):
    return [None if each is None else float(each in text(c)) for c, each in zip(completions, letter)]


async def low_ids(completion_ids, trainer_state, log_metric, **kwargs):
    log_metric("limit", 200)
    return [sum(id < 200 for id in ids) / 8 + trainer_state.global_step for ids in completion_ids]


def rank(completions, power, **kwargs):
    """Scores each completion by its length's rank, so a score depends on the whole batch."""
    lengths = [len(text(each)) for each in completions]
    return torch.tensor([sum(other < own for other in lengths) / len(lengths) for own in lengths]) ** power


def compare(name, rows, functions, of_trl, of_rlhf, plugins):
    seen = []

    def witness(**given):
        seen.append({key: given[key] for key in ["prompts", "completions", "completion_ids", "letter"]})
        return [0.0] * len(given["prompts"])

    rows = [{**row, "letter": "ea"[at % 2] if at else None} for at, row in enumerate(rows)]
    functions = [witness, holds, low_ids, functools.partial(rank, power=2), *functions]
    weights = [1.0, 2.0, 0.5, -1.0, 1.0, 3.0][: len(functions)]
    config = GRPOConfig(
        **{"output_dir": name, "use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"},
        **{"max_steps": 1, "learning_rate": 1e-2, "adam_epsilon": 1e-2, "shuffle_dataset": False, "logging_steps": 1},
        **{"per_device_train_batch_size": 8, "gradient_accumulation_steps": 2, "num_generations": 4},
        **{"max_completion_length": 8, "reward_weights": weights, **of_trl},
    )
    trainer = GRPOTrainer(MODEL, functions, config, Dataset.from_list(rows))
    trainer.train()

    stored = [{**rows[at // 4], "response_ids": ids} for at, ids in enumerate(seen[0]["completion_ids"])]
    run = rlhf.train(
        of_rlhf,
        model=MODEL,
        train_dataset=Dataset.from_list(stored),
        reward_funcs=functions,
        reward_weights=weights,
        data={"batch_size": 16, "shuffle": False, "max_response_length": 8},
        actor={"lr": 1e-2, "eps": 1e-2, "weight_decay": 0},
        trainer={"steps": 1},
        plugins=plugins,
        out=f"{name}-ours",
    )
    assert seen[0] == seen[1], seen
    theirs = trainer.state.log_history[0]
    ours = run.metrics[0]
    pairs = {"reward": "critic/score/mean", "grad_norm": "actor/grad_norm", "rewards/holds/mean": "reward/holds"}
    for their_name, our_name in {**pairs, "limit": "reward/low_ids/limit"}.items():
        assert abs(theirs[their_name] - ours[our_name]) < 1e-4 * abs(theirs[their_name]), (theirs, ours)
    start, got = (load_file(f"{folder}/model.safetensors") for folder in [MODEL, run.model])
    want = trainer.model.state_dict()
    worst = max(((got[key] - want[key]).norm() / (want[key] - start[key]).norm()).item() for key in got)
    assert worst < 1e-3, worst
    print(name, "agrees within", worst, "of the update")


GRPO = "grpo:epsilon=1e-4"
chats = task.rows(4)
texts = [{"prompt": row["prompt"][0]["content"]} for row in chats]
compare("chats", chats, [task.correct, task.brief], {"beta": 0.1}, {}, [GRPO, "k3+", "fixed_kl:kl_coef=0.1"])
raw = {"data.chat_template": "none", "actor.loss_agg_mode": "seq-mean-token-mean", "rollout.temperature": 0.7}
compare("texts", texts, [], {"loss_type": "grpo", "temperature": 0.7}, raw, [GRPO])
fixed = {"actor.loss_agg_mode": "seq-mean-token-sum-norm", "actor.loss_scale_factor": 8}
of_trl = {"loss_type": "dr_grpo", "scale_rewards": "none"}
compare("dr_grpo", chats, [], of_trl, fixed, ["grpo:norm_adv_by_std_in_grpo=false"])
