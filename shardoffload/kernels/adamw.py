"""AdamW's arithmetic: one pass that scales the gradient, steps the master and recasts it."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardoffload import torch_private
from shardoffload.kernels.forms import compiled_form

_CPU_TILE_PER_THREAD = 2**17  # Temporaries are used again while they are in cache.
_GPU_TILE = 2**23


@dataclass(frozen=True)
class Hyperparameters:
    """A snapshot, since a scheduler may move on before a background update runs."""

    lr: float
    beta1: float
    beta2: float
    weight_decay: float
    eps: float
    amsgrad: bool
    maximize: bool


class Coefficients(NamedTuple):
    """The scalars of one step, worked out in double precision as torch's are."""

    scale: float
    decay: float
    mean_rate: float
    beta2: float
    square_rate: float
    correction: float
    eps: float
    step_size: float


@dataclass(frozen=True)
class AdamWRule:
    """One step along `gradient * scale`. See Note [The same bits on any processor]."""

    hyperparameters: Hyperparameters
    step: float
    scale: float

    threaded = False  # It runs on the calling thread.

    def __call__(
        self, gradient: Tensor, master: Tensor, moments: list[Tensor], recast: Tensor | None, commit: bool
    ) -> None:
        """Writes the new weights to `recast`. The master and the moments change only with `commit`."""
        moments = moments[: 2 + self.hyperparameters.amsgrad]
        form = compiled_form(master, gradient, *([] if recast is None else [recast]))
        if form:
            form.adamw(gradient, master, moments, recast, commit, self._coefficients)
            return
        tile = _CPU_TILE_PER_THREAD if master.is_cpu else _GPU_TILE
        for start in range(0, len(master), tile):
            part = slice(start, start + tile)
            weights, *state = (each[part] if commit else each[part].clone() for each in (master, *moments))
            _step_in_place(gradient[part], weights, state, self._coefficients)
            if recast is not None:
                recast[part].copy_(weights)

    @cached_property
    def _coefficients(self) -> Coefficients:
        given = self.hyperparameters
        return Coefficients(
            scale=-self.scale if given.maximize else self.scale,
            decay=1 - given.lr * given.weight_decay,
            mean_rate=1 - given.beta1,
            beta2=given.beta2,
            square_rate=1 - given.beta2,
            correction=(1 - given.beta2**self.step) ** 0.5,
            eps=given.eps,
            step_size=given.lr / (1 - given.beta1**self.step),
        )


class FusedAdamWRule(AdamWRule):
    """torch's own fused kernel, for ranks that compute on the CPU. It rounds differently, and needs no compiling."""

    threaded = True

    def __call__(
        self, gradient: Tensor, master: Tensor, moments: list[Tensor], recast: Tensor | None, commit: bool
    ) -> None:
        assert commit
        moments = moments[: 2 + self.hyperparameters.amsgrad]
        tile = _CPU_TILE_PER_THREAD * torch.get_num_threads()
        as_it_is = self.scale == 1 and gradient.dtype == master.dtype
        scratch = None if as_it_is else master.new_empty(min(tile, len(master)))
        steps = [master.new_full((), self.step, dtype=torch.float32)]
        divisor = None if self.scale == 1 else master.new_full((), self.scale, dtype=torch.float32).reciprocal()
        options = {"grad_scale": divisor, **vars(self.hyperparameters)}
        for start in range(0, len(master), tile):
            weights, slope, *state = (each[start : start + tile] for each in (master, gradient, *moments))
            if scratch is not None:
                slope = scratch[: len(slope)].copy_(slope)
            torch_private.fused_adamw([weights], [slope], state[:1], state[1:2], state[2:], steps, **options)
            if recast is not None:
                recast[start : start + tile].copy_(weights)


def _step_in_place(gradient: Tensor, master: Tensor, moments: list[Tensor], given: Coefficients) -> None:
    """The form in separate operations. `lerp_`, `addcmul_` and `addcdiv_` may each round only once."""
    slope = gradient.to(master.dtype, copy=True)
    slope, master, mean, square, *largest = map(_as_real, (slope, master, *moments))
    slope.mul_(given.scale)
    scratch = torch.sub(slope, mean)
    mean.add_(scratch.mul_(given.mean_rate))
    torch.mul(slope, given.square_rate, out=scratch)
    square.mul_(given.beta2).add_(scratch.mul_(slope))
    if largest:
        square = torch.maximum(largest[0], square, out=largest[0])
    if square.is_cpu:  # torch's square root on the CPU is not always the nearest number.
        np.sqrt(square.numpy(), out=scratch.numpy())
    else:
        torch.sqrt(square, out=scratch)
    # CUDA divides by a number by multiplying with its reciprocal, but by a tensor exactly.
    scratch.div_(scratch.new_full((), given.correction)).add_(given.eps)
    change = torch.mul(mean, given.step_size, out=slope).div_(scratch)
    master.mul_(given.decay).sub_(change)


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
