"""Registers copies of verl's own estimators and losses, in the way that a user's file registers new ones."""

import types

from verl.trainer.ppo import core_algos


def copied(function):
    copy = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    copy.__module__ = __name__
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


for name, function in list(core_algos.ADV_ESTIMATOR_REGISTRY.items()):
    if name in ["gae", "grpo", "remax", "optimal_token_baseline"]:
        core_algos.register_adv_est(f"their_{name}")(copied(function))
for name, function in list(core_algos.POLICY_LOSS_REGISTRY.items()):
    if name in ["vanilla", "gspo", "geo_mean", "kl_cov"]:
        core_algos.register_policy_loss(f"their_{name}")(copied(function))
