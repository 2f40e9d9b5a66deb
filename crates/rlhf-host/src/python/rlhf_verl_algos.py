"""Wraps the functions that a file registers with verl's `register_adv_est` and `register_policy_loss` as plugins."""

from __future__ import annotations

import contextlib
import importlib.util
import inspect
import re
import sys
from typing import Any

import numpy as np
import rlhf_core_algos
from rlhf_common import stand_in_for_verl
from rlhf_kinds import Batch, InterfaceError, autograd_gradient

CORE_ALGOS = "verl.trainer.ppo.core_algos"
CONFIGS = {"advantage": ("verl.trainer.config", "AlgoConfig"), "policy-loss": ("verl.workers.config", "ActorConfig")}
# verl's defaults for the keys of those configs.
DEFAULTS: dict[str, dict[str, Any]] = {
    "advantage": {"gamma": 1.0, "lam": 1.0, "norm_adv_by_std_in_grpo": True},
    "policy-loss": {
        **dict.fromkeys(["clip_ratio", "clip_ratio_low", "clip_ratio_high"], 0.2),
        **{"clip_ratio_c": 3.0, "tau_pos": 1.0, "tau_neg": 1.05, "ppo_kl_coef": 0.1, "kl_cov_ratio": 2e-4},
        **{"clip_cov_ratio": 2e-4, "clip_cov_lb": 1.0, "clip_cov_ub": 5.0},
    },
}
# The optional arguments of an advantage estimator, each with the need that provides it.
NEEDS = {"index": "groups", "reward_baselines": "baselines"} | {
    name: name for name in ["values", "old_log_probs", "sum_pi_squared"]
}
# The arguments that rlhf passes itself. Any other argument of a function becomes a plugin parameter.
PROVIDED_ARGUMENTS = {"token_level_rewards", "response_mask", "config", "rollout_is_weights", "loss_agg_mode", *NEEDS}
PROVIDED_ARGUMENTS |= {"old_log_prob", "log_prob", "advantages"}
# Matches `config.tau`, `config.policy_loss.tau`, `config.get("tau")` or `getattr(config, "tau")`
CONFIG_KEY_PATTERN = re.compile(r"""\bconfig(?:\.policy_loss)?(?:(?:\.get\(|\[|,)\s*["'](\w+)["']|\.(\w+))""")
# Matches `kwargs["index"]` or `kwargs.get("index")`
KWARGS_KEY_PATTERN = re.compile(r"""(?:\[|\.get\(|\.pop\()\s*["'](\w+)["']""")


def substitute_verl_if_missing() -> None:
    if importlib.util.find_spec("verl") is None:
        modules = [CORE_ALGOS, "verl.utils.torch_functional", *(module for module, _ in CONFIGS.values())]
        stand_in_for_verl(["verl.trainer", "verl.trainer.ppo", "verl.utils", "verl.workers"], modules, rlhf_core_algos)


class Config:
    """Presents a plugin's parameters as verl's config object."""

    def __init__(self, kind: str, values: dict[str, Any]) -> None:
        module, name = CONFIGS[kind]
        vars(self).update(values, policy_loss=self, _class=getattr(sys.modules[module], name))

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Poses as verl's config class, because verl's own losses assert `isinstance` on their config."""
        return self._class

    def get(self, name: str, default: Any = None) -> Any:
        return vars(self).get(name, default)

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"config.{name} is not set; give it as a parameter, as in --plugin FILE.py:{name}=1")


def padding_mask(batch: Batch) -> Any:
    """Returns [sequences, longest]: True at the real tokens of a right-padded batch."""
    return np.arange(batch.lengths.max()) < batch.lengths[:, None]


def padded(values: Any, is_token: Any, dtype: Any = np.float32) -> Any:
    """Converts a packed [tokens] array to a right-padded [sequences, longest] tensor, as verl's functions expect."""
    import torch

    matrix = np.zeros(is_token.shape, dtype)
    matrix[is_token] = values
    return torch.from_numpy(matrix)


class VerlPlugin:
    """The base of the plugin classes that wrap one of verl's registered functions."""

    kind: str
    function: Any

    def __init__(self, **params: Any) -> None:
        self.params_given = DEFAULTS[self.kind] | {name: value for name, value in params.items() if value is not None}

    def call(self, arguments: dict[str, Any], **config_values: Any) -> Any:
        """Calls the function with those of `arguments` and of the plugin's parameters that its signature accepts."""
        parameters = inspect.signature(self.function).parameters
        arguments = arguments | {"config": Config(self.kind, self.params_given | config_values)}
        if all(each.kind is not each.VAR_KEYWORD for each in parameters.values()):
            arguments = {name: value for name, value in arguments.items() if name in parameters}
        params = {name: value for name, value in self.params_given.items() if name in parameters}
        return self.function(**(params | arguments))


class VerlEstimator(VerlPlugin):
    kind = "advantage"

    def estimate(self, batch: Batch) -> Any:
        import torch

        is_token = padding_mask(batch)
        given = vars(batch)
        arguments = {name: padded(given[name], is_token) for name in NEEDS if name in given}
        arguments["token_level_rewards"] = padded(batch.rewards, is_token)
        arguments["response_mask"] = padded(batch.mask, is_token, np.int64)
        arguments["index"] = batch.group_ids.astype(str).astype(object)
        if "baselines" in given:
            arguments["reward_baselines"] = torch.from_numpy(batch.baselines).float()
        advantages, returns = self.call(arguments)
        return tuple(each.detach().expand(is_token.shape).numpy()[is_token] for each in (advantages, returns))


