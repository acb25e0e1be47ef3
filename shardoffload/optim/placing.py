"""Lets each model settle where its state rests before an optimizer first allocates any."""

from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardoffload.optim.adamw import AdamW
from shardoffload.optim.stock_adamw import is_taken_over
from shardoffload.sharding import ShardedParameter
from shardoffload.sharding.placer import placer_of

_TEMPORARIES = 5  # tensors like a parameter that a stock step holds at once, its widened gradient among them
_FOREACH_SHARE = 1 / 3  # of the device, since a `foreach` step holds two such tensors for every parameter


@register_optimizer_step_pre_hook
def _place_state(optimizer: Optimizer, *_: Any) -> None:
    sharded = [each for group in optimizer.param_groups for each in group["params"] if type(each) is ShardedParameter]

    def temporaries(capacity: int) -> int:
        largest = max(each.piece.split.numel * each.shard.weights.master.dtype.itemsize for each in sharded)
        foreach = any(group.get("foreach") for group in optimizer.param_groups)
        return _TEMPORARIES * largest + int(foreach * capacity * _FOREACH_SHARE)

    in_one_pass = isinstance(optimizer, AdamW) or is_taken_over(optimizer)
    for placer in dict.fromkeys(placer_of(each.shard) for each in sharded):
        placer.before_step(None if in_one_pass else temporaries)
