"""Algorithms written for verl: a policy loss that takes its own mean, and an estimator that reads its own config key."""

import torch
import verl.utils.torch_functional as verl_F
from verl.trainer.ppo.core_algos import agg_loss, register_adv_est, register_policy_loss
from verl.workers.config import ActorConfig


@register_adv_est("centred")
def centred(token_level_rewards, response_mask, index, config=None, power=1, **kwargs):
    scores = token_level_rewards.sum(-1)
    means = torch.stack([scores[torch.from_numpy(index == own)].mean() for own in index])
    advantages = verl_F.masked_whiten((scores - means)[:, None] ** power * response_mask, response_mask)
    return advantages * config.get("scale", 1.0), advantages


@register_policy_loss("mixed")
def mixed(old_log_prob, log_prob, advantages, response_mask, loss_agg_mode, config, rollout_is_weights=None):
    assert isinstance(config, ActorConfig)
    ratio = (log_prob - old_log_prob).clamp(-20, 20).exp()
    clipped = verl_F.clip_by_value(ratio, torch.tensor(0.0), torch.tensor(1 + config.clip_ratio))
    loss = agg_loss(-advantages * clipped, response_mask, loss_agg_mode, **config.global_batch_info)
    drift = verl_F.masked_mean(verl_F.masked_mean(log_prob**2, response_mask, axis=-1), response_mask.any(-1))
    return loss + 0.01 * drift, {"actor/clip": config.clip_ratio}
