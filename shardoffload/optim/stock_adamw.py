"""Beside an accelerator, gives `torch.optim.AdamW` and `Adam` the update of `shardoffload.AdamW`.

Their own loops make several passes over the host's memory, on one tensor at a time, while the accelerator waits.
The optimizer keeps its class, its groups and the names in its state, and steps its plain parameters itself.
"""

from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardoffload import torch_private
from shardoffload.optim.sharded_adamw import ShardedAdamW
from shardoffload.sharding import ShardedParameter

_MOST = 0.99


def is_taken_over(optimizer: Optimizer) -> bool:
    if type(optimizer) not in (torch.optim.AdamW, torch.optim.Adam):  # A subclass may do other arithmetic.
        return False
    groups = optimizer.param_groups
    if any(group["capturable"] or group["differentiable"] for group in groups):
        return False
    if any(group["weight_decay"] and not group["decoupled_weight_decay"] for group in groups):
        return False
    sharded = _sharded_in(optimizer)
    if not sharded or not all(parameter.shard.beside_accelerator for parameter in sharded):
        return False
    # Moments are allocated for whole buckets, which would be a waste for the few weights that Muon leaves to AdamW.
    shards = {parameter.shard for parameter in sharded}
    in_those_buckets = sum(split.numel for shard in shards for split in shard.splits)
    return sum(parameter.piece.split.numel for parameter in sharded) >= _MOST * in_those_buckets


@register_optimizer_step_pre_hook
def _take_over_sharded_parameters(optimizer: Optimizer, *_: Any) -> None:
    if is_taken_over(optimizer):
        torch_private.divert_adam(optimizer, ShardedParameter, _step)
    elif isinstance(optimizer, torch.optim.Adam):
        torch_private.restore_adam(optimizer)


def _step(optimizer: Optimizer) -> None:
    # A stock GradScaler leaves the skipping and the unscaling to a fused optimizer.
    if getattr(optimizer, "found_inf", None):
        return
    loss_scale = getattr(optimizer, "grad_scale", None)
    if loss_scale is not None:
        factor = 1 / float(loss_scale)
        for parameter in _sharded_in(optimizer):
            parameter.shard.gradient.scales[parameter.position] *= factor
    ShardedAdamW.of(optimizer).step(require_finite=False)


def _sharded_in(optimizer: Optimizer) -> list[ShardedParameter]:
    return [each for group in optimizer.param_groups for each in group["params"] if isinstance(each, ShardedParameter)]
