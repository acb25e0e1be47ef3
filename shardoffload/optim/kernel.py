"""AdamW's arithmetic on flat tensors: one pass over memory that scales, steps and recasts."""

from dataclasses import dataclass

import torch
from torch import Tensor

from shardoffload import torch_private
from shardoffload.memory import Relay

_CPU_TILE_PER_THREAD = 2**17  # The widened gradient and the new weights are used again while in cache.
_GPU_TILE = 2**24
_WORTH_COMPILING = 2**18  # elements. Numba costs a second and 100 MB, which small models should not pay.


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
    relay: Relay | None = None,
) -> None:
    """Steps `master` along `gradient * scale`, and copies it to `recast`. The gradient is only read."""
    if relay:

        def on_a_tile(gradient: Tensor, master: Tensor, *others: Tensor) -> None:
            state, narrow = list(others[: len(moments)]), None if recast is None else others[-1]
            _tiled(master, gradient, state, narrow, scale, step, hyperparameters)

        relay.run(on_a_tile, [gradient], [master, *moments], [] if recast is None else [recast])
    elif recast is not None and _suits_compiled_loop(master, gradient, recast) and not hyperparameters.amsgrad:
        from shardoffload.optim import compiled

        compiled.adamw_to_bfloat16(master, gradient, moments, recast, *_coefficients(scale, step, hyperparameters))
    else:
        _tiled(master, gradient, moments, recast, scale, step, hyperparameters)


def _suits_compiled_loop(master: Tensor, gradient: Tensor, recast: Tensor) -> bool:
    mixed = (master.dtype, recast.dtype) == (torch.float32, torch.bfloat16)
    # The whole slab decides, so that results do not depend on how an update is cut.
    large = master.untyped_storage().nbytes() >= _WORTH_COMPILING * master.itemsize
    return mixed and large and all(each.is_cpu for each in (master, gradient, recast))


def _coefficients(scale: float, step: float, given: Hyperparameters) -> tuple[float, ...]:
    """The compiled loop's scalars, worked out in double precision as torch's are."""
    beta1, beta2, signed_scale = given.beta1, given.beta2, -scale if given.maximize else scale
    decay, step_size = 1 - given.lr * given.weight_decay, given.lr / (1 - beta1**step)
    return signed_scale, decay, 1 - beta1, beta2, 1 - beta2, (1 - beta2**step) ** 0.5, given.eps, step_size


def _tiled(
    master: Tensor,
    gradient: Tensor,
    moments: list[Tensor],
    recast: Tensor | None,
    scale: float,
    step: float,
    hyperparameters: Hyperparameters,
) -> None:
    tile = _CPU_TILE_PER_THREAD * torch.get_num_threads() if master.is_cpu else _GPU_TILE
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
