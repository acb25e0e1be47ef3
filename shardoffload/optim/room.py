"""Refuses a stock optimizer's step on all ranks, before it starts, if the state that it would add passes a budget.

Each state tensor is also checked when it is made. But by then earlier groups have been updated, and a rank with
smaller shards may find room and go on alone.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import optim
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardoffload.comm import Ranks
from shardoffload.errors import MemoryBudgetError
from shardoffload.memory import Allocator
from shardoffload.optim.stock_adamw import is_taken_over
from shardoffload.plan import Tier
from shardoffload.sharding import ShardedParameter

# How many tensors like a parameter its first step adds, from its group's options. Adagrad makes its own when built.
STATE_TENSORS: dict[type, Callable[[dict[str, Any]], int]] = {
    optim.Adadelta: lambda group: 2,
    optim.Adam: lambda group: 2 + group["amsgrad"],
    optim.AdamW: lambda group: 2 + group["amsgrad"],
    optim.Adamax: lambda group: 2,
    optim.ASGD: lambda group: 1,
    optim.Muon: lambda group: 1,
    optim.NAdam: lambda group: 2,
    optim.RAdam: lambda group: 2,
    optim.RMSprop: lambda group: 1 + (group["momentum"] > 0) + group["centered"],
    optim.Rprop: lambda group: 2,
    optim.SGD: lambda group: int(group["momentum"] != 0),
}


@register_optimizer_step_pre_hook
def _check_before_the_step(optimizer: optim.Optimizer, args: Any, kwargs: Any) -> Any:
    if type(optimizer) not in STATE_TENSORS or is_taken_over(optimizer):  # A subclass may keep other state.
        return None
    closure = next(iter([*args[1:], *kwargs.values()]), None)
    if closure is None:
        _require_room(optimizer)
        return None

    def checked_closure() -> Any:
        loss = closure()
        _require_room(optimizer)  # Only now is it known which parameters have gradients.
        return loss

    return (optimizer, checked_closure), {}


def _require_room(optimizer: optim.Optimizer) -> None:
    """The ranks meet only in a step that gives some parameter its state."""
    needs: dict[tuple[Ranks, Allocator], Counter[Tier]] = {}
    for group in optimizer.param_groups:
        tensors = STATE_TENSORS[type(optimizer)](group)
        for parameter in group["params"] if tensors else ():
            if not isinstance(parameter, ShardedParameter) or optimizer.state.get(parameter) or parameter.grad is None:
                continue
            shard = parameter.shard
            tier: Tier = "device" if parameter.piece.home.tier == "device" else "cpu"
            nbytes = tensors * len(parameter.span) * parameter.dtype.itemsize
            needs.setdefault((shard.ranks, shard.allocator), Counter())[tier] += nbytes
    for (ranks, allocator), by_tier in needs.items():
        shortage = None
        try:
            for tier, nbytes in by_tier.items():
                if allocator.tier_with_room(tier, "optimizer", nbytes) == tier:
                    allocator.require_room(tier, "optimizer", nbytes)
        except MemoryBudgetError as error:
            shortage = f"On rank {ranks.rank}, {error} The weights are unchanged."
        shortage = ranks.meet("make room for the optimizer's state", shortage, lambda mine, theirs: mine or theirs)
        if shortage:
            raise MemoryBudgetError(shortage)
