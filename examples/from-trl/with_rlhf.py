"""The script `with_trl.py`, ported to rlhf."""

import rlhf
from task import brief, correct, rows

run = rlhf.train(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    reward_funcs=[correct, brief],
    reward_weights=[1.0, 0.5],
    train_dataset=rows(),
    data={"batch_size": 8, "max_response_length": 16},
    rollout={"n": 4},
    trainer={"steps": 8},
    actor={"lr": 2e-5, "weight_decay": 0},
    plugins=["grpo:epsilon=1e-4", "k3+", "fixed_kl:kl_coef=0.01"],
)
print([round(step["reward/correct"], 2) for step in run.metrics], run.model)
