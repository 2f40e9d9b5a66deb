"""Three of the built-in losses, rewritten as Python plugins that use torch's autograd."""

import torch


class Ppo:
    kind = "policy-loss"
    autograd = True

    def __init__(self, clip=0.2):
        self.clip = clip

    def loss(self, batch):
        ratio = (batch.log_probs - batch.old_log_probs).clamp(-20, 20).exp()
        losses = -torch.minimum(ratio * batch.advantages, ratio.clamp(1 - self.clip, 1 + self.clip) * batch.advantages)
        return (batch.weights * batch.importance * losses).sum(), {"actor/ratio": (batch.weights * ratio).sum()}


class Square:
    kind = "kl"
    autograd = True

    def divergence(self, log_probs, ref_log_probs):
        return (log_probs - ref_log_probs) ** 2 / 2


class Dpo:
    kind = "preference-loss"
    needs = ["reference"]
    autograd = True

    def compare(self, pairs):
        chosen, rejected = (pairs.scores - pairs.references).T
        return -torch.nn.functional.logsigmoid(0.1 * (chosen - rejected))
