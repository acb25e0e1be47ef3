"""AdamW that updates a whole shard at a time."""

import math
from collections import defaultdict
from collections.abc import Callable
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from shardoffload.errors import NonFiniteGradientError
from shardoffload.interrupts import uninterruptible
from shardoffload.optim.kernel import Hyperparameters, adamw_update
from shardoffload.plan.costs import DISK_STRETCH
from shardoffload.sharding import Shard, ShardedParameter
from shardoffload.sharding.agreement import together
from shardoffload.sharding.shards.clipping import first_non_finite
from shardoffload.sharding.shards.state import StateShard

_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


class _Run(NamedTuple):
    """Neighbours in a shard that take the same update."""

    span: range
    step: float
    hyperparameters: Hyperparameters


class AdamW(torch.optim.AdamW):
    """`torch.optim.AdamW`'s arguments and results, in one pass that includes the clip factor.

    Its state lives on the tier that `Placement` gives it. Beside a GPU, `step` returns at once and the
    next forward waits for each bucket as it needs it. Every rank must call `step`.
    """

    def __init__(self, params: Any, *args: Any, foreach: Any = None, fused: Any = None, **kwargs: Any) -> None:
        if kwargs.get("capturable") or kwargs.get("differentiable"):
            raise ValueError("shardoffload.AdamW cannot be capturable or differentiable. Leave those options out.")
        super().__init__(params, *args, **kwargs)  # `foreach` and `fused` only choose among stock kernels.
        self._moments: dict[Shard, dict[str, StateShard]] = defaultdict(dict)

    def init_state(self, parameter: Tensor, amsgrad: bool | None = None) -> dict[str, Any]:
        """A parameter's state, in its tier: zeros if it had none, else the values that it had."""
        state = self.state[parameter]
        if "step" not in state:
            state["step"] = torch.tensor(0.0, dtype=torch.float32, device="cpu")
        for key in _MOMENTS[: 3 if (self.defaults["amsgrad"] if amsgrad is None else amsgrad) else 2]:
            if not isinstance(parameter, ShardedParameter):
                state[key] = state[key] if key in state else torch.zeros_like(parameter)
                continue
            state[key] = self._moment(parameter.shard, key).hold(parameter.position, state.get(key))
        return state

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        self._update()
        return loss

    @uninterruptible
    def _update(self) -> None:
        members: dict[Shard, dict[int, Hyperparameters]] = defaultdict(dict)
        plain = []
        for group in self.param_groups:
            hyperparameters = _snapshot(group)
            for parameter in group["params"]:
                if not isinstance(parameter, ShardedParameter):
                    plain += [(parameter, hyperparameters)] * (parameter.grad is not None)
                elif parameter.position in parameter.shard.gradient.present:
                    members[parameter.shard][parameter.position] = hyperparameters
        with torch.no_grad():
            self._allocate_moments(members)
            _require_finite(members)
            # Updates go in the order that forward needs them.
            states = {
                shard: {at: self.init_state(shard.parameters[at], members[shard][at].amsgrad) for at in members[shard]}
                for shard in sorted(members, key=lambda shard: shard.layout.index)
            }
            for shard, its_states in states.items():
                self._update_shard(shard, members[shard], its_states)
            for parameter, hyperparameters in plain:
                self._update_plain(parameter, hyperparameters)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in (parameter for group in self.param_groups for parameter in group["params"]):
            if isinstance(parameter, ShardedParameter):
                parameter.shard.gradient.reset(parameter.position, set_to_none)
            elif parameter.grad is not None:
                parameter.grad = None if set_to_none else parameter.grad.detach().zero_()

    def _moment(self, shard: Shard, key: str) -> StateShard:
        moments = self._moments[shard]
        if key not in moments:
            moments[key] = StateShard(shard)
        return moments[key]

    def _allocate_moments(self, members: dict[Shard, dict[int, Hyperparameters]]) -> None:
        """If one rank has no memory for them, no rank may update, or their shards would be a step apart."""
        for ranks in dict.fromkeys(shard.ranks for shard in members):
            with together(ranks, "step the optimizer"):
                for shard in (each for each in members if each.ranks is ranks):
                    amsgrad = any(each.amsgrad for each in members[shard].values())
                    for key in _MOMENTS[: 2 + amsgrad]:
                        self._moment(shard, key)

    def _update_shard(self, shard: Shard, members: dict[int, Hyperparameters], states: dict[int, dict]) -> None:
        runs = _runs(shard, members, states)
        weights, gradient, scale = shard.weights, shard.gradient.slab(), shard.gradient.scale
        slabs = [moment.slab for moment in self._moments[shard].values()]
        relay = shard.tiers.relay if shard.placed.off_device else None
        on_disk = any(slab.tier == "disk" for slab in (weights.resting, weights.master, gradient, *slabs))
        stretch = DISK_STRETCH if on_disk else shard.layout.shard_size

        def update(run: _Run, part: slice) -> None:
            moments = [slab.read(part) for slab in slabs[: 2 + run.hyperparameters.amsgrad]]
            recast = None if weights.resting is weights.master else weights.resting.read(part)
            master, slope = weights.master.read(part), gradient.read(part)
            adamw_update(master, slope, moments, recast, scale, run.step, run.hyperparameters, relay)

        def job() -> None:
            for run in runs:
                for start in run.span[::stretch]:
                    update(run, slice(start, min(start + stretch, run.span.stop)))

        shard.update(list(members), job)
        torch._foreach_add_([state["step"] for state in states.values()], torch.ones((), device="cpu"), alpha=1)

    def _update_plain(self, parameter: Tensor, hyperparameters: Hyperparameters) -> None:
        state = self.init_state(parameter, hyperparameters.amsgrad)
        tensors: list[Any] = [[parameter], [parameter.grad]]
        tensors += [[state[key]] if key in state else [] for key in (*_MOMENTS, "step")]
        options: dict[str, Any] = {"has_complex": parameter.is_complex(), **vars(hyperparameters)}
        adamw(*tensors, **options)