class VerlLoss(VerlPlugin):
    """A policy loss that calls the function once on the whole mini-batch, as verl would with one micro-batch.

    The function can therefore take means and select tokens freely, and the result does not depend on the micro-batch
    size. Each micro-batch then receives its part of the stored gradient.
    """

    kind = "policy-loss"
    needs = ["mini_batch"]
    # Skip the finite-difference check: autograd's gradient is correct, and many of verl's losses detach a factor.
    surrogate = True

    def prepare(self, batch: Batch) -> None:
        self.spans = dict(zip(batch.keys.tolist(), batch.sequences()))
        is_token = padding_mask(batch)
        log_prob = padded(batch.log_probs, is_token).requires_grad_()
        mode, scale = infer_aggregation(batch)
        arguments = {
            "log_prob": log_prob,
            "old_log_prob": padded(batch.old_log_probs, is_token),
            "advantages": padded(batch.advantages, is_token),
            "response_mask": padded(batch.mask, is_token, bool),
            "rollout_is_weights": None if (batch.importance == 1).all() else padded(batch.importance, is_token),
            "loss_agg_mode": mode,
        }
        totals = {"dp_size": 1, "batch_num_tokens": batch.total_tokens, "global_batch_size": batch.total_sequences}
        totals["loss_scale_factor"] = scale
        result = self.call(arguments, global_batch_info=totals, loss_agg_mode=mode)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise InterfaceError("it must return (loss, metrics), as under verl 0.9")
        loss, metrics = result
        self.value = loss.item()
        self.metrics = {name: float(value) for name, value in metrics.items()}
        self.gradient = autograd_gradient(loss, log_prob).numpy()[is_token] * batch.mask

    def loss(self, batch: Batch) -> Any:
        share = len(batch.keys) / len(self.spans)
        gradient = np.concatenate([self.gradient[self.spans[key]] for key in batch.keys.tolist()]) * batch.mask
        return share * self.value, gradient, {name: share * value for name, value in self.metrics.items()}


def infer_aggregation(batch: Batch) -> tuple[str, float | None]:
    """Returns the `loss_agg_mode` that produces the batch's weights, and its scale factor if it has one."""
    counts = np.repeat(np.add.reduceat(batch.mask.astype(int), batch.offsets[:-1]), batch.lengths)[batch.mask]
    divisors = 1 / batch.weights[batch.mask]
    sequences = batch.total_sequences
    modes = {
        "token-mean": batch.total_tokens,
        "seq-mean-token-mean": sequences * counts,
        "seq-mean-token-sum": sequences,
        "token-sum": 1,
    }
    for mode, divisor in modes.items():
        if np.allclose(divisors, divisor, rtol=1e-6):
            return mode, None
    return "seq-mean-token-sum-norm", float(divisors[0] / sequences)


def as_plugin(base: Any, name: str, function: Any) -> Any:
    """Makes a plugin class for a function.

    The plugin's parameters are the function's own arguments, and the config keys that its source code reads.
    """
    parameters = inspect.signature(function).parameters
    defaults = DEFAULTS[base.kind]
    source = ""
    with contextlib.suppress(OSError, TypeError):
        source = inspect.getsource(function)
    keys = {"".join(key) for key in CONFIG_KEY_PATTERN.findall(source)}
    keys -= {"get", "policy_loss", "global_batch_info", *PROVIDED_ARGUMENTS}
    # Include all of verl's standard keys, because a helper that the function calls may read any of them.
    params = defaults | {key: defaults.get(key) for key in sorted(keys)}
    for each in parameters.values():
        if (
            each.name in PROVIDED_ARGUMENTS
            or each.name in defaults
            or each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        ):
            continue
        if each.default is each.empty:
            raise InterfaceError(
                f"`{name}` takes `{each.name}`, which rlhf cannot give it; leave it out, or give it a default"
            )
        if isinstance(each.default, (bool, int, float, str)):
            params[each.name] = each.default
    keyword = inspect.Parameter.KEYWORD_ONLY
    signature = inspect.Signature([inspect.Parameter(key, keyword, default=value) for key, value in params.items()])
    fields = {"name": name, "function": staticmethod(function), "__doc__": function.__doc__, "__signature__": signature}
    if base is VerlEstimator:
        read = {*parameters, *KWARGS_KEY_PATTERN.findall(source)}
        fields["needs"] = [need for argument, need in NEEDS.items() if argument in read]
    return type(name, (base,), fields)


def registered_plugins() -> list[Any]:
    """Returns a plugin class for each registered function, except for verl's own."""
    algos = sys.modules.get(CORE_ALGOS)
    if not algos:
        return []
    plugins = []
    for base, registry in [(VerlEstimator, algos.ADV_ESTIMATOR_REGISTRY), (VerlLoss, algos.POLICY_LOSS_REGISTRY)]:
        for name, function in registry.items():
            if not getattr(function, "__module__", "").startswith("verl."):
                plugins.append(as_plugin(base, name, function))
    return plugins
