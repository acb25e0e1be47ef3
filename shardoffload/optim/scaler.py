"""Loss scaling with one overflow decision for all ranks."""

import math
from collections import defaultdict
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from shardoffload.buckets import default_device
from shardoffload.sharding import Shard, ShardedParameter


class GradScaler(torch.amp.GradScaler):
    """`torch.amp.GradScaler`'s interface. Unscaling joins the pending clip factor, and touches no memory."""

    def __init__(self, device: str | None = None, *args: Any, **kwargs: Any) -> None:
        super().__init__(device or default_device(None).type, *args, **kwargs)

    def _unscale_grads_(
        self, optimizer: Any, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool
    ) -> dict[torch.device, Tensor]:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        positions: dict[Shard, set[int]] = defaultdict(set)
        for parameter in parameters:
            if isinstance(parameter, ShardedParameter) and parameter.shard.gradient.present:
                positions[parameter.shard].add(parameter.position)
        # The factor is one number for a shard, so one that another optimizer has a share in goes the stock way.
        ours = dict.fromkeys(shard for shard in positions if positions[shard] >= shard.gradient.present)
        rest = [each for each in parameters if not (isinstance(each, ShardedParameter) and each.shard in ours)]
        stock: Any = SimpleNamespace(param_groups=[{"params": rest}])
        found = super()._unscale_grads_(stock, inv_scale, found_inf, allow_fp16)
        if not ours:
            return found
        factor, overflowed = inv_scale.item(), any(flag.item() for flag in found.values())
        for shard in ours:
            overflowed |= not math.isfinite(shard.gradient.norm_part(2))
            shard.gradient.multiply(factor)
        overflowed = next(iter(ours)).ranks.meet("check for overflow", overflowed, max)
        return {found_inf.device: torch.full_like(found_inf, overflowed)}
