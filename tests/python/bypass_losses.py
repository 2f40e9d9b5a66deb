"""Writes off-policy rows, and prints the loss and gradient norm that verl's bypass mode gives them in several setups."""

import json

import torch
from omegaconf import OmegaConf
from transformers import AutoModelForCausalLM
from verl.trainer.ppo.core_algos import compute_policy_loss_bypass_mode

torch.manual_seed(0)
model = AutoModelForCausalLM.from_pretrained("models/llama").eval()
tokens = torch.randint(5, 300, (4, 9))
lengths = torch.tensor([8, 3, 5, 6])
rewards = torch.tensor([1, -1, 0.5, 2])
mask = torch.arange(8) < lengths[:, None]


def log_probs():
    return model(tokens).logits[:, :-1].log_softmax(-1).gather(2, tokens[:, 1:, None])[..., 0]


sampled = (log_probs() + 0.3 * torch.randn(4, 8)).detach()
with open("rows.jsonl", "w") as file:
    for at, length in enumerate(lengths):
        row = {"prompt_ids": tokens[at, :1].tolist(), "response_ids": tokens[at, 1 : 1 + length].tolist(), "uid": at}
        row.update(reward=rewards[at].item(), rollout_log_probs=sampled[at, :length].tolist())
        print(json.dumps(row), file=file)

rejection = {"rollout_rs": "token_k1", "rollout_rs_threshold": "0.7_1.4"}
for mode, correction in [
    ("token-mean", {"loss_type": "ppo_clip", **rejection}),
    ("seq-mean-token-mean", {"loss_type": "ppo_clip", **rejection}),
    ("token-mean", {"loss_type": "reinforce", "rollout_is": "token", "rollout_is_threshold": 1.2, **rejection}),
    ("token-mean", {"loss_type": "reinforce", "rollout_is": "sequence", "rollout_is_batch_normalize": True}),
]:
    totals = {"dp_size": 1, "batch_num_tokens": int(mask.sum()), "global_batch_size": 4}
    clips = {"clip_ratio": 0.2, "clip_ratio_low": 0.2, "clip_ratio_high": 0.2}
    config = OmegaConf.create({"policy_loss": {"rollout_correction": correction}, "global_batch_info": totals, **clips})
    model.zero_grad()
    advantages = rewards[:, None] * mask
    loss, metrics = compute_policy_loss_bypass_mode(sampled, log_probs(), advantages, mask.float(), mode, config)
    loss.backward()
    norm = torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).norm()
    keys = [f"algorithm.rollout_correction.{key}={value}" for key, value in correction.items()]
    want = {name: float(value) for name, value in metrics.items() if name.endswith(("masked_fraction", "is_mean"))}
    want.update({"actor/pg_loss": loss.item(), "actor/grad_norm": norm.item()})
    print(json.dumps({"settings": " ".join([*keys, f"actor.loss_agg_mode={mode}"]), "want": want}))