def _runs(shard: Shard, members: dict[int, Hyperparameters], states: dict[int, dict]) -> list[_Run]:
    """The padding between neighbours has no gradient, so a run may pass over it."""

    def alike(numbered: tuple[int, int]) -> tuple[int, float, Hyperparameters]:
        count, position = numbered
        return position - count, states[position]["step"].item() + 1, members[position]  # Gaps change the first.

    runs = []
    for (_, step, hyperparameters), neighbours in groupby(enumerate(sorted(members)), alike):
        ranges = [shard.splits[position].in_shard for _, position in neighbours]
        runs.append(_Run(range(ranges[0].start, ranges[-1].stop), step, hyperparameters))
    return runs


def _snapshot(group: dict[str, Any]) -> Hyperparameters:
    lr, beta1, beta2, decay, eps = map(float, (group["lr"], *group["betas"], group["weight_decay"], group["eps"]))
    return Hyperparameters(lr, beta1, beta2, decay, eps, group["amsgrad"], group["maximize"])


def _require_finite(members: dict[Shard, dict[int, Hyperparameters]]) -> None:
    """Costs one meeting, since backward has already summed the squares."""
    by_sequencer = defaultdict(list)
    for shard in members:
        by_sequencer[shard.ranks.sequencer].append(shard)
    for sequencer, shards in by_sequencer.items():
        suspects = [shard for shard in shards if not math.isfinite(shard.gradient.norm_part(2))]
        culprit = first_non_finite((shard, position) for shard in suspects for position in members[shard])
        # A non-finite norm leaves a scale that would spread to gradients that are sound themselves.
        scaled = (shard.splits[min(members[shard])].name for shard in shards if math.isnan(shard.gradient.scale))
        culprit = sequencer.meet("step the optimizer", culprit, lambda mine, theirs: mine or theirs)
        if culprit := culprit or next(scaled, None):
            raise NonFiniteGradientError(
                f"The gradient of '{culprit}' is not finite, so nothing was updated. Call zero_grad() to skip "
                "this batch; if it recurs, lower the learning rate, or use GradScaler with fp16."
            )
