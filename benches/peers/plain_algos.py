"""Replacements for the verl functions that torch_ppo.py calls, under the same names, for when verl is not installed."""

import torch
from torch import Tensor


def agg_loss(losses: Tensor, mask: Tensor, _mode: str = "token-mean") -> Tensor:
    return (losses * mask).sum() / mask.sum()


def compute_gae_advantage_return(
    rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float
) -> tuple[Tensor, Tensor]:
    """Returns GAE's whitened advantages and its returns. The mask must have no gaps."""
    values = values * mask
    td_errors = rewards + gamma * torch.nn.functional.pad(values[:, 1:], (0, 1)) - values
    advantages = td_errors.clone()
    for position in reversed(range(td_errors.shape[1] - 1)):
        advantages[:, position] += gamma * lam * advantages[:, position + 1]
    centred = advantages - agg_loss(advantages, mask)
    variance = (centred**2 * mask).sum() / (mask.sum() - 1)
    return centred / (variance + 1e-8).sqrt(), advantages + values


def compute_value_loss(predicted: Tensor, returns: Tensor, old: Tensor, mask: Tensor, limit: float) -> tuple[Tensor]:
    clipped = predicted.clamp(old - limit, old + limit)
    return (0.5 * agg_loss(torch.maximum((predicted - returns) ** 2, (clipped - returns) ** 2), mask),)


def compute_policy_loss_vanilla(
    old: Tensor, new: Tensor, advantages: Tensor, mask: Tensor, config: None
) -> tuple[Tensor, None]:
    ratio = (new - old).clamp(-20, 20).exp()
    limited = torch.where(advantages < 0, ratio.clamp(0.8, 3.0), ratio.clamp(max=1.2))
    return agg_loss(-advantages * limited, mask), None


def kl_penalty(new: Tensor, reference: Tensor, _kind: str) -> Tensor:
    gap = (reference - new).clamp(-20, 20)
    return (gap.exp() - gap - 1).clamp(-10, 10)
