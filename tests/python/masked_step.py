"""Takes one GRPO step on `episodes.jsonl` with PyTorch, with the softmax over each token's allowed set."""

import json

import torch
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained("caller", dtype=torch.float32)
with open("episodes.jsonl") as file:
    episodes = [json.loads(line) for line in file]

losses = []
for episode in episodes:
    rewards = torch.tensor([other["reward"] for other in episodes if other["uid"] == episode["uid"]])
    advantage = (episode["reward"] - rewards.mean()) / (rewards.std() + 1e-6)
    logits = model(torch.tensor([episode["prompt"] + episode["response"]])).logits[0, len(episode["prompt"]) - 1 :]
    for row, token, words in zip(logits, episode["response"], episode["masks"]):
        if words is not None:
            allowed = torch.tensor(
                [id // 32 < len(words) and words[id // 32] >> id % 32 & 1 == 1 for id in range(len(row))]
            )
            losses.append(-advantage * row.masked_fill(~allowed, -torch.inf).log_softmax(-1)[token])
torch.stack(losses).mean().backward()
torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-2, weight_decay=0).step()
model.save_pretrained("torch")
