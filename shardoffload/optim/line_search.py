"""LBFGS chooses its steps by the loss, so every rank must show it the mean loss."""

from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardoffload.sharding import ShardedParameter


@register_optimizer_step_pre_hook
def _average_the_closure(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
    parameters = optimizer.param_groups[0]["params"] if isinstance(optimizer, torch.optim.LBFGS) else []
    ranks = next((each.shard.ranks for each in parameters if isinstance(each, ShardedParameter)), None)
    closure = next(iter([*args[1:], *kwargs.values()]), None)
    if ranks is None or closure is None:
        return None

    def mean_loss() -> torch.Tensor:
        loss = torch.as_tensor(closure()).detach()
        return torch.full_like(loss, sum(ranks.gather("average the loss", loss.item())) / ranks.size)

    return (optimizer, mean_loss), {}
