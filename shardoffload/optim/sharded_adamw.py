"""An AdamW step over an optimizer's sharded parameters: their state, and which neighbours take the same update."""

import math
import weakref
from collections import defaultdict
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardoffload.errors import NonFiniteGradientError
from shardoffload.interrupts import uninterruptible
from shardoffload.kernels.adamw import AdamWRule, FusedAdamWRule, Hyperparameters
from shardoffload.sharding import Shard, ShardedParameter
from shardoffload.sharding.agreement import together
from shardoffload.sharding.placer import placer_of
from shardoffload.sharding.shards.clipping import first_non_finite
from shardoffload.sharding.shards.state import StateShard
from shardoffload.sharding.updater import Rule, ShardUpdate, Updater

MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
_WORTH_COMPILING_ON_A_CPU = 2**18  # elements. Numba costs a second and 100 MB, which small models should not pay.

Members = dict[Shard, dict[int, Hyperparameters]]  # those that have a gradient, by shard and position


class ShardedAdamW:
    """Owns the moments of one optimizer's sharded parameters. `optimizer.state` holds views of them."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = weakref.proxy(optimizer)  # A cycle would keep a deleted optimizer's state in memory.
        self._moments: dict[Shard, dict[str, StateShard]] = defaultdict(dict)

    @staticmethod
    def of(optimizer: Optimizer) -> "ShardedAdamW":
        if "_sharded" not in vars(optimizer):
            vars(optimizer)["_sharded"] = ShardedAdamW(optimizer)
        return vars(optimizer)["_sharded"]

    def init_state(self, parameter: Tensor, amsgrad: bool | None = None) -> dict[str, Any]:
        """A parameter's state, in its tier: zeros if it had none, else the values that it had."""
        state = self._optimizer.state[parameter]
        if "step" not in state:
            state["step"] = torch.tensor(0.0, dtype=torch.float32, device="cpu")
        elif not state["step"].is_cpu:  # Loading a fused optimizer's state moves it, and it is read at every step.
            state["step"] = state["step"].cpu()
        if amsgrad is None:
            amsgrad = self._optimizer.defaults["amsgrad"]
        for key in MOMENTS[: 2 + amsgrad]:
            if isinstance(parameter, ShardedParameter):
                state[key] = self._moment(parameter.shard, key).hold(parameter.position, state.get(key))
            elif key not in state:
                state[key] = torch.zeros_like(parameter)
        return state

    @uninterruptible
    def step(self, require_finite: bool) -> None:
        members: Members = defaultdict(dict)
        for group in self._optimizer.param_groups:
            hyperparameters = snapshot(group)
            for parameter in group["params"]:
                if isinstance(parameter, ShardedParameter) and parameter.position in parameter.shard.gradient.present:
                    members[parameter.shard][parameter.position] = hyperparameters
        by_model: dict[Updater, Members] = defaultdict(dict)
        for shard in sorted(members, key=lambda shard: shard.layout.index):
            by_model[placer_of(shard).updater][shard] = members[shard]

        for updater, its_members in by_model.items():
            self._allocate(updater, its_members)
            if require_finite:
                _require_finite(its_members)
        for updater, its_members in by_model.items():
            states = {shard: self._states(shard, its_members[shard]) for shard in its_members}
            updater.update([self._update_of(shard, its_members[shard], states[shard]) for shard in its_members])
            steps = [state["step"] for by_position in states.values() for state in by_position.values()]
            torch._foreach_add_(steps, torch.ones((), device="cpu"), alpha=1)

    def _moment(self, shard: Shard, key: str) -> StateShard:
        moments = self._moments[shard]
        if key not in moments:
            moments[key] = StateShard(shard)
        return moments[key]

    def _allocate(self, updater: Updater, members: Members) -> None:
        """If one rank has no memory for the step, no rank may update, or their shards would be a step apart."""
        with together(next(iter(members)).ranks, "step the optimizer"):
            updater.prepare()
            for shard, by_position in members.items():
                amsgrad = any(each.amsgrad for each in by_position.values())
                for key in MOMENTS[: 2 + amsgrad]:
                    self._moment(shard, key)

    def _states(self, shard: Shard, members: dict[int, Hyperparameters]) -> dict[int, dict[str, Any]]:
        return {at: self.init_state(shard.parameters[at], each.amsgrad) for at, each in members.items()}

    def _update_of(self, shard: Shard, members: dict[int, Hyperparameters], states: dict[int, dict]) -> ShardUpdate:
        """Joins neighbours that take the same update into runs. The padding between them has no gradient."""
        shard.gradient.slab()  # It raises if the gradient is not fit to use.

        def alike(numbered: tuple[int, int]) -> tuple[int, Hyperparameters, float, float]:
            count, position = numbered
            step = states[position]["step"].item() + 1
            # `position - count` is constant along consecutive positions, so a skipped parameter starts a new run.
            return position - count, members[position], step, shard.gradient.scales[position]

        runs: list[tuple[range, Rule]] = []
        for (_, hyperparameters, step, scale), neighbours in groupby(enumerate(sorted(members)), alike):
            ranges = [shard.splits[position].in_shard for _, position in neighbours]
            rule = _kind_of_rule(shard, members)(hyperparameters, step, scale)
            runs.append((range(ranges[0].start, ranges[-1].stop), rule))
        return ShardUpdate(shard, list(members), [moment.slab for moment in self._moments[shard].values()], runs)


def snapshot(group: dict[str, Any]) -> Hyperparameters:
    lr, beta1, beta2, decay, eps = map(float, (group["lr"], *group["betas"], group["weight_decay"], group["eps"]))
    return Hyperparameters(lr, beta1, beta2, decay, eps, group["amsgrad"], group["maximize"])


def _kind_of_rule(shard: Shard, members: dict[int, Hyperparameters]) -> type[AdamWRule]:
    """On ranks that compute on the CPU, our loop beats torch's kernel only where it saves a pass for the recast."""
    weights = shard.weights
    recasts = (weights.master.dtype, weights.resting.dtype) == (torch.float32, torch.bfloat16)
    large = shard.layout.shard_size >= _WORTH_COMPILING_ON_A_CPU
    amsgrad = any(each.amsgrad for each in members.values())
    return AdamWRule if shard.beside_accelerator or (recasts and large and not amsgrad) else FusedAdamWRule


def _require_finite(members: Members) -> None:
    """Costs one meeting, since backward has already summed the squares."""
    suspects = [shard for shard in members if not shard.gradient.is_finite()]
    culprit = first_non_finite((shard, position) for shard in suspects for position in members[shard])
    # A non-finite norm leaves a scale that would spread to gradients that are sound themselves.
    scaled = (
        shard.splits[position].name
        for shard, by_position in members.items()
        for position in sorted(by_position)
        if math.isnan(shard.gradient.scales[position])
    )
    culprit = next(iter(members)).ranks.meet("step the optimizer", culprit, lambda mine, theirs: mine or theirs)
    culprit = culprit or next(scaled, None)
    if culprit:
        raise NonFiniteGradientError(
            f"The gradient of '{culprit}' is not finite, so nothing was updated. Call zero_grad() to skip "
            "this batch; if it recurs, lower the learning rate, or use GradScaler with fp16."
        )
