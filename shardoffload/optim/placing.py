"""Lets each model settle where its state rests before an optimizer first allocates any."""

from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardoffload.sharding import ShardedParameter
from shardoffload.sharding.placer import placer_of


@register_optimizer_step_pre_hook
def _place_state(optimizer: Optimizer, *_: Any) -> None:
    parameters = (each for group in optimizer.param_groups for each in group["params"])
    for placer in dict.fromkeys(placer_of(each.shard) for each in parameters if type(each) is ShardedParameter):
        placer.before_step()
