"""A substitute for the parts of verl that custom algorithms import, used when verl is not installed.

This module does not import torch. Its functions only call methods on the tensors that they are given.
"""

from __future__ import annotations

from typing import Any, Callable

ADV_ESTIMATOR_REGISTRY: dict[str, Any] = {}
POLICY_LOSS_REGISTRY: dict[str, Any] = {}


class AlgoConfig:
    pass


class ActorConfig:
    pass


def registrar(registry: dict[str, Any]) -> Callable[[Any], Callable[[Any], Any]]:
    """Returns a decorator factory that, like verl's, stores a function in `registry` under a name or an enum value."""

    def named(name: Any) -> Callable[[Any], Any]:
        def register(function: Any) -> Any:
            registry[getattr(name, "value", name)] = function
            return function

        return register

    return named


register_adv_est = registrar(ADV_ESTIMATOR_REGISTRY)
register_policy_loss = registrar(POLICY_LOSS_REGISTRY)


def masked_sum(values: Any, mask: Any, axis: Any = None) -> Any:
    return (values.where(mask.bool(), 0.0) * mask).sum(axis)


def masked_mean(values: Any, mask: Any, axis: Any = None) -> Any:
    return masked_sum(values, mask, axis) / (mask.sum(axis) + 1e-8)


def masked_var(values: Any, mask: Any, unbiased: bool = True) -> Any:
    count = mask.sum()
    if unbiased and count < 2:
        raise ValueError("a variance needs two unmasked tokens")
    variance = masked_mean((values - masked_mean(values, mask)) ** 2, mask)
    return variance * (count / (count - 1) if unbiased else 1)


def masked_whiten(values: Any, mask: Any, shift_mean: bool = True) -> Any:
    mean = masked_mean(values, mask)
    return (values - mean) * (masked_var(values, mask) + 1e-8).rsqrt() + (0 if shift_mean else mean)


def clip_by_value(x: Any, tensor_min: Any, tensor_max: Any) -> Any:
    return x.minimum(tensor_max).maximum(tensor_min)


def agg_loss(
    loss_mat: Any,
    loss_mask: Any,
    loss_agg_mode: str,
    dp_size: int = 1,
    batch_num_tokens: int | None = None,
    global_batch_size: int | None = None,
    loss_scale_factor: float | None = None,
) -> Any:
    sums = masked_sum(loss_mat, loss_mask, -1)
    counts = loss_mask.sum(-1)
    sequences = (counts > 0).sum() if global_batch_size is None else global_batch_size
    divisors = {
        "token-mean": counts.sum() if batch_num_tokens is None else batch_num_tokens,
        "token-sum": 1,
        "seq-mean-token-sum": sequences,
        "seq-mean-token-sum-norm": sequences * (loss_scale_factor or loss_mask.shape[-1]),
        "seq-mean-token-mean": sequences * counts.clamp(min=1),
    }
    if loss_agg_mode not in divisors:
        raise ValueError(f"`{loss_agg_mode}` is not a known loss_agg_mode")
    return (sums / divisors[loss_agg_mode]).sum() * dp_size
