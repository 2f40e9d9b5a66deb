"""Makes plugins of the functions that a file gave to verl's `register_adv_est` and `register_policy_loss`."""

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
from rlhf_kinds import Batch, Misfit, gradient_of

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
# An estimator's arguments that take work, and what to ask for.
NEEDS = {"index": "groups", "reward_baselines": "baselines"} | {
    name: name for name in ["values", "old_log_probs", "sum_pi_squared"]
}
GIVEN = {"token_level_rewards", "response_mask", "config", "rollout_is_weights", "loss_agg_mode", *NEEDS}
GIVEN |= {"old_log_prob", "log_prob", "advantages"}
# `config.tau`, `config.policy_loss.tau`, `config.get("tau")` or `getattr(config, "tau")`
KEY = re.compile(r"""\bconfig(?:\.policy_loss)?(?:(?:\.get\(|\[|,)\s*["'](\w+)["']|\.(\w+))""")
# `kwargs["index"]` or `kwargs.get("index")`
KEYWORD = re.compile(r"""(?:\[|\.get\(|\.pop\()\s*["'](\w+)["']""")


def stand_in() -> None:
    if importlib.util.find_spec("verl") is None:
        modules = [CORE_ALGOS, "verl.utils.torch_functional", *(module for module, _ in CONFIGS.values())]
        stand_in_for_verl(["verl.trainer", "verl.trainer.ppo", "verl.utils", "verl.workers"], modules, rlhf_core_algos)


class Config:
    """A plugin's parameters, in place of verl's config."""

    def __init__(self, kind: str, values: dict[str, Any]) -> None:
        module, name = CONFIGS[kind]
        vars(self).update(values, policy_loss=self, _class=getattr(sys.modules[module], name))

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """verl's own losses assert it."""
        return self._class

    def get(self, name: str, default: Any = None) -> Any:
        return vars(self).get(name, default)

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"config.{name} is not set; give it as a parameter, as in --plugin FILE.py:{name}=1")


def places(batch: Batch) -> Any:
    """[sequences, longest]: where a padded array has tokens."""
    return np.arange(batch.lengths.max()) < batch.lengths[:, None]


def padded(values: Any, where: Any, dtype: Any = np.float32) -> Any:
    import torch

    matrix = np.zeros(where.shape, dtype)
    matrix[where] = values
    return torch.from_numpy(matrix)


class Registered:
    kind: str
    function: Any

    def __init__(self, **params: Any) -> None:
        self.params_given = DEFAULTS[self.kind] | {name: value for name, value in params.items() if value is not None}

    def call(self, arguments: dict[str, Any], **of_config: Any) -> Any:
        taken = inspect.signature(self.function).parameters
        arguments = arguments | {"config": Config(self.kind, self.params_given | of_config)}
        if all(each.kind is not each.VAR_KEYWORD for each in taken.values()):
            arguments = {name: value for name, value in arguments.items() if name in taken}
        return self.function(**{name: value for name, value in self.params_given.items() if name in taken} | arguments)


class Estimator(Registered):
    kind = "advantage"

    def estimate(self, batch: Batch) -> Any:
        import torch

        where, given = places(batch), vars(batch)
        arguments = {name: padded(given[name], where) for name in NEEDS if name in given}
        arguments["token_level_rewards"] = padded(batch.rewards, where)
        arguments["response_mask"] = padded(batch.mask, where, np.int64)
        arguments["index"] = batch.group_ids.astype(str).astype(object)
        if "baselines" in given:
            arguments["reward_baselines"] = torch.from_numpy(batch.baselines).float()
        advantages, returns = self.call(arguments)
        return tuple(each.detach().expand(where.shape).numpy()[where] for each in (advantages, returns))


class Loss(Registered):
    """The function sees the whole mini-batch, as under verl with one micro-batch. So it may take means and choose
    tokens as it likes, and the size of a pass changes nothing. Each pass then takes its part of the gradient."""

    kind, needs = "policy-loss", ["mini_batch"]
    # Autograd's derivative is right, and many of verl's losses detach a factor.
    surrogate = True

    def prepare(self, batch: Batch) -> None:
        self.spans = dict(zip(batch.keys.tolist(), batch.sequences()))
        where = places(batch)
        log_prob = padded(batch.log_probs, where).requires_grad_()
        mode, scale = aggregation(batch)
        arguments = {
            "log_prob": log_prob,
            "old_log_prob": padded(batch.old_log_probs, where),
            "advantages": padded(batch.advantages, where),
            "response_mask": padded(batch.mask, where, bool),
            "rollout_is_weights": None if (batch.importance == 1).all() else padded(batch.importance, where),
            "loss_agg_mode": mode,
        }
        totals = {"dp_size": 1, "batch_num_tokens": batch.total_tokens, "global_batch_size": batch.total_sequences}
        totals["loss_scale_factor"] = scale
        result = self.call(arguments, global_batch_info=totals, loss_agg_mode=mode)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise Misfit("it must return (loss, metrics), as under verl 0.9")
        self.value, self.metrics = result[0].item(), {name: float(value) for name, value in result[1].items()}
        self.gradient = gradient_of(result[0], log_prob).numpy()[where] * batch.mask

    def loss(self, batch: Batch) -> Any:
        share = len(batch.keys) / len(self.spans)
        gradient = np.concatenate([self.gradient[self.spans[key]] for key in batch.keys.tolist()]) * batch.mask
        return share * self.value, gradient, {name: share * value for name, value in self.metrics.items()}


def aggregation(batch: Batch) -> tuple[str, float | None]:
    """The mode that gives the batch's weights, with any scale factor."""
    counts = np.repeat(np.add.reduceat(batch.mask.astype(int), batch.offsets[:-1]), batch.lengths)[batch.mask]
    divisors, sequences = 1 / batch.weights[batch.mask], batch.total_sequences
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
    """Its parameters are the function's own, and the keys of the config that its source reads."""
    taken, defaults, source = inspect.signature(function).parameters, DEFAULTS[base.kind], ""
    with contextlib.suppress(OSError, TypeError):
        source = inspect.getsource(function)
    keys = {"".join(key) for key in KEY.findall(source)} - {"get", "policy_loss", "global_batch_info", *GIVEN}
    # A helper may read any that verl has.
    params = defaults | {key: defaults.get(key) for key in sorted(keys)}
    for each in taken.values():
        if each.name in GIVEN or each.name in defaults or each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            continue
        if each.default is each.empty:
            raise Misfit(f"`{name}` takes `{each.name}`, which rlhf cannot give it; leave it out, or give it a default")
        if isinstance(each.default, (bool, int, float, str)):
            params[each.name] = each.default
    keyword = inspect.Parameter.KEYWORD_ONLY
    signature = inspect.Signature([inspect.Parameter(key, keyword, default=value) for key, value in params.items()])
    fields = {"name": name, "function": staticmethod(function), "__doc__": function.__doc__, "__signature__": signature}
    if base is Estimator:
        read = {*taken, *KEYWORD.findall(source)}
        fields["needs"] = [need for argument, need in NEEDS.items() if argument in read]
    return type(name, (base,), fields)


def registered() -> list[Any]:
    """Those that are not verl's own."""
    algos = sys.modules.get(CORE_ALGOS)
    registries = [(Estimator, algos.ADV_ESTIMATOR_REGISTRY), (Loss, algos.POLICY_LOSS_REGISTRY)] if algos else []
    found = [(base, name, function) for base, registry in registries for name, function in registry.items()]
    return [as_plugin(*each) for each in found if not getattr(each[2], "__module__", "").startswith("verl.")]
