"""Built-in losses again, with autograd."""

import torch


class Ppo:
    kind, autograd = "policy-loss", True

    def __init__(self, clip=0.2):
        self.clip = clip

    def loss(self, batch):
        ratio = (batch.log_probs - batch.old_log_probs).clamp(-20, 20).exp()
        losses = -torch.minimum(ratio * batch.advantages, ratio.clamp(1 - self.clip, 1 + self.clip) * batch.advantages)
        return (batch.weights * batch.importance * losses).sum(), {"actor/ratio": (batch.weights * ratio).sum()}


class Square:
    kind, autograd = "kl", True

    def divergence(self, log_probs, ref_log_probs):
        return (log_probs - ref_log_probs) ** 2 / 2


class Dpo:
    kind, needs, autograd = "preference-loss", ["reference"], True

    def compare(self, pairs):
        chosen, rejected = (pairs.scores - pairs.references).T
        return -torch.nn.functional.logsigmoid(0.1 * (chosen - rejected))
