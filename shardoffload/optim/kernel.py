"""AdamW's arithmetic on flat tensors: one pass over memory that scales, steps and recasts."""

from dataclasses import dataclass

import torch
from torch import Tensor

from shardoffload import torch_private

_CPU_TILE_PER_THREAD = 2**17  # The widened gradient and the new weights are used again while in cache.
_GPU_TILE = 2**24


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


def adamw_update(
    master: Tensor,
    gradient: Tensor,
    moments: list[Tensor],
    recast: Tensor | None,
    scale: float,
    step: float,
    hyperparameters: Hyperparameters,
) -> None:
    """Steps `master` along `gradient * scale`, and copies it to `recast`. The gradient is only read."""
    tile = _GPU_TILE if master.is_cuda else _CPU_TILE_PER_THREAD * torch.get_num_threads()
    as_it_is = scale == 1 and (gradient.dtype, gradient.device) == (master.dtype, master.device)
    scratch = None if as_it_is else master.new_empty(min(tile, len(master)))
    steps = [torch.full((), step, dtype=torch.float32, device=master.device)]
    divisor = None if scale == 1 else torch.full((), scale, dtype=torch.float32, device=master.device).reciprocal()
    for start in range(0, len(master), tile):
        weights, slope, *state = (each[start : start + tile] for each in (master, gradient, *moments))
        if scratch is not None:
            slope = scratch[: len(slope)].copy_(slope)
        torch_private.fused_adamw(
            [weights], [slope], state[:1], state[1:2], state[2:], steps, grad_scale=divisor, **vars(hyperparameters)
        )
        if recast is not None:
            recast[start : start + tile].copy_(weights)
