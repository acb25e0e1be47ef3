"""Captures each loss's gradients, to describe and compare them."""

from functools import partial
from typing import Self

from torch import Tensor

from shardoffload.gradients import statistics
from shardoffload.gradients.hooks import GradientHooks, HookFor, NamedParameters, by_name
from shardoffload.gradients.pieces import in_place_of, local, whole_copy


class GradientMonitor:
    """`with monitor("name"):` captures the sum of the gradients of the backward passes inside it.

    Training is unchanged, and the copies stay on the host. On a sharded model they are the mean over
    ranks and stay sharded, so every rank must call `stats`, `get_gradients` and `cosine`.
    """

    def __init__(self, named_parameters: NamedParameters) -> None:
        self._parameters = by_name(named_parameters)
        self._captured: dict[str, dict[str, Tensor]] = {}

    def __call__(self, name: str) -> GradientHooks[Self]:
        return GradientHooks(self, self._parameters, partial(self._start, name))

    def stats(self, name: str) -> dict[str, dict[str, float]]:
        """For each parameter: norm, max, min, mean, median, abs_mean, abs_max and abs_median."""
        return {key: statistics.describe(whole_copy(each)) for key, each in self._gradients(name).items()}

    def get_gradients(self, name: str) -> dict[str, Tensor]:
        """Whole tensors on the CPU by parameter name, or `{}` if nothing was captured under `name`."""
        return {key: whole_copy(each) for key, each in self._gradients(name).items()} if name in self._captured else {}

    def cosine(self, name_a: str, name_b: str) -> dict[str, float]:
        """For each parameter that both losses reach. Below zero, they pull it opposite ways."""
        first, second = self._gradients(name_a), self._gradients(name_b)
        return {key: statistics.cosine(first[key], second[key]) for key in first if key in second}

    def clear(self, name: str | None = None) -> None:
        """Forgets one name, or all."""
        for each in list(self._captured) if name is None else [name]:
            self._captured.pop(each, None)

    def _start(self, name: str) -> HookFor:
        sums = self._captured[name] = {}
        return lambda key: partial(_add, sums, key)

    def _gradients(self, name: str) -> dict[str, Tensor]:
        if name not in self._captured:
            raise ValueError(f"Nothing was captured as {name!r}. The known names are {list(self._captured)}.")
        return {key: self._captured[name][key] for key in self._parameters if key in self._captured[name]}


def _add(sums: dict[str, Tensor], key: str, gradient: Tensor | None) -> None:
    if gradient is None:
        return
    values = (gradient.to_dense() if gradient.is_sparse else local(gradient)).detach()
    if key in sums:
        local(sums[key]).add_(values.cpu())
    else:
        sums[key] = in_place_of(gradient, values.to("cpu", copy=True))
